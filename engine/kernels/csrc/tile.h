// The inner loop of every matrix product: a few rows times a panel, summed in registers.
//
// Each sum is one chain of FMAs in order of depth, whatever the tile's shape. That is why a
// token's result depends neither on its batch nor on how the work is shared out.
#pragma once

#include "simd.h"

// A panel's twelve sums, two weights, one factor and bfloat16's mask fill AVX2's sixteen registers,
// which so hold two panels' sums for only two rows. AVX-512 has room for both panels. More rows
// would share one set of the L1 cache wherever they lie a multiple of 4 KiB apart.
enum { TILE_ROWS = 6, TILE_PANELS = 2, PAIRED_ROWS = LANES == 8 ? 2 : TILE_ROWS };

typedef struct {
    const float *x;  // x[row * row_stride + k * depth_stride]
    int64_t row_stride, depth_stride, depth;
    const char *panel;  // [depth][PANEL]
    int64_t panel_stride_bytes;
    float *sums;  // sums[row * sums_stride + panel * PANEL + column]
    int64_t sums_stride;
    bool resume;  // add to `sums`, instead of starting from zero
    // With `prefetch`, step k asks for panel + ahead_bytes + k * ahead_step_bytes.
    int64_t ahead_bytes, ahead_step_bytes;
} Tile;

// Where a panel keeps a column. Interleaved bfloat16 widens with one instruction a vector.
static inline int64_t panel_position(Dtype dtype, int64_t column) {
    return dtype == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

INLINE void widen_panel_row(Dtype dtype, const char *from, Vec *low, Vec *high) {
    if (dtype == BFLOAT16) {
        Bits pairs = (Bits)load((const float *)from);
        *low = (Vec)(pairs << 16);
        *high = (Vec)(pairs & 0xFFFF0000);
    } else {
        *low = widen(dtype, from);
        *high = widen(dtype, from + LANES * dtype_bytes(dtype));
    }
}

INLINE void multiply_tile(Dtype dtype, int rows, int panels, bool prefetch, const Tile *tile) {
    Vec sums[TILE_ROWS][2 * TILE_PANELS];
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int i = 0; i < 2 * panels; i++)
            sums[row][i] =
                tile->resume ? load(tile->sums + row * tile->sums_stride + i * LANES) : splat(0);

    const float *x = tile->x;
    const char *weights = tile->panel, *ahead = weights + tile->ahead_bytes;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < tile->depth; k++) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            Vec low, high;
            widen_panel_row(dtype, weights + panel * tile->panel_stride_bytes, &low, &high);
            if (prefetch) __builtin_prefetch(ahead + panel * tile->panel_stride_bytes, 0, 2);
            UNROLL for (int row = 0; row < rows; row++) {
                Vec factor = splat(x[row * tile->row_stride]);
                sums[row][2 * panel] = fmadd(factor, low, sums[row][2 * panel]);
                sums[row][2 * panel + 1] = fmadd(factor, high, sums[row][2 * panel + 1]);
            }
        }
        x += tile->depth_stride;
        weights += PANEL * dtype_bytes(dtype);
        ahead += tile->ahead_step_bytes;
    }

    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int i = 0; i < 2 * panels; i++)
            store(tile->sums + row * tile->sums_stride + i * LANES, sums[row][i]);
}

// How many of the rows that are left to take. A last tile of one or two rows would wait on the
// latency of its FMAs.
static inline int64_t next_tile_rows(int64_t rows) {
    return rows == TILE_ROWS + 1 || rows == TILE_ROWS + 2 ? 4 : least(rows, TILE_ROWS);
}

// 1 to `most_rows` rows.
INLINE void multiply_rows(Dtype dtype, int64_t rows, int most_rows, int panels, bool prefetch,
                          const Tile *tile) {
    if (rows == 1) multiply_tile(dtype, 1, panels, prefetch, tile);
    else if (rows == 2 || most_rows == 2) multiply_tile(dtype, 2, panels, prefetch, tile);
    else if (rows == 3) multiply_tile(dtype, 3, panels, prefetch, tile);
    else if (rows == 4) multiply_tile(dtype, 4, panels, prefetch, tile);
    else if (rows == 5) multiply_tile(dtype, 5, panels, prefetch, tile);
    else multiply_tile(dtype, 6, panels, prefetch, tile);
}
