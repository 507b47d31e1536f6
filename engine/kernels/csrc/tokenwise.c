// The kernels that treat each token alone: RMS norm, and RoPE with the write to the pool.
#include "kv.h"

// Fewer tokens than this take less time than handing them to another thread.
enum { TASK_TOKENS = 16 };

static SIMD void norm_task(const void *job, int64_t task, int member) {
    (void)member;
    const Norm *call = job;
    int64_t end = least((task + 1) * TASK_TOKENS, call->tokens), size = call->size;
    for (int64_t token = task * TASK_TOKENS; token < end; token++)
        normalise(call->x + token * size, call->weight, call->out + token * size, size, call->eps);
}

void rms_norm(Team *team, const Norm *call) {
    team_run(team, norm_task, call, ceil_div(call->tokens, TASK_TOKENS));
}

// As in fp8_kv.py.
INLINE void spread(float *head, int64_t dim) {
    int64_t half = dim / 2, stages = 63 - __builtin_clzll(dim);
    float spare[dim], *from = head, *to = spare;
    for (int64_t stage = 0; stage < stages; stage++) {
        for (int64_t i = 0; i < half; i += LANES) {
            Vec low = load_some(from + i, half - i), high = load_some(from + half + i, half - i);
            Vec pairs[2];
            interleave(low + high, low - high, pairs);
            for (int64_t j = 2 * i; j < least(2 * i + PANEL, dim); j += LANES)
                store_some(to + j, pairs[j / LANES % 2], dim - j);
        }
        float *written = to;
        to = from, from = written;
    }
    float scale = sqrt(1.0 / (1 << stages));
    for (int64_t i = 0; i < dim; i += LANES)
        store_some(head + i, load_some(from + i, dim - i) * scale, dim - i);
}

INLINE void rotate(const Rotate *call, int64_t token, float *head, const float *norm_weight,
                   float *out) {
    int64_t half = call->pool.head_dim / 2;
    if (norm_weight) normalise(head, norm_weight, head, 2 * half, call->eps);
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t count = half - i;
        Vec cos = load_some(call->cos + token * half + i, count);
        Vec sin = load_some(call->sin + token * half + i, count);
        Vec low = load_some(head + i, count), high = load_some(head + half + i, count);
        store_some(out + i, low * cos - high * sin, count);
        store_some(out + half + i, high * cos + low * sin, count);
    }
    if (call->pool.dtype == FLOAT8 && !norm_weight && !call->is_normed) spread(out, 2 * half);
}

INLINE void rotate_token(Dtype dtype, const Rotate *call, int64_t token) {
    const Pool *pool = &call->pool;
    int64_t dim = pool->head_dim, slot = call->slots[token];
    float *head = call->qkv + token * (call->heads + 2 * pool->kv_heads) * dim;
    for (int64_t i = 0; i < call->heads; i++, head += dim)
        rotate(call, token, head, call->query_weight,
               call->queries + (token * call->heads + i) * dim);
    for (int64_t i = 0; i < pool->kv_heads; i++, head += dim) {
        char *key = key_at(pool, slot / pool->page_size, i, slot % pool->page_size);
        rotate(call, token, head, call->key_weight, head);
        write_head(dtype, key, head, dim);
        write_head(dtype, key + value_offset_bytes(pool), head + pool->kv_heads * dim, dim);
    }
}

static SIMD void rotate_task(const void *job, int64_t task, int member) {
    (void)member;
    const Rotate *call = job;
    int64_t end = least((task + 1) * TASK_TOKENS, call->tokens);
    for (int64_t token = task * TASK_TOKENS; token < end; token++)
        WITH_CONSTANT_KV_DTYPE(call->pool.dtype, rotate_token, call, token);
}

Status rotate_and_store(Team *team, const Rotate *call) {
    for (int64_t token = 0; token < call->tokens; token++)
        if (call->slots[token] < 0 || call->slots[token] >= call->pool.pages * call->pool.page_size)
            return OUT_OF_RANGE;
    team_run(team, rotate_task, call, ceil_div(call->tokens, TASK_TOKENS));
    return OK;
}
