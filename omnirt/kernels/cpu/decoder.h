// One decoder layer, as a series of phases (see team.h).
#pragma once

#include "attention.h"
#include "experts.h"

// What the layers of one step share.
typedef struct {
    Rows residual;          // float32
    const float *cos, *sin; // [tokens][head_dim / 2]
    Rows qkv;               // float32
    Activations normed, attended, inner;
    Attention attention;
    Routing routing;
} Step;

static void rotate_head(float *restrict head, const float *cos, const float *sin, int64_t half) {
#pragma omp simd
    for (int64_t d = 0; d < half; d++) {
        float first = head[d], second = head[half + d];
        head[d] = first * cos[d] - second * sin[d];
        head[half + d] = second * cos[d] + first * sin[d];
    }
}

// A phase that normalises and rotates queries and keys in place, and puts keys and values in the cache.
static void place_tokens(Member *me, const Step *step, const Layer *layer, const Cache *cache) {
    const Batch *batch = step->attention.batch;
    const int64_t dim = cache->head_dim, half = dim / 2;
    FOR_TASKS(me, row, batch->rows) {
        float *qkv = (float *)step->qkv.data + row * step->qkv.stride;
        Rows heads = {qkv, dim, true};
        for (int64_t head = 0; head < layer->heads + cache->kv_heads; head++) {
            const bf16 *norm = head < layer->heads ? layer->query_norm : layer->key_norm;
            if (norm) normalize_row(heads, heads, head, dim, norm, layer->eps);
            rotate_head(qkv + head * dim, step->cos + row * half, step->sin + row * half, half);
        }
        float *keys = qkv + layer->heads * dim, *values = keys + cache->kv_heads * dim;
        write_token(cache, batch->slots[row], (Rows){keys, 0, true}, (Rows){values, 0, true}, 0);
    }
}

static void run_layer(Member *me, const Step *step, const Layer *layer, const Cache *cache, int64_t index) {
    const int64_t hidden = layer->qkv.inputs;
    const Product onto_residual = {.rows = step->residual, .add = true};

    gather_activations(me, step->residual, hidden, layer->attention_norm, layer->eps, step->normed);
    multiply(me, step->normed, &layer->qkv, (Product){.rows = step->qkv});
    place_tokens(me, step, layer, cache);
    attend(me, &step->attention, cache, step->qkv, (Attended){.activations = step->attended});
    multiply(me, step->attended, &layer->output, onto_residual);

    gather_activations(me, step->residual, hidden, layer->mlp_norm, layer->eps, step->normed);
    if (layer->experts) {
        mix_experts(me, &step->routing, layer, index, step->normed, step->residual);
    } else {
        multiply(me, step->normed, &layer->mlps->gate_up, (Product){.gated = step->inner});
        multiply(me, step->inner, &layer->mlps->down, onto_residual);
    }
}
