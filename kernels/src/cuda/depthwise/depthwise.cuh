// A thread's tile in a convolution with small groups: see tile.rs, which defines the shapes. `V` is the bundle's size.
//
// VISITS is a tile's work, written out: each `pixel = sources.fetch(y, x, feed)` is followed by `join(row, column, tap)`
// for every result that the pixel touches, and `prepare(tap)` precedes a tap's first use. A kernel defines these names.
#pragma once
#include "feed.cuh"

#define TILE_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)

constexpr int SOURCES = GROUPS * DEPTH;
constexpr int GROUP_RESULTS = RESULTS / GROUPS;
constexpr int BUNDLES = RESULTS / V;
constexpr int TAPS = TAPS_DOWN * TAPS_ACROSS;
constexpr int SITES_ACROSS = (RESULTS_ACROSS + TILE_ACROSS - 1) / TILE_ACROSS;
constexpr int SITES = (RESULTS_DOWN + TILE_DOWN - 1) / TILE_DOWN * SITES_ACROSS;

// N neighbours, or zeros. They are widened after the choice, so that the load is predicated and nothing waits for it.
template <int N>
INLINE Pack<float, N> load_if(bool wanted, const Element* address) {
    Pack<float, N> values;
    if constexpr (N * sizeof(Element) < sizeof(u32)) {
        values[0] = widen(wanted ? *address : Element(0));
    } else {
        using Words = Pack<u32, N * sizeof(Element) / sizeof(u32)>;
        Words words = {};
        if (wanted) words = *(const Words*)address;
        UNROLLED(i, N) {
            if constexpr (sizeof(Element) == sizeof(u32)) values[i] = __uint_as_float(words[i]);
            else values[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        }
    }
    return values;
}

// The same, and with MASKED only what ReLU let pass.
template <int N, bool MASKED>
INLINE Pack<float, N> load_passed(bool wanted, const Element* address, const Element* mask) {
    Pack<float, N> values = load_if<N>(wanted, address);
    if constexpr (MASKED) {
        Pack<float, N> outputs = load_if<N>(wanted, mask);
        UNROLLED(i, N) values[i] = outputs[i] <= 0 ? 0 : values[i];
    }
    return values;
}

// The channels of a source pixel that a bundle depends on.
struct Pixel {
    float values[READ];

    // The source `depth` of the group that holds the bundle's result `own`.
    INLINE float behind(int own, int depth) const { return values[own / GROUP_RESULTS * DEPTH + depth]; }
};

struct Tile {
    int image, down, across, channel;

    INLINE Tile(u32 image, u32 site, u32 bundle)
        : image(image), down(site / SITES_ACROSS), across(site % SITES_ACROSS), channel(bundle * V) {}

    INLINE bool has_result(int row, int column) const {
        return (RESULTS_DOWN % TILE_DOWN == 0 || down * TILE_DOWN + row < RESULTS_DOWN) &&
               (RESULTS_ACROSS % TILE_ACROSS == 0 || across * TILE_ACROSS + column < RESULTS_ACROSS);
    }

    // The offset of the first result. The others lie a constant `result_offset` further, which costs no instruction.
    INLINE int first_result() const {
        return result_offset(image * RESULTS_DOWN + down * TILE_DOWN, across * TILE_ACROSS) + channel;
    }
    INLINE static int result_offset(int row, int column) { return (row * RESULTS_ACROSS + column) * RESULTS; }
};

// A tile's sources, under the filter from its row `first_row` on.
struct Sources {
    const Element *values, *mask;
    int top, left;

    INLINE Sources(const Tile& tile, const Element* all_values, const Element* all_masks, int first_row)
        : top(tile.down * STEP_DOWN + first_row * ROW_DILATION), left(tile.across * STEP_ACROSS) {
        int pixel = (tile.image * SOURCES_DOWN + top) * SOURCES_ACROSS + left;
        int corner = pixel * SOURCES + u32(tile.channel) / GROUP_RESULTS * DEPTH;
        values = all_values + corner;
        mask = all_masks + corner;
    }

    // Counts from the tile's corner.
    template <class Feeder>
    INLINE Pixel fetch(int y, int x, const Feeder& feed) const {
        bool inside = u32(top + y) < SOURCES_DOWN && u32(left + x) < SOURCES_ACROSS;
        Pixel pixel;
        UNROLLED(piece, READ / PIECE) {
            int at = (y * SOURCES_ACROSS + x) * SOURCES + piece * PIECE;
            auto loaded = load_passed<PIECE, TRANSPOSED && RELU>(inside, values + at, mask + at);
            UNROLLED(i, PIECE) pixel.values[piece * PIECE + i] = loaded[i];
        }
        if constexpr (FED) {
            Values<READ> fed;
            UNROLLED(i, READ) fed[i] = pixel.values[i];
            fed = feed(fed);
            // A mask that the compiler cannot see through: a branch would keep the next loads from starting.
            u32 kept = inside ? ~0u : 0;
            asm("" : "+r"(kept));
            UNROLLED(i, READ) pixel.values[i] = __uint_as_float(__float_as_uint(fed[i]) & kept);
        }
        return pixel;
    }
};
