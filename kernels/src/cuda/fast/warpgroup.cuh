// The instructions of compute capability 9.0: products by four warps together, bulk copies, and barriers in memory.
//
// A product's left factor and its sums lie in each warp's registers as they do in `mma`, with the tiles side by side.
// Its right factor is read from shared memory, in cores of eight 16-byte rows. crew.rs defines WGMMA for its width.
#pragma once
#include "mma.cuh"

// Marks a factor in rows of 128 bytes, whose units are numbered by their place xor the row. It starts on 1,024 bytes.
constexpr u64 SWIZZLED = 1ull << 62;

// A right factor at `first`. Its cores are `leading` bytes apart along the sum, and `stride` along the columns. If it is
// SWIZZLED with its rows along the columns, those are the distances between panels and between groups of eight rows.
INLINE u64 describe(const void* first, int leading, int stride) {
    return u64(u32(stride / 16)) << 32 | (u32(leading / 16) << 16) + shared_address(first) / 16 % (1 << 14);
}

// `products()` starts some that read registers just written. When this returns, those before them are over.
template <class Products>
INLINE void start_products(Products products) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    products();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <int M, int N>
INLINE void await_products(float (&sums)[M][N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // Keeps the compiler from reading a sum any earlier.
    UNROLLED(m, M) UNROLLED(n, N) UNROLLED(i, 4) asm volatile("" : "+f"(sums[m][n][i])::"memory");
}

// Lets later products read what this thread has stored in shared memory.
INLINE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// It opens when enough threads have arrived and all expected bytes have come, and then starts over.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Waits for opening number `count`, from 0. It must not be two openings behind.
    INLINE void await(u32 count) {
        asm volatile(
            "{ .reg .pred open; again: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra again; }"
            ::"r"(shared_address(this)), "r"(count % 2) : "memory");
    }

    // Starts a copy that the barrier waits for.
    INLINE void copy(void* to, const void* from, int bytes) {
        u32 self = shared_address(this);
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(self), "r"(bytes) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(self) : "memory");
    }
};
