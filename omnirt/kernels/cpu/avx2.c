// The kernels for AVX2 with FMA. Weights widen to float32 in registers, so activations stay in float32.

#include <immintrin.h>

#include "abi.h"

#define LANES 8
#define CHUNK 16       // Inputs of a row that lie side by side.
#define BAND_GROUPS 24 // The tiles of a task: few enough rows to stay in cache from one strip to the next.
#define TILE_ROWS 6    // With one panel: 12 sums, 2 weights, an activation and a mask fill the 16 registers.
#define STRIP_ROWS 2   // Up to this many rows, the sums of both panels fit at once.
#define PAIR_PARTS 2   // Multiplications that a pair of inputs takes.
#define LARGER _mm256_max_ps
#define ZERO_EXTEND(x) _mm256_cvtepu16_epi32((__m128i)(x))
#define SIGN_EXTEND(x) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(x)))

#include "vectors.h"

typedef float activation;

INLINE void store_activations(activation *to, floats x) { store_floats(to, x); }

INLINE floats load_weights(const bf16 *pairs, int part) {
    words both = load_words(pairs);
    return (floats)(part ? both & 0xffff0000 : both << 16);
}

INLINE floats load_int8_weights(const int8_t *pair, int part) { return load_int8(pair + part * PANEL); }

INLINE floats spread_activation(const activation *pair, int part) { return _mm256_set1_ps(pair[part]); }

INLINE floats multiply_add(floats sum, floats weights, floats x) { return _mm256_fmadd_ps(weights, x, sum); }

#include "plain_strips.h"

#include "kernels.h"
