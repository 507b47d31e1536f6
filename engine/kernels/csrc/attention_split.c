// Attention for a row of one token, which memory limits.
//
// It has too few queries to fill the lanes. So for the scores each lane holds a key, which takes a
// transposition in registers. For the values each lane holds an element, as they lie in memory.
#include "attention.h"

// Scores are summed for up to four queries at a time. Values are summed for three, four vectors
// wide, which makes twelve sums in registers.
enum { SCORED_QUERIES = 4, WEIGHTED_QUERIES = 3, WIDTH = 4 };

// A partial result holds, for each query, its weighted values, and then these.
enum { PEAK, TOTAL, DECAY, STATE_FLOATS };

// Pages are too scattered for the hardware to guess, so a block fetches the next one's keys and
// values. Memory keeps up only if asked in address order, and at the pace that lines are used.
typedef struct {
    const char *at, *end;      // within one page
    const char *const *later;  // the first key of each later page
} Lookahead;

typedef struct {
    int64_t dim, tokens, value_offset_bytes;
    const char *keys[BLOCK_TOKENS];  // past `tokens`, the last one repeats
    // The first keys of the pages that a Lookahead walks, and where in the first one it starts.
    const char *pages_ahead[BLOCK_TOKENS + 2];
    int64_t ahead_offset_bytes;
} Block;

INLINE void find_pages_ahead(const Head *head, int64_t first, Block *block) {
    const Pool *pool = head->pool;
    // Positions fit in 32 bits, which divide faster.
    uint32_t page_size = pool->page_size, start = first + BLOCK_TOKENS, offset = start % page_size;
    int64_t page = start / page_size, last_page = (uint32_t)(head->context_tokens - 1) / page_size;
    int64_t count = (offset + BLOCK_TOKENS) / page_size + 2;
    block->ahead_offset_bytes = offset * head_bytes(pool);
    for (int64_t i = 0; i < count; i++)
        block->pages_ahead[i] =
            key_at(pool, head->pages[least(page + i, last_page)], head->kv_head, 0);
    // A page's first read misses the TLB too, and so needs a longer lead.
    __builtin_prefetch(block->pages_ahead[count - 2]);
    __builtin_prefetch(block->pages_ahead[count - 1]);
}

// `offset_bytes` is 0 for keys, and leads from a key to its value for values.
INLINE Lookahead look_ahead(const Block *block, int64_t offset_bytes) {
    const char *start = block->pages_ahead[0] + offset_bytes;
    return (Lookahead){start + block->ahead_offset_bytes, start + block->value_offset_bytes,
                       block->pages_ahead + 1};
}

// The calls on one Lookahead may add up to the bytes of BLOCK_TOKENS keys.
INLINE void advance(const Block *block, int64_t offset_bytes, Lookahead *ahead, int64_t bytes) {
    UNROLL for (int64_t i = 0; i < bytes; i += LINE_BYTES) __builtin_prefetch(ahead->at + i);
    ahead->at += bytes;
    if (__builtin_expect(ahead->at < ahead->end, true)) return;
    ahead->at = *ahead->later++ + offset_bytes;
    ahead->end = ahead->at + block->value_offset_bytes;
}

static int64_t first_key(const Head *head) { return window_start(head, head->context_tokens - 1); }

int64_t split_count(const Head *head) {
    int64_t splits = 0;
    for (int64_t key = first_key(head); key < head->context_tokens; key = split_end(head, key))
        splits++;
    return splits;
}

static int64_t query_floats(int64_t head_dim) {
    return ceil_div(head_dim + STATE_FLOATS, PANEL) * PANEL;
}

int64_t partial_floats(int64_t group, int64_t head_dim) { return group * query_floats(head_dim); }

// A block's scores, and the scaled queries.
int64_t split_scratch_floats(int64_t group, int64_t head_dim) {
    return group * (BLOCK_TOKENS + query_floats(head_dim));
}

INLINE Vec widen_column(Dtype dtype, const char *const *rows, int64_t offset_bytes) {
    char column[sizeof(Vec)];
    int64_t bytes = dtype_bytes(dtype);
    for (int lane = 0; lane < LANES; lane++)
        memcpy(column + lane * bytes, rows[lane] + offset_bytes, bytes);
    return widen(dtype, column);
}

