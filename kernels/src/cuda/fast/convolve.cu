// A convolution's forward pass, with bias, ReLU and pooling. With a flipped filter over the expanded gradient, it is
// also the input gradient.
//
// A block takes a box of sites and BLOCK_N filters at a time, and walks the channels in chunks of UNITS units. While it
// multiplies one chunk, the next arrives in the other stage of shared memory.
#include "halo.cuh"

constexpr int TAPS = FILTER_H * FILTER_W;
// A step is two units, which need not belong to one tap.
constexpr int STEPS = (TAPS * UNITS + 1) / 2;
constexpr int BLOCK_N = WARPS_N * TILES_N * 8, BLOCKS_N = (FILTERS + BLOCK_N - 1) / BLOCK_N;
constexpr int WEIGHT_UNITS = STEPS * BLOCK_N * 2, WEIGHT_BYTES = WEIGHT_UNITS * 16;
// The filters of this many tiles are shuffled so that each lane's are neighbours, and are stored together.
constexpr int JOINED = TILES_N % 4 == 0 && E == 8 ? 4 : TILES_N % 2 == 0 ? 2 : 1;
// With pooling, a site's four pixels are the upper and lower rows of two tiles, all in one lane.
constexpr int TILES_PER_SITE = POOL, SITES_PER_WARP = TILES_M * 16 / (POOL * POOL);

struct Packing {
    const float* weight;
    Unit* packed;
};

// Packed weights are [block of filters][chunk][step][tile][unit of the step][filter of the tile] units.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const Packing a) {
    u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= BLOCKS_N * CHUNKS * WEIGHT_UNITS) return;
    int column = index % 8, tile = index / 16 % (BLOCK_N / 8), unit = index / (2 * BLOCK_N) % STEPS * 2 + index / 8 % 2;
    int shuffled = tile / JOINED * JOINED * 8 + (column / 2 * JOINED + tile % JOINED) * 2 + column % 2;
    int filter = index / (CHUNKS * WEIGHT_UNITS) * BLOCK_N + shuffled;
    int tap = unit / UNITS, first_channel = (index / WEIGHT_UNITS % CHUNKS * UNITS + unit % UNITS) * E;
    Pack<float, E> values;
    UNROLLED(i, E) {
        int channel = first_channel + i;
        int at = FLIPPED ? (channel * FILTERS + filter) * TAPS + (TAPS - 1 - tap)
                         : (filter * CHANNELS + channel) * TAPS + tap;
        values[i] = filter < FILTERS && channel < CHANNELS && tap < TAPS ? a.weight[at] : 0;
        if (TENSOR_CORES && E == 4) values[i] = __uint_as_float(to_tf32(values[i]));
    }
    store((Element*)(a.packed + index), values);
}

struct Convolution {
    const Element* source;
    const void* mask;
    const Unit* packed;
    const float* bias;
    Element* output;
    u8* winners;
    Size batch, items;
};

using Sums = float[TILES_M][TILES_N][4];

// Where a unit of a step reads, from a site's first tap, for the pixels of tile `m`. The unit that pads an odd count
// has zero weights.
__device__ constexpr int unit_offset(u32 unit, int m) {
    u32 tap = unit / UNITS % TAPS;
    int column = m % TILES_PER_SITE * STRIDE_W + tap % FILTER_W * DILATION_W;
    return tap / FILTER_W * DILATION_H * ROW_BYTES + column_offset(column) + unit % UNITS * 16;
}

// Which of its warp's sites a row of tile `m` belongs to.
__device__ constexpr int site_of(int m, int lower, int row) {
    return POOL == 2 ? m / 2 * 8 + row : m * 16 + lower * 8 + row;
}

__device__ int row_offset(int first_site, int m, int lower, int row) {
    return site_offset(first_site + site_of(m, lower, row)) + (POOL == 2 ? lower * STRIDE_H * ROW_BYTES : 0);
}

__device__ __forceinline__ void multiply(Sums& sums, const u8* halo, const u8* weights, const int (&rows)[TILES_M][2]) {
    int lane = threadIdx.x % 32;
    if constexpr (TENSOR_CORES) {
        UNROLLED(step, STEPS) {
            u32 a[TILES_M][4], b[(TILES_N + 1) / 2][4];
            UNROLLED(m, TILES_M) {
                int first = unit_offset(2 * step, m), second = unit_offset(2 * step + 1, m);
                load_matrices(a[m], halo + rows[m][0] + lane / 16 * (second - first) + first);
            }
            UNROLLED(n, (TILES_N + 1) / 2) load_matrices(b[n], weights + step * BLOCK_N * 32 + n * 512 + lane * 16);
            UNROLLED(n, TILES_N) UNROLLED(m, TILES_M) mma<Element>(sums[m][n], a[m], b[n / 2] + n % 2 * 2);
        }
    } else {
#pragma unroll 2
        for (u32 unit = 0; unit < TAPS * UNITS; unit++) {
            Pack<float, 4> a[TILES_M][2], b[TILES_N][2];
            const u8* columns = weights + unit / 2 * BLOCK_N * 32 + unit % 2 * 128 + lane % 4 * 32;
            UNROLLED(m, TILES_M) UNROLLED(i, 2) {
                a[m][i] = load<4>((const float*)(halo + rows[m][i] + unit_offset(unit, m)));
            }
            UNROLLED(n, TILES_N) UNROLLED(j, 2) b[n][j] = load<4>((const float*)(columns + n * 256 + j * 16));
            UNROLLED(k, 4) UNROLLED(m, TILES_M) UNROLLED(n, TILES_N) UNROLLED(i, 4) {
                sums[m][n][i] += a[m][i / 2][k] * b[n][i % 2][k];
            }
        }
    }
}

