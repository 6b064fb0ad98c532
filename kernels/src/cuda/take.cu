// Picking along the middle axis of [outer, entries, inner], and its gradient.
#include "common.cuh"

struct Take {
    const u32* from;
    const u32* indices;
    u32* to;
    Size entries, shared, missing;
    Divisor picks, inner;
    Size count;

    // The index behind the result at `place`, which is pick number `pick` of its line.
    __device__ u32 entry(Index place, Index pick) const { return indices[shared.value ? pick : place]; }
};

// A thread for each result. It moves bits, so the values may be indices themselves.
KERNEL take(Take a) {
    await_turn();
    Index place = thread_index();
    if (place >= a.count) return;
    Index outer = place;
    Index column = a.inner.peel(outer);
    Index pick = a.picks.peel(outer);
    u32 entry = a.entry(place, pick);
    u32 bits = u32(a.missing.value);
    if (entry < a.entries.value) bits = a.from[(outer * a.entries + Index(entry)) * a.inner + column];
    a.to[place] = bits;
}

// Runs before `take_gradient`, with a thread for each element of the gradient.
KERNEL take_clear(Take a) {
    await_turn();
    Index place = thread_index();
    if (place < a.count) a.to[place] = 0;
}

// A thread owns one line along the axis, and adds its picks in their order.
KERNEL take_gradient(Take a) {
    await_turn();
    Index outer = thread_index();
    if (outer >= a.count) return;
    Index column = a.inner.peel(outer);
    const float* terms = (const float*)a.from;
    float* sums = (float*)a.to;
    for (Index pick = 0; pick < a.picks; pick++) {
        Index place = (outer * a.picks + pick) * a.inner + column;
        u32 entry = a.entry(place, pick);
        if (entry < a.entries.value) sums[(outer * a.entries + Index(entry)) * a.inner + column] += terms[place];
    }
}
