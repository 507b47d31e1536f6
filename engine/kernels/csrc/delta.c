// A gated delta net, between its projections. delta.py has the rule and the stored state's format.
//
// Prompts fold token by token too. A closed form for a run of tokens would round by where the run
// starts, which a hit or a chunk's size decides.
#include <math.h>
#include <stdlib.h>

#include "simd.h"

// A matrix's columns never mix, so one panel of them stays in L1 while this many tokens pass.
enum { BLOCK_TOKENS = 32 };

// Both as in delta.py.
#define UNIT_EPS 1e-6f
#define LEAST_LOG_DECAY (-40)

static int64_t value_channels(const DeltaHead *head) { return head->group * head->value_dim; }
static int64_t channels(const DeltaHead *head) { return 2 * head->key_dim + value_channels(head); }
static int64_t matrix_floats(const DeltaHead *head) { return head->key_dim * value_channels(head); }
static int64_t history_floats(const DeltaHead *head) {
    return (head->conv_tokens - 1) * channels(head);
}

// The matrices as [group][panel][key_dim][PANEL], padded with zeros.
static int64_t panel_floats(const DeltaHead *head) {
    return head->group * ceil_div(head->value_dim, PANEL) * head->key_dim * PANEL;
}

// One key head of one row.
typedef struct {
    const DeltaHead *head;
    const DeltaWeights *weights;
    int64_t key_head;
    // At the row's first token. A token's inputs are followed by its gates.
    const float *inputs, *strength_logits;
    float *out;
    int64_t projected_stride, out_stride;
    // In the thread's scratch. `convolved` is [BLOCK_TOKENS][channels].
    float *panels, *history, *convolved;
    // What the thread will probably read next. It is fetched while these matrices are folded.
    const float *next_state;
} Sequence;

static float *state_at(const Delta *call, int64_t page, int64_t key_head) {
    const DeltaHead *head = &call->weights.head;
    int64_t state = (page * call->weights.heads + key_head) * call->layers + call->layer;
    return call->pool + state * (matrix_floats(head) + history_floats(head));
}

// Tokens before the row's first are negative.
static const float *input_at(const Sequence *sequence, int64_t token) {
    const DeltaHead *head = sequence->head;
    if (token >= 0) return sequence->inputs + token * sequence->projected_stride;
    return sequence->history + (token + head->conv_tokens - 1) * channels(head);
}

INLINE void copy_panel_row(float *stored, float *panel_row, int64_t count, bool to_panel) {
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
        if (to_panel) store(panel_row + i, load_some(stored + i, most(0, count - i)));
        else store_some(stored + i, load(panel_row + i), most(0, count - i));
    }
}

INLINE void copy_matrices(const DeltaHead *head, float *stored, float *panels, bool to_panels) {
    int64_t width = head->value_dim, rows = head->key_dim, whole_width = width / PANEL * PANEL;
    int64_t padded_width = ceil_div(width, PANEL) * PANEL;
    for (int64_t member = 0; member < head->group; member++, panels += padded_width * rows)
        for (int64_t row = 0; row < rows; row++, stored += width) {
            float *at = panels + row * PANEL;
            for (int64_t i = 0; i < whole_width; i += PANEL, at += rows * PANEL)
                copy_panel_row(stored + i, at, PANEL, to_panels);
            if (whole_width < width)
                copy_panel_row(stored + whole_width, at, width - whole_width, to_panels);
        }
}

INLINE void scale_to_length(float *x, int64_t size, float length) {
    float scale = length / sqrtf(sum_of_squares(x, size) + UNIT_EPS);
    for (int64_t i = 0; i < size; i += LANES)
        store_some(x + i, load_some(x + i, size - i) * scale, size - i);
}

// Leaves the token's query, key and values in `to`.
INLINE void convolve(const Sequence *sequence, int64_t token, float *to) {
    const DeltaHead *head = sequence->head;
    int64_t size = channels(head), taps = head->conv_tokens;
    const float *weights = sequence->weights->conv + sequence->key_head * taps * size;
    for (int64_t i = 0; i < size; i += LANES) {
        Vec sum = splat(0);
        for (int64_t tap = 0; tap < taps; tap++)
            sum = fmadd(load_some(input_at(sequence, token + tap + 1 - taps) + i, size - i),
                        load_some(weights + tap * size + i, size - i), sum);
        store_some(to + i, times_sigmoid(sum, sum), size - i);
    }
    scale_to_length(to, head->key_dim, 1 / sqrtf(head->key_dim));
    scale_to_length(to + head->key_dim, head->key_dim, 1);
}

