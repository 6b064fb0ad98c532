// The input that a box of outputs needs, held once in shared memory. Every tap reads it in place, so the columns of
// im2col exist only as addresses. halo.rs defines the constants and explains the terms.
#pragma once
#include "common.cuh"
#include "mma.cuh"

// Elements in a unit, the 16 bytes that everything moves in.
constexpr int E = 16 / sizeof(Element);
constexpr int STEP_H = STRIDE_H * POOL, STEP_W = STRIDE_W * POOL;
constexpr int SITES = BOX_N * BOX_H * BOX_W;
constexpr int BOXES_H = (OUT_H + BOX_H - 1) / BOX_H, BOXES_W = (OUT_W + BOX_W - 1) / BOX_W;
enum { NO_MASK, OUTPUT_MASK, WINNER_MASK };
constexpr int BLOCKED = 4;

using Unit = Pack<u32, 4>;

// Whether this thread has one of `count` items in a round, when a block takes them BLOCK at a time.
__device__ bool takes_part(int round, int count) {
    return (round + 1) * BLOCK <= count || round * BLOCK + threadIdx.x < count;
}

struct Site {
    int image, y, x;

    __device__ static Site first_of_box(u32 box) {
        int stack = box / (BOXES_H * BOXES_W), row = box / BOXES_W % BOXES_H, column = box % BOXES_W;
        return {stack * BOX_N, row * BOX_H, column * BOX_W};
    }

    // Where site `index` of the box that starts here is stored, or -1 if there is no such output.
    __device__ int output(u32 index, int batch) const {
        int n = image + index / (BOX_H * BOX_W), row = y + index / BOX_W % BOX_H, column = x + index % BOX_W;
        return index < SITES && n < batch && row < OUT_H && column < OUT_W ? (n * OUT_H + row) * OUT_W + column : -1;
    }
};

// Columns are dealt into STEP_W planes, so that neighbouring sites are neighbours here too and fall in different banks.
__device__ constexpr int column_offset(u32 x) { return x % STEP_W * PLANE_BYTES + x / STEP_W * PIXEL_BYTES; }

// Where the first tap of a site reads. Indices past the box repeat its first site.
__device__ int site_offset(u32 index) {
    if (index >= SITES) index = 0;
    u32 image = index / (BOX_H * BOX_W), row = index / BOX_W % BOX_H, column = index % BOX_W;
    return image * IMAGE_BYTES + row * (STEP_H * ROW_BYTES) + column * PIXEL_BYTES;
}

// Loads UNITS units of each pixel. Plain data is copied asynchronously. Gradients that need their mask, and pixels that
// are not whole units, wait in registers between `start` and `finish`, while the block multiplies.
struct Halo {
    // A cell is the pixels of the halo that one stored pixel stands for: its pooling window, with a stride's gaps.
    static constexpr int WINDOW = MASK == WINNER_MASK ? 2 : 1, CELL_H = SPREAD_H * WINDOW, CELL_W = SPREAD_W * WINDOW;
    static constexpr int CELLS_H = (HALO_H + 2 * CELL_H - 2) / CELL_H, CELLS_W = (HALO_W + 2 * CELL_W - 2) / CELL_W;
    static constexpr int PIECES = BOX_N * CELLS_H * CELLS_W * UNITS, ROUNDS = (PIECES + BLOCK - 1) / BLOCK;
    static constexpr bool WHOLE = CHANNELS % E == 0, DIRECT = WHOLE && MASK == NO_MASK && CELL_H * CELL_W == 1;

    Unit values[ROUNDS], masks[ROUNDS];
    Element loose[ROUNDS][E];
    // How far the halo starts inside its first cell.
    int skip_y, skip_x;

    struct Piece {
        int image, y, x, unit;
        __device__ Piece(u32 index)
            : image(index / (UNITS * CELLS_W * CELLS_H)), y(index / (UNITS * CELLS_W) % CELLS_H),
              x(index / UNITS % CELLS_W), unit(index % UNITS) {}
        __device__ u8* place(u8* stage, int row, int column) const {
            return stage + image * IMAGE_BYTES + row * ROW_BYTES + column_offset(column) + unit * 16;
        }
    };

