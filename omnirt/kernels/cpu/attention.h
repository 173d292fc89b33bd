// Causal attention over the paged cache. A task is up to TILE_ROWS queries that share a sequence and a KV head.
#pragma once

#include "cache.h"
#include "softmax.h"
#include "tile.h"

// A step's attention plan, which all its layers share.
typedef struct {
    const Batch *batch;
    int64_t heads, sharing; // `sharing` query heads read each KV head.
    int64_t head_dim;
    int64_t longest; // The longest context in tokens, rounded up to whole blocks.
    int64_t scores_stride; // An odd number of cache lines, so that a tile's rows do not share cache sets.
    float scale;
    int64_t *first_tasks; // [sequences + 1]
    char *scratch;
    int64_t scratch_bytes; // For each thread.
} Attention;

// Where the result goes: `rows` if it has data, else `activations`. Either is [tokens][heads * head_dim].
typedef struct {
    Rows rows;
    Activations activations;
} Attended;

typedef struct {
    float *scores;             // [TILE_ROWS][scores_stride]
    float *sums;               // [TILE_ROWS][head_dim + PANEL]
    activation *queries;       // [chunks of head_dim][count][CHUNK]
    activation *probabilities; // [longest / CHUNK][count][CHUNK]
    bf16 *last_values;         // [BLOCK * head_dim]
} Scratch;

// One task's queries.
typedef struct {
    int count;
    int64_t kv_head, blocks;
    const int32_t *table;
    int64_t row[TILE_ROWS], column[TILE_ROWS], visible[TILE_ROWS];
} Queries;

static int64_t scratch_bytes(const Attention *plan) {
    const int64_t dim = padded(plan->head_dim);
    const int64_t row = (plan->scores_stride + dim + PANEL) * (sizeof(float) + sizeof(activation));
    return ceil_div(TILE_ROWS * row + BLOCK * dim * sizeof(bf16), CACHE_LINE) * CACHE_LINE;
}

static Scratch find_scratch(const Attention *plan, int thread) {
    Scratch scratch = {.scores = (float *)(plan->scratch + thread * plan->scratch_bytes)};
    scratch.sums = scratch.scores + TILE_ROWS * plan->scores_stride;
    scratch.queries = (activation *)(scratch.sums + TILE_ROWS * (plan->head_dim + PANEL));
    scratch.probabilities = scratch.queries + TILE_ROWS * padded(plan->head_dim);
    scratch.last_values = (bf16 *)(scratch.probabilities + TILE_ROWS * plan->longest);
    return scratch;
}

// Completes a plan that has its batch, heads and scale. Release it whatever the status.
static Status plan_attention(Attention *plan, const Cache *cache, int threads) {
    const Batch *batch = plan->batch;
    Status status = check_sequences(batch, cache->blocks);
    if (status) return status;
    plan->sharing = plan->heads / cache->kv_heads;
    plan->head_dim = cache->head_dim;
    plan->first_tasks = calloc(batch->sequences + 1, sizeof(int64_t));
    if (!plan->first_tasks) return NO_MEMORY;
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        int64_t rows = batch->query_starts[sequence + 1] - batch->query_starts[sequence];
        int64_t tasks = cache->kv_heads * ceil_div(rows * plan->sharing, TILE_ROWS);
        plan->first_tasks[sequence + 1] = plan->first_tasks[sequence] + tasks;
        plan->longest = max_of(plan->longest, ceil_div(batch->context_lengths[sequence], BLOCK) * BLOCK);
    }
    plan->scores_stride = plan->longest + PANEL;
    plan->scratch_bytes = scratch_bytes(plan);
    plan->scratch = allocate(threads * plan->scratch_bytes);
    return plan->scratch ? OK : NO_MEMORY;
}

static void release_attention(Attention *plan) {
    free(plan->first_tasks);
    free(plan->scratch);
}

static Queries find_queries(const Attention *plan, int64_t task) {
    const Batch *batch = plan->batch;
    int64_t sequence = 0;
    for (int64_t end = batch->sequences; end - sequence > 1;) {
        int64_t middle = (sequence + end) / 2;
        if (plan->first_tasks[middle] <= task) sequence = middle;
        else end = middle;
    }
    int64_t start = batch->query_starts[sequence], rows = batch->query_starts[sequence + 1] - start;
    int64_t tiles = ceil_div(rows * plan->sharing, TILE_ROWS), index = task - plan->first_tasks[sequence];
    int64_t first = index % tiles * TILE_ROWS;
    Queries queries = {
        .count = min_of(TILE_ROWS, rows * plan->sharing - first),
        .kv_head = index / tiles,
        .table = batch->block_tables + sequence * batch->table_width,
    };
    for (int q = 0; q < queries.count; q++) {
        int64_t row = (first + q) / plan->sharing, head = queries.kv_head * plan->sharing + (first + q) % plan->sharing;
        queries.row[q] = start + row;
        queries.column[q] = head * plan->head_dim;
        queries.visible[q] = batch->context_lengths[sequence] - (rows - 1 - row);
        queries.blocks = ceil_div(queries.visible[q], BLOCK);
    }
    return queries;
}

