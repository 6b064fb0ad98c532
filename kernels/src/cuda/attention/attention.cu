// Attention and its gradients. A block owns ROWS rows of one head's result, and the other side's rows go by, STEP at a
// time, so every sum has one owner and a fixed order. Scores exist only in registers.
//
// Steps that a causal mask hides are skipped only if what they hold is finite, since zero times anything else is NaN.
#include "tiles.cuh"

#define ENTRY extern "C" __global__ void __launch_bounds__(BLOCK)

using Input = View<const Element>;

struct Operands {
    Input q, k, v;
    View<const float> masks[MAX_MASKS];
};

// What the gradients need to know of a query. `mean` is that of its weights' gradients, under those weights.
struct alignas(16) Summary {
    float largest, inverse, mean;
};

INLINE u32 own_head() { return blockIdx.x / BLOCKS; }

struct Score {
    int query, key;
    float value;
    // Whether a gradient flows back from it.
    bool is_open;

    INLINE bool exists() const {
        constexpr bool whole_queries = QUERIES % ROWS == 0 && QUERIES % STEP == 0;
        constexpr bool whole_keys = KEYS % ROWS == 0 && KEYS % STEP == 0;
        return (whole_queries || query < QUERIES) && (whole_keys || key < KEYS);
    }

    INLINE float read(const View<const float>& mask) const {
        return exists() ? mask.of(own_head()).row(query)[key * mask.column_stride] : 0;
    }

    INLINE Score with(float other) const { return {query, key, other, is_open}; }
    INLINE Score replaced(bool picked, float other) const { return picked ? Score{query, key, other, false} : *this; }

    INLINE Score add(const View<const float>& mask, float factor) const {
        return with(__fadd_rn(value, __fmul_rn(read(mask), factor)));
    }

    INLINE Score replace(const View<const float>& mask, bool where_zero, float other) const {
        return replaced((read(mask) == 0) == where_zero, other);
    }

    INLINE Score causal(bool replaces) const {
        return replaces ? replaced(key > query, -infinity()) : with(key > query ? value - infinity() : value);
    }

    INLINE float weight(Summary summary) const {
        return exists() ? exponential(value - summary.largest) * summary.inverse : 0;
    }

    // Of the scaled product, given that of the weight.
    INLINE float gradient(Summary summary, float upstream) const {
        return is_open ? weight(summary) * (upstream - summary.mean) : 0;
    }
};

// Nothing here is contracted, so that all three passes get the same score.
INLINE Score score(const Operands& operands, int query, int key, float product) {
    const View<const float>* masks = operands.masks;
    Score masked = Score{query, key, __fmul_rn(product, SCALE), true} MASKS;
    return masked.replaced(!masked.exists(), -infinity());
}

// Later queries see more keys, so their blocks start first.
INLINE int first_query() { return (BLOCKS - 1 - blockIdx.x % BLOCKS) * ROWS; }

// The end of the last step that has a key which the block's queries see.
INLINE int seen_keys() { return CAUSAL ? min((first_query() + ROWS + STEP - 1) / STEP * STEP, KEYS) : KEYS; }

struct KeyStep {
    Tile<STEP, WIDTH> k;
    Tile<STEP, VALUE_WIDTH> v;

    INLINE void fetch(const Operands& operands, int first) {
        k.fetch(operands.k.of(own_head()), first, KEYS);
        v.fetch(operands.v.of(own_head()), first, KEYS);
    }
};

#ifdef OUTPUTS
struct Arguments {
    Operands operands;
    View<Element> y;
    View<float> statistics;
};

struct Shared {
    Tile<ROWS, WIDTH> q;
    KeyStep steps[2];
};

