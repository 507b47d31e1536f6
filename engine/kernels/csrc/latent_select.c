// The indexer: scores all of a token's keys, and picks the highest.
#include <stdlib.h>

#include "latent_keys.h"

enum { TASK_KEYS = 16 * BLOCK_KEYS };

// An integer that compares as the score does. As in torch, zeros are equal and NaN is highest.
static inline int32_t rank_of(float score) {
    if (isnan(score)) return INT32_MAX;
    int32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

// Leaves the ranks of TASK_KEYS keys in the token's partials.
static SIMD void rank_keys(const void *argument, const Token *token, int64_t task, float *scratch) {
    const Selection *call = argument;
    int64_t heads = call->batch.heads, stride = padded(heads, LANES);
    float *weights = scratch;
    for (int64_t i = 0; i < heads; i += LANES)
        store(weights + i, load_some(call->weights + token->index * heads + i, heads - i));
    Scorer scorer = start_scorer(&call->batch, token, 0, heads, 1, weights + stride);
    int32_t *ranks = (int32_t *)token->partials;
    int64_t end = least((task + 1) * TASK_KEYS, token->keys);
    for (int64_t first = task * TASK_KEYS; first < end; first += BLOCK_KEYS) {
        int64_t keys = score_block(&scorer, first);
        for (int64_t key = 0; key < keys; key++) {
            const float *scores = scorer.scores + key * stride;
            Vec sum = splat(0);
            for (int64_t i = 0; i < stride; i += LANES)
                sum = fmadd(load(weights + i), larger(splat(0), load(scores + i)), sum);
            ranks[first + key] = rank_of(lane_sum(sum));
        }
    }
}

// `keys` is a multiple of LANES.
INLINE int64_t count_above(const int32_t *ranks, int64_t keys, int32_t bar) {
    Ints counts = {0};
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < keys; i += LANES)
        counts -= *(const Ints *)(ranks + i) > bar;
    int64_t count = 0;
    for (int lane = 0; lane < LANES; lane++) count += counts[lane];
    return count;
}

static SIMD void pick(const void *argument, const Token *token, int64_t task) {
    (void)task;
    const Selection *call = argument;
    int32_t *ranks = (int32_t *)token->partials;
    int64_t keys = padded(token->keys, LANES);
    for (int64_t key = token->keys; key < keys; key++) ranks[key] = INT32_MIN;

    // Bisects for a bar with no more keys above it than are wanted, and the rest of them on it.
    int64_t too_low = INT32_MIN, bar = INT32_MAX, above = 0;
    while (above < call->count && bar - too_low > 1) {
        int64_t middle = too_low + (bar - too_low) / 2, count = count_above(ranks, keys, middle);
        if (count > call->count) too_low = middle;
        else bar = middle, above = count;
    }
    int32_t *picks = call->selected + token->index * call->count;
    for (int64_t key = 0, ties = call->count - above; key < token->keys; key++)
        if (ranks[key] >= bar && (ranks[key] > bar || ties-- > 0)) *picks++ = key;
}

Status select_keys(Team *team, const Selection *call) {
    const LatentBatch *batch = &call->batch;
    Token *tokens;
    Status status = list_tokens(batch, &tokens);
    for (int64_t i = 0; status == OK && i < batch->tokens; i++) {
        Token *token = &tokens[i];
        if (token->keys > call->count) {
            token->tasks = ceil_div(token->keys, TASK_KEYS);
            token->partial_floats = token->keys;
        } else {
            int32_t *picks = call->selected + i * call->count;
            for (int64_t key = 0; key < call->count; key++)
                picks[key] = key < token->keys ? key : -1;
        }
    }
    int64_t floats = padded(batch->heads, LANES) + scorer_floats(&batch->cache, batch->heads);
    Stages stages = {call, rank_keys, pick, .scratch_floats = floats, .second_tasks = 1};
    if (status == OK) status = run_tokens(team, &stages, tokens, batch->tokens);
    free(tokens);
    return status;
}
