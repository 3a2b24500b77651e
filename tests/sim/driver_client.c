/* `driver_client FILE GRID THREADS N [DYNAMIC_SHARED]` runs the kernel k(float *a, int n) of a .cu, .ptx or .cubin file
 * on 1024 floats that count from zero. It prints the first call that fails, or else the floats.
 * With $CAPTURE set, the launch is captured, the call named there is made, and the graph is launched twice.
 */
#include <cuda.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char image[1 << 20], load_log[1024];
static CUmodule module;

static void check(CUresult result, const char *call) {
    const char *name;
    if (result == CUDA_SUCCESS) return;
    cuGetErrorName(result, &name);
    printf("%.*s %s %s\n", (int)strcspn(call, "("), call, name, load_log);
    exit(0);
}
#define CHECK(call) check(call, #call)

static void compile(void) {
    nvrtcProgram program;
    const char *option = "--gpu-architecture=compute_53";
    nvrtcCreateProgram(&program, image, "kernel.cu", 0, NULL, NULL);
    nvrtcResult result = nvrtcCompileProgram(program, 1, &option);
    size_t bytes;
    (result ? nvrtcGetProgramLogSize : nvrtcGetPTXSize)(program, &bytes);
    char *text = malloc(bytes);
    (result ? nvrtcGetProgramLog : nvrtcGetPTX)(program, text);
    strcpy(image, text);
    free(text);
    nvrtcDestroyProgram(&program);
    if (result) exit(printf("nvrtcCompileProgram %d %s\n", result, image) < 0);
}

static void load(const char *suffix) {
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {load_log, (void *)sizeof load_log};
    if (strcmp(suffix, ".cu") == 0) compile();
    CHECK(cuModuleLoadDataEx(&module, image, 2, options, values));
}

static void replay(CUstream stream, const char *meanwhile, CUdeviceptr memory) {
    CUdeviceptr more;
    if (strcmp(meanwhile, "cuMemAlloc") == 0) cuMemAlloc(&more, 1);
    if (strcmp(meanwhile, "cuMemcpyHtoD") == 0) cuMemcpyHtoD(memory, "", 1);
    if (strcmp(meanwhile, "cuStreamSynchronize") == 0) cuStreamSynchronize(stream);
    static CUgraph graph;
    CUgraphExec made;
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&made, graph, 0));
    CHECK(cuGraphDestroy(graph));
    for (int round = 0; round < 2; round++) CHECK(cuGraphLaunch(made, stream));
    CHECK(cuStreamSynchronize(stream));
    CHECK(cuGraphExecDestroy(made));
    CHECK(cuStreamDestroy(stream));
}

int main(int count, char **words) {
    FILE *file = fopen(words[1], "rb");
    if (!fread(image, 1, sizeof image - 1, file)) return 1;
    fclose(file);

    CUdevice device;
    CUcontext context;
    CUdeviceptr memory;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    if (cuMemAlloc(&memory, 1) != CUDA_ERROR_INVALID_CONTEXT) return 2;
    CHECK(cuCtxSetCurrent(context));
    if (cuMemAlloc(&memory, 9ull << 30) != CUDA_ERROR_OUT_OF_MEMORY) return 3;

    float numbers[1024];
    for (int index = 0; index < 1024; index++) numbers[index] = (float)index;
    CHECK(cuMemAlloc(&memory, sizeof numbers));
    if (cuMemsetD8(memory + 1, 0, sizeof numbers) != CUDA_ERROR_INVALID_VALUE) return 4;
    CHECK(cuMemcpyHtoD(memory, numbers, sizeof numbers));

    CUfunction kernel;
    load(strrchr(words[1], '.'));
    CHECK(cuModuleGetFunction(&kernel, module, "k"));
    long n = atoi(words[4]);
    void *arguments[] = {&memory, &n, NULL};
    CUstream stream = NULL;
    if (getenv("CAPTURE")) {
        CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    }
    CHECK(cuLaunchKernel(kernel, atoi(words[2]), 1, 1, atoi(words[3]), 1, 1, count > 5 ? atoi(words[5]) : 0, stream,
                         arguments, NULL));
    n = 0;
    if (stream) replay(stream, getenv("CAPTURE"), memory);
    CUresult finished = cuCtxSynchronize();
    if (cuMemcpyDtoH(numbers, memory, sizeof numbers) != finished) return 5;
    check(finished, "cuCtxSynchronize");
    CHECK(cuMemFree(memory));
    CHECK(cuModuleUnload(module));
    for (int index = 0; index < 1024; index++) printf("%g ", numbers[index]);
    return 0;
}
