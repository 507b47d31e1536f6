// The two ways to read a strip of quantised weights: into a few rows' sums, or out as floats.
#include "codes.h"

#include "tile.h"

INLINE int inputs_a_step(Decoding decoding) { return decoding == FROM_FP8 ? 1 : 2; }

INLINE void multiply_codes(Decoding decoding, int rows, const Matrix *matrix, const char *at,
                           const float *x, float *out) {
    Vec sums[TILE_ROWS][STRIP_VECTORS];
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++) sums[row][i] = splat(0);

    int64_t size = matrix->in_size, group_size = matrix->quantization.group_size;
    for (const float *end = x + size; x < end;) {
        GroupScales group = read_header(decoding, matrix, at);
        at = skip_header(matrix, at);
        const float *group_end = x + least(group_size, end - x);
        for (; x < group_end; x += inputs_a_step(decoding), at += STRIP) {
            fetch_ahead(at);
            UNROLL for (int k = 0; k < inputs_a_step(decoding); k++)
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++) {
                    Vec weight = decode(decoding, &group, at, k, i);
                    UNROLL for (int row = 0; row < rows; row++)
                        sums[row][i] = fmadd(splat(x[row * size + k]), weight, sums[row][i]);
                }
        }
    }

    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
            store(out + row * STRIP + i * LANES, sums[row][i]);
}

INLINE void multiply_code_rows(Decoding decoding, int64_t rows, const Matrix *matrix,
                               const char *at, const float *x, float *sums) {
    if (rows == 1) multiply_codes(decoding, 1, matrix, at, x, sums);
    else if (rows == 2 || PAIRED_ROWS == 2) multiply_codes(decoding, 2, matrix, at, x, sums);
    else if (rows == 3) multiply_codes(decoding, 3, matrix, at, x, sums);
    else if (rows == 4) multiply_codes(decoding, 4, matrix, at, x, sums);
    else if (rows == 5) multiply_codes(decoding, 5, matrix, at, x, sums);
    else multiply_codes(decoding, 6, matrix, at, x, sums);
}

SIMD void multiply_strip(const Matrix *matrix, int64_t strip, const float *x, int64_t rows,
                         float *sums) {
    const char *at = matrix->panels + strip * strip_bytes(matrix);
    WITH_CONSTANT_DECODING(matrix, multiply_code_rows, rows, matrix, at, x, sums);
}

INLINE void dequantize_codes(Decoding decoding, const Matrix *matrix, const char *strip,
                             int64_t first, int64_t depth, float *out) {
    int64_t group_size = matrix->quantization.group_size, skipped = first % group_size;
    const char *at = strip + first / group_size * group_bytes(matrix);
    for (const float *end = out + depth * PANEL; out < end; skipped = 0) {
        GroupScales group = read_header(decoding, matrix, at);
        at = skip_header(matrix, at) + skipped / inputs_a_step(decoding) * STRIP;
        const float *group_end = out + least((group_size - skipped) * PANEL, end - out);
        for (; out < group_end; out += inputs_a_step(decoding) * PANEL, at += STRIP) {
            fetch_ahead(at);
            // Or each store would be followed by another load.
            char step[STRIP];
            memcpy(step, at, STRIP);
            UNROLL for (int k = 0; k < inputs_a_step(decoding); k++)
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
                    store(out + (i / 2 * depth + k) * PANEL + i % 2 * LANES,
                          decode(decoding, &group, step, k, i));
        }
    }
}

SIMD void dequantize_strip(const Matrix *matrix, int64_t strip, int64_t first, int64_t depth,
                           float *panels) {
    const char *at = matrix->panels + strip * strip_bytes(matrix);
    WITH_CONSTANT_DECODING(matrix, dequantize_codes, matrix, at, first, depth, panels);
}
