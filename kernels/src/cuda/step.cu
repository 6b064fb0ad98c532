// Copies out the head of a table's current row, and moves to the next. It is one block.
#include "common.cuh"

struct NextRow {
    u32 *table, *head;
    Size row_words, head_words;
};

KERNEL next_row(NextRow a) {
    await_turn();
    u32 row = a.table[0];
    const u32* words = a.table + 1 + u64(row) * a.row_words;
    for (Index word = threadIdx.x; word < a.head_words; word += THREADS) a.head[word] = words[word];
    // Every thread has read the row's number by now.
    __syncthreads();
    if (threadIdx.x == 0) a.table[0] = row + 1;
}
