// The spread of each filter's outputs over all the boxes of a block, summed while the outputs are still in registers.
// They are measured from the block's first, so that a large mean costs no digits.
#pragma once
#include "halo.cuh"
#include "spread.cuh"

constexpr int BLOCK_N = WARPS_N * TILES_N * 8, BLOCKS_N = (FILTERS + BLOCK_N - 1) / BLOCK_N;
// A lane's neighbouring filters: those of JOINED tiles.
constexpr int WIDTH = 2 * JOINED;

struct Moments {
    // A lane brings WIDTH sums and as many sums of squares. The eight lanes with the same filters share them out.
    static constexpr int KEPT = (WIDTH + 3) / 4;
    using Sums = float[2 * WIDTH];

    float kept[TILES_N / JOINED][KEPT] = {};
    int count = 0;

    INLINE static float* origins() {
        __shared__ Pack<float, WIDTH> origins[BLOCK_N / WIDTH];
        return origins[0].values;
    }

    INLINE static void include(Sums& sums, Pack<float, WIDTH> values, Pack<float, WIDTH> origin) {
        UNROLLED(i, WIDTH) {
            float gap = values[i] - origin[i];
            sums[i] += gap, sums[WIDTH + i] += gap * gap;
        }
    }

    INLINE void keep(int joined, Sums& sums) {
        UNROLLED(level, 3) {
            int half = WIDTH >> level, bit = 16 >> level;
            bool upper = threadIdx.x & bit;
            if (half == 0) sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[0], bit);
            UNROLLED(i, WIDTH) if (i < half) {
                float given = upper ? sums[i] : sums[half + i], own = upper ? sums[half + i] : sums[i];
                sums[i] = own + __shfl_xor_sync(WHOLE_WARP, given, bit);
            }
        }
        UNROLLED(i, KEPT) kept[joined][i] += sums[i];
    }

    INLINE void count_sites(Site box, int batch) {
        count += min(BOX_N, batch - box.image) * min(BOX_H, OUT_H - box.y) * min(BOX_W, OUT_W - box.x);
    }

    // For all workers together, when the stages are no longer needed. `spreads` is [FILTERS, blocks / BLOCKS_N].
    INLINE void write(Spread* spreads, int warp_m, int first_filter) const {
        auto table = (float(*)[2][BLOCK_N])dynamic_shared();
        int lane = threadIdx.x % 32;
        await_workers();
        UNROLLED(joined, TILES_N / JOINED) UNROLLED(i, KEPT) {
            int place = lane / 4 * WIDTH / 4 + i;
            int filter = first_filter + (joined * 4 + lane % 4) * WIDTH + place % WIDTH;
            if (WIDTH > 2 || lane / 4 % 2 == 0) table[warp_m][place / WIDTH][filter] = kept[joined][i];
        }
        await_workers();
        for (int own = worker(); own < BLOCK_N; own += WORKERS) {
            float sum = 0, squares = 0;
            UNROLLED(warp, WARPS_M) sum += table[warp][0][own], squares += table[warp][1][own];
            float shift = sum / count;
            Spread spread{float(count), origins()[own] + shift, relu(squares - sum * shift)};
            int filter = blockIdx.x % BLOCKS_N * BLOCK_N + own;
            if (filter < FILTERS) spreads[filter * (gridDim.x / BLOCKS_N) + blockIdx.x / BLOCKS_N] = spread;
        }
    }
};
