// What plain C++ cannot say. No CUDA header is available, so the basic types are here too.
#pragma once

#define INLINE __device__ __forceinline__
#define INLINED __attribute__((always_inline))

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
// The upper half of a float.
using bf16 = unsigned short;

INLINE u8* dynamic_shared() {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return shared_bytes;
}

INLINE float from_bf16(bf16 value) { return __uint_as_float(u32(value) << 16); }

// Rounds to nearest, ties to even.
INLINE bf16 to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    return rounded;
#else
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// The bits of the nearest tf32, on a card that has that type.
INLINE u32 to_tf32(float value) {
    u32 bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
    return bits;
}

// The larger and the smaller of two; NaN if either is.
INLINE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

INLINE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

// Every kernel calls this before it touches global memory. From capability 9.0 a kernel in a graph may start as soon as
// the last blocks before it have ended, and this waits for their stores. Starting any earlier crowds small kernels onto
// the multiprocessors that happen to be free.
INLINE void await_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
