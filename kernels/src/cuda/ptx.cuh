// What plain C++ cannot say. No CUDA header is available, so the basic types are here too.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
// The upper half of a float.
using bf16 = unsigned short;

__device__ __forceinline__ u8* dynamic_shared() {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return shared_bytes;
}

__device__ __forceinline__ float from_bf16(bf16 value) { return __uint_as_float(u32(value) << 16); }

// Rounds to nearest, ties to even.
__device__ __forceinline__ bf16 to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    return rounded;
#else
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
