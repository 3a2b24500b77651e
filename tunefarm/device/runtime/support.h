/* Errors, the clock and files. */
#ifndef TUNEFARM_SUPPORT_H
#define TUNEFARM_SUPPORT_H

#include <stdbool.h>

#include "tunefarm.h"

#define TF_ERROR_BYTES 4096
#define TF_COUNT(array) (sizeof(array) / sizeof *(array))

#define TF_TRY(call)                             \
    do {                                         \
        tunefarm_status tried = (call);          \
        if (tried != TUNEFARM_OK) return tried;  \
    } while (0)

/* Sets this thread's error text and returns `status`. An argument may be tunefarm_error() itself. */
tunefarm_status tf_fail(tunefarm_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
tunefarm_status tf_no_memory(void);

double tf_now_ms(void);

/* What this thread's kernels have done so far. */
extern _Thread_local struct tf_tally {
    uint64_t launches, gpu_scratch_bytes;
} tf_tally;

typedef struct {
    const char *data;
    size_t size;
} tf_bytes;

bool tf_bytes_are(tf_bytes bytes, const char *text);

/* False, with errno set, unless the path is a regular file that can be read. */
bool tf_map_file(const char *path, tf_bytes *file);
void tf_unmap_file(tf_bytes *file);
bool tf_write_all(int descriptor, const void *data, size_t bytes);

#define TF_DIGEST_CHARS 64
void tf_sha256(tf_bytes message, char hex[TF_DIGEST_CHARS + 1]);

#endif
