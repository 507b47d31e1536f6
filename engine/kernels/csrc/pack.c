// Copies weights into panels, and rows of them back out.
#include "codes.h"
#include "tile.h"

typedef struct {
    const Matrix *matrix;
    const Unpacked *weight;
} Job;

// The row of the unpacked weight, or -1 for padding. Columns may run on into later panels.
static int64_t row_of(const Matrix *matrix, int64_t panel, int64_t column) {
    int64_t outputs = panel_outputs(matrix);
    int64_t output = (panel + column / PANEL) * outputs + column % outputs;
    return output < matrix->out_size ? output + column % PANEL / outputs * matrix->out_size : -1;
}

INLINE void pack_panel(Dtype dtype, const Job *job, int64_t panel) {
    const Matrix *matrix = job->matrix;
    int64_t bytes = dtype_bytes(dtype), depth = matrix->in_size;
    char *start = matrix->panels + panel * panel_bytes(matrix);
    memset(start, 0, panel_bytes(matrix));
    for (int64_t column = 0; column < PANEL; column++) {
        int64_t row = row_of(matrix, panel, column);
        if (row < 0) continue;
        const char *from = job->weight->values + row * depth * bytes;
        char *to = start + panel_position(dtype, column) * bytes;
        for (int64_t k = 0; k < depth; k++) memcpy(to + k * PANEL * bytes, from + k * bytes, bytes);
    }
}

static SIMD void pack_task(const void *argument, int64_t panel, int member) {
    (void)member;
    const Job *job = argument;
    WITH_CONSTANT_DTYPE(job->matrix->dtype, pack_panel, job, panel);
}

static void pack_strip_task(const void *argument, int64_t strip, int member) {
    (void)member;
    const Matrix *matrix = ((const Job *)argument)->matrix;
    const Unpacked *weight = ((const Job *)argument)->weight;
    Kind kind = matrix->quantization.kind;
    int64_t row_steps = matrix->in_size / step_depth(kind);
    int64_t group_steps = matrix->quantization.group_size / step_depth(kind);
    int64_t groups = ceil_div(row_steps, group_steps), scale_bytes = dtype_bytes(matrix->dtype);
    char *start = matrix->panels + strip * strip_bytes(matrix);
    memset(start, 0, strip_bytes(matrix));
    for (int64_t column = 0; column < STRIP; column++) {
        int64_t row = row_of(matrix, strip * STRIP_PANELS, column);
        for (int64_t group = 0; row >= 0 && group < groups; group++) {
            char *to = start + group * group_bytes(matrix);
            int64_t index = row * groups + group, first = group * group_steps;
            memcpy(to + column * scale_bytes, weight->scales + index * scale_bytes, scale_bytes);
            if (weight->zeros) to[STRIP * scale_bytes + column] = weight->zeros[index];
            to += header_bytes(matrix) + step_position(kind, column);
            const char *from = weight->values + row * row_steps + first;
            for (int64_t i = 0, steps = least(group_steps, row_steps - first); i < steps; i++)
                to[i * STRIP] = from[i];
        }
    }
}

int64_t packed_bytes(const Matrix *matrix) {
    if (matrix->quantization.kind) return strip_count(matrix) * strip_bytes(matrix);
    return panel_count(matrix) * panel_bytes(matrix);
}

void pack(Team *team, const Matrix *matrix, const Unpacked *weight) {
    Job job = {matrix, weight};
    if (matrix->quantization.kind) team_run(team, pack_strip_task, &job, strip_count(matrix));
    else team_run(team, pack_task, &job, panel_count(matrix));
}

INLINE void copy_row(const Matrix *table, int64_t row, float *out) {
    const char *from = table->panels + row / PANEL * panel_bytes(table);
    for (int64_t k = 0; k < table->in_size; k++, from += PANEL * dtype_bytes(table->dtype)) {
        Vec halves[2];
        widen_panel_row(table->dtype, from, &halves[0], &halves[1]);
        out[k] = halves[row % PANEL / LANES][row % LANES];
    }
}

static void dequantize_row(const Matrix *table, int64_t row, float *out) {
    enum { SLICE_DEPTH = 64 };
    _Alignas(LINE_BYTES) float panels[SLICE_DEPTH * STRIP];
    const int64_t *order = table->quantization.input_order;
    for (int64_t first = 0; first < table->in_size; first += SLICE_DEPTH) {
        int64_t depth = least(SLICE_DEPTH, table->in_size - first);
        dequantize_strip(table, row / STRIP, first, depth, panels);
        const float *from = panels + row % STRIP / PANEL * depth * PANEL + row % PANEL;
        for (int64_t k = first; k < first + depth; k++, from += PANEL)
            out[order ? order[k] : k] = *from;
    }
}

SIMD Status embed(const Matrix *table, const int64_t *token_ids, int64_t tokens, float *out) {
    for (int64_t token = 0; token < tokens; token++) {
        int64_t id = token_ids[token];
        if (id < 0 || id >= table->out_size) return OUT_OF_RANGE;
        if (table->quantization.kind) dequantize_row(table, id, out + token * table->in_size);
        else copy_row(table, id, out + token * table->in_size);
    }
    return OK;
}
