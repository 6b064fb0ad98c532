// The forward pass or the input gradient of a convolution with small groups. A thread makes one tile.
#include "depthwise.cuh"

struct Sliding : Feed {
    const Element *sources, *mask;
    const float *packed, *biases;
    Element* results;
    Size count;
};

TILE_KERNEL depthwise(const Sliding a) {
    await_turn();
    if (thread_index() >= a.count) return;
    // Threads go through LANES bundles, then through an image's tiles, then on to the next bundles.
    u32 thread = thread_index();
    u32 chunk = thread / (LANES * SITES) % (BUNDLES / LANES);
    Tile tile(thread / (BUNDLES * SITES), thread / LANES % SITES, chunk * LANES + thread % LANES);

    Floats start = {};
    if constexpr (BIAS) start = load(a.biases + tile.channel);
    Floats sums[TILE_DOWN][TILE_ACROSS];
    UNROLLED(row, TILE_DOWN) UNROLLED(column, TILE_ACROSS) sums[row][column] = start;

    const float* filters = a.packed + tile.channel;
    Floats weights[TAPS][DEPTH];
    auto prepare = [&](int tap) INLINED {
        UNROLLED(depth, DEPTH) weights[tap][depth] = load(filters + (tap * DEPTH + depth) * RESULTS);
    };
    Sources sources(tile, a.sources, a.mask, 0);
    auto feed = a.feeder<READ>(tile.channel);
    Pixel pixel;
    auto join = [&](int row, int column, int tap) INLINED {
        Floats& sum = sums[row][column];
        UNROLLED(depth, DEPTH) UNROLLED(i, V) sum[i] = fmaf(pixel.behind(i, depth), weights[tap][depth][i], sum[i]);
    };
    VISITS

    Element* results = a.results + tile.first_result();
    UNROLLED(row, TILE_DOWN) UNROLLED(column, TILE_ACROSS) {
        Floats sum = sums[row][column];
        if constexpr (RELU && !TRANSPOSED) UNROLLED(i, V) sum[i] = relu(sum[i]);
        if (tile.has_result(row, column)) store(results + Tile::result_offset(row, column), sum);
    }
}
