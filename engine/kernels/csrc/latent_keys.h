// The products of a token's heads with a block of its keys.
//
// A product is four chains of FMAs, each over every fourth element, added as (0 + 2) + (1 + 3).
// Four elements of a key are so broadcast at once, and as few as LANES heads keep the FMAs busy.
#pragma once

#include "kv.h"
#include "latent_tasks.h"

// Widened keys are tile.h's panels, [panel][key][PANEL], padded with zeros. A spare row keeps the
// panels from sharing sets of the L1 cache.
enum { BLOCK_KEYS = 48, KEY_PANEL_FLOATS = (BLOCK_KEYS + 1) * PANEL };
// Heads go in groups, whose queries and sums stay in L2.
enum { GROUP_HEADS = 64 };

static inline int64_t padded(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

// Its arrays lie in a thread's scratch.
typedef struct {
    const LatentCache *cache;
    const Token *token;
    int64_t heads, score_stride;  // the second is the first, padded to whole vectors
    float *queries, *keys;
    float *scores;  // [key][score_stride]
} Scorer;

int64_t scorer_floats(const LatentCache *cache, int64_t heads);
// For so many of the token's heads, with their queries times `scale`.
Scorer start_scorer(const LatentBatch *batch, const Token *token, int64_t first_head, int64_t heads,
                    float scale, float *scratch);
// Fills `keys` and `scores` for the block from key `first` on, and returns how many keys it has.
// It also begins to fetch the next block.
int64_t score_block(const Scorer *scorer, int64_t first);
