// A convolution's weight and bias gradients, by warpgroups.
//
// The rows of the sums are the units of all taps in turn, since only the left factor can be gathered from the halo. The
// right factor is the output's gradient, which the loaders expand and lay out as the tensor cores read it.
#include "shares.cuh"

// The sites in a step, and the steps for each place of the pooling window.
constexpr int DEPTH = 2 * E, STEPS = (SITES + DEPTH - 1) / DEPTH;
// The units in a site's gradient.
constexpr int ACROSS = BLOCK_M / E;

// Tensor cores take bf16 as it is, in panels of eight units: [panel][site][unit], swizzled. They need tf32 along the sum,
// so a loader transposes four sites: [four sites][filter of the unit][unit of filters].
struct Gradients {
    static constexpr int TOGETHER = E == 4 ? 4 : 1, PANEL_BYTES = PLACES * STEPS * DEPTH * 128;
    using Units = Pieces<STEPS * DEPTH / TOGETHER * ACROSS, ACROSS>;

    Held<GRADIENT_MASK, FILTERS> held[Units::ROUNDS][TOGETHER];
    float biases[E] = {};

    INLINE static u64 factor(const u8* first, int step) {
        if constexpr (E == 4) return describe(first, BLOCK_M * 16, 128) + step * 2 * BLOCK_M;
        else return (describe(first, PANEL_BYTES, 1024) | SWIZZLED) + step * DEPTH * 8;
    }

    INLINE static int filter_of(int column) { return E == 4 ? column % ACROSS * 4 + column / ACROSS : column; }

    // Where this thread's unit `i` of a run of sites goes.
    INLINE static Unit* place(u8* first, u32 run, int i) {
        u32 unit = Units::place();
        if constexpr (E == 4) return (Unit*)first + ((run * 4 + i) * ACROSS + unit);
        else return (Unit*)first + (unit / 8 * (PANEL_BYTES / 16) + run * 8 + (unit ^ run) % 8);
    }

    INLINE void start(u8* first, const Correlation& a, Share share, u32 job) {
        Outputs outputs = share.outputs(a, job, Units::place() * E);
        int filter = share.first_filter + Units::place() * E;
        UNROLLED(round, Units::ROUNDS) if (Units::has(round)) UNROLLED(i, TOGETHER) {
            Outputs::Pixel pixel(min(Units::run(round) * TOGETHER + i, SITES));
            bool real = outputs.holds(pixel);
            u32 at = real ? (outputs.first + pixel.offset) * FILTERS + filter : 0;
            if constexpr (DIRECT_GRADIENT) copy_async<16>(place(first, Units::run(round), i), a.gradient + at, real);
            else held[round][i].load(a.gradient, a.mask, at, filter, real);
        }
    }

    INLINE void finish(u8* first) {
        UNROLLED(round, Units::ROUNDS) if (Units::has(round)) UNROLLED(corner, PLACES) {
            int run = corner * (STEPS * DEPTH / TOGETHER) + Units::run(round);
            Unit units[TOGETHER];
            UNROLLED(i, TOGETHER) {
                units[i] = DIRECT_GRADIENT ? *place(first, run, i) : held[round][i].unmasked(corner);
                if (BIAS) UNROLLED(j, E) biases[j] += unpacked(units[i])[j];
            }
            if constexpr (E == 8 && !DIRECT_GRADIENT) *place(first, run, 0) = units[0];
            if constexpr (E == 4) UNROLLED(j, 4) {
                Unit column;
                UNROLLED(i, TOGETHER) column[i] = units[i][j];
                *place(first, run, j) = column;
            }
        }
        publish_stores();
    }

    // For all loaders together.
    INLINE void write_biases(const Correlation& a, Share share) const {
        __shared__ float table[LOADERS * E];
        UNROLLED(j, E) table[threadIdx.x * E + j] = biases[j];
        await_loaders();
        for (int filter = threadIdx.x; filter < BLOCK_M; filter += LOADERS) {
            float sum = 0;
            UNROLLED(run, LOADERS / ACROSS) sum += table[run * BLOCK_M + filter];
            share.write_bias(a, filter, sum);
        }
    }
};

