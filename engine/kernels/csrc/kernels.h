// The kernels, as module.c calls them. Arrays are contiguous, and activations are float32.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "team.h"

typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 } Dtype;
// The first two are a gated matrix's. RELU2, the square of ReLU, is for one without a gate.
typedef enum { SILU, GELU_TANH, RELU2 } Activation;
typedef enum { UNQUANTIZED, FP8, INT4, MXFP4 } Kind;

// setup.py builds these sources twice: with LANES as 8 for AVX2, and as 16 for AVX-512.
enum { PANEL = 2 * LANES, LINE_BYTES = 64 };

static inline int64_t dtype_bytes(Dtype dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT8 ? 1 : 2; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// As in weight.py.
typedef struct {
    Kind kind;
    int has_zeros;
    int64_t group_size;          // at most in_size
    const int64_t *input_order;  // NULL, or the element of x that each input stands for
} Quantization;

// Weights as [panel][in_size][PANEL], padded with zeros. A panel holds PANEL outputs, or, in a
// gated matrix, the gates of LANES outputs and then their up projections. codes.h has the layout
// of quantised ones.
typedef struct {
    char *panels;
    const float *bias;  // NULL, or one value for each row of the unpacked weight
    Dtype dtype;        // of the weights, or of their scales
    int64_t out_size, in_size;
    int gated;
    Quantization quantization;
} Matrix;

static inline int64_t panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }

static inline int64_t panel_count(const Matrix *matrix) {
    return ceil_div(matrix->out_size, panel_outputs(matrix));
}

static inline int64_t panel_bytes(const Matrix *matrix) {
    return matrix->in_size * PANEL * dtype_bytes(matrix->dtype);
}

// One layer of a pool laid out as [page][KV head][layer][K or V][token][dim].
typedef struct {
    char *memory;
    Dtype dtype;
    int64_t pages, kv_heads, layers, page_size, head_dim, layer;
} Pool;

static inline int64_t head_bytes(const Pool *pool) {
    return pool->head_dim * dtype_bytes(pool->dtype);
}

// From a token's key to its value.
static inline int64_t value_offset_bytes(const Pool *pool) {
    return pool->page_size * head_bytes(pool);
}

static inline char *key_at(const Pool *pool, int64_t page, int64_t kv_head, int64_t offset) {
    int64_t block = (page * pool->kv_heads + kv_head) * pool->layers + pool->layer;
    return pool->memory + (block * 2 * pool->page_size + offset) * head_bytes(pool);
}

typedef struct {
    Matrix matrix;
    const float *x, *residual;  // `residual` is NULL or may be `out`
    float *out;
    int64_t tokens;
    Activation activation;
} Linear;

typedef struct {
    const float *x, *weight;
    float *out;
    int64_t tokens, size;
    float eps;
} Norm;

typedef struct {
    Pool pool;
    float *qkv;  // overwritten
    float *queries;
    const float *cos, *sin;
    const int64_t *slots;
    int64_t tokens, heads;
    const float *query_weight, *key_weight;  // both NULL where heads have no norm
    float eps;
    int is_normed;  // whether the caller has normalised the heads
} Rotate;

// What attention adds to the keys that it reads, as in interface.py.
typedef struct {
    const char *table;  // NULL, or [KV head][position][dim]
    Dtype dtype;
    int64_t positions;
} KeyBias;

typedef struct {
    Pool pool;
    const float *queries;
    float *out;
    const int32_t *row_starts, *context_tokens, *page_tables;
    int64_t rows, table_pages, heads;
    int64_t window_tokens;  // 0 where a query sees its whole context
    const float *sinks;     // NULL, or a logit for each query head
    float softcap;          // 0 for none
    int chunked;            // whether windows begin at multiples of window_tokens
    KeyBias key_bias;
} Attention;

// Full attention and a gated MLP, each after a norm and added to its input.
typedef struct {
    const float *attention_norm, *mlp_norm;
    Matrix qkv, output, gate_up, down;
    const float *query_weight, *key_weight;  // as a Rotate's
    float eps;
    Activation activation;
    KeyBias key_bias;
} DenseLayer;

typedef struct {
    const DenseLayer *layers;  // one for each of the pool's, and all of one shape
    float *x;                  // overwritten with the result
    // Each has the batch and the pool. Their activations and weights are left to the layers.
    Rotate rotate;
    Attention attention;
} DenseStack;

// One product of a layer's experts. Without `shares`, `x` has a row for each token, and `out` one
// for each entry of `chosen`, sorted by expert. With them it is the other way round: a token gets
// the sum of its products, each times its share, in the order of the experts.
typedef struct {
    const Matrix *matrices;  // one for each expert, and all of one shape
    int64_t experts;
    const float *x;
    const int64_t *chosen;  // [token][experts_per_token], as `shares` is
    const float *shares;
    float *out;
    int64_t tokens, experts_per_token;
    Activation activation;
} GroupedLinear;

// This and the next are as in delta.py.
typedef struct {
    int64_t group, key_dim, value_dim, conv_tokens;
} DeltaHead;

typedef struct {
    DeltaHead head;
    int64_t heads;
    const float *conv, *decay_rate, *step_bias, *norm;
    float norm_eps;
} DeltaWeights;

typedef struct {
    DeltaWeights weights;
    float *pool;  // [page][key head][layer][a head's floats]
    int64_t pages, layers, layer;
    const float *projected;
    float *out;
    const int32_t *row_starts;
    const int32_t (*state_pages)[2];  // each row's source and target; -1 for none
    int64_t rows;
} Delta;

typedef enum { OK, OUT_OF_RANGE, OUT_OF_MEMORY } Status;

// [out_size, in_size], or for a gated matrix two of those. Quantised, it is as in weight.py.
typedef struct {
    const char *values, *scales, *zeros;
} Unpacked;

int64_t packed_bytes(const Matrix *matrix);
void pack(Team *team, const Matrix *matrix, const Unpacked *weight);
Status embed(const Matrix *table, const int64_t *token_ids, int64_t tokens, float *out);
Status linear(Team *team, const Linear *call);
// The matrix is those of `heads` stacked, each unquantised and a multiple of 64 outputs high. A
// token has an input for each.
void multiply_heads(Team *team, const Linear *call, int64_t heads);
void rms_norm(Team *team, const Norm *call);
Status rotate_and_store(Team *team, const Rotate *call);
Status attend(Team *team, const Attention *call);
Status grouped_linear(Team *team, const GroupedLinear *call);
Status mix_delta(Team *team, const Delta *call);
Status run_dense_stack(Team *team, const DenseStack *call);
