// Joins the spreads of parts of the rows into each channel's mean and variance. A warp takes a channel.
#include "common.cuh"
#include "spread.cuh"

struct Spreads {
    // [channels, parts]
    const Spread* spreads;
    float *mean, *variance;
    Size parts, count;
};

KERNEL join_spreads(const Spreads a) {
    await_turn();
    if (thread_index() >= a.count) return;
    constexpr int TOGETHER = 5;
    Index channel = thread_index() / 32, lane = thread_index() % 32;
    Spread whole = Spread::none();
    for (Index first = lane; first < a.parts; first += 32 * TOGETHER) {
        Spread parts[TOGETHER] = {};
        UNROLLED(i, TOGETHER) if (first + 32 * i < a.parts) parts[i] = a.spreads[channel * a.parts + first + 32 * i];
        UNROLLED(i, TOGETHER) if (first + 32 * i < a.parts) whole = whole.merge(parts[i]);
    }
    UNROLLED(level, 5) {
        auto across = [&](float value) { return __shfl_xor_sync(WHOLE_WARP, value, 1 << level); };
        Spread other{across(whole.count), across(whole.mean), across(whole.squares)};
        if (other.count > 0) whole = whole.merge(other);
    }
    if (lane == 0) a.mean[channel] = whole.mean, a.variance[channel] = whole.squares / whole.count;
}
