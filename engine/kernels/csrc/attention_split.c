// Attention for a row of one token or a few, one split of its keys at a time.
//
// It has too few queries to fill the lanes. So for the scores each lane holds a key, which takes a
// transposition. For the values each lane holds an element, as they lie in memory. A block of keys
// is read from memory once, and the queries pass over it a few at a time.
#include "attention.h"
#include "lookahead.h"

// A pass keeps two vectors of sums for each query in registers, or four if they have room.
enum { PASS_QUERIES = TILE_ROWS, MOST_WIDTH = 4 };
enum { WIDE_PASS_QUERIES = LANES == 8 ? 3 : PASS_QUERIES };
// Up to this many queries use the keys as they are transposed. More share a transposed copy.
enum { DIRECT_QUERIES = 4 };

// A query's partial result holds its weighted values, in the order of a panel, and then these.
enum { PEAK, TOTAL, DECAY };

typedef struct {
    Dtype dtype;
    int64_t dim, value_offset_bytes;
    int64_t first_key, tokens;
    const char *keys[BLOCK_TOKENS];  // past `tokens`, the last one repeats
    float *transposed;               // NULL, or the keys as [BLOCK_TOKENS / LANES][dim][LANES]
    Lookahead ahead;
} Block;

typedef struct {
    Block *block;
    int64_t start, end;  // the block's tokens that these queries see
    const float *queries;
    float *partial;
    _Alignas(LINE_BYTES) float scores[PASS_QUERIES][BLOCK_TOKENS];
} Pass;

static int64_t first_key(const Head *head) { return window_start(head, query_position(head, 0)); }

int64_t split_count(const Head *head) {
    int64_t splits = 0;
    for (int64_t key = first_key(head); key < head->context_tokens; key = split_end(head, key))
        splits++;
    return splits;
}

static int64_t padded(int64_t head_dim) { return (head_dim + PANEL - 1) & -PANEL; }
static int64_t query_floats(int64_t head_dim) { return padded(head_dim) + PANEL; }

int64_t partial_floats(int64_t queries, int64_t head_dim) {
    return queries * query_floats(head_dim);
}

// A block's transposed keys, and the scaled queries.
int64_t split_scratch_floats(int64_t queries, int64_t head_dim) {
    return (BLOCK_TOKENS + queries) * padded(head_dim);
}

INLINE int width_for(int queries) { return queries <= WIDE_PASS_QUERIES ? MOST_WIDTH : 2; }

INLINE Vec widen_column(Dtype dtype, const char *const *rows, int64_t offset_bytes) {
    char column[sizeof(Vec)];
    int64_t bytes = dtype_bytes(dtype);
    for (int lane = 0; lane < LANES; lane++)
        memcpy(column + lane * bytes, rows[lane] + offset_bytes, bytes);
    return widen_kv(dtype, column, LANES);
}

// `rows` are the block's keys, or else the key bias of `biased`, which is then added to them.
INLINE void transpose(Dtype dtype, const char *const *rows, const Head *biased, Block *block) {
    int64_t dim = block->dim, bytes = dtype_bytes(dtype), step = TRANSPOSED_BYTES / bytes;
    float *to = block->transposed;
    for (int token = 0; token < BLOCK_TOKENS; token += LANES) {
        // The stores cannot change this copy, which so stays in registers.
        const char *keys[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) keys[lane] = rows[token + lane];
        int64_t i = 0;
        for (; i + step <= dim; i += step) {
            Bits words[TRANSPOSED_WORDS];
            transpose_words(keys, i * bytes, words);
            UNROLL for (int word = 0; word < TRANSPOSED_WORDS; word++) {
                Vec columns[4];
                widen_kv_words(dtype, words[word], columns);
                UNROLL for (int j = 0; j < 4 / bytes; j++, to += LANES)
                    store(to, biased ? biased_key(biased, load(to), columns[j]) : columns[j]);
            }
        }
        for (; i < dim; i++, to += LANES) {
            Vec column = widen_column(dtype, rows + token, i * bytes);
            store(to, biased ? biased_key(biased, load(to), column) : column);
        }
    }
}

