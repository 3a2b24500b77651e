/* `feeding BUNDLE` gives a GPU bundle one picture by each way of the C API, and prints the best box of each.
 * It then checks that the bundle respects the program's own contexts and streams.
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tunefarm.h"

#define CHECK(call) \
    if (call) printf("%s failed: %s\n", #call, tunefarm_error()), exit(1)

enum { WIDTH = 37, HEIGHT = 23, ROW_BYTES = 160 };

static void print_best_box(tunefarm_bundle *bundle) {
    const tunefarm_box *boxes;
    size_t count;
    CHECK(tunefarm_boxes(bundle, 0.01f, 0.45f, &boxes, &count));
    CHECK(!count);
    printf("%.5f %.5f %.5f\n", boxes->score, boxes->x1, boxes->y2);
}

static void check_current(CUcontext wanted) {
    CUcontext current;
    CHECK(cuCtxGetCurrent(&current) || current != wanted);
}

static void work_beside_a_second_context(const char *folder, const tunefarm_picture *picture) {
    CUcontext below, own;
    CHECK(cuCtxGetCurrent(&below) || cuCtxCreate(&own, 0, 0));
    tunefarm_bundle *bundle;
    CHECK(tunefarm_load(folder, &bundle));
    check_current(own);
    double elapsed_ms;
    CHECK(tunefarm_set_picture(bundle, picture, NULL) || tunefarm_run(bundle, &elapsed_ms) || tunefarm_start(bundle));
    print_best_box(bundle);
    tunefarm_free(bundle);
    check_current(own);
    CHECK(cuCtxDestroy(own));
    check_current(below);
}

/* While a blocking stream is being captured, CUDA refuses work on the default stream, and on no other. */
static void check_that_null_is_the_default_stream(tunefarm_bundle *bundle) {
    CUstream blocking;
    CHECK(tunefarm_use_stream(bundle, NULL) || cuStreamCreate(&blocking, 0));
    CHECK(cuStreamBeginCapture(blocking, CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(!tunefarm_start(bundle) || !strstr(tunefarm_error(), "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"));
    CHECK(cuStreamDestroy(blocking));
}

static void start_on_a_stream_that_then_goes(tunefarm_bundle *bundle) {
    CUstream stream;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK(tunefarm_use_stream(bundle, stream) || tunefarm_start(bundle) || cuStreamDestroy(stream));
}

int main(int argc, char **argv) {
    static uint8_t pixels[HEIGHT * ROW_BYTES];
    for (size_t i = 0; i < sizeof pixels; i++) pixels[i] = (uint8_t)(i * i / 7);
    tunefarm_picture picture = {pixels, WIDTH, HEIGHT, ROW_BYTES, 4, 0};
    tunefarm_bundle *first, *second, *third;
    tunefarm_place place;
    CHECK(tunefarm_load(argv[argc - 1], &first) || tunefarm_load(argv[1], &second) || tunefarm_load(argv[1], &third));
    CHECK(tunefarm_set_picture(first, &picture, &place) || tunefarm_run(first, NULL));
    printf("%d %d %d %d\n", place.left, place.top, place.width, place.height);
    print_best_box(first);

    check_current(NULL);
    work_beside_a_second_context(argv[1], &picture);

    CUcontext primary;
    CHECK(cuDevicePrimaryCtxRetain(&primary, 0) || cuCtxSetCurrent(primary));
    CUstream stream;
    CUdeviceptr frame;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&frame, sizeof pixels));
    CHECK(cuMemcpyHtoDAsync(frame, pixels, sizeof pixels, stream));
    picture.pixels = (const uint8_t *)frame, picture.on_gpu = 1;
    CHECK(tunefarm_use_stream(second, stream) || tunefarm_set_picture(second, &picture, NULL));
    CHECK(tunefarm_start(second));
    print_best_box(second);
    tunefarm_free(second);

    void *filled, *empty, *values = malloc(tunefarm_input(first, 0)->bytes);
    CHECK(tunefarm_memory(first, tunefarm_input(first, 0), &filled));
    CHECK(tunefarm_memory(third, tunefarm_input(third, 0), &empty));
    CHECK(cuMemcpyDtoH(values, (CUdeviceptr)filled, tunefarm_input(first, 0)->bytes));
    CHECK(cuMemcpyHtoDAsync((CUdeviceptr)empty, values, tunefarm_input(first, 0)->bytes, stream));
    CHECK(tunefarm_use_stream(third, stream) || tunefarm_use_stream(third, NULL) || tunefarm_start(third));
    print_best_box(third);

    CHECK(tunefarm_memory(first, tunefarm_input(third, 0), &empty) != TUNEFARM_BAD_ARGUMENT);
    picture.row_bytes = 4 * WIDTH - 1;
    CHECK(tunefarm_set_picture(first, &picture, NULL) != TUNEFARM_BAD_ARGUMENT);

    start_on_a_stream_that_then_goes(third);
    check_that_null_is_the_default_stream(third);
    start_on_a_stream_that_then_goes(third);
    tunefarm_free(third);
}
