/* Noticing that a value has left float16's range, before a later ReLU or NMS hides it.
 *
 * On a CPU, the conversion raises the sticky overflow flag. Only a call that raised it has its results searched.
 * On a GPU, the kernels test their own values (compiler/binary/range_checks.py), and set a word in the CPU's memory.
 */
#ifndef TUNEFARM_OVERFLOW_H
#define TUNEFARM_OVERFLOW_H

#include "gpu_stream.h"
#include "tensor.h"

/* The values of a tensor that one call writes: `count` of them from `first` on, and again after each `step`. */
typedef struct {
    size_t first, count, step;
} tf_span;

/* Whether this thread's arithmetic has overflowed since the last such call. */
bool tf_take_cpu_overflow(void);
void tf_raise_cpu_overflow(void);

/* Whether a float16 tensor on the CPU has an infinity there. */
bool tf_holds_infinity(const tf_tensor *tensor, tf_span span);

#if defined(__x86_64__)
/* For a CPU without F16C, in place of TVM's `__truncsfhf2`, which raises no flag. The half is in the low bits. */
float tf_narrow_in_software(float value);
#endif

/* A word that the GPU writes where it lies, so that reading it after a wait costs no copy. */
typedef struct {
    volatile uint32_t *word;
    CUdeviceptr on_gpu;
} tf_gpu_flag;

/* The caller frees it, also after a failure. */
tunefarm_status tf_gpu_flag_new(tf_gpu_flag *flag);
void tf_gpu_flag_free(tf_gpu_flag *flag);

/* Whether it was set. The kernels that could set it must have ended. */
bool tf_gpu_flag_take(const tf_gpu_flag *flag);

/* Clears it after the work that is on the stream, without waiting. */
tunefarm_status tf_gpu_flag_clear_later(const tf_gpu_flag *flag, const tf_stream *stream);

/* Tells a module's kernels where the flag is. A module that makes no checks is left alone. */
tunefarm_status tf_gpu_flag_attach(const tf_gpu_flag *flag, const tf_gpu_module *module, const tf_stream *stream);

#endif
