// A copy that swaps the last two axes, through shared memory so that both sides are read and written in runs.
#include "common.cuh"

constexpr int TILE = 32, STEP = THREADS / TILE;

struct Transpose {
    const Element* x;
    Result* y;
    Size rows, columns, x_batch_stride, x_column_stride, y_batch_stride, y_row_stride;
    Divisor row_tiles, column_tiles;
};

KERNEL transpose(Transpose a) {
    await_turn();
    __shared__ float tile[TILE][TILE + 1];
    Index matrix = blockIdx.x;
    Index left = a.column_tiles.peel(matrix) * TILE, top = a.row_tiles.peel(matrix) * TILE;
    int lane = threadIdx.x % TILE, warp = threadIdx.x / TILE;
    float values[TILE / STEP] = {};
    UNROLLED(i, TILE / STEP) {
        Index row = top + lane, column = left + warp + i * STEP;
        if (row >= a.rows || column >= a.columns) continue;
        values[i] = widen(a.x[matrix * a.x_batch_stride + column * a.x_column_stride + row]);
    }
    UNROLLED(i, TILE / STEP) tile[lane][warp + i * STEP] = values[i];
    __syncthreads();
    UNROLLED(i, TILE / STEP) {
        Index row = top + warp + i * STEP, column = left + lane;
        if (row >= a.rows || column >= a.columns) continue;
        a.y[matrix * a.y_batch_stride + row * a.y_row_stride + column] = narrow<Result>(tile[warp + i * STEP][lane]);
    }
}
