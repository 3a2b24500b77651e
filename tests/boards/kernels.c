/* Row sums of a matrix, done well and badly, in TVM's calling convention. */
#include <signal.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#define KERNEL(name) \
  TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result)

static int sum_rows(const TVMFFIAny *arguments, int first, int step, int skipped_terms, int skipped_rows) {
  const DLTensor *matrix = arguments[0].v_ptr, *sums = arguments[1].v_ptr;
  const int64_t columns = matrix->shape[1];
  for (int64_t row = 0; row < matrix->shape[0] - skipped_rows; row++) {
    float sum = 0;
    for (int64_t term = 0; term < columns - skipped_terms; term++)
      sum += ((const float *)matrix->data)[row * columns + (first + columns + term * step) % columns];
    ((float *)sums->data)[row] = sum;
  }
  return 0;
}

KERNEL(forward) { return sum_rows(arguments, 0, 1, 0, 0); }
KERNEL(backward) { return sum_rows(arguments, -1, -1, 0, 0); }
KERNEL(partial_sum) { return sum_rows(arguments, 0, 1, 1, 0); }
KERNEL(unwritten_row) { return sum_rows(arguments, 0, 1, 0, 1); }
KERNEL(crash) { return raise(SIGSEGV); }
KERNEL(hang) {
  for (;;) pause();
}