INLINE void add_key_bias(const Head *head, Block *block) {
    const char *rows[BLOCK_TOKENS];
    for (int64_t i = 0; i < BLOCK_TOKENS; i++)
        rows[i] = key_bias_at(head, block->first_key + least(i, block->tokens - 1));
    WITH_CONSTANT_DTYPE(head->key_bias.dtype, transpose, rows, head, block);
}

// sums[q][v] += factors[q * stride] * vector v, where `from` has `width` vectors as panels do.
INLINE void add_products(Dtype dtype, int queries, int width, const float *factors, int64_t stride,
                         const char *from, Vec sums[][MOST_WIDTH]) {
    Vec halves[2], splats[PASS_QUERIES];
    if (width == 2) {
        widen_kv_panel(dtype, from, &halves[0], &halves[1]);
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < width; v++)
                sums[q][v] = fmadd(splat(factors[q * stride]), halves[v], sums[q][v]);
        return;
    }
    if (dtype == FLOAT8) {
        Vec values[MOST_WIDTH];
        widen_fp8((Words)load((const float *)from), 2, values);
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < width; v++)
                sums[q][v] = fmadd(splat(factors[q * stride]), values[v], sums[q][v]);
        return;
    }
    UNROLL for (int q = 0; q < queries; q++) splats[q] = splat(factors[q * stride]);
    UNROLL for (int v = 0; v < width; v++) {
        widen_kv_panel(dtype, from + v / 2 * PANEL * dtype_bytes(dtype), &halves[0], &halves[1]);
        UNROLL for (int q = 0; q < queries; q++)
            sums[q][v] = fmadd(splats[q], halves[v % 2], sums[q][v]);
        // AVX2 has one register left, so the row must be read again for its other half.
        __asm__ volatile("" ::: "memory");
    }
}

INLINE void score_transposed(Dtype dtype, int queries, Pass *pass) {
    Block *block = pass->block;
    int width = least(width_for(queries), BLOCK_TOKENS / LANES);
    int64_t dim = block->dim, step_bytes = width * LANES * dtype_bytes(dtype);
    const float *query = pass->queries;
    for (int token = 0; token < BLOCK_TOKENS; token += width * LANES) {
        const float *keys = block->transposed + token * dim;
        Vec sums[PASS_QUERIES][MOST_WIDTH] = {0};
        Fetch fetch = next_fetch(&block->ahead, dim, step_bytes);
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < dim; i++, keys += LANES) {
            fetch_step(&fetch, step_bytes);
            // Whichever of the queries and the keys are fewer stay in registers.
            UNROLL for (int n = 0; n < queries * width; n++) {
                int q = width == 2 ? n / width : n % queries;
                int v = width == 2 ? n % width : n / queries;
                sums[q][v] = fmadd(splat(query[q * padded(dim) + i]), load(keys + v * LANES * dim),
                                   sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < width; v++)
                store(pass->scores[q] + token + v * LANES, sums[q][v]);
    }
}

// A score's FMAs form one chain, so two vectors of keys take turns to hide its latency.
INLINE void add_key_elements(int queries, const float *elements, int64_t stride, Vec low, Vec high,
                             Vec sums[][2]) {
    UNROLL for (int q = 0; q < queries; q++) {
        sums[q][0] = fmadd(splat(elements[q * stride]), low, sums[q][0]);
        sums[q][1] = fmadd(splat(elements[q * stride]), high, sums[q][1]);
    }
}

INLINE void score_directly(Dtype dtype, int queries, Pass *pass) {
    Block *block = pass->block;
    int64_t dim = block->dim, bytes = dtype_bytes(dtype), step = TRANSPOSED_BYTES / bytes;
    const float *query = pass->queries;
    for (int64_t token = 0; token < block->tokens; token += PANEL) {
        const char *const *keys = block->keys + token;
        Vec sums[DIRECT_QUERIES][2] = {0};
        Fetch fetch = next_fetch(&block->ahead, dim / step, PANEL * TRANSPOSED_BYTES);
        int64_t i = 0;
        for (; i + step <= dim; i += step) {
            Bits words[2][TRANSPOSED_WORDS];
            fetch_step(&fetch, PANEL * TRANSPOSED_BYTES);
            transpose_words(keys, i * bytes, words[0]);
            transpose_words(keys + LANES, i * bytes, words[1]);
            UNROLL for (int word = 0; word < TRANSPOSED_WORDS; word++) {
                Vec low[4], high[4];
                widen_kv_words(dtype, words[0][word], low);
                widen_kv_words(dtype, words[1][word], high);
                const float *elements = query + i + word * (4 / bytes);
                UNROLL for (int j = 0; j < 4 / bytes; j++)
                    add_key_elements(queries, elements + j, padded(dim), low[j], high[j], sums);
            }
        }
        for (; i < dim; i++)
            add_key_elements(queries, query + i, padded(dim), widen_column(dtype, keys, i * bytes),
                             widen_column(dtype, keys + LANES, i * bytes), sums);
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int half = 0; half < 2; half++)
                store(pass->scores[q] + token + half * LANES, sums[q][half]);
    }
}

