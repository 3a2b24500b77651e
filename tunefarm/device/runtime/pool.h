/* The threads behind a kernel's parallel loops. */
#ifndef TUNEFARM_POOL_H
#define TUNEFARM_POOL_H

#include "tvm_abi.h"

/* TVMBackendParallelLaunch. Each task takes its share of the work from group->task_count, which is ours to choose. */
int tf_parallel_launch(tvm_task task, void *closure, int wanted_tasks);

/* TVMBackendParallelBarrier. */
int tf_parallel_barrier(int task, tvm_task_group *group);

#endif
