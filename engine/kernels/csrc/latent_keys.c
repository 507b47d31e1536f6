// Writes the keys of a latent cache, and scores them: see latent_keys.h.
#include "latent_keys.h"

// A tile's sums, and a vector for each of its keys, leave one register for the queries.
enum { CHAINS = 4, TILE_KEYS = LANES == 8 ? 3 : 6 };

static inline char *key_in(const LatentCache *cache, int64_t page, int64_t offset) {
    int64_t key_bytes = cache->dim * dtype_bytes(cache->dtype);
    return cache->memory + page * cache->page_stride_bytes + offset * key_bytes;
}

SIMD Status store_latent(const LatentCache *cache, const float *values, const int64_t *slots,
                         int64_t tokens) {
    for (int64_t i = 0; i < tokens; i++)
        if (slots[i] < 0 || slots[i] >= cache->pages * cache->page_size) return OUT_OF_RANGE;
    for (int64_t i = 0; i < tokens; i++) {
        char *key = key_in(cache, slots[i] / cache->page_size, slots[i] % cache->page_size);
        WITH_CONSTANT_KV_DTYPE(cache->dtype, write_head, key, values + i * cache->dim, cache->dim);
    }
    return OK;
}

static int64_t key_floats(const LatentCache *cache) {
    return ceil_div(cache->dim, PANEL) * KEY_PANEL_FLOATS;
}

int64_t scorer_floats(const LatentCache *cache, int64_t heads) {
    return key_floats(cache) + padded(heads, LANES) * (padded(cache->dim, PANEL) + BLOCK_KEYS);
}

// Packs LANES heads as [dim / 4][4 vectors]. Vector v has four elements of heads v, v + 4 and so
// on, which is the order that sum_chains undoes. Lanes past `heads` repeat the last.
INLINE void pack_queries(const float *queries, int64_t heads, int64_t dim, float scale, float *to) {
    const char *rows[LANES];
    for (int i = 0; i < LANES; i++) rows[i] = (const char *)(queries + least(i, heads - 1) * dim);
    int64_t whole = dim / CHAINS * CHAINS;
    for (int64_t k = 0; k < whole; k += CHAINS)
        UNROLL for (int v = 0; v < CHAINS; v++)
            store(to + (k + v) * LANES, load_quarters(rows + v, k * sizeof(float)) * scale);
    memset(to + whole * LANES, 0, (padded(dim, PANEL) - whole) * sizeof(Vec));
    for (int64_t k = whole; k < dim; k++)
        for (int i = 0; i < LANES; i++)
            to[(whole + i % CHAINS) * LANES + i / CHAINS * CHAINS + k - whole] =
                ((const float *)rows[i])[k] * scale;
}

SIMD Scorer start_scorer(const LatentBatch *batch, const Token *token, int64_t first_head,
                         int64_t heads, float scale, float *scratch) {
    const LatentCache *cache = &batch->cache;
    int64_t dim = cache->dim, depth = padded(dim, PANEL), stride = padded(heads, LANES);
    const float *queries = batch->queries + (token->index * batch->heads + first_head) * dim;
    for (int64_t head = 0; head < heads; head += LANES)
        pack_queries(queries + head * dim, heads - head, dim, scale * kv_scale(cache->dtype),
                     scratch + head * depth);
    float *keys = scratch + stride * depth;
    return (Scorer){cache, token, heads, stride, scratch, keys, keys + key_floats(cache)};
}

// The token's last key is repeated, so that a tile never reads a slot outside the context.
INLINE void find_tile(const Scorer *scorer, int64_t first, const char **keys) {
    const Token *token = scorer->token;
    // Positions fit in 32 bits, which divide faster.
    uint32_t page_size = scorer->cache->page_size;
    for (int i = 0; i < TILE_KEYS; i++) {
        uint32_t key = least(first + i, token->keys - 1);
        uint32_t position = token->positions ? (uint32_t)token->positions[key] : key;
        keys[i] = key_in(scorer->cache, token->pages[position / page_size], position % page_size);
    }
}

