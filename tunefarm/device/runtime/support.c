#include "support.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

_Thread_local struct tf_tally tf_tally;

static _Thread_local char last_error[TF_ERROR_BYTES];

const char *tunefarm_error(void) { return last_error; }

tunefarm_status tf_fail(tunefarm_status status, const char *format, ...) {
    char text[TF_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    strcpy(last_error, text);
    return status;
}

tunefarm_status tf_no_memory(void) { return tf_fail(TUNEFARM_NO_MEMORY, "The machine is out of memory."); }

double tf_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

bool tf_bytes_are(tf_bytes bytes, const char *text) {
    return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

static bool map_descriptor(int descriptor, tf_bytes *file) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) return false;
    if (!S_ISREG(facts.st_mode)) {
        errno = S_ISDIR(facts.st_mode) ? EISDIR : EINVAL;
        return false;
    }
    size_t size = (size_t)facts.st_size;
    const char *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    if (data == MAP_FAILED) return false;
    *file = (tf_bytes){data, size};
    return true;
}

bool tf_map_file(const char *path, tf_bytes *file) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    bool mapped = map_descriptor(descriptor, file);
    int cause = errno;
    close(descriptor);
    errno = cause;
    return mapped;
}

void tf_unmap_file(tf_bytes *file) {
    if (file->size) munmap((void *)file->data, file->size);
    *file = (tf_bytes){0};
}

bool tf_write_all(int descriptor, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written = write(descriptor, (const char *)data + done, bytes - done);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += (size_t)written;
    }
    return true;
}
