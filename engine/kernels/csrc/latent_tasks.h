// Shares out a batch's tokens among threads, for latent attention and for its indexer.
#pragma once

#include "latent.h"

typedef struct {
    int64_t index;  // in the batch
    const int32_t *pages;
    const int32_t *positions;  // of its keys, or NULL where they are 0, 1, 2 and so on
    int64_t keys;
    // Its tasks leave so many floats at `partials`, and any that do have a second stage to end them.
    int64_t tasks, partial_floats;
    // Set by run_tokens.
    int64_t first_task;
    float *partials;
} Token;

// Gives each token all the keys up to its own. The caller frees `tokens`, whatever the status.
Status list_tokens(const LatentBatch *batch, Token **tokens);

typedef struct {
    const void *call;
    void (*first)(const void *call, const Token *token, int64_t task, float *scratch);
    void (*second)(const void *call, const Token *token, int64_t task);
    int64_t scratch_floats, second_tasks;  // of each thread, and of each token
} Stages;

// Partials and scratch begin on a cache line, and are padded to the end of one.
Status run_tokens(Team *team, const Stages *stages, Token *tokens, int64_t count);
