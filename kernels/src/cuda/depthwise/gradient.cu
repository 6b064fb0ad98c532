// The weight and bias gradients of a convolution with small groups. A block takes LANES bundles of filters, one band of
// their rows, and a share of the tiles. Every sum has a fixed order.
#include "depthwise.cuh"

constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
// The tiles that a block takes at a time.
constexpr int WORKERS = THREADS / LANES;
constexpr int BANDS = (TAPS_DOWN + BAND_ROWS - 1) / BAND_ROWS;
constexpr int BAND_TAPS = BAND_ROWS * TAPS_ACROSS;
// A filter's sums in one band: [depth][tap], and then the bias.
constexpr int BAND_WEIGHTS = DEPTH * BAND_TAPS;
constexpr int SUMS = BAND_WEIGHTS + BIAS;
constexpr int WEIGHTS = RESULTS * DEPTH * TAPS;
constexpr int SHARE_LEN = WEIGHTS + BIAS * RESULTS;

struct Correlation : Feed {
    const Element *input, *gradient, *mask;
    // The first share goes to the result. Each later one is all weights, then any biases.
    float *weights, *biases, *later_shares;
    Size shares, sites;
};

TILE_KERNEL depthwise_gradient(const Correlation a) {
    await_turn();
    int band = blockIdx.x % BANDS;
    int first_bundle = blockIdx.x / BANDS * LANES;
    int lane = threadIdx.x % LANES;
    Floats sums[SUMS] = {};
    int sites = first_bundle + lane < BUNDLES ? a.sites : 0;
    auto feed = a.feeder<READ>(min(first_bundle + lane, BUNDLES - 1) * V);
#pragma unroll 1
    for (int site = blockIdx.y * WORKERS + threadIdx.x / LANES; site < sites; site += a.shares * WORKERS) {
        Tile tile(u32(site) / SITES, u32(site) % SITES, first_bundle + lane);
        const Element* first = a.gradient + tile.first_result();
        const Element* mask = a.mask + tile.first_result();
        Floats gradients[TILE_DOWN][TILE_ACROSS];
        UNROLLED(row, TILE_DOWN) UNROLLED(column, TILE_ACROSS) {
            int at = Tile::result_offset(row, column);
            gradients[row][column] = load_passed<V, RELU>(tile.has_result(row, column), first + at, mask + at);
        }
        Sources sources(tile, a.input, a.input, band * BAND_ROWS);
        Pixel pixel;
        auto prepare = [](int) INLINED {};
        auto join = [&](int row, int column, int tap) INLINED {
            // A result past the edge has no gradient, but its zero would turn an infinite input into NaN.
            bool exists = tile.has_result(row, column);
            UNROLLED(depth, DEPTH) UNROLLED(i, V) {
                float& sum = sums[depth * BAND_TAPS + tap][i];
                sum = exists ? fmaf(pixel.behind(i, depth), gradients[row][column][i], sum) : sum;
            }
        };
        VISITS
        if constexpr (BIAS) UNROLLED(row, TILE_DOWN) UNROLLED(column, TILE_ACROSS) {
            UNROLLED(i, V) sums[BAND_WEIGHTS][i] += gradients[row][column][i];
        }
    }

    __shared__ float partial[WARPS][LANES * V * SUMS];
    UNROLLED(place, SUMS) UNROLLED(i, V) {
        float sum = sums[place][i];
#pragma unroll
        for (int bit = LANES; bit < WARP; bit *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, bit);
        if (threadIdx.x % WARP < LANES) partial[threadIdx.x / WARP][(lane * V + i) * SUMS + place] = sum;
    }
    __syncthreads();

    float* weights = blockIdx.y == 0 ? a.weights : a.later_shares + u64(blockIdx.y - 1) * SHARE_LEN;
    float* biases = blockIdx.y == 0 ? a.biases : weights + WEIGHTS;
    for (int at = threadIdx.x; at < LANES * V * SUMS; at += THREADS) {
        int filter = first_bundle * V + at / SUMS;
        if (filter >= RESULTS) break;
        float sum = 0;
        UNROLLED(warp, WARPS) sum += partial[warp][at];
        int place = at % SUMS;
        int tap = band * BAND_TAPS + place % BAND_TAPS;
        if (place == BAND_WEIGHTS) {
            if (band == 0) biases[filter] = sum;
        } else if (tap < TAPS) {
            weights[(filter * DEPTH + place / BAND_TAPS) * TAPS + tap] = sum;
        }
    }
}
