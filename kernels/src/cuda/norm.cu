// Batch normalisation of [rows, channels]. A thread stays on its V channels, and reads their constants once.
#include "reduce.cuh"

struct Norm {
    const Element *dy, *x;
    float *mean, *variance, *weight, *bias, *dweight, *dbias;
    Element* result;
    Real epsilon;
    Size rows, relu, batch_statistics;
};

struct Channels {
    Floats mean, inverse_deviation, weight, bias;
    bool rectified;

    __device__ Channels(const Norm& a, Index channel)
        : mean(load(a.mean + channel)), inverse_deviation(load(a.variance + channel)), weight(load(a.weight + channel)),
          bias(load(a.bias + channel)), rectified(a.relu) {
        UNROLLED(i, V) inverse_deviation[i] = 1 / sqrtf(inverse_deviation[i] + a.epsilon);
    }

    __device__ float standard(int i, float x) const { return (x - mean[i]) * inverse_deviation[i]; }
    // Rounded in one stated way, so that every kernel finds the same mask.
    __device__ float affine(int i, float x) const { return fmaf(standard(i, x), weight[i], bias[i]); }
    __device__ float masked(int i, float x, float dy) const { return rectified && affine(i, x) <= 0 ? 0 : dy; }
};

// Chan's pairwise update of a mean and the sum of squared distances from it.
struct Spread {
    float count, mean, squares;

    __device__ static Spread none() { return {0, 0, 0}; }
    __device__ Spread merge(Spread other) const {
        float total = count + other.count, share = __fdividef(other.count, fmaxf(total, 1)), gap = other.mean - mean;
        return {total, mean + gap * share, squares + other.squares + gap * share * gap * count};
    }
};

struct TwoTotals {
    float weight, bias;

    __device__ static TwoTotals none() { return {0, 0}; }
    __device__ TwoTotals merge(TwoTotals other) const { return {weight + other.weight, bias + other.bias}; }
};

struct Statistics : Norm {
    Folding folding;
};

// Values are measured from the first row, so that a large mean costs the running means no digits.
KERNEL moments(Statistics a) {
    auto reader = [&](Index channel) {
        return [&, origin = load(a.x + channel)](Index offset, Index, Spread* spreads) {
            Floats x = load(a.x + offset);
            UNROLLED(i, V) spreads[i] = {1, x[i] - origin[i], 0};
        };
    };
    fold<Spread>(a.folding, reader, [&](Index channel, Spread spread) {
        a.mean[channel] = widen(a.x[channel]) + spread.mean;
        a.variance[channel] = spread.squares / float(a.rows);
    });
}

KERNEL weight_gradient(Statistics a) {
    auto reader = [&](Index channel) {
        return [&, channels = Channels(a, channel)](Index offset, Index, TwoTotals* totals) {
            Floats x = load(a.x + offset), dy = load(a.dy + offset);
            UNROLLED(i, V) {
                float gradient = channels.masked(i, x[i], dy[i]);
                totals[i] = {gradient * channels.standard(i, x[i]), gradient};
            }
        };
    };
    fold<TwoTotals>(a.folding, reader, [&](Index channel, TwoTotals totals) {
        a.dweight[channel] = totals.weight;
        a.dbias[channel] = totals.bias;
    });
}

// A thread takes up to ROWS rows, `count` packs apart.
constexpr int ROWS = 4;

struct Sweep : Norm {
    Divisor columns;
    Size count;

    __device__ Index channel() const {
        Index row = thread_index();
        return columns.peel(row) * V;
    }
    __device__ Index offset(int k) const { return (thread_index() + k * count) * V; }
    __device__ bool has(int k) const { return offset(k) < rows * columns * V; }
};

KERNEL normalize(Sweep a) {
    if (thread_index() >= a.count) return;
    Floats x[ROWS] = {};
    UNROLLED(k, ROWS) if (a.has(k)) x[k] = load(a.x + a.offset(k));
    Channels channels(a, a.channel());
    UNROLLED(k, ROWS) {
        UNROLLED(i, V) x[k][i] = a.relu ? relu(channels.affine(i, x[k][i])) : channels.affine(i, x[k][i]);
        if (a.has(k)) store(a.result + a.offset(k), x[k]);
    }
}

KERNEL input_gradient(Sweep a) {
    if (thread_index() >= a.count) return;
    Floats x[ROWS] = {}, dy[ROWS] = {}, dweight = {}, dbias = {};
    UNROLLED(k, ROWS) if (a.has(k)) x[k] = load(a.x + a.offset(k)), dy[k] = load(a.dy + a.offset(k));
    Channels channels(a, a.channel());
    if (a.batch_statistics) dweight = load(a.dweight + a.channel()), dbias = load(a.dbias + a.channel());
    float share = 1 / float(a.rows);
    UNROLLED(k, ROWS) {
        UNROLLED(i, V) {
            float gradient = channels.masked(i, x[k][i], dy[k][i]);
            if (a.batch_statistics) gradient -= (dbias[i] + channels.standard(i, x[k][i]) * dweight[i]) * share;
            dy[k][i] = gradient * channels.weight[i] * channels.inverse_deviation[i];
        }
        if (a.has(k)) store(a.result + a.offset(k), dy[k]);
    }
}
