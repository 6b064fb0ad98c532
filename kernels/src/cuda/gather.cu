// Makes a batch of `Result` from the samples that a table's current row names.
#include "common.cuh"

struct Gather {
    const Element* data;
    const u32* table;
    const float* statistics;
    Result* batch;
    Size row_words, head_words, augment, normalize, height;
    Divisor width, channels, sample_len;
    Size count;
};

KERNEL gather(Gather a) {
    await_turn();
    if (thread_index() >= a.count) return;
    Index slot = thread_index() * V, offset = a.sample_len.peel(slot);
    const u32* words = a.table + 1 + u64(a.table[0]) * a.row_words + a.head_words + 2 * slot;
    const Element* sample = a.data + u64(words[0]) * a.sample_len;
    Floats values = {};
    if (a.augment) {
        u32 word = words[1];
        UNROLLED(i, V) {
            Index y = offset + i, channel = a.channels.peel(y), x = a.width.peel(y);
            y += (signed char)(word >> 8);
            x = (word & 0xff ? a.width - 1 - x : x) + (signed char)(word >> 16);
            if (y < 0 || y >= a.height || x < 0 || x >= a.width) continue;
            values[i] = widen(sample[(y * a.width + x) * a.channels + channel]);
        }
    } else {
        values = load(sample + offset);
    }
    if (sizeof(Element) == 1) UNROLLED(i, V) {
        // One step of refinement gives every byte its correctly rounded quotient, at a third of a division's cost.
        float estimate = values[i] * (1 / 255.f);
        values[i] = fmaf(fmaf(estimate, -255, values[i]), 1 / 255.f, estimate);
    }
    if (a.normalize) UNROLLED(i, V) {
        Index pixel = offset + i, channel = a.channels.peel(pixel);
        values[i] = (values[i] - a.statistics[channel]) / a.statistics[a.channels + channel];
    }
    store(a.batch + thread_index() * V, values);
}
