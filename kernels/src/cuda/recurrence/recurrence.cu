// A recurrent cell over a sequence, or its gradient, in turns. Each multiplies what was sent in the turn before by the
// weights, applies the cell, and sends the result on: the output, or the gates' gradients. A sequence takes one turn
// more than its length.
//
// A launch is one turn, unless the blocks that share their samples are a CLUSTER. Then it is all turns: the weights
// stay in registers, and blocks write to each other's shared memory. Going forward they all get the outputs. The gates'
// gradients are several times as many, so a block multiplies its own for all units, and SCATTERS the sums.
#include "cell.cuh"
#include "mma.cuh"

constexpr bool SCATTERS = CLUSTER && GRADIENT;
// The terms of a sum come in chunks, of which each lane has 16 bytes.
constexpr int CHUNK = 4 * V, CHUNKS = SENT * PADDED / CHUNK;
// A tile is 16 units of 8 samples. Teams of warps make different tiles, and their members add different chunks.
constexpr int TILES = SUMS * UNITS / 16, BANDS = ROWS / 8;
constexpr int WARPS = THREADS / 32, TEAMS = WARPS / MEMBERS, WARP_TILES = TILES / TEAMS;
// The parts of a sum.
constexpr int PARTS = SCATTERS ? BLOCKS : MEMBERS, PART_CHUNKS = (CHUNKS + PARTS - 1) / PARTS;
// The chunks that a warp loads before it uses any: as many as fill half of its registers.
constexpr int ROOM = (TENSOR_CORES ? 128 : 64) / (8 * WARP_TILES + 4 * BANDS);
constexpr int AHEAD = CLUSTER || PART_CHUNKS < ROOM ? PART_CHUNKS : ROOM;
// The units, each of one sample, that a thread applies the cell to.
constexpr int ITEMS = (UNITS * ROWS + THREADS - 1) / THREADS;

using Words = Pack<u32, 4>;
// Rows are four floats longer, to spread over the banks.
using Part = float[ROWS][16 * TILES + 4];

// What comes in twos is for the even turns and the odd ones. No block gets two turns ahead of another.
struct Shared {
    Part parts[MEMBERS];
#if CLUSTER
    Element mail[2][SCATTERS ? PART_CHUNKS : CHUNKS][8][CHUNK];
    Part scattered[2][SCATTERS ? BLOCKS : 1];
    Element outputs[WARPS][32];
    // Barriers that count the bytes which have come.
    u64 arrived[2];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE Shared& shared() { return *(Shared*)dynamic_shared(); }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE int member() { return warp() / TEAMS; }
INLINE int own_tile(int tile) { return tile * TEAMS + warp() % TEAMS; }
INLINE int own_chunk(int k) { return (SCATTERS ? own_block() : member()) * PART_CHUNKS + k; }
INLINE bool has_chunk(int k) { return k < PART_CHUNKS && (CHUNKS % PARTS == 0 || own_chunk(k) < CHUNKS); }

// Terms go by groups of 32 units, and within those by gates.
INLINE Element* mailed(const Arguments& a, Index turn, int row, int term) {
#if CLUSTER
    return &shared().mail[turn & 1][term / CHUNK - (SCATTERS ? own_chunk(0) : 0)][row][term % CHUNK];
#else
    const Index band = (first_sample() + row) / 8;
    return a.mail + (((band * 2 + (turn & 1)) * CHUNKS + term / CHUNK) * 8 + row % 8) * CHUNK + term % CHUNK;
#endif
}

INLINE Element as_factor(float value) {
    if constexpr (TENSOR_CORES && V == 4) return __uint_as_float(to_tf32(value));
    return narrow<Element>(value);
}

// A thread for each element. Any order of the terms will do, so a lane gets those that lie side by side in the mail.
KERNEL pack_recurrent(const Arguments a) {
    await_turn();
    constexpr int IN_WORD = V / 4;
    const Index at = thread_index(), tile = at / (64 * V * CHUNKS);
    const int word = at / IN_WORD % 4, holder = at / V % 32;
    const int product = at / (32 * V) % 2, chunk = at / (64 * V) % CHUNKS;
    const int term = chunk * CHUNK + holder % 4 * V + (2 * product + word / 2) * IN_WORD + at % IN_WORD;
    const int column = tile % TILES * 16 + word % 2 * 8 + holder / 4;
    const Index own = tile / TILES * UNITS + column % UNITS, other = term / (32 * SENT) * 32 + term % 32;
    const Index gate = GRADIENT ? term / 32 % SENT : column / UNITS;
    const Index from = GRADIENT ? (gate * WIDTH + other) * WIDTH + own : (gate * WIDTH + own) * WIDTH + other;
    ((Element*)a.packed)[at] = as_factor(own < WIDTH && other < WIDTH ? a.weight[from] : 0);
}

// A warp's weights for AHEAD of its chunks.
struct Weights {
    Words at[AHEAD][WARP_TILES][2];

