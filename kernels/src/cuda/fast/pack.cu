// A convolution's weights, rounded and in the order that `convolve.cu` reads them:
// [block of filters][chunk][step][tile][unit of the step][filter of the tile] units.
#include "common.cuh"
#include "mma.cuh"

constexpr int E = 16 / sizeof(Element);

struct Packing {
    const float* weight;
    Element* packed;
    Size channels, filters, flipped;
    // The units of a tap and of a whole chunk, whose count is padded to be even; a block's chunks and tiles; and the tiles
    // whose filters are shuffled together.
    Divisor taps, units, chunk_units, chunks, tiles, joined;
    Size count;
};

// Threads go through a tile's filters, then taps, then channels, so that a block reads whole lines of the weights.
KERNEL pack(const Packing a) {
    await_turn();
    if (thread_index() >= a.count) return;
    int column = thread_index() % 8, block = thread_index() / 8;
    int order = a.chunk_units.peel(block), chunk = a.chunks.peel(block), tile = a.tiles.peel(block);
    int tap_unit = order, tap = a.taps.peel(tap_unit);
    bool pads = tap_unit == a.units;
    int run = tile, member = a.joined.peel(run);
    int filter = (block * a.tiles + run * a.joined) * 8 + (column / 2 * a.joined + member) * 2 + column % 2;
    Pack<float, E> values;
    UNROLLED(i, E) {
        int channel = (chunk * a.units + tap_unit) * E + i;
        int at = a.flipped ? (channel * a.filters + filter + 1) * a.taps - 1 - tap
                           : (filter * a.channels + channel) * a.taps + tap;
        values[i] = filter < a.filters && channel < a.channels && !pads ? a.weight[at] : 0;
        if (TENSOR_CORES && E == 4) values[i] = __uint_as_float(to_tf32(values[i]));
    }
    int unit = pads ? order : tap * a.units + tap_unit;
    int step = (block * a.chunks + chunk) * (a.chunk_units / 2) + unit / 2;
    store(a.packed + u64((step * a.tiles + tile) * 16 + unit % 2 * 8 + column) * E, values);
}
