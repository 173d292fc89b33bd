// Element-wise arithmetic on vectors of LANES floats, in the compiler's portable vector types.
#pragma once

#include <math.h>
#include <string.h>

#include "abi.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef float quad __attribute__((vector_size(16)));

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE words load_words(const void *from) {
    words x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE floats load_floats(const float *from) { return (floats)load_words(from); }

INLINE void store_floats(float *to, floats x) { memcpy(to, &x, sizeof x); }

INLINE floats load_bf16(const bf16 *from) {
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
    return (floats)((words)ZERO_EXTEND(narrow) << 16);
}

INLINE floats load_int8(const int8_t *from) { return __builtin_convertvector((ints)SIGN_EXTEND(from), floats); }

// All ones in the first `count` lanes.
INLINE ints first_lanes(int64_t count) {
    static const int32_t index[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load_words(index) < (int32_t)count;
}

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

// `b` where either is a NaN.
INLINE floats larger(floats a, floats b) { return LARGER(a, b); }

// To the nearest bfloat16, ties to even. The carry would turn some NaNs into zeros, so NaNs are set apart.
INLINE floats round_to_bf16(floats x) {
    words bits = (words)x;
    return choose(x == x, (floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000), splat(NAN));
}

INLINE void store_bf16(bf16 *to, floats x) {
    halves narrow = __builtin_convertvector((words)round_to_bf16(x) >> 16, halves);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE float sum_lanes(floats x) {
    union { floats whole; quad parts[LANES / 4]; } split = {x};
    quad sum = split.parts[0];
#pragma GCC unroll 4
    for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float max_lanes(floats x) {
    float top = x[0];
    for (int lane = 1; lane < LANES; lane++) top = x[lane] > top ? x[lane] : top;
    return top;
}

// e^x for x <= 0, to a few parts in a million. Tiny results become zero, since subnormals are slow to multiply.
INLINE floats exp_negative(floats x) {
    const float rounder = 0x1.8p23f; // Adding this leaves the nearest integer in the low bits.
    floats shifted = x * (float)M_LOG2E + rounder;
    floats r = x - (shifted - rounder) * (float)M_LN2;
    floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120)))));
    floats power = (floats)(((words)shifted + 127) << 23);
    return (floats)(~(x < -60) & (ints)(series * power));
}

INLINE floats silu(floats x) {
    floats decay = exp_negative((floats)((words)x | 0x80000000));
    return choose(x < 0, x * decay, x) / (1 + decay);
}
