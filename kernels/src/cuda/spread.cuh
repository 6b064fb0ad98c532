#pragma once

// Chan's pairwise update of a mean and the sum of squared distances from it.
struct Spread {
    float count, mean, squares;

    __device__ static Spread none() { return {0, 0, 0}; }
    __device__ Spread merge(Spread other) const {
        float total = count + other.count, share = count == 0 ? 1 : __fdividef(other.count, total), gap = other.mean - mean;
        return {total, mean + gap * share, squares + other.squares + gap * share * gap * count};
    }
};