    __device__ static bool has_piece(int round) { return takes_part(round, PIECES); }

    // `down` moves the halo to a later row of the filter.
    __device__ void start(u8* stage, const Element* source, const void* mask, int batch, Site box, int down,
                          int first_unit) {
        int top = box.y * STEP_H - PAD_H + down, left = box.x * STEP_W - PAD_W;
        skip_y = (top % CELL_H + CELL_H) % CELL_H, skip_x = (left % CELL_W + CELL_W) % CELL_W;
        top = (top - skip_y) / CELL_H, left = (left - skip_x) / CELL_W;
        UNROLLED(round, ROUNDS) if (has_piece(round)) {
            Piece piece(round * BLOCK + threadIdx.x);
            int image = box.image + piece.image, channel = (first_unit + piece.unit) * E;
            u32 y = top + piece.y, x = left + piece.x;
            bool real = image < batch && y < SOURCE_H && x < SOURCE_W && channel < CHANNELS;
            u32 at = real ? ((image * SOURCE_H + y) * SOURCE_W + x) * CHANNELS + channel : 0;
            if constexpr (DIRECT) {
                copy_async<16>(piece.place(stage, piece.y, piece.x), source + at, real);
            } else if constexpr (WHOLE) {
                values[round] = masks[round] = Unit{};
                if (real) values[round] = *(const Unit*)(source + at);
                if (real && MASK == OUTPUT_MASK) masks[round] = *(const Unit*)((const Element*)mask + at);
                u32* winners = (u32*)((u8*)mask + at);
                if (real && MASK == WINNER_MASK) pack_at<E / 4>(masks[round].values) = pack_at<E / 4>(winners);
            } else {
                UNROLLED(i, E) loose[round][i] = i < CHANNELS && real && channel + i < CHANNELS ? source[at + i] : 0;
            }
        }
    }

    // The unit as the pixel at `place` of its pooling window has it.
    __device__ Unit unmasked(int round, int place) const {
        Unit unit;
        UNROLLED(i, 4) {
            u32 word = values[round][i], mask = masks[round][MASK == WINNER_MASK ? i * E / 16 : i];
            if constexpr (!WHOLE && E == 4) word = __float_as_uint(loose[round][i]);
            if constexpr (!WHOLE && E == 8) word = u32(loose[round][2 * i]) | u32(loose[round][2 * i + 1]) << 16;
            if constexpr (MASK == WINNER_MASK) {
                // Only a byte that equals `place` keeps its top bit, which then fills its element's bytes.
                u32 matches = 0x80808080 - (mask ^ place * 0x01010101);
                word &= spread_signs(matches, E == 4 ? i * 0x1111 : i % 2 * 0x2222 + 0x1100);
            } else if constexpr (MASK == OUTPUT_MASK) {
                // ReLU's output is +0 exactly where it blocks.
                word &= E == 4 ? (mask ? ~0u : 0) : (mask << 16 ? 0xffff : 0) | (mask >> 16 ? 0xffff0000 : 0);
            }
            unit[i] = word;
        }
        return unit;
    }

    __device__ void finish(u8* stage) const {
        if constexpr (!DIRECT) UNROLLED(round, ROUNDS) if (has_piece(round)) {
            Piece piece(round * BLOCK + threadIdx.x);
            UNROLLED(dy, CELL_H) UNROLLED(dx, CELL_W) {
                u32 y = piece.y * CELL_H + dy - skip_y, x = piece.x * CELL_W + dx - skip_x;
                bool between = dy % SPREAD_H != 0 || dx % SPREAD_W != 0;
                Unit unit = between ? Unit{} : unmasked(round, dy / SPREAD_H * 2 + dx / SPREAD_W);
                if (y < HALO_H && x < HALO_W) *(Unit*)piece.place(stage, y, x) = unit;
            }
        }
    }
};
