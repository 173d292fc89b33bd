// A tile that is summed in AMX's registers: 0 to 3 hold sums, 4 and 5 the upper and lower rows, 6 and 7 the panels.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "tile.h"

enum { REGISTER_ROWS = 16, ROW_BYTES = 64 };

static _Thread_local int64_t configured_height; // Zero outside a region, where torch sets the registers as it likes.

// The compiler's AMX intrinsics do not tell it that they touch memory.
INLINE void fence(void) { __asm__ volatile("" ::: "memory"); }

static bool allow_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

static __attribute__((noinline)) void configure_tiles(int64_t height) {
    struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    const uint8_t upper = min_of(height, REGISTER_ROWS), lower = max_of(height - REGISTER_ROWS, 1);
    memcpy(shapes.rows, (uint8_t[]){upper, upper, lower, lower, upper, lower, REGISTER_ROWS, REGISTER_ROWS}, 8);
    for (int at = 0; at < 8; at++) shapes.row_bytes[at] = ROW_BYTES;
    __asm__ volatile("" : : "r"(&shapes) : "memory");
    _tile_loadconfig(&shapes);
    fence();
    configured_height = height;
}

static void end_tiles(void) {
    if (configured_height) _tile_release();
    configured_height = 0;
}

// `tall` says that the tile has lower rows. It is a constant wherever these are inlined.
INLINE void open_sums(const Tile *tile, const bool tall) {
    const int64_t stride = tile->sums_stride * sizeof(float);
    const float *lower = tile->sums + REGISTER_ROWS * tile->sums_stride;
    if (tile->height != configured_height) configure_tiles(tile->height);
    fence();
    if (tile->accumulate) {
        _tile_loadd(0, tile->sums, stride);
        _tile_loadd(1, tile->sums + PANEL, stride);
        if (tall) _tile_loadd(2, lower, stride);
        if (tall) _tile_loadd(3, lower + PANEL, stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        if (tall) _tile_zero(2);
        if (tall) _tile_zero(3);
    }
}

INLINE void multiply_chunk(const activation *x, const bf16 *first, const bf16 *second, const bool tall) {
    if (tall) _tile_stream_loadd(4, x, ROW_BYTES); // Many rows would push the weights out of the L1 cache.
    else _tile_loadd(4, x, ROW_BYTES);
    _tile_loadd(6, first, ROW_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, second, ROW_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    if (!tall) return;
    _tile_stream_loadd(5, x + REGISTER_ROWS * CHUNK, ROW_BYTES);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

INLINE void close_sums(const Tile *tile, const bool tall) {
    const int64_t stride = tile->sums_stride * sizeof(float);
    float *lower = tile->sums + REGISTER_ROWS * tile->sums_stride;
    _tile_stored(0, tile->sums, stride);
    _tile_stored(1, tile->sums + PANEL, stride);
    if (tall) _tile_stored(2, lower, stride);
    if (tall) _tile_stored(3, lower + PANEL, stride);
    fence();
}

INLINE void prefetch_span(uintptr_t from, int64_t bytes) {
    for (uintptr_t line = (from + CACHE_LINE - 1) & -CACHE_LINE; line < from + bytes; line += CACHE_LINE)
        prefetch(line);
}

INLINE void multiply_chunks(const Tile *tile, int64_t chunk_stride, const bool tall) {
    const activation *x = tile->x;
    const bf16 *weights = tile->weights;
    const int64_t stride = tile->panel_stride, x_stride = tile->height * CHUNK, step = CHUNK * tile->ahead_step;
    uintptr_t ahead = tile->ahead;
    open_sums(tile, tall);
    for (int64_t left = tile->inputs / CHUNK; left; left--, x += x_stride, weights += chunk_stride, ahead += step) {
        multiply_chunk(x, weights, weights + stride, tall);
        prefetch_span(ahead, step);
    }
    if (tile->inputs % CHUNK) { // The memory past half a chunk of weights may hold anything.
        _Alignas(CACHE_LINE) bf16 rest[2][CHUNK * PANEL] = {0};
        for (int side = 0; side < 2; side++) memcpy(rest[side], weights + side * stride, sizeof rest[0] / 2);
        __asm__ volatile("" : : "r"(rest) : "memory");
        multiply_chunk(x, rest[0], rest[1], tall);
        fence();
    }
    close_sums(tile, tall);
}

// `chunk_stride` is from one chunk of a panel to the next, in weights.
static __attribute__((noinline)) void multiply_pieces(const Tile *tile, int64_t chunk_stride) {
    if (tile->height > REGISTER_ROWS) multiply_chunks(tile, chunk_stride, true);
    else multiply_chunks(tile, chunk_stride, false);
}

static void multiply_tile(const Tile *tile, int rows) {
    (void)rows; // A change of the registers' height costs more than spare rows do.
    multiply_pieces(tile, CHUNK * PANEL);
}
