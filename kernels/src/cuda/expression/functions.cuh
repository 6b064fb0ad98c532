// The functions that a formula calls. In a slope, `dy` is the upstream gradient, `x` the argument and `y` the result.
#pragma once
#include "values.cuh"

// A constant of the formula.
INLINE float real(u64 word) { return __uint_as_float(u32(word)); }

// These are never contracted with their neighbours, so a value is the same in every pass and kernel that computes it.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float sub(float a, float b) { return __fadd_rn(a, -b); }
INLINE float mul(float a, float b) { return __fmul_rn(a, b); }
INLINE float blend(float a, float b, float p, float q) { return fmaf(a, p, mul(b, q)); }

INLINE float from_index(float bits) { return float(__float_as_uint(bits)); }
INLINE float to_index(float x) { return __uint_as_float(x != x ? 0xffffffff : __float2uint_rz(x)); }

// These are long, so a module holds one copy of each.
static __device__ __noinline__ float power(float x, float exponent) { return powf(x, exponent); }
static __device__ __noinline__ float sine(float x) { return sinf(x); }
static __device__ __noinline__ float cosine(float x) { return cosf(x); }

INLINE float sigmoid(float x) {
    float small = expf(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

INLINE float softplus(float x) { return relu(x) + log1pf(expf(-fabsf(x))); }
INLINE float leaky_relu(float x, float leak) { return x > 0 ? x : mul(x, leak); }
INLINE float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }
INLINE float flush(float x, float least) { return fabsf(x) < least ? 0 : x; }
INLINE float silu(float x) { return x * sigmoid(x); }

// The standard normal distribution at a point, by the polynomial that the CPU uses.
struct Normal {
    float below, density;

    INLINE Normal(float x) {
        float distance = fminf(fabsf(x), 14.5f), t = __fdividef(1, fmaf(distance, 5.f / 16, 1));
        float bell = __expf(-0.5f * distance * distance), tail = -0.0072838427f;
        constexpr float TERMS[] = {0.0694185f,  -0.2032144f,  0.21365106f, -0.05225851f,
                                   0.12439635f, 0.105180226f, 0.12547883f, 0.12463183f};
        UNROLLED(i, 8) tail = fmaf(tail, t, TERMS[i]);
        float beyond = mul(tail * t, bell);
        below = x < 0 ? beyond : sub(1, beyond), density = 0.39894228f * bell;
    }
};

INLINE float gelu(float x) { return mul(x, Normal(x).below); }

// The tanh form of GELU is x times a sigmoid of this cubic. The first factor is 2 sqrt(2 / pi).
constexpr float GELU_LINEAR = 1.5957692f, GELU_CUBIC = 0.044715f * GELU_LINEAR;
INLINE float gelu_gate(float x) { return sigmoid(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR)); }
INLINE float gelu_tanh(float x) { return x * gelu_gate(x); }

INLINE float abs_slope(float dy, float x) { return x > 0 ? dy : x < 0 ? -dy : 0; }
INLINE float sqrt_slope(float dy, float y) { return dy / (2 * y); }
INLINE float sine_slope(float dy, float x) { return dy * cosine(x); }
INLINE float cosine_slope(float dy, float x) { return dy * -sine(x); }
INLINE float tanh_slope(float dy, float y) { return dy * fmaf(-y, y, 1); }
INLINE float sigmoid_slope(float dy, float y) { return dy * sub(1, y) * y; }
INLINE float softplus_slope(float dy, float x) { return dy * sigmoid(x); }
INLINE float relu_slope(float dy, float y) { return y <= 0 ? 0 : dy; }
INLINE float leaky_relu_slope(float dy, float x, float leak) { return x > 0 ? dy : mul(dy, leak); }
INLINE float clamp_slope(float dy, float x, float low, float high) { return x >= low && x <= high ? dy : 0; }
INLINE float gelu_slope(float dy, float x) { return dy * fmaf(x, Normal(x).density, Normal(x).below); }

INLINE float silu_slope(float dy, float x) {
    float gate = sigmoid(x);
    return dy * gate * fmaf(x, 1 - gate, 1);
}

INLINE float gelu_tanh_slope(float dy, float x) {
    float gate = gelu_gate(x);
    return dy * gate * fmaf(x * (1 - gate), fmaf(x * x, 3 * GELU_CUBIC, GELU_LINEAR), 1);
}
