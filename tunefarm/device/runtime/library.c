#include "library.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu.h"
#include "pool.h"
#include "storage.h"

struct tf_library {
    int descriptor;
    void *handle;
    tf_gpu_module *modules;
    size_t module_count;
};

/* A library reports errors through these two functions of TVM's. The process may hold TVM itself, which must keep its
 * own, so our private copy of a library is made to ask for ours, under other names of the same length.
 */
#define RAISE_PREFIX_OF_TVM "TVMFFIErrorSetRaisedFromCStr"
#define RAISE_PREFIX_OF_OURS "tf_library_raise_from_string"
_Static_assert(sizeof RAISE_PREFIX_OF_TVM == sizeof RAISE_PREFIX_OF_OURS, "the names are swapped in place");

TUNEFARM_API void tf_library_raise_from_string(const char *kind, const char *message) {
    tf_fail(TUNEFARM_RUN_FAILED, "%s: %s", kind, message);
}

TUNEFARM_API void tf_library_raise_from_stringParts(const char *kind, const char **parts, int32_t count) {
    tf_library_raise_from_string(kind, "");
    for (int32_t i = 0; i < count; i++)
        if (parts[i]) tf_fail(TUNEFARM_RUN_FAILED, "%s%s", tunefarm_error(), parts[i]);
}

static bool redirect_errors(int descriptor, tf_bytes image) {
    const size_t length = strlen(RAISE_PREFIX_OF_TVM);
    const char *end = image.data + image.size;
    for (const char *at = image.data; (at = memmem(at, (size_t)(end - at), RAISE_PREFIX_OF_TVM, length)); at += length)
        if (pwrite(descriptor, RAISE_PREFIX_OF_OURS, length, at - image.data) != (ssize_t)length) return false;
    Dl_info runtime;
    if (dladdr((void *)tf_library_raise_from_string, &runtime))
        dlopen(runtime.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL | RTLD_NODELETE);
    return true;
}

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
    return function == &set_device || tf_gpu_launch(function, arguments, (size_t)count) == TUNEFARM_OK ? 0 : -1;
}

static int initialise_once(void **handle, int (*initialise)(void **)) { return *handle ? 0 : initialise(handle); }

static void connect_services(tf_library *library) {
    const struct {
        const char *name;
        void *service;
    } services[] = {
        {"__tvm_ffi__library_ctx", library},
        {"__TVMFFIEnvModLookupFromImports", (void *)look_up_function},
        {"__TVMFFIFunctionCall", (void *)call_function},
        {"__TVMFFIHandleInitOnce", (void *)initialise_once},
        {"__TVMBackendAllocWorkspace", (void *)tf_workspace_take},
        {"__TVMBackendFreeWorkspace", (void *)tf_workspace_return},
        {"__TVMBackendParallelLaunch", (void *)tf_parallel_launch},
        {"__TVMBackendParallelBarrier", (void *)tf_parallel_barrier},
    };
    for (size_t i = 0; i < TF_COUNT(services); i++) {
        void **slot = dlsym(library->handle, services[i].name);
        if (slot) *slot = services[i].service;
    }
}

