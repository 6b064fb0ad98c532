// The output's side of a convolution by matrix products: bias, ReLU and pooling, and their gradients. A tile is
// [rows, channels] in f32, with a row for each position before pooling.
#include "common.cuh"

struct Output {
    Element* y;
    void* mask;
    float* bias;
    Size biased, relu, pool;

    // The gradient at `offset` where the mask lets it through; `passes` judges a pooling mask.
    template <class Passes>
    __device__ Floats masked(Index offset, Passes passes) const {
        Floats dy = load(y + offset);
        if (pool) {
            Pack<u8> winners = pack_at((u8*)mask + offset);
            UNROLLED(i, V) if (!passes(winners[i])) dy[i] = 0;
        } else if (relu) {
            Floats output = load((Element*)mask + offset);
            UNROLLED(i, V) if (output[i] <= 0) dy[i] = 0;
        }
        return dy;
    }
};

struct Tile : Output {
    float* tile;
    Divisor channels, height, width;
    // Whether the four positions of each pooled pixel come in turn, rather than line by line.
    Size by_window, first_row, count;
};

// A thread makes V channels of one stored pixel. Without pooling, the tile may be the output itself.
KERNEL finish(Tile a) {
    await_turn();
    if (thread_index() >= a.count) return;
    Index pixel = thread_index() * V, channel = a.channels.peel(pixel);
    const float* products = a.tile + (pixel << 2 * a.pool) * a.channels + channel;
    Floats best = load(products), bias = a.biased ? load(a.bias + channel) : Floats{};
    UNROLLED(i, V) best[i] += bias[i];
    Index offset = (a.first_row >> 2 * a.pool) * a.channels + thread_index() * V;
    if (a.pool) {
        Pack<u8> winners = {};
        UNROLLED(k, 3) {
            Floats rival = load(products + (k + 1) * a.channels);
            UNROLLED(i, V) if (beats(rival[i] + bias[i], best[i])) best[i] = rival[i] + bias[i], winners[i] = k + 1;
        }
        UNROLLED(i, V) if (a.relu && best[i] <= 0) winners[i] = BLOCKED;
        pack_at((u8*)a.mask + offset) = winners;
    }
    if (a.relu) UNROLLED(i, V) best[i] = relu(best[i]);
    store(a.y + offset, best);
}

// A thread makes V channels of one row of the gradient before ReLU and pooling.
KERNEL expand(Tile a) {
    await_turn();
    if (thread_index() >= a.count) return;
    Index pixel = thread_index() * V, channel = a.channels.peel(pixel), corner = 0;
    pixel += a.first_row;
    bool dropped = false;
    if (a.by_window) {
        corner = pixel & 3;
        pixel >>= 2;
    } else if (a.pool) {
        Index x = a.width.peel(pixel), y = a.height.peel(pixel);
        dropped = (x | 1) >= a.width || (y | 1) >= a.height;
        corner = 2 * (y & 1) + (x & 1);
        pixel = (pixel * (a.height >> 1) + (y >> 1)) * (a.width >> 1) + (x >> 1);
    }
    auto passes = [&](u8 winner) { return winner == corner; };
    store(a.tile + thread_index() * V, dropped ? Floats{} : a.masked(pixel * a.channels + channel, passes));
}
