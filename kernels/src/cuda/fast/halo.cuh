// The input that a box of outputs needs, held once in shared memory. Every tap reads it in place, so the columns of
// im2col exist only as addresses. halo.rs defines the constants and explains the terms.
#pragma once
#include "feed.cuh"
#include "pipeline.cuh"

// Elements in a unit, the 16 bytes that everything moves in.
constexpr int E = 16 / sizeof(Element);
constexpr int TAPS = FILTER_H * FILTER_W;
constexpr int STEP_H = STRIDE_H * POOL, STEP_W = STRIDE_W * POOL;
constexpr int SITES = BOX_N * BOX_H * BOX_W;
constexpr int BOXES_H = (OUT_H - 1) / (SPREAD_H * BOX_H) + 1, BOXES_W = (OUT_W - 1) / (SPREAD_W * BOX_W) + 1;
enum { NO_MASK, OUTPUT_MASK, WINNER_MASK };

struct Site {
    int image, y, x;

    __device__ static Site first_of_box(u32 box) {
        int stack = box / (BOXES_H * BOXES_W), row = box / BOXES_W % BOXES_H, column = box % BOXES_W;
        return {stack * BOX_N, row * BOX_H, column * BOX_W};
    }

    // Where a phase of site `index` of the box that starts here is stored, or -1 if there is no such output.
    __device__ int output(u32 index, int batch, int phase = 0) const {
        int n = image + index / (BOX_H * BOX_W);
        int row = (y + index / BOX_W % BOX_H) * SPREAD_H + phase / SPREAD_W;
        int column = (x + index % BOX_W) * SPREAD_W + phase % SPREAD_W;
        return index < SITES && n < batch && row < OUT_H && column < OUT_W ? (n * OUT_H + row) * OUT_W + column : -1;
    }
};

// The part of a box of IMAGES × ROWS × COLUMNS pixels that lies inside a batch of HEIGHT × WIDTH images. The three
// coordinates are fields of one word, each under a guard bit, so that three instructions check a pixel.
template <int IMAGES, int ROWS, int COLUMNS, int HEIGHT, int WIDTH>
struct Overlap {
    __device__ static constexpr u32 above(u32 count) { return count == 0 ? 1 : 2 * above(count / 2); }
    __device__ static constexpr u32 word(u32 image, u32 y, u32 x) {
        return (image * 2 * above(ROWS) + y) * 2 * above(COLUMNS) + x;
    }

    // What a thread keeps of one of its pixels, from box to box.
    struct Pixel {
        u32 coordinates, offset;

        INLINE Pixel(u32 index) {
            u32 image = index / (ROWS * COLUMNS), y = index / COLUMNS % ROWS, x = index % COLUMNS;
            coordinates = word(image, y, x), offset = (image * HEIGHT + y) * WIDTH + x;
            // The compiler would otherwise keep their terms apart, in a register each.
            asm("" : "+r"(coordinates), "+r"(offset));
        }
    };

    u32 guards = word(above(IMAGES), above(ROWS), above(COLUMNS)), lower, upper, first;

    INLINE Overlap(int image, int top, int left, int batch) : first((image * HEIGHT + top) * WIDTH + left) {
        auto within = [](int count, int most) INLINED { return min(max(count, 0), most); };
        lower = guards - word(0, within(-top, ROWS), within(-left, COLUMNS));
        upper = guards - word(1, 1, 1) +
                word(within(batch - image, IMAGES), within(HEIGHT - top, ROWS), within(WIDTH - left, COLUMNS));
    }

