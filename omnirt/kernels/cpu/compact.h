// bfloat16 weights in 12 bits each, losslessly.
//
// A weight's high byte holds its sign and most of its exponent, and within a strip it nearly always has one of 16
// values. So four bits encode it. The few outliers are listed before the strip.
#pragma once

#include "tile.h"

typedef uint8_t bytes __attribute__((vector_size(64)));
typedef uint16_t shorts __attribute__((vector_size(64)));

enum { PIECE = STRIP * CHUNK, RUN = 2 * sizeof(bytes) }; // In weights. A piece is one chunk of one strip.

typedef struct {
    bytes codes, lows[2];
} Run;

typedef uint32_t Outlier; // Its index in the strip's pieces << 8 | its high byte.

static const Outlier LAST_OUTLIER = UINT32_MAX;

// Chooses the most frequent high bytes, and returns the number of outliers. It overwrites `counts`.
static int64_t choose_highs(int64_t counts[256], uint8_t highs[HIGHS]) {
    int64_t outliers = 0;
    for (int code = 0; code < HIGHS; code++) {
        int best = 0;
        for (int high = 1; high < 256; high++)
            if (counts[high] > counts[best]) best = high;
        highs[code] = best;
        counts[best] = -1;
    }
    for (int high = 0; high < 256; high++) outliers += max_of(counts[high], 0);
    return outliers;
}

INLINE bytes narrow(shorts first, shorts second) { return (bytes)_mm512_packus_epi16((__m512i)first, (__m512i)second); }

// Rebuilds 64 weights from their bytes, in the order that `narrow` takes them.
INLINE void interleave(bytes lows, bytes highs, bf16 *to) {
    store_floats((float *)to, (floats)_mm512_unpacklo_epi8((__m512i)lows, (__m512i)highs));
    store_floats((float *)(to + RUN / 4), (floats)_mm512_unpackhi_epi8((__m512i)lows, (__m512i)highs));
}

// Only the low six bits of an index count.
INLINE bytes look_up(bytes table, bytes places) {
    return (bytes)_mm512_permutexvar_epi8((__m512i)places, (__m512i)table);
}

// The inverse of `compact_run`, except for outliers. `highs` is repeated to fill a vector.
INLINE void expand_run(const Run *run, bytes highs, bf16 *to) {
    const bytes codes = run->codes;
    interleave(run->lows[0], look_up(highs, codes), to);
    interleave(run->lows[1], look_up(highs, (bytes)((shorts)codes >> 4)), to + RUN / 2);
}

static Run compact_run(const bf16 *from, const uint8_t highs[HIGHS]) {
    Run run = {0};
    for (int half = 0; half < 2; half++, from += RUN / 2) {
        const shorts first = (shorts)load_words(from), second = (shorts)load_words(from + RUN / 4);
        const bytes high = narrow(first >> 8, second >> 8);
        run.lows[half] = narrow(first & 0xff, second & 0xff);
        for (int code = 1; code < HIGHS; code++)
            run.codes |= (bytes)(high == highs[code]) & (uint8_t)(code << 4 * half);
    }
    return run;
}

INLINE bytes repeat_highs(const uint8_t highs[HIGHS]) {
    return (bytes)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)highs));
}

// Compacts one piece and appends its outliers. Returns the new end of the list.
static Outlier *compact_piece(const bf16 *from, int64_t chunk, const uint8_t highs[HIGHS], Run *to, Outlier *outliers) {
    for (int first = 0; first < PIECE; first += RUN, to++) {
        bf16 back[RUN];
        *to = compact_run(from + first, highs);
        expand_run(to, repeat_highs(highs), back);
        if (!memcmp(back, from + first, sizeof back)) continue;
        for (int at = first; at < first + RUN; at++)
            if (back[at - first] != from[at]) *outliers++ = (chunk * PIECE + at) << 8 | from[at] >> 8;
    }
    return outliers;
}

// Patches the outliers of this piece into it, and returns the first outlier of a later piece.
INLINE const Outlier *restore_outliers(const Outlier *outlier, int64_t chunk, bf16 *piece) {
    for (; *outlier >> 8 < (chunk + 1) * PIECE; outlier++)
        ((uint8_t *)piece)[(*outlier >> 8) % PIECE * 2 + 1] = *outlier;
    return outlier;
}
