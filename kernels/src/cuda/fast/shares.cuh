// What the two kernels for a convolution's weight and bias gradients have in common. For each tap, such a gradient is
// the sum over all sites of the output's gradient times the input.
//
// A block owns BLOCK_M filters, BLOCK_N channels and FILTER_H rows of taps, and sums over its share of the boxes. The
// first share goes to the result, and `add.cu` adds the others to it.
#pragma once
#include "halo.cuh"

constexpr int PLACES = POOL * POOL;
constexpr int BLOCKS_M = (FILTERS + BLOCK_M - 1) / BLOCK_M, BLOCKS_N = (CHANNELS + BLOCK_N - 1) / BLOCK_N;
constexpr int WEIGHTS = FILTERS * CHANNELS * TAPS * BANDS;
// The gradient follows the halo in a stage.
constexpr int STAGE_GRAIN = WARPGROUPS ? 1024 : 128;
constexpr int GRADIENT_START = (BOX_N * IMAGE_BYTES + STAGE_GRAIN - 1) / STAGE_GRAIN * STAGE_GRAIN;
// A filter's sums in shared memory: its weights in their final order, then its bias.
constexpr int SUMS_PITCH = BLOCK_N * TAPS + 1;

struct Correlation : Images {
    const Element* gradient;
    const Mask* mask;
    // Each later share is all weights, then all biases.
    float *weights, *biases, *later_shares;
    Size boxes;
};

using Outputs = Overlap<BOX_N, BOX_H, BOX_W, OUT_H, OUT_W>;

struct Share {
    int first_filter = blockIdx.x % BLOCKS_M * BLOCK_M, first_channel = blockIdx.x / BLOCKS_M % BLOCKS_N * BLOCK_N;
    int band = BANDS == 1 ? 0 : blockIdx.x / (BLOCKS_M * BLOCKS_N);

    INLINE u32 jobs(const Correlation& a) const { return share_of(a.boxes, blockIdx.y, gridDim.y); }
    INLINE u32 box(u32 job) const { return blockIdx.y + job * gridDim.y; }
    INLINE Halo::Part part(u32 job) const { return {box(job), first_channel / E, band * FILTER_H * DILATION_H}; }

    // The outputs of a job, for a loader of this filter of the block.
    INLINE Outputs outputs(const Correlation& a, u32 job, int filter) const {
        Site first = Site::first_of_box(box(job));
        return {first.image, first.y, first.x, FILTERS % BLOCK_M == 0 || first_filter + filter < FILTERS ? a.batch : 0};
    }

    INLINE float* weights(const Correlation& a) const {
        return blockIdx.y == 0 ? a.weights : a.later_shares + u64(blockIdx.y - 1) * (WEIGHTS + FILTERS);
    }

    // `filter` counts from the block's first.
    INLINE void write_bias(const Correlation& a, int filter, float sum) const {
        float* biases = blockIdx.y == 0 ? a.biases : weights(a) + WEIGHTS;
        if (first_channel == 0 && band == 0 && first_filter + filter < FILTERS) biases[first_filter + filter] = sum;
    }

    // For all workers. `total(at)` is a sum from shared memory.
    template <class Total>
    INLINE void write_weights(const Correlation& a, Total total) const {
        constexpr int KEPT = (CHANNELS < BLOCK_N ? CHANNELS : BLOCK_N) * TAPS;
        float* first = weights(a) + band * TAPS;
#pragma unroll 8
        for (u32 index = worker(); index < BLOCK_M * KEPT; index += WORKERS) {
            u32 row = index / KEPT, column = index % KEPT;
            u32 filter = first_filter + row, channel = first_channel + column / TAPS;
            u32 at = BANDS == 1 ? (filter * CHANNELS + first_channel) * TAPS + column
                                : (filter * CHANNELS + channel) * TAPS * BANDS + column % TAPS;
            bool real = filter < FILTERS && (CHANNELS % BLOCK_N == 0 || channel < CHANNELS);
            if (real) first[at] = total(row * SUMS_PITCH + column);
        }
    }
};
