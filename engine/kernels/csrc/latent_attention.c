// Attention in which all heads share each key, and a key begins with its value.
//
// A token's keys are cut into splits by their number alone, and those into blocks. Each split
// starts an online softmax in base 2 afresh. A block rescales it once, and then adds its weights
// and values key by key. The splits are merged from first to last, whichever threads ran them.
#include <stdlib.h>

#include "attention.h"
#include "latent_keys.h"

enum { LEAST_SPLIT_KEYS = 4 * BLOCK_KEYS, MOST_SPLITS = 32 };
// A token's splits are tasks of their own if it is more than this part of a thread's work.
enum { PARTS_PER_THREAD = 8 };

static int64_t split_keys(const Token *token) {
    return most(LEAST_SPLIT_KEYS, padded(ceil_div(token->keys, MOST_SPLITS), BLOCK_KEYS));
}

static int64_t splits_of(const Token *token) { return ceil_div(token->keys, split_keys(token)); }

// One head's softmax over some keys.
typedef struct {
    float peak, total;
    _Alignas(LINE_BYTES) float sums[];  // of whole panels
} Partial;

static int64_t head_floats(const LatentAttention *call) {
    return sizeof(Partial) / sizeof(float) + padded(call->value_dim, PANEL);
}

static Partial *partial_at(const LatentAttention *call, float *partials, int64_t head) {
    return (Partial *)(partials + head * head_floats(call));
}

// Turns the scores of LANES heads into weights, and gives what brings earlier sums to the new peak.
INLINE Vec weigh(float *scores, int64_t stride, int64_t keys, Vec *peak, Vec *total) {
    Vec highest = *peak, added = splat(0);
    for (int64_t key = 0; key < keys; key++) highest = larger(highest, load(scores + key * stride));
    for (int64_t key = 0; key < keys; key++) {
        Vec weight = exp2_negative(load(scores + key * stride) - highest);
        store(scores + key * stride, weight);
        added += weight;
    }
    Vec decay = exp2_negative(*peak - highest);
    *total = fmadd(*total, decay, added);
    *peak = highest;
    return decay;
}

// Not inlined, to leave the inner loop its registers.
static SIMD __attribute__((noinline)) void add_values(int64_t heads, int64_t panels,
                                                      const Tile *first) {
    // Only AVX-512 has the registers for two panels.
    enum { MOST_PANELS = PAIRED_ROWS == TILE_ROWS ? TILE_PANELS : 1 };
    for (int64_t panel = 0; panel < panels; panel += MOST_PANELS)
        for (int64_t head = 0, rows; head < heads; head += rows) {
            Tile tile = *first;
            tile.x += head;
            tile.row_stride = 1;
            tile.panel_stride_bytes = KEY_PANEL_FLOATS * sizeof(float);
            tile.panel += panel * tile.panel_stride_bytes;
            tile.sums += head * tile.sums_stride + panel * PANEL;
            rows = next_tile_rows(heads - head);
            bool is_last_alone = panels - panel < MOST_PANELS;
            if (is_last_alone) multiply_rows(FLOAT32, rows, TILE_ROWS, 1, false, &tile);
            else multiply_rows(FLOAT32, rows, TILE_ROWS, MOST_PANELS, false, &tile);
        }
}

// Leaves a Partial for each of the scorer's heads.
static SIMD void run_split(const LatentAttention *call, const Scorer *scorer, int64_t split,
                           float *partials) {
    const Token *token = scorer->token;
    int64_t start = split * split_keys(token), end = least(start + split_keys(token), token->keys);
    int64_t heads = scorer->heads, panels = ceil_div(call->value_dim, PANEL);
    Vec peaks[GROUP_HEADS / LANES], totals[GROUP_HEADS / LANES];
    for (int i = 0; i < GROUP_HEADS / LANES; i++) peaks[i] = splat(NO_PEAK), totals[i] = splat(0);

    for (int64_t first = start; first < end; first += BLOCK_KEYS) {
        int64_t keys = score_block(scorer, first);
        Vec decays[GROUP_HEADS / LANES];
        for (int64_t i = 0; i * LANES < heads; i++)
            decays[i] = weigh(scorer->scores + i * LANES, scorer->score_stride, keys, &peaks[i],
                              &totals[i]);
        for (int64_t head = 0; first > start && head < heads; head++) {
            float decay = decays[head / LANES][head % LANES];
            float *sums = partial_at(call, partials, head)->sums;
            for (int64_t i = 0; decay != 1 && i < panels * PANEL; i += LANES)
                store(sums + i, load(sums + i) * decay);
        }
        add_values(heads, panels,
                   &(Tile){.x = scorer->scores, .depth_stride = scorer->score_stride, .depth = keys,
                           .panel = (char *)scorer->keys, .sums = ((Partial *)partials)->sums,
                           .sums_stride = head_floats(call), .resume = first > start});
    }
    for (int64_t head = 0; head < heads; head++) {
        partial_at(call, partials, head)->peak = peaks[head / LANES][head % LANES];
        partial_at(call, partials, head)->total = totals[head / LANES][head % LANES];
    }
}

