/* Kernels in TVM's calling convention that should compute out = 2 * in, and the ways in which they fail to. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tvm_abi.h"

#define KERNEL(name, body)                                                                   \
    int __tvm_ffi_##name(void *self, const ffi_value *arguments, int32_t count, ffi_value *result) { \
        const dl_tensor *first = arguments[0].pointer, *last = arguments[count - 1].pointer; \
        float *in = first->data, *out = last->data;                                          \
        int64_t n = last->shape[0];                                                          \
        static int calls;                                                                    \
        calls++;                                                                             \
        body;                                                                                \
        return 0;                                                                            \
    }

static void twice(const float *in, float *out, int64_t n) {
    for (int64_t i = 0; i < n; i++) out[i] = 2 * in[i];
}

KERNEL(good, twice(in, out, n))
KERNEL(idle, (void)0)
KERNEL(short_of_one, twice(in, out, n - 1))
KERNEL(off, twice(in, out, n); out[n / 2] += 0.1f)
KERNEL(crashes, *(volatile int *)8 = 1)
KERNEL(exits, _exit(3))
KERNEL(fails, return -1)
KERNEL(hangs, for (;;) pause())
KERNEL(hangs_later, twice(in, out, n); while (calls > 1) pause())
KERNEL(damages_input, twice(in, out, n); in[0] += 100)
KERNEL(prints, twice(in, out, n); if (calls == 1) { puts("noise"); fflush(stdout); })
KERNEL(slow, twice(in, out, n); usleep(60000))
KERNEL(slow_once, twice(in, out, n); if (calls == 1) usleep(3000000))
KERNEL(slow_then_hangs, twice(in, out, n); usleep(60000); while (calls > 1) pause())
