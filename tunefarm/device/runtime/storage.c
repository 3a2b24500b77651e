#include "storage.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpu.h"

enum { HUGE_PAGE_BYTES = 2 << 20, POISON = 0xFF, FIRST_COHERENT_ARCH = 72 };

static CUdeviceptr on_device(const void *memory) { return (CUdeviceptr)(uintptr_t)memory; }

tunefarm_status tf_allocate(bool on_gpu, size_t bytes, void **memory) {
    if (bytes == 0) bytes = 1;
    if (on_gpu) {
        CUdeviceptr address;
        TF_ON_GPU(true);
        tunefarm_status status = TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemAlloc_v2, &address, bytes);
        if (status != TUNEFARM_OK) return tf_fail(status, "%s for %zu bytes", tunefarm_error(), bytes);
        *memory = (void *)(uintptr_t)address;
        return TUNEFARM_OK;
    }
    /* Huge pages spare the TLB, and make a kernel's speed less a matter of which pages it happened to get. */
    bool huge = bytes >= HUGE_PAGE_BYTES;
    if (posix_memalign(memory, huge ? HUGE_PAGE_BYTES : TF_ALIGNMENT_BYTES, bytes) != 0) {
        *memory = NULL;
        return tf_fail(TUNEFARM_NO_MEMORY, "There is no memory for %zu bytes.", bytes);
    }
    if (huge) madvise(*memory, bytes, MADV_HUGEPAGE);
    return TUNEFARM_OK;
}

void tf_release(bool on_gpu, void *memory) {
    if (!on_gpu) free(memory);
    TF_GPU_SCOPE(scope, on_gpu && memory);
    if (scope.entered) tf_driver.cuMemFree_v2(on_device(memory));
}

tunefarm_status tf_copy_in(bool on_gpu, void *memory, const void *source, size_t bytes) {
    if (bytes == 0) return TUNEFARM_OK;
    if (on_gpu) {
        TF_ON_GPU(true);
        return TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemcpyHtoD_v2, on_device(memory), source, bytes);
    }
    memcpy(memory, source, bytes);
    return TUNEFARM_OK;
}

tunefarm_status tf_copy_out(bool on_gpu, void *destination, const void *memory, size_t bytes) {
    if (bytes == 0) return TUNEFARM_OK;
    if (on_gpu) {
        TF_ON_GPU(true);
        return TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemcpyDtoH_v2, destination, on_device(memory), bytes);
    }
    memcpy(destination, memory, bytes);
    return TUNEFARM_OK;
}

tunefarm_status tf_poison(bool on_gpu, void *memory, size_t bytes) {
    if (bytes == 0) return TUNEFARM_OK;
    if (on_gpu) {
        TF_ON_GPU(true);
        return TF_DRIVER(TUNEFARM_RUN_FAILED, cuMemsetD8_v2, on_device(memory), POISON, bytes);
    }
    memset(memory, POISON, bytes);
    return TUNEFARM_OK;
}

/* Pinned memory spares the copy out of the driver's own staging buffer. But before Xavier the CPU does not cache it. */
tunefarm_status tf_readback_reserve(tf_readback *readback, size_t bytes) {
    if (bytes <= readback->bytes) return TUNEFARM_OK;
    tf_readback_free(readback);
    TF_ON_GPU(true);
    void *data;
    bool pinned = tf_this_gpu.arch >= FIRST_COHERENT_ARCH && tf_driver.cuMemAllocHost_v2(&data, bytes) == CUDA_SUCCESS;
    if (!pinned) TF_TRY(tf_allocate(false, bytes, &data));
    *readback = (tf_readback){data, bytes, pinned};
    return TUNEFARM_OK;
}

void tf_readback_free(tf_readback *readback) {
    if (!readback->pinned) free(readback->data);
    TF_GPU_SCOPE(scope, readback->pinned);
    if (scope.entered) tf_driver.cuMemFreeHost(readback->data);
    *readback = (tf_readback){0};
}

typedef struct block {
    struct block *next;
    void *memory;
    size_t bytes;
    bool on_gpu, taken;
    unsigned spoilings;
} block;

static _Thread_local block *blocks;
static atomic_uint spoilings;
static pthread_key_t thread_end;

void tf_workspaces_spoil(void) { atomic_fetch_add(&spoilings, 1); }

void tf_workspaces_drop(void) {
    while (blocks) {
        block *dropped = blocks;
        blocks = dropped->next;
        tf_release(dropped->on_gpu, dropped->memory);
        free(dropped);
    }
}

static void drop_at_thread_end(void *unused) {
    (void)unused;
    tf_workspaces_drop();
}

__attribute__((constructor)) static void watch_thread_ends(void) {
    pthread_key_create(&thread_end, drop_at_thread_end);
}

/* The smallest that is large enough is best; failing that the largest, which will have to grow. */
static bool suits_better(size_t one, size_t other, size_t wanted) {
    return other < wanted ? one > other : one >= wanted && one < other;
}

/* An idle block, or else a new, empty one. */
static block *choose_block(bool on_gpu, size_t bytes) {
    block *best = NULL;
    for (block *each = blocks; each; each = each->next) {
        if (each->taken || each->on_gpu != on_gpu) continue;
        if (!best || suits_better(each->bytes, best->bytes, bytes)) best = each;
    }
    if (best || !(best = malloc(sizeof *best))) return best;
    *best = (block){.next = blocks, .on_gpu = on_gpu};
    pthread_setspecific(thread_end, best);
    return blocks = best;
}

void *tf_workspace_take(int device_type, int device_id, uint64_t bytes, int type_code, int type_bits) {
    (void)device_id, (void)type_code, (void)type_bits;
    block *chosen = bytes <= SIZE_MAX / 2 ? choose_block(device_type == DL_CUDA, (size_t)bytes) : NULL;
    if (!chosen) {
        tf_no_memory();
        return NULL;
    }
    if (!chosen->memory || chosen->bytes < bytes) {
        tf_release(chosen->on_gpu, chosen->memory);
        *chosen = (block){.next = chosen->next, .on_gpu = chosen->on_gpu};
        if (tf_allocate(chosen->on_gpu, (size_t)bytes, &chosen->memory) != TUNEFARM_OK) return NULL;
        chosen->bytes = (size_t)bytes;
    }
    unsigned due = atomic_load(&spoilings);
    if (chosen->spoilings != due && tf_poison(chosen->on_gpu, chosen->memory, chosen->bytes) != TUNEFARM_OK)
        return NULL;
    chosen->spoilings = due;
    chosen->taken = true;
    if (chosen->on_gpu) tf_tally.gpu_scratch_bytes += bytes;
    return chosen->memory;
}

int tf_workspace_return(int device_type, int device_id, void *memory) {
    (void)device_id;
    for (block *each = blocks; each; each = each->next) {
        if (each->memory == memory && each->on_gpu == (device_type == DL_CUDA)) {
            each->taken = false;
            return 0;
        }
    }
    tf_fail(TUNEFARM_RUN_FAILED, "A kernel returned a workspace that it had not taken.");
    return -1;
}
