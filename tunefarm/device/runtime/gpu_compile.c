/* Source to an image for the driver, made once. A kept image's file is its own SHA-256 in hex, and then its bytes. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu.h"

static bool copy_bytes(const void *data, size_t size, tf_bytes *copy) {
    char *kept = calloc(size + 1, 1);
    if (kept) *copy = (tf_bytes){memcpy(kept, data, size), size};
    return kept != NULL;
}

static tunefarm_status make_image(tf_bytes source, tf_bytes *image) {
    char *text = strndup(source.data, source.size);
    if (!text) return tf_no_memory();
    tunefarm_status status = tf_nvrtc_compile(text, image);
    free(text);
    return status;
}

/* A board that loses power can leave any part of a file behind. */
static bool recall(const char *path, tf_bytes *image) {
    tf_bytes file;
    if (!tf_map_file(path, &file)) return false;
    bool whole = file.size > TF_DIGEST_CHARS;
    if (whole) {
        tf_bytes body = {file.data + TF_DIGEST_CHARS, file.size - TF_DIGEST_CHARS};
        char digest[TF_DIGEST_CHARS + 1];
        tf_sha256(body, digest);
        whole = memcmp(digest, file.data, TF_DIGEST_CHARS) == 0 && copy_bytes(body.data, body.size, image);
    }
    tf_unmap_file(&file);
    return whole;
}

/* Where the folder cannot be written, the only cost is compiling again. */
static void keep(const char *folder, const char *path, tf_bytes image) {
    char partial[PATH_MAX + 32], digest[TF_DIGEST_CHARS + 1];
    snprintf(partial, sizeof partial, "%s.%ld", path, (long)getpid());
    mkdir(folder, 0777);
    int descriptor = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return;
    tf_sha256(image, digest);
    bool written =
        tf_write_all(descriptor, digest, TF_DIGEST_CHARS) && tf_write_all(descriptor, image.data, image.size);
    if (close(descriptor) != 0 || !written || rename(partial, path) != 0) unlink(partial);
}

tunefarm_status tf_compile(tf_bytes source, const char *folder, tf_bytes *image) {
    if (!folder) return make_image(source, image);
    /* The GPU's name is part of the key, so a real board never takes up what the simulator left in a bundle. */
    char source_digest[TF_DIGEST_CHARS + 1], gpu_digest[TF_DIGEST_CHARS + 1], path[PATH_MAX];
    tf_sha256(source, source_digest);
    tf_sha256((tf_bytes){tf_this_gpu.name, strlen(tf_this_gpu.name)}, gpu_digest);
    snprintf(path, sizeof path, "%s/%.32s-%.8s-sm_%d-%d", folder, source_digest, gpu_digest, tf_this_gpu.arch,
             tf_this_gpu.driver_version);
    if (recall(path, image)) return TUNEFARM_OK;
    TF_TRY(make_image(source, image));
    keep(folder, path, *image);
    return TUNEFARM_OK;
}
