// Lays out the weights of several convolutions as their fast paths read them.
#include "common.cuh"

constexpr int E = 16 / sizeof(Element);

struct Packing {
    const float* weight;
    void* packed;
    // With no `units`, the layout is the depthwise one.
    Size first_block, count, flipped;
    Divisor channels, filters, taps;
    // For `convolve.cu`: the units of a tap, and of a chunk, whose count is padded to be even; a block's chunks and
    // tiles; and the tiles whose filters are shuffled together. For `slide.cu`, `chunks` is the filters in a group.
    Divisor units, chunk_units, chunks, tiles, joined;
};

struct Packings {
    Size count;
    Packing members[CAPACITY];
};

// [block of filters][chunk][step][tile][unit of the step][filter of the tile] units, rounded. Threads go through a
// tile's filters, then taps, then channels, so that a block reads whole lines of the weights.
INLINE void pack_units(const Packing& a, int index) {
    int column = index % 8, block = index / 8;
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
    store((Element*)a.packed + u64((step * a.tiles + tile) * 16 + unit % 2 * 8 + column) * E, values);
}

// [tap][channel of the group][filter] floats, so that neighbouring threads read neighbours.
INLINE void pack_depthwise(const Packing& a, int index) {
    int tap = index, filter = a.filters.peel(tap), channel = a.channels.peel(tap);
    int group = filter, member = a.chunks.peel(group);
    int stored = a.flipped ? (group * a.channels + channel) * a.chunks + member : filter * a.channels + channel;
    ((float*)a.packed)[index] = a.weight[stored * a.taps + tap];
}

KERNEL pack(const __grid_constant__ Packings all) {
    await_turn();
    int place = 0;
    while (place + 1 < all.count && all.members[place + 1].first_block <= Index(blockIdx.x)) place++;
    const Packing& a = all.members[place];
    int index = (blockIdx.x - a.first_block) * THREADS + threadIdx.x;
    if (index >= a.count) return;
    if (a.units == 0) pack_depthwise(a, index);
    else pack_units(a, index);
}