// Turns scores into weights, and notes the factor that rescales earlier blocks to the new peak.
// Each stage takes all the queries, so that their latencies overlap.
INLINE void weigh(int queries, Pass *pass) {
    int64_t dim = pass->block->dim;
    float *states[PASS_QUERIES], peaks[PASS_QUERIES], totals[PASS_QUERIES] = {0};
    UNROLL for (int q = 0; q < queries; q++) {
        states[q] = pass->partial + q * query_floats(dim) + padded(dim);
        for (int64_t i = 0; i < pass->start; i++) pass->scores[q][i] = -INFINITY;
        for (int64_t i = pass->end; i < BLOCK_TOKENS; i++) pass->scores[q][i] = -INFINITY;
    }
    UNROLL for (int q = 0; q < queries; q++) {
        Vec peak = splat(states[q][PEAK]);
        UNROLL for (int i = 0; i < BLOCK_TOKENS; i += LANES)
            peak = larger(peak, load(pass->scores[q] + i));
        peaks[q] = lane_max(peak);
    }
    UNROLL for (int i = 0; i < BLOCK_TOKENS; i += LANES)
        UNROLL for (int q = 0; q < queries; q++)
            store(pass->scores[q] + i, exp2_negative(load(pass->scores[q] + i) - peaks[q]));
    UNROLL for (int q = 0; q < queries; q++) {
        states[q][DECAY] = exp2_negative(splat(states[q][PEAK] - peaks[q]))[0];
        states[q][PEAK] = peaks[q];
    }
    UNROLL for (int i = 0; i < BLOCK_TOKENS; i++)
        UNROLL for (int q = 0; q < queries; q++) totals[q] += pass->scores[q][i];
    UNROLL for (int q = 0; q < queries; q++)
        states[q][TOTAL] = fmaf(states[q][TOTAL], states[q][DECAY], totals[q]);
}

