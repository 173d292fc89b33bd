// A mixture of experts, as a series of phases. Each expert's weights are read once for all its tokens.
//
// Each token has one assignment for each of its top-k experts. Assignments are sorted by expert and run in groups.
#pragma once

#include "matrix.h"

enum { EXPERT_GROUP_ROWS = BAND_GROUPS * TILE_ROWS };

// Tokens that go through one expert together.
typedef struct {
    const Mlp *mlp;
    int64_t first; // Its first row's slot.
    Activations input, inner;
} ExpertGroup;

typedef struct {
    int32_t expert, group, slot;
    float share;
} Assignment;

typedef struct {
    int64_t per_token, widest;
    float *logits;  // [tokens][router's outputs]
    Assignment *assignments; // [tokens][per_token]
    int64_t *tally; // Two for each expert.
    ExpertGroup *groups;
    // One for each layer, since a thread that fell behind must still find the counts of the phases that it missed.
    int64_t *group_counts;
    activation *inputs, *inners;
    float *outputs; // [assignments][hidden]
} Routing;

static bool plan_routing(Routing *plan, const Layer *layer, int64_t layers, int64_t rows) {
    const int64_t hidden = layer->qkv.inputs, mlps = layer->router.outputs;
    plan->per_token = layer->top_k + mlps - layer->experts;
    plan->widest = max_of(layer->mlps[0].down.inputs, layer->mlps[mlps - 1].down.inputs);
    const int64_t total = rows * plan->per_token, room = total + total / TILE_ROWS;
    return (plan->logits = allocate(rows * mlps * sizeof(float))) &&
           (plan->assignments = allocate(total * sizeof(Assignment))) &&
           (plan->tally = allocate(2 * mlps * sizeof(int64_t))) &&
           (plan->groups = allocate((mlps + total / EXPERT_GROUP_ROWS) * sizeof(ExpertGroup))) &&
           (plan->group_counts = allocate(layers * sizeof(int64_t))) &&
           (plan->inputs = allocate(room * padded(hidden) * sizeof(activation))) &&
           (plan->inners = allocate(room * padded(plan->widest) * sizeof(activation))) &&
           (plan->outputs = allocate(total * hidden * sizeof(float)));
}

static void release_routing(Routing *plan) {
    void *parts[] = {plan->logits,      plan->assignments,  plan->tally,  plan->groups,
                     plan->group_counts, plan->inputs, plan->inners, plan->outputs};
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) free(parts[part]);
}

// NaN logits give NaN shares, but still valid expert indices.
static void select_experts(const Layer *layer, float *logits, Assignment *assignments) {
    float top = 0, total = 0;
    for (int64_t rank = 0; rank < layer->top_k; rank++) {
        int32_t best = 0;
        for (int32_t expert = 1; expert < layer->experts; expert++)
            if (logits[expert] > logits[best]) best = expert;
        if (!rank) top = logits[best];
        assignments[rank] = (Assignment){.expert = best, .share = expf(logits[best] - top)};
        total += assignments[rank].share;
        logits[best] = -INFINITY;
    }
    if (!layer->normalize)
        for (int64_t expert = 0; expert < layer->experts; expert++) total += expf(logits[expert] - top);
    for (int64_t rank = 0; rank < layer->top_k; rank++) assignments[rank].share /= total;
    if (layer->router.outputs > layer->experts)
        assignments[layer->top_k] =
            (Assignment){.expert = layer->experts, .share = 1 / (1 + expf(-logits[layer->experts]))};
}

static Activations take_activations(activation **pool, int64_t rows, int64_t width) {
    Activations x = shape_activations(rows, width);
    x.data = *pool;
    clear_padding(x, width);
    *pool += x.groups * x.chunks * x.height * CHUNK;
    return x;
}

