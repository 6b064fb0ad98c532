// Adds the later shares of a weight's and a bias's gradient to the first, in a fixed order.
#include "common.cuh"

struct Shares {
    // Each is `pitch` long: all weights, then the biases.
    const float* later;
    float *weights, *biases;
    Size later_count, pitch, weight_count, count;
    // A block has this many threads on neighbouring results, and its others on other shares of the same.
    Divisor across;
};

KERNEL add_shares(const Shares a) {
    await_turn();
    __shared__ Floats partial[THREADS];
    Index level = threadIdx.x, at = (Index(blockIdx.x) * a.across + a.across.peel(level)) * V;
    Index depth = a.across.quotient(THREADS);
    float* result = at < a.weight_count ? a.weights + at : a.biases + (at - a.weight_count);
    bool real = at < a.count;
    Floats sum = real && level == 0 ? load(result) : Floats{};
    auto add = [&](Floats values) { UNROLLED(i, V) sum[i] += values[i]; };
#pragma unroll 4
    for (Index share = level; real && share < a.later_count; share += depth) add(load(a.later + share * a.pitch + at));
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (level != 0 || !real) return;
#pragma unroll 4
    for (Index other = 1; other < depth; other++) add(partial[other * a.across + threadIdx.x]);
    store(result, sum);
}
