// The instructions that the fast paths need, all from compute capability 8.0.
//
// In a product a warp's lane is a `group` (lane / 4) and a `member` (lane % 4). Of a 16×8 tile of sums it holds rows
// `group` and `group + 8`, at columns `2 * member` and the next. One step sums over 32 bytes: 8 tf32 or 16 bf16 values.
#pragma once
#include "ptx.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy from global to shared memory, or a fill with zeros. `from` must be valid either way.
template <int BYTES>
INLINE void copy_async(void* to, const void* from, bool real) {
    u32 address = shared_address(to), size = real ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES)
                     : "memory");
    }
}

// Waits for this thread's copies.
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of eight 16-byte rows; lane `8 * i + r` points to row `r` of matrix `i`. A lane gets word `member` of
// row `group` of each.
INLINE void load_matrices(u32* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same for matrices of bf16, transposed.
INLINE void load_transposed(u32* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Stores four words in shared memory, with no branch for the compiler to move their arithmetic into.
INLINE void store_if(bool wanted, void* to, const u32* words) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(wanted)),
                 "r"(shared_address(to)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Two neighbouring words.
INLINE void load_pair(u32* words, const void* pair) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(shared_address(pair)) : "memory");
}

// sums += a * b. `a` is the upper rows, the lower rows, then both again for the second 16 bytes; `b` is its column for
// the first and the second 16 bytes. As tf32, the low 13 bits of a float are ignored.
template <class T>
INLINE void mma(float* sums, const u32* a, const u32* b) {
#define MMA(shape)                                                                                                  \
    asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (sizeof(T) == 4) MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
    else MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#undef MMA
}

// The nearest two bf16 in one word, as they would lie in memory.
INLINE u32 to_bf16_pair(float first, float second) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
}

// Fills byte `i` of the result with the top bit of the byte of `word` that nibble `i` of `picks` names.
INLINE u32 spread_signs(u32 word, u32 picks) {
    u32 signs;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(signs) : "r"(word), "r"(picks | 0x8888));
    return signs;
}
