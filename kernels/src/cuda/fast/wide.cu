// Gets a large linear layer's operands ready for cuBLAS to multiply in bf16.
#include "common.cuh"

struct Prepare {
    const float *weight, *bias;
    Element *rounded, *y;
    // In packs of V.
    Size weights;
    Divisor outputs;
    Size count;
};

// The first threads round the weights. Any others fill the output with the bias, which the product is then added to.
KERNEL prepare(Prepare a) {
    Index place = thread_index();
    if (place >= a.count) return;
    if (place < a.weights) return store(a.rounded + place * V, load(a.weight + place * V));
    place -= a.weights;
    Index row = place;
    store(a.y + place * V, load(a.bias + a.outputs.peel(row) * V));
}
