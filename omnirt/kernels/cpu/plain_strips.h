// Uncompressed weights, which vector tiles read in place.
#pragma once

#include "matrix.h"
#include "vector_tile.h"

enum { SHORT_LEAD = 2048, LONG_STRIP = 128 << 10 }; // In bytes.

static bool start_strips(void) { return true; }

static int64_t measure_strip(const Matrix *matrix, const bf16 *weight, int64_t strip) {
    (void)weight, (void)strip;
    return 2 * panel_size(matrix) * sizeof(bf16);
}

static void pack_strip(const Matrix *matrix, const bf16 *weight, int64_t strip) {
    if (matrix->scales) return;
    for (int64_t panel = 2 * strip; panel < 2 * strip + 2; panel++)
        fill_panel((bf16 *)matrix->panels + panel * panel_size(matrix), matrix, weight, panel, 0, matrix->inputs);
}

static void multiply_strip(Activations x, const Matrix *matrix, Product out, int64_t strip, int64_t first,
                           int64_t end) {
    const int64_t panel = panel_size(matrix), size = matrix->scales ? 1 : sizeof(bf16);
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * STRIP];
    Tile tile = {
        .inputs = x.chunks * CHUNK, .height = x.height, .panel_stride = panel, .sums = sums, .sums_stride = STRIP,
    };
    tile.weights = (char *)matrix->panels + strip * 2 * panel * size;
    // Each group fetches its part of the next strip, so memory is busy for as long as the multipliers are.
    // With hardly any rows there is nothing to overlap, and a long strip would leave the cache before its turn.
    const int64_t bytes = 2 * panel * size;
    tile.ahead = (uintptr_t)tile.weights + (x.rows <= 2 && bytes > LONG_STRIP ? SHORT_LEAD : bytes);
    tile.ahead_step = ceil_div(2 * PANEL * size, end - first);
    for (int64_t group = first; group < end; group++) {
        int rows = min_of(x.height, x.rows - group * x.height);
        tile.x = x.data + group * x.chunks * x.height * CHUNK;
        if (matrix->scales) multiply_int8_tile(&tile, rows, matrix->scales + strip * STRIP);
        else multiply_tile(&tile, rows);
        tile.ahead += x.chunks * CHUNK / 2 * tile.ahead_step;
        store_product(sums, &x, matrix, &out, group, strip);
    }
}
