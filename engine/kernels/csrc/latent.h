// Latent attention and its indexer, as in latent.py.
//
// A token has heads enough to fill the vectors and to pay for widening its keys. So each token is
// worked on alone, in a prompt as in decoding, and nothing else in its batch can touch its bits.
#pragma once

#include "kernels.h"

// [page][token][dim]
typedef struct {
    char *memory;
    Dtype dtype;
    int64_t pages, page_stride_bytes, page_size, dim;
} LatentCache;

// A batch's queries, and where their keys are.
typedef struct {
    LatentCache cache;
    const float *queries;  // [token][head][dim]
    int64_t tokens, heads;
    const int32_t *row_starts, *context_tokens, *page_tables;
    int64_t rows, table_pages;
} LatentBatch;

typedef struct {
    LatentBatch batch;
    const float *weights;  // [token][head]
    int32_t *selected;     // [token][count]
    int64_t count;
} Selection;

typedef struct {
    LatentBatch batch;
    const int32_t *selected;  // NULL, or [token][count]
    int64_t count, value_dim;
    float scale;
    float *out;
} LatentAttention;

Status store_latent(const LatentCache *cache, const float *values, const int64_t *slots,
                    int64_t tokens);
Status select_keys(Team *team, const Selection *call);
Status attend_latent(Team *team, const LatentAttention *call);