INLINE int64_t block_offset(const Cache *cache, const Queries *queries, int64_t index) {
    return head_offset(cache, queries->table[index], queries->kv_head);
}

static void score_keys(const Attention *plan, const Cache *cache, const Queries *queries, Scratch scratch) {
    Tile tile = {
        .x = scratch.queries, .inputs = plan->head_dim, .height = queries->count,
        .panel_stride = plan->head_dim * PANEL, .sums_stride = plan->scores_stride, .ahead_step = PAIR_BYTES,
    };
    for (int64_t index = 0; index < queries->blocks; index++) {
        bool last = index + 1 == queries->blocks;
        int64_t next = block_offset(cache, queries, last ? 0 : index + 1);
        tile.ahead = (uintptr_t)((last ? cache->values : cache->keys) + next);
        tile.weights = cache->keys + block_offset(cache, queries, index);
        tile.sums = scratch.scores + index * BLOCK;
        multiply_tile(&tile, queries->count);
    }
}

// Turns one query's scores into unnormalized probabilities, and returns their sum.
static float weigh_scores(const Attention *plan, const Queries *queries, int q, Scratch scratch) {
    const int64_t tokens = queries->blocks * BLOCK, height = queries->count, visible = queries->visible[q];
    const float *scores = scratch.scores + q * plan->scores_stride;
    const float scale = plan->scale, top = top_score(scores, visible);
    floats total = {0};
    for (int64_t token = 0; token < tokens; token += LANES) {
        floats probability = shares_of(scores + token, visible - token, scale, top);
        store_activations(scratch.probabilities + q * CHUNK + activation_column(height, token), probability);
        total += probability;
    }
    return sum_lanes(total);
}

// `following` is what the next task is likely to read first.
static void sum_values(const Cache *cache, const Queries *queries, Scratch scratch, const bf16 *following) {
    const int64_t dim = cache->head_dim, last_tokens = queries->visible[queries->count - 1] % BLOCK;
    Tile tile = {
        .inputs = BLOCK, .height = queries->count, .sums_stride = dim + PANEL, .ahead_step = PAIR_BYTES,
    };
    for (int64_t index = 0; index < queries->blocks; index++) {
        bool last = index + 1 == queries->blocks;
        const bf16 *values = cache->values + block_offset(cache, queries, index);
        const bf16 *next = last ? following : cache->values + block_offset(cache, queries, index + 1);
        if (last && last_tokens) {
            copy_written_values(scratch.last_values, values, dim, last_tokens);
            values = scratch.last_values;
        }
        tile.x = scratch.probabilities + index * BLOCK * queries->count;
        tile.accumulate = index > 0;
        for (int64_t d = 0; d < dim; d += STRIP) {
            tile.weights = values + d * BLOCK;
            // An odd last panel is multiplied twice, and the copy lands in the padding of `sums`.
            tile.panel_stride = d + PANEL < dim ? BLOCK * PANEL : 0;
            tile.sums = scratch.sums + d;
            tile.ahead = (uintptr_t)(next + d * BLOCK);
            multiply_tile(&tile, queries->count);
        }
    }
}

// A phase (see team.h). `x` holds the queries as [tokens][heads * head_dim].
static void attend(Member *me, const Attention *plan, const Cache *cache, Rows x, Attended out) {
    const int64_t dim = plan->head_dim, width = plan->heads * dim, tasks = plan->first_tasks[plan->batch->sequences];
    const Scratch scratch = find_scratch(plan, me->thread);
    FOR_TASKS(me, task, tasks) {
        const Queries queries = find_queries(plan, task), next = find_queries(plan, min_of(task + 1, tasks - 1));
        for (int q = 0; q < queries.count; q++)
            for (int64_t d = 0; d < padded(dim); d += LANES)
                store_activations(scratch.queries + q * CHUNK + activation_column(queries.count, d),
                                  d < dim ? read_row(x, queries.row[q], queries.column[q] + d, width) : splat(0));
        score_keys(plan, cache, &queries, scratch);
        float totals[TILE_ROWS];
        for (int q = 0; q < queries.count; q++) totals[q] = weigh_scores(plan, &queries, q, scratch);
        sum_values(cache, &queries, scratch, cache->keys + block_offset(cache, &next, 0));

        for (int q = 0; q < queries.count; q++) {
            activation *row = out.rows.data ? NULL : activation_row(&out.activations, queries.row[q]);
            for (int64_t d = 0; d < dim; d += LANES) {
                floats value = load_floats(scratch.sums + q * (dim + PANEL) + d) * (1 / totals[q]);
                int64_t column = queries.column[q] + d;
                if (row) store_activations(row + activation_column(out.activations.height, column), value);
                else write_row(out.rows, queries.row[q], column, width, value);
            }
        }
    }
}
