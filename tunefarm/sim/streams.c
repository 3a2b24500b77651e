/* The stand-in for libcuda.so.1: streams, their capture, and graphs, which here hold nothing but kernels. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { FIRST_DRIVER_WITH_GRAPH_FLAGS = 11040 };

struct CUgraphNode_st {
    struct CUgraphNode_st *next;
    kernel_launch launch;
    uint64_t values[];
};

struct CUgraph_st {
    CUgraphNode first, last;
};

struct CUgraphExec_st {
    struct CUgraph_st copy;
};

struct CUstream_st {
    struct CUstream_st *next;
    CUcontext context;
    bool blocking;
    struct {
        CUgraph graph; /* NULL unless the stream is being captured */
        CUstreamCaptureMode mode;
        pthread_t thread;
        bool spoilt;
    } capture;
};

static CUstream streams;

/* The stand-in is not told a kernel's parameters, so it takes them to be 8 bytes each and to end with NULL. */
static CUresult append(CUgraph graph, const kernel_launch *launch) {
    size_t count = 0;
    while (launch->arguments && launch->arguments[count]) count++;
    CUgraphNode node = malloc(sizeof *node + count * sizeof *node->values);
    void **arguments = calloc(count + 1, sizeof *arguments);
    if (!node || !arguments) {
        free(node);
        free(arguments);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    for (size_t index = 0; index < count; index++)
        arguments[index] = memcpy(&node->values[index], launch->arguments[index], sizeof *node->values);
    node->next = NULL;
    node->launch = *launch;
    node->launch.arguments = arguments;
    *(graph->last ? &graph->last->next : &graph->first) = node;
    graph->last = node;
    return CUDA_SUCCESS;
}

static void free_nodes(CUgraph graph) {
    for (CUgraphNode node; (node = graph->first); free(node)) {
        graph->first = node->next;
        free(node->launch.arguments);
    }
}

static void free_graph(CUgraph graph) {
    if (graph) free_nodes(graph);
    free(graph);
}

/* In the current context. A real driver does not check a handle, and may crash on one that was destroyed. */
static bool exists(CUstream stream) {
    if (!stream) return false;
    for (CUstream each = streams; each; each = each->next)
        if (each == stream) return stream->context == current_context();
    fputs("simulated driver: a stream was used after it had been destroyed\n", stderr);
    abort();
}

static CUresult spoil_captures(bool (*forbids)(CUstream), CUresult error) {
    CUresult result = CUDA_SUCCESS;
    for (CUstream each = streams; each; each = each->next) {
        if (!each->capture.graph || !forbids(each)) continue;
        each->capture.spoilt = true;
        result = error;
    }
    return result;
}

static bool forbids_unsafe_calls(CUstream stream) {
    if (stream->capture.mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        return pthread_equal(stream->capture.thread, pthread_self());
    return stream->capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

static bool forbids_the_default_stream(CUstream stream) { return stream->blocking; }

static bool always(CUstream stream) { return stream != NULL; }

CUresult check_unsafe_call(void) { return spoil_captures(forbids_unsafe_calls, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); }

CUresult check_context_wait(void) { return spoil_captures(always, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); }

CUresult check_uncaptured(CUstream stream) {
    if (!stream) return spoil_captures(forbids_the_default_stream, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!exists(stream)) return CUDA_ERROR_INVALID_HANDLE;
    if (!stream->capture.graph) return CUDA_SUCCESS;
    stream->capture.spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult enqueue_kernel(CUstream stream, const kernel_launch *launch) {
    if (exists(stream) && stream->capture.graph)
        return stream->capture.spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : append(stream->capture.graph, launch);
    TRY(check_uncaptured(stream));
    run_kernel(launch);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    if (!stream || flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    if (!(*stream = malloc(sizeof **stream))) return CUDA_ERROR_OUT_OF_MEMORY;
    **stream = (struct CUstream_st){.next = streams, .context = current_context(), .blocking = !flags};
    streams = *stream;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    return check_uncaptured(stream);
}

EXPORTED CUresult cuStreamDestroy_v2(CUstream stream) {
    IN_CONTEXT;
    for (CUstream *link = &streams; *link; link = &(*link)->next) {
        if (*link != stream) continue;
        *link = stream->next;
        free_graph(stream->capture.graph);
        free(stream);
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_HANDLE;
}

EXPORTED CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    if (!stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (!exists(stream)) return CUDA_ERROR_INVALID_HANDLE;
    if (mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
    if (stream->capture.graph) return CUDA_ERROR_ILLEGAL_STATE;
    if (!(stream->capture.graph = calloc(1, sizeof *stream->capture.graph))) return CUDA_ERROR_OUT_OF_MEMORY;
    stream->capture.mode = mode;
    stream->capture.thread = pthread_self();
    stream->capture.spoilt = false;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    if (!graph) return CUDA_ERROR_INVALID_VALUE;
    if (!exists(stream) || !stream->capture.graph) return CUDA_ERROR_ILLEGAL_STATE;
    bool own = pthread_equal(stream->capture.thread, pthread_self());
    if (!own && stream->capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    *graph = stream->capture.graph;
    stream->capture.graph = NULL;
    if (!stream->capture.spoilt) return CUDA_SUCCESS;
    free_graph(*graph);
    *graph = NULL;
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

EXPORTED CUresult cuGraphDestroy(CUgraph graph) {
    free_graph(graph);
    return graph ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORTED CUresult cuGraphExecDestroy(CUgraphExec made) {
    if (!made) return CUDA_ERROR_INVALID_VALUE;
    free_nodes(&made->copy);
    free(made);
    return CUDA_SUCCESS;
}

static CUresult instantiate(CUgraphExec *made, CUgraph graph) {
    if (!made || !graph) return CUDA_ERROR_INVALID_VALUE;
    if (!(*made = calloc(1, sizeof **made))) return CUDA_ERROR_OUT_OF_MEMORY;
    for (CUgraphNode node = graph->first; node; node = node->next) {
        if (append(&(*made)->copy, &node->launch) == CUDA_SUCCESS) continue;
        free_nodes(&(*made)->copy);
        free(*made);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, CUgraphNode *faulty, char *log, size_t bytes) {
    (void)faulty, (void)log, (void)bytes;
    IN_CONTEXT;
    return instantiate(made, graph);
}

/* An older driver has no such symbol, but this one library stands in for them all. */
EXPORTED CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    if (gpu.driver_version < FIRST_DRIVER_WITH_GRAPH_FLAGS || flags) return CUDA_ERROR_NOT_SUPPORTED;
    return instantiate(made, graph);
}

EXPORTED CUresult cuGraphLaunch(CUgraphExec made, CUstream stream) {
    IN_CONTEXT;
    if (!made) return CUDA_ERROR_INVALID_VALUE;
    TRY(check_uncaptured(stream));
    for (CUgraphNode node = made->copy.first; node && !lost_context; node = node->next) run_kernel(&node->launch);
    return CUDA_SUCCESS;
}
