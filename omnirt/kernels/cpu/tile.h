// The inner step of every product: up to TILE_ROWS rows times one strip. vector_tile.h or amx_tile.h does it.
//
// Each sum takes its inputs in order whatever the tile's height, so a row's result does not depend on its neighbours.
#pragma once

#include "rows.h"

enum { PAIR_BYTES = PANEL * 2 * sizeof(bf16) };

typedef struct {
    const activation *x;    // [chunks][height][CHUNK], with zeros to the end of the last chunk
    int64_t inputs, height; // `inputs` is a multiple of PANEL.
    const void *weights;
    int64_t panel_stride; // From the first panel of the strip to the second, in weights.
    float *sums;          // [height][STRIP]
    int64_t sums_stride;
    bool accumulate;
    // A strip that is needed soon. For each pair of inputs, `ahead_step` more bytes are prefetched for each panel.
    uintptr_t ahead;
    int64_t ahead_step;
} Tile;

// Prefetches past the L1 cache, which allows fewer loads in flight and so reads memory more slowly.
INLINE void prefetch(uintptr_t line) { __builtin_prefetch((const void *)line, 0, 1); }

// Applies the scales of int8 weights. `sums` is [rows][STRIP].
INLINE void scale_sums(float *sums, int rows, const float *scales, float factor) {
    for (; rows--; sums += STRIP)
        for (int lane = 0; lane < STRIP; lane += LANES)
            store_floats(sums + lane, factor * load_floats(sums + lane) * load_floats(scales + lane));
}

// Only the first `rows` rows of the sums are valid.
static void multiply_tile(const Tile *tile, int rows);

// Each thread calls this after its last tile of a region.
static void end_tiles(void);
