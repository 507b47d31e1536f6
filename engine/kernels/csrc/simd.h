// Vectors of eight floats. Only functions marked AVX2 may use more than baseline x86-64, so that
// the module loads on any CPU and can say whether its kernels will run there.
#pragma once

#include <immintrin.h>
#include <string.h>

#include "kernels.h"

#define AVX2 __attribute__((target("avx2,fma,f16c")))
// Callers pass constants for dtypes and tile sizes, and get a loop compiled for just those.
#define INLINE static inline __attribute__((always_inline)) AVX2
#define UNROLL _Pragma("GCC unroll 8")

#define WITH_CONSTANT_DTYPE(dtype, function, ...)            \
    ((dtype) == FLOAT32    ? function(FLOAT32, __VA_ARGS__)  \
     : (dtype) == BFLOAT16 ? function(BFLOAT16, __VA_ARGS__) \
                           : function(FLOAT16, __VA_ARGS__))

typedef __m256 Vec;

INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec load(const float *from) { return _mm256_loadu_ps(from); }
INLINE void store(float *to, Vec x) { _mm256_storeu_ps(to, x); }

INLINE Vec widen(Dtype dtype, const void *from) {
    if (dtype == FLOAT32) return load(from);
    __m128i bits = _mm_loadu_si128(from);
    if (dtype == FLOAT16) return _mm256_cvtph_ps(bits);
    return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

// Reads at most `count` elements. Lanes past them are zero.
INLINE Vec widen_some(Dtype dtype, const void *from, int64_t count) {
    if (count >= LANES) return widen(dtype, from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * dtype_bytes(dtype));
    return widen(dtype, padded);
}

INLINE Vec load_some(const float *from, int64_t count) { return widen_some(FLOAT32, from, count); }

INLINE __m128i round_to_bfloat16(Vec x) {
    __m256i bits = (__m256i)x;
    __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    bits = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    // Rounding could carry a NaN's payload into its sign.
    bits |= (__m256i)_mm256_cmp_ps(x, x, _CMP_UNORD_Q);
    bits = _mm256_srli_epi32(bits, 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

// Writes at most `count` elements, rounded to nearest even.
INLINE void narrow_some(Dtype dtype, void *to, Vec x, int64_t count) {
    if (dtype == FLOAT16) x = (Vec)_mm256_castsi128_si256(_mm256_cvtps_ph(x, 0));
    if (dtype == BFLOAT16) x = (Vec)_mm256_castsi128_si256(round_to_bfloat16(x));
    if (count >= LANES) {
        memcpy(to, &x, LANES * dtype_bytes(dtype));
    } else {
        Vec spilled = x;
        memcpy(to, &spilled, count * dtype_bytes(dtype));
    }
}

INLINE void store_some(float *to, Vec x, int64_t count) { narrow_some(FLOAT32, to, x, count); }

INLINE float lane_sum(Vec x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, 0x4E);
    return x[0] + x[1];
}

INLINE float lane_max(Vec x) {
    x = larger(x, _mm256_permute2f128_ps(x, x, 1));
    x = larger(x, _mm256_permute_ps(x, 0x4E));
    return larger(x, _mm256_permute_ps(x, 0xB1))[0];
}

#define LOG2_E 1.44269504088896341f

// 2 ** x for x <= 0, to a few ulp. It is exactly 1 at 0 and 0 below -126.5, and keeps NaN.
INLINE Vec exp2_negative(Vec x) {
    x = larger(splat(-127), x);
    // Adding 1.5 * 2 ** 23 leaves the nearest integer in the low bits; 127 is the exponent's bias.
    Vec shifted = x + splat(0x1.8p23f + 127);
    Vec fraction = x - (shifted - splat(0x1.8p23f + 127));
    // A least-squares fit of the relative error on [-0.5, 0.5].
    Vec power = fmadd(splat(0.00132186746f), fraction, splat(0.00967170298f));
    power = fmadd(power, fraction, splat(0.0555089302f));
    power = fmadd(power, fraction, splat(0.24022238f));
    power = fmadd(power, fraction, splat(0.693146884f));
    power = fmadd(power, fraction, splat(1));
    return power * (Vec)_mm256_slli_epi32((__m256i)shifted, 23);
}