typedef struct {
    float strength, decay;
} Step;

// In double precision, so that rounding to a float all but hides where versions of libm differ.
static Step step_of(const Sequence *sequence, int64_t token, int64_t member) {
    int64_t group = sequence->head->group, value_head = sequence->key_head * group + member;
    const float *logits = sequence->strength_logits + token * sequence->projected_stride;
    double a = logits[group + member] + sequence->weights->step_bias[value_head];
    double softplus = (a > 0 ? a : 0) + log1p(exp(-fabs(a)));
    double log_decay = -sequence->weights->decay_rate[value_head] * softplus;
    return (Step){.strength = 1 / (1 + exp(-logits[member])),
                  .decay = log_decay <= LEAST_LOG_DECAY ? 0 : exp(log_decay)};
}

// Folds a block into `count` columns of a matrix, from value channel `first` on.
static SIMD __attribute__((noinline)) void fold(const Sequence *sequence, const Step *steps,
                                                int64_t tokens, int64_t first, int64_t count,
                                                Vec panel[][2], float *out) {
    int64_t dim = sequence->head->key_dim, size = channels(sequence->head);
    const float *query = sequence->convolved, *key = query + dim, *value = key + dim + first;
    // What the matrix holds for the token's key, before the token's decay.
    Vec held[2] = {0};
    // Each of a token's two passes asks for half of the same panel's bytes in the next state.
    const float *ahead = sequence->next_state + ((float *)panel - sequence->panels);
    for (int64_t row = 0; row < dim; row++) {
        __builtin_prefetch(ahead + row * LANES, 0, 2);
        UNROLL for (int half = 0; half < 2; half++)
            held[half] = fmadd(splat(key[row]), panel[row][half], held[half]);
    }

    for (int64_t token = 0; token < tokens; token++, query += size, key += size, value += size) {
        Vec decay = splat(steps[token].decay), write[2], read[2] = {0};
        UNROLL for (int half = 0; half < 2; half++) {
            Vec wanted = load_some(value + half * LANES, most(0, count - half * LANES));
            write[half] = steps[token].strength * (wanted - decay * held[half]);
            held[half] = splat(0);
        }
        // One pass also reads for the next token, with the same chain of FMAs as the loop above.
        const float *next_key = token + 1 < tokens ? key + size : key;
        for (int64_t row = 0; row < dim; row++) {
            __builtin_prefetch(ahead + (dim + row) * LANES, 0, 2);
            Vec queried = splat(query[row]), written = splat(key[row]), next = splat(next_key[row]);
            UNROLL for (int half = 0; half < 2; half++) {
                Vec x = panel[row][half] = fmadd(written, write[half], decay * panel[row][half]);
                read[half] = fmadd(queried, x, read[half]);
                held[half] = fmadd(next, x, held[half]);
            }
        }
        UNROLL for (int half = 0; half < 2; half++)
            store_some(out + token * sequence->out_stride + first + half * LANES, read[half],
                       most(0, count - half * LANES));
    }
}

INLINE void norm_and_gate(const Sequence *sequence, int64_t token, int64_t member) {
    int64_t size = sequence->head->value_dim;
    float *out = sequence->out + token * sequence->out_stride + member * size;
    const float *gates = input_at(sequence, token) + channels(sequence->head) + member * size;
    normalise(out, sequence->weights->norm, out, size, sequence->weights->norm_eps);
    for (int64_t i = 0; i < size; i += LANES) {
        Vec gate = load_some(gates + i, size - i);
        store_some(out + i, load_some(out + i, size - i) * times_sigmoid(gate, gate), size - i);
    }
}

