/* A message, either way, is a name padded to 64 bytes, a 64-bit length and a body. */
#define _GNU_SOURCE
#include "compiler.h"

#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    char name[64];
    uint64_t bytes;
} heading;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int channel = -1;
static pid_t child;

static bool start(void) {
    char *python = getenv("TUNEFARM_SIM_PYTHON");
    int ends[2];
    if (!python || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return false;
    char *command[] = {python, "-P", "-m", "tunefarm.sim.compiler", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    bool started = posix_spawn(&child, python, &actions, NULL, command, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (started)
        channel = ends[0];
    else
        close(ends[0]);
    return started;
}

static void stop(void) {
    close(channel);
    channel = -1;
    waitpid(child, NULL, 0);
}

static bool transfer(void *data, size_t bytes, bool sending) {
    for (char *at = data; bytes;) {
        ssize_t moved = sending ? send(channel, at, bytes, MSG_NOSIGNAL) : recv(channel, at, bytes, 0);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return false;
        at += moved;
        bytes -= (size_t)moved;
    }
    return true;
}

static answer converse(const char *request, const void *body, size_t bytes) {
    heading sent = {.bytes = bytes}, got;
    strncpy(sent.name, request, sizeof sent.name - 1);
    answer result = {.body = NULL};
    if (transfer(&sent, sizeof sent, true) && transfer((void *)body, bytes, true) &&
        transfer(&got, sizeof got, false) && got.bytes < UINT32_MAX && (result.body = calloc(got.bytes + 1, 1)) &&
        transfer(result.body, got.bytes, false)) {
        memcpy(result.error, got.name, sizeof result.error - 1);
        return result;
    }
    free(result.body);
    stop();
    return (answer){.body = NULL};
}

answer ask_compiler(const char *request, const void *body, size_t bytes) {
    pthread_mutex_lock(&lock);
    answer result = channel >= 0 || start() ? converse(request, body, bytes) : (answer){.body = NULL};
    pthread_mutex_unlock(&lock);
    return result;
}
