// Rows of a table, by index.
#include "common.cuh"

struct Lookup {
    const float* from;
    const u32* indices;
    float* to;
    Size entries, picks, width;
    // The threads that share a written row.
    Divisor row_threads;
    Size count;
};

KERNEL lookup(Lookup a) {
    Index pick = thread_index();
    if (pick >= a.count) return;
    Index column = a.row_threads.peel(pick) * V;
    u32 entry = a.indices[pick];
    Floats values;
    UNROLLED(i, V) values[i] = not_a_number();
    if (entry < a.entries.value) values = load(a.from + Index(entry) * a.width + column);
    store(a.to + pick * a.width + column, values);
}

// A warp owns a piece of one entry. It looks through the indices 32 at a time, and adds its rows in their order.
KERNEL lookup_gradient(Lookup a) {
    Index entry = thread_index();
    if (entry >= a.count) return;
    Index column = a.row_threads.peel(entry) * V;
    Floats sum = {};
    for (Index first = 0; first < a.picks; first += 32) {
        Index pick = first + threadIdx.x % 32;
        u32 matches = __ballot_sync(WHOLE_WARP, pick < a.picks && a.indices[pick] == u64(entry));
        for (; matches && column < a.width; matches &= matches - 1) {
            Floats row = load(a.from + (first + __ffs(matches) - 1) * a.width + column);
            UNROLLED(i, V) sum[i] += row[i];
        }
    }
    if (column < a.width) store(a.to + entry * a.width + column, sum);
}
