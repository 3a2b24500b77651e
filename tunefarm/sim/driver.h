/* What the parts of the stand-in driver share. */
#ifndef SIM_DRIVER_H
#define SIM_DRIVER_H

#include "api.h"

typedef struct {
    int capability, sms, driver_version, registers_per_block;
    size_t memory_bytes;
} simulated_gpu;

extern simulated_gpu gpu;

/* After a fault in a kernel, every call in the context gives that error until the process ends. */
extern CUresult lost_context;

CUresult enter_context(void);
void leave_context(CUresult *entered);

/* Holds the driver's lock until the function returns, and returns at once if there is no usable context. */
#define IN_CONTEXT                                                              \
    __attribute__((cleanup(leave_context))) CUresult entered = enter_context(); \
    if (entered != CUDA_SUCCESS) return entered

#endif
