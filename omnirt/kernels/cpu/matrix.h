// Packed weights, and their product with activations.
#pragma once

#include "tile.h"

enum { SHORT_LEAD = 2048, LONG_STRIP = 128 << 10 }; // In bytes.
enum { BAND_GROUPS = 144 / TILE_ROWS }; // A task's rows: few enough to stay in cache from one strip to the next.

// Where a product goes: into `gated` for a gated matrix, else into `rows`.
typedef struct {
    Rows rows;
    bool add;
    Activations gated;
} Product;

INLINE int64_t count_strips(const Matrix *matrix) { return ceil_div(matrix->outputs, matrix->gated ? PANEL : STRIP); }

INLINE int64_t panel_size(const Matrix *matrix) { return ceil_div(matrix->inputs, CHUNK) * CHUNK * PANEL; }

// Fills one panel, which starts as zeros, from `weight` of [outputs, inputs]; if gated, [2 * outputs, inputs].
static void pack_panel(const Matrix *matrix, const bf16 *weight, int64_t panel) {
    int64_t inputs = matrix->inputs, first = (matrix->gated ? panel / 2 : panel) * PANEL;
    int64_t outputs = least(PANEL, matrix->outputs - first);
    bf16 *to = (bf16 *)matrix->panels + panel * panel_size(matrix);
    if (matrix->gated && panel % 2) first += matrix->outputs;
    for (int64_t output = 0; output < outputs; output++) {
        const bf16 *from = weight + (first + output) * inputs;
        int64_t input = 0;
        for (; input + 1 < inputs; input += 2) memcpy(to + input * PANEL + 2 * output, from + input, 2 * sizeof(bf16));
        if (input < inputs) to[input * PANEL + 2 * output] = from[input];
    }
}

static void store_swiglu(const float *sums, Activations out, int64_t group, int rows, int64_t strip) {
    activation *to = out.data + (group * out.chunks + strip) * out.height * CHUNK;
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

// One strip times the groups of rows from `first` to `end`.
INLINE void multiply_strip(Activations x, const Matrix *matrix, Product out, int64_t strip, int64_t first,
                           int64_t end) {
    const int64_t panel = panel_size(matrix), size = matrix->scales ? 1 : sizeof(bf16);
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * STRIP];
    Tile tile = {.chunks = x.chunks, .height = x.height, .panel_stride = panel, .sums = sums, .sums_stride = STRIP};
    tile.weights = (char *)matrix->panels + strip * 2 * panel * size;
    // Each group fetches its part of the next strip, so memory is busy for as long as the multipliers are.
    // With hardly any rows there is nothing to overlap, and a long strip would leave the cache before its turn.
    const int64_t bytes = 2 * panel * size;
    tile.ahead = (uintptr_t)tile.weights + (x.rows <= 2 && bytes > LONG_STRIP ? SHORT_LEAD : bytes);
    tile.ahead_step = ceil_div(2 * PANEL * size, end - first);
    for (int64_t group = first; group < end; group++) {
        int rows = least(x.height, x.rows - group * x.height);
        tile.x = x.data + group * x.chunks * x.height * CHUNK;
        if (matrix->scales) multiply_int8_tile(&tile, rows, matrix->scales + strip * STRIP);
        else multiply_tile(&tile, rows);
        tile.ahead += x.chunks * CHUNK / 2 * tile.ahead_step;
        if (matrix->gated) store_swiglu(sums, out.gated, group, rows, strip);
        else store_sums(sums, matrix, &out, group * x.height, rows, strip);
    }
}

// A phase whose tasks are one strip times one band of rows.
static void multiply(Member *me, Activations x, const Matrix *matrix, Product out) {
    const int64_t strips = count_strips(matrix), bands = ceil_div(x.groups, BAND_GROUPS);
    FOR_TASKS(me, task, bands * strips) {
        int64_t band = task / strips;
        multiply_strip(x, matrix, out, task % strips, x.groups * band / bands, x.groups * (band + 1) / bands);
    }
}
