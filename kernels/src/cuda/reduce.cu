// Sums and maxima along an axis.
#include "reduce.cuh"

struct Reduce {
    const Element* x;
    float* y;
    Real factor;
    // Whether a sum is of squares, or whether a search gives the place.
    Size variant;
    Folding folding;
};

KERNEL sum(Reduce a) {
    auto read = [&](Index offset, Index, Total* totals) {
        Floats x = load(a.x + offset);
        UNROLLED(i, V) totals[i] = {a.variant ? x[i] * x[i] : x[i]};
    };
    auto finish = [&](Index place, Total total) { a.y[place] = total.value * a.factor; };
    fold<Total>(a.folding, [&](Index) { return read; }, finish);
}

KERNEL search(Reduce a) {
    auto read = [&](Index offset, Index row, Best* candidates) {
        Floats x = load(a.x + offset);
        UNROLLED(i, V) candidates[i] = {x[i], u32(row)};
    };
    auto finish = [&](Index place, Best best) { a.y[place] = a.variant ? __uint_as_float(best.place) : best.value; };
    fold<Best>(a.folding, [&](Index) { return read; }, finish);
}
