// All that differs between the two widths of vector. Only functions marked SIMD may use more than
// baseline x86-64, so that a module loads on any CPU and can say whether its kernels will run there.
#pragma once

#include <immintrin.h>
#include <stdint.h>

// Callers pass constants for dtypes and tile sizes, and get a loop compiled for just those.
#define INLINE static inline __attribute__((always_inline)) SIMD

#if LANES == 8

#define SIMD __attribute__((target("avx2,fma,f16c")))
#define CPU_IS_SUPPORTED \
    (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c"))
#define INTRINSIC(name) _mm256_##name

typedef __m256 Vec;
typedef __m256i Words;
typedef __m128i Halves;  // 16 bits a lane

#else

#define SIMD __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define CPU_IS_SUPPORTED                                                         \
    (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && \
     __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
#define INTRINSIC(name) _mm512_##name

typedef __m512 Vec;
typedef __m512i Words;
typedef __m256i Halves;

#endif

typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));

#if LANES == 8

INLINE Halves low_halves(Bits x) {
    __m256i whole = (__m256i)x;
    return _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
}

// The lanes' low halves, and then their high ones.
INLINE Words sort_halves(Bits x) {
    __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i sorted = _mm256_shuffle_epi8((__m256i)x, _mm256_broadcastsi128_si256(order));
    return _mm256_permute4x64_epi64(sorted, 0xD8);
}

INLINE Halves half_of(Words x, int half) {
    return half ? _mm256_extracti128_si256(x, 1) : _mm256_castsi256_si128(x);
}

INLINE Words zero_extended(Halves x) { return _mm256_zextsi128_si256(x); }

// a[0], b[0], a[1], b[1] and so on, in two vectors.
INLINE void interleave(Vec a, Vec b, Vec *pairs) {
    Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    pairs[0] = _mm256_permute2f128_ps(low, high, 0x20);
    pairs[1] = _mm256_permute2f128_ps(low, high, 0x31);
}

// 16 bytes of every fourth row.
INLINE Vec load_quarters(const char *const *rows, int64_t offset_bytes) {
    __m256 first = _mm256_castps128_ps256(_mm_loadu_ps((const float *)(rows[0] + offset_bytes)));
    return _mm256_insertf128_ps(first, _mm_loadu_ps((const float *)(rows[4] + offset_bytes)), 1);
}

// The same four floats in every 16 bytes.
INLINE Vec splat_four(const float *from) { return _mm256_broadcast_ps((const __m128 *)from); }

INLINE __m256 sum_to_eight(Vec x) { return x; }
INLINE __m256 max_to_eight(Vec x) { return x; }

#else

INLINE Halves low_halves(Bits x) { return _mm512_cvtepi32_epi16((__m512i)x); }

INLINE Words sort_halves(Bits x) {
    static const int16_t order[] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                    1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return _mm512_permutexvar_epi16(_mm512_loadu_si512(order), (__m512i)x);
}

INLINE Halves half_of(Words x, int half) {
    return half ? _mm512_extracti64x4_epi64(x, 1) : _mm512_castsi512_si256(x);
}

INLINE Words zero_extended(Halves x) { return _mm512_zextsi256_si512(x); }

INLINE void interleave(Vec a, Vec b, Vec *pairs) {
    Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    pairs[0] = _mm512_permutex2var_ps(a, (__m512i)order, b);
    pairs[1] = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
}

INLINE Vec load_quarters(const char *const *rows, int64_t offset_bytes) {
    Vec x = _mm512_castps128_ps512(_mm_loadu_ps((const float *)(rows[0] + offset_bytes)));
    x = _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[4] + offset_bytes)), 1);
    x = _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[8] + offset_bytes)), 2);
    return _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[12] + offset_bytes)), 3);
}

INLINE Vec splat_four(const float *from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }

INLINE __m256 sum_to_eight(Vec x) {
    return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
}

INLINE __m256 max_to_eight(Vec x) {
    return _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
}

#endif
