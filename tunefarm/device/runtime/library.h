/* TVM's compiled libraries, without TVM. */
#ifndef TUNEFARM_LIBRARY_H
#define TUNEFARM_LIBRARY_H

#include "measure.h"
#include "overflow.h"
#include "support.h"
#include "tvm_abi.h"

/* tf_library_open, with a folder in which what NVRTC makes of source is kept for the next process. */
tunefarm_status tf_library_load(tf_bytes image, const char *compiled_folder, tf_library **library);

/* Tells all its GPU kernels where to report an overflow. It needs the GPU's scope. */
tunefarm_status tf_library_attach_flag(const tf_library *library, const tf_gpu_flag *flag, const tf_stream *stream);

/* On a GPU this only starts the work, on tf_calling_stream or else the default one. It needs the GPU's scope. */
tunefarm_status tf_kernel_call(tf_kernel *kernel, const ffi_value *arguments, size_t count);

#endif
