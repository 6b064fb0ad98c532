// The cells of recurrent layers, and their gradients. A block owns UNITS units of ROWS samples.
#pragma once
#include "common.cuh"

constexpr bool IS_LSTM = GATES == 4;
// For each unit of a sample: the sums that a turn makes, and the values that it sends.
constexpr int SUMS = GRADIENT ? 1 : GATES, SENT = GRADIENT ? GATES : 1;
// Those that share their samples.
constexpr int BLOCKS = PADDED / UNITS;

struct Arguments {
#if GRADIENT
    const Element *gates, *kept, *dy;
    const float *weight, *first_carry;
    Element *dinputs, *dhidden;
    float *dstart, *carry;
#else
    const Element* inputs;
    const float *start, *first_carry, *weight, *bias;
    Element *gates, *kept, *y;
    float* carry;
#endif
    // `[blocks, TILES, CHUNKS, 2, 32]`: what each lane gives to the two products of a chunk.
    Pack<u32, 4>* packed;
    // `[bands, 2, CHUNKS, 8, CHUNK]`: without a cluster, what was sent in the even turns and in the odd ones.
    Element* mail;
    Size samples, len, reverse, first_turn;
};

INLINE int own_block() { return blockIdx.x % BLOCKS; }
INLINE Index first_sample() { return Index(blockIdx.x / BLOCKS) * ROWS; }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// One unit of one sample. What a turn reads is fetched a turn early, and what it writes is stored late.
struct Item {
    int row, column, unit;
    Index sample;
    bool exists;
    float carry, bias[SUMS], sent[SENT], made[SAVED];
    Element coming[SAVED + 1], fetched[SAVED + 1];

    INLINE Index state() const { return sample * WIDTH + unit; }

    // In an array that has `count` values for each unit and position.
    INLINE Index at(const Arguments& a, Index turn, int count, int value) const {
        const Index step = GRADIENT ? a.len - 1 - turn : turn - 1;
        return ((sample * a.len + (a.reverse ? a.len - 1 - step : step)) * count + value) * WIDTH + unit;
    }

    INLINE void begin(const Arguments& a, int place) {
        row = place / UNITS;
        column = place % UNITS;
        unit = own_block() * UNITS + column;
        sample = first_sample() + row;
        exists = row < ROWS && sample < a.samples && unit < WIDTH;
        const float* from = a.first_turn == 0 ? a.first_carry : a.carry;
        carry = exists && from ? from[state()] : 0;
#if !GRADIENT
        UNROLLED(i, SUMS) bias[i] = exists && a.bias ? a.bias[i * WIDTH + unit] : 0;
        sent[0] = exists && a.first_turn == 0 ? a.start[state()] : 0;
#endif
    }

#if GRADIENT
    INLINE void fetch(const Arguments& a, Index turn) {
        if (turn == a.len) return;
        UNROLLED(i, GATES) coming[i] = a.gates[at(a, turn, GATES, i)];
        UNROLLED(i, SAVED - GATES) coming[GATES + i] = a.kept[at(a, turn, SAVED - GATES, i)];
        coming[SAVED] = a.dy[at(a, turn, 1, 0)];
    }

    INLINE void apply(const Arguments& a, Index turn, const float* sums) {
        if (turn == a.len) return void(a.dstart[state()] = sums[0]);
        const float dy = widen(fetched[SAVED]) + sums[0], before = widen(fetched[SAVED - 1]);
        if constexpr (IS_LSTM) {
            const float i = widen(fetched[0]), f = widen(fetched[1]), g = widen(fetched[2]), o = widen(fetched[3]);
            const float squashed = tanhf(f * before + i * g);
            carry += dy * o * (1 - squashed * squashed);
            made[0] = carry * (g * i * (1 - i));
            made[1] = carry * (before * f * (1 - f));
            made[2] = carry * (i * (1 - g * g));
            made[3] = dy * (squashed * o * (1 - o));
            carry *= f;
        } else {
            const float r = widen(fetched[0]), z = widen(fetched[1]), n = widen(fetched[2]), h = widen(fetched[3]);
            carry += dy;
            made[2] = carry * ((1 - z) * (1 - n * n));
            made[1] = carry * ((before - n) * z * (1 - z));
            made[0] = made[2] * (h * r * (1 - r));
            carry *= z;
        }
        UNROLLED(i, GATES) sent[i] = !IS_LSTM && i == 2 ? made[i] * widen(fetched[0]) : made[i];
    }

    INLINE void write(const Arguments& a, Index turn) const {
        if (turn == a.len) return;
        UNROLLED(i, GATES) a.dinputs[at(a, turn, GATES, i)] = narrow<Element>(made[i]);
        if constexpr (!IS_LSTM) UNROLLED(i, GATES) a.dhidden[at(a, turn, GATES, i)] = narrow<Element>(sent[i]);
    }
#else
    INLINE void fetch(const Arguments& a, Index turn) {
        if (turn > 0) UNROLLED(i, GATES) coming[i] = a.inputs[at(a, turn, GATES, i)];
    }

    INLINE void apply(const Arguments& a, Index turn, const float* sums) {
        if (turn == 0) return;
        UNROLLED(i, GATES) made[i] = widen(fetched[i]) + bias[i] + sums[i];
        UNROLLED(i, GATES) if (i != 2) made[i] = sigmoid(made[i]);
        made[SAVED - 1] = carry;
        if constexpr (IS_LSTM) {
            made[2] = tanhf(made[2]);
            carry = made[1] * carry + made[0] * made[2];
            sent[0] = made[3] * tanhf(carry);
        } else {
            made[3] = bias[2] + sums[2];
            made[2] = tanhf(widen(fetched[2]) + made[0] * made[3]);
            sent[0] = carry = made[1] * (carry - made[2]) + made[2];
        }
    }

    INLINE void write(const Arguments& a, Index turn) const {
        if (turn == 0) return;
        UNROLLED(i, GATES) a.gates[at(a, turn, GATES, i)] = narrow<Element>(made[i]);
        UNROLLED(i, SAVED - GATES) a.kept[at(a, turn, SAVED - GATES, i)] = narrow<Element>(made[GATES + i]);
        a.y[at(a, turn, 1, 0)] = narrow<Element>(sent[0]);
    }
#endif
};
