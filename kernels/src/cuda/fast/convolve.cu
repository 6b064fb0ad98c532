// A convolution's forward pass, with bias, ReLU, pooling and the moments of the result. With a flipped filter over the
// expanded gradient, it is also the input gradient.
//
// A block keeps to BLOCK_N filters, takes a box of sites at a time, and walks the channels in chunks of UNITS units.
#include "moments.cuh"

// A step is two units, which need not belong to one tap. pack.cu lays out the weights.
constexpr int STEPS = (TAPS * UNITS + 1) / 2, WEIGHT_UNITS = STEPS * BLOCK_N * 2, WEIGHT_BYTES = WEIGHT_UNITS * 16;
// With pooling, a site's four pixels are the upper and lower rows of two tiles, all in one lane. Each phase of a site
// has a tile of its own.
constexpr int PHASES = SPREAD_H * SPREAD_W;
constexpr int TILES_PER_SITE = POOL * PHASES, SITES_PER_WARP = TILES_M * 16 / (POOL * TILES_PER_SITE);

struct Convolution : Images {
    const Unit* packed;
    const float* bias;
    Element* output;
    u8* winners;
    Spread* spreads;
    Size boxes;
};

using Sums = float[TILES_M][TILES_N][4];

// How far a unit of a step reaches from a site's first tap, for the pixels of tile `m`, with a stride's gaps counted.
// The unit that pads an odd count has zero weights.
struct Reach {
    int down, across, unit;

    __device__ constexpr Reach(u32 index, int m)
        : down(index / UNITS % TAPS / FILTER_W * DILATION_H + m % PHASES / SPREAD_W - SKEW_H),
          across(index / UNITS % FILTER_W * DILATION_W + m % SPREAD_W - SKEW_W + m % POOL * STRIDE_W),
          unit(index % UNITS) {}

    // With phases, the two units of a step belong to one tap, so they agree in this.
    __device__ constexpr bool lands() const { return down % SPREAD_H == 0 && across % SPREAD_W == 0; }
    __device__ constexpr int offset() const {
        return down / SPREAD_H * ROW_BYTES + column_offset(across / SPREAD_W) + unit * 16;
    }
};

// Which of its warp's sites a row of tile `m` belongs to.
__device__ constexpr int site_of(int m, int lower, int row) {
    return POOL == 2 ? m / 2 * 8 + row : m / PHASES * 16 + lower * 8 + row;
}

__device__ int row_offset(int first_site, int m, int lower, int row) {
    return site_offset(first_site + site_of(m, lower, row)) + (POOL == 2 ? lower * STRIDE_H * ROW_BYTES : 0);
}

INLINE void multiply(Sums& sums, const u8* halo, const u8* weights, const int (&rows)[TILES_M][2]) {
    int lane = threadIdx.x % 32;
    if constexpr (TENSOR_CORES) {
        UNROLLED(step, STEPS) {
            u32 a[TILES_M][4];
            auto lands = [&](int m) INLINED { return Reach(2 * step, m).lands(); };
            UNROLLED(m, TILES_M) if (lands(m)) {
                int first = Reach(2 * step, m).offset(), second = Reach(2 * step + 1, m).offset();
                load_matrices(a[m], halo + rows[m][0] + lane / 16 * (second - first) + first);
            }
#if WARPGROUPS
            u64 b = describe(weights, 128, 256) + step * BLOCK_N * 2;
            start_products([&]() INLINED { UNROLLED(m, TILES_M) if (lands(m)) WGMMA(sums[m], a[m], b); });
            if (step + 1 == STEPS) await_products(sums);
#else
            u32 b[(TILES_N + 1) / 2][4];
            UNROLLED(n, (TILES_N + 1) / 2) load_matrices(b[n], weights + step * BLOCK_N * 32 + n * 512 + lane * 16);
            UNROLLED(n, TILES_N) UNROLLED(m, TILES_M) if (lands(m)) mma<Element>(sums[m][n], a[m], b[n / 2] + n % 2 * 2);
#endif
        }
    } else {
#pragma unroll 2
        for (u32 unit = 0; unit < TAPS * UNITS; unit++) {
            Pack<float, 4> b[TILES_N][2];
            const u8* columns = weights + unit / 2 * BLOCK_N * 32 + unit % 2 * 128 + lane % 4 * 32;
            UNROLLED(n, TILES_N) UNROLLED(j, 2) b[n][j] = load<4>((const float*)(columns + n * 256 + j * 16));
            UNROLLED(m, TILES_M) if (Reach(unit, m).lands()) {
                Pack<float, 4> a[2];
                UNROLLED(i, 2) a[i] = load<4>((const float*)(halo + rows[m][i] + Reach(unit, m).offset()));
                UNROLLED(k, 4) UNROLLED(n, TILES_N) UNROLLED(i, 4) sums[m][n][i] += a[i / 2][k] * b[n][i % 2][k];
            }
        }
    }
}

// A lane's WIDTH outputs in one row of a tile: pooled, with the bias and ReLU, and rounded as they are stored.
struct Outputs {
    Pack<Element, WIDTH> stored;
    Pack<u8, WIDTH> winners;

