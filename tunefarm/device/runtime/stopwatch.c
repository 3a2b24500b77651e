#include "stopwatch.h"

#include <stdlib.h>

tunefarm_status tf_stopwatch_new(tf_stopwatch *watch, bool on_gpu, CUstream stream, size_t laps) {
    *watch = (tf_stopwatch){on_gpu, stream, calloc(laps + 1, sizeof *watch->marks), laps, 0};
    if (!watch->marks) return tf_no_memory();
    tunefarm_status status = TUNEFARM_OK;
    for (size_t i = 0; on_gpu && status == TUNEFARM_OK && i <= laps; i++)
        status = TF_DRIVER(TUNEFARM_RUN_FAILED, cuEventCreate, &watch->marks[i].event, 0);
    if (status != TUNEFARM_OK) tf_stopwatch_free(watch);
    return status;
}

tunefarm_status tf_stopwatch_start(tf_stopwatch *watch) {
    watch->passed = 0;
    return tf_stopwatch_lap(watch);
}

tunefarm_status tf_stopwatch_lap(tf_stopwatch *watch) {
    tf_mark *mark = &watch->marks[watch->passed++];
    if (watch->on_gpu) return TF_DRIVER(TUNEFARM_RUN_FAILED, cuEventRecord, mark->event, watch->stream);
    mark->clock_ms = tf_now_ms();
    return TUNEFARM_OK;
}

tunefarm_status tf_stopwatch_read(const tf_stopwatch *watch, double *laps_ms) {
    if (watch->on_gpu) TF_TRY(tf_gpu_wait(watch->stream));
    for (const tf_mark *mark = watch->marks; mark < watch->marks + watch->laps; mark++) {
        float on_gpu_ms = 0;
        if (watch->on_gpu)
            TF_TRY(TF_DRIVER(TUNEFARM_RUN_FAILED, cuEventElapsedTime, &on_gpu_ms, mark[0].event, mark[1].event));
        *laps_ms++ = watch->on_gpu ? on_gpu_ms : mark[1].clock_ms - mark[0].clock_ms;
    }
    return TUNEFARM_OK;
}

void tf_stopwatch_free(tf_stopwatch *watch) {
    TF_GPU_SCOPE(scope, watch->on_gpu && watch->marks);
    for (size_t i = 0; scope.entered && i <= watch->laps; i++)
        if (watch->marks[i].event) tf_driver.cuEventDestroy_v2(watch->marks[i].event);
    free(watch->marks);
    watch->marks = NULL;
}
