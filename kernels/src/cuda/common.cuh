// What the general kernels share. Their launcher (call.rs) defines `Element`, the type of the activations; `V`, how
// many neighbours a thread moves at once; and `Index`, a signed type that holds every offset. Shapes are arguments.
#pragma once
#include "ptx.cuh"

constexpr int THREADS = 256;
constexpr u32 WHOLE_WARP = 0xffffffff;
// The mask of a pooling window whose largest value ReLU set to zero.
constexpr u8 BLOCKED = 4;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// The fields of a kernel's argument are pointers and these three.
struct Size {
    long long value;
    __device__ operator Index() const { return Index(value); }
};

struct alignas(8) Real {
    float value;
    __device__ operator float() const { return value; }
};

// A size that is divided by, with a multiplier that spares 32-bit indices the division.
struct Divisor : Size {
    u32 multiplier, shift;

    __device__ Index quotient(Index n) const {
        if (sizeof(Index) == 8) return n / value;
        return (__umulhi(u32(n), multiplier) + u32(n)) >> shift;
    }

    // Takes the innermost coordinate off a flat index.
    __device__ Index peel(Index& n) const {
        Index rest = quotient(n), coordinate = n - rest * Index(value);
        n = rest;
        return coordinate;
    }
};

// A window's path along one axis.
struct Axis {
    Divisor input, output, size, stride, padding, dilation;

    __device__ Index pixel(Index position, Index tap) const { return position * stride + tap * dilation - padding; }
    __device__ bool inside(Index pixel) const { return pixel >= 0 && pixel < input; }

    // The position at which `tap` lies on `pixel`, or -1.
    __device__ Index position(Index pixel, Index tap) const {
        Index offset = pixel + padding - tap * dilation;
        if (offset < 0 || stride.peel(offset) != 0) return -1;
        return offset < output ? offset : -1;
    }
};

__device__ Index thread_index() { return Index(blockIdx.x) * THREADS + Index(threadIdx.x); }
__device__ float infinity() { return __uint_as_float(0x7f800000); }
__device__ float not_a_number() { return __uint_as_float(0x7fc00000); }
__device__ float relu(float x) { return maximum(x, 0); }

// Whether `challenger` takes a maximum from the earlier `holder`.
__device__ bool beats(float challenger, float holder) { return !(challenger <= holder) && holder == holder; }

// A value and its place, in a search for the first maximum that may meet them in any order.
struct Best {
    float value;
    u32 place;

    __device__ static Best none() { return {-infinity(), 0xffffffff}; }
    __device__ Best merge(Best other) const {
        return (other.place < place ? !beats(value, other.value) : beats(other.value, value)) ? other : *this;
    }
};

// Neighbours that move in one instruction.
template <class T, int N = V>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T values[N];
    __device__ T& operator[](int i) { return values[i]; }
    __device__ const T& operator[](int i) const { return values[i]; }
};

using Floats = Pack<float>;

template <class T> __device__ float widen(T value) { return value; }
template <> __device__ float widen(bf16 value) { return from_bf16(value); }
template <class T> __device__ T narrow(float value) { return T(value); }
template <> __device__ bf16 narrow(float value) { return to_bf16(value); }

template <int N = V, class T>
__device__ Pack<T, N>& pack_at(T* address) { return *(Pack<T, N>*)address; }

template <int N = V, class T>
__device__ Pack<float, N> load(const T* address) {
    Pack<T, N> stored = pack_at<N>((T*)address);
    Pack<float, N> values;
    UNROLLED(i, N) values[i] = widen(stored[i]);
    return values;
}

template <int N, class T>
__device__ void store(T* address, Pack<float, N> values) {
    Pack<T, N> stored;
    UNROLLED(i, N) stored[i] = narrow<T>(values[i]);
    pack_at<N>(address) = stored;
}
