// Attention for a row of many tokens, which arithmetic limits.
//
// Each lane holds one query. Both products are then the tile of tile.h, for any head_dim, and the
// softmax never sums across lanes.
#include "attention.h"

enum { CHUNK_PANELS = CHUNK_QUERIES / PANEL };

typedef struct {
    Vec peak[2], total[2];
    Vec (*sums)[2];  // [dim]
} Softmax;

typedef struct {
    Softmax earlier, split;  // of the splits that have ended, and of the present one
    union {
        int32_t positions[PANEL];  // ascending; unused lanes repeat the last query
        Ints position_halves[2];
    };
    Ints window_starts[2];
    float *queries;  // [dim][PANEL]
} QueryPanel;

// A query's share of the scratch: itself, and the sums of two softmaxes.
enum { QUERY_ARRAYS = 3 };

int64_t chunk_scratch_floats(int64_t head_dim) {
    return (QUERY_ARRAYS * CHUNK_QUERIES + 2 * BLOCK_TOKENS) * head_dim;
}

INLINE void start_panel(const Head *head, int64_t first_query, float *scratch, QueryPanel *panel) {
    int64_t dim = head->pool->head_dim;
    float scale = score_scale(head->pool);
    Vec(*sums)[2] = (Vec(*)[2])(scratch + dim * PANEL);
    *panel = (QueryPanel){
        .earlier = {.total = {splat(1), splat(1)}, .sums = sums},
        .split = {.peak = {splat(NO_PEAK), splat(NO_PEAK)}, .sums = sums + dim},
        .queries = scratch,
    };
    memset(sums, 0, 2 * dim * sizeof *sums);
    for (int lane = 0; lane < PANEL; lane++) {
        int64_t query = least(first_query + lane, query_count(head) - 1);
        const float *from = head->queries + query_offset(head, query);
        panel->earlier.peak[lane / LANES][lane % LANES] = sink_score(head, query % head->group);
        panel->positions[lane] = query_position(head, query);
        panel->window_starts[lane / LANES][lane % LANES] =
            window_start(head, panel->positions[lane]);
        for (int64_t i = 0; i < dim; i++) scratch[i * PANEL + lane] = from[i] * scale;
    }
}

INLINE void end_split(QueryPanel *panel, int64_t dim) {
    Softmax *earlier = &panel->earlier, *split = &panel->split;
    UNROLL for (int half = 0; half < 2; half++) {
        Merge merge = plan_merge(earlier->peak[half], split->peak[half]);
        earlier->peak[half] = merge.peak;
        earlier->total[half] = merged(merge, earlier->total[half], split->total[half]);
        split->peak[half] = splat(NO_PEAK);
        split->total[half] = splat(0);
        for (int64_t i = 0; i < dim; i++) {
            earlier->sums[i][half] = merged(merge, earlier->sums[i][half], split->sums[i][half]);
            split->sums[i][half] = splat(0);
        }
    }
}

INLINE void finish_panel(const Head *head, int64_t first_query, const QueryPanel *panel) {
    const float *sums = (const float *)panel->earlier.sums;
    for (int lane = 0; lane < least(PANEL, query_count(head) - first_query); lane++) {
        float *to = head->out + query_offset(head, first_query + lane);
        float total = panel->earlier.total[lane / LANES][lane % LANES];
        float scale = kv_scale(head->pool->dtype) / total;
        for (int64_t i = 0; i < head->pool->head_dim; i++) to[i] = sums[i * PANEL + lane] * scale;
    }
}

INLINE void widen_head(Dtype dtype, const char *from, float *to, int64_t dim) {
    int64_t i = 0, bytes = dtype_bytes(dtype);
    for (; i + LANES <= dim; i += LANES) store(to + i, widen_kv(dtype, from + i * bytes, LANES));
    if (i < dim) store_some(to + i, widen_kv(dtype, from + i * bytes, dim - i), dim - i);
}

INLINE void widen_block(Dtype dtype, const Head *head, int64_t first, int64_t tokens, float *keys,
                        float *values) {
    const char *found[BLOCK_TOKENS];
    find_keys(head, first, tokens, found);
    int64_t dim = head->pool->head_dim, value_offset = value_offset_bytes(head->pool);
    for (int64_t i = 0; i < tokens; i++) {
        widen_head(dtype, found[i], keys + i * dim, dim);
        widen_head(dtype, found[i] + value_offset, values + i * dim, dim);
    }
}

INLINE void add_key_bias(Dtype dtype, const Head *head, int64_t first, int64_t tokens,
                         float *keys) {
    const char *from = key_bias_at(head, first);
    for (int64_t i = 0, end = tokens * head->pool->head_dim; i < end; i += LANES) {
        Vec bias = widen_some(dtype, from + i * dtype_bytes(dtype), end - i);
        store_some(keys + i, biased_key(head, load_some(keys + i, end - i), bias), end - i);
    }
}

// sums[rows][PANEL] gets x times the panel. Not inlined, to leave the inner loop its registers.
static SIMD __attribute__((noinline)) void multiply(int64_t rows, const Tile *whole) {
    Tile tile = *whole;
    tile.sums_stride = PANEL;
    while (rows) {
        int64_t taken = next_tile_rows(rows);
        multiply_rows(FLOAT32, taken, TILE_ROWS, 1, false, &tile);
        tile.x += taken * tile.row_stride;
        tile.sums += taken * PANEL;
        rows -= taken;
    }
}

// The lanes whose queries see the key.
INLINE Ints seeing(const QueryPanel *panel, int half, int32_t key) {
    return (panel->window_starts[half] <= key) & (panel->position_halves[half] >= key);
}

