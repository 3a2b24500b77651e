/* A libcuda whose functions are driver.py's. Each name is resolved when the runtime looks it up. */
#include "cuda_calls.h"

void *(*find_function)(const char *name);

#define EXPORT(name, parameters)                                      \
    static void *resolve_##name(void) { return find_function(#name); } \
    void name(void) __attribute__((ifunc("resolve_" #name)));
TF_DRIVER_CALLS(EXPORT)