// Covers `width` vectors from element `i` on, in which the values have `count` elements.
INLINE void add_columns(Dtype dtype, int queries, int width, int64_t i, int64_t count,
                        const Pass *pass) {
    Block *block = pass->block;
    int64_t stride = query_floats(block->dim), bytes = dtype_bytes(dtype);
    int64_t offset_bytes = block->value_offset_bytes + i * bytes;
    int64_t step_bytes = width * LANES * bytes, start = pass->start, end = pass->end;
    float *partial = pass->partial + i, *decays = pass->partial + padded(block->dim) + DECAY;
    Vec sums[PASS_QUERIES][MOST_WIDTH];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < width; v++)
            sums[q][v] = load(partial + q * stride + v * LANES) * decays[q * stride];
    Fetch fetch = next_fetch(&block->ahead, end - start, step_bytes);
    _Pragma("GCC unroll 2") for (int64_t token = start; token < end; token++) {
        fetch_step(&fetch, step_bytes);
        const char *from = block->keys[token] + offset_bytes;
        float zero_padded[PANEL] = {0};
        if (count < PANEL) from = memcpy(zero_padded, from, count * bytes);
        add_products(dtype, queries, width, &pass->scores[0][token], BLOCK_TOKENS, from, sums);
    }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < width; v++) store(partial + q * stride + v * LANES, sums[q][v]);
}

INLINE void add_values(Dtype dtype, int queries, const Pass *pass) {
    // Widening FP8 takes the registers of one query.
    int width = width_for(queries + (dtype == FLOAT8 && LANES == 8));
    int64_t dim = pass->block->dim, i = 0;
    for (; width > 2 && i + width * LANES <= dim; i += width * LANES)
        add_columns(dtype, queries, width, i, width * LANES, pass);
    for (; i + PANEL <= dim; i += PANEL) add_columns(dtype, queries, 2, i, PANEL, pass);
    if (i < dim) add_columns(dtype, queries, 2, i, dim - i, pass);
}

INLINE void score(Dtype dtype, int queries, Pass *pass) {
    if (queries > DIRECT_QUERIES || pass->block->transposed) score_transposed(dtype, queries, pass);
    else score_directly(dtype, queries, pass);
}

INLINE void score_in_dtype(int queries, Pass *pass) {
    WITH_CONSTANT_KV_DTYPE(pass->block->dtype, score, queries, pass);
}

INLINE void add_values_in_dtype(int queries, Pass *pass) {
    WITH_CONSTANT_KV_DTYPE(pass->block->dtype, add_values, queries, pass);
}

#define WITH_CONSTANT_QUERIES(queries, function, pass) \
    ((queries) == 1   ? function(1, pass)              \
     : (queries) == 2 ? function(2, pass)              \
     : (queries) == 3 ? function(3, pass)              \
     : (queries) == 4 ? function(4, pass)              \
     : (queries) == 5 ? function(5, pass)              \
                      : function(PASS_QUERIES, pass))

// These three are not inlined, so that their inner loops have the registers to themselves.
static SIMD __attribute__((noinline)) void score_pass(int64_t queries, Pass *pass) {
    WITH_CONSTANT_QUERIES(queries, score_in_dtype, pass);
}

static SIMD __attribute__((noinline)) void weigh_pass(int64_t queries, Pass *pass) {
    WITH_CONSTANT_QUERIES(queries, weigh, pass);
}

static SIMD __attribute__((noinline)) void add_pass_values(int64_t queries, Pass *pass) {
    WITH_CONSTANT_QUERIES(queries, add_values_in_dtype, pass);
}

INLINE void attend_block(const Head *head, Block *block, const float *queries, float *partial) {
    int64_t first = block->first_key, earliest = head->context_tokens - head->tokens;
    // A pass reads only values that its queries see, since a weight of 0 would not hide an inf.
    // So where the row's tokens see different parts of the block, each has passes of its own.
    bool all_see_all = window_start(head, head->context_tokens - 1) <= first &&
                       first + block->tokens <= earliest + 1;
    int64_t alike_tokens = all_see_all ? head->tokens : 1;
    Pass pass;
    pass.block = block;
    for (int64_t token = 0; token < head->tokens; token += alike_tokens) {
        pass.start = most(window_start(head, earliest + token) - first, 0);
        pass.end = least(earliest + token + 1 - first, block->tokens);
        if (pass.start >= pass.end) continue;
        int64_t end = (token + alike_tokens) * head->group;
        for (int64_t q = token * head->group, count; q < end; q += count) {
            count = next_tile_rows(end - q);
            pass.queries = queries + q * padded(block->dim);
            pass.partial = partial + q * query_floats(block->dim);
            score_pass(count, &pass);
            if (head->softcap)
                cap_scores(head->softcap, (float *)pass.scores, count * BLOCK_TOKENS);
            weigh_pass(count, &pass);
            add_pass_values(count, &pass);
        }
    }
}

