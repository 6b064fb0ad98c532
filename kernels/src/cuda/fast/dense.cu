// The three products of a linear layer at small batches: result[i, j] = sum over k of left(i, k) * right(j, k).
//
// These are bound by latency, not arithmetic. So each warp takes its share of k straight from global memory, with no
// barrier until the warps' sums meet, and mask, bias and ReLU ride along.
#include "common.cuh"
#include "mma.cuh"

constexpr int BLOCK_M = WARPS_M * TILES_M * 16, BLOCK_N = WARPS_N * TILES_N * 8, BLOCKS_N = (N + BLOCK_N - 1) / BLOCK_N;
// A lane reads four k at a time, and its three neighbours read the next twelve.
constexpr int DEPTH = 16, STEPS = (K + DEPTH - 1) / DEPTH;
constexpr int OWN_M = 2 * TILES_M, OWN_N = TILES_N;
// A row of sums, then the sum of that row of `left`, which is a bias gradient.
constexpr int PITCH = BLOCK_N + 1;

using Sums = float[TILES_M][TILES_N][4];

struct Product {
    const Left *left, *mask;
    const Right* right;
    const float* bias;
    Result* result;
    float* row_sums;
};

// RUN values from `first` on, in a line of LEN. Places past the end repeat earlier values.
template <int RUN, int LEN, class T>
__device__ Pack<float, RUN> load_run(const T* line, int first) {
    constexpr int WIDTH = LEN % 4 == 0 && RUN % 4 == 0 ? 4 : LEN % 2 == 0 && RUN % 2 == 0 ? 2 : 1;
    Pack<float, RUN> values;
    UNROLLED(i, RUN / WIDTH) {
        pack_at<WIDTH>(values.values + i * WIDTH) = load<WIDTH>(line + min(first + i * WIDTH, LEN - WIDTH));
    }
    return values;
}

// OWN rows from `row` on, at four k, of a matrix that is stored [ROWS, K], or else [K, ROWS].
template <int OWN, int ROWS, bool ALONG_K, class T>
__device__ __forceinline__ void load_patch(float (&patch)[OWN][4], const T* matrix, int row, int k) {
    if constexpr (ALONG_K) UNROLLED(i, OWN) {
        auto run = load_run<4, K>(matrix + min(row + i, ROWS - 1) * K, k);
        UNROLLED(j, 4) patch[i][j] = run[j];
    } else UNROLLED(j, 4) {
        auto run = load_run<OWN, ROWS>(matrix + min(k + j, K - 1) * ROWS, row);
        UNROLLED(i, OWN) patch[i][j] = run[i];
    }
}

// Whose rows and columns a lane sums. Without tensor cores, lanes 1 apart share their columns and lanes 2 apart their
// rows, which lets shared memory serve two at once.
__device__ int summed_group(int lane) { return TENSOR_CORES ? lane / 4 : lane % 16 / 4 * 2 + lane % 2; }
__device__ int summed_member(int lane) { return TENSOR_CORES ? lane % 4 : lane / 16 * 2 + lane / 2 % 2; }

