// Matrices in torch's layout (`Rows`) and in the tiles' (`Activations`), and the ops that go row by row.
#pragma once

#include <stdlib.h>

#include "team.h"
#include "vectors.h"

typedef struct {
    void *data;
    int64_t stride; // In elements.
    bool wide;      // float32 rather than bfloat16.
} Rows;

// The left side of a product, as [groups][chunks][height][CHUNK]: a tile reads one group from end to end.
typedef struct {
    activation *data;
    int64_t rows, groups, height, chunks;
} Activations;

static void *allocate(int64_t bytes) { return aligned_alloc(CACHE_LINE, (bytes / CACHE_LINE + 1) * CACHE_LINE); }

INLINE int64_t padded(int64_t width) { return ceil_div(width, CHUNK) * CHUNK; }

// Groups are of even height, because a last group of one or two rows would leave the multipliers idle.
INLINE Activations shape_activations(int64_t rows, int64_t width) {
    Activations x = {.rows = rows, .groups = ceil_div(rows, TILE_ROWS), .chunks = ceil_div(width, CHUNK)};
    x.height = ceil_div(rows, x.groups);
    return x;
}

// A chunk may be wider than the panels that fill it, and its end must then not hold a NaN.
static void clear_padding(Activations x, int64_t width) {
    const int64_t chunk = x.height * CHUNK;
    if (ceil_div(width, PANEL) * PANEL == x.chunks * CHUNK) return;
    for (int64_t group = 1; group <= x.groups; group++)
        memset(x.data + (group * x.chunks - 1) * chunk, 0, chunk * sizeof(activation));
}

static Activations allocate_activations(int64_t rows, int64_t width) {
    Activations x = shape_activations(rows, width);
    x.data = allocate(x.groups * x.chunks * x.height * CHUNK * sizeof(activation));
    if (x.data) clear_padding(x, width);
    return x;
}

INLINE activation *activation_row(const Activations *x, int64_t row) {
    return x->data + (row / x->height * x->chunks * x->height + row % x->height) * CHUNK;
}

// How far a column lies from the start of its row.
INLINE int64_t activation_column(int64_t height, uint64_t column) {
    return column / CHUNK * height * CHUNK + column % CHUNK;
}

// A vector from a row that ends at `width`, with zeros past the end.
INLINE floats read_row(Rows x, int64_t row, int64_t column, int64_t width) {
    int64_t at = row * x.stride + column, left = width - column;
    if (left >= LANES) return x.wide ? load_floats((float *)x.data + at) : load_bf16((bf16 *)x.data + at);
    words part = {0};
    for (int lane = 0; lane < left; lane++)
        part[lane] = x.wide ? ((uint32_t *)x.data)[at + lane] : (uint32_t)((bf16 *)x.data)[at + lane] << 16;
    return (floats)part;
}

INLINE void write_row(Rows x, int64_t row, int64_t column, int64_t width, floats value) {
    int64_t at = row * x.stride + column, left = width - column;
    if (left >= LANES) {
        x.wide ? store_floats((float *)x.data + at, value) : store_bf16((bf16 *)x.data + at, value);
    } else if (x.wide) {
        for (int lane = 0; lane < left; lane++) ((float *)x.data)[at + lane] = value[lane];
    } else {
        words rounded = (words)round_to_bf16(value) >> 16;
        for (int lane = 0; lane < left; lane++) ((bf16 *)x.data)[at + lane] = rounded[lane];
    }
}

INLINE floats read_weight(const bf16 *weight, int64_t column, int64_t width) {
    return read_row((Rows){(void *)weight, 0, false}, 0, column, width);
}

static float inverse_rms(Rows x, int64_t row, int64_t width, float eps) {
    floats squares = {0};
    for (int64_t column = 0; column < width; column += LANES) {
        floats value = read_row(x, row, column, width);
        squares += value * value;
    }
    return 1 / sqrtf(sum_lanes(squares) / width + eps);
}

// `out` may be `x`. A bfloat16 row is rounded before its weight is applied, as the reference does.
static void normalize_row(Rows x, Rows out, int64_t row, int64_t width, const bf16 *weight, float eps) {
    float scale = inverse_rms(x, row, width, eps);
    for (int64_t column = 0; column < width; column += LANES) {
        floats value = read_row(x, row, column, width) * scale;
        if (!x.wide) value = round_to_bf16(value);
        write_row(out, row, column, width, value * read_weight(weight, column, width));
    }
}

// A phase that lays rows out for a product, through an RMSNorm unless `norm` is null.
static void gather_activations(Member *me, Rows x, int64_t width, const bf16 *norm, float eps, Activations out) {
    FOR_TASKS(me, group, out.groups) {
        for (int64_t row = group * out.height; row < min_of(out.rows, (group + 1) * out.height); row++) {
            activation *to = activation_row(&out, row);
            float scale = norm ? inverse_rms(x, row, width, eps) : 1;
            for (int64_t column = 0; column < out.chunks * CHUNK; column += LANES) {
                floats value = read_row(x, row, column, width);
                if (norm) value = value * scale * read_weight(norm, column, width);
                store_activations(to + activation_column(out.height, column), value);
            }
        }
    }
}
