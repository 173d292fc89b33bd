// An encoding of int8 weights that expands to bfloat16 by two lookups, which takes half the time of converting them.
//
// A code stands for twice its level. Its top bit is the sign, the next is the first bit of the fraction, and the other
// six index a table. The levels from 2 to 127 take 63 of those indices. The last index is for 0 and 1: there the second
// bit is the exponent's first, which turns 0.0 into 2.0.
#pragma once

#include "compact.h"

enum { SIGN = 0x80, SECOND = 0x40 };

typedef struct {
    bytes highs, lows;  // By table index.
    uint8_t codes[256]; // By level, as a byte.
} Levels;

static Levels levels;

static void name_levels(void) {
    Levels found = {.codes = {[1] = SECOND, [(uint8_t)-1] = SIGN | SECOND}};
    for (int level = 2, name = 0; level < 128; level++) {
        const bf16 bits = ((words)splat(2 * level))[0] >> 16;
        if (bits & SECOND) {
            found.codes[level] = found.codes[level - (1 << (30 - __builtin_clz(level)))] | SECOND;
        } else {
            found.codes[level] = ++name;
            found.highs[name] = bits >> 8;
            found.lows[name] = bits | SECOND;
        }
        found.codes[(uint8_t)-level] = found.codes[level] | SIGN;
    }
    levels = found;
}

// In place, from [4 inputs][PANEL] to the order in which `expand_levels` interleaves.
static void recode_levels(uint8_t *line) {
    uint8_t codes[sizeof(bytes)];
    for (size_t at = 0; at < sizeof codes; at++) {
        const int input = at / 8 % 2 * 2 + at % 2, output = at / 16 * 4 + at % 8 / 2;
        codes[at] = levels.codes[line[input * PANEL + output]];
    }
    memcpy(line, codes, sizeof codes);
}

INLINE void expand_levels(bytes codes, bytes highs, bytes lows, bf16 *to) {
    const bytes high = look_up(highs, codes) | (codes & (SIGN | SECOND));
    interleave(look_up(lows, codes) & (codes | (uint8_t)~SECOND), high, to);
}