__device__ __forceinline__ void multiply(Sums& sums, const float (&left)[OWN_M][4], const float (&right)[OWN_N][4]) {
    if constexpr (TENSOR_CORES) {
        UNROLLED(m, TILES_M) UNROLLED(n, TILES_N) UNROLLED(half, 2) {
            u32 rows[4], columns[2];
            UNROLLED(i, 4) rows[i] = __float_as_uint(left[2 * m + i % 2][2 * half + i / 2]);
            UNROLLED(i, 2) columns[i] = __float_as_uint(right[n][2 * half + i]);
            mma<float>(sums[m][n], rows, columns);
        }
    } else {
        // The lanes trade their values through the warp's own lines of shared memory, one line for each k.
        int lane = threadIdx.x % 32;
        float* lines = (float*)dynamic_shared() + threadIdx.x / 32 * DEPTH * LINE;
        __syncwarp();
        UNROLLED(j, 4) {
            Pack<float, OWN_M> rows;
            Pack<float, OWN_N> columns;
            UNROLLED(i, OWN_M) rows[i] = left[i][j];
            UNROLLED(i, OWN_N) columns[i] = right[i][j];
            float* line = lines + (4 * j + lane % 4) * LINE;
            store(line + lane / 4 * OWN_M, rows);
            store(line + 8 * OWN_M + lane / 4 * OWN_N, columns);
        }
        __syncwarp();
        UNROLLED(k, DEPTH) {
            auto rows = load<OWN_M>(lines + k * LINE + summed_group(lane) * OWN_M);
            auto columns = load<2 * OWN_N>(lines + k * LINE + 8 * OWN_M + summed_member(lane) * 2 * OWN_N);
            UNROLLED(m, TILES_M) UNROLLED(n, TILES_N) UNROLLED(i, 4) {
                sums[m][n][i] += rows[2 * m + i / 2] * columns[i % 2 * TILES_N + n];
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) dense(const Product a) {
    await_turn();
    int lane = threadIdx.x % 32, group = lane / 4, member = lane % 4, warp = threadIdx.x / 32, warp_k = warp % WARPS_K;
    int block_row = blockIdx.x / BLOCKS_N * BLOCK_M, block_column = blockIdx.x % BLOCKS_N * BLOCK_N;
    int warp_row = warp / (WARPS_K * WARPS_N) * TILES_M * 16, row = warp_row + group * OWN_M;
    int column = warp / WARPS_K % WARPS_N * TILES_N * 8;

    Sums sums = {};
    float row_sums[OWN_M] = {};
    // Each warp's steps are neighbours, so that it uses whole cache lines.
    constexpr int TURNS = (STEPS + WARPS_K - 1) / WARPS_K;
#pragma unroll UNROLL
    for (int turn = 0; turn < TURNS; turn++) {
        int k = (warp_k * TURNS + turn) * DEPTH + 4 * member;
        float left[OWN_M][4], mask[OWN_M][4], right[OWN_N][4];
        load_patch<OWN_M, M, LEFT_ALONG_K>(left, a.left, block_row + row, k);
        if (MASKED) load_patch<OWN_M, M, LEFT_ALONG_K>(mask, a.mask, block_row + row, k);
        load_patch<OWN_N, N, RIGHT_ALONG_K>(right, a.right, block_column + column + group * OWN_N, k);
        UNROLLED(j, 4) {
            bool past = TURNS * WARPS_K * DEPTH > K && k + j >= K;
            UNROLLED(i, OWN_N) if (past) right[i][j] = 0;
            UNROLLED(i, OWN_M) {
                if (past || (MASKED && mask[i][j] <= 0)) left[i][j] = 0;
                if (ROW_SUMS) row_sums[i] += left[i][j];
            }
        }
        multiply(sums, left, right);
    }

    if (!TENSOR_CORES) __syncthreads();
    float* gathered = (float*)dynamic_shared();
    float* mine = gathered + (warp_k * BLOCK_M + warp_row) * PITCH;
    UNROLLED(m, TILES_M) UNROLLED(n, TILES_N) UNROLLED(i, 4) {
        int line = summed_group(lane) * OWN_M + 2 * m + i / 2;
        mine[line * PITCH + column + (2 * summed_member(lane) + i % 2) * TILES_N + n] = sums[m][n][i];
    }
    if (ROW_SUMS) UNROLLED(i, OWN_M) {
        UNROLLED(bit, 2) row_sums[i] += __shfl_xor_sync(WHOLE_WARP, row_sums[i], 1 << bit);
        if (column == 0 && member == 0) mine[(group * OWN_M + i) * PITCH + BLOCK_N] = row_sums[i];
    }
    __syncthreads();
    auto total = [&](int at) {
        float sum = gathered[at];
        UNROLLED(other, WARPS_K - 1) sum += gathered[(other + 1) * BLOCK_M * PITCH + at];
        return sum;
    };
    UNROLLED(round, (BLOCK_M * BLOCK_N + BLOCK - 1) / BLOCK) {
        u32 index = round * BLOCK + threadIdx.x, i = index / BLOCK_N, j = index % BLOCK_N;
        if (i >= BLOCK_M || block_row + i >= M || block_column + j >= N) continue;
        float value = total(i * PITCH + j) + (BIAS ? a.bias[block_column + j] : 0);
        a.result[(block_row + i) * N + block_column + j] = narrow<Result>(RELU ? relu(value) : value);
    }
    if (ROW_SUMS && block_column == 0 && threadIdx.x < BLOCK_M && block_row + threadIdx.x < M) {
        a.row_sums[block_row + threadIdx.x] = total(threadIdx.x * PITCH + BLOCK_N);
    }
}
