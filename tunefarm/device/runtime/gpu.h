/* The GPU, through the CUDA driver: starting it, compiling for it, and launching a library's kernels on it. */
#ifndef TUNEFARM_GPU_H
#define TUNEFARM_GPU_H

#include "cuda_types.h"
#include "measure.h"
#include "support.h"
#include "tvm_abi.h"

/* Valid once tf_gpu_enter has succeeded. */
extern tf_driver_calls tf_driver;
extern tf_gpu tf_this_gpu;

/* Starts the driver if need be, and makes its context this thread's. */
tunefarm_status tf_gpu_enter(void);

const char *tf_driver_error_name(CUresult result);
tunefarm_status tf_driver_status(CUresult result, tunefarm_status failure, const char *call);
#define TF_DRIVER(failure, call, ...) tf_driver_status(tf_driver.call(__VA_ARGS__), failure, #call)

/* The caller frees `ptx`. */
tunefarm_status tf_source_to_ptx(const char *source, char **ptx);

/* A cubin from `code`, which is source or PTX. The caller frees its data. With a `folder`, it is kept there. */
tunefarm_status tf_compile(tf_bytes code, bool is_source, const char *folder, tf_bytes *cubin);

/* Reads what TVM's serialiser wrote. A read past the end gives zeros and sets `overrun`. */
typedef struct {
    tf_bytes rest;
    bool overrun;
} tf_reader;

uint64_t tf_read_count(tf_reader *reader);
/* A count, then that many items. */
tf_bytes tf_read_vector(tf_reader *reader, size_t item_bytes);

typedef struct tf_gpu_function tf_gpu_function;

typedef struct {
    CUmodule handle;
    tf_bytes made_cubin;
    tf_gpu_function *functions;
    size_t function_count;
} tf_gpu_module;

/* The module points into `serialised`. The caller unloads it, also after a failure. */
tunefarm_status tf_gpu_module_load(tf_gpu_module *module, tf_bytes serialised, const char *cubin_folder);
void tf_gpu_module_unload(tf_gpu_module *module);
tf_gpu_function *tf_gpu_module_find(const tf_gpu_module *module, const char *name);

/* The kernel's own arguments, and then a value for each of its launch tags. */
tunefarm_status tf_gpu_launch(const tf_gpu_function *function, const ffi_value *arguments, size_t count);

#endif