    INLINE Outputs(const Sums& sums, int m, int lower, int joined, Pack<float, WIDTH> bias) {
        Pack<float, WIDTH> values;
        UNROLLED(i, WIDTH) {
            int n = joined * JOINED + i / 2, winner = 0;
            float best = sums[m][n][2 * lower + i % 2];
            if constexpr (POOL == 2) UNROLLED(place, 4) {
                float challenger = sums[m + place % 2][n][place / 2 * 2 + i % 2];
                if (place > 0 && beats(challenger, best)) best = challenger, winner = place;
            }
            if (BIAS) best += bias[i];
            winners[i] = RELU && best <= 0 ? BLOCKED : winner;
            values[i] = RELU ? relu(best) : best;
        }
        store(stored.values, values);
    }

    INLINE void write(const Convolution& a, int site, int filter) const {
        u32 at = site * FILTERS + filter;
        if constexpr (FILTERS % WIDTH == 0) {
            if (FILTERS % BLOCK_N != 0 && filter >= FILTERS) return;
            pack_at<WIDTH>(a.output + at) = stored;
            if (POOL == 2) pack_at<WIDTH>(a.winners + at) = winners;
        } else {
            UNROLLED(i, WIDTH) if (filter + i < FILTERS) a.output[at + i] = stored[i];
        }
    }
};

// `first_filter` counts from the block's.
INLINE void finish(const Convolution& a, const Sums& sums, Moments& moments, Site box, int first_site, int first_filter) {
    int lane = threadIdx.x % 32, block_filter = blockIdx.x % BLOCKS_N * BLOCK_N;
    auto own_filter = [&](int joined) INLINED { return first_filter + (joined * 4 + lane % 4) * WIDTH; };
    auto biases = [&](int joined) INLINED {
        Pack<float, WIDTH> bias{};
        if (BIAS) UNROLLED(i, WIDTH) bias[i] = __ldg(a.bias + min(block_filter + own_filter(joined) + i, FILTERS - 1));
        return bias;
    };
    if (MOMENTS && moments.count == 0) {
        if (first_site == 0 && lane < 4) UNROLLED(joined, TILES_N / JOINED) {
            Outputs first(sums, 0, 0, joined, biases(joined));
            store(Moments::origins() + own_filter(joined), load<WIDTH>(first.stored.values));
        }
        await_workers();
    }
    UNROLLED(joined, TILES_N / JOINED) {
        Pack<float, WIDTH> bias = biases(joined), origin;
        if (MOMENTS) origin = load<WIDTH>(Moments::origins() + own_filter(joined));
        Moments::Sums totals = {};
        UNROLLED(site_tile, TILES_M / POOL) UNROLLED(lower, 2 / POOL) {
            int m = site_tile * POOL;
            int site = box.output(first_site + site_of(m, lower, lane / 4), a.batch, m % PHASES);
            Outputs outputs(sums, m, lower, joined, bias);
            if (site >= 0) outputs.write(a, site, block_filter + own_filter(joined));
            if (site >= 0 && MOMENTS) Moments::include(totals, load<WIDTH>(outputs.stored.values), origin);
        }
        if (MOMENTS) moments.keep(joined, totals);
    }
    if (MOMENTS) moments.count_sites(box, a.batch);
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) convolve(const Convolution a) {
    u32 first_box = blockIdx.x / BLOCKS_N, box_step = gridDim.x / BLOCKS_N;
    Halo halo;
    auto part = [&](u32 job) INLINED { return Halo::Part(first_box + job / CHUNKS * box_step, job % CHUNKS * UNITS); };
    auto start = [&](u8* stage, u32 job) INLINED {
        copy_units<WEIGHT_UNITS>(job, a.packed + (blockIdx.x % BLOCKS_N * CHUNKS + job % CHUNKS) * WEIGHT_UNITS);
        halo.start(stage + WEIGHT_BYTES, a, part(job));
    };
    auto complete = [&](u8* stage, u32 job) INLINED { halo.finish(stage + WEIGHT_BYTES, a, part(job)); };
    auto work = [&](auto next) INLINED {
        int lane = threadIdx.x % 32, warp_m = worker() / 32 % WARPS_M;
        // The shuffle shows the compiler that a warp agrees on its weights.
        int first_tile = WARPS_N == 1 ? 0 : __shfl_sync(WHOLE_WARP, worker() / 32 / WARPS_M, 0) * TILES_N;
        int first_site = warp_m * SITES_PER_WARP;
        // For tensor cores a lane points at the row that it loads for the warp; otherwise at the two that it sums.
        int rows[TILES_M][2];
        UNROLLED(m, TILES_M) UNROLLED(i, 2) {
            rows[m][i] = row_offset(first_site, m, TENSOR_CORES ? lane / 8 % 2 : i, TENSOR_CORES ? lane % 8 : lane / 4);
        }
        Moments moments;
#pragma unroll 1
        for (u32 box = first_box; box < u32(a.boxes); box += box_step) {
            Sums sums = {};
#pragma unroll 1
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                next([&](u8* stage) INLINED { multiply(sums, stage + WEIGHT_BYTES, stage + first_tile * 256, rows); });
            }
            finish(a, sums, moments, Site::first_of_box(box), first_site, first_tile * 8);
        }
        if (MOMENTS) moments.write(a.spreads, warp_m, first_tile * 8);
    };
    run_jobs<Halo::DIRECT>(share_of(a.boxes, first_box, box_step) * CHUNKS, start, complete, work);
}
