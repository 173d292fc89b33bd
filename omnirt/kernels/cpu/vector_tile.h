// A tile that is summed in vector registers.
#pragma once

#include "tile.h"

enum { PANEL_VECTORS = PANEL / LANES };

// `size`, a weight's bytes, `rows` and `panels` are constants wherever this is inlined, so that the loops unroll and
// the sums stay in registers.
INLINE void multiply_panels(const Tile *tile, const int size, const int rows, const int first_panel, const int panels) {
    const int vectors = panels * PANEL_VECTORS;
    const int64_t stride = tile->panel_stride * size, x_stride = tile->height * CHUNK, step = tile->ahead_step;
    const activation *x = tile->x;
    const int8_t *weights = (const int8_t *)tile->weights + first_panel * stride;
    uintptr_t ahead = tile->ahead + first_panel * stride;
    float *out = tile->sums + first_panel * PANEL;

    floats sums[TILE_ROWS][2 * PANEL_VECTORS];
#pragma GCC unroll 16
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++)
            sums[row][v] = tile->accumulate ? load_floats(out + row * tile->sums_stride + v * LANES) : splat(0);

    for (int64_t left = tile->inputs / CHUNK; left; left--, x += x_stride, weights += CHUNK * PANEL * size) {
        // Hiding the sum keeps the compiler from giving each unrolled load an index register of its own.
        const int8_t *panel[] = {weights, weights + stride};
        if (panels == 2) __asm__("" : "+r"(panel[1]));
#pragma GCC unroll 8
        for (int pair = 0; pair < CHUNK / 2; pair++, ahead += step) {
            if (size == sizeof(bf16) || pair % 2 == 0) {
                prefetch(ahead);
                if (panels == 2) prefetch(ahead + stride);
            }
#pragma GCC unroll 2
            for (int part = 0; part < PAIR_PARTS; part++) {
                floats w[2 * PANEL_VECTORS];
#pragma GCC unroll 4
                for (int v = 0; v < vectors; v++) {
                    const int8_t *pairs = panel[v / PANEL_VECTORS] + 2 * pair * PANEL * size;
                    const int lane = v % PANEL_VECTORS * LANES;
                    w[v] = size == 1 ? load_int8_weights(pairs + lane, part)
                                     : load_weights((const bf16 *)pairs + 2 * lane, part);
                }
#pragma GCC unroll 16
                for (int row = 0; row < rows; row++) {
                    floats value = spread_activation(x + row * CHUNK + 2 * pair, part);
#pragma GCC unroll 4
                    for (int v = 0; v < vectors; v++) sums[row][v] = multiply_add(sums[row][v], w[v], value);
                }
                // Loading the weights again is cheaper than the spills that keeping them would cause.
                __asm__ volatile("" ::: "memory");
            }
        }
    }

#pragma GCC unroll 16
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) store_floats(out + row * tile->sums_stride + v * LANES, sums[row][v]);
}

INLINE void multiply_rows(const Tile *tile, const int size, const int rows) {
    if (rows <= STRIP_ROWS) {
        multiply_panels(tile, size, rows, 0, 2);
    } else {
#pragma GCC unroll 1
        for (int panel = 0; panel < 2; panel++) multiply_panels(tile, size, rows, panel, 1);
    }
}

INLINE void multiply_any_rows(const Tile *tile, const int size, int rows) {
#define HEIGHT(n) case n: multiply_rows(tile, size, n); break;
    switch (rows) {
        HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
#if TILE_ROWS == 12
        HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
#endif
    }
#undef HEIGHT
}

static __attribute__((noinline)) void multiply_tile(const Tile *tile, int rows) {
    multiply_any_rows(tile, sizeof(bf16), rows);
}

static __attribute__((noinline)) void multiply_int8_tile(const Tile *tile, int rows, const float *scales) {
    multiply_any_rows(tile, 1, rows);
    scale_sums(tile->sums, rows, scales, 1);
}

static void end_tiles(void) {}
