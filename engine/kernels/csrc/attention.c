// Cuts a batch's attention into tasks. No cut changes a result: see attention.h.
#include "attention.h"

#include <stdatomic.h>
#include <stdlib.h>

// Rows of several tokens go by splits too, which waste no lanes and share out evenly, up to where
// chunks are faster. Partial results grow with queries times splits, so a batch has a limit.
enum { MOST_SPLIT_QUERIES = 128, MOST_PARTIAL_FLOATS = 4 << 20 };

typedef struct {
    Head head;
    int64_t first_task, tasks;
    bool by_splits;  // or else by chunks
    int64_t first_partial_float;
    _Atomic int64_t unfinished_splits;
} HeadPlan;

typedef struct {
    HeadPlan *plans;
    int64_t plan_count, tasks;
    float *partials, *scratch;
    int64_t partial_floats, scratch_floats;  // of all plans, and of each thread
} Job;

static HeadPlan *plan_of(const Job *job, int64_t task) {
    int64_t low = 0, high = job->plan_count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (job->plans[middle].first_task <= task) low = middle;
        else high = middle;
    }
    return &job->plans[low];
}

static void attention_task(const void *argument, int64_t task, int member) {
    const Job *job = argument;
    HeadPlan *plan = plan_of(job, task);
    int64_t part = task - plan->first_task;
    float *scratch = job->scratch + member * job->scratch_floats;
    if (!plan->by_splits) {
        // Later queries see more keys. Taking them first leaves short tasks for the job's end.
        attend_chunk(&plan->head, (plan->tasks - 1 - part) * CHUNK_QUERIES, scratch);
        return;
    }
    const Head *head = &plan->head;
    float *partials = job->partials + plan->first_partial_float;
    int64_t floats = partial_floats(query_count(head), head->pool->head_dim);
    attend_split(head, part, partials + part * floats, scratch);
    if (--plan->unfinished_splits == 0) merge_splits(head, plan->tasks, partials);
}

static int64_t row_window_tokens(const Attention *call, int64_t row) {
    int64_t context_tokens = most(1, call->context_tokens[row]);
    return call->window_tokens ? least(call->window_tokens, context_tokens) : context_tokens;
}

static bool row_is_in_range(const Attention *call, int64_t row) {
    int64_t tokens = call->row_starts[row + 1] - call->row_starts[row];
    Head head = {.window_tokens = row_window_tokens(call, row), .chunked = call->chunked};
    int64_t first_key = window_start(&head, call->context_tokens[row] - tokens);
    int64_t first_page = first_key / call->pool.page_size;
    int64_t pages = ceil_div(call->context_tokens[row], call->pool.page_size);
    if (pages > call->table_pages) return false;
    if (call->key_bias.table && call->context_tokens[row] > call->key_bias.positions) return false;
    const int32_t *table = call->page_tables + row * call->table_pages;
    for (int64_t i = first_page; i < pages; i++)
        if (table[i] < 0 || table[i] >= call->pool.pages) return false;
    return true;
}

static void plan_head(Job *job, const Attention *call, int64_t row, int64_t kv_head) {
    int64_t group = call->heads / call->pool.kv_heads, dim = call->pool.head_dim;
    int64_t start = (call->row_starts[row] * call->heads + kv_head * group) * dim;
    Head head = {
        .pool = &call->pool,
        .pages = call->page_tables + row * call->table_pages,
        .kv_head = kv_head,
        .group = group,
        .tokens = call->row_starts[row + 1] - call->row_starts[row],
        .context_tokens = call->context_tokens[row],
        .window_tokens = row_window_tokens(call, row),
        .chunked = call->chunked,
        .softcap = call->softcap * LOG2_E,
        .sinks = call->sinks ? call->sinks + kv_head * group : NULL,
        .key_bias = call->key_bias,
        .queries = call->queries + start,
        .out = call->out + start,
        .token_stride = call->heads * dim,
    };
    int64_t queries = query_count(&head), splits = split_count(&head);
    int64_t floats = splits * partial_floats(queries, dim);
    bool fits = job->partial_floats + floats <= MOST_PARTIAL_FLOATS;
    bool by_splits = head.tokens == 1 || (head.tokens && queries <= MOST_SPLIT_QUERIES && fits);
    int64_t tasks = by_splits ? splits : ceil_div(queries, CHUNK_QUERIES);
    job->plans[job->plan_count++] =
        (HeadPlan){head, job->tasks, tasks, by_splits, job->partial_floats, splits};
    job->tasks += tasks;
    if (by_splits) job->partial_floats += floats;
    int64_t scratch_floats =
        by_splits ? split_scratch_floats(queries, dim) : chunk_scratch_floats(dim);
    job->scratch_floats = most(job->scratch_floats, scratch_floats);
}

Status attend(Team *team, const Attention *call) {
    const Pool *pool = &call->pool;
    for (int64_t row = 0; row < call->rows; row++)
        if (!row_is_in_range(call, row)) return OUT_OF_RANGE;

    Job job = {.plans = malloc(call->rows * pool->kv_heads * sizeof(HeadPlan))};
    if (!job.plans) return OUT_OF_MEMORY;
    for (int64_t row = 0; row < call->rows; row++)
        for (int64_t kv_head = 0; kv_head < pool->kv_heads; kv_head++)
            plan_head(&job, call, row, kv_head);

    // Both sizes are whole cache lines, so threads share none.
    int64_t floats = job.partial_floats + team_size(team) * job.scratch_floats;
    job.partials = aligned_alloc(LINE_BYTES, floats * sizeof(float));
    Status status = job.partials ? OK : OUT_OF_MEMORY;
    if (status == OK) {
        job.scratch = job.partials + job.partial_floats;
        team_run(team, attention_task, &job, job.tasks);
    }
    free(job.partials);
    free(job.plans);
    return status;
}
