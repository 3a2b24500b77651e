/* Every CUDA driver and NVRTC function that the runtime looks up, by its literal name.
 * All but the last two exist in CUDA 10.2.
 *
 * The types come from cuda_types.h, or in the tests from NVIDIA's own headers, which checks these signatures.
 */
#ifndef TUNEFARM_CUDA_CALLS_H
#define TUNEFARM_CUDA_CALLS_H

#define TF_DRIVER_CALLS(X)                                                                                         \
    X(cuInit, (unsigned))                                                                                          \
    X(cuDriverGetVersion, (int *))                                                                                 \
    X(cuGetErrorName, (CUresult, const char **))                                                                   \
    X(cuDeviceGet, (CUdevice *, int))                                                                              \
    X(cuDeviceGetName, (char *, int, CUdevice))                                                                    \
    X(cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice))                                                 \
    X(cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                                                           \
    X(cuCtxSetCurrent, (CUcontext))                                                                                \
    X(cuCtxSynchronize, (void))                                                                                    \
    X(cuMemAlloc_v2, (CUdeviceptr *, size_t))                                                                      \
    X(cuMemFree_v2, (CUdeviceptr))                                                                                 \
    X(cuMemcpyHtoD_v2, (CUdeviceptr, const void *, size_t))                                                        \
    X(cuMemcpyDtoH_v2, (void *, CUdeviceptr, size_t))                                                              \
    X(cuMemsetD8_v2, (CUdeviceptr, unsigned char, size_t))                                                         \
    X(cuEventCreate, (CUevent *, unsigned))                                                                        \
    X(cuEventRecord, (CUevent, CUstream))                                                                          \
    X(cuEventElapsedTime, (float *, CUevent, CUevent))                                                             \
    X(cuEventDestroy_v2, (CUevent))                                                                                \
    X(cuModuleLoadDataEx, (CUmodule *, const void *, unsigned, CUjit_option *, void **))                           \
    X(cuModuleUnload, (CUmodule))                                                                                  \
    X(cuModuleGetFunction, (CUfunction *, CUmodule, const char *))                                                 \
    X(cuLaunchKernel,                                                                                              \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **))

#define TF_NVRTC_CALLS(X)                                                                                          \
    X(nvrtcVersion, (int *, int *))                                                                                \
    X(nvrtcCreateProgram,                                                                                          \
      (nvrtcProgram *, const char *, const char *, int, const char *const *, const char *const *))                 \
    X(nvrtcCompileProgram, (nvrtcProgram, int, const char *const *))                                               \
    X(nvrtcGetProgramLogSize, (nvrtcProgram, size_t *))                                                            \
    X(nvrtcGetProgramLog, (nvrtcProgram, char *))                                                                  \
    X(nvrtcGetPTXSize, (nvrtcProgram, size_t *))                                                                   \
    X(nvrtcGetPTX, (nvrtcProgram, char *))                                                                         \
    X(nvrtcDestroyProgram, (nvrtcProgram *))

/* From CUDA 11.1. They are needed only where NVRTC is newer than the driver. */
#define TF_NVRTC_CUBIN_CALLS(X)                                                                                    \
    X(nvrtcGetCUBINSize, (nvrtcProgram, size_t *))                                                                 \
    X(nvrtcGetCUBIN, (nvrtcProgram, char *))

#endif
