// Quantised weights: how they lie in memory, and how a vector of them becomes floats.
//
// A weight is rebuilt exactly as QuantizedWeight.dequantize gives it, and then enters the chain of
// FMAs that tile.h describes. So a product has the bits of one with the dequantised matrix.
#pragma once

#include "simd.h"

// A strip is two panels, and is read from start to end. Each group of inputs has its columns'
// scales, then their zeros if the matrix has any, and then a step for each byte of a row's codes.
enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, STRIP_PANELS = STRIP / PANEL };
enum { INT4_MIDDLE = 8, CODES_AHEAD_BYTES = 4096 };

static inline int64_t step_depth(Kind kind) { return kind == FP8 ? 1 : 2; }

static inline int64_t header_bytes(const Matrix *matrix) {
    return STRIP * (dtype_bytes(matrix->dtype) + matrix->quantization.has_zeros);
}

static inline int64_t group_bytes(const Matrix *matrix) {
    const Quantization *quantization = &matrix->quantization;
    return header_bytes(matrix) + quantization->group_size / step_depth(quantization->kind) * STRIP;
}

static inline int64_t strip_bytes(const Matrix *matrix) {
    const Quantization *quantization = &matrix->quantization;
    return ceil_div(matrix->in_size, quantization->group_size) * header_bytes(matrix) +
           matrix->in_size / step_depth(quantization->kind) * STRIP;
}

static inline int64_t strip_count(const Matrix *matrix) {
    return ceil_div(panel_count(matrix), STRIP_PANELS);
}

// Where a step keeps a column: in the lane that it will have as a float.
static inline int64_t step_position(Kind kind, int64_t column) {
    int64_t vector = column / LANES, lane = column % LANES;
    return kind == FP8 ? vector / 2 * PANEL + lane * 2 + vector % 2 : lane * STRIP_VECTORS + vector;
}

// A zero times a 16-bit scale is exact, so one FMA applies both. A wider scale takes two steps.
typedef enum { FROM_FP8, FROM_MXFP4, FROM_INT4, FROM_INT4_WIDE_SCALES } Decoding;

#define WITH_CONSTANT_DECODING(matrix, function, ...)                              \
    ((matrix)->quantization.kind == FP8     ? function(FROM_FP8, __VA_ARGS__)      \
     : (matrix)->quantization.kind == MXFP4 ? function(FROM_MXFP4, __VA_ARGS__)    \
     : (matrix)->dtype != FLOAT32           ? function(FROM_INT4, __VA_ARGS__)     \
                                            : function(FROM_INT4_WIDE_SCALES, __VA_ARGS__))

typedef struct {
    Vec scales[STRIP_VECTORS], offsets[STRIP_VECTORS];
} GroupScales;

typedef int16_t Shorts __attribute__((vector_size(sizeof(Halves))));

// A lane's bytes belong to the four vectors in turn, and these read the low four bits of one byte.
// int4_values gives a multiple of int4_unit, a power of two, if that saves it a shift.
#if LANES == 8

INLINE float int4_unit(int byte) { return 1 << 8 * byte; }

INLINE Vec int4_values(Bits codes, int byte) {
    return _mm256_cvtepi32_ps((__m256i)(codes & 15 << 8 * byte));
}

INLINE Vec mxfp4_values(Bits codes, int byte) {
    codes >>= 8 * byte;
    // A lookup takes three bits. They follow the sign into the word too, so the table undoes them.
    Bits table = (Bits)(Vec){0, 0.5, 1, 1.5, 2, 3, 4, 6} ^ (Bits){0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return (Vec)((Bits)_mm256_permutevar8x32_ps((Vec)table, (__m256i)codes) ^ codes << 28);
}

INLINE Vec widen_bytes(const char *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}

#else

INLINE float int4_unit(int byte __attribute__((unused))) { return 1; }

INLINE Vec int4_values(Bits codes, int byte) {
    Vec table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps((__m512i)(codes >> 8 * byte), table);
}

INLINE Vec mxfp4_values(Bits codes, int byte) {
    Vec table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)(codes >> 8 * byte), table);
}

INLINE Vec widen_bytes(const char *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from)));
}

#endif

INLINE GroupScales read_typed_header(Dtype dtype, Decoding decoding, bool has_zeros,
                                     const char *header) {
    GroupScales group;
    const char *zeros = header + STRIP * dtype_bytes(dtype);
    UNROLL for (int i = 0; i < STRIP_VECTORS; i++) {
        Vec scale = widen(dtype, header + i * LANES * dtype_bytes(dtype));
        Vec zero = has_zeros ? widen_bytes(zeros + i * LANES) : splat(INT4_MIDDLE);
        // FP8's bits are read as float16's, whose exponent has a bias that is larger by 8.
        float unit = decoding == FROM_FP8 ? 0x1p-8f : decoding == FROM_MXFP4 ? 1 : int4_unit(i);
        group.scales[i] = scale * (1 / unit);
        if (decoding == FROM_INT4) group.offsets[i] = -zero * scale;
        else group.offsets[i] = -zero * unit;
    }
    return group;
}

INLINE GroupScales read_header(Decoding decoding, const Matrix *matrix, const char *header) {
    bool has_zeros = matrix->quantization.has_zeros;
    return WITH_CONSTANT_DTYPE(matrix->dtype, read_typed_header, decoding, has_zeros, header);
}

INLINE void fetch_ahead(const char *at) { __builtin_prefetch(at + CODES_AHEAD_BYTES, 0, 2); }

INLINE const char *skip_header(const Matrix *matrix, const char *at) {
    for (int64_t i = 0; i < header_bytes(matrix); i += LINE_BYTES) fetch_ahead(at + i);
    return at + header_bytes(matrix);
}

// One of a strip's vectors, at input `k` of the step.
INLINE Vec decode(Decoding decoding, const GroupScales *group, const char *step, int k,
                  int vector) {
    Vec scale = group->scales[vector], offset = group->offsets[vector];
    if (decoding == FROM_FP8) {
        Shorts pairs;
        memcpy(&pairs, step + vector / 2 * sizeof pairs, sizeof pairs);
        // The sign stays, and the rest moves down to leave the exponent's fifth bit clear.
        Shorts halves = (vector % 2 ? pairs : pairs << 8) >> 1 & (int16_t)0xBF80;
        return INTRINSIC(cvtph_ps)((Halves)halves) * scale;
    }
    Bits codes = (Bits)load((const float *)step) >> 4 * k;
    if (decoding == FROM_MXFP4) return mxfp4_values(codes, vector) * scale;
    if (decoding == FROM_INT4) return fmadd(int4_values(codes, vector), scale, offset);
    return (int4_values(codes, vector) + offset) * scale;
}

// `rows` is at most PAIRED_ROWS, and `sums` is [rows][STRIP].
void multiply_strip(const Matrix *matrix, int64_t strip, const float *x, int64_t rows, float *sums);

// `depth` inputs from `first` on, as float32 panels of that depth. Both are whole steps.
void dequantize_strip(const Matrix *matrix, int64_t strip, int64_t first, int64_t depth,
                      float *panels);
