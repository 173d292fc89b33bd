// The kernels for AVX-512 with BF16.

#define CHUNK 16       // Inputs of a row that lie side by side.
#define TILE_ROWS 12   // With both panels: 24 sums, 2 weights and an activation in the 32 registers.
#define STRIP_ROWS 12  // Up to this many rows, the sums of both panels fit at once.
#define BAND_GROUPS 12 // The tiles of a task: few enough rows to stay in cache from one strip to the next.
#define PAIR_PARTS 1   // Multiplications that a pair of inputs takes.

#include "avx512.h"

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

#include "plain_strips.h"

#include "kernels.h"
