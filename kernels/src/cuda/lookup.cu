// Rows of a table, by index.
#include "common.cuh"

struct Lookup {
    const float* from;
    const u32* indices;
    float* to;
    Size entries, picks, width;
    // The threads that share a written row; for the gradient, the blocks.
    Divisor row_pieces;
    Size count;
};

KERNEL lookup(Lookup a) {
    await_turn();
    Index pick = thread_index();
    if (pick >= a.count) return;
    Index column = a.row_pieces.peel(pick) * V;
    u32 entry = a.indices[pick];
    Floats values;
    UNROLLED(i, V) values[i] = not_a_number();
    if (entry < a.entries.value) values = load(a.from + Index(entry) * a.width + column);
    store(a.to + pick * a.width + column, values);
}

// A block owns 32 packs of one entry. Its warps look through the indices in turn, 32 at a time. Each adds the rows that
// it finds in their order, and then the warps' sums are added in theirs.
extern "C" __global__ void __launch_bounds__(GRADIENT_THREADS) lookup_gradient(Lookup a) {
    await_turn();
    // The rows that a warp loads before it adds any.
    constexpr int AHEAD = 4;
    __shared__ Floats sums[GRADIENT_THREADS];
    Index entry = blockIdx.x, lane = threadIdx.x % 32;
    Index column = (a.row_pieces.peel(entry) * 32 + lane) * V;
    auto picks_entry = [&](Index pick) { return pick < a.picks && a.indices[pick] == u64(entry); };
    Floats sum = {};
    bool is_next = picks_entry(threadIdx.x);
    for (Index first = threadIdx.x - lane; first < a.picks; first += GRADIENT_THREADS) {
        u32 matches = __ballot_sync(WHOLE_WARP, is_next);
        is_next = picks_entry(first + GRADIENT_THREADS + lane);
        while (matches && column < a.width) {
            Floats rows[AHEAD] = {};
            UNROLLED(row, AHEAD) {
                if (matches) rows[row] = load(a.from + (first + __ffs(matches) - 1) * a.width + column);
                matches &= matches - 1;
            }
            UNROLLED(row, AHEAD) UNROLLED(i, V) sum[i] += rows[row][i];
        }
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || column >= a.width) return;
    for (int other = lane + 32; other < GRADIENT_THREADS; other += 32) UNROLLED(i, V) sum[i] += sums[other][i];
    store(a.to + entry * a.width + column, sum);
}
