// A mixture of experts, as a series of phases. Each expert's weights are read once for all its tokens.
//
// A "pick" is one of a token's top-k choices. A "crew" is a batch of tokens routed to one expert. A "seat" is a pick's
// row once the picks are sorted by expert, and a "share" is its routing weight.
#pragma once

#include "matrix.h"

enum { CREW_ROWS = BAND_GROUPS * TILE_ROWS };

// Tokens that go through one expert together.
typedef struct {
    const Mlp *mlp;
    int64_t first; // Its first row's seat.
    Activations input, inner;
} Crew;

typedef struct {
    int32_t expert, crew, seat;
    float share;
} Pick;

typedef struct {
    int64_t picks_a_row, widest;
    float *logits;  // [tokens][router's outputs]
    Pick *picks;    // [tokens][picks_a_row]
    int64_t *tally; // Two for each expert.
    Crew *crews;
    // One for each layer, since a thread that fell behind must still find the counts of the phases that it missed.
    int64_t *crew_counts;
    activation *inputs, *inners;
    float *outputs; // [seats][hidden]
} Routing;

static bool plan_routing(Routing *plan, const Layer *layer, int64_t layers, int64_t rows) {
    const int64_t hidden = layer->qkv.inputs, mlps = layer->router.outputs;
    plan->picks_a_row = layer->top_k + mlps - layer->experts;
    plan->widest = most(layer->mlps[0].down.inputs, layer->mlps[mlps - 1].down.inputs);
    const int64_t seats = rows * plan->picks_a_row, room = seats + seats / TILE_ROWS;
    return (plan->logits = allocate(rows * mlps * sizeof(float))) && (plan->picks = allocate(seats * sizeof(Pick))) &&
           (plan->tally = allocate(2 * mlps * sizeof(int64_t))) &&
           (plan->crews = allocate((mlps + seats / CREW_ROWS) * sizeof(Crew))) &&
           (plan->crew_counts = allocate(layers * sizeof(int64_t))) &&
           (plan->inputs = allocate(room * padded(hidden) * sizeof(activation))) &&
           (plan->inners = allocate(room * padded(plan->widest) * sizeof(activation))) &&
           (plan->outputs = allocate(seats * hidden * sizeof(float)));
}

static void release_routing(Routing *plan) {
    void *parts[] = {plan->logits,      plan->picks,  plan->tally,  plan->crews,
                     plan->crew_counts, plan->inputs, plan->inners, plan->outputs};
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) free(parts[part]);
}

// NaN logits give NaN shares, but still valid expert indices.
static void pick_experts(const Layer *layer, float *logits, Pick *picks) {
    float top = 0, total = 0;
    for (int64_t rank = 0; rank < layer->top_k; rank++) {
        int32_t best = 0;
        for (int32_t expert = 1; expert < layer->experts; expert++)
            if (logits[expert] > logits[best]) best = expert;
        if (!rank) top = logits[best];
        picks[rank] = (Pick){.expert = best, .share = expf(logits[best] - top)};
        total += picks[rank].share;
        logits[best] = -INFINITY;
    }
    if (!layer->normalize)
        for (int64_t expert = 0; expert < layer->experts; expert++) total += expf(logits[expert] - top);
    for (int64_t rank = 0; rank < layer->top_k; rank++) picks[rank].share /= total;
    if (layer->router.outputs > layer->experts)
        picks[layer->top_k] = (Pick){.expert = layer->experts, .share = 1 / (1 + expf(-logits[layer->experts]))};
}

static Activations take_activations(activation **pool, int64_t rows, int64_t width) {
    Activations x = shape_activations(rows, width);
    x.data = *pool;
    clear_padding(x, width);
    *pool += x.groups * x.chunks * x.height * CHUNK;
    return x;
}

// Sorts the picks by expert into crews, and returns the number of crews.
static int64_t form_crews(const Routing *plan, const Layer *layer, int64_t seats) {
    const int64_t mlps = layer->router.outputs;
    int64_t *counts = memset(plan->tally, 0, mlps * sizeof *counts), *first_crews = counts + mlps, crews = 0, seat = 0;
    activation *inputs = plan->inputs, *inners = plan->inners;
    for (int64_t at = 0; at < seats; at++) plan->picks[at].seat = counts[plan->picks[at].expert]++;
    for (int64_t expert = 0; expert < mlps; expert++) {
        const Mlp *mlp = layer->mlps + expert;
        first_crews[expert] = crews;
        for (int64_t left = counts[expert]; left > 0; left -= CREW_ROWS) {
            int64_t rows = least(left, CREW_ROWS);
            plan->crews[crews++] = (Crew){mlp, seat, take_activations(&inputs, rows, mlp->gate_up.inputs),
                                          take_activations(&inners, rows, mlp->down.inputs)};
            seat += rows;
        }
    }
    for (Pick *pick = plan->picks; pick < plan->picks + seats; pick++) {
        pick->crew = first_crews[pick->expert] + pick->seat / CREW_ROWS;
        pick->seat = plan->crews[pick->crew].first + pick->seat % CREW_ROWS;
    }
    return crews;
}

// Adds the mixture of `normed` to `residual`. `index` counts the layers of the step.
static void mix_experts(Member *me, const Routing *plan, const Layer *layer, int64_t index, Activations normed,
                        Rows residual) {
    const int64_t hidden = layer->qkv.inputs, mlps = layer->router.outputs, each = plan->picks_a_row;
    multiply(me, normed, &layer->router, (Product){.rows = {plan->logits, mlps, true}});
    FOR_TASKS(me, row, normed.rows) pick_experts(layer, plan->logits + row * mlps, plan->picks + row * each);
    FOR_TASKS(me, only, 1) plan->crew_counts[index] = form_crews(plan, layer, normed.rows * each);
    FOR_TASKS(me, row, normed.rows) {
        for (const Pick *pick = plan->picks + row * each; pick < plan->picks + (row + 1) * each; pick++) {
            const Crew *crew = plan->crews + pick->crew;
            activation *to = activation_row(&crew->input, pick->seat - crew->first);
            const activation *from = activation_row(&normed, row);
            for (int64_t chunk = 0; chunk < normed.chunks; chunk++)
                memcpy(to + chunk * crew->input.height * CHUNK, from + chunk * normed.height * CHUNK,
                       CHUNK * sizeof *to);
        }
    }
    const int64_t crews = plan->crew_counts[index], up = ceil_div(plan->widest, PANEL), down = ceil_div(hidden, STRIP);
    FOR_TASKS(me, task, crews * up) {
        const Crew *crew = plan->crews + task / up;
        if (task % up < count_strips(&crew->mlp->gate_up))
            multiply_strip(crew->input, &crew->mlp->gate_up, (Product){.gated = crew->inner}, task % up, 0,
                           crew->input.groups);
    }
    FOR_TASKS(me, task, crews * down) {
        const Crew *crew = plan->crews + task / down;
        const Product out = {.rows = {plan->outputs + crew->first * hidden, hidden, true}};
        multiply_strip(crew->inner, &crew->mlp->down, out, task % down, 0, crew->inner.groups);
    }
    FOR_TASKS(me, row, normed.rows) {
        float *sum = (float *)residual.data + row * residual.stride;
        for (const Pick *pick = plan->picks + row * each; pick < plan->picks + (row + 1) * each; pick++) {
            const float *output = plan->outputs + pick->seat * hidden, share = pick->share;
#pragma omp simd
            for (int64_t column = 0; column < hidden; column++) sum[column] += share * output[column];
        }
    }
}