INLINE void widen_tile(Dtype dtype, const char *const *keys, int64_t dim, float *to) {
    int64_t k = 0, bytes = dtype_bytes(dtype);
    for (; k + PANEL <= dim; k += PANEL, to += KEY_PANEL_FLOATS)
        UNROLL for (int i = 0; i < 2 * TILE_KEYS; i++)
            store(to + i * LANES, widen_kv(dtype, keys[i / 2] + (k + i % 2 * LANES) * bytes, LANES));
    for (int i = 0; k < dim && i < 2 * TILE_KEYS; i++) {
        int64_t at = least(k + i % 2 * LANES, dim);
        store(to + i * LANES, widen_kv(dtype, keys[i / 2] + at * bytes, dim - at));
    }
}

INLINE Vec sum_chains(const Vec *sums) {
    Vec pairs[2];
    UNROLL for (int i = 0; i < 2; i++)
        pairs[i] = INTRINSIC(shuffle_ps)(sums[2 * i], sums[2 * i + 1], 0x44) +
                   INTRINSIC(shuffle_ps)(sums[2 * i], sums[2 * i + 1], 0xEE);
    return INTRINSIC(shuffle_ps)(pairs[0], pairs[1], 0x88) +
           INTRINSIC(shuffle_ps)(pairs[0], pairs[1], 0xDD);
}

// TILE_KEYS keys by LANES heads. Meanwhile it fetches any keys `ahead`, at the pace of its own.
// Not inlined, to leave the inner loop its registers.
static SIMD __attribute__((noinline)) void score_tile(const Scorer *scorer, int64_t key,
                                                      int64_t head, const char *const *ahead) {
    int64_t panels = ceil_div(scorer->cache->dim, PANEL);
    int64_t step_bytes = PANEL * dtype_bytes(scorer->cache->dtype);
    const float *queries = scorer->queries + head * panels * PANEL;
    const float *keys = scorer->keys + key * PANEL;
    Vec sums[TILE_KEYS][CHAINS];
    UNROLL for (int i = 0; i < TILE_KEYS; i++)
        UNROLL for (int v = 0; v < CHAINS; v++) sums[i][v] = splat(0);

    for (int64_t panel = 0; panel < panels; panel++, keys += KEY_PANEL_FLOATS) {
        for (int64_t at = 0; ahead && at < step_bytes; at += LINE_BYTES)
            UNROLL for (int i = 0; i < TILE_KEYS; i++)
                __builtin_prefetch(ahead[i] + panel * step_bytes + at, 0, 2);
        _Pragma("GCC unroll 1") for (int k = 0; k < PANEL; k += CHAINS) {
            Vec fours[TILE_KEYS];
            UNROLL for (int i = 0; i < TILE_KEYS; i++) fours[i] = splat_four(keys + i * PANEL + k);
            UNROLL for (int v = 0; v < CHAINS; v++, queries += LANES) {
                Vec query = load(queries);
                // Or else the compiler loads it again for each FMA.
                __asm__("" : "+v"(query));
                UNROLL for (int i = 0; i < TILE_KEYS; i++)
                    sums[i][v] = fmadd(fours[i], query, sums[i][v]);
            }
        }
    }
    float *scores = scorer->scores + key * scorer->score_stride + head;
    int64_t stride = scorer->score_stride;
    UNROLL for (int i = 0; i < TILE_KEYS; i++) store(scores + i * stride, sum_chains(sums[i]));
}

SIMD int64_t score_block(const Scorer *scorer, int64_t first) {
    int64_t count = least(BLOCK_KEYS, scorer->token->keys - first);
    for (int64_t key = 0; key < count; key += TILE_KEYS) {
        const char *keys[TILE_KEYS];
        find_tile(scorer, first + key, keys);
        WITH_CONSTANT_KV_DTYPE(scorer->cache->dtype, widen_tile, keys, scorer->cache->dim,
                               scorer->keys + key * PANEL);
        find_tile(scorer, first + key + BLOCK_KEYS, keys);
        score_tile(scorer, key, 0, keys);
    }
    for (int64_t head = LANES; head < scorer->heads; head += LANES)
        for (int64_t key = 0; key < count; key += TILE_KEYS) score_tile(scorer, key, head, NULL);
    return count;
}
