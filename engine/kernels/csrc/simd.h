// Arithmetic on vectors of LANES floats.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"
#include "lanes.h"

#define UNROLL _Pragma("GCC unroll 16")

#define WITH_CONSTANT_DTYPE(dtype, function, ...)            \
    ((dtype) == FLOAT32    ? function(FLOAT32, __VA_ARGS__)  \
     : (dtype) == BFLOAT16 ? function(BFLOAT16, __VA_ARGS__) \
                           : function(FLOAT16, __VA_ARGS__))

INLINE Vec splat(float x) { return INTRINSIC(set1_ps)(x); }
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return INTRINSIC(max_ps)(a, b); }
INLINE Vec load(const float *from) { return INTRINSIC(loadu_ps)(from); }
INLINE void store(float *to, Vec x) { INTRINSIC(storeu_ps)(to, x); }

// `where` is the result of a comparison.
INLINE Vec choose(Ints where, Vec then, Vec otherwise) {
    return (Vec)((where & (Ints)then) | (~where & (Ints)otherwise));
}

INLINE Vec widen(Dtype dtype, const void *from) {
    if (dtype == FLOAT32) return load(from);
    Halves bits;
    memcpy(&bits, from, sizeof bits);
    if (dtype == FLOAT16) return INTRINSIC(cvtph_ps)(bits);
    return (Vec)((Bits)INTRINSIC(cvtepu16_epi32)(bits) << 16);
}

// Reads at most `count` elements. Lanes past them are zero.
INLINE Vec widen_some(Dtype dtype, const void *from, int64_t count) {
    if (count >= LANES) return widen(dtype, from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * dtype_bytes(dtype));
    return widen(dtype, padded);
}

INLINE Vec load_some(const float *from, int64_t count) { return widen_some(FLOAT32, from, count); }

INLINE Halves round_to_bfloat16(Vec x) {
    Bits bits = (Bits)x;
    bits += (bits >> 16 & 1) + 0x7FFF;
    // Rounding could carry a NaN's payload into its sign.
    bits |= (Bits)(x != x);
    return low_halves(bits >> 16);
}

// Writes at most `count` elements, rounded to nearest even.
INLINE void narrow_some(Dtype dtype, void *to, Vec x, int64_t count) {
    if (dtype == FLOAT32) {
        if (count >= LANES) store(to, x);
        else memcpy(to, (Vec[]){x}, count * sizeof(float));
        return;
    }
    Halves halves = dtype == FLOAT16 ? INTRINSIC(cvtps_ph)(x, 0) : round_to_bfloat16(x);
    if (count >= LANES) memcpy(to, &halves, sizeof halves);
    else memcpy(to, (Halves[]){halves}, count * dtype_bytes(dtype));
}

INLINE void store_some(float *to, Vec x, int64_t count) { narrow_some(FLOAT32, to, x, count); }

INLINE float lane_sum(Vec lanes) {
    __m256 x = sum_to_eight(lanes);
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, 0x4E);
    return x[0] + x[1];
}

INLINE float lane_max(Vec lanes) {
    __m256 x = max_to_eight(lanes);
    x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
    x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4E));
    return _mm256_max_ps(x, _mm256_permute_ps(x, 0xB1))[0];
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
    return power * (Vec)((Bits)shifted << 23);
}

INLINE Vec times_sigmoid(Vec x, Vec z) {
    Vec decay = exp2_negative((Vec)((Bits)z | 0x80000000) * LOG2_E);  // e ** -|z|
    return x * choose(z < 0, decay, splat(1)) / (1 + decay);
}

INLINE float sum_of_squares(const float *x, int64_t size) {
    Vec squares = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        Vec value = load_some(x + i, size - i);
        squares = fmadd(value, value, squares);
    }
    return lane_sum(squares);
}

// RMS norm. `out` may be `x`.
INLINE void normalise(const float *x, const float *weight, float *out, int64_t size, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(x, size) / size + eps);
    for (int64_t i = 0; i < size; i += LANES) {
        Vec scaled = load_some(x + i, size - i) * scale;
        store_some(out + i, scaled * load_some(weight + i, size - i), size - i);
    }
}
