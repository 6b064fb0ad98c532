// The input's side of a convolution by matrix products. A tile of columns is [rows, groups, pitch] in f32: a row for
// each position, and in each group the taps in turn, each with its channels, then zeros up to a multiple of four.
#include "feed.cuh"

struct Columns : Feed {
    Element* image;
    float* tile;
    Axis down, across;
    Divisor groups, group_channels, pitch;
    // With pooling, im2col takes the four positions of each pooled pixel in turn.
    Divisor stored_height, stored_width;
    Size pool, first_row, first_pixel, count;
};

// A thread writes four neighbours.
KERNEL im2col(Columns a) {
    await_turn();
    if (thread_index() >= a.count) return;
    Index image = thread_index() * 4, start = a.pitch.peel(image), group = a.groups.peel(image);
    image += a.first_row;
    Index corner = a.pool ? image & 3 : 0;
    image >>= 2 * a.pool;
    Index across = (a.stored_width.peel(image) << a.pool) + (corner & 1);
    Index down = (a.stored_height.peel(image) << a.pool) + (corner >> 1);
    Pack<float, 4> values = {};
    UNROLLED(piece, 4 / V) {
        Index tap_row = start + piece * V, channel = a.group_channels.peel(tap_row), tap = a.across.size.peel(tap_row);
        if (tap_row >= a.down.size) continue;
        Index y = a.down.pixel(down, tap_row), x = a.across.pixel(across, tap);
        if (!a.down.inside(y) || !a.across.inside(x)) continue;
        Index pixel = (image * a.down.input + y) * a.across.input + x;
        channel += group * a.group_channels;
        auto stored = Stored<Element, DENSE>().read<V, true>(a.image, pixel * a.groups * a.group_channels + channel);
        Values<V> read = a.feeder<V>(channel)(stored);
        UNROLLED(i, V) values[piece * V + i] = read[i];
    }
    store(a.tile + thread_index() * 4, values);
}

// A thread sums all that the tile holds for V channels of one pixel.
KERNEL col2im(Columns a) {
    await_turn();
    if (thread_index() >= a.count) return;
    Index offset = a.first_pixel * a.groups * a.group_channels + thread_index() * V, image = offset;
    Index channel = a.group_channels.peel(image), group = a.groups.peel(image);
    Index x = a.across.input.peel(image), y = a.down.input.peel(image);
    Floats sum = {};
    for (Index tap_row = 0; tap_row < a.down.size; tap_row++) {
        Index down = a.down.position(y, tap_row);
        if (down < 0) continue;
        Index line = (image * a.down.output + down) * a.across.output - a.first_row;
        for (Index first_tap = 0; first_tap < a.across.size; first_tap += 3) {
            // Three loads in flight.
            Floats terms[3] = {};
            UNROLLED(k, 3) {
                Index tap = first_tap + k, across = tap < a.across.size ? a.across.position(x, tap) : -1;
                if (across < 0) continue;
                Index start = (tap_row * a.across.size + tap) * a.group_channels + channel;
                terms[k] = load(a.tile + ((line + across) * a.groups + group) * a.pitch + start);
            }
            UNROLLED(k, 3) UNROLLED(i, V) sum[i] += terms[k][i];
        }
    }
    store(a.image + offset, sum);
}

// The weight as it is stored, [filters, channels, taps], and `copies` of it in the columns' order, [filters, pitch].
struct Filters {
    float *stored, *ordered;
    Divisor channels, taps, pitch;
    Size copies, count;

    // Where this thread's element of `ordered` is stored; null for padding.
    __device__ float* twin() const {
        Index filter = thread_index(), tap = pitch.peel(filter), channel = channels.peel(tap);
        return tap < taps ? stored + (filter * channels + channel) * taps + tap : nullptr;
    }
};

KERNEL order_filters(Filters a) {
    await_turn();
    if (thread_index() < a.count) a.ordered[thread_index()] = a.twin() ? *a.twin() : 0;
}

KERNEL sum_filters(Filters a) {
    await_turn();
    if (thread_index() >= a.count || !a.twin()) return;
    float sum = 0;
#pragma unroll 8
    for (Index copy = 0; copy < a.copies; copy++) sum += a.ordered[copy * a.count + thread_index()];
    *a.twin() = sum;
}
