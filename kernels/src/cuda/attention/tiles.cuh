// Rows of a head in shared memory, and the two products that attention makes of them. A warp owns 16 rows, and holds
// its sums as mma.cuh describes, whether tensor cores or plain multiply-adds make them. `V` elements are 16 bytes.
#pragma once
#include "common.cuh"
#include "mma.cuh"


constexpr int BLOCK = 32 * WARPS;
constexpr int ROWS = 16 * WARPS;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int member() { return threadIdx.x % 4; }
INLINE int warp_row() { return threadIdx.x / 32 * 16; }
// Where sum `i` of a lane lies: its row in the block, and its column if it is in tile `n`.
INLINE int row_of(int i) { return warp_row() + lane() / 4 + i / 2 * 8; }
INLINE int column_of(int n, int i) { return 8 * n + 2 * member() + i % 2; }

// Over the four lanes that share a row.
INLINE float row_sum(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

INLINE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

// As `__expf`, which takes three more instructions to keep subnormal results.
INLINE float exponential(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
}

// Starts to copy 16 bytes to shared memory, or zeros. `from` must be valid either way.
INLINE void start_copy(void* to, const void* from, bool real) {
#if __CUDA_ARCH__ >= 800
    copy_async<16>(to, from, real);
#else
    pack_at<4>((u32*)to) = real ? pack_at<4>((u32*)from) : Pack<u32, 4>{};
#endif
}

// Waits for the copies of the whole block, and for every warp to be done with the step before.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    await_copies();
#endif
    __syncthreads();
}

// An argument, or one head of it.
template <class T>
struct View {
    T* start;
    long long sample_stride, head_stride, row_stride, column_stride;

    INLINE View of(u32 head) const {
        T* first = start + head / HEADS * sample_stride + head % HEADS * head_stride;
        return {first, 0, 0, row_stride, column_stride};
    }

    INLINE T* row(int index) const { return start + index * Index(row_stride); }
    INLINE bool has_packs(int width) const { return width % V == 0 && row_stride % V == 0 && u64(start) % 16 == 0; }

    // Whether this thread's share of the rows from `first` to below `end` is finite.
    template <int W>
    INLINE bool is_finite(int first, int end) const {
        return has_packs(W) ? probe<W, W % V ? 1 : V>(first, end) == 0 : probe<W, 1>(first, end) == 0;
    }

    template <int W, int N>
    INLINE float probe(int first, int end) const {
        float zero = 0;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < u32(max(end - first, 0)) * (W / N); i += BLOCK) {
            Pack<float, N> values = load<N>(row(first + i / (W / N)) + i % (W / N) * N);
            UNROLLED(j, N) zero = fmaf(values[j], 0.0f, zero);
        }
        return zero;
    }
};

INLINE constexpr int padded(int width) { return (width + 15) / 16 * 16; }

// A warp's 16 rows of `W` sums.
template <int W>
struct Sums {
    static constexpr int TILES = padded(W) / 8;
    float at[TILES][4] = {};

    // Stores the upper and the lower row, each times its factor, unless it is at or past `end`.
    INLINE void write(View<Element> to, int first, int end, float upper, float lower) const {
        UNROLLED(half, 2) {
            if (first + row_of(2 * half) >= end) continue;
            Element* row = to.row(first + row_of(2 * half));
            float factor = half ? lower : upper;
            UNROLLED(n, TILES) {
                Pack<float, 2> pair = {{at[n][2 * half] * factor, at[n][2 * half + 1] * factor}};
                if constexpr (W % 2 == 0) {
                    if (column_of(n, 0) < W) store(row + column_of(n, 0), pair);
                } else {
                    UNROLLED(i, 2) if (column_of(n, i) < W) row[column_of(n, i)] = narrow<Element>(pair[i]);
                }
            }
        }
    }
};

// `COUNT` rows of `W` elements, filled up with zeros. Rows are an odd number of packs apart, to spread over the banks.
template <int COUNT, int W>
struct Tile {
    static constexpr int PADDED = padded(W);
    Element rows[COUNT][PADDED + V];

