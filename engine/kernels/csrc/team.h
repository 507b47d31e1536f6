// A caller and its persistent threads, which share out the tasks of one job at a time.
#pragma once

#include <stdint.h>

typedef struct Team Team;

// `member` is below team_size(), and no two tasks of a job run under one at the same time.
typedef void Task(const void *job, int64_t task, int member);

// `size` counts the caller. Returns NULL and sets errno on failure.
Team *team_start(int size);
void team_stop(Team *team);
int team_size(const Team *team);

// Returns once tasks 0 to count - 1 have run. Any number of threads may call it at once.
void team_run(Team *team, Task *run, const void *job, int64_t count);
