// Fetches the next block's keys and values while attention works on the present one.
//
// Pages are too scattered for the hardware to guess. Memory keeps up only if asked in address
// order, and at the pace that lines are used, so each inner loop takes a share of the requests.
#pragma once

#include "attention.h"

typedef struct {
    struct {
        const char *at, *end;
    } ranges[2 * BLOCK_TOKENS];
    int64_t next, count;
} Lookahead;

// One loop's share, which is contiguous so that its steps need no branch.
typedef struct {
    const char *at;
    int64_t step_bytes;
} Fetch;

enum { LEAD_PAGES = 2, LEAD_BYTES = 4 * LINE_BYTES };

// For the block from key `first` on.
INLINE void look_ahead(const Head *head, int64_t first, Lookahead *ahead) {
    const Pool *pool = head->pool;
    // Positions fit in 32 bits, which divide faster.
    uint32_t page_size = pool->page_size, page = (uint32_t)first / page_size;
    int64_t offset = (uint32_t)first % page_size, count = 0;
    int64_t left = least(BLOCK_TOKENS, head->context_tokens - first);
    for (int64_t tokens; left > 0; left -= tokens, page++, offset = 0) {
        tokens = least(left, page_size - offset);
        const char *keys = key_at(pool, head->pages[page], head->kv_head, offset);
        const char *values = keys + value_offset_bytes(pool);
        int64_t bytes = tokens * head_bytes(pool);
        ahead->ranges[count].at = keys;
        // A whole page's values follow its keys, and share their range.
        if (tokens < page_size) {
            ahead->ranges[count++].end = keys + bytes;
            ahead->ranges[count].at = values;
        }
        ahead->ranges[count++].end = values + bytes;
    }
    ahead->next = 0;
    ahead->count = count;

    // A page's first read misses the TLB too, and so needs a longer lead.
    for (int64_t end = page + LEAD_PAGES; page < end; page++) {
        if ((int64_t)page * page_size >= head->context_tokens) break;
        const char *keys = key_at(pool, head->pages[page], head->kv_head, 0);
        UNROLL for (int i = 0; i < LEAD_BYTES; i += LINE_BYTES) __builtin_prefetch(keys + i);
    }
}

// Once all has been asked for, a loop keeps asking for a line that it has.
INLINE Fetch next_fetch(Lookahead *ahead, int64_t steps, int64_t step_bytes) {
    if (ahead->next == ahead->count) return (Fetch){(const char *)ahead, 0};
    Fetch fetch = {ahead->ranges[ahead->next].at, step_bytes};
    ahead->ranges[ahead->next].at += steps * step_bytes;
    ahead->next += ahead->ranges[ahead->next].at >= ahead->ranges[ahead->next].end;
    return fetch;
}

// `step_bytes` is what next_fetch was given, as a constant.
INLINE void fetch_step(Fetch *fetch, int64_t step_bytes) {
    UNROLL for (int64_t i = 0; i < step_bytes; i += LINE_BYTES) __builtin_prefetch(fetch->at + i);
    fetch->at += fetch->step_bytes;
}
