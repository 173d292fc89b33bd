// Stands in for the compiler's header, so that avx512bf16.c and amx.c build and run on a processor with AVX2 alone.
// These are the only intrinsics that they use; the rest is in portable vector types.
#pragma once

#include <assert.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

typedef int8_t __m128i __attribute__((vector_size(16), aligned(1)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));
typedef uint8_t emulated_bytes __attribute__((vector_size(64)));
typedef uint16_t emulated_shorts __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline, unused, optimize("O2")))
#define EACH_BYTE for (int n = 0; n < 64; n++)
#define BYTE(x, n) ((emulated_bytes)(x))[n]

EMULATED __m128i _mm_loadu_si128(const __m128i *from) { return *from; }

EMULATED __m512i _mm512_cvtepi8_epi32(__m128i x) { return __builtin_convertvector(x, __m512i); }

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i x) { return __builtin_convertvector(x, __m512i); }

EMULATED __m512i _mm512_set1_epi32(int32_t x) { return (__m512i){0} + x; }

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) { return (__m512)(((a > b) & (__m512i)a) | (~(a > b) & (__m512i)b)); }

// To the nearest even. Subnormals become zeros, and NaNs quiet.
EMULATED __m256bh _mm512_cvtneps_pbh(__m512 x) {
    __m256bh out;
    for (int n = 0; n < 16; n++) {
        uint32_t bits = ((__m512bh)x)[n];
        if (x[n] != x[n]) bits |= 0x400000;
        else if (bits & 0x7f800000) bits += 0x7fff + (bits >> 16 & 1);
        else bits &= 0x80000000;
        out[n] = bits >> 16;
    }
    return out;
}

// VDPBF16PS adds the product of each lane's upper halves, then that of its lower halves. Both products are exact.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    sum += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return sum + (__m512)(a << 16) * (__m512)(b << 16);
}

EMULATED __m512i _mm512_broadcast_i32x4(__m128i x) {
    emulated_bytes out;
    EACH_BYTE out[n] = x[n % 16];
    return (__m512i)out;
}

EMULATED __m512i _mm512_permutexvar_epi8(__m512i places, __m512i table) {
    emulated_bytes out;
    EACH_BYTE out[n] = BYTE(table, BYTE(places, n) % 64);
    return (__m512i)out;
}

// These three work within each 16 bytes.
EMULATED __m512i _mm512_packus_epi16(__m512i a, __m512i b) {
    emulated_bytes out;
    EACH_BYTE {
        int16_t wide = ((emulated_shorts)(n & 8 ? b : a))[n / 16 * 8 + n % 8];
        out[n] = wide < 0 ? 0 : wide > 255 ? 255 : wide;
    }
    return (__m512i)out;
}

EMULATED __m512i emulated_unpack(__m512i a, __m512i b, int half) {
    emulated_shorts out;
    for (int n = 0; n < 32; n++) out[n] = BYTE(a, n / 8 * 16 + half + n % 8) | BYTE(b, n / 8 * 16 + half + n % 8) << 8;
    return (__m512i)out;
}

#define _mm512_unpacklo_epi8(a, b) emulated_unpack(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) emulated_unpack(a, b, 8)

// AMX, with rows of 64 bytes. A register that has not been configured, or whose shape does not fit, is a fault.
static _Thread_local struct {
    uint8_t rows[8];
    __m512bh data[8][16];
} emulated_tiles;

#define syscall(...) 0

EMULATED void _tile_release(void) { memset(&emulated_tiles, 0, sizeof emulated_tiles); }

EMULATED void _tile_loadconfig(const void *shapes) {
    _tile_release();
    memcpy(emulated_tiles.rows, (const char *)shapes + 48, 8);
}

EMULATED void _tile_zero(int tile) { memset(emulated_tiles.data[tile], 0, sizeof emulated_tiles.data[tile]); }

EMULATED void _tile_loadd(int tile, const void *from, int64_t stride) {
    assert(emulated_tiles.rows[tile]);
    for (int row = 0; row < emulated_tiles.rows[tile]; row++)
        memcpy(&emulated_tiles.data[tile][row], (const char *)from + row * stride, 64);
}

#define _tile_stream_loadd _tile_loadd

EMULATED void _tile_stored(int tile, void *to, int64_t stride) {
    for (int row = 0; row < emulated_tiles.rows[tile]; row++)
        memcpy((char *)to + row * stride, &emulated_tiles.data[tile][row], 64);
}

EMULATED void _tile_dpbf16ps(int sums, int left, int right) {
    assert(emulated_tiles.rows[sums] == emulated_tiles.rows[left] && emulated_tiles.rows[right] == 16);
    for (int row = 0; row < emulated_tiles.rows[sums]; row++) {
        __m512 sum = {0};
        for (int pair = 0; pair < 16; pair++) {
            __m512bh x = (__m512bh){0} + emulated_tiles.data[left][row][pair];
            sum = _mm512_dpbf16_ps(sum, x, emulated_tiles.data[right][pair]);
        }
        emulated_tiles.data[sums][row] = (__m512bh)((__m512)emulated_tiles.data[sums][row] + sum);
    }
}
