// The frame of a sweep. statements.rs defines FORMULA, the statements that call on the `Thread` below, and sweep.rs the
// other constants. A block has THREADS packs of one expression.
#include "functions.cuh"

constexpr int NARROW = V;

struct Member {
    void* addresses[OPERANDS];
    // The first `aligned_len` elements are in whole packs that start on multiples of 16 bytes.
    Size len, aligned_len;
};

struct Sweep {
    u64 constants[CONSTANTS];
    Size count;
    // Apart from the members, so that the search touches few cache lines.
    Size first_blocks[CAPACITY];
    Member members[CAPACITY];
};

template <bool ALIGNED>
struct Thread {
    const Member& member;
    Index first;
    // The elements of its pack that exist.
    int count;

    template <class T, Stride STRIDE>
    INLINE Values<V> load(int operand, Stored<T, STRIDE> source) const {
        return source.template read<V, ALIGNED>(member.addresses[operand], STRIDE == DENSE ? first : 0, count);
    }

    template <class Target>
    INLINE void store(int operand, Target target, Values<V> values) const {
        target.template write<V, ALIGNED>(member.addresses[operand], first, values, count);
    }
};

template <bool ALIGNED>
INLINE void evaluate(const Sweep& a, Thread<ALIGNED> thread) {
    FORMULA
}

KERNEL sweep(Sweep a) {
    await_turn();
    Index block = blockIdx.x;
    int low = 0, high = a.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (a.first_blocks[middle] <= block) low = middle;
        else high = middle;
    }
    Index first = ((block - a.first_blocks[low]) * THREADS + Index(threadIdx.x)) * V;
    const Member& member = a.members[low];
    if (first < member.aligned_len) evaluate<true>(a, {member, first, V});
    else if (first < member.len) evaluate<false>(a, {member, first, int(min(member.len - first, Index(V)))});
}
