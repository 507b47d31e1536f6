// Reads and writes a pool's elements, which unlike other arrays may be FP8 (e4m3).
//
// Few CPUs convert FP8, but all of ours convert float16. Moved one bit down, an FP8's exponent and
// mantissa are those of a float16 that is 256 times smaller, subnormals included. Readers leave it
// that small, and make up for it in the scales of the queries and of the result.
#pragma once

#include "tile.h"

#define WITH_CONSTANT_KV_DTYPE(dtype, function, ...)   \
    ((dtype) == FLOAT8 ? function(FLOAT8, __VA_ARGS__) \
                       : WITH_CONSTANT_DTYPE(dtype, function, __VA_ARGS__))

// What is read must be multiplied by this.
static inline float kv_scale(Dtype dtype) { return dtype == FLOAT8 ? 256 : 1; }

typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef int16_t Shorts __attribute__((vector_size(sizeof(Halves))));

// Widens the even bytes of the first half, its odd bytes, and then those of the second half.
INLINE void widen_fp8(Words bytes, int halves, Vec *out) {
    // Both extend the sign to the top two bits, of which the mask keeps one.
    Words even = INTRINSIC(maddubs_epi16)(INTRINSIC(set1_epi16)(128), bytes);
    Words odd = INTRINSIC(srai_epi16)(bytes, 1), mask = INTRINSIC(set1_epi16)((int16_t)0xBF80);
    UNROLL for (int i = 0; i < 2 * halves; i++)
        out[i] = INTRINSIC(cvtph_ps)(half_of((i % 2 ? odd : even) & mask, i / 2));
}

// Reads at most `count` elements. Lanes past them are zero.
INLINE Vec widen_kv(Dtype dtype, const void *from, int64_t count) {
    if (dtype != FLOAT8) return widen_some(dtype, from, count);
    Bytes bytes = {0};
    if (count >= LANES) memcpy(&bytes, from, LANES);
    else memcpy(&bytes, from, count);
    Vec widened[2];
    widen_fp8(zero_extended((Halves)__builtin_convertvector(bytes, Shorts)), 1, widened);
    return widened[0];
}

// Which of a panel's elements `widen_kv_panel` puts in a column.
static inline int64_t kv_panel_position(Dtype dtype, int64_t column) {
    return panel_position(dtype == FLOAT8 ? BFLOAT16 : dtype, column);
}

INLINE void widen_kv_panel(Dtype dtype, const char *from, Vec *low, Vec *high) {
    if (dtype != FLOAT8) return widen_panel_row(dtype, from, low, high);
    Halves bytes;
    Vec widened[2];
    memcpy(&bytes, from, sizeof bytes);
    widen_fp8(zero_extended(bytes), 1, widened);
    *low = widened[0], *high = widened[1];
}

// Gives a vector for each of the elements in the lanes' 32 bits.
INLINE void widen_kv_words(Dtype dtype, Bits words, Vec *columns) {
    if (dtype == FLOAT32) {
        columns[0] = (Vec)words;
    } else if (dtype == BFLOAT16) {
        columns[0] = (Vec)(words << 16);
        columns[1] = (Vec)(words & 0xFFFF0000);
    } else if (dtype == FLOAT16) {
        UNROLL for (int i = 0; i < 2; i++)
            columns[i] = INTRINSIC(cvtph_ps)(half_of(sort_halves(words), i));
    } else {
        widen_fp8(sort_halves(words), 2, columns);
    }
}

enum { TRANSPOSED_BYTES = 16, TRANSPOSED_WORDS = TRANSPOSED_BYTES / 4 };

// Reads TRANSPOSED_BYTES of each of LANES rows, and gives a vector for each column of 32 bits.
INLINE void transpose_words(const char *const *rows, int64_t offset_bytes, Bits *words) {
    Vec quarters[4], pairs[4];
    UNROLL for (int i = 0; i < 4; i++) quarters[i] = load_quarters(rows + i, offset_bytes);
    UNROLL for (int i = 0; i < 4; i += 2) {
        pairs[i] = INTRINSIC(shuffle_ps)(quarters[i], quarters[i + 1], 0x44);
        pairs[i + 1] = INTRINSIC(shuffle_ps)(quarters[i], quarters[i + 1], 0xEE);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        Vec low = pairs[i / 2], high = pairs[i / 2 + 2];
        words[i] = (Bits)(i % 2 ? INTRINSIC(shuffle_ps)(low, high, 0xDD)
                                : INTRINSIC(shuffle_ps)(low, high, 0x88));
    }
}

// Writes at most `count` elements, rounded to nearest even. FP8 saturates, and a NaN does too.
INLINE void narrow_kv(Dtype dtype, void *to, Vec x, int64_t count) {
    if (dtype != FLOAT8) return narrow_some(dtype, to, x, count);
    Vec size = (Vec)((Bits)x & 0x7FFFFFFF);
    size = choose(size < 448, size, splat(448));
    Bits bits = (Bits)size;
    // Twenty bits of the mantissa go, and the exponent's bias falls from 127 to 7.
    Bits normal = ((bits + (bits >> 20 & 1) + 0x7FFFF) >> 20) - (120 << 3);
    // The last bit of 2 ** 14 is worth the least subnormal.
    Bits subnormal = (Bits)(size + 0x1p14f) & 0xF;
    Bits codes = (Bits)choose(size < 0x1p-6f, (Vec)subnormal, (Vec)normal) | ((Bits)x >> 24 & 0x80);
    Bytes bytes = __builtin_convertvector((Shorts)low_halves(codes), Bytes);
    if (count >= LANES) memcpy(to, &bytes, LANES);
    else memcpy(to, (Bytes[]){bytes}, count);
}

INLINE void write_head(Dtype dtype, char *to, const float *head, int64_t dim) {
    for (int64_t i = 0; i < dim; i += LANES)
        narrow_kv(dtype, to + i * dtype_bytes(dtype), load_some(head + i, dim - i), dim - i);
}
