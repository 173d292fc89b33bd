// Dense attention of one query over unpacked keys and values. With very few queries, packing would cost more
// than tiles save.
#pragma once

#include "softmax.h"

enum { VALUE_RUN = 8 }; // Tokens that are added to a sum between its load and its store.

INLINE const bf16 *find_head(const Heads *x, int64_t sequence, int64_t row, int64_t head) {
    return x->data + sequence * x->sequence_stride + row * x->row_stride + head * x->head_stride;
}

// The size of one thread's scratch space, in floats.
INLINE int64_t dense_scratch(const Heads *keys) { return keys->head_dim + ceil_div(keys->rows, PANEL) * PANEL; }

INLINE void add_values(float *sums, const bf16 *values, int64_t stride, int64_t dim, const float *shares, int run) {
    for (int64_t d = 0; d < dim; d += LANES) {
        floats sum = load_floats(sums + d);
#pragma GCC unroll 8
        for (int token = 0; token < run; token++) sum += shares[token] * load_bf16(values + token * stride + d);
        store_floats(sums + d, sum);
    }
}

// `index` counts through [sequences][tokens][heads], as `out` does.
static void attend_dense(const Heads *queries, const Heads *keys, const Heads *values, float scale, int64_t index,
                         float *scratch, bf16 *out) {
    const int64_t dim = keys->head_dim, tokens = keys->rows;
    const int64_t head = index % queries->heads, row = index / queries->heads % queries->rows;
    const int64_t sequence = index / queries->heads / queries->rows, kv_head = head / (queries->heads / keys->heads);
    const bf16 *query = find_head(queries, sequence, row, head);
    const bf16 *key = find_head(keys, sequence, 0, kv_head), *value = find_head(values, sequence, 0, kv_head);
    float *wide = scratch, *scores = scratch + dim; // `wide` holds the query, and later the sums.

    for (int64_t d = 0; d < dim; d += LANES) store_floats(wide + d, load_bf16(query + d));
    for (int64_t token = 0; token < tokens; token++, key += keys->row_stride) {
        floats sum = {0};
        for (int64_t d = 0; d < dim; d += LANES) sum += load_floats(wide + d) * load_bf16(key + d);
        scores[token] = sum_lanes(sum);
        // Prefetch the values now, since memory gives two streams more bandwidth than one.
        for (int64_t d = 0; d < dim; d += 32) __builtin_prefetch(value + token * values->row_stride + d, 0, 2);
    }

    const float top = top_score(scores, tokens);
    floats total = {0};
    for (int64_t token = 0; token < tokens; token += LANES) {
        floats share = shares_of(scores + token, tokens - token, scale, top);
        store_floats(scores + token, share);
        total += share;
    }

    const int64_t stride = values->row_stride, whole = tokens - tokens % VALUE_RUN;
    memset(wide, 0, dim * sizeof(float));
    for (int64_t token = 0; token < whole; token += VALUE_RUN)
        add_values(wide, value + token * stride, stride, dim, scores + token, VALUE_RUN);
    for (int64_t token = whole; token < tokens; token++)
        add_values(wide, value + token * stride, stride, dim, scores + token, 1);
    const float inverse = 1 / sum_lanes(total);
    for (int64_t d = 0; d < dim; d += LANES) store_bf16(out + index * dim + d, load_floats(wide + d) * inverse);
}
