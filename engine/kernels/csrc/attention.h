// What attention.c hands to its two inner kernels, and the order of arithmetic that they share.
//
// A query gets the same bits from either, since every step of this is fixed by positions alone:
//
// 1. A score is one chain of FMAs over head_dim, of the scaled query and the key plus its bias.
//    Any soft cap is then applied to it alone.
// 2. Keys are cut into splits, and those into blocks. Each split starts an online softmax in base 2
//    afresh. A block rescales it once, and then adds its weights and values key by key.
// 3. The splits are merged one by one, from the first, into a softmax that starts with the sink.
//
// A block or a split that a query does not see leaves its sums as they are. Neither kernel reads a
// slot past the context or before the window.
#pragma once

#include <float.h>
#include <math.h>

#include "kv.h"

// One KV head of one row, and the group of query heads that share it.
typedef struct {
    const Pool *pool;
    const int32_t *pages;
    int64_t kv_head, group;
    int64_t tokens, context_tokens;
    int64_t window_tokens;  // at most the context
    bool chunked;           // whether windows begin at multiples of their size
    float softcap;          // in base 2, as scores are; 0 for none
    const float *sinks;     // NULL, or the group's
    KeyBias key_bias;
    // At the row's first token and the group's first head.
    const float *queries;
    float *out;
    int64_t token_stride;
} Head;

enum { BLOCK_TOKENS = 32, LEAST_SPLIT_TOKENS = 256, SPLITS_PER_DOUBLING = 8 };

static inline int64_t block_end(int64_t key) { return (key / BLOCK_TOKENS + 1) * BLOCK_TOKENS; }

// Splits let one token use more threads than it has KV heads. They grow with the position, which
// bounds their number and so the scratch: 16 reach 4k tokens, 56 reach 128k, and 80 a million.
// They stop growing at a window's size, so that a window has several too.
static inline int64_t split_end(const Head *head, int64_t key) {
    int64_t tokens = LEAST_SPLIT_TOKENS;
    while (2 * tokens * SPLITS_PER_DOUBLING <= least(key, head->window_tokens)) tokens *= 2;
    return (key | (tokens - 1)) + 1;
}

// A head's queries are numbered by token, and then within the group.
static inline int64_t query_count(const Head *head) { return head->tokens * head->group; }

static inline int64_t query_offset(const Head *head, int64_t query) {
    return query / head->group * head->token_stride + query % head->group * head->pool->head_dim;
}

static inline int64_t query_position(const Head *head, int64_t query) {
    return head->context_tokens - head->tokens + query / head->group;
}

static inline float score_scale(const Pool *pool) {
    return LOG2_E / sqrtf(pool->head_dim) * kv_scale(pool->dtype);
}

static inline const char *key_bias_at(const Head *head, int64_t position) {
    const KeyBias *bias = &head->key_bias;
    int64_t row = head->kv_head * bias->positions + position;
    return bias->table + row * head->pool->head_dim * dtype_bytes(bias->dtype);
}

INLINE Vec biased_key(const Head *head, Vec key, Vec bias) {
    return fmadd(bias, splat(1 / kv_scale(head->pool->dtype)), key);
}

// The first key that the query at `position` sees.
static inline int64_t window_start(const Head *head, int64_t position) {
    if (head->chunked) return position - position % head->window_tokens;
    return most(0, position + 1 - head->window_tokens);
}

// Each score s becomes softcap * tanh(s / softcap). `count` is a multiple of LANES.
INLINE void cap_scores(float softcap, float *scores, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        Bits bits = (Bits)load(scores + i);
        Vec decay = exp2_negative((Vec)(bits | 0x80000000) * (2 * LOG2_E / softcap));
        Vec magnitude = softcap * (1 - decay) / (1 + decay);
        store(scores + i, (Vec)((Bits)magnitude | (bits & 0x80000000)));
    }
}

// The peak before any key. It is finite, as a query may see none of a split and inf - inf is NaN.
#define NO_PEAK (-FLT_MAX)

// A sink is a key with a fixed score and a value of zeros. At NO_PEAK it weighs nothing.
static inline float sink_score(const Head *head, int64_t member) {
    return head->sinks ? fmaxf(head->sinks[member] * LOG2_E, NO_PEAK) : NO_PEAK;
}

// What brings the splits so far, and the next one, to their common peak.
typedef struct {
    Vec peak, earlier_scale, split_scale;
} Merge;

INLINE Merge plan_merge(Vec earlier_peak, Vec split_peak) {
    Vec peak = larger(earlier_peak, split_peak);
    return (Merge){peak, exp2_negative(earlier_peak - peak), exp2_negative(split_peak - peak)};
}

INLINE Vec merged(Merge merge, Vec earlier, Vec split) {
    return fmadd(split, merge.split_scale, earlier * merge.earlier_scale);
}

static inline void find_keys(const Head *head, int64_t first, int64_t count, const char **keys) {
    const Pool *pool = head->pool;
    int64_t page = first / pool->page_size, offset = first % pool->page_size;
    for (int64_t i = 0, bytes = head_bytes(pool); i < count; page++, offset = 0) {
        const char *key = key_at(pool, head->pages[page], head->kv_head, offset);
        for (int64_t end = least(count, i + pool->page_size - offset); i < end; key += bytes)
            keys[i++] = key;
    }
}

// A row of many tokens has a task for each chunk of this many queries.
enum { CHUNK_QUERIES = 128 };

int64_t chunk_scratch_floats(int64_t head_dim);
void attend_chunk(const Head *head, int64_t first_query, float *scratch);

// Any other has a task for each split of its keys, which leaves a partial result.
int64_t split_count(const Head *head);
int64_t partial_floats(int64_t queries, int64_t head_dim);
int64_t split_scratch_floats(int64_t queries, int64_t head_dim);
void attend_split(const Head *head, int64_t split, float *partial, float *scratch);
// `partials` holds those of all the head's splits, in order, and is overwritten.
void merge_splits(const Head *head, int64_t splits, float *partials);
