// A recurrent cell over a sequence, or its gradient. A block owns UNITS units of ROWS samples, and works in turns. In
// each, it multiplies what all blocks of those samples sent in the turn before by its part of the weights, applies the
// cell, and sends the result on: the output, or the gates' gradients. A sequence takes one turn more than its length.
//
// A launch is one turn, unless the blocks of those samples are a CLUSTER, which can wait for each other. Then it is all
// turns, and the weights stay in registers.
#include "common.cuh"
#include "mma.cuh"

#define INLINE __device__ __forceinline__

constexpr bool IS_LSTM = GATES == 4;
// For each unit of a sample: the sums that a turn makes, and the values that it sends.
constexpr int SUMS = GRADIENT ? 1 : GATES, SENT = GRADIENT ? GATES : 1;
constexpr int BLOCKS = PADDED / UNITS;
// The terms of a sum come in chunks, of which each lane has 16 bytes.
constexpr int CHUNK = 4 * V, CHUNKS = SENT * PADDED / CHUNK;
// A tile is 16 units of 8 samples. Warps make different tiles, or else different chunks of the same.
constexpr int TILES = SUMS * UNITS / 16, BANDS = ROWS / 8;
constexpr int TEAMS = THREADS / 32 / SPLITS, WARP_TILES = TILES / TEAMS, WARP_CHUNKS = (CHUNKS + SPLITS - 1) / SPLITS;
// The chunks that a warp loads before it uses any: as many as fill half of its registers.
constexpr int ROOM = (TENSOR_CORES ? 128 : 64) / (8 * WARP_TILES + 4 * BANDS);
constexpr int AHEAD = CLUSTER || WARP_CHUNKS < ROOM ? WARP_CHUNKS : ROOM;
// The units, each of one sample, that a thread applies the cell to.
constexpr int ITEMS = (UNITS * ROWS + THREADS - 1) / THREADS;

using Words = Pack<u32, 4>;
// Rows are four floats longer, to spread over the banks.
using Partials = float[SPLITS][ROWS][16 * TILES + 4];
static_assert(sizeof(Partials) == SHARED_BYTES);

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
    Words* packed;
    // `[bands, 2, CHUNKS, 8, CHUNK]`: what was sent in the even turns and in the odd ones.
    Element* mail;
    Size samples, len, reverse, first_turn;
};

INLINE int lane() { return threadIdx.x % 32; }
INLINE int split() { return threadIdx.x / 32 / TEAMS; }
INLINE int own_tile(int tile) { return tile * TEAMS + threadIdx.x / 32 % TEAMS; }
INLINE Index first_sample() { return Index(blockIdx.x / BLOCKS) * ROWS; }

INLINE Element* mailed(const Arguments& a, Index turn, Index sample, int term) {
    return a.mail + (((sample / 8 * 2 + (turn & 1)) * CHUNKS + term / CHUNK) * 8 + sample % 8) * CHUNK + term % CHUNK;
}

INLINE Element as_factor(float value) {
    if constexpr (TENSOR_CORES && V == 4) return __uint_as_float(to_tf32(value));
    return narrow<Element>(value);
}

// A thread for each element. Any order of the terms will do, so a lane gets those that lie side by side in the mail.
KERNEL pack_recurrent(const Arguments a) {
    constexpr int IN_WORD = V / 4;
    const Index at = thread_index(), tile = at / (64 * V * CHUNKS);
    const int word = at / IN_WORD % 4, holder = at / V % 32;
    const int product = at / (32 * V) % 2, chunk = at / (64 * V) % CHUNKS;
    const int term = chunk * CHUNK + holder % 4 * V + (2 * product + word / 2) * IN_WORD + at % IN_WORD;
    const int column = tile % TILES * 16 + word % 2 * 8 + holder / 4;
    const Index own = tile / TILES * UNITS + column % UNITS, other = term % PADDED;
    const Index gate = GRADIENT ? term / PADDED : column / UNITS;
    const Index from = GRADIENT ? (gate * WIDTH + other) * WIDTH + own : (gate * WIDTH + own) * WIDTH + other;
    ((Element*)a.packed)[at] = as_factor(own < WIDTH && other < WIDTH ? a.weight[from] : 0);
}

// A warp's weights for AHEAD of its chunks.
struct Weights {
    Words at[AHEAD][WARP_TILES][2];

    INLINE void fetch(const Arguments& a, int first) {
        UNROLLED(k, AHEAD) UNROLLED(tile, WARP_TILES) UNROLLED(product, 2) {
            const int chunk = (first + k) * SPLITS + split();
            const Index row = Index(blockIdx.x % BLOCKS * TILES + own_tile(tile)) * CHUNKS + chunk;
            at[k][tile][product] = chunk < CHUNKS ? a.packed[(row * 2 + product) * 32 + lane()] : Words{};
        }
    }
};

// Of two units, a lane sums all terms for two samples, as mma.cuh describes; or without tensor cores, its own for all.
constexpr int HELD = TENSOR_CORES ? 2 : 8;

INLINE float element(u32 word, int place) {
    return __uint_as_float(V == 4 ? word : place ? word & 0xffff0000 : word << 16);
}

