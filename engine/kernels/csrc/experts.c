// A layer's experts in one call, with the sums of LoopedExperts.mix in experts.py. An expert of a
// few megabytes is read in little more time than the calls into torch around it would take.
#include <stdlib.h>

#include "simd.h"

// A choice is an index into `chosen`. Lists them expert by expert, and leaves each list's end.
static void sort_choices(const Mixture *call, int64_t *ends, int64_t *choices) {
    int64_t count = call->tokens * call->experts_per_token;
    memset(ends, 0, call->expert_count * sizeof *ends);
    for (int64_t choice = 0; choice < count; choice++) ends[call->chosen[choice]]++;
    for (int64_t expert = 0, start = 0; expert < call->expert_count; expert++) {
        int64_t length = ends[expert];
        ends[expert] = start;
        start += length;
    }
    for (int64_t choice = 0; choice < count; choice++)
        choices[ends[call->chosen[choice]]++] = choice;
}

INLINE void add_share(const float *y, float share, float *out, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        Vec sum = load_some(out + i, size - i) + load_some(y + i, size - i) * share;
        store_some(out + i, sum, size - i);
    }
}

static SIMD void run_expert(Team *team, const Mixture *call, const Expert *expert,
                            const int64_t *choices, int64_t tokens, float *scratch) {
    int64_t size = expert->gate_up.in_size, per_token = call->experts_per_token;
    float *rows = scratch, *inner = scratch + tokens * size;
    for (int64_t i = 0; i < tokens; i++)
        memcpy(rows + i * size, call->x + choices[i] / per_token * size, size * sizeof(float));
    linear(team, &(Linear){expert->gate_up, rows, NULL, inner, tokens, SILU});
    linear(team, &(Linear){.matrix = expert->down, .x = inner, .out = rows, .tokens = tokens});
    for (int64_t i = 0; i < tokens; i++)
        add_share(rows + i * size, call->shares[choices[i]],
                  call->out + choices[i] / per_token * size, size);
}

Status mix_experts(Team *team, const Mixture *call) {
    int64_t count = call->tokens * call->experts_per_token;
    for (int64_t choice = 0; choice < count; choice++)
        if (call->chosen[choice] < 0 || call->chosen[choice] >= call->expert_count)
            return OUT_OF_RANGE;

    const Matrix *down = &call->experts[0].down;
    int64_t *ends = malloc((call->expert_count + count) * sizeof *ends);
    int64_t scratch_bytes = call->tokens * (down->in_size + down->out_size) * sizeof(float);
    float *scratch = aligned_alloc(LINE_BYTES, ceil_div(scratch_bytes, LINE_BYTES) * LINE_BYTES);
    Status status = ends && scratch ? OK : OUT_OF_MEMORY;
    if (status == OK) {
        int64_t *choices = ends + call->expert_count;
        sort_choices(call, ends, choices);
        memset(call->out, 0, call->tokens * down->out_size * sizeof(float));
        for (int64_t expert = 0, start = 0, tokens; expert < call->expert_count; expert++)
            // A token that names an expert twice could make its list longer than the scratch.
            for (; (tokens = least(ends[expert] - start, call->tokens)); start += tokens)
                run_expert(team, call, &call->experts[expert], choices + start, tokens, scratch);
    }
    free(scratch);
    free(ends);
    return status;
}
