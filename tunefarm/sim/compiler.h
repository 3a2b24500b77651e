/* Requests to compiler.py, which does all that concerns code. It starts on first use and ends with this process. */
#ifndef SIM_COMPILER_H
#define SIM_COMPILER_H

#include <stddef.h>

typedef struct {
    char error[64]; /* The name of CUDA's constant; empty after a success. */
    char *body;     /* The product or the log, with a NUL after it. The caller frees it. NULL if no answer came. */
} answer;

answer ask_compiler(const char *request, const void *body, size_t bytes);

#endif
