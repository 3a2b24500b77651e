/* The stand-in for a board's NVRTC. Its PTX has a version, a target, the entry names and the source, but no code. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "compiler.h"

struct _nvrtcProgram {
    char *source, *log, *ptx;
};

EXPORTED nvrtcResult nvrtcVersion(int *major, int *minor) {
    const char *gpu = getenv("TUNEFARM_SIM_GPU");
    int version;
    if (!major || !minor) return NVRTC_ERROR_INVALID_INPUT;
    if (!gpu || sscanf(gpu, "%*s %*s cuda=%d", &version) != 1) return NVRTC_ERROR_INTERNAL_ERROR;
    *major = version / 1000;
    *minor = version % 1000 / 10;
    return NVRTC_SUCCESS;
}

EXPORTED nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int header_count,
                                        const char *const *headers, const char *const *header_names) {
    (void)name, (void)headers, (void)header_names;
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    if (!source || header_count) return NVRTC_ERROR_INVALID_INPUT;
    if (!(*program = calloc(1, sizeof **program))) return NVRTC_ERROR_OUT_OF_MEMORY;
    if (((*program)->source = strdup(source))) return NVRTC_SUCCESS;
    free(*program);
    *program = NULL;
    return NVRTC_ERROR_OUT_OF_MEMORY;
}

EXPORTED nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    if (count < 0 || (count && !options)) return NVRTC_ERROR_INVALID_INPUT;
    char *request;
    size_t bytes;
    FILE *stream = open_memstream(&request, &bytes);
    if (!stream) return NVRTC_ERROR_OUT_OF_MEMORY;
    for (int index = 0; index < count; index++) fprintf(stream, "%s ", options[index]);
    fprintf(stream, "\n%s", program->source);
    fclose(stream);
    answer reply = ask_compiler("compile", request, bytes);
    free(request);
    free(program->log);
    free(program->ptx);
    program->log = reply.error[0] ? reply.body : NULL;
    program->ptx = reply.error[0] ? NULL : reply.body;
    if (program->ptx) return NVRTC_SUCCESS;
#define BY_NAME(constant, value) strcmp(reply.error, #constant) == 0 ? constant:
    return NVRTC_RESULTS(BY_NAME) NVRTC_ERROR_INTERNAL_ERROR;
}

static nvrtcResult give_size(const char *text, size_t *bytes) {
    if (!bytes) return NVRTC_ERROR_INVALID_INPUT;
    *bytes = (text ? strlen(text) : 0) + 1;
    return NVRTC_SUCCESS;
}

static nvrtcResult give_text(const char *text, char *buffer) {
    if (!buffer) return NVRTC_ERROR_INVALID_INPUT;
    strcpy(buffer, text ? text : "");
    return NVRTC_SUCCESS;
}

EXPORTED nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *bytes) {
    return program ? give_size(program->log, bytes) : NVRTC_ERROR_INVALID_PROGRAM;
}

EXPORTED nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    return program ? give_text(program->log, log) : NVRTC_ERROR_INVALID_PROGRAM;
}

EXPORTED nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t *bytes) {
    return program ? give_size(program->ptx, bytes) : NVRTC_ERROR_INVALID_PROGRAM;
}

EXPORTED nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *ptx) {
    return program ? give_text(program->ptx, ptx) : NVRTC_ERROR_INVALID_PROGRAM;
}

EXPORTED nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    if (!program || !*program) return NVRTC_ERROR_INVALID_PROGRAM;
    free((*program)->source);
    free((*program)->log);
    free((*program)->ptx);
    free(*program);
    *program = NULL;
    return NVRTC_SUCCESS;
}
