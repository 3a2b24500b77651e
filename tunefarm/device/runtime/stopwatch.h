/* Timing kernels: on a GPU by its events, since a Jetson may sleep in a wait and wake late; else by the clock. */
#ifndef TUNEFARM_STOPWATCH_H
#define TUNEFARM_STOPWATCH_H

#include "gpu.h"

typedef struct {
    CUevent event;
    double clock_ms;
} tf_mark;

typedef struct {
    bool on_gpu;
    CUstream stream;
    tf_mark *marks;
    size_t laps, passed;
} tf_stopwatch;

/* A GPU's watch is made and used within the GPU's scope. It may be started again. After a failure it has no marks. */
tunefarm_status tf_stopwatch_new(tf_stopwatch *watch, bool on_gpu, CUstream stream, size_t laps);

tunefarm_status tf_stopwatch_start(tf_stopwatch *watch);

/* Ends a lap and starts the next, without waiting. */
tunefarm_status tf_stopwatch_lap(tf_stopwatch *watch);

/* Waits for the work, and gives the time of each lap. */
tunefarm_status tf_stopwatch_read(const tf_stopwatch *watch, double *laps_ms);
void tf_stopwatch_free(tf_stopwatch *watch);

#endif
