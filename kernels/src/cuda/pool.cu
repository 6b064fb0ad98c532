// Max and average pooling. A thread makes V channels of one pixel; gradients are gathered. It has the loads
// of TOGETHER pixels under way, or of COVERS windows.
#include "feed.cuh"

struct Pool : Feed {
    const Element* from;
    Element* to;
    // Each winner's place in its window.
    Place* places;
    Axis down, across;
    Divisor columns;
    Size count;
};

// The first and one past the last of the pixels that a position covers.
struct Covered {
    Index origin, first, end;

    __device__ Covered(const Axis& axis, Index position)
        : origin(axis.pixel(position, 0)), first(max(origin, Index(0))),
          end(min(origin + axis.size, Index(axis.input))) {}
};

// The first and one past the last of the positions that cover a pixel.
struct Covering {
    Index padded, first, end;

    __device__ Covering(const Axis& axis, Index pixel)
        : padded(pixel + axis.padding), first(padded < axis.size ? 0 : axis.stride.quotient(padded - axis.size) + 1),
          end(min(axis.stride.quotient(padded) + 1, Index(axis.output))) {}
};

template <bool MAXIMUM>
__device__ void forward(const Pool& a) {
    Index image = thread_index();
    if (image >= a.count) return;
    Index column = a.columns.peel(image);
    Covered across(a.across, a.across.output.peel(image)), down(a.down, a.down.output.peel(image));
    auto place = [&](Index y, Index x) { return Place((y - down.origin) * a.across.size + x - across.origin); };
    auto feed = a.feeder<V>(column * V);
    Floats result;
    Pack<Place> winners;
    UNROLLED(i, V) result[i] = MAXIMUM ? -infinity() : 0, winners[i] = place(down.first, across.first);
    for (Index y = down.first; y < down.end; y++) {
        Index line = (image * a.down.input + y) * a.across.input;
        for (Index x = across.first; x < across.end; x += TOGETHER) {
            Values<V> loaded[TOGETHER];
            UNROLLED(k, TOGETHER) {
                Index offset = ((line + min(x + k, across.end - 1)) * a.columns + column) * V;
                loaded[k] = Stored<Element, DENSE>().read<V, true>(a.from, offset);
            }
            UNROLLED(k, TOGETHER) if (x + k < across.end) {
                Values<V> values = feed(loaded[k]);
                UNROLLED(i, V) {
                    if (!MAXIMUM) result[i] += values[i];
                    else if (beats(values[i], result[i])) result[i] = values[i], winners[i] = place(y, x + k);
                }
            }
        }
    }
    if (MAXIMUM) pack_at(a.places + thread_index() * V) = winners;
    else UNROLLED(i, V) result[i] /= float(a.down.size * a.across.size);
    store(a.to + thread_index() * V, result);
}

template <bool MAXIMUM>
__device__ void backward(const Pool& a) {
    Index image = thread_index();
    if (image >= a.count) return;
    Index column = a.columns.peel(image);
    Covering across(a.across, a.across.input.peel(image)), down(a.down, a.down.input.peel(image));
    Floats sum = {};
    for (Index y = down.first; y < down.end; y++) {
        for (Index x = across.first; x < across.end; x += COVERS) {
            Floats dy[COVERS];
            Pack<Place> winners[COVERS] = {};
            UNROLLED(k, COVERS) {
                Index site = (image * a.down.output + y) * a.across.output + min(x + k, across.end - 1);
                dy[k] = load(a.from + (site * a.columns + column) * V);
                if (MAXIMUM) winners[k] = pack_at(a.places + (site * a.columns + column) * V);
            }
            UNROLLED(k, COVERS) if (x + k < across.end) {
                Place place = (down.padded - y * a.down.stride) * a.across.size + across.padded - (x + k) * a.across.stride;
                UNROLLED(i, V) if (!MAXIMUM || winners[k][i] == place) sum[i] += dy[k][i];
            }
        }
    }
    if (!MAXIMUM) UNROLLED(i, V) sum[i] /= float(a.down.size * a.across.size);
    store(a.to + thread_index() * V, sum);
}

KERNEL max_pool(Pool a) {
    await_turn();
    forward<true>(a);
}
KERNEL max_pool_gradient(Pool a) {
    await_turn();
    backward<true>(a);
}
KERNEL avg_pool(Pool a) {
    await_turn();
    forward<false>(a);
}
KERNEL avg_pool_gradient(Pool a) {
    await_turn();
    backward<false>(a);
}
