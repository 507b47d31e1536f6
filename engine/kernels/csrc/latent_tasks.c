#include "latent_tasks.h"

#include <stdlib.h>

// Tokens go in waves, whose partial results take no more than this unless one token's do.
enum { WAVE_FLOATS = 4 << 20, LINE_FLOATS = LINE_BYTES / sizeof(float) };

typedef struct {
    const Stages *stages;
    const Token *tokens;
    int64_t count;
    float *scratch;
} Wave;

Status list_tokens(const LatentBatch *batch, Token **tokens) {
    if (!(*tokens = malloc(most(1, batch->tokens) * sizeof(Token)))) return OUT_OF_MEMORY;
    int64_t index = 0;
    for (int64_t row = 0; row < batch->rows; row++) {
        int64_t end = batch->row_starts[row + 1], context_tokens = batch->context_tokens[row];
        int64_t used_pages = ceil_div(context_tokens, batch->cache.page_size);
        if (end > batch->tokens || end - index > context_tokens || used_pages > batch->table_pages)
            return OUT_OF_RANGE;
        const int32_t *pages = batch->page_tables + row * batch->table_pages;
        for (int64_t i = 0; i < used_pages; i++)
            if (pages[i] < 0 || pages[i] >= batch->cache.pages) return OUT_OF_RANGE;
        for (; index < end; index++)
            (*tokens)[index] = (Token){index, pages, .keys = context_tokens - (end - index) + 1};
    }
    return index == batch->tokens ? OK : OUT_OF_RANGE;
}

static int64_t whole_lines(int64_t floats) { return ceil_div(floats, LINE_FLOATS) * LINE_FLOATS; }

static void first_stage(const void *argument, int64_t task, int member) {
    const Wave *wave = argument;
    const Stages *stages = wave->stages;
    const Token *token = wave->tokens;
    for (int64_t left = wave->count; left > 1; left -= left / 2)
        if (token[left / 2].first_task <= task) token += left / 2;
    float *scratch = wave->scratch + member * whole_lines(stages->scratch_floats);
    stages->first(stages->call, token, task - token->first_task, scratch);
}

static void second_stage(const void *argument, int64_t task, int member) {
    (void)member;
    const Wave *wave = argument;
    const Stages *stages = wave->stages;
    const Token *token = &wave->tokens[task / stages->second_tasks];
    if (token->partial_floats) stages->second(stages->call, token, task % stages->second_tasks);
}

Status run_tokens(Team *team, const Stages *stages, Token *tokens, int64_t count) {
    int64_t total = 0, largest = 0;
    for (int64_t i = 0; i < count; i++) {
        total += whole_lines(tokens[i].partial_floats);
        largest = most(largest, whole_lines(tokens[i].partial_floats));
    }
    int64_t room = most(largest, least(total, WAVE_FLOATS));
    int64_t scratch_floats = team_size(team) * whole_lines(stages->scratch_floats);
    float *memory = aligned_alloc(LINE_BYTES, (room + scratch_floats) * sizeof(float));
    if (!memory) return OUT_OF_MEMORY;

    for (int64_t start = 0, end = 0; start < count; start = end) {
        int64_t tasks = 0, floats = 0;
        for (; end < count && floats + tokens[end].partial_floats <= room; end++) {
            tokens[end].first_task = tasks;
            tokens[end].partials = memory + floats;
            tasks += tokens[end].tasks;
            floats += whole_lines(tokens[end].partial_floats);
        }
        Wave wave = {stages, tokens + start, end - start, memory + room};
        team_run(team, first_stage, &wave, tasks);
        if (floats) team_run(team, second_stage, &wave, wave.count * stages->second_tasks);
    }
    free(memory);
    return OK;
}