typedef struct {
    int64_t first_key;
    const float *keys, *values;  // [token][dim]
    Vec scores[BLOCK_TOKENS][2];
} Block;

INLINE void mask(const QueryPanel *panel, Block *block, int64_t start, int64_t end) {
    for (int64_t token = start; token < end; token++)
        UNROLL for (int half = 0; half < 2; half++) {
            Ints seen = seeing(panel, half, block->first_key + token);
            block->scores[token][half] = choose(seen, block->scores[token][half], splat(-INFINITY));
        }
}

// Turns scores into weights, and rescales what earlier blocks left to the new peak.
INLINE void weigh(Softmax *split, int64_t dim, int64_t tokens, Vec scores[][2]) {
    Vec peak[2] = {split->peak[0], split->peak[1]}, total[2] = {0}, decay[2];
    for (int64_t i = 0; i < tokens; i++)
        UNROLL for (int half = 0; half < 2; half++)
            peak[half] = larger(peak[half], scores[i][half]);
    for (int64_t i = 0; i < tokens; i++)
        UNROLL for (int half = 0; half < 2; half++)
            total[half] += scores[i][half] = exp2_negative(scores[i][half] - peak[half]);
    UNROLL for (int half = 0; half < 2; half++) {
        decay[half] = exp2_negative(split->peak[half] - peak[half]);
        split->total[half] = fmadd(split->total[half], decay[half], total[half]);
        split->peak[half] = peak[half];
    }
    Vec(*sums)[2] = split->sums;
    for (int64_t i = 0; i < dim; i++)
        UNROLL for (int half = 0; half < 2; half++) sums[i][half] *= decay[half];
}

// A weight of zero does not hide a value that has overflowed, since 0 * inf is NaN. One request's
// later token would then spoil the pages of a prefix that others share.
INLINE void add_masked_values(const Head *head, QueryPanel *panel, const Block *block,
                              int64_t start, int64_t end) {
    int64_t dim = head->pool->head_dim;
    Vec(*sums)[2] = panel->split.sums;
    for (int64_t token = start; token < end; token++)
        UNROLL for (int half = 0; half < 2; half++) {
            Ints seen = seeing(panel, half, block->first_key + token);
            Vec weights = block->scores[token][half];
            const float *value = block->values + token * dim;
            for (int64_t i = 0; i < dim; i++)
                sums[i][half] = fmadd((Vec)(seen & (Ints)splat(value[i])), weights, sums[i][half]);
        }
}

INLINE void attend_block(const Head *head, QueryPanel *panel, Block *block, int64_t end_key) {
    int64_t dim = head->pool->head_dim, first = block->first_key;
    int64_t earliest = panel->positions[0], latest = panel->positions[PANEL - 1];
    int64_t tokens = least(end_key, latest + 1) - first;
    if (tokens <= 0 || end_key <= window_start(head, earliest)) return;
    // Every query sees the tokens between these two.
    int64_t start = least(most(window_start(head, latest) - first, 0), tokens);
    int64_t end = least(most(earliest + 1 - first, start), tokens);

    multiply(tokens, &(Tile){.x = block->keys, .row_stride = dim, .depth_stride = 1, .depth = dim,
                             .panel = (char *)panel->queries, .sums = (float *)block->scores});
    if (head->softcap) cap_scores(head->softcap, (float *)block->scores, tokens * PANEL);
    mask(panel, block, 0, start);
    mask(panel, block, end, tokens);
    weigh(&panel->split, dim, tokens, block->scores);
    add_masked_values(head, panel, block, 0, start);
    multiply(dim, &(Tile){.x = block->values + start * dim, .row_stride = 1, .depth_stride = dim,
                          .depth = end - start, .panel = (char *)(block->scores + start),
                          .sums = (float *)panel->split.sums, .resume = true});
    add_masked_values(head, panel, block, end, tokens);
}

SIMD void attend_chunk(const Head *head, int64_t first_query, float *scratch) {
    int64_t dim = head->pool->head_dim;
    int64_t queries = least(CHUNK_QUERIES, query_count(head) - first_query);
    int64_t count = ceil_div(queries, PANEL);
    float *keys = scratch + QUERY_ARRAYS * CHUNK_QUERIES * dim, *values = keys + BLOCK_TOKENS * dim;
    QueryPanel panels[CHUNK_PANELS];
    for (int64_t i = 0; i < count; i++)
        start_panel(head, first_query + i * PANEL, scratch + QUERY_ARRAYS * i * PANEL * dim,
                    &panels[i]);

    Block block = {.keys = keys, .values = values};
    int64_t end = query_position(head, first_query + queries - 1) + 1;
    for (int64_t first = window_start(head, query_position(head, first_query)); first < end;) {
        int64_t stop = least(end, block_end(first));
        bool ends_split = stop == least(end, split_end(head, first));
        block.first_key = first;
        WITH_CONSTANT_KV_DTYPE(head->pool->dtype, widen_block, head, first, stop - first, keys,
                               values);
        if (head->key_bias.table)
            WITH_CONSTANT_DTYPE(head->key_bias.dtype, add_key_bias, head, first, stop - first,
                                keys);
        for (int64_t i = 0; i < count; i++) {
            attend_block(head, &panels[i], &block, stop);
            if (ends_split) end_split(&panels[i], dim);
        }
        first = stop;
    }
    for (int64_t i = 0; i < count; i++) finish_panel(head, first_query + i * PANEL, &panels[i]);
}
