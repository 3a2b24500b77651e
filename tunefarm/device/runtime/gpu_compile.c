/* PTX or source to a cubin, made once. A kept cubin's file is its own SHA-256 in hex, and then its bytes. */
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

static tunefarm_status link_ptx(char *ptx, tf_bytes *cubin) {
    char log[TF_ERROR_BYTES] = "";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    const tunefarm_status failed = TUNEFARM_COMPILE_FAILED;
    CUlinkState linker;
    TF_TRY(TF_DRIVER(failed, cuLinkCreate_v2, TF_COUNT(options), options, values, &linker));

    void *image;
    size_t size;
    tunefarm_status status =
        TF_DRIVER(failed, cuLinkAddData_v2, linker, CU_JIT_INPUT_PTX, ptx, strlen(ptx) + 1, "kernel", 0, NULL, NULL);
    if (status == TUNEFARM_OK) status = TF_DRIVER(failed, cuLinkComplete, linker, &image, &size);
    if (status == TUNEFARM_OK && !copy_bytes(image, size, cubin)) status = tf_no_memory();
    if (status != TUNEFARM_OK && *log) tf_fail(status, "%s: %s", tunefarm_error(), log);
    tf_driver.cuLinkDestroy(linker);
    return status;
}

static tunefarm_status make_cubin(tf_bytes code, bool is_source, tf_bytes *cubin) {
    char *text = strndup(code.data, code.size), *ptx = NULL;
    if (!text) return tf_no_memory();
    tunefarm_status status = is_source ? tf_source_to_ptx(text, &ptx) : TUNEFARM_OK;
    if (status == TUNEFARM_OK) status = link_ptx(is_source ? ptx : text, cubin);
    free(ptx);
    free(text);
    return status;
}

/* A board that loses power can leave any part of a file behind. */
static bool recall(const char *path, tf_bytes *cubin) {
    tf_bytes file;
    if (!tf_map_file(path, &file)) return false;
    bool whole = file.size > TF_DIGEST_CHARS;
    if (whole) {
        tf_bytes body = {file.data + TF_DIGEST_CHARS, file.size - TF_DIGEST_CHARS};
        char digest[TF_DIGEST_CHARS + 1];
        tf_sha256(body, digest);
        whole = memcmp(digest, file.data, TF_DIGEST_CHARS) == 0 && copy_bytes(body.data, body.size, cubin);
    }
    tf_unmap_file(&file);
    return whole;
}

/* Where the folder cannot be written, the only cost is compiling again. */
static void keep(const char *folder, const char *path, tf_bytes cubin) {
    char partial[PATH_MAX + 32], digest[TF_DIGEST_CHARS + 1];
    snprintf(partial, sizeof partial, "%s.%ld", path, (long)getpid());
    mkdir(folder, 0777);
    int descriptor = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return;
    tf_sha256(cubin, digest);
    bool written =
        tf_write_all(descriptor, digest, TF_DIGEST_CHARS) && tf_write_all(descriptor, cubin.data, cubin.size);
    if (close(descriptor) != 0 || !written || rename(partial, path) != 0) unlink(partial);
}

tunefarm_status tf_compile(tf_bytes code, bool is_source, const char *folder, tf_bytes *cubin) {
    if (!folder) return make_cubin(code, is_source, cubin);
    /* The GPU's name is part of the key, so a real board never takes up what the simulator left in a bundle. */
    char code_digest[TF_DIGEST_CHARS + 1], gpu_digest[TF_DIGEST_CHARS + 1], path[PATH_MAX];
    tf_sha256(code, code_digest);
    tf_sha256((tf_bytes){tf_this_gpu.name, strlen(tf_this_gpu.name)}, gpu_digest);
    snprintf(path, sizeof path, "%s/%.32s-%.8s-sm_%d-%d", folder, code_digest, gpu_digest, tf_this_gpu.arch,
             tf_this_gpu.driver_version);
    if (recall(path, cubin)) return TUNEFARM_OK;
    TF_TRY(make_cubin(code, is_source, cubin));
    keep(folder, path, *cubin);
    return TUNEFARM_OK;
}