INLINE void merge_into(Partial *earlier, const Partial *split, int64_t value_dim) {
    Merge merge = plan_merge(splat(earlier->peak), splat(split->peak));
    earlier->peak = merge.peak[0];
    earlier->total = merged(merge, splat(earlier->total), splat(split->total))[0];
    for (int64_t i = 0; i < value_dim; i += LANES)
        store(earlier->sums + i, merged(merge, load(earlier->sums + i), load(split->sums + i)));
}

INLINE void write_out(const LatentAttention *call, const Token *token, int64_t head,
                      const Partial *whole) {
    int64_t dim = call->value_dim;
    float *out = call->out + (token->index * call->batch.heads + head) * dim;
    float scale = kv_scale(call->batch.cache.dtype) / whole->total;
    for (int64_t i = 0; i < dim; i += LANES)
        store_some(out + i, load(whole->sums + i) * scale, dim - i);
}

// One group of heads, with one split if the token has partials, and otherwise with all in turn.
static SIMD void attend_group(const void *argument, const Token *token, int64_t task,
                              float *scratch) {
    const LatentAttention *call = argument;
    int64_t all_heads = call->batch.heads, groups = ceil_div(all_heads, GROUP_HEADS);
    int64_t first_head = task % groups * GROUP_HEADS;
    int64_t heads = least(GROUP_HEADS, all_heads - first_head), floats = head_floats(call);
    float *earlier = scratch, *latest = earlier + heads * floats;
    Scorer scorer = start_scorer(&call->batch, token, first_head, heads, call->scale * LOG2_E,
                                 latest + heads * floats);
    if (token->partial_floats) {
        int64_t split = task / groups, first_partial = split * all_heads + first_head;
        run_split(call, &scorer, split, token->partials + first_partial * floats);
        return;
    }
    run_split(call, &scorer, 0, earlier);
    for (int64_t split = 1; split < splits_of(token); split++) {
        run_split(call, &scorer, split, latest);
        for (int64_t head = 0; head < heads; head++)
            merge_into(partial_at(call, earlier, head), partial_at(call, latest, head),
                       call->value_dim);
    }
    for (int64_t head = 0; head < heads; head++)
        write_out(call, token, first_head + head, partial_at(call, earlier, head));
}

static SIMD void merge_head(const void *argument, const Token *token, int64_t head) {
    const LatentAttention *call = argument;
    Partial *whole = partial_at(call, token->partials, head);
    for (int64_t split = 1; split < splits_of(token); split++)
        merge_into(whole, partial_at(call, token->partials, split * call->batch.heads + head),
                   call->value_dim);
    write_out(call, token, head, whole);
}

static Status keep_selected(const LatentAttention *call, Token *tokens) {
    for (Token *token = tokens; token < tokens + call->batch.tokens; token++) {
        int64_t seen = token->keys;
        token->positions = call->selected + token->index * call->count;
        token->keys = least(seen, call->count);
        for (int64_t i = 0; i < token->keys; i++)
            if (token->positions[i] < 0 || token->positions[i] >= seen) return OUT_OF_RANGE;
    }
    return OK;
}

static void plan_tasks(const LatentAttention *call, int64_t threads, Token *tokens) {
    int64_t heads = call->batch.heads, groups = ceil_div(heads, GROUP_HEADS), all_keys = 0;
    for (int64_t i = 0; i < call->batch.tokens; i++) all_keys += tokens[i].keys;
    for (Token *token = tokens; token < tokens + call->batch.tokens; token++) {
        int64_t splits = splits_of(token);
        bool is_large = token->keys * threads * PARTS_PER_THREAD > all_keys * groups;
        bool by_splits = threads > 1 && splits > 1 && is_large;
        token->tasks = by_splits ? splits * groups : groups;
        token->partial_floats = by_splits ? splits * heads * head_floats(call) : 0;
    }
}

Status attend_latent(Team *team, const LatentAttention *call) {
    const LatentBatch *batch = &call->batch;
    int64_t heads = least(batch->heads, GROUP_HEADS);
    int64_t scratch_floats = 2 * heads * head_floats(call) + scorer_floats(&batch->cache, heads);
    Stages stages = {call, attend_group, merge_head, scratch_floats, batch->heads};
    Token *tokens;
    Status status = list_tokens(batch, &tokens);
    if (status == OK && call->selected) status = keep_selected(call, tokens);
    if (status == OK) {
        plan_tasks(call, team_size(team), tokens);
        status = run_tokens(team, &stages, tokens, batch->tokens);
    }
    free(tokens);
    return status;
}