SIMD void attend_split(const Head *head, int64_t split, float *partial, float *scratch) {
    int64_t dim = head->pool->head_dim, count = query_count(head), first = first_key(head);
    while (split--) first = split_end(head, first);
    int64_t end = least(split_end(head, first), head->context_tokens);
    memset(partial, 0, partial_floats(count, dim) * sizeof(float));
    float *queries = scratch + BLOCK_TOKENS * padded(dim);
    float scale = score_scale(head->pool);
    for (int64_t q = 0; q < count; q++) {
        partial[q * query_floats(dim) + padded(dim) + PEAK] = NO_PEAK;
        const float *from = head->queries + query_offset(head, q);
        for (int64_t i = 0; i < dim; i += LANES)
            store(queries + q * padded(dim) + i, load_some(from + i, dim - i) * scale);
    }

    Block block;
    block.dtype = head->pool->dtype;
    block.dim = dim;
    block.value_offset_bytes = value_offset_bytes(head->pool);
    block.transposed = count > DIRECT_QUERIES || head->key_bias.table ? scratch : NULL;
    // A block of FP8 takes too little time to hide the next one's latency.
    int64_t lead_tokens = block.dtype == FLOAT8 ? BLOCK_TOKENS : 0;
    for (; first < end; first += block.tokens) {
        block.first_key = first;
        block.tokens = least(block_end(first), end) - first;
        look_ahead(head, first + block.tokens + lead_tokens, &block.ahead);
        find_keys(head, first, block.tokens, block.keys);
        for (int64_t i = block.tokens; i < BLOCK_TOKENS; i++) block.keys[i] = block.keys[i - 1];
        if (block.transposed)
            WITH_CONSTANT_KV_DTYPE(block.dtype, transpose, block.keys, NULL, &block);
        if (head->key_bias.table) add_key_bias(head, &block);
        attend_block(head, &block, queries, partial);
    }
}

INLINE void write_output(Dtype dtype, const float *sums, float scale, float *out, int64_t dim) {
    for (int64_t first = 0; first < dim; first += PANEL)
        UNROLL for (int column = 0; column < PANEL; column++) {
            int64_t element = first + kv_panel_position(dtype, column);
            if (element < dim) out[element] = sums[first + column] * scale;
        }
}

SIMD void merge_splits(const Head *head, int64_t splits, float *partials) {
    int64_t dim = head->pool->head_dim, count = query_count(head);
    for (int64_t q = 0; q < count; q++) {
        // They take the place of the first split's.
        float *sums = partials + q * query_floats(dim);
        Vec peak = splat(sink_score(head, q % head->group)), total = splat(1);
        for (int64_t split = 0; split < splits; split++) {
            const float *partial = sums + split * partial_floats(count, dim);
            Merge merge = plan_merge(peak, splat(partial[padded(dim) + PEAK]));
            peak = merge.peak;
            total = merged(merge, total, splat(partial[padded(dim) + TOTAL]));
            for (int64_t i = 0; i < padded(dim); i += LANES) {
                Vec earlier = split ? load(sums + i) : splat(0);
                store(sums + i, merged(merge, earlier, load(partial + i)));
            }
        }
        float scale = kv_scale(head->pool->dtype) / total[0];
        WITH_CONSTANT_KV_DTYPE(head->pool->dtype, write_output, sums, scale,
                               head->out + query_offset(head, q), dim);
    }
}
