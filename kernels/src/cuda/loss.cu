// Cross-entropy, and the running totals of an epoch. One block serves a usual batch, so that one launch is enough.
#include "common.cuh"

constexpr int MOST_THREADS = 1024;

// For loops that are short or read what is already in the cache: unrolled, they would only be more code to fetch.
#define ROLLED _Pragma("unroll 1") for

// `lanes` neighbouring threads, a power of two up to 32, share a row.
struct Rows {
    const Element* logits;
    const u32* labels;
    Size rows, classes;
    Divisor lanes;

    // Calls `visit(row, lane, real)`. Whole warps must shuffle together, so spare threads repeat the last row.
    template <class Visit>
    __device__ void each(Visit visit) const {
        Index slot = threadIdx.x, lane = lanes.peel(slot), slots = lanes.quotient(blockDim.x);
        ROLLED (Index first = Index(blockIdx.x) * slots; first < rows; first += Index(gridDim.x) * slots) {
            visit(min(first + slot, rows - 1), lane, first + slot < rows);
        }
    }
};

__device__ float lane_sum(float value, int lanes) {
    for (int gap = lanes / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, gap);
    return value;
}

// The first warp gets the sum.
__device__ float block_sum(float value) {
    __shared__ float warps[MOST_THREADS / 32];
    value = lane_sum(value, 32);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return threadIdx.x < 32 ? lane_sum(threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0, 32) : 0;
}

struct CrossEntropy : Rows {
    // Each block's share of the mean.
    float* losses;
    Element* dlogits;
    Real smoothing;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) cross_entropy(CrossEntropy a) {
    await_turn();
    float loss = 0, share = 1 / float(a.rows), spread = a.smoothing / float(a.classes), kept = 1 - a.smoothing;
    a.each([&](Index row, Index lane, bool real) {
        const Element* logits = a.logits + row * a.classes;
        long long label = a.labels[row];
        float top = -infinity(), total = 0;
        for (Index c = lane; c < a.classes; c += a.lanes) top = fmaxf(top, widen(logits[c]));
        ROLLED (int gap = a.lanes / 2; gap > 0; gap /= 2) top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
        ROLLED (Index c = lane; c < a.classes; c += a.lanes) total += expf(widen(logits[c]) - top);
        total = lane_sum(total, a.lanes);
        if (!real) return;
        if (label >= a.classes) loss = not_a_number();
        float log_total = logf(total), scale = 1 / total;
        ROLLED (Index c = lane; c < a.classes; c += a.lanes) {
            float shifted = widen(logits[c]) - top, target = c == label ? kept + spread : spread;
            // A class that is ruled out with an infinite logit costs nothing unless it is wanted.
            if (target != 0) loss += target * (log_total - shifted);
            a.dlogits[row * a.classes + c] = narrow<Element>((expf(shifted) * scale - target) * share);
        }
    });
    loss = block_sum(loss);
    if (threadIdx.x == 0) a.losses[blockIdx.x] = loss / float(a.rows);
}

// With no `totals`, each block writes how many rows it found right to `counts`. Otherwise the one block adds its own
// to the `counted` that are there.
struct Tally : Rows {
    const float* loss;
    double* totals;
    float* counts;
    Size counted;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) tally(Tally a) {
    await_turn();
    // Read early, to wait for it and the logits at once.
    bool writer = a.totals && threadIdx.x < 3;
    double before = writer ? a.totals[threadIdx.x] : 0, loss = writer ? *a.loss : 0;
    float right = 0;
    if (a.logits) a.each([&](Index row, Index lane, bool real) {
        u32 label = a.labels[row];
        const Element* logits = a.logits + row * a.classes;
        Best best = Best::none();
        for (Index c = lane; c < a.classes; c += a.lanes) best = best.merge({widen(logits[c]), u32(c)});
        ROLLED (int gap = a.lanes / 2; gap > 0; gap /= 2) {
            float value = __shfl_xor_sync(WHOLE_WARP, best.value, gap);
            best = best.merge({value, __shfl_xor_sync(WHOLE_WARP, best.place, gap)});
        }
        right += real && lane == 0 && best.place == label;
    });
    double all_right = block_sum(right), rows = Index(a.rows);
    if (!a.totals && threadIdx.x == 0) a.counts[blockIdx.x] = all_right;
    if (!writer) return;
    ROLLED (Index block = 0; block < a.counted; block++) all_right += a.counts[block];
    a.totals[threadIdx.x] = before + (threadIdx.x == 0 ? loss * rows : threadIdx.x == 1 ? all_right : rows);
}