// Pools a warp's sums, adds the bias, applies ReLU and stores them.
__device__ __forceinline__ void finish(const Convolution& a, const Sums& sums, Site box, int first_site,
                                       int first_filter) {
    constexpr int WIDTH = 2 * JOINED;
    int lane = threadIdx.x % 32;
    UNROLLED(joined, TILES_N / JOINED) {
        int filter = first_filter + (joined * 4 + lane % 4) * WIDTH;
        if (FILTERS % BLOCK_N != 0 && filter >= FILTERS) continue;
        Pack<float, WIDTH> bias{};
        if (BIAS) UNROLLED(i, JOINED) pack_at<2>(bias.values + 2 * i) = load<2>(a.bias + filter + 2 * i);
        UNROLLED(site_tile, TILES_M / TILES_PER_SITE) UNROLLED(lower, 2 / POOL) {
            int m = site_tile * TILES_PER_SITE, site = box.output(first_site + site_of(m, lower, lane / 4), a.batch);
            Pack<float, WIDTH> values;
            Pack<u8, WIDTH> winners;
            UNROLLED(i, WIDTH) {
                int n = joined * JOINED + i / 2, winner = 0;
                float best = sums[m][n][2 * lower + i % 2];
                if constexpr (POOL == 2) UNROLLED(place, 4) {
                    float challenger = sums[m + place % 2][n][place / 2 * 2 + i % 2];
                    if (place > 0 && beats(challenger, best)) best = challenger, winner = place;
                }
                best += bias[i];
                winners[i] = RELU && best <= 0 ? BLOCKED : winner;
                values[i] = RELU ? relu(best) : best;
            }
            if (site < 0) continue;
            store(a.output + u32(site * FILTERS + filter), values);
            if (POOL == 2) pack_at<WIDTH>(a.winners + u32(site * FILTERS + filter)) = winners;
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) convolve(const Convolution a) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int first_site = warp / WARPS_N * SITES_PER_WARP, first_tile = warp % WARPS_N * TILES_N;
    // For tensor cores a lane points at the row that it loads for the warp; otherwise at the two that it sums.
    int rows[TILES_M][2];
    UNROLLED(m, TILES_M) UNROLLED(i, 2) {
        rows[m][i] = row_offset(first_site, m, TENSOR_CORES ? lane / 8 % 2 : i, TENSOR_CORES ? lane % 8 : lane / 4);
    }

    Halo halo;
    auto start = [&](u8* stage, u32 item, int chunk) {
        Site box = Site::first_of_box(item / BLOCKS_N);
        halo.start(stage + WEIGHT_BYTES, a.source, a.mask, a.batch, box, 0, chunk * UNITS);
        const Unit* weights = a.packed + (item % BLOCKS_N * CHUNKS + chunk) * WEIGHT_UNITS + threadIdx.x;
        UNROLLED(round, (WEIGHT_UNITS + BLOCK - 1) / BLOCK) if (takes_part(round, WEIGHT_UNITS)) {
            copy_async<16>((Unit*)stage + round * BLOCK + threadIdx.x, weights + round * BLOCK, true);
        }
    };
    int turn = 0;
    start(dynamic_shared(), blockIdx.x, 0);
    for (u32 item = blockIdx.x; item < u32(a.items); item += gridDim.x) {
        Sums sums = {};
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            u8* stage = dynamic_shared() + turn * STAGE_BYTES;
            turn ^= 1;
            halo.finish(stage + WEIGHT_BYTES);
            await_copies();
            __syncthreads();
            bool last = chunk + 1 == CHUNKS;
            u32 next = last ? item + gridDim.x : item;
            if (next < u32(a.items)) start(dynamic_shared() + turn * STAGE_BYTES, next, last ? 0 : chunk + 1);
            multiply(sums, stage + WEIGHT_BYTES, stage + first_tile * 256, rows);
        }
        finish(a, sums, Site::first_of_box(item / BLOCKS_N), first_site, item % BLOCKS_N * BLOCK_N + first_tile * 8);
    }
}
