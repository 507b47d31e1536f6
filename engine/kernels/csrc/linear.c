// x @ weight.T for any number of tokens, with the bias, the gate and the residual fused in.
#include <stdlib.h>

#include "codes.h"
#include "tile.h"

// A task's slice of weights and the next one stay in L2 while its tokens pass over them.
enum { TASK_TOKENS = 16 * TILE_ROWS, TASK_PANELS = 4, SLICE_DEPTH = 768 };
// Up to this many tokens wait on memory alone, which a short lead serves best.
enum { STREAMING_TOKENS = 2, STREAMING_AHEAD_BYTES = 1024 };
// Up to this many tokens take quantised weights straight from registers. More of them share a slice
// that is dequantised once, and stays in L1.
enum { FUSED_TOKENS = LANES == 8 ? PAIRED_ROWS : 2 * PAIRED_ROWS, DEQUANTIZED_DEPTH = 128 };

typedef struct {
    Linear call;
    int64_t heads, task_tokens, task_panels, column_tasks, slice_depth;
} Job;

// Both are x * sigmoid(z), since (1 + tanh(u)) / 2 is sigmoid(2 * u).
INLINE Vec activate(Activation activation, Vec x) {
    Vec z = x;
    if (activation == GELU_TANH) z = 1.5957691216f * (x + 0.044715f * x * x * x);
    return times_sigmoid(x, z);
}

INLINE Vec biased(const Matrix *matrix, const float *sums, int64_t row, int64_t count) {
    if (!matrix->bias) return load(sums);
    return load(sums) + load_some(matrix->bias + row, count);
}

// Turns one token's sums over consecutive panels into outputs.
INLINE void finish(const Linear *call, const float *sums, int64_t token, int64_t first_panel,
                   int64_t panels) {
    const Matrix *matrix = &call->matrix;
    int64_t size = matrix->out_size;
    int64_t end = least(size, (first_panel + panels) * panel_outputs(matrix));
    for (int64_t i = first_panel * panel_outputs(matrix); i < end; i += LANES, sums += LANES) {
        Vec y = biased(matrix, sums, i, end - i);
        if (matrix->gated) {
            sums += LANES;
            y = activate(call->activation, y) * biased(matrix, sums, size + i, end - i);
        } else if (call->activation == RELU2) {
            y = larger(splat(0), y);
            y *= y;
        }
        if (call->residual) y += load_some(call->residual + token * size + i, end - i);
        store_some(call->out + token * size + i, y, end - i);
    }
}

INLINE void multiply_panels(Dtype dtype, int64_t rows, int64_t panels, Tile tile) {
    tile.depth_stride = 1;
    while (panels) {
        // Two panels at once load each factor half as often, and hide an FMA's latency in few rows.
        int64_t taken = rows <= PAIRED_ROWS && panels >= TILE_PANELS ? TILE_PANELS : 1;
        if (taken == 1) multiply_rows(dtype, rows, TILE_ROWS, 1, true, &tile);
        else multiply_rows(dtype, rows, PAIRED_ROWS, TILE_PANELS, true, &tile);
        tile.panel += taken * tile.panel_stride_bytes;
        tile.sums += taken * PANEL;
        panels -= taken;
    }
}

// Not inlined, so that the inner loops have the registers to themselves.
static SIMD __attribute__((noinline)) void multiply(Dtype dtype, int64_t rows, int64_t panels,
                                                    const Tile *tile) {
    WITH_CONSTANT_DTYPE(dtype, multiply_panels, rows, panels, *tile);
}

static SIMD void linear_task(const void *argument, int64_t task, int member) {
    (void)member;
    const Job *job = argument;
    const Linear *call = &job->call;
    const Matrix *matrix = &call->matrix;
    int64_t first_token = task / job->column_tasks * job->task_tokens;
    int64_t first_panel = task % job->column_tasks * job->task_panels;
    int64_t tokens = least(job->task_tokens, call->tokens - first_token);
    int64_t panels = least(job->task_panels, panel_count(matrix) - first_panel);
    int64_t tiles = ceil_div(tokens, TILE_ROWS), k_bytes = PANEL * dtype_bytes(matrix->dtype);

    _Alignas(LINE_BYTES) float sums[TASK_TOKENS * TASK_PANELS * PANEL];
    int64_t head = first_panel * job->heads / panel_count(matrix);
    const float *x = call->x + (first_token * job->heads + head) * matrix->in_size;
    Tile tile = {
        .row_stride = job->heads * matrix->in_size,
        .panel_stride_bytes = panel_bytes(matrix),
        .sums_stride = panels * PANEL,
        .ahead_step_bytes = ceil_div(k_bytes, tiles),
    };
    for (int64_t k = 0; k < matrix->in_size; k += job->slice_depth) {
        tile.depth = least(job->slice_depth, matrix->in_size - k);
        tile.panel = matrix->panels + first_panel * panel_bytes(matrix) + k * k_bytes;
        tile.resume = k > 0;
        bool last = k + tile.depth == matrix->in_size;
        // Each tile fetches its part of the next slice, so memory and arithmetic overlap evenly.
        tile.ahead_bytes = last ? panels * panel_bytes(matrix) - k * k_bytes : tile.depth * k_bytes;
        if (tokens <= STREAMING_TOKENS) tile.ahead_bytes = STREAMING_AHEAD_BYTES;
        for (int64_t i = 0, token = 0; i < tiles; i++) {
            int64_t rows = ceil_div(tokens - token, tiles - i);
            tile.x = x + token * tile.row_stride + k;
            tile.sums = sums + token * tile.sums_stride;
            multiply(matrix->dtype, rows, panels, &tile);
            tile.ahead_bytes += tile.depth * tile.ahead_step_bytes;
            for (int64_t row = 0; last && row < rows; row++)
                finish(call, tile.sums + row * tile.sums_stride, first_token + token + row,
                       first_panel, panels);
            token += rows;
        }
    }
}