// A score's FMAs form one chain, so two vectors of keys take turns to hide its latency.
INLINE void score(Dtype dtype, int queries, const float *query, const Block *block, float *scores) {
    int64_t dim = block->dim, bytes = dtype_bytes(dtype), step = TRANSPOSED_BYTES / bytes;
    Lookahead ahead = look_ahead(block, 0);
    for (int64_t token = 0; token < block->tokens; token += PANEL) {
        const char *const *keys = block->keys + token;
        Vec sums[SCORED_QUERIES][2] = {0};
        int64_t i = 0;
        for (; i + step <= dim; i += step)
            UNROLL for (int half = 0; half < 2; half++) {
                advance(block, 0, &ahead, LANES * TRANSPOSED_BYTES);
                Vec columns[TRANSPOSED_BYTES / 2];
                widen_columns(dtype, keys + half * LANES, i * bytes, columns);
                UNROLL for (int j = 0; j < step; j++)
                    UNROLL for (int q = 0; q < queries; q++)
                        sums[q][half] =
                            fmadd(splat(query[q * dim + i + j]), columns[j], sums[q][half]);
                // Or the compiler would spill the queries' elements to keep them for the next half.
                __asm__ volatile("" ::: "memory");
            }
        for (; i < dim; i++)
            UNROLL for (int half = 0; half < 2; half++) {
                Vec column = widen_column(dtype, keys + half * LANES, i * bytes);
                UNROLL for (int q = 0; q < queries; q++)
                    sums[q][half] = fmadd(splat(query[q * dim + i]), column, sums[q][half]);
            }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int half = 0; half < 2; half++)
                store(scores + q * BLOCK_TOKENS + token + half * LANES, sums[q][half]);
    }
}

