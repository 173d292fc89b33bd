// The interface between Python and C. abi.py mirrors this file: change both, and raise ABI_VERSION in both.
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

enum { ABI_VERSION = 4 };

enum {
    PANEL = 16,        // Outputs whose weights lie side by side.
    STRIP = 2 * PANEL, // Outputs that one tile computes.
    WIDEST_CHUNK = 32, // A weight's inputs are padded to a multiple of this.
    HIGHS = 16,        // Distinct high bytes that a compact strip can encode.
    BLOCK = STRIP,     // Tokens in a KV block, so that one head's keys are one strip.
};

typedef enum { OK, NO_MEMORY, BAD_QUERY_STARTS, BAD_CONTEXT_LENGTH, BAD_BLOCK, BAD_SLOT, NO_TILES } Status;

typedef uint16_t bf16;

typedef struct {
    int64_t start;        // In bytes.
    uint8_t highs[HIGHS]; // For compact.h.
} Strip;

// A weight as [panels][inputs / 2][PANEL][2] of bfloat16, padded with zeros to whole strips and chunks, or as
// compact.h has it. With scales, as [panels][inputs][PANEL] of int8, or as levels.h has it.
typedef struct {
    void *panels;
    Strip *strips;       // With one extra at the end, whose start is the total size.
    const float *bias;   // Padded to whole strips, or null.
    const float *scales; // [panels][PANEL], or null.
    int64_t outputs, inputs;
    int64_t gated; // Each strip is a panel of gates and a panel of ups, and `outputs` counts the pairs.
} Matrix;

// Keys and values are each [blocks][kv_heads][BLOCK * head_dim]; cache.h has the order within a head.
typedef struct {
    bf16 *keys, *values;
    int64_t blocks, kv_heads, head_dim;
} Cache;

// `PagedBatch`. `rows` is the number of tokens in the step.
typedef struct {
    const int32_t *query_starts, *context_lengths, *block_tables, *slots;
    int64_t rows, sequences, table_width;
} Batch;

// [sequences][tokens][heads][head_dim], with any strides but the last.
typedef struct {
    const bf16 *data;
    int64_t sequences, rows, heads, head_dim;
    int64_t sequence_stride, row_stride, head_stride;
} Heads;

typedef struct {
    Matrix gate_up, down;
} Mlp;

typedef struct {
    Matrix qkv, output;
    // A dense layer has one MLP and no router. A sparse one has an MLP for each of the router's outputs: the experts,
    // then any shared expert.
    Matrix router;
    const Mlp *mlps;
    int64_t experts, top_k, normalize;
    const bf16 *attention_norm, *mlp_norm;
    const bf16 *query_norm, *key_norm; // Each may be null.
    int64_t heads;
    double eps;
} Layer;

EXPORT const int64_t omnirt_abi_version = ABI_VERSION;

INLINE int64_t min_of(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max_of(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