// Sorts the assignments by expert into groups, and returns the number of groups.
static int64_t sort_by_expert(const Routing *plan, const Layer *layer, int64_t total) {
    const int64_t mlps = layer->router.outputs;
    int64_t *counts = memset(plan->tally, 0, mlps * sizeof *counts), *first_groups = counts + mlps;
    int64_t groups = 0, slot = 0;
    activation *inputs = plan->inputs, *inners = plan->inners;
    for (int64_t at = 0; at < total; at++) plan->assignments[at].slot = counts[plan->assignments[at].expert]++;
    for (int64_t expert = 0; expert < mlps; expert++) {
        const Mlp *mlp = layer->mlps + expert;
        first_groups[expert] = groups;
        for (int64_t left = counts[expert]; left > 0; left -= EXPERT_GROUP_ROWS) {
            int64_t rows = min_of(left, EXPERT_GROUP_ROWS);
            plan->groups[groups++] = (ExpertGroup){mlp, slot, take_activations(&inputs, rows, mlp->gate_up.inputs),
                                          take_activations(&inners, rows, mlp->down.inputs)};
            slot += rows;
        }
    }
    for (Assignment *assigned = plan->assignments; assigned < plan->assignments + total; assigned++) {
        assigned->group = first_groups[assigned->expert] + assigned->slot / EXPERT_GROUP_ROWS;
        assigned->slot = plan->groups[assigned->group].first + assigned->slot % EXPERT_GROUP_ROWS;
    }
    return groups;
}

// Adds the mixture of `normed` to `residual`. `index` counts the layers of the step.
static void mix_experts(Member *me, const Routing *plan, const Layer *layer, int64_t index, Activations normed,
                        Rows residual) {
    const int64_t hidden = layer->qkv.inputs, mlps = layer->router.outputs, each = plan->per_token;
    multiply(me, normed, &layer->router, (Product){.rows = {plan->logits, mlps, true}});
    FOR_TASKS(me, row, normed.rows) select_experts(layer, plan->logits + row * mlps, plan->assignments + row * each);
    FOR_TASKS(me, only, 1) plan->group_counts[index] = sort_by_expert(plan, layer, normed.rows * each);
    FOR_TASKS(me, row, normed.rows) {
        for (const Assignment *assigned = plan->assignments + row * each;
             assigned < plan->assignments + (row + 1) * each; assigned++) {
            const ExpertGroup *group = plan->groups + assigned->group;
            activation *to = activation_row(&group->input, assigned->slot - group->first);
            const activation *from = activation_row(&normed, row);
            for (int64_t chunk = 0; chunk < normed.chunks; chunk++)
                memcpy(to + chunk * group->input.height * CHUNK, from + chunk * normed.height * CHUNK,
                       CHUNK * sizeof *to);
        }
    }
    const int64_t groups = plan->group_counts[index];
    const int64_t up = ceil_div(plan->widest, PANEL), down = ceil_div(hidden, STRIP);
    FOR_TASKS(me, task, groups * up) {
        const ExpertGroup *group = plan->groups + task / up;
        if (task % up < count_strips(&group->mlp->gate_up))
            multiply_strip(group->input, &group->mlp->gate_up, (Product){.gated = group->inner}, task % up, 0,
                           group->input.groups);
    }
    FOR_TASKS(me, task, groups * down) {
        const ExpertGroup *group = plan->groups + task / down;
        const Product out = {.rows = {plan->outputs + group->first * hidden, hidden, true}};
        multiply_strip(group->inner, &group->mlp->down, out, task % down, 0, group->inner.groups);
    }
    FOR_TASKS(me, row, normed.rows) {
        float *sum = (float *)residual.data + row * residual.stride;
        for (const Assignment *assigned = plan->assignments + row * each;
             assigned < plan->assignments + (row + 1) * each; assigned++) {
            const float *output = plan->outputs + assigned->slot * hidden, share = assigned->share;
#pragma omp simd
            for (int64_t column = 0; column < hidden; column++) sum[column] += share * output[column];
        }
    }
}
