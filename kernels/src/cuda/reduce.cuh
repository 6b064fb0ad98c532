// Folds the middle axis of [outer, len, inner] in a fixed order. A long axis is cut into chunks, one for each
// blockIdx.y, whose states a second launch of the same kernel folds. reduce.rs chooses the layout.
#pragma once
#include "common.cuh"

struct Folding {
    // The chunks' states, [chunks, columns, V]: where to read them instead of the input, and where to write them
    // instead of the result.
    void *earlier, *later;
    // A column is V neighbours along `inner`. A block has `lanes` threads on neighbouring columns, times `depth` along
    // the axis, times further columns.
    Size len, chunk_len, columns;
    Divisor inner_columns, lanes, depth;
};

struct Total {
    float value;
    __device__ static Total none() { return {0}; }
    __device__ Total merge(Total other) const { return {value + other.value}; }
};

// Four rows are read before any is merged, to keep several loads in flight.
template <class State, class Read>
__device__ void merge_rows(State* states, Index first, Index end, Index step, Read read) {
    for (Index row = first; row < end; row += 4 * step) {
        State next[4][V];
        UNROLLED(k, 4) read(min(row + k * step, end - 1), next[k]);
        UNROLLED(k, 4) if (row + k * step < end) UNROLLED(i, V) states[i] = states[i].merge(next[k][i]);
    }
}

// `reader(channel)` makes a function `(offset, row, states)` that gives V elements' states; `finish(place, state)`
// writes one result. A State has `none` and `merge`.
template <class State, class Reader, class Finish>
__device__ void fold(const Folding& f, Reader reader, Finish finish) {
    __shared__ State shared[V][THREADS];
    Index group = threadIdx.x;
    Index lane = f.lanes.peel(group), level = f.depth.peel(group);
    Index column = Index(blockIdx.x) * f.depth.quotient(THREADS) + group * f.lanes + lane;
    Index first = Index(blockIdx.y) * f.chunk_len, end = min(first + f.chunk_len, Index(f.len));
    State states[V];
    UNROLLED(i, V) states[i] = State::none();
    if (column < f.columns && f.earlier) {
        merge_rows(states, first + level, end, f.depth, [&](Index row, State* next) {
            UNROLLED(i, V) next[i] = ((State*)f.earlier)[(row * f.columns + column) * V + i];
        });
    } else if (column < f.columns) {
        Index outer = column, channel = f.inner_columns.peel(outer) * V;
        auto read = reader(channel);
        merge_rows(states, first + level, end, f.depth, [&](Index row, State* next) {
            read((outer * f.len + row) * f.inner_columns * V + channel, row, next);
        });
    }

    for (Index half = f.depth / 2; half > 0; half /= 2) {
        if (level >= half && level < 2 * half) UNROLLED(i, V) shared[i][threadIdx.x] = states[i];
        __syncthreads();
        if (level < half) UNROLLED(i, V) states[i] = states[i].merge(shared[i][threadIdx.x + half * f.lanes]);
    }
    if (level != 0 || column >= f.columns) return;
    UNROLLED(i, V) {
        if (f.later) ((State*)f.later)[(Index(blockIdx.y) * f.columns + column) * V + i] = states[i];
        else finish(column * V + i, states[i]);
    }
}