INLINE void mix_block(const Sequence *sequence, int64_t first_token, int64_t tokens) {
    const DeltaHead *head = sequence->head;
    for (int64_t i = 0; i < tokens; i++)
        convolve(sequence, first_token + i, sequence->convolved + i * channels(head));
    Vec(*panel)[2] = (Vec(*)[2])sequence->panels;
    for (int64_t member = 0; member < head->group; member++) {
        Step steps[BLOCK_TOKENS];
        for (int64_t i = 0; i < tokens; i++) steps[i] = step_of(sequence, first_token + i, member);
        for (int64_t i = 0; i < head->value_dim; i += PANEL, panel += head->key_dim)
            fold(sequence, steps, tokens, member * head->value_dim + i, head->value_dim - i, panel,
                 sequence->out + first_token * sequence->out_stride);
        for (int64_t i = 0; i < tokens; i++) norm_and_gate(sequence, first_token + i, member);
    }
}

typedef struct {
    const Delta *call;
    float *scratch;
    int64_t scratch_floats;
} Job;

static Sequence sequence_of(const Delta *call, int64_t row, int64_t key_head, float *scratch) {
    const DeltaHead *head = &call->weights.head;
    int64_t heads = call->weights.heads, head_inputs = channels(head) + value_channels(head);
    int64_t stride = heads * (head_inputs + 2 * head->group), start = call->row_starts[row];
    const float *projected = call->projected + start * stride;
    return (Sequence){
        .head = head,
        .weights = &call->weights,
        .key_head = key_head,
        .inputs = projected + key_head * head_inputs,
        .strength_logits = projected + heads * head_inputs + key_head * 2 * head->group,
        .out = call->out + (start * heads + key_head) * value_channels(head),
        .projected_stride = stride,
        .out_stride = heads * value_channels(head),
        .panels = scratch,
        .history = scratch + panel_floats(head),
        .convolved = scratch + panel_floats(head) + history_floats(head),
    };
}

// NULL if there is no such task, or it starts from zeros.
static const float *source_of_task(const Delta *call, int64_t task) {
    int64_t row = task / call->weights.heads;
    if (row == call->rows || call->state_pages[row][0] < 0) return NULL;
    return state_at(call, call->state_pages[row][0], task % call->weights.heads);
}

static SIMD void delta_task(const void *argument, int64_t task, int member) {
    const Job *job = argument;
    const Delta *call = job->call;
    const DeltaHead *head = &call->weights.head;
    int64_t row = task / call->weights.heads, key_head = task % call->weights.heads;
    int64_t source = call->state_pages[row][0], target = call->state_pages[row][1];
    int64_t tokens = call->row_starts[row + 1] - call->row_starts[row];
    float *scratch = job->scratch + member * job->scratch_floats;
    Sequence sequence = sequence_of(call, row, key_head, scratch);
    sequence.next_state = source_of_task(call, task + 1);
    if (!sequence.next_state) sequence.next_state = scratch;

    if (source < 0) {
        memset(scratch, 0, (panel_floats(head) + history_floats(head)) * sizeof(float));
    } else {
        float *state = state_at(call, source, key_head);
        copy_matrices(head, state, sequence.panels, true);
        memcpy(sequence.history, state + matrix_floats(head), history_floats(head) * sizeof(float));
    }
    for (int64_t first = 0; first < tokens; first += BLOCK_TOKENS)
        mix_block(&sequence, first, least(BLOCK_TOKENS, tokens - first));
    if (target < 0) return;

    float *state = state_at(call, target, key_head), *history = state + matrix_floats(head);
    copy_matrices(head, state, sequence.panels, false);
    for (int64_t i = 1 - head->conv_tokens; i < 0; i++, history += channels(head))
        memcpy(history, input_at(&sequence, tokens + i), channels(head) * sizeof(float));
}

Status mix_delta(Team *team, const Delta *call) {
    for (int64_t row = 0; row < call->rows; row++)
        if (most(call->state_pages[row][0], call->state_pages[row][1]) >= call->pages)
            return OUT_OF_RANGE;

    const DeltaHead *head = &call->weights.head;
    int64_t floats = panel_floats(head) + history_floats(head) + BLOCK_TOKENS * channels(head);
    // Whole cache lines, so that threads share none.
    Job job = {call, .scratch_floats = ceil_div(floats, PANEL) * PANEL};
    job.scratch = aligned_alloc(LINE_BYTES, team_size(team) * job.scratch_floats * sizeof(float));
    if (!job.scratch) return OUT_OF_MEMORY;
    team_run(team, delta_task, &job, call->rows * call->weights.heads);
    free(job.scratch);
    return OK;
}