INLINE void add_chunk(float (&sums)[WARP_TILES][2 * HELD], const Words (&weights)[WARP_TILES][2], const Words& terms) {
    if constexpr (TENSOR_CORES) {
        UNROLLED(i, 2) UNROLLED(tile, WARP_TILES) mma<Element>(sums[tile], weights[tile][i].values, &terms[2 * i]);
    } else {
        UNROLLED(sample, 8) UNROLLED(i, 4) {
            const u32 word = __shfl_sync(WHOLE_WARP, terms[i], 4 * sample + lane() % 4);
            UNROLLED(tile, WARP_TILES) UNROLLED(half, 2) UNROLLED(place, V / 4) {
                const float weight = element(weights[tile][i / 2][i % 2 * 2 + half], place);
                sums[tile][8 * half + sample] = fmaf(weight, element(word, place), sums[tile][8 * half + sample]);
            }
        }
    }
}

// Multiplies what was sent in this turn.
INLINE void multiply(const Arguments& a, Index turn, Weights& weights, Partials& partials) {
    float sums[BANDS][WARP_TILES][2 * HELD] = {};
#pragma unroll 1
    for (int first = 0; first < WARP_CHUNKS; first += AHEAD) {
        if constexpr (!CLUSTER) weights.fetch(a, first);
        Words terms[AHEAD][BANDS];
        UNROLLED(k, AHEAD) UNROLLED(band, BANDS) {
            const int chunk = (first + k) * SPLITS + split();
            const Words* from = (Words*)mailed(a, turn, first_sample() + 8 * band, 0) + chunk * 32 + lane();
            terms[k][band] = chunk < CHUNKS ? *from : Words{};
        }
        UNROLLED(k, AHEAD) UNROLLED(band, BANDS) add_chunk(sums[band], weights.at[k], terms[k][band]);
    }
    UNROLLED(band, BANDS) UNROLLED(tile, WARP_TILES) UNROLLED(i, 2 * HELD) {
        float sum = sums[band][tile][i];
        if constexpr (!TENSOR_CORES) UNROLLED(bit, 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, 1 << bit);
        const int sample = 8 * band + i % HELD + (TENSOR_CORES ? lane() % 4 * 2 : 0);
        const int column = 16 * own_tile(tile) + i / HELD * 8 + lane() / 4;
        if (TENSOR_CORES || lane() % 4 == 0) partials[split()][sample][column] = sum;
    }
    __syncthreads();
}

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// One unit of one sample. What a turn reads is fetched early, and what it writes is stored late, to be out of the way.
struct Item {
    int row, column, unit;
    Index sample;
    bool exists;
    float carry, bias[SUMS], sent[SENT], made[SAVED];
    Element fetched[SAVED + 1];

    INLINE Index state() const { return sample * WIDTH + unit; }

    // In an array that has `count` values for each unit and position.
    INLINE Index at(const Arguments& a, Index turn, int count, int value) const {
        const Index step = GRADIENT ? a.len - 1 - turn : turn - 1;
        return ((sample * a.len + (a.reverse ? a.len - 1 - step : step)) * count + value) * WIDTH + unit;
    }

    INLINE void begin(const Arguments& a, int place) {
        row = place / UNITS;
        column = place % UNITS;
        unit = blockIdx.x % BLOCKS * UNITS + column;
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
        UNROLLED(i, GATES) fetched[i] = a.gates[at(a, turn, GATES, i)];
        UNROLLED(i, SAVED - GATES) fetched[GATES + i] = a.kept[at(a, turn, SAVED - GATES, i)];
        fetched[SAVED] = a.dy[at(a, turn, 1, 0)];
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
        if (turn > 0) UNROLLED(i, GATES) fetched[i] = a.inputs[at(a, turn, GATES, i)];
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

#if CLUSTER
#define SHAPE __cluster_dims__(BLOCKS, 1, 1)
INLINE void announce_mail() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
INLINE void await_mail() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
#else
#define SHAPE
INLINE void announce_mail() {}
INLINE void await_mail() {}
#endif

KERNEL SHAPE recur(const Arguments a) {
    Partials& partials = *(Partials*)dynamic_shared();
    Weights weights;
    if constexpr (CLUSTER) weights.fetch(a, 0);
    Item items[ITEMS] = {};
    UNROLLED(n, ITEMS) items[n].begin(a, n * THREADS + threadIdx.x);
    const Index last_turn = CLUSTER ? a.len : a.first_turn;
#pragma unroll 1
    for (Index turn = a.first_turn; turn <= last_turn; turn++) {
        UNROLLED(n, ITEMS) if (items[n].exists) items[n].fetch(a, turn);
        if (turn > 0) {
            await_mail();
            multiply(a, turn - 1, weights, partials);
        }
        UNROLLED(n, ITEMS) {
            Item& item = items[n];
            if (item.exists) {
                float sums[SUMS] = {};
                UNROLLED(i, SUMS) UNROLLED(k, SPLITS) {
                    if (turn > 0) sums[i] += partials[k][item.row][i * UNITS + item.column];
                }
                item.apply(a, turn, sums);
            }
            // The padding sends zeros.
            if (item.row >= ROWS) continue;
            UNROLLED(i, SENT) *mailed(a, turn, item.sample, i * PADDED + item.unit) = as_factor(item.sent[i]);
        }
        announce_mail();
        UNROLLED(n, ITEMS) if (items[n].exists) items[n].write(a, turn);
    }
    await_mail();
    UNROLLED(n, ITEMS) if (items[n].exists) a.carry[items[n].state()] = items[n].carry;
}
