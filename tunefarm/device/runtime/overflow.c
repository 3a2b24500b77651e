#include "overflow.h"

#include <fenv.h>
#include <string.h>

enum { HALF_MAGNITUDE = 0x7FFF, HALF_INFINITY = 0x7C00, HALF_NAN = 0x7E00 };

bool tf_take_cpu_overflow(void) {
    if (!fetestexcept(FE_OVERFLOW)) return false;
    feclearexcept(FE_OVERFLOW);
    return true;
}

void tf_raise_cpu_overflow(void) { feraiseexcept(FE_OVERFLOW); }

bool tf_holds_infinity(const tf_tensor *tensor, tf_span span) {
    const uint16_t *halves = tensor->dl.data;
    uint16_t found = 0;
    for (size_t start = span.first; start < tensor->elements; start += span.step)
        for (size_t i = start; i < start + span.count; i++) found |= (halves[i] & HALF_MAGNITUDE) == HALF_INFINITY;
    return found;
}

#if defined(__x86_64__)
float tf_narrow_in_software(float value) {
    uint32_t bits = isnan(value) ? HALF_NAN : tf_half_bits(value);
    if ((bits & HALF_MAGNITUDE) == HALF_INFINITY && isfinite(value)) tf_raise_cpu_overflow();
    float carrier;
    memcpy(&carrier, &bits, sizeof carrier);
    return carrier;
}
#endif

tunefarm_status tf_gpu_flag_new(tf_gpu_flag *flag) {
    TF_ON_GPU(true);
    void *word;
    TF_TRY(TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemHostAlloc, &word, sizeof *flag->word, CU_MEMHOSTALLOC_DEVICEMAP));
    flag->word = word;
    *flag->word = 0;
    return TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemHostGetDevicePointer_v2, &flag->on_gpu, word, 0);
}

void tf_gpu_flag_free(tf_gpu_flag *flag) {
    TF_GPU_SCOPE(scope, flag->word != NULL);
    if (scope.entered) tf_driver.cuMemFreeHost((void *)flag->word);
}

bool tf_gpu_flag_take(const tf_gpu_flag *flag) {
    if (!flag->word || !*flag->word) return false;
    *flag->word = 0;
    return true;
}

tunefarm_status tf_gpu_flag_clear_later(const tf_gpu_flag *flag, const tf_stream *stream) {
    return TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemsetD32Async, flag->on_gpu, 0, 1, stream->handle);
}

tunefarm_status tf_gpu_flag_attach(const tf_gpu_flag *flag, const tf_gpu_module *module, const tf_stream *stream) {
    CUdeviceptr variable;
    CUresult result = tf_driver.cuModuleGetGlobal_v2(&variable, NULL, module->handle, "tf_overflow_flag");
    if (result == CUDA_ERROR_NOT_FOUND) return TUNEFARM_OK;
    TF_TRY(tf_driver_status(result, TUNEFARM_RUN_FAILED, "cuModuleGetGlobal_v2"));
    return tf_stream_copy_in(stream, (void *)(uintptr_t)variable, &flag->on_gpu, sizeof flag->on_gpu);
}