/* A length, the import tree as two vectors, and then each module: its type key and, except for `_lib`, its bytes. */
static tunefarm_status load_gpu_modules(tf_library *library, const char *cubin_folder) {
    const char *blob = dlsym(library->handle, "__tvm_ffi__library_bin");
    Dl_info place;
    const ElfW(Sym) *symbol = NULL;
    if (!blob || !dladdr1(blob, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol) return TUNEFARM_OK;

    tf_reader whole = {{blob, symbol->st_size}, false};
    tf_reader reader = {tf_read_vector(&whole, 1), false};
    size_t bounds = tf_read_vector(&reader, sizeof(uint64_t)).size / sizeof(uint64_t);
    tf_read_vector(&reader, sizeof(uint64_t));
    if (!(library->modules = calloc(bounds + 1, sizeof *library->modules))) return tf_no_memory();
    for (size_t i = 1; i < bounds && !reader.overrun; i++) {
        tf_bytes key = tf_read_vector(&reader, 1);
        if (tf_bytes_are(key, "_lib")) continue;
        tf_bytes serialised = tf_read_vector(&reader, 1);
        if (tf_bytes_are(key, "cuda"))
            TF_TRY(tf_gpu_module_load(&library->modules[library->module_count++], serialised, cubin_folder));
    }
    return reader.overrun ? tf_fail(TUNEFARM_BAD_BUNDLE, "The library's list of modules is damaged.") : TUNEFARM_OK;
}

static const char *machine_name(uint16_t machine) {
    return machine == EM_AARCH64 ? "aarch64" : machine == EM_X86_64 ? "x86_64" : machine == EM_ARM ? "arm" : "another";
}

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

const char *tf_this_machine(void) { return machine_name(__ehdr_start.e_machine); }

const char *tf_foreign_machine(tf_bytes image) {
    ElfW(Ehdr) header;
    if (image.size < sizeof header || memcmp(image.data, ELFMAG, SELFMAG) != 0) return NULL;
    memcpy(&header, image.data, sizeof header);
    return header.e_machine == __ehdr_start.e_machine ? NULL : machine_name(header.e_machine);
}

/* The loader maps what the headers promise, and dies of a bus error where the file ends sooner. */
static bool is_whole(tf_bytes image) {
    ElfW(Ehdr) header;
    if (image.size < sizeof header || memcmp(image.data, ELFMAG, SELFMAG) != 0) return false;
    memcpy(&header, image.data, sizeof header);
    return header.e_shoff <= image.size && (size_t)header.e_shnum * header.e_shentsize <= image.size - header.e_shoff;
}

/* A library keeps its services in global variables, so one that TVM or an earlier load had opened would share them.
 * The descriptor stays open, as the loader tells libraries apart by their paths.
 */
static tunefarm_status open_private_copy(tf_library *library, tf_bytes image) {
    const char *foreign = tf_foreign_machine(image);
    if (foreign)
        return tf_fail(TUNEFARM_WRONG_MACHINE, "The library is for %s CPUs, and this machine is %s.", foreign,
                       tf_this_machine());
    if (!is_whole(image)) return tf_fail(TUNEFARM_BAD_BUNDLE, "The library is cut short, or is no shared library.");
    int descriptor = library->descriptor = memfd_create("tunefarm-library", MFD_CLOEXEC);
    if (descriptor < 0 || !tf_write_all(descriptor, image.data, image.size) || !redirect_errors(descriptor, image))
        return tf_fail(TUNEFARM_NO_MEMORY, "The library cannot be copied into memory: %s.", strerror(errno));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    if (!(library->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
        return tf_fail(TUNEFARM_BAD_BUNDLE, "The library cannot be loaded: %s.", dlerror());
    connect_services(library);
    return TUNEFARM_OK;
}

tunefarm_status tf_library_load(tf_bytes image, const char *cubin_folder, tf_library **library) {
    if (!(*library = calloc(1, sizeof **library))) return tf_no_memory();
    (*library)->descriptor = -1;
    tunefarm_status status = open_private_copy(*library, image);
    if (status == TUNEFARM_OK) status = load_gpu_modules(*library, cubin_folder);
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
    if (library->handle) dlclose(library->handle);
    if (library->descriptor >= 0) close(library->descriptor);
    free(library->modules);
    free(library);
}

tunefarm_status tf_library_kernel(tf_library *library, const char *name, tf_kernel **kernel) {
    char symbol[256];
    snprintf(symbol, sizeof symbol, "__tvm_ffi_%s", name);
    /* TVM's own symbols, which are not functions, go on with an underscore. */
    *kernel = name[0] == '_' ? NULL : dlsym(library->handle, symbol);
    return *kernel ? TUNEFARM_OK : tf_fail(TUNEFARM_BAD_ARGUMENT, "The library has no kernel %s.", name);
}

size_t tf_library_cubin(const tf_library *library, size_t index, const void **cubin) {
    tf_bytes made = index < library->module_count ? library->modules[index].made_cubin : (tf_bytes){0};
    *cubin = made.data;
    return made.size;
}

tunefarm_status tf_kernel_call(tf_kernel *kernel, const ffi_value *arguments, size_t count) {
    ffi_value result = {0};
    if (((ffi_function)(void *)kernel)(NULL, arguments, (int32_t)count, &result) == 0) return TUNEFARM_OK;
    char cause[TF_ERROR_BYTES];
    strcpy(cause, tunefarm_error());
    tf_workspaces_drop();
    return tf_fail(TUNEFARM_RUN_FAILED, "%s", cause);
}

tunefarm_status tf_synchronise(bool on_gpu) {
    if (!on_gpu) return TUNEFARM_OK;
    TF_TRY(tf_gpu_enter());
    return tf_driver_status(tf_driver.cuCtxSynchronize(), TUNEFARM_RUN_FAILED, "cuCtxSynchronize");
}
