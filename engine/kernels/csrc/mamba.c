// Prompts are scanned token by token, as in delta.c and for the same reason.
#include "mamba.h"

#include <stdlib.h>

#include "simd.h"

// A matrix's columns never mix, so a few vectors of them stay in L1 while this many tokens pass.
enum { BLOCK_TOKENS = 32, SCAN_VECTORS = 4, SCAN_COLUMNS = SCAN_VECTORS * LANES };

// Below this a decay counts as 0. Its products would be denormal, which a CPU multiplies slowly.
#define LEAST_LOG_DECAY (-40)

static int64_t value_channels(const MambaGroup *group) { return group->heads * group->head_dim; }
static int64_t channels(const MambaGroup *group) {
    return value_channels(group) + 2 * group->state_dim;
}
static int64_t matrix_floats(const MambaGroup *group) {
    return group->state_dim * value_channels(group);
}
static int64_t state_floats(const MambaGroup *group) {
    return matrix_floats(group) + (group->conv_tokens - 1) * channels(group);
}

// One group of one row.
typedef struct {
    const MambaWeights *weights;
    int64_t index;  // of the group
    // At the row's first token. A token's inputs are followed by its gates and its heads' dt.
    const float *inputs;
    float *out;
    int64_t projected_stride, out_stride;
    float *matrices, *history;  // in the target page
    float *convolved;           // [BLOCK_TOKENS][channels], in the thread's scratch
} Sequence;

// Tokens before the row's first are negative.
static const float *input_at(const Sequence *sequence, int64_t token) {
    const MambaGroup *group = &sequence->weights->group;
    if (token >= 0) return sequence->inputs + token * sequence->projected_stride;
    return sequence->history + (token + group->conv_tokens - 1) * channels(group);
}

// Leaves the token's x, B and C in `to`.
INLINE void convolve(const Sequence *sequence, int64_t token, float *to) {
    const MambaWeights *weights = sequence->weights;
    int64_t size = channels(&weights->group), taps = weights->group.conv_tokens;
    const float *conv = weights->conv + sequence->index * taps * size;
    for (int64_t i = 0; i < size; i += LANES) {
        Vec sum = load_some(weights->conv_bias + sequence->index * size + i, size - i);
        for (int64_t tap = 0; tap < taps; tap++)
            sum = fmadd(load_some(input_at(sequence, token + tap + 1 - taps) + i, size - i),
                        load_some(conv + tap * size + i, size - i), sum);
        store_some(to + i, times_sigmoid(sum, sum), size - i);
    }
}

typedef struct {
    float size, decay;
} Step;

// In double precision, so that rounding to a float all but hides where versions of libm differ.
static Step step_of(const Sequence *sequence, int64_t token, int64_t head) {
    const MambaWeights *weights = sequence->weights;
    const MambaGroup *group = &weights->group;
    int64_t at = sequence->index * group->heads + head;
    const float *dt = input_at(sequence, token) + channels(group) + value_channels(group);
    double logit = dt[head] + weights->step_bias[at];
    double size = (logit > 0 ? logit : 0) + log1p(exp(-fabs(logit)));
    double log_decay = -weights->decay_rate[at] * size;
    return (Step){size, log_decay <= LEAST_LOG_DECAY ? 0 : exp(log_decay)};
}

// Passes a block through `count` columns of a head's matrix, which fill at most `vectors`.
INLINE void scan(int vectors, int64_t count, const Sequence *sequence, const Step *steps,
                 int64_t tokens, int64_t head, int64_t column, float *out) {
    const MambaGroup *group = &sequence->weights->group;
    int64_t rows = group->state_dim, width = group->head_dim, channel = head * width + column;
    float *matrix = sequence->matrices + head * rows * width + column;
    float skip = sequence->weights->skip[sequence->index * group->heads + head];
    for (int64_t token = 0; token < tokens; token++, out += sequence->out_stride) {
        const float *x = sequence->convolved + token * channels(group);
        const float *b = x + value_channels(group), *c = b + rows;
        Vec decay = splat(steps[token].decay), write[SCAN_VECTORS], read[SCAN_VECTORS];
        UNROLL for (int i = 0; i < vectors; i++) {
            Vec input = load_some(x + channel + i * LANES, count - i * LANES);
            write[i] = steps[token].size * input;
            read[i] = skip * input;
        }
        for (int64_t row = 0; row < rows; row++) {
            Vec written = splat(b[row]), queried = splat(c[row]);
            UNROLL for (int i = 0; i < vectors; i++) {
                float *at = matrix + row * width + i * LANES;
                Vec held = fmadd(written, write[i], decay * load_some(at, count - i * LANES));
                store_some(at, held, count - i * LANES);
                read[i] = fmadd(queried, held, read[i]);
            }
        }
        UNROLL for (int i = 0; i < vectors; i++)
            store_some(out + channel + i * LANES, read[i], count - i * LANES);
    }
}

