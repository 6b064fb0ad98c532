// The frame of an expression. statements.rs defines FORMULA, the statements that call on the `Thread` below, and mod.rs
// the other constants.
//
// The elements that fold into one result are a run, and its members are terms. The innermost axis counts packs of V,
// so a pack is V terms of one run if FOLDS_ROWS, and otherwise one term each of V runs. A team of threads has a run,
// or such a pack of runs, and each thread takes PACKS terms at a time. Without folds, a team is one thread.
#include "functions.cuh"

constexpr int NARROW = FOLDS_ROWS ? 1 : V;
constexpr int WIDE = PACKS * V;
constexpr int WARP = 32;

// Here and in the shape, the KEPT axes come first and then the folded ones, each from the innermost outwards.
struct Operand {
    void* address;
    Size strides[RANK];
};

struct Expression {
    Operand operands[OPERANDS];
    u64 constants[CONSTANTS];
    Divisor shape[RANK];
    // Whether every pack can move in accesses of its own size, or of 16 bytes.
    Size aligned;
    // A long run is cut into parts, one for each blockIdx.y, whose states a module that SAVES them leaves here for
    // one that JOINS them. Each fold has [runs, NARROW, parts] of them.
    u32* states;
    Size runs, terms, parts, part_len;
    // A block has `lanes` threads on neighbouring runs, times `depth` in a team, times further runs. There are no more
    // lanes than in a warp. Both are powers of two, unless the lanes are all the runs, and the run is cut into parts.
    Divisor lanes, depth;
};

struct Total {
    float value;
    __device__ static Total none() { return {0}; }
    __device__ Total merge(Total other) const { return {value + other.value}; }
};

struct Largest {
    float value;
    __device__ static Largest none() { return {-infinity()}; }
    __device__ Largest merge(Largest other) const { return {maximum(value, other.value)}; }
};

// The state of one term.
template <class State> INLINE State lone(float value, Index) { return {value}; }
template <> INLINE Best lone(float value, Index place) { return {value, u32(place)}; }

// The state of the thread whose number differs in `bit`.
template <class State> INLINE State across(State state, int bit) {
    return {__shfl_xor_sync(WHOLE_WARP, state.value, bit)};
}
template <> INLINE Best across(Best state, int bit) {
    return {__shfl_xor_sync(WHOLE_WARP, state.value, bit), __shfl_xor_sync(WHOLE_WARP, state.place, bit)};
}

template <class State>
struct States : Repeating<State, NARROW> {
    INLINE States() { UNROLLED(i, NARROW) (*this)[i] = State::none(); }
};

// For teams that span this many threads, and whose warps have each merged their own.
template <class State>
INLINE void merge_warps(States<State>& states, int span) {
    __shared__ State shared[NARROW][THREADS];
    UNROLLED(i, NARROW) shared[i][threadIdx.x] = states[i];
    __syncthreads();
    int lowest = (threadIdx.x & -span) + threadIdx.x % WARP;
    UNROLLED(i, NARROW) states[i] = shared[i][lowest];
#pragma unroll 1
    for (int other = lowest + WARP; other < lowest + span; other += WARP) {
        UNROLLED(i, NARROW) states[i] = states[i].merge(shared[i][other]);
    }
    // The next fold may use the same memory.
    __syncthreads();
}

// One that is past the last run, or the last term, reads that one instead and stores nothing. So loads need no branch,
// and every thread comes to every barrier.
template <bool ALIGNED>
struct Thread {
    const Expression& a;
    Index run, level;
    bool has_run;
    // The terms that it takes are `first`, `first + step` and so on before `end`, each with those `depth` apart.
    Index first, step, end;

    INLINE Thread(const Expression& a) : a(a), run(thread_index()), level(0) {
        if (KEPT < RANK) {
            Index group = threadIdx.x;
            Index lane = a.lanes.peel(group);
            level = a.depth.peel(group);
            run = Index(blockIdx.x) * a.depth.quotient(THREADS) + group * a.lanes + lane;
        }
        has_run = run < a.runs;
        run = min(run, a.runs - 1);
        Index start = Index(blockIdx.y) * a.part_len;
        first = start + level;
        step = PACKS * a.depth;
        end = min(start + a.part_len, Index(a.terms));
    }

    // The offset of element `index` of the axes from FROM to before TO.
    template <int FROM, int TO>
    INLINE Index offset(int operand, Index index) const {
        Index sum = 0;
        UNROLLED(i, TO - FROM) {
            Index coordinate = FROM + i + 1 < TO ? a.shape[FROM + i].peel(index) : index;
            sum += coordinate * a.operands[operand].strides[FROM + i];
        }
        return sum;
    }