ENTRY attend(const Arguments a) {
    await_turn();
    Shared& shared = *(Shared*)dynamic_shared();
    const u32 head = own_head();
    const int first = first_query();
    shared.q.fetch(a.operands.q.of(head), first, QUERIES);
    shared.steps[0].fetch(a.operands, 0);
    int end = seen_keys();
    if (end < KEYS) {
        bool keys_are_finite = a.operands.k.of(head).is_finite<WIDTH>(end, KEYS);
        bool values_are_finite = a.operands.v.of(head).is_finite<VALUE_WIDTH>(end, KEYS);
        if (!__syncthreads_and(keys_are_finite && values_are_finite)) end = KEYS;
    }

    Sums<VALUE_WIDTH> y;
    float largest[2] = {-infinity(), -infinity()};
    float total[2] = {};
#pragma unroll 1
    for (int key = 0, turn = 0; key < end; key += STEP, turn ^= 1) {
        finish_copies();
        if (key + STEP < end) shared.steps[turn ^ 1].fetch(a.operands, key + STEP);
        Sums<STEP> weights = dots(shared.q, shared.steps[turn].k);
        float top[2] = {largest[0], largest[1]};
        UNROLLED(n, STEP / 8) UNROLLED(i, 4) {
            weights.at[n][i] = score(a.operands, first + row_of(i), key + column_of(n, i), weights.at[n][i]).value;
            top[i / 2] = fmaxf(top[i / 2], weights.at[n][i]);
        }
        float shift[2], decay[2];
        UNROLLED(half, 2) {
            top[half] = row_max(top[half]);
            // A row that has seen nothing yet may still see something.
            shift[half] = top[half] == -infinity() ? 0 : top[half];
            decay[half] = exponential(largest[half] - shift[half]);
            largest[half] = top[half];
            total[half] *= decay[half];
        }
        UNROLLED(n, STEP / 8) UNROLLED(i, 4) {
            weights.at[n][i] = exponential(weights.at[n][i] - shift[i / 2]);
            total[i / 2] += weights.at[n][i];
        }
        UNROLLED(n, y.TILES) UNROLLED(i, 4) y.at[n][i] *= decay[i / 2];
        mix(y, weights, shared.steps[turn].v);
    }

    float inverse[2];
    UNROLLED(half, 2) {
        inverse[half] = 1 / row_sum(total[half]);
        int query = first + row_of(2 * half);
        if (member() == 0 && query < QUERIES) {
            store(a.statistics.of(head).row(query), Pack<float, 2>{{largest[half], inverse[half]}});
        }
    }
    y.write(a.y.of(head), first, QUERIES, inverse[0], inverse[1]);
}
#else
struct Arguments {
    Operands operands;
    Input y;
    View<const float> statistics;
    Input dy;
    View<Element> dq, dk, dv;
    // Of every query: written by the queries' pass, and read by the keys' pass.
    Summary* all_summaries;

    INLINE Summary* summaries() const { return all_summaries + u64(own_head()) * QUERIES; }
};
#endif

#ifdef QUERY_GRADIENTS
struct Shared {
    Tile<ROWS, WIDTH> q;
    Tile<ROWS, VALUE_WIDTH> dy;
    KeyStep steps[2];
};

// The four lanes of a row share the work, and all get the result.
INLINE Summary summarize(const Arguments& a, int query) {
    const int row = min(query, QUERIES - 1);
    const Element* y = a.y.of(own_head()).row(row);
    const Element* dy = a.dy.of(own_head()).row(row);
    const float* statistics = a.statistics.of(own_head()).row(row);
    float part = 0;
    UNROLLED(n, (VALUE_WIDTH + 3) / 4) {
        int column = 4 * n + member();
        if (column < VALUE_WIDTH) part = fmaf(widen(y[column]), widen(dy[column]), part);
    }
    return {statistics[0], statistics[1], row_sum(part)};
}

