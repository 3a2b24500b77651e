/* TVM's compiled libraries, without TVM. */
#ifndef TUNEFARM_LIBRARY_H
#define TUNEFARM_LIBRARY_H

#include "measure.h"
#include "support.h"
#include "tvm_abi.h"

/* tf_library_open, with a folder in which what NVRTC makes of source is kept for the next process. */
tunefarm_status tf_library_load(tf_bytes image, const char *compiled_folder, tf_library **library);

/* On a GPU this only starts the work. */
tunefarm_status tf_kernel_call(tf_kernel *kernel, const ffi_value *arguments, size_t count);

/* Readies this thread for kernels and waits for those that were started. It does nothing for the CPU. */
tunefarm_status tf_synchronise(bool on_gpu);

#endif