using Sums = float[TILES_M][BLOCK_M / 8][4];

// A row of the sums. In tf32 a lane's upper and lower rows are neighbouring channels, so that it reads them at once.
struct Row {
    int tap, channel;

    INLINE Row(int m, int lower, int row) {
        u32 index = (m * (WORKERS / 32) + worker() / 32) * 16 + (E == 4 ? 2 * row + lower : 8 * lower + row);
        tap = index / BLOCK_N, channel = index % BLOCK_N;
    }

    // From a site's first tap, for a place of the pooling window. Rows past the last tap repeat the first ones.
    INLINE int offset(int place) const {
        u32 y = tap % TAPS / FILTER_W * DILATION_H + place / POOL * STRIDE_H;
        u32 x = tap % FILTER_W * DILATION_W + place % POOL * STRIDE_W;
        return y * ROW_BYTES + column_offset(x) + channel * sizeof(Element);
    }
};

INLINE void multiply(Sums& sums, const u8* stage, const int (&rows)[PLACES][TILES_M]) {
    int lane = threadIdx.x % 32;
    UNROLLED(step, STEPS) {
        const u8* sites[2];
        UNROLLED(i, 2) sites[i] = stage + site_offset(step * DEPTH + (E == 4 ? lane % 4 + 4 * i : lane / 16 * 8 + lane % 8));
        UNROLLED(place, PLACES) {
            u32 a[TILES_M][4];
            UNROLLED(m, TILES_M) {
                if constexpr (E == 8) load_transposed(a[m], sites[0] + rows[place][m]);
                else UNROLLED(i, 2) load_pair(a[m] + 2 * i, sites[i] + rows[place][m]);
            }
            u64 b = Gradients::factor(stage + GRADIENT_START, place * STEPS + step);
            start_products([&]() INLINED { UNROLLED(m, TILES_M) WGMMA(sums[m], a[m], b); });
        }
    }
    await_products(sums);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1) correlate_groups(const Correlation a) {
    Share share;
    u32 jobs = share.jobs(a);
    Halo halo;
    Gradients gradients;
    auto start = [&](u8* stage, u32 job) INLINED {
        halo.start(stage, a, share.part(job));
        gradients.start(stage + GRADIENT_START, a, share, job);
    };
    auto complete = [&](u8* stage, u32 job) INLINED {
        halo.finish(stage, a, share.part(job));
        gradients.finish(stage + GRADIENT_START);
        if constexpr (BIAS) if (job + 1 == jobs) gradients.write_biases(a, share);
    };
    run_jobs<Halo::DIRECT && DIRECT_GRADIENT>(jobs, start, complete, [&](auto next) INLINED {
        int lane = threadIdx.x % 32, rows[PLACES][TILES_M];
        UNROLLED(place, PLACES) UNROLLED(m, TILES_M) {
            rows[place][m] = (E == 4 ? Row(m, 0, lane / 4) : Row(m, lane / 8 % 2, 0)).offset(place);
        }
        Sums sums = {};
#pragma unroll 1
        for (u32 job = 0; job < jobs; job++) next([&](u8* stage) INLINED { multiply(sums, stage, rows); });

        float* gathered = (float*)dynamic_shared();
        await_workers();
        UNROLLED(m, TILES_M) UNROLLED(lower, 2) {
            Row row(m, lower, lane / 4);
            if (row.tap < TAPS) UNROLLED(n, BLOCK_M / 8) UNROLLED(i, 2) {
                int filter = Gradients::filter_of(n * 8 + lane % 4 * 2 + i);
                gathered[filter * SUMS_PITCH + row.channel * TAPS + row.tap] = sums[m][n][2 * lower + i];
            }
        }
        await_workers();
        share.write_weights(a, [&](int at) INLINED { return gathered[at]; });
    });
}
