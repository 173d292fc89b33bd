// What the two paths with AVX-512 share. Their multipliers take a pair of inputs at once, so activations are bfloat16.
#pragma once

#include <immintrin.h>

#define LANES 16
#define LARGER _mm512_max_ps
#define ZERO_EXTEND(x) _mm512_cvtepu16_epi32((__m256i)(x))
#define SIGN_EXTEND(x) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(x)))

#include "vectors.h"

typedef bf16 activation;

// This rounding takes subnormals to zero, as the multipliers would.
INLINE void store_activations(activation *to, floats x) {
    __m256bh narrow = _mm512_cvtneps_pbh(x);
    memcpy(to, &narrow, sizeof narrow);
}
