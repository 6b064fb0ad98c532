// The kernels that read or write a step's `Control`.
#include "common.cuh"

struct NextRow {
    u32* table;
    Control* control;
    Size row_words;
};

KERNEL next_row(NextRow a) {
    u32 row = a.table[0];
    *a.control = *(Control*)(a.table + 1 + u64(row) * a.row_words);
    a.table[0] = row + 1;
}

struct Dropout {
    const Element* x;
    const Control* control;
    Element* y;
    u64 stream, threshold, sample_len;
    Real scale;
    Size count;
};

__device__ u64 mix(u64 z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Draws the same bits as `random_bits`.
KERNEL dropout(Dropout a) {
    if (thread_index() >= a.count) return;
    constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;
    Index offset = thread_index() * V;
    Floats values = load(a.x + offset);
    u64 start = mix((a.control->key[0] | u64(a.control->key[1]) << 32) + GOLDEN * (a.stream + 1));
    u64 counter = a.control->first_sample * a.sample_len + offset;
    UNROLLED(i, V) values[i] = mix(start + GOLDEN * (counter + i)) >> 32 < a.threshold ? 0 : values[i] * a.scale;
    store(a.y + offset, values);
}

struct Update {
    const float* gradients;
    const Control* control;
    const float* squared_norm;
    float *parameters, *first, *second;
    // SGD's momentum is `first_rate`.
    Real first_rate, second_rate, epsilon, decay, clip;
    Size moments, decoupled, clipped, len, count;
};

template <int N>
__device__ void update_run(const Update& a, Index offset) {
    Pack<float, N> gradients = load<N>(a.gradients + offset), weights = load<N>(a.parameters + offset);
    Pack<float, N> first = {}, second = {};
    if (a.moments > 0) first = load<N>(a.first + offset);
    if (a.moments > 1) second = load<N>(a.second + offset);
    Control control = *a.control;
    float scale = a.clipped ? a.clip / (sqrtf(*a.squared_norm) + 1e-6f) : 1;
    UNROLLED(i, N) {
        float gradient = scale >= 1 ? gradients[i] : gradients[i] * scale;
        if (a.decoupled) weights[i] *= 1 - control.rate * a.decay;
        else if (a.decay != 0) gradient += a.decay * weights[i];
        if (a.moments == 2) {
            first[i] += a.first_rate * (gradient - first[i]);
            second[i] += a.second_rate * (gradient * gradient - second[i]);
            float root = sqrtf(second[i]) * (1 / control.second_correction) + a.epsilon;
            weights[i] -= control.rate / control.first_correction * (first[i] / root);
        } else {
            first[i] = a.first_rate * first[i] + gradient;
            weights[i] -= control.rate * first[i];
        }
    }
    store(a.parameters + offset, weights);
    if (a.moments > 0) store(a.first + offset, first);
    if (a.moments > 1) store(a.second + offset, second);
}

// Threads take four parameters each, and the last few one each.
KERNEL update(Update a) {
    Index thread = thread_index(), packs = a.len / 4;
    if (thread < packs) update_run<4>(a, thread * 4);
    else if (thread < a.count) update_run<1>(a, packs * 3 + thread);
}
