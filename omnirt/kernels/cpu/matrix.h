// Packed weights, and their product with activations. plain_strips.h or compact_strips.h knows how a strip is stored.
#pragma once

#include "tile.h"

// Where a product goes: into `gated` for a gated matrix, else into `rows`.
typedef struct {
    Rows rows;
    bool add;
    Activations gated;
} Product;

// Called once, first. Returns false if the system refuses what the tiles need.
static bool start_strips(void);

// Returns the bytes that the strip will take.
static int64_t measure_strip(const Matrix *matrix, const bf16 *weight, int64_t strip);

// Writes the strip into zeroed memory, after all are measured. int8 levels are already in place, and may be recoded.
static void pack_strip(const Matrix *matrix, const bf16 *weight, int64_t strip);

// One strip times the groups of rows from `first` to `end`, which are at most BAND_GROUPS.
static void multiply_strip(Activations x, const Matrix *matrix, Product out, int64_t strip, int64_t first, int64_t end);

INLINE int64_t count_strips(const Matrix *matrix) { return ceil_div(matrix->outputs, matrix->gated ? PANEL : STRIP); }

INLINE int64_t panel_size(const Matrix *matrix) {
    return ceil_div(matrix->inputs, WIDEST_CHUNK) * WIDEST_CHUNK * PANEL;
}

// Lays out some inputs of a zeroed panel, from `weight` of [outputs, inputs]; if gated, [2 * outputs, inputs].
INLINE void fill_panel(bf16 *to, const Matrix *matrix, const bf16 *weight, int64_t panel, int64_t start,
                       int64_t count) {
    int64_t first = (matrix->gated ? panel / 2 : panel) * PANEL;
    const int64_t outputs = min_of(PANEL, matrix->outputs - first);
    if (matrix->gated && panel % 2) first += matrix->outputs;
    for (int64_t output = 0; output < outputs; output++) {
        const bf16 *from = weight + (first + output) * matrix->inputs + start;
        int64_t input = 0;
        for (; input + 1 < count; input += 2) memcpy(to + input * PANEL + 2 * output, from + input, 2 * sizeof(bf16));
        if (input < count) to[input * PANEL + 2 * output] = from[input];
    }
}

static void store_swiglu(const float *sums, Activations out, int64_t group, int rows, int64_t strip) {
    activation *to = out.data + group * out.chunks * out.height * CHUNK + activation_column(out.height, strip * PANEL);
    for (int row = 0; row < rows; row++, sums += STRIP, to += CHUNK)
        for (int lane = 0; lane < PANEL; lane += LANES)
            store_activations(to + lane, silu(load_floats(sums + lane)) * load_floats(sums + PANEL + lane));
}

static void store_sums(const float *sums, const Matrix *matrix, const Product *out, int64_t first, int rows,
                       int64_t strip) {
    const Rows to = out->rows;
    const int64_t outputs = matrix->outputs;
    for (int64_t row = first; row < first + rows; row++, sums += STRIP) {
        for (int lane = 0; lane < STRIP; lane += LANES) {
            int64_t column = strip * STRIP + lane;
            floats value = load_floats(sums + lane);
            if (matrix->bias) value += load_floats(matrix->bias + column);
            if (out->add) value += read_row(to, row, column, outputs);
            write_row(to, row, column, outputs, value);
        }
    }
}

// `sums` is one group of `x` times one strip.
INLINE void store_product(const float *sums, const Activations *x, const Matrix *matrix, const Product *out,
                          int64_t group, int64_t strip) {
    const int rows = min_of(x->height, x->rows - group * x->height);
    if (matrix->gated) store_swiglu(sums, out->gated, group, rows, strip);
    else store_sums(sums, matrix, out, group * x->height, rows, strip);
}

// A phase whose tasks are one strip times one band of rows.
static void multiply(Member *me, Activations x, const Matrix *matrix, Product out) {
    const int64_t strips = count_strips(matrix), bands = ceil_div(x.groups, BAND_GROUPS);
    FOR_TASKS(me, task, bands * strips) {
        int64_t band = task / strips;
        multiply_strip(x, matrix, out, task % strips, x.groups * band / bands, x.groups * (band + 1) / bands);
    }
}