    INLINE bool holds(Pixel pixel) const {
        return (~(lower + pixel.coordinates & upper - pixel.coordinates) & guards) == 0;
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

INLINE Values<E> unpacked(Unit unit) { return Stored<Element, DENSE>().read<E, true>(&unit, 0); }

// A unit of a pixel with WIDTH channels, and its mask of this KIND, on their way through registers. Nothing is done to
// them until they are asked for, so that nothing waits for the loads.
template <int KIND, int WIDTH>
struct Held {
    static constexpr bool WHOLE = WIDTH % E == 0;

    Unit values, masks;
    Element loose[E];

    INLINE void load(const Element* source, const void* mask, u32 at, int channel, bool real) {
        if constexpr (WHOLE) {
            values = masks = Unit{};
            if (real) values = *(const Unit*)(source + at);
            if (real && KIND == OUTPUT_MASK) masks = *(const Unit*)((const Element*)mask + at);
            if (real && KIND == WINNER_MASK) pack_at<E / 4>(masks.values) = pack_at<E / 4>((u32*)((u8*)mask + at));
        } else {
            UNROLLED(i, E) loose[i] = i < WIDTH && real && channel + i < WIDTH ? source[at + i] : 0;
        }
    }

    // The unit as the pixel at `place` of its pooling window has it.
    INLINE Unit unmasked(int place) const {
        Unit unit;
        UNROLLED(i, 4) {
            u32 word = values[i], mask = masks[KIND == WINNER_MASK ? i * E / 16 : i];
            if constexpr (!WHOLE && E == 4) word = __float_as_uint(loose[i]);
            if constexpr (!WHOLE && E == 8) word = u32(loose[2 * i]) | u32(loose[2 * i + 1]) << 16;
            if constexpr (KIND == WINNER_MASK) {
                // Only a byte that equals `place` keeps its top bit, which then fills its element's bytes.
                u32 matches = 0x80808080 - (mask ^ place * 0x01010101);
                word &= spread_signs(matches, E == 4 ? i * 0x1111 : i % 2 * 0x2222 + 0x1100);
            } else if constexpr (KIND == OUTPUT_MASK) {
                // ReLU's output is +0 exactly where it blocks.
                word &= E == 4 ? (mask ? ~0u : 0) : (mask << 16 ? 0xffff : 0) | (mask >> 16 ? 0xffff0000 : 0);
            }
            unit[i] = word;
        }
        return unit;
    }
};

// What a halo is taken from.
struct Images : Feed {
    const Element* source;
    const void* source_mask;
    Size batch;
};

// Loads UNITS units of each pixel. Plain data is copied asynchronously, and a feed then changes it in place. Gradients
// that need their mask, and pixels that are not whole units, wait in registers between `start` and `finish`.
struct Halo {
    // A cell is the pixels of the halo that one stored pixel stands for: its pooling window.
    static constexpr int CELL = MASK == WINNER_MASK ? 2 : 1;
    static constexpr int CELLS_H = (HALO_H + 2 * CELL - 2) / CELL, CELLS_W = (HALO_W + 2 * CELL - 2) / CELL;
    static constexpr bool DIRECT = CHANNELS % E == 0 && MASK == NO_MASK;
    using Units = Pieces<BOX_N * CELLS_H * CELLS_W * UNITS, UNITS>;
    using Cells = Overlap<BOX_N, CELLS_H, CELLS_W, SOURCE_H, SOURCE_W>;

    Held<MASK, CHANNELS> held[Units::ROUNDS];

    // Which halo, and which of its channels. `down` moves it to a later row of the filter.
    struct Part {
        int image, top, left, channel;

        INLINE Part(u32 index, int first_unit, int down = 0) : channel((first_unit + Units::place()) * E) {
            Site box = Site::first_of_box(index);
            image = box.image, top = box.y * STEP_H - PAD_H + down, left = box.x * STEP_W - PAD_W;
        }

        // Channels that the images lack are outside, like images that the batch lacks.
        INLINE Cells cells(const Images& a) const {
            return {image, top >> CELL / 2, left >> CELL / 2, CHANNELS % (UNITS * E) == 0 || channel < CHANNELS ? a.batch : 0};
        }
    };

    // Where this thread's unit goes, for a pixel of its cell.
    INLINE static Unit* place(u8* stage, int round, u32 row, u32 column) {
        u32 image = Units::run(round) / (CELLS_W * CELLS_H);
        return (Unit*)(stage + (image * IMAGE_BYTES + row * ROW_BYTES + column_offset(column) + Units::place() * 16));
    }
    INLINE static u32 row_of(int round) { return Units::run(round) / CELLS_W % CELLS_H * CELL; }
    INLINE static u32 column_of(int round) { return Units::run(round) % CELLS_W * CELL; }
    INLINE static Unit* place(u8* stage, int round) { return place(stage, round, row_of(round), column_of(round)); }

    INLINE void start(u8* stage, const Images& a, Part part) {
        Cells cells = part.cells(a);
        UNROLLED(round, Units::ROUNDS) if (Units::has(round)) {
            Cells::Pixel cell(Units::run(round));
            bool real = cells.holds(cell);
            u32 at = real ? (cells.first + cell.offset) * CHANNELS + part.channel : 0;
            if constexpr (DIRECT) copy_async<16>(place(stage, round), a.source + at, real);
            else held[round].load(a.source, a.source_mask, at, part.channel, real);
        }
    }

    INLINE void finish(u8* stage, const Images& a, Part part) const {
        if constexpr (DIRECT && FED) {
            auto feed = a.feeder<E>(min(part.channel, CHANNELS - E));
            Cells cells = part.cells(a);
            // Each round's read is under way during the round before.
            auto read = [&](int round) INLINED { return Units::has(round) ? *place(stage, round) : Unit{}; };
            Unit next = read(0);
            UNROLLED(round, Units::ROUNDS) {
                Unit unit = next;
                if (round + 1 < Units::ROUNDS) next = read(round + 1);
                Stored<Element, DENSE>().write<E, true>(&unit, 0, feed(unpacked(unit)));
                store_if(Units::has(round) && cells.holds(Units::run(round)), place(stage, round), unit.values);
            }
        } else if constexpr (!DIRECT) {
            UNROLLED(round, Units::ROUNDS) if (Units::has(round)) UNROLLED(dy, CELL) UNROLLED(dx, CELL) {
                u32 y = row_of(round) + dy - (part.top & CELL - 1), x = column_of(round) + dx - (part.left & CELL - 1);
                if (y < HALO_H && x < HALO_W) *place(stage, round, y, x) = held[round].unmasked(2 * dy + dx);
            }
        }
    }
};