    INLINE void fetch(const Arguments& a, int first) {
        const Index block = SCATTERS ? min(warp(), BLOCKS - 1) : own_block();
        UNROLLED(k, AHEAD) UNROLLED(tile, WARP_TILES) UNROLLED(product, 2) {
            const Index chunk = (block * TILES + own_tile(tile)) * CHUNKS + own_chunk(first + k);
            at[k][tile][product] = has_chunk(first + k) ? a.packed[(chunk * 2 + product) * 32 + lane()] : Words{};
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

// Makes the warp's part of the product with what was sent in this turn.
INLINE void multiply(const Arguments& a, Index turn, Weights& weights) {
    float sums[BANDS][WARP_TILES][2 * HELD] = {};
#pragma unroll 1
    for (int first = 0; first < PART_CHUNKS; first += AHEAD) {
        if constexpr (!CLUSTER) weights.fetch(a, first);
        Words terms[AHEAD][BANDS];
        UNROLLED(k, AHEAD) UNROLLED(band, BANDS) {
            const Words* chunks = (Words*)mailed(a, turn, 8 * band, own_chunk(0) * CHUNK);
            terms[k][band] = has_chunk(first + k) ? chunks[(first + k) * 32 + lane()] : Words{};
        }
        UNROLLED(k, AHEAD) UNROLLED(band, BANDS) add_chunk(sums[band], weights.at[k], terms[k][band]);
    }
    UNROLLED(band, BANDS) UNROLLED(tile, WARP_TILES) UNROLLED(i, 2 * HELD) {
        float sum = sums[band][tile][i];
        if constexpr (!TENSOR_CORES) UNROLLED(bit, 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, 1 << bit);
        const int row = 8 * band + i % HELD + (TENSOR_CORES ? lane() % 4 * 2 : 0);
        const int column = 16 * own_tile(tile) + i / HELD * 8 + lane() / 4;
        if (TENSOR_CORES || lane() % 4 == 0) shared().parts[member()][row][column] = sum;
    }
}

#if CLUSTER
#define SHAPE __cluster_dims__(BLOCKS, 1, 1)

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void open_mail() {
    const u32 barrier = shared_address(&shared().arrived[threadIdx.x % 2]);
    if (threadIdx.x < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
    meet_cluster();
}

// Copies 16 bytes to where `to` is in a block of the cluster. PTX leaves `st.async` undefined in a cluster of one.
INLINE void post(Index turn, int block, void* to, const void* from) {
    const Words words = *(const Words*)from;
    if (BLOCKS == 1) return void(*(Words*)to = words);
    asm volatile("{ .reg .u32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [barrier]; }"
                 ::"r"(block), "r"(shared_address(to)), "r"(shared_address(&shared().arrived[turn & 1])),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Waits for all that is posted to this block for a turn.
INLINE void receive(Index turn) {
    if (BLOCKS == 1) return __syncthreads();
    constexpr int BYTES = BLOCKS * ROWS * UNITS * (SCATTERS ? sizeof(float) : sizeof(Element));
    const u32 barrier = shared_address(&shared().arrived[turn & 1]);
    if (threadIdx.x == 0) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(BYTES));
    asm volatile("{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra WAIT; }"
                 ::"r"(barrier), "r"(u32(turn >> 1 & 1)) : "memory");
}
#else
#define SHAPE
INLINE void meet_cluster() {}
INLINE void open_mail() {}
#endif

// The parts of the block's sums, of what was sent in this turn.
INLINE const Part* product(const Arguments& a, Index turn, Weights& weights) {
#if CLUSTER && GRADIENT
    __syncthreads();
    if (warp() < BLOCKS) {
        multiply(a, turn, weights);
        __syncwarp();
        UNROLLED(half, 2) {
            const int row = 4 * half + lane() / 8, column = lane() % 8 * 4;
            float* to = &shared().scattered[turn & 1][own_block()][row][column];
            post(turn, warp(), to, &shared().parts[warp()][row][column]);
        }
    }
    receive(turn);
    return shared().scattered[turn & 1];
#else
#if CLUSTER
    receive(turn);
#endif
    multiply(a, turn, weights);
    __syncthreads();
    return shared().parts;
#endif
}

// The padding sends zeros.
INLINE void send(const Arguments& a, Index turn, const Item& item) {
#if CLUSTER && !GRADIENT
    // A warp has one sample.
    constexpr int PIECES = 32 / V;
    shared().outputs[warp()][lane()] = as_factor(item.sent[0]);
    __syncwarp();
    UNROLLED(n, (PIECES * BLOCKS + 31) / 32) {
        const int column = lane() % PIECES * V, block = (32 * n + lane()) / PIECES;
        Element* to = mailed(a, turn, warp(), own_block() * UNITS + column);
        if (block < BLOCKS) post(turn, block, to, &shared().outputs[warp()][column]);
    }
#else
    UNROLLED(i, SENT) {
        const int term = (item.unit / 32 * SENT + i) * 32 + item.unit % 32;
        if (item.row < ROWS) *mailed(a, turn, item.row, term) = as_factor(item.sent[i]);
    }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) SHAPE recur(const Arguments a) {
    await_turn();
    Weights weights;
    if constexpr (CLUSTER) weights.fetch(a, 0);
    Item items[ITEMS] = {};
    UNROLLED(n, ITEMS) {
        items[n].begin(a, n * THREADS + threadIdx.x);
        if (items[n].exists) items[n].fetch(a, a.first_turn);
    }
    open_mail();
    const Index last_turn = CLUSTER ? a.len : a.first_turn;
#pragma unroll 1
    for (Index turn = a.first_turn; turn <= last_turn; turn++) {
        UNROLLED(n, ITEMS) {
            UNROLLED(i, SAVED + 1) items[n].fetched[i] = items[n].coming[i];
            if (items[n].exists && turn < last_turn) items[n].fetch(a, turn + 1);
        }
        const Part* parts = turn > 0 ? product(a, turn - 1, weights) : shared().parts;
        UNROLLED(n, ITEMS) {
            Item& item = items[n];
            if (item.exists) {
                float sums[SUMS] = {};
                UNROLLED(i, SUMS) UNROLLED(k, PARTS) {
                    if (turn > 0) sums[i] += parts[k][item.row][i * UNITS + item.column];
                }
                item.apply(a, turn, sums);
            }
            if (turn < a.len) send(a, turn, item);
            if (item.exists) item.write(a, turn);
        }
    }
    UNROLLED(n, ITEMS) if (items[n].exists) a.carry[items[n].state()] = items[n].carry;
    meet_cluster();
}
