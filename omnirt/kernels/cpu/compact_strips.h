// Weights that are expanded for AMX a piece at a time. A strip is int8, compact, or plain where that is the smaller.
#pragma once

#include <pthread.h>

#include "amx_tile.h"
#include "levels.h"
#include "matrix.h"

enum {
    SLAB = 64, // Pieces that are expanded at once for several groups of rows.
    // In bytes. With one group, a line is fetched from memory and later into the L1 cache, this far ahead of its use.
    FAR_LEAD = 6144,
    NEAR_LEAD = 2048,
    COMPACT_BYTES = PIECE / RUN * sizeof(Run),
    PLAIN_BYTES = PIECE * sizeof(bf16),
};

static bool start_strips(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return allow_tiles() && !pthread_once(&once, name_levels);
}

static void fill_piece(bf16 *to, const Matrix *matrix, const bf16 *weight, int64_t strip, int64_t chunk) {
    memset(to, 0, PLAIN_BYTES);
    for (int side = 0; side < 2; side++)
        fill_panel(to + side * PIECE / 2, matrix, weight, 2 * strip + side, chunk * CHUNK,
                   min_of(CHUNK, matrix->inputs - chunk * CHUNK));
}

static int64_t measure_strip(const Matrix *matrix, const bf16 *weight, int64_t strip) {
    const int64_t chunks = ceil_div(matrix->inputs, CHUNK);
    if (chunks * PIECE >= LAST_OUTLIER >> 8) return chunks * PLAIN_BYTES;
    uint32_t tallies[4][256] = {0}; // Several, so that a count need not wait for the one before it.
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        bf16 piece[PIECE];
        fill_piece(piece, matrix, weight, strip, chunk);
#pragma GCC unroll 4
        for (int at = 0; at < PIECE; at++) tallies[at % 4][piece[at] >> 8]++;
    }
    int64_t counts[256];
    for (int high = 0; high < 256; high++)
        counts[high] = tallies[0][high] + tallies[1][high] + tallies[2][high] + tallies[3][high];
    const int64_t listed = (choose_highs(counts, matrix->strips[strip].highs) + 1) * sizeof(Outlier);
    return min_of(chunks * PLAIN_BYTES, chunks * COMPACT_BYTES + ceil_div(listed, CACHE_LINE) * CACHE_LINE);
}

static void pack_strip(const Matrix *matrix, const bf16 *weight, int64_t strip) {
    const Strip *own = matrix->strips + strip;
    const int64_t chunks = ceil_div(matrix->inputs, CHUNK);
    char *start = (char *)matrix->panels + own->start, *end = (char *)matrix->panels + own[1].start;
    if (matrix->scales) {
        for (char *line = start; line < end; line += sizeof(bytes)) recode_levels((uint8_t *)line);
        return;
    }
    if (end - start == chunks * PLAIN_BYTES) {
        for (int64_t chunk = 0; chunk < chunks; chunk++)
            fill_piece((bf16 *)start + chunk * PIECE, matrix, weight, strip, chunk);
        return;
    }
    Outlier *outliers = (Outlier *)start;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        bf16 piece[PIECE];
        fill_piece(piece, matrix, weight, strip, chunk);
        outliers = compact_piece(piece, chunk, own->highs, (Run *)(end - (chunks - chunk) * COMPACT_BYTES), outliers);
    }
    *outliers = LAST_OUTLIER;
}

// A read cursor in a strip.
typedef struct {
    enum { INT8, COMPACT, PLAIN } kind;
    const char *next;
    int64_t chunk, size; // The size is the whole strip's.
    const Outlier *outlier;
    bytes highs;
} Reader;

INLINE Reader open_strip(const Matrix *matrix, int64_t strip, int64_t chunks) {
    const Strip *own = matrix->strips + strip;
    const char *start = (const char *)matrix->panels + own->start;
    const int64_t size = own[1].start - own->start;
    if (matrix->scales || size == chunks * PLAIN_BYTES)
        return (Reader){.kind = matrix->scales ? INT8 : PLAIN, .next = start, .size = size};
    const char *pieces = start + size - chunks * COMPACT_BYTES;
    return (Reader){COMPACT, pieces, .size = size, .outlier = (const Outlier *)start,
                    .highs = repeat_highs(own->highs)};
}

