#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "gpu.h"

tf_driver_calls tf_driver;
tf_gpu tf_this_gpu;

static CUcontext context;
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static bool opened, inherited;
static _Thread_local unsigned open_scopes;

/* The driver's state does not survive a fork, and a call into it may then hang. */
static void in_child(void) {
    inherited = opened;
    pthread_mutex_init(&starting, NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

const char *tf_driver_error_name(CUresult result) {
    static _Thread_local char unnamed[32];
    const char *name = NULL;
    if (tf_driver.cuGetErrorName(result, &name) == CUDA_SUCCESS && name) return name;
    snprintf(unnamed, sizeof unnamed, "CUDA error %u", (unsigned)result);
    return unnamed;
}

tunefarm_status tf_driver_status(CUresult result, tunefarm_status failure, const char *call) {
    if (result == CUDA_SUCCESS) return TUNEFARM_OK;
    return tf_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? TUNEFARM_NO_MEMORY : failure, "%s failed with %s", call,
                   tf_driver_error_name(result));
}

static tunefarm_status open_driver(void) {
    /* The others are where JetPack 4 and 5, 6 and 7, and 7.2 keep it, for a loader that has not been told. */
    static const char *const PATHS[] = {
        "libcuda.so.1",
        "/usr/lib/aarch64-linux-gnu/tegra/libcuda.so.1",
        "/usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1",
        "/opt/nvidia/l4t-gpu-libs/nvgpu/libcuda.so.1",
        "/opt/nvidia/l4t-gpu-libs/openrm/libcuda.so.1",
    };
    void *library = NULL;
    for (size_t i = 0; !library && i < TF_COUNT(PATHS); i++)
        if (!(library = dlopen(PATHS[i], RTLD_NOW)) && i == 0)
            tf_fail(TUNEFARM_NO_GPU,
                    "There is no CUDA driver (%s). On a Jetson it comes with JetPack; a container needs "
                    "--runtime nvidia.",
                    dlerror());
    if (!library) return TUNEFARM_NO_GPU;
#define LOOK_UP(name, parameters)                        \
    if (!(tf_driver.name = dlsym(library, #name)))       \
        return tf_fail(TUNEFARM_NO_GPU, "The CUDA driver lacks %s. It must be from CUDA 10 or later.", #name);
    TF_DRIVER_CALLS(LOOK_UP)
#define LOOK_UP_OPTIONAL(name, parameters) tf_driver.name = dlsym(library, #name);
    TF_GRAPH_CALLS(LOOK_UP_OPTIONAL)
    TF_INSTANTIATE_CALLS(LOOK_UP_OPTIONAL)
    return TUNEFARM_OK;
}

static tunefarm_status open_device(void) {
    const tunefarm_status none = TUNEFARM_NO_GPU;
    tf_gpu *gpu = &tf_this_gpu;
    CUdevice device;
    int major, minor;
    TF_TRY(TF_DRIVER(none, cuInit, 0));
    TF_TRY(TF_DRIVER(none, cuDriverGetVersion, &gpu->driver_version));
    TF_TRY(TF_DRIVER(none, cuDeviceGet, &device, 0));
    TF_TRY(TF_DRIVER(none, cuDeviceGetName, gpu->name, (int)sizeof gpu->name - 1, device));
    TF_TRY(TF_DRIVER(none, cuDeviceGetAttribute, &gpu->sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    TF_TRY(TF_DRIVER(none, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    TF_TRY(TF_DRIVER(none, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    gpu->arch = 10 * major + minor;
    /* The primary context is the one that CUDA's runtime uses, so the application's own GPU code shares it. */
    return TF_DRIVER(none, cuDevicePrimaryCtxRetain, &context, device);
}

static tunefarm_status start(void) {
    TF_TRY(open_driver());
    opened = true;
    tunefarm_status status = open_device();
    if (status == TUNEFARM_OK) return status;
    context = NULL;
    opened = false;
    if (status == TUNEFARM_NO_MEMORY)
        return tf_fail(status, "The GPU cannot be opened: %s. Close other programs.", tunefarm_error());
    return tf_fail(status,
                   "The GPU cannot be opened: %s. On a Jetson the user must be in the video group, and from JetPack 6 "
                   "in render too: run `sudo usermod -aG video $USER; sudo usermod -aG render $USER` and log in again.",
                   tunefarm_error());
}

static tunefarm_status push_context(void) {
    if (inherited)
        return tf_fail(TUNEFARM_NO_GPU,
                       "This process was forked from one that had opened the GPU, and CUDA does not survive a fork. "
                       "Load bundles only after forking, or start processes anew (multiprocessing's \"spawn\").");
    pthread_mutex_lock(&starting);
    tunefarm_status status = context ? TUNEFARM_OK : start();
    pthread_mutex_unlock(&starting);
    TF_TRY(status);
    return TF_DRIVER(TUNEFARM_RUN_FAILED, cuCtxPushCurrent_v2, context);
}

tf_gpu_scope tf_gpu_enter(bool wanted) {
    tunefarm_status status = wanted && !open_scopes ? push_context() : TUNEFARM_OK;
    bool entered = wanted && status == TUNEFARM_OK;
    if (entered) open_scopes++;
    return (tf_gpu_scope){status, entered};
}

void tf_gpu_leave(const tf_gpu_scope *scope) {
    CUcontext popped;
    if (scope->entered && --open_scopes == 0) tf_driver.cuCtxPopCurrent_v2(&popped);
}

tunefarm_status tf_gpu_wait(CUstream stream) { return TF_DRIVER(TUNEFARM_RUN_FAILED, cuStreamSynchronize, stream); }

tunefarm_status tf_gpu_query(tf_gpu *gpu) {
    TF_ON_GPU(true);
    *gpu = tf_this_gpu;
    return TUNEFARM_OK;
}
