#ifndef TUNEFARM_TENSOR_H
#define TUNEFARM_TENSOR_H

#include <math.h>

#include "json.h"
#include "measure.h"
#include "tvm_abi.h"

#define TF_MOST_RANK 16

/* It points into itself, so it is never copied. */
struct tf_tensor {
    dl_tensor dl;
    int64_t shape[TF_MOST_RANK];
    const char *dtype;
    size_t elements, bytes;
    /* For a weight of a kernel that is timed alone: see kernel_run.c. */
    size_t reuse_bytes;
    uint64_t contents_id; /* 0 until a ring has copied these contents */
};

/* False unless `list` is a shape whose number of elements is within bounds. */
bool tf_read_shape(const json *list, int64_t shape[TF_MOST_RANK], size_t *elements);

/* Everything but the data, from an object with a "shape" and a "dtype". */
tunefarm_status tf_tensor_describe(tf_tensor *tensor, const json *type, bool on_gpu);

static inline bool tf_tensor_on_gpu(const tf_tensor *tensor) { return tensor->dl.device_type == DL_CUDA; }

static inline ffi_value tf_tensor_argument(tf_tensor *tensor) {
    return (ffi_value){.type_index = FFI_TENSOR_POINTER, .pointer = &tensor->dl};
}

static inline uint16_t tf_half_bits(double value) {
    /* Adding this leaves the magnitude, in units of a half's last place and rounded to even, in the lowest bits. */
    union {
        double real;
        uint64_t bits;
    } shifter = {.real = fmax(fabs(value), 0x1p-14)};
    uint64_t exponent = shifter.bits >> 52;
    shifter.bits = (exponent + 42) << 52;
    shifter.real += fabs(value);
    uint64_t bits = ((exponent - 1009) << 10) + (shifter.bits & 0xFFF);
    return (uint16_t)((signbit(value) ? 0x8000u : 0) | (bits < 0x7C00 ? bits : 0x7C00));
}

#endif