INLINE void stream(const char *line, int64_t far, int64_t near) {
    prefetch((uintptr_t)line + far);
    __builtin_prefetch((const void *)((uintptr_t)line + near));
}

// With `streams` it also prefetches what follows, at the pace of its reading.
INLINE void expand_piece(Reader *from, bf16 *to, const bool streams) {
    if (from->kind == COMPACT) {
#pragma GCC unroll 8
        for (int at = 0; at < PIECE; at += RUN, from->next += sizeof(Run)) {
#pragma GCC unroll 3
            for (size_t line = 0; streams && line < sizeof(Run); line += CACHE_LINE)
                stream(from->next + line, FAR_LEAD, NEAR_LEAD);
            expand_run((const Run *)from->next, from->highs, to + at);
        }
        from->outlier = restore_outliers(from->outlier, from->chunk++, to);
    } else if (from->kind == INT8) { // Its two panels lie apart.
        const bytes highs = levels.highs, lows = levels.lows;
#pragma GCC unroll 8
        for (int at = 0; at < PIECE / 2; at += CACHE_LINE, from->next += CACHE_LINE) {
#pragma GCC unroll 2
            for (int side = 0; side < 2; side++) {
                const char *line = from->next + side * (from->size >> 1);
                if (streams) stream(line, from->size, NEAR_LEAD / 2);
                expand_levels(*(const bytes *)line, highs, lows, to + side * PIECE / 2 + at);
            }
        }
    } else {
        memcpy(to, from->next, PLAIN_BYTES);
        from->next += PLAIN_BYTES;
    }
}

// A tile whose weights are expanded as it goes. Unless it is `alone`, all stay in `pieces` for the other tiles.
// It multiplies one piece behind, since a register's load waits for the stores that it reads.
INLINE void expand_and_multiply(Reader *from, bf16 (*pieces)[PIECE], const Tile *tile, const bool alone,
                                const bool tall) {
    const int64_t chunks = tile->inputs / CHUNK, mask = alone ? 1 : -1, step = CHUNK * tile->ahead_step;
    open_sums(tile, tall);
    for (int64_t at = -1; at < chunks; at++) {
        if (at + 1 < chunks) expand_piece(from, pieces[(at + 1) & mask], alone);
        fence();
        if (at < 0) continue;
        multiply_chunk(tile->x + at * tile->height * CHUNK, pieces[at & mask], pieces[at & mask] + PIECE / 2, tall);
        if (!alone) prefetch_span(tile->ahead + at * step, step);
    }
    close_sums(tile, tall);
}

static void multiply_strip(Activations x, const Matrix *matrix, Product out, int64_t strip, int64_t first,
                           int64_t end) {
    _Alignas(CACHE_LINE) bf16 pieces[SLAB][PIECE];
    _Alignas(CACHE_LINE) float sums[BAND_GROUPS][TILE_ROWS * STRIP];
    Reader from = open_strip(matrix, strip, x.chunks);
    const int64_t groups = end - first;
    Tile tile = {.height = x.height, .weights = pieces, .panel_stride = PIECE / 2, .sums_stride = STRIP};
    // Each group fetches its part of the next slab, so memory is busy for as long as the multipliers are.
    tile.ahead = (uintptr_t)from.next + min_of(from.size, from.size / x.chunks * SLAB);
    tile.ahead_step = ceil_div(from.size, groups * x.chunks * CHUNK);
    for (int64_t chunk = 0; chunk < x.chunks; chunk += SLAB) {
        tile.inputs = min_of(SLAB, x.chunks - chunk) * CHUNK;
        tile.accumulate = chunk > 0;
        for (int64_t group = first; group < end; group++, tile.ahead += tile.inputs * tile.ahead_step) {
            tile.x = x.data + (group * x.chunks + chunk) * x.height * CHUNK;
            tile.sums = sums[group - first];
            if (group > first) multiply_pieces(&tile, PIECE);
            else if (x.height <= REGISTER_ROWS) expand_and_multiply(&from, pieces, &tile, true, false);
            else if (groups == 1) expand_and_multiply(&from, pieces, &tile, true, true);
            else expand_and_multiply(&from, pieces, &tile, false, true);
            if (chunk + SLAB < x.chunks) continue;
            if (matrix->scales) scale_sums(tile.sums, x.height, matrix->scales + strip * STRIP, 0.5);
            store_product(tile.sums, &x, matrix, &out, group, strip);
        }
    }
}
