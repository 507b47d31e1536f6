// Every layer of a plain transformer in one call. Weights flush the interpreter out of the caches
// between any two kernels, which makes calling them one by one from Python slow.
#include <stdlib.h>

#include "kernels.h"

static Status run_layer(Team *team, DenseStack *call, const DenseLayer *layer, float *normed,
                        float *wide) {
    float *x = call->x;
    int64_t tokens = call->rotate.tokens, size = layer->qkv.in_size;
    rms_norm(team, &(Norm){x, layer->attention_norm, normed, tokens, size, layer->eps});
    Status status = linear(team, &(Linear){layer->qkv, normed, .out = wide, .tokens = tokens});
    call->rotate.query_weight = layer->query_weight;
    call->rotate.key_weight = layer->key_weight;
    call->rotate.eps = layer->eps;
    call->attention.key_bias = layer->key_bias;
    if (status == OK) status = rotate_and_store(team, &call->rotate);
    if (status == OK) status = attend(team, &call->attention);
    if (status == OK) status = linear(team, &(Linear){layer->output, wide, x, x, .tokens = tokens});
    if (status != OK) return status;

    rms_norm(team, &(Norm){x, layer->mlp_norm, normed, tokens, size, layer->eps});
    status = linear(team, &(Linear){layer->gate_up, normed, NULL, wide, tokens, layer->activation});
    if (status == OK) status = linear(team, &(Linear){layer->down, wide, x, x, .tokens = tokens});
    return status;
}

Status run_dense_stack(Team *team, const DenseStack *given) {
    DenseStack call = *given;
    const DenseLayer *first = call.layers;
    // Two buffers take turns, so that a step's activations stay in as little cache as they can.
    int64_t narrow_floats = call.rotate.tokens * most(first->qkv.in_size, first->output.in_size);
    int64_t wide_floats = call.rotate.tokens * most(first->qkv.out_size, first->down.in_size);
    narrow_floats = ceil_div(narrow_floats, LINE_BYTES) * LINE_BYTES;
    wide_floats = ceil_div(wide_floats, LINE_BYTES) * LINE_BYTES;
    float *narrow = aligned_alloc(LINE_BYTES, (narrow_floats + wide_floats) * sizeof(float));
    if (!narrow) return OUT_OF_MEMORY;
    float *wide = narrow + narrow_floats;
    call.rotate.qkv = call.attention.out = wide;
    call.attention.queries = call.rotate.queries = narrow;

    Status status = OK;
    for (int64_t i = 0; i < call.rotate.pool.layers && status == OK; i++) {
        call.rotate.pool.layer = call.attention.pool.layer = i;
        status = run_layer(team, &call, &call.layers[i], narrow, wide);
    }
    free(narrow);
    return status;
}