// Turns scores into weights, and notes the factor that rescales earlier blocks to the new peak.
INLINE void weigh(float *scores, int64_t tokens, float *state) {
    for (int64_t i = tokens; i < BLOCK_TOKENS; i++) scores[i] = -INFINITY;
    Vec peaks = splat(state[PEAK]);
    UNROLL for (int i = 0; i < BLOCK_TOKENS; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = lane_max(peaks), total = 0;
    UNROLL for (int i = 0; i < BLOCK_TOKENS; i += LANES)
        store(scores + i, exp2_negative(load(scores + i) - peak));
    state[DECAY] = exp2_negative(splat(state[PEAK] - peak))[0];
    state[PEAK] = peak;
    UNROLL for (int i = 0; i < BLOCK_TOKENS; i++) total += scores[i];
    state[TOTAL] = fmaf(state[TOTAL], state[DECAY], total);
}

// Covers `width` vectors of `count` elements each, from element `i` on.
INLINE void add_columns(Dtype dtype, int queries, int width, int64_t count, int64_t i,
                        const Block *block, const float *weights, Lookahead *ahead,
                        float *partial) {
    int64_t stride = query_floats(block->dim), bytes = dtype_bytes(dtype);
    Vec sums[WEIGHTED_QUERIES][WIDTH];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < width; v++)
            sums[q][v] = load_some(partial + q * stride + i + v * LANES, count) *
                         partial[q * stride + block->dim + DECAY];
    for (int64_t token = 0; token < block->tokens; token++) {
        const char *from = block->keys[token] + block->value_offset_bytes + i * bytes;
        if (width == WIDTH) advance(block, block->value_offset_bytes, ahead, WIDTH * LANES * bytes);
        UNROLL for (int v = 0; v < width; v++) {
            Vec value = widen_some(dtype, from + v * LANES * bytes, count);
            UNROLL for (int q = 0; q < queries; q++)
                sums[q][v] = fmadd(splat(weights[q * BLOCK_TOKENS + token]), value, sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < width; v++)
            store_some(partial + q * stride + i + v * LANES, sums[q][v], count);
}

INLINE void add_values(Dtype dtype, int queries, const Block *block, const float *weights,
                       float *partial) {
    int64_t dim = block->dim, i = 0;
    Lookahead ahead = look_ahead(block, block->value_offset_bytes);
    for (; i + WIDTH * LANES <= dim; i += WIDTH * LANES)
        add_columns(dtype, queries, WIDTH, LANES, i, block, weights, &ahead, partial);
    for (; i + LANES <= dim; i += LANES)
        add_columns(dtype, queries, 1, LANES, i, block, weights, &ahead, partial);
    if (i < dim) add_columns(dtype, queries, 1, dim - i, i, block, weights, &ahead, partial);
}

// How many of `left` queries to take next, so that the passes are as few and as equal as can be.
static int64_t even_share(int64_t left, int most_queries) {
    return left <= most_queries ? left : ceil_div(left, ceil_div(left, most_queries));
}

INLINE void attend_block(Dtype dtype, int64_t group, const float *queries, const Block *block,
                         float *scores, float *partial) {
    int64_t dim = block->dim, stride = query_floats(dim);
    for (int64_t q = 0, count; q < group; q += count) {
        count = even_share(group - q, SCORED_QUERIES);
        const float *query = queries + q * dim;
        float *own = scores + q * BLOCK_TOKENS;
        if (count == 1) score(dtype, 1, query, block, own);
        else if (count == 2) score(dtype, 2, query, block, own);
        else if (count == 3) score(dtype, 3, query, block, own);
        else score(dtype, 4, query, block, own);
    }
    for (int64_t q = 0; q < group; q++)
        weigh(scores + q * BLOCK_TOKENS, block->tokens, partial + q * stride + dim);
    for (int64_t q = 0, count; q < group; q += count) {
        count = even_share(group - q, WEIGHTED_QUERIES);
        const float *weights = scores + q * BLOCK_TOKENS;
        if (count == 1) add_values(dtype, 1, block, weights, partial + q * stride);
        else if (count == 2) add_values(dtype, 2, block, weights, partial + q * stride);
        else add_values(dtype, 3, block, weights, partial + q * stride);
    }
}

SIMD void attend_split(const Head *head, int64_t split, float *partial, float *scratch) {
    int64_t dim = head->pool->head_dim, group = head->group, first = first_key(head);
    while (split--) first = split_end(head, first);
    int64_t end = least(split_end(head, first), head->context_tokens);
    memset(partial, 0, partial_floats(group, dim) * sizeof(float));
    for (int64_t q = 0; q < group; q++) partial[q * query_floats(dim) + dim + PEAK] = NO_PEAK;
    float *queries = scratch + group * BLOCK_TOKENS;
    float scale = score_scale(head->pool);
    for (int64_t i = 0, floats = group * dim; i < floats; i += LANES)
        store_some(queries + i, load_some(head->queries + i, floats - i) * scale, floats - i);

    Block block;
    block.dim = dim;
    block.value_offset_bytes = value_offset_bytes(head->pool);
    for (; first < end; first += block.tokens) {
        block.tokens = least(block_end(first), end) - first;
        find_keys(head, first, block.tokens, block.keys);
        for (int64_t i = block.tokens; i < BLOCK_TOKENS; i++) block.keys[i] = block.keys[i - 1];
        find_pages_ahead(head, first, &block);
        WITH_CONSTANT_DTYPE(head->pool->dtype, attend_block, group, queries, &block, scratch,
                            partial);
    }
}

SIMD void merge_splits(const Head *head, int64_t splits, const float *partials) {
    int64_t dim = head->pool->head_dim, stride = partial_floats(head->group, dim);
    memset(head->out, 0, head->group * dim * sizeof(float));
    for (int64_t q = 0; q < head->group; q++) {
        float *out = head->out + q * dim;
        Vec peak = splat(sink_score(head, q)), total = splat(1);
        for (int64_t split = 0; split < splits; split++) {
            const float *partial = partials + split * stride + q * query_floats(dim);
            Merge merge = plan_merge(peak, splat(partial[dim + PEAK]));
            peak = merge.peak;
            total = merged(merge, total, splat(partial[dim + TOTAL]));
            for (int64_t i = 0; i < dim; i += LANES) {
                Vec sums = merged(merge, load_some(out + i, dim - i), load(partial + i));
                store_some(out + i, sums, dim - i);
            }
        }
        for (int64_t i = 0; i < dim; i += LANES)
            store_some(out + i, load_some(out + i, dim - i) * (1 / total), dim - i);
    }
}