    // Starts to bring in the rows from `first` on. Those at or past `end` are zeros. `first` is a multiple of COUNT.
    INLINE void fetch(View<const Element> from, int first, int end) {
        if (from.has_packs(W)) {
            constexpr int PACKS = PADDED / V;
            const Element* corner = from.row(first);
            UNROLLED(turn, (COUNT * PACKS + BLOCK - 1) / BLOCK) {
                u32 i = turn * BLOCK + threadIdx.x;
                int row = i / PACKS, column = i % PACKS * V;
                if (COUNT * PACKS % BLOCK != 0 && row >= COUNT) break;
                bool real = (end % COUNT == 0 || first + row < end) && (W == PADDED || column < W);
                start_copy(&rows[row][column], corner + (real ? row * Index(from.row_stride) + column : 0), real);
            }
            return;
        }
#pragma unroll 1
        for (u32 i = threadIdx.x; i < COUNT * PADDED; i += BLOCK) {
            int row = i / PADDED, column = i % PADDED;
            rows[row][column] = first + row < end && column < W ? from.row(first + row)[column] : Element(0);
        }
    }
};

// The product of each of the warp's own rows with each row of a step.
template <int W>
INLINE Sums<STEP> dots(const Tile<ROWS, W>& own, const Tile<STEP, W>& other) {
    Sums<STEP> sums;
    if constexpr (TENSOR_CORES) {
        UNROLLED(k, padded(W) / (2 * V)) {
            u32 a[4], b[4];
            load_matrices(a, &own.rows[warp_row() + lane() % 16][(2 * k + lane() / 16) * V]);
            UNROLLED(n, STEP / 16) {
                load_matrices(b, &other.rows[16 * n + lane() / 16 * 8 + lane() % 8][(2 * k + lane() / 8 % 2) * V]);
                mma<Element>(sums.at[2 * n], a, b);
                mma<Element>(sums.at[2 * n + 1], a, b + 2);
            }
        }
    } else {
#pragma unroll 1
        for (int k = 0; k < W; k += 4) {
            UNROLLED(n, STEP / 8) UNROLLED(i, 4) {
                Pack<float, 4> a = load<4>(&own.rows[row_of(i)][k]);
                Pack<float, 4> b = load<4>(&other.rows[column_of(n, i)][k]);
                UNROLLED(j, 4) sums.at[n][i] = fmaf(a[j], b[j], sums.at[n][i]);
            }
        }
    }
    return sums;
}

// Adds the rows of a step to `sums`, each times its weight.
template <int W>
INLINE void mix(Sums<W>& sums, const Sums<STEP>& weights, const Tile<STEP, W>& other) {
    if constexpr (TENSOR_CORES && sizeof(Element) == 2) {
        UNROLLED(k, STEP / 16) {
            u32 a[4], b[4];
            UNROLLED(i, 4) {
                const float* pair = &weights.at[2 * k + i / 2][i % 2 * 2];
                a[i] = to_bf16_pair(pair[0], pair[1]);
            }
            UNROLLED(n, padded(W) / 16) {
                load_transposed(b, &other.rows[16 * k + lane() % 16][16 * n + lane() / 16 * 8]);
                mma<Element>(sums.at[2 * n], a, b);
                mma<Element>(sums.at[2 * n + 1], a, b + 2);
            }
        }
    } else if constexpr (TENSOR_CORES) {
        // The instruction gives a lane the terms `member` and `member + 4`. Any order of the terms will do, so these
        // stand for the two columns whose weights the lane already has.
        UNROLLED(k, STEP / 8) {
            u32 a[4], b[2];
            UNROLLED(i, 4) a[i] = to_tf32(weights.at[k][i % 2 * 2 + i / 2]);
            UNROLLED(n, padded(W) / 8) {
                UNROLLED(i, 2) b[i] = __float_as_uint(widen(other.rows[column_of(k, i)][8 * n + lane() / 4]));
                mma<Element>(sums.at[n], a, b);
            }
        }
    } else {
        UNROLLED(k, STEP / 8) {
#pragma unroll 1
            for (int holder = 0; holder < 4; holder++) {
                UNROLLED(i, 4) {
                    float weight = __shfl_sync(WHOLE_WARP, weights.at[k][i], holder, 4);
                    UNROLLED(n, padded(W) / 8) {
                        Pack<float, 2> pair = load<2>(&other.rows[8 * k + 2 * holder + i % 2][column_of(n, 0)]);
                        UNROLLED(j, 2) sums.at[n][i / 2 * 2 + j] = fmaf(weight, pair[j], sums.at[n][i / 2 * 2 + j]);
                    }
                }
            }
        }
    }
}