// `sums` is [tokens][STRIP].
INLINE void multiply_dequantized(const Matrix *matrix, int64_t strip, const float *x,
                                 int64_t tokens, float *sums) {
    _Alignas(LINE_BYTES) float panels[DEQUANTIZED_DEPTH * STRIP];
    Tile tile = {.row_stride = matrix->in_size, .panel = (char *)panels, .sums_stride = STRIP};
    for (int64_t k = 0; k < matrix->in_size; k += tile.depth) {
        tile.depth = least(DEQUANTIZED_DEPTH, matrix->in_size - k);
        tile.panel_stride_bytes = tile.depth * PANEL * sizeof(float);
        tile.resume = k > 0;
        dequantize_strip(matrix, strip, k, tile.depth, panels);
        for (int64_t token = 0, rows; token < tokens; token += rows) {
            rows = next_tile_rows(tokens - token);
            tile.x = x + token * matrix->in_size + k;
            tile.sums = sums + token * STRIP;
            multiply(FLOAT32, rows, STRIP_PANELS, &tile);
        }
    }
}

static SIMD void quantized_task(const void *argument, int64_t task, int member) {
    (void)member;
    const Job *job = argument;
    const Linear *call = &job->call;
    const Matrix *matrix = &call->matrix;
    int64_t first_token = task / job->column_tasks * job->task_tokens;
    int64_t strip = task % job->column_tasks;
    int64_t tokens = least(job->task_tokens, call->tokens - first_token);
    const float *x = call->x + first_token * matrix->in_size;

    _Alignas(LINE_BYTES) float sums[TASK_TOKENS * STRIP];
    if (tokens > FUSED_TOKENS) multiply_dequantized(matrix, strip, x, tokens, sums);
    else
        for (int64_t token = 0, rows; token < tokens; token += rows) {
            rows = next_tile_rows(tokens - token);
            multiply_strip(matrix, strip, x + token * matrix->in_size, rows, sums + token * STRIP);
        }
    for (int64_t i = 0; i < tokens; i++)
        finish(call, sums + i * STRIP, first_token + i, strip * STRIP_PANELS, STRIP_PANELS);
}

static void run_linear(Team *team, const Linear *call, int64_t heads) {
    bool quantized = call->matrix.quantization.kind;
    int64_t depth = call->matrix.in_size, row_tasks = ceil_div(call->tokens, TASK_TOKENS);
    Job job = {
        .call = *call,
        .heads = heads,
        .task_tokens = ceil_div(ceil_div(call->tokens, row_tasks), TILE_ROWS) * TILE_ROWS,
        // With few tokens a job has few tasks, and only small ones share out evenly.
        .task_panels = row_tasks == 1 || heads > 1 ? TILE_PANELS : TASK_PANELS,
        .slice_depth = ceil_div(depth, ceil_div(depth, SLICE_DEPTH)),
    };
    if (quantized) job.task_panels = STRIP_PANELS;
    job.column_tasks = ceil_div(panel_count(&call->matrix), job.task_panels);
    int64_t tasks = ceil_div(call->tokens, job.task_tokens) * job.column_tasks;
    team_run(team, quantized ? quantized_task : linear_task, &job, tasks);
}

void multiply_heads(Team *team, const Linear *call, int64_t heads) {
    if (call->tokens) run_linear(team, call, heads);
}

static void reorder_task(const void *argument, int64_t token, int member) {
    (void)member;
    const Linear *call = argument;
    const int64_t *order = call->matrix.quantization.input_order;
    int64_t size = call->matrix.in_size;
    for (int64_t k = 0; k < size; k++)
        call->out[token * size + k] = call->x[token * size + order[k]];
}

Status linear(Team *team, const Linear *call) {
    if (!call->tokens) return OK;
    Linear ordered = *call;
    float *x = NULL;
    if (call->matrix.quantization.input_order) {
        if (!(x = malloc(call->tokens * call->matrix.in_size * sizeof *x))) return OUT_OF_MEMORY;
        team_run(team, reorder_task, &(Linear){call->matrix, .x = call->x, .out = x}, call->tokens);
        ordered.x = x;
    }
    run_linear(team, &ordered, 1);
    free(x);
    return OK;
}
