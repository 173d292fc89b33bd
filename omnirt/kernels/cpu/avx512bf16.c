// The kernels for AVX-512 with BF16. One instruction multiplies a pair of inputs, so activations are bfloat16.

#include <immintrin.h>

#include "abi.h"

#define LANES 16
#define TILE_ROWS 12  // With both panels: 24 sums, 2 weights and an activation in the 32 registers.
#define STRIP_ROWS 12 // Up to this many rows, the sums of both panels fit at once.
#define PAIR_PARTS 1  // Multiplications that a pair of inputs takes.
#define ZERO_EXTEND(x) _mm512_cvtepu16_epi32((__m256i)(x))
#define SIGN_EXTEND(x) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(x)))

#include "vectors.h"

typedef bf16 activation;

INLINE void store_activations(activation *to, floats x) { store_bf16(to, x); }

INLINE floats load_weights(const bf16 *pairs, int part) {
    (void)part;
    return (floats)load_words(pairs);
}

// Every int8 is exactly a bfloat16.
INLINE floats load_int8_weights(const int8_t *pair, int part) {
    (void)part;
    return (floats)((words)load_int8(pair) >> 16 | (words)load_int8(pair + PANEL));
}

INLINE floats spread_activation(const activation *pair, int part) {
    (void)part;
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return (floats)_mm512_set1_epi32(both);
}

INLINE floats multiply_add(floats sum, floats weights, floats x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)x);
}

#include "kernels.h"
