// Functions of each element, over strided operands of any type.
#include "common.cuh"

constexpr int MAX_RANK = 8;

// In the order of map.rs. A unary function's slope is its code plus SLOPE.
enum Code {
    AFFINE, ABS, EXP, LN, SQRT, POW, SIN, COS, TANH, SIGMOID, SOFTPLUS, RELU, LEAKY_RELU, GELU, SILU, CLAMP, SLOPE,
    ADD = 2 * SLOPE, SUB, MUL, DIV, MAXIMUM, MINIMUM, EQUAL, GREATER, BLEND, FILL, COPY
};
enum Type { ABSENT, F32, BF16, U32 };

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ float normal_below(float x) { return 0.5f * erfcf(-0.70710678f * x); }

// `p` and `q` are the function's constants. In a slope, `a` is the upstream gradient.
__device__ __noinline__ float costly(int code, float a, float b, float p, float q) {
    switch (code) {
        case ABS: return fabsf(a);
        case SLOPE + ABS: return a * ((b > 0) - (b < 0));
        case EXP: return expf(a);
        case SLOPE + EXP: return a * b;
        case LN: return logf(a);
        case SLOPE + LN: case DIV: return a / b;
        case SQRT: return sqrtf(a);
        case SLOPE + SQRT: return a / (2 * b);
        case POW: return p == 2 ? a * a : powf(a, p);
        case SLOPE + POW: return p == 0 ? 0 : a * (p * (p == 2 ? b : powf(b, p - 1)));
        case SIN: return sinf(a);
        case SLOPE + SIN: return a * cosf(b);
        case COS: return cosf(a);
        case SLOPE + COS: return -a * sinf(b);
        case TANH: return tanhf(a);
        case SLOPE + TANH: return a * (1 - b * b);
        case SIGMOID: return sigmoid(a);
        case SLOPE + SIGMOID: return a * (1 - b) * b;
        case SOFTPLUS: return relu(a) + log1pf(expf(-fabsf(a)));
        case SLOPE + SOFTPLUS: return a * sigmoid(b);
        case LEAKY_RELU: return a > 0 ? a : a * p;
        case SLOPE + LEAKY_RELU: return b > 0 ? a : a * p;
        case GELU: return a * normal_below(a);
        case SLOPE + GELU: return a * (normal_below(b) + b * 0.39894228f * expf(-0.5f * b * b));
        case SILU: return a * sigmoid(a);
        case SLOPE + SILU: return a * sigmoid(b) * (1 + b * (1 - sigmoid(b)));
        case CLAMP: return a != a ? a : fminf(fmaxf(a, p), q);
        case SLOPE + CLAMP: return b >= p && b <= q ? a : 0;
        case MAXIMUM: return beats(b, a) ? b : a;
        case MINIMUM: return beats(-b, -a) ? b : a;
        case EQUAL: return a == b;
        default: return a > b;
    }
}

__device__ Floats apply(int code, Floats a, Floats b, float p, float q) {
    switch (code) {
        case COPY: break;
        case FILL: UNROLLED(i, V) a[i] = p; break;
        case AFFINE: UNROLLED(i, V) a[i] = a[i] * p + q; break;
        case SLOPE + AFFINE: UNROLLED(i, V) a[i] *= p; break;
        case RELU: UNROLLED(i, V) a[i] = relu(a[i]); break;
        case SLOPE + RELU: UNROLLED(i, V) a[i] = b[i] <= 0 ? 0 : a[i]; break;
        case ADD: UNROLLED(i, V) a[i] += b[i]; break;
        case SUB: UNROLLED(i, V) a[i] -= b[i]; break;
        case MUL: UNROLLED(i, V) a[i] *= b[i]; break;
        case BLEND: UNROLLED(i, V) a[i] = a[i] * p + b[i] * q; break;
        default: UNROLLED(i, V) a[i] = costly(code, a[i], b[i], p, q);
    }
    return a;
}

// Axes go from the innermost outwards. An operand is `packed` if its neighbours can move at once.
struct Operand {
    void* address;
    Size type, packed, strides[MAX_RANK];

    template <bool WRITE, class T>
    __device__ void move_as(T* first, Floats& values) const {
        if (packed && WRITE) store(first, values);
        else if (packed) values = load(first);
        else if (WRITE) UNROLLED(i, V) first[i * strides[0]] = narrow<T>(values[i]);
        else UNROLLED(i, V) values[i] = widen(first[i * strides[0]]);
    }

    template <bool WRITE>
    __device__ void move(Index offset, Floats& values) const {
        if (type == F32) move_as<WRITE>((float*)address + offset, values);
        else if (type == BF16) move_as<WRITE>((bf16*)address + offset, values);
        else if (type == U32) move_as<WRITE>((u32*)address + offset, values);
    }
};

struct Map {
    Operand operands[3];
    Divisor shape[MAX_RANK];
    Real p, q;
    Size code, rank, count;
};

KERNEL map(Map a) {
    if (thread_index() >= a.count) return;
    Index rest = thread_index() * V, offsets[3] = {};
    UNROLLED(axis, MAX_RANK) {
        if (axis == a.rank) break;
        Index coordinate = a.shape[axis].peel(rest);
        UNROLLED(k, 3) offsets[k] += coordinate * a.operands[k].strides[axis];
    }
    Floats inputs[2] = {};
    UNROLLED(k, 2) a.operands[k].move<false>(offsets[k], inputs[k]);
    Floats result = apply(a.code, inputs[0], inputs[1], a.p, a.q);
    a.operands[2].move<true>(offsets[2], result);
}
