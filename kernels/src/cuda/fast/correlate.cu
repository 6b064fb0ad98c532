// A convolution's weight and bias gradients, by single warps.
//
// The pooled gradient is expanded in registers, and each piece of input that a warp loads serves every tap and window
// place that lands on it.
#include "shares.cuh"

// The sites that a warp sums in one step, and those whose gradient one lane holds.
constexpr int DEPTH = TENSOR_CORES ? 2 * E : 1, HELD = TENSOR_CORES ? E / 2 : 1;
constexpr int STEPS = (SITES + DEPTH - 1) / DEPTH;
// A lane's filters are neighbours, so that it reads them at once.
constexpr int OWN = 2 * TILES_M;
constexpr int GRADIENT_PITCH = BLOCK_M * sizeof(Element) + 32, MASK_PITCH = BLOCK_M * sizeof(Mask) + 32;
constexpr int MASK_START = GRADIENT_START + STEPS * DEPTH * GRADIENT_PITCH;

using Sums = float[TAPS][TILES_M][TILES_N][4];

// The tap that lies `shift` pixels from a site's corner for the window's row or column `place`, or -1.
__device__ constexpr int tap_at(int shift, int place, int stride, int dilation, int size) {
    int distance = shift - place * stride;
    return distance >= 0 && distance % dilation == 0 && distance / dilation < size ? distance / dilation : -1;
}

__device__ constexpr int tap_at(int y, int x, int place) {
    int row = tap_at(y, place / POOL, STRIDE_H, DILATION_H, FILTER_H);
    int column = tap_at(x, place % POOL, STRIDE_W, DILATION_W, FILTER_W);
    return row < 0 || column < 0 ? -1 : row * FILTER_W + column;
}

// Which site of a step is a lane's `i`th, as the tensor cores lay them out.
__device__ int held_site(int i) {
    int member = threadIdx.x % 4;
    return !TENSOR_CORES ? 0 : E == 4 ? member + 4 * i : 2 * member + i % 2 + i / 2 * 8;
}

// A lane's gradients in one step, as each place of the pooling window has them.
struct Gradients {
    float values[PLACES][HELD][OWN];

    // Also adds them to the bias gradients.
    __device__ Gradients(const u8* stage, int step, int filter, float* biases) {
        UNROLLED(i, HELD) {
            int site = step * DEPTH + held_site(i);
            auto stored = load<OWN>((const Element*)(stage + GRADIENT_START + site * GRADIENT_PITCH) + filter);
            Mask* mask = (Mask*)(stage + MASK_START + site * MASK_PITCH) + filter;
            auto masks = GRADIENT_MASK == NO_MASK ? Pack<Mask, OWN>{} : pack_at<OWN>(mask);
            UNROLLED(f, OWN) {
                bool passes = GRADIENT_MASK == NO_MASK || masks[f] != (GRADIENT_MASK == WINNER_MASK ? BLOCKED : 0);
                if (BIAS && passes) biases[f] += stored[f];
                UNROLLED(place, PLACES) values[place][i][f] = (POOL == 2 ? masks[f] == place : passes) ? stored[f] : 0;
            }
        }
    }

    // Word `i` of tile `m` for the tensor cores. Values that came from bf16 lose nothing with their lower halves.
    __device__ u32 word(int place, int m, int i) const {
        auto bits = [&](int site) { return __float_as_uint(values[place][site][2 * m + i % 2]); };
        if constexpr (E == 4) return bits(i / 2);
        else return __byte_perm(bits(i / 2 * 2), bits(i / 2 * 2 + 1), 0x7632);
    }
};

// A lane's inputs for each tile of channels, `shift` bytes from the first taps of its sites.
INLINE void load_inputs(u32 (&b)[TILES_N + 1][2], const u8* const (&inputs)[2], int shift) {
    UNROLLED(n, TILES_N) {
        if (!TENSOR_CORES) pack_at<2>(b[n]) = pack_at<2>((u32*)(inputs[0] + shift + n * 32));
        else if (E == 4) UNROLLED(i, 2) b[n][i] = *(const u32*)(inputs[i] + shift + n * 32);
        else if (n % 2 == 0) load_transposed(&b[0][0] + 2 * n, inputs[0] + shift + n * 16);
    }
}

