// The entry points, compiled once for each instruction set. Each is one OpenMP region.
//
// Python has checked dtypes and shapes, and sends at least one row. Indices into the cache are checked here, before
// anything is written.
#pragma once

#include "decoder.h"
#include "dense.h"

EXPORT Status omnirt_start(int64_t threads) {
    (void)threads;
    return start_strips() ? OK : NO_TILES;
}

// Fills in `strips`, as `omnirt_pack` needs them.
EXPORT Status omnirt_measure(const Matrix *matrix, const bf16 *weight, int64_t threads) {
    const int64_t strips = count_strips(matrix);
    Team team;
    form_team(&team, threads, matrix->outputs * matrix->inputs);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        FOR_TASKS(&me, strip, strips) matrix->strips[strip + 1].start = measure_strip(matrix, weight, strip);
    }
    for (int64_t strip = 0; strip < strips; strip++) matrix->strips[strip + 1].start += matrix->strips[strip].start;
    return OK;
}

EXPORT Status omnirt_pack(const Matrix *matrix, const bf16 *weight, int64_t threads) {
    Team team;
    form_team(&team, threads, matrix->outputs * matrix->inputs);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        FOR_TASKS(&me, strip, count_strips(matrix)) pack_strip(matrix, weight, strip);
    }
    return OK;
}

EXPORT Status omnirt_linear(const Matrix *matrix, void *x, void *out, int64_t rows, int64_t wide, int64_t threads) {
    Activations gathered = allocate_activations(rows, matrix->inputs);
    if (!gathered.data) return NO_MEMORY;
    Team team;
    form_team(&team, threads, rows * matrix->outputs * matrix->inputs);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        gather_activations(&me, (Rows){x, matrix->inputs, wide}, matrix->inputs, NULL, 0, gathered);
        multiply(&me, gathered, matrix, (Product){.rows = {out, matrix->outputs, wide}});
        end_tiles();
    }
    free(gathered.data);
    return OK;
}

EXPORT Status omnirt_rms_norm(void *x, const bf16 *weight, void *out, int64_t rows, int64_t width, int64_t wide,
                              double eps, int64_t threads) {
    const Rows from = {x, width, wide}, to = {out, width, wide};
    Team team;
    form_team(&team, threads, rows * width);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        FOR_TASKS(&me, row, rows) normalize_row(from, to, row, width, weight, eps);
    }
    return OK;
}

EXPORT Status omnirt_write_kv(const Cache *cache, const Batch *batch, bf16 *keys, int64_t key_stride, bf16 *values,
                              int64_t value_stride, int64_t threads) {
    Status status = check_slots(batch, cache->blocks);
    if (status) return status;
    const Rows key_rows = {keys, key_stride, false}, value_rows = {values, value_stride, false};
    Team team;
    form_team(&team, threads, 4 * batch->rows * cache->kv_heads * cache->head_dim);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        FOR_TASKS(&me, row, batch->rows) write_token(cache, batch->slots[row], key_rows, value_rows, row);
    }
    return OK;
}

EXPORT Status omnirt_paged_attention(const Cache *cache, const Batch *batch, bf16 *queries, int64_t query_stride,
                                     bf16 *out, int64_t heads, double scale, int64_t threads) {
    Attention plan = {.batch = batch, .heads = heads, .scale = scale};
    Status status = plan_attention(&plan, cache, threads);
    if (!status) {
        const int64_t width = heads * cache->head_dim;
        Team team;
        form_team(&team, threads, 2 * batch->rows * plan.longest * width);
#pragma omp parallel num_threads(team.threads)
        {
            Member me = join_team(&team);
            attend(&me, &plan, cache, (Rows){queries, query_stride, false}, (Attended){.rows = {out, width, false}});
            end_tiles();
        }
    }
    release_attention(&plan);
    return status;
}

EXPORT Status omnirt_dense_attention(const Heads *queries, const Heads *keys, const Heads *values, bf16 *out,
                                     double scale, int64_t threads) {
    const int64_t count = queries->sequences * queries->rows * queries->heads, room = dense_scratch(keys);
    float *scratch = allocate(threads * room * sizeof(float));
    if (!scratch) return NO_MEMORY;
    Team team;
    form_team(&team, threads, 2 * count * keys->rows * keys->head_dim);
#pragma omp parallel num_threads(team.threads)
    {
        Member me = join_team(&team);
        float *own = scratch + me.thread * room;
        FOR_TASKS(&me, index, count) attend_dense(queries, keys, values, scale, index, own, out);
    }
    free(scratch);
    return OK;
}

// Advances `residual` in place through `count` layers. The layers are of one shape, and so are their caches.
EXPORT Status omnirt_layers(const Layer *layers, const Cache *caches, int64_t count, const Batch *batch,
                            float *residual, const float *cos, const float *sin, int64_t threads) {
    const int64_t rows = batch->rows, hidden = layers->qkv.inputs, inner = layers->mlps->down.inputs;
    Step step = {
        .residual = {residual, hidden, true},
        .cos = cos,
        .sin = sin,
        .qkv = {allocate(rows * layers->qkv.outputs * sizeof(float)), layers->qkv.outputs, true},
        .normed = allocate_activations(rows, hidden),
        .attended = allocate_activations(rows, layers->output.inputs),
        .inner = allocate_activations(rows, inner),
        .attention = {.batch = batch, .heads = layers->heads, .scale = 1 / sqrt(caches->head_dim)},
    };
    Status status = step.qkv.data && step.normed.data && step.attended.data && step.inner.data ? OK : NO_MEMORY;
    if (layers->experts && !plan_routing(&step.routing, layers, count, rows)) status = NO_MEMORY;
    if (!status) status = check_slots(batch, caches->blocks);
    if (!status) status = plan_attention(&step.attention, caches, threads);
    if (!status) {
        Team team;
        form_team(&team, threads, count * rows * hidden * (layers->qkv.outputs + 3 * inner * max_of(1, layers->top_k)));
#pragma omp parallel num_threads(team.threads)
        {
            Member me = join_team(&team);
            for (int64_t at = 0; at < count; at++) run_layer(&me, &step, layers + at, caches + at, at);
            end_tiles();
        }
    }
    release_attention(&step.attention);
    release_routing(&step.routing);
    free(step.qkv.data);
    free(step.normed.data);
    free(step.attended.data);
    free(step.inner.data);
    return status;
}
