// The paged cache. One head of one block is laid out as a packed weight, so that attention is made of tiles:
//
//   keys    [2][head_dim / 2][PANEL tokens][2]        outputs are tokens, inputs are dimensions
//   values  [head_dim / PANEL][BLOCK / 2][PANEL][2]   outputs are dimensions, inputs are tokens
#pragma once

#include "rows.h"

INLINE int64_t head_offset(const Cache *cache, int64_t block, int64_t head) {
    return (block * cache->kv_heads + head) * BLOCK * cache->head_dim;
}

static Status check_slots(const Batch *batch, int64_t blocks) {
    for (int64_t row = 0; row < batch->rows; row++)
        if (batch->slots[row] < 0 || batch->slots[row] >= blocks * BLOCK) return BAD_SLOT;
    return OK;
}

static Status check_sequences(const Batch *batch, int64_t blocks) {
    if (batch->query_starts[0] || batch->query_starts[batch->sequences] != batch->rows) return BAD_QUERY_STARTS;
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        int64_t rows = (int64_t)batch->query_starts[sequence + 1] - batch->query_starts[sequence];
        int64_t length = batch->context_lengths[sequence];
        if (rows < 0) return BAD_QUERY_STARTS;
        if (length < rows || length > batch->table_width * BLOCK) return BAD_CONTEXT_LENGTH;
        const int32_t *table = batch->block_tables + sequence * batch->table_width;
        for (int64_t index = 0; index < ceil_div(length, BLOCK); index++)
            if (table[index] < 0 || table[index] >= blocks) return BAD_BLOCK;
    }
    return OK;
}

// Stores every head of one token of `keys` and `values`, each [tokens][kv_heads * head_dim].
static void write_token(const Cache *cache, int64_t slot, Rows keys, Rows values, int64_t row) {
    const int64_t dim = cache->head_dim, width = cache->kv_heads * dim, token = slot % BLOCK;
    for (int64_t head = 0; head < cache->kv_heads; head++) {
        int64_t offset = head_offset(cache, slot / BLOCK, head);
        bf16 *key = cache->keys + offset + token / PANEL * dim * PANEL + token % PANEL * 2;
        bf16 *value = cache->values + offset + token / 2 * 2 * PANEL + token % 2;
        for (int64_t d = 0; d < dim; d += LANES) {
            bf16 part[LANES];
            store_bf16(part, read_row(keys, row, head * dim + d, width));
            for (int lane = 0; lane < LANES; lane += 2) memcpy(key + (d + lane) * PANEL, part + lane, 2 * sizeof(bf16));
            store_bf16(part, read_row(values, row, head * dim + d, width));
            bf16 *to = value + d / PANEL * BLOCK * PANEL + d % PANEL * 2;
            for (int lane = 0; lane < LANES; lane++) to[2 * lane] = part[lane];
        }
    }
}

// Copies one head's values with zeros after the first `tokens`. The memory there may be NaN, which a zero
// probability would not cancel.
static void copy_written_values(bf16 *to, const bf16 *from, int64_t head_dim, int64_t tokens) {
    for (int64_t at = 0; at < BLOCK * head_dim; at += 2 * PANEL) {
        int64_t token = (uint64_t)at / PANEL % BLOCK;
        uint32_t mask = token + 1 < tokens ? 0xffffffff : token < tokens ? 0xffff : 0;
        for (int lane = 0; lane < PANEL; lane += LANES) {
            words kept = load_words(from + at + 2 * lane) & mask;
            memcpy(to + at + 2 * lane, &kept, sizeof kept);
        }
    }
}