ENTRY query_gradients(const Arguments a) {
    await_turn();
    Shared& shared = *(Shared*)dynamic_shared();
    const u32 head = own_head();
    const int first = first_query();
    shared.q.fetch(a.operands.q.of(head), first, QUERIES);
    shared.dy.fetch(a.dy.of(head), first, QUERIES);
    shared.steps[0].fetch(a.operands, 0);
    Summary summaries[2];
    UNROLLED(half, 2) summaries[half] = summarize(a, first + row_of(2 * half));
    UNROLLED(half, 2) {
        int query = first + row_of(2 * half);
        if (member() == 0 && query < QUERIES) a.summaries()[query] = summaries[half];
    }
    int end = seen_keys();
    // A value that is not finite is in every query's mean already.
    if (end < KEYS && !__syncthreads_and(a.operands.k.of(head).is_finite<WIDTH>(end, KEYS))) end = KEYS;

    Sums<WIDTH> dq;
#pragma unroll 1
    for (int key = 0, turn = 0; key < end; key += STEP, turn ^= 1) {
        finish_copies();
        if (key + STEP < end) shared.steps[turn ^ 1].fetch(a.operands, key + STEP);
        const Sums<STEP> products = dots(shared.q, shared.steps[turn].k);
        Sums<STEP> gradients = dots(shared.dy, shared.steps[turn].v);
        UNROLLED(n, STEP / 8) UNROLLED(i, 4) {
            Score again = score(a.operands, first + row_of(i), key + column_of(n, i), products.at[n][i]);
            gradients.at[n][i] = again.gradient(summaries[i / 2], gradients.at[n][i]);
        }
        mix(dq, gradients, shared.steps[turn].k);
    }
    dq.write(a.dq.of(head), first, QUERIES, SCALE, SCALE);
}
#endif

#ifdef KEY_GRADIENTS
struct QueryStep {
    Tile<STEP, WIDTH> q;
    Tile<STEP, VALUE_WIDTH> dy;
    Summary summaries[STEP];

    INLINE void fetch(const Arguments& a, int first) {
        q.fetch(a.operands.q.of(own_head()), first, QUERIES);
        dy.fetch(a.dy.of(own_head()), first, QUERIES);
        static_assert(STEP <= BLOCK);
        const int i = threadIdx.x;
        if (i < STEP) start_copy(&summaries[i], a.summaries() + min(first + i, QUERIES - 1), true);
    }
};

struct Shared {
    Tile<ROWS, WIDTH> k;
    Tile<ROWS, VALUE_WIDTH> v;
    QueryStep steps[2];
};

// Scores are transposed here: the block's rows are keys.
ENTRY key_gradients(const Arguments a) {
    await_turn();
    Shared& shared = *(Shared*)dynamic_shared();
    const u32 head = own_head();
    const int first = blockIdx.x % BLOCKS * ROWS;
    shared.k.fetch(a.operands.k.of(head), first, KEYS);
    shared.v.fetch(a.operands.v.of(head), first, KEYS);
    // At least one step is left, which waits for those copies.
    int start = CAUSAL ? min(first, QUERIES - 1) / STEP * STEP : 0;
    if (start > 0) {
        // A query's mean is not finite if its weights or its output's gradient are not.
        float zero = 0;
        for (int query = threadIdx.x; query < start; query += BLOCK) zero = fmaf(a.summaries()[query].mean, 0.0f, zero);
        if (!__syncthreads_and(zero == 0)) start = 0;
    }
    shared.steps[0].fetch(a, start);

    Sums<WIDTH> dk;
    Sums<VALUE_WIDTH> dv;
#pragma unroll 1
    for (int query = start, turn = 0; query < QUERIES; query += STEP, turn ^= 1) {
        finish_copies();
        if (query + STEP < QUERIES) shared.steps[turn ^ 1].fetch(a, query + STEP);
        const QueryStep& step = shared.steps[turn];
        Sums<STEP> weights = dots(shared.k, step.q);
        Sums<STEP> gradients = dots(shared.v, step.dy);
        UNROLLED(n, STEP / 8) UNROLLED(i, 4) {
            Summary summary = step.summaries[column_of(n, i)];
            Score again = score(a.operands, query + column_of(n, i), first + row_of(i), weights.at[n][i]);
            weights.at[n][i] = again.weight(summary);
            gradients.at[n][i] = again.gradient(summary, gradients.at[n][i]);
        }
        mix(dv, weights, step.dy);
        mix(dk, gradients, step.q);
    }
    dk.write(a.dk.of(head), first, KEYS, SCALE, SCALE);
    dv.write(a.dv.of(head), first, KEYS, 1, 1);
}
#endif

static_assert(sizeof(Shared) == SHARED_BYTES);
