// Mamba-2, between its projections. mamba.py has the rule, these structures and the stored format.
#pragma once

#include "kernels.h"

typedef struct {
    int64_t heads, head_dim, state_dim, conv_tokens;
} MambaGroup;

typedef struct {
    MambaGroup group;
    int64_t groups;
    const float *conv, *conv_bias, *decay_rate, *step_bias, *skip, *norm;
    float norm_eps;
} MambaWeights;

typedef struct {
    MambaWeights weights;
    float *pool;  // [page][group][layer][a group's floats]
    int64_t pages, layers, layer;
    const float *projected;
    float *out;
    const int32_t *row_starts;
    const int32_t (*state_pages)[2];  // each row's source, or -1 for none, and its target
    int64_t rows;
} Mamba;

Status mix_mamba(Team *team, const Mamba *call);
