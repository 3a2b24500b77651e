#include "library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "elf_image.h"
#include "gpu_stream.h"
#include "pool.h"
#include "storage.h"

struct tf_library {
    tf_shared_object object;
    tf_gpu_module *modules;
    size_t module_count;
};

static void raise_error(const char *kind, const char *message) {
    tf_fail(TUNEFARM_RUN_FAILED, "%s: %s", kind, message);
}

static void raise_error_in_parts(const char *kind, const char **parts, int32_t count) {
    raise_error(kind, "");
    for (int32_t i = 0; i < count; i++)
        if (parts[i]) tf_fail(TUNEFARM_RUN_FAILED, "%s%s", tunefarm_error(), parts[i]);
}

/* Exporting these names would take them from TVM in a process that holds both, so each library is bound by hand. */
static const tf_symbol IMPORTS[] = {
    {"TVMFFIErrorSetRaisedFromCStr", (void *)raise_error},
    {"TVMFFIErrorSetRaisedFromCStrParts", (void *)raise_error_in_parts},
#if defined(__x86_64__)
    {"__truncsfhf2", (void *)tf_narrow_in_software},
#endif
};

/* Stands for the one imported function that is not a kernel. There is one GPU, and its context is current already. */
static char set_device;

static int look_up_function(tf_library *library, const char *name, void **function) {
    *function = strcmp(name, "__tvm_set_device") == 0 ? &set_device : NULL;
    for (size_t i = 0; !*function && i < library->module_count; i++)
        *function = tf_gpu_module_find(&library->modules[i], name);
    if (*function) return 0;
    tf_fail(TUNEFARM_RUN_FAILED, "The library calls %s, which it does not hold.", name);
    return -1;
}

static int call_function(void *function, const ffi_value *arguments, int32_t count, ffi_value *result) {
    (void)result;
    const tf_stream *stream = tf_calling_stream;
    if (function == &set_device || (stream && stream->planning)) return 0;
    return tf_gpu_launch(function, arguments, (size_t)count, stream ? stream->handle : NULL) == TUNEFARM_OK ? 0 : -1;
}

static void *take_workspace(int device_type, int device_id, uint64_t bytes, int type_code, int type_bits) {
    if (device_type == DL_CUDA && tf_calling_stream) return tf_stream_take_scratch(tf_calling_stream, bytes);
    return tf_workspace_take(device_type, device_id, bytes, type_code, type_bits);
}

static int return_workspace(int device_type, int device_id, void *memory) {
    if (device_type != DL_CUDA || !tf_calling_stream) return tf_workspace_return(device_type, device_id, memory);
    tf_stream_return_scratch(tf_calling_stream);
    return 0;
}

static int initialise_once(void **handle, int (*initialise)(void **)) { return *handle ? 0 : initialise(handle); }

static void connect_services(tf_library *library) {
    const tf_symbol services[] = {
        {"__tvm_ffi__library_ctx", library},
        {"__TVMFFIEnvModLookupFromImports", (void *)look_up_function},
        {"__TVMFFIFunctionCall", (void *)call_function},
        {"__TVMFFIHandleInitOnce", (void *)initialise_once},
        {"__TVMBackendAllocWorkspace", (void *)take_workspace},
        {"__TVMBackendFreeWorkspace", (void *)return_workspace},
        {"__TVMBackendParallelLaunch", (void *)tf_parallel_launch},
        {"__TVMBackendParallelBarrier", (void *)tf_parallel_barrier},
    };
    for (size_t i = 0; i < TF_COUNT(services); i++) {
        void **slot = dlsym(library->object.handle, services[i].name);
        if (slot) *slot = services[i].address;
    }
}

/* A length, the import tree as two vectors, and then each module: its type key and, except for `_lib`, its bytes. */
static tunefarm_status load_gpu_modules(tf_library *library, const char *compiled_folder) {
    tf_reader whole = {tf_shared_object_constant(&library->object, "__tvm_ffi__library_bin"), false};
    if (!whole.rest.data) return TUNEFARM_OK;
    tf_reader reader = {tf_read_vector(&whole, 1), false};
    size_t bounds = tf_read_vector(&reader, sizeof(uint64_t)).size / sizeof(uint64_t);
    tf_read_vector(&reader, sizeof(uint64_t));
    if (!(library->modules = calloc(bounds + 1, sizeof *library->modules))) return tf_no_memory();
    for (size_t i = 1; i < bounds && !reader.overrun; i++) {
        tf_bytes key = tf_read_vector(&reader, 1);
        if (tf_bytes_are(key, "_lib")) continue;
        tf_bytes serialised = tf_read_vector(&reader, 1);
        if (tf_bytes_are(key, "cuda"))
            TF_TRY(tf_gpu_module_load(&library->modules[library->module_count++], serialised, compiled_folder));
    }
    return reader.overrun ? tf_fail(TUNEFARM_BAD_BUNDLE, "The library's list of modules is damaged.") : TUNEFARM_OK;
}

tunefarm_status tf_library_load(tf_bytes image, const char *compiled_folder, tf_library **library) {
    if (!(*library = calloc(1, sizeof **library))) return tf_no_memory();
    tunefarm_status status = tf_shared_object_open(&(*library)->object, image, IMPORTS, TF_COUNT(IMPORTS));
    if (status == TUNEFARM_OK) {
        connect_services(*library);
        status = load_gpu_modules(*library, compiled_folder);
    }
    if (status != TUNEFARM_OK) {
        tf_library_close(*library);
        *library = NULL;
    }
    return status;
}

tunefarm_status tf_library_open(const void *image, size_t bytes, tf_library **library) {
    return tf_library_load((tf_bytes){image, bytes}, NULL, library);
}

void tf_library_close(tf_library *library) {
    if (!library) return;
    tf_workspaces_drop();
    for (size_t i = 0; i < library->module_count; i++) tf_gpu_module_unload(&library->modules[i]);
    tf_shared_object_close(&library->object);
    free(library->modules);
    free(library);
}

tunefarm_status tf_library_attach_flag(const tf_library *library, const tf_gpu_flag *flag, const tf_stream *stream) {
    for (size_t i = 0; i < library->module_count; i++) TF_TRY(tf_gpu_flag_attach(flag, &library->modules[i], stream));
    return TUNEFARM_OK;
}

tunefarm_status tf_library_kernel(tf_library *library, const char *name, tf_kernel **kernel) {
    char symbol[256];
    snprintf(symbol, sizeof symbol, "__tvm_ffi_%s", name);
    /* TVM's own symbols, which are not functions, go on with an underscore. */
    *kernel = name[0] == '_' ? NULL : dlsym(library->object.handle, symbol);
    return *kernel ? TUNEFARM_OK : tf_fail(TUNEFARM_BAD_ARGUMENT, "The library has no kernel %s.", name);
}

tunefarm_status tf_kernel_call(tf_kernel *kernel, const ffi_value *arguments, size_t count) {
    ffi_value result = {0};
    if (((ffi_function)(void *)kernel)(NULL, arguments, (int32_t)count, &result) == 0) return TUNEFARM_OK;
    char cause[TF_ERROR_BYTES];
    strcpy(cause, tunefarm_error());
    if (tf_calling_stream)
        tf_stream_return_all_scratch(tf_calling_stream);
    else
        tf_workspaces_drop();
    return tf_fail(TUNEFARM_RUN_FAILED, "%s", cause);
}