INLINE void gate_and_norm(const Sequence *sequence, int64_t token) {
    const MambaWeights *weights = sequence->weights;
    int64_t size = value_channels(&weights->group);
    float *out = sequence->out + token * sequence->out_stride;
    const float *gates = input_at(sequence, token) + channels(&weights->group);
    for (int64_t i = 0; i < size; i += LANES) {
        Vec gate = load_some(gates + i, size - i);
        store_some(out + i, load_some(out + i, size - i) * times_sigmoid(gate, gate), size - i);
    }
    normalise(out, weights->norm + sequence->index * size, out, size, weights->norm_eps);
}

INLINE void mix_block(const Sequence *sequence, int64_t first_token, int64_t tokens) {
    const MambaGroup *group = &sequence->weights->group;
    float *out = sequence->out + first_token * sequence->out_stride;
    for (int64_t i = 0; i < tokens; i++)
        convolve(sequence, first_token + i, sequence->convolved + i * channels(group));
    for (int64_t head = 0; head < group->heads; head++) {
        Step steps[BLOCK_TOKENS];
        for (int64_t i = 0; i < tokens; i++) steps[i] = step_of(sequence, first_token + i, head);
        int64_t column = 0, width = group->head_dim;
        for (; column + SCAN_COLUMNS <= width; column += SCAN_COLUMNS)
            scan(SCAN_VECTORS, SCAN_COLUMNS, sequence, steps, tokens, head, column, out);
        for (; column < width; column += LANES)
            scan(1, width - column, sequence, steps, tokens, head, column, out);
    }
    for (int64_t i = 0; i < tokens; i++) gate_and_norm(sequence, first_token + i);
}

typedef struct {
    const Mamba *call;
    float *scratch;
    int64_t scratch_floats;
} Job;

static float *state_at(const Mamba *call, int64_t page, int64_t index) {
    int64_t state = (page * call->weights.groups + index) * call->layers + call->layer;
    return call->pool + state * state_floats(&call->weights.group);
}

static SIMD void mamba_task(const void *argument, int64_t task, int member) {
    const Job *job = argument;
    const Mamba *call = job->call;
    const MambaGroup *group = &call->weights.group;
    int64_t groups = call->weights.groups, row = task / groups, index = task % groups;
    int64_t start = call->row_starts[row], tokens = call->row_starts[row + 1] - start;
    int64_t source = call->state_pages[row][0], target = call->state_pages[row][1];
    int64_t projected = channels(group) + value_channels(group) + group->heads;
    float *state = state_at(call, target, index);
    Sequence sequence = {
        .weights = &call->weights,
        .index = index,
        .inputs = call->projected + (start * groups + index) * projected,
        .out = call->out + (start * groups + index) * value_channels(group),
        .projected_stride = groups * projected,
        .out_stride = groups * value_channels(group),
        .matrices = state,
        .history = state + matrix_floats(group),
        .convolved = job->scratch + member * job->scratch_floats,
    };

    size_t state_bytes = state_floats(group) * sizeof(float);
    if (source < 0) memset(state, 0, state_bytes);
    else if (source != target) memcpy(state, state_at(call, source, index), state_bytes);
    for (int64_t first = 0; first < tokens; first += BLOCK_TOKENS)
        mix_block(&sequence, first, least(BLOCK_TOKENS, tokens - first));
    // From the oldest on, since a short row shifts the history in place.
    float *history = sequence.history;
    for (int64_t i = 1 - group->conv_tokens; i < 0; i++, history += channels(group))
        memmove(history, input_at(&sequence, tokens + i), channels(group) * sizeof(float));
}

Status mix_mamba(Team *team, const Mamba *call) {
    for (int64_t row = 0; row < call->rows; row++) {
        int64_t source = call->state_pages[row][0], target = call->state_pages[row][1];
        if (target < 0 || most(source, target) >= call->pages) return OUT_OF_RANGE;
    }
    // BLOCK_TOKENS makes it whole cache lines, so that threads share none.
    Job job = {call, .scratch_floats = BLOCK_TOKENS * channels(&call->weights.group)};
    job.scratch = aligned_alloc(LINE_BYTES, team_size(team) * job.scratch_floats * sizeof(float));
    if (!job.scratch) return OUT_OF_MEMORY;
    team_run(team, mamba_task, &job, call->rows * call->weights.groups);
    free(job.scratch);
    return OK;
}
