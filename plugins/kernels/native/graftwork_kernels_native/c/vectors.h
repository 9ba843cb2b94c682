// Vectors of floats. All that differs between instruction sets is in this file.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "ops.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#endif

// Constant arguments then select the code, as a template's would.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// It gives `b` if either is NaN.
INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE ivec lane_numbers(void) {
    ivec numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// The address need not be valid.
INLINE void prefetch(const void *base, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2);
}

// For what is read once, and soon. Zen streams fastest if that bypasses its larger caches.
INLINE void prefetch_once(const void *base, int64_t offset) {
#ifdef ZEN
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 0);
#else
    prefetch(base, offset);
#endif
}

// For a loop that waits for another thread.
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#if LANES == 16

INLINE uvec widen_shorts(const void *p) {
    return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}
INLINE ivec widen_bytes(const void *p) { return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
// Bits above the lowest four are left in each lane.
INLINE uvec widen_nibbles(const void *p) {
    __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(p));
    return (uvec)_mm512_mul_epu32(bytes, _mm512_set1_epi64(1 | 1 << 28));
}
INLINE vec look_up(const float *table, uvec nibbles) {
    return _mm512_permutexvar_ps((__m512i)nibbles, _mm512_loadu_ps(table));
}
INLINE void store_shorts(void *p, uvec x) {
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)x));
}
INLINE vec load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    ivec order = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    *low = _mm512_permutex2var_ps(a, (__m512i)order, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(order + LANES / 2), b);
}

#elif LANES == 8

INLINE uvec widen_shorts(const void *p) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE ivec widen_bytes(const void *p) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE uvec widen_nibbles(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return (word + (uvec){0}) >> (uvec)(4 * lane_numbers());
}
INLINE vec look_up(const float *table, uvec nibbles) {
    vec low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)nibbles);
    vec high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)nibbles);
    return _mm256_blendv_ps(low, high, (vec)(nibbles << 28));
}
INLINE void store_shorts(void *p, uvec x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128(p, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}
INLINE vec load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}

#else

typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

INLINE uvec widen_shorts(const void *p) {
    shorts narrow;
    memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(narrow, uvec);
}
INLINE ivec widen_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return (ivec)((word + (uvec){0}) << (uvec){24, 16, 8, 0}) >> 24;
}
INLINE uvec widen_nibbles(const void *p) {
    uint16_t word;
    memcpy(&word, p, sizeof word);
    return (word + (uvec){0}) >> (uvec){0, 4, 8, 12};
}
INLINE vec look_up(const float *table, uvec nibbles) {
    nibbles &= 15;
    return (vec){table[nibbles[0]], table[nibbles[1]], table[nibbles[2]], table[nibbles[3]]};
}
INLINE void store_shorts(void *p, uvec x) {
    shorts narrow = __builtin_convertvector(x, shorts);
    memcpy(p, &narrow, sizeof narrow);
}
INLINE vec load_halves(const void *p) {
    uvec bits = widen_shorts(p), size = (bits & 0x7fff) << 13;
    vec value = choose(size >= 31 << 23, (vec)(size | 255 << 23), (vec)size * 0x1p112f);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
}
INLINE void zip(vec a, vec b, vec *low, vec *high) {
    *low = (vec){a[0], b[0], a[1], b[1]};
    *high = (vec){a[2], b[2], a[3], b[3]};
}

#endif

// Where the processor multiplies bfloat16 itself, a lane may hold a pair of them.
#ifdef __AVX512BF16__
#define HAS_PAIRS true
INLINE vec to_pairs(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
INLINE vec add_pair_products(vec sum, vec a, vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
#define HAS_PAIRS false
INLINE vec to_pairs(vec first, vec second) { __builtin_trap(); }
INLINE vec add_pair_products(vec sum, vec a, vec b) { __builtin_trap(); }
#endif

// Each lane's own two numbers as a pair.
INLINE vec join(vec first, vec second) {
    return (vec)(((uvec)first + 0x8000) >> 16 | (((uvec)second + 0x8000) & 0xffff0000));
}

INLINE vec add_product(bool paired, vec sum, vec a, vec b) {
    return paired ? add_pair_products(sum, a, b) : sum + a * b;
}

INLINE int64_t size_of(int64_t type) { return type == FLOAT32 ? 4 : 2; }
INLINE void *element(int64_t type, const void *base, int64_t index) {
    return (char *)base + index * size_of(type);
}

INLINE vec load(int64_t type, const void *base, int64_t index) {
    if (type == BFLOAT16) return (vec)(widen_shorts(element(BFLOAT16, base, index)) << 16);
    if (type == FLOAT16) return load_halves(element(FLOAT16, base, index));
    vec x;
    memcpy(&x, element(FLOAT32, base, index), sizeof x);
    return x;
}

// Never to FLOAT16.
INLINE void store(int64_t type, void *base, int64_t index, vec x) {
    if (type == FLOAT32) {
        memcpy(element(FLOAT32, base, index), &x, sizeof x);
        return;
    }
#ifdef __AVX512BF16__
    _mm256_storeu_si256(element(BFLOAT16, base, index), (__m256i)_mm512_cvtneps_pbh(x));
#else
    uvec bits = (uvec)choose(x == x, x, splat(NAN));
    store_shorts(element(BFLOAT16, base, index), (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

// These two touch only elements below `end`. The others read as zero.
INLINE vec load_until(int64_t type, const void *base, int64_t index, int64_t end) {
    if (__builtin_expect(index + LANES <= end, 1)) return load(type, base, index);
    if (index >= end) return (vec){0};
    vec padded = {0};
    memcpy(&padded, element(type, base, index), (end - index) * size_of(type));
    return load(type, &padded, 0);
}

INLINE void store_until(int64_t type, void *base, int64_t index, int64_t end, vec x) {
    if (__builtin_expect(index + LANES <= end, 1)) {
        store(type, base, index, x);
        return;
    }
    vec padded;
    store(type, &padded, 0, x);
    memcpy(element(type, base, index), &padded, (end - index) * size_of(type));
}

INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++)
            zip(rows[i], rows[i + LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// Lane `i` is the sum of `rows[i]`. It overwrites them.
INLINE vec sum_each(vec rows[LANES]) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) {
            vec low, high;
            zip(rows[i], rows[i + half], &low, &high);
            rows[i] = low + high;
        }
    }
    return rows[0];
}

INLINE float sum_of(vec x) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec low, high;
        zip(x, x, &low, &high);
        x = low + high;
    }
    return x[0];
}

INLINE float largest_of(vec x) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec low, high;
        zip(x, x, &low, &high);
        x = larger(low, high);
    }
    return x[0];
}