    INLINE Index offset(int operand, Index term) const {
        return offset<0, KEPT>(operand, run) + offset<KEPT, RANK>(operand, term);
    }

    template <class Source>
    INLINE Values<NARROW> load(int operand, Source source) const {
        return source.template read<NARROW, ALIGNED>(a.operands[operand].address, offset<0, KEPT>(operand, run));
    }

    template <class Source>
    INLINE Values<WIDE> load(int operand, Source source, Index term) const {
        Values<WIDE> values;
        UNROLLED(k, PACKS) {
            Index place = offset(operand, min(term + k * a.depth, end - 1));
            Values<V> pack = source.template read<V, ALIGNED>(a.operands[operand].address, place);
            UNROLLED(i, V) values[k * V + i] = pack[i];
        }
        return values;
    }

    template <class Target>
    INLINE void store(int operand, Target target, Values<NARROW> values) const {
        if (!has_run || level != 0 || SAVES) return;
        target.template write<NARROW, ALIGNED>(a.operands[operand].address, offset<0, KEPT>(operand, run), values);
    }

    template <class Target, int N>
    INLINE void store(int operand, Target target, Values<N> values, Index term) const {
        UNROLLED(k, PACKS) {
            Values<V> pack;
            UNROLLED(i, V) pack[i] = values[k * V + i];
            Index own = term + k * a.depth;
            if (!has_run || own >= end) continue;
            target.template write<V, ALIGNED>(a.operands[operand].address, offset(operand, own), pack);
        }
    }

    template <class State, int N>
    INLINE void feed(States<State>& states, Values<N> values, Index term) const {
        UNROLLED(k, PACKS) {
            Index own = term + k * a.depth;
            if (own >= end) continue;
            UNROLLED(i, V) states[i] = states[i].merge(lone<State>(values[k * V + i], FOLDS_ROWS ? own * V + i : own));
        }
    }

    // Gives the whole team the states of all its terms. The folds before this one have `words` words in a state.
    template <class State>
    INLINE void finish(States<State>& states, int words) const {
        State* saved = (State*)(a.states + words * a.parts * a.runs * NARROW);
        if constexpr (JOINS) UNROLLED(turn, (MOST_PARTS + WARP - 1) / WARP) {
            Index part = level + turn * WARP;
            states[0] = states[0].merge(part < a.parts ? saved[run * a.parts + part] : State::none());
        }
        int span = JOINS ? WARP : a.lanes * a.depth;
        bool is_regular = JOINS || (a.lanes & a.lanes - 1) == 0;
        UNROLLED(power, 5) if (JOINS || (is_regular && 1 << power >= a.lanes && 1 << power < span)) {
            UNROLLED(i, NARROW) states[i] = states[i].merge(across(states[i], 1 << power));
        }
        if constexpr (SAVES) save(states, saved, is_regular);
        else if (span > WARP) merge_warps(states, span);
    }

    // For a block that is one team. If `by_warps`, each warp has merged its own.
    template <class State>
    INLINE void save(const States<State>& states, State* saved, bool by_warps) const {
        __shared__ State shared[THREADS * NARROW];
        int count = a.lanes * NARROW, layers = by_warps ? THREADS / WARP : a.depth;
        int place = by_warps ? threadIdx.x / WARP * a.lanes + threadIdx.x % WARP : threadIdx.x;
        if (!by_warps || threadIdx.x % WARP < a.lanes) UNROLLED(i, NARROW) shared[place * NARROW + i] = states[i];
        __syncthreads();
        Index own = Index(blockIdx.x) * count + threadIdx.x;
        if (threadIdx.x < count && own < a.runs * NARROW) {
            State state = State::none();
#pragma unroll 8
            for (int layer = 0; layer < layers; layer++) state = state.merge(shared[layer * count + threadIdx.x]);
            saved[own * a.parts + blockIdx.y] = state;
        }
        // The next fold may use the same memory.
        __syncthreads();
    }
};

// PACKS says how far to unroll.
#define EACH_TERM _Pragma("unroll 1") for (Index term = thread.first; !JOINS && term < thread.end; term += thread.step)

template <bool ALIGNED>
INLINE void evaluate(const Expression& a) {
    Thread<ALIGNED> thread(a);
    FORMULA
}

KERNEL expression(Expression a) {
    await_turn();
    if constexpr (V > 1) {
        if (a.aligned) return evaluate<true>(a);
    }
    evaluate<false>(a);
}