INLINE void multiply(Sums& sums, const Gradients& gradients, const u8* channels, int step) {
    int lane = threadIdx.x % 32;
    u32 a[PLACES][TILES_M][4];
    if constexpr (TENSOR_CORES) UNROLLED(place, PLACES) UNROLLED(m, TILES_M) UNROLLED(i, 4) {
        a[place][m][i] = gradients.word(place, m, i);
    }
    const u8* inputs[2];
    UNROLLED(i, 2) {
        int site = !TENSOR_CORES ? 0 : E == 4 ? held_site(i) : lane % 16;
        int channel = !TENSOR_CORES ? lane % 4 * 2 : E == 4 ? lane / 4 : lane / 16 * 8;
        inputs[i] = channels + site_offset(step * DEPTH + site) + channel * sizeof(Element);
    }
    // Over the pixels that one site reads. All the conditions are settled when the loops are unrolled.
    UNROLLED(y, HALO_H - (BOX_H - 1) * STEP_H) UNROLLED(x, HALO_W - (BOX_W - 1) * STEP_W) {
        bool used = false;
        UNROLLED(place, PLACES) used |= tap_at(y, x, place) >= 0;
        if (!used) continue;
        u32 b[TILES_N + 1][2];
        load_inputs(b, inputs, y * ROW_BYTES + column_offset(x));
        UNROLLED(place, PLACES) {
            int tap = tap_at(y, x, place);
            if (tap >= 0) UNROLLED(n, TILES_N) UNROLLED(m, TILES_M) {
                if constexpr (TENSOR_CORES) mma<Element>(sums[tap][m][n], a[place][m], b[n]);
                else UNROLLED(i, 4) {
                    sums[tap][m][n][i] += gradients.values[place][0][2 * m + i / 2] * __uint_as_float(b[n][i % 2]);
                }
            }
        }
    }
}

INLINE void start_gradients(u8* stage, const Correlation& a, Share share, u32 job) {
    using Units = Pieces<STEPS * DEPTH * BLOCK_M / E, BLOCK_M / E>;
    u32 filter = Units::place() * E;
    Outputs outputs = share.outputs(a, job, filter);
    UNROLLED(round, Units::ROUNDS) if (Units::has(round)) {
        u32 site = Units::run(round);
        Outputs::Pixel pixel(min(site, SITES));
        bool real = outputs.holds(pixel);
        u32 at = real ? (outputs.first + pixel.offset) * FILTERS + share.first_filter + filter : 0;
        copy_async<16>((Element*)(stage + GRADIENT_START + site * GRADIENT_PITCH) + filter, a.gradient + at, real);
        Mask* mask = (Mask*)(stage + MASK_START + site * MASK_PITCH) + filter;
        if (GRADIENT_MASK != NO_MASK) copy_async<E * sizeof(Mask)>(mask, a.mask + at, real);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) correlate(const Correlation a) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warp_k = warp / (WARPS_M * WARPS_N);
    int warp_filter = warp % WARPS_M * TILES_M * 16, warp_channel = warp / WARPS_M % WARPS_N * TILES_N * 8;
    Share share;
    Halo halo;
    auto start = [&](u8* stage, u32 job) INLINED {
        halo.start(stage, a, share.part(job));
        start_gradients(stage, a, share, job);
    };
    auto complete = [&](u8* stage, u32 job) INLINED { halo.finish(stage, a, share.part(job)); };
    Sums sums = {};
    float biases[OWN] = {};
    auto sum_box = [&](u8* stage) INLINED {
#pragma unroll 1
        for (int step = warp_k; step < STEPS; step += WARPS_K) {
            Gradients gradients(stage, step, warp_filter + lane / 4 * OWN, biases);
            multiply(sums, gradients, stage + warp_channel * sizeof(Element), step);
        }
    };
    u32 jobs = share.jobs(a);
    run_jobs<false>(jobs, start, complete, [&](auto next) INLINED {
#pragma unroll 1
        for (u32 job = 0; job < jobs; job++) next(sum_box);
    });

    // Warps that summed different sites meet in shared memory, COPIES of them at a time.
    if (TENSOR_CORES && BIAS) UNROLLED(f, OWN) UNROLLED(bit, 2) {
        biases[f] += __shfl_xor_sync(WHOLE_WARP, biases[f], 1 << bit);
    }
    float* gathered = (float*)dynamic_shared();
    float* mine = gathered + (warp_k % COPIES * BLOCK_M + warp_filter + lane / 4 * OWN) * SUMS_PITCH;
    UNROLLED(round, WARPS_K / COPIES) {
        __syncthreads();
        if (warp_k / COPIES != round) continue;
        auto put = [&](int at, float value) { mine[at] = round == 0 ? value : mine[at] + value; };
        UNROLLED(tap, TAPS) UNROLLED(m, TILES_M) UNROLLED(n, TILES_N) UNROLLED(i, 4) {
            int channel = warp_channel + n * 8 + lane % 4 * 2 + i % 2;
            put((2 * m + i / 2) * SUMS_PITCH + channel * TAPS + tap, sums[tap][m][n][i]);
        }
        if (warp_channel == 0 && lane % 4 == 0) UNROLLED(f, OWN) put((f + 1) * SUMS_PITCH - 1, biases[f]);
    }
    __syncthreads();
    auto total = [&](int at) INLINED {
        float sum = gathered[at];
        UNROLLED(copy, COPIES - 1) sum += gathered[(copy + 1) * BLOCK_M * SUMS_PITCH + at];
        return sum;
    };
    share.write_weights(a, total);
    if (BIAS && threadIdx.x < BLOCK_M) share.write_bias(a, threadIdx.x, total((threadIdx.x + 1) * SUMS_PITCH - 1));
}
