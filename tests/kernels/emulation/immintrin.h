// Stands in for the compiler's header, so that avx512bf16.c builds and runs on a processor with AVX2 alone.
// These are the only intrinsics that it uses; the rest is in portable vector types.
#pragma once

#include <stdint.h>

typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));

typedef int8_t __m128i __attribute__((vector_size(16), aligned(1)));

static __m128i _mm_loadu_si128(const __m128i *from) { return *from; }

static __m512i _mm512_cvtepi8_epi32(__m128i x) { return __builtin_convertvector(x, __m512i); }

static __m512i _mm512_cvtepu16_epi32(__m256i x) { return __builtin_convertvector(x, __m512i); }

static __attribute__((noinline)) __m512i _mm512_set1_epi32(int32_t x) { return (__m512i){0} + x; }

// VDPBF16PS adds the product of each lane's upper halves, then that of its lower halves. Both products are exact.
static __attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    sum += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return sum + (__m512)(a << 16) * (__m512)(b << 16);
}
