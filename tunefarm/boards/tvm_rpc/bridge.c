/* Turns a session of TVM's stock RPC server into a pipe to the tunefarm agent.
 *
 * The host uploads this library and agent.py, calls `take_over`, and ends its TVM session in the usual way. The
 * server then runs our shutdown hook with the connection still open, and the hook never returns: it relays between
 * the connection and `python agent.py --stdio` and exits with status 0 whatever happens. Any other status, as after
 * a connection that breaks in the middle of a TVM call, would end the server's listener for good.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

/* What the host sends in one write with TVM's last packet; launch.py has the same bytes. */
static const char MARK[] = "tunefarm bridge 1\n";
enum { MARK_BYTES = sizeof MARK - 1, MARK_WAIT_MS = 1000, GOODBYE_MS = 2000, STEP_MS = 2, MOST_DESCRIPTORS = 256 };

typedef struct {
  int from, to, finished;
} Flow;

/* The server does not say which of its sockets is the session's. It is the one on which the mark arrives. */
static int find_connection(void) {
  char seen[MARK_BYTES];
  for (int waited_ms = 0; waited_ms < MARK_WAIT_MS; waited_ms += STEP_MS) {
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
      if (recv(fd, seen, MARK_BYTES, MSG_PEEK | MSG_DONTWAIT) == MARK_BYTES && !memcmp(seen, MARK, MARK_BYTES))
        return recv(fd, seen, MARK_BYTES, 0) == MARK_BYTES ? fd : -1;
    poll(NULL, 0, STEP_MS);
  }
  return -1;
}

/* No delay for small replies, and a host that loses power is noticed in 40 s even during a long lease. */
static void set_options(int connection) {
  const int options[][3] = {{IPPROTO_TCP, TCP_NODELAY, 1},   {SOL_SOCKET, SO_KEEPALIVE, 1},
                            {IPPROTO_TCP, TCP_KEEPIDLE, 20}, {IPPROTO_TCP, TCP_KEEPINTVL, 5},
                            {IPPROTO_TCP, TCP_KEEPCNT, 4}};
  for (size_t i = 0; i < sizeof options / sizeof *options; i++)
    setsockopt(connection, options[i][0], options[i][1], &options[i][2], sizeof(int));
  fcntl(connection, F_SETFD, FD_CLOEXEC);
}

/* What tells this server from another on the same machine: the port that it listens on, or else its process. */
static void name_server(void) {
  char name[32];
  snprintf(name, sizeof name, "pid%d", (int)getppid());
  for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
    int listens = 0;
    struct sockaddr_in6 own; /* An IPv4 address has its port in the same place. */
    socklen_t flag_bytes = sizeof listens, own_bytes = sizeof own;
    if (!getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_bytes) && listens &&
        !getsockname(fd, (struct sockaddr *)&own, &own_bytes) && own.sin6_family != AF_UNIX)
      snprintf(name, sizeof name, "%d", ntohs(own.sin6_port));
  }
  setenv("TUNEFARM_INSTANCE", name, 0);
}

static int write_all(int fd, const char *data, ssize_t size) {
  while (size > 0) {
    ssize_t written = write(fd, data, (size_t)size);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return -1;
    data += written;
    size -= written;
  }
  return 0;
}

static void *pump(void *argument) {
  const Flow *flow = argument;
  char buffer[1 << 16];
  for (;;) {
    ssize_t size = read(flow->from, buffer, sizeof buffer);
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0 || write_all(flow->to, buffer, size)) break;
  }
  write_all(flow->finished, "", 1);
  return NULL;
}

static pid_t start_agent(int input, int output) {
  /* The server's sys.executable. Unlike the file that it links to, it finds a virtual environment's packages. */
  char python[4096] = "python3", own[sizeof python] = "";
  const wchar_t *(*executable)(void) = dlsym(RTLD_DEFAULT, "Py_GetProgramFullPath");
  const wchar_t *path = executable ? executable() : NULL;
  if (path && wcstombs(own, path, sizeof own) < sizeof own && !access(own, X_OK)) strcpy(python, own);
  char *arguments[] = {python, "-S", "agent.py", "--stdio", NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t agent;
  int failure = posix_spawnp(&agent, python, &actions, NULL, arguments, environ);
  if (failure) fprintf(stderr, "tunefarm: %s cannot be started: %s\n", python, strerror(failure));
  return failure ? -1 : agent;
}

/* The agent ends, with its children, when its input closes. */
static void end_agent(pid_t agent, int input) {
  close(input);
  for (int waited_ms = 0; waited_ms < GOODBYE_MS; waited_ms += STEP_MS) {
    if (waitpid(agent, NULL, WNOHANG)) return;
    poll(NULL, 0, STEP_MS);
  }
  kill(agent, SIGKILL);
}

static void relay(int connection) {
  int requests[2], replies[2], finished[2];
  if (pipe2(requests, O_CLOEXEC) || pipe2(replies, O_CLOEXEC) || pipe2(finished, O_CLOEXEC)) return;
  pid_t agent = start_agent(requests[0], replies[1]);
  if (agent < 0) return;
  close(requests[0]);
  close(replies[1]);
  static Flow flows[2];
  flows[0] = (Flow){connection, requests[1], finished[1]};
  flows[1] = (Flow){replies[0], connection, finished[1]};
  pthread_t thread;
  if (!pthread_create(&thread, NULL, pump, &flows[0]) && !pthread_create(&thread, NULL, pump, &flows[1])) {
    char byte;
    while (read(finished[0], &byte, 1) < 0 && errno == EINTR) continue;
  }
  shutdown(connection, SHUT_RDWR);
  end_agent(agent, requests[1]);
}

static int on_shutdown(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  (void)self, (void)arguments, (void)count, (void)result;
  signal(SIGPIPE, SIG_IGN);
  int connection = find_connection();
  if (connection >= 0) {
    set_options(connection);
    name_server();
    relay(connection);
  }
  _exit(0);
}

TVM_FFI_DLL_EXPORT int __tvm_ffi_take_over(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  (void)self, (void)arguments, (void)count, (void)result;
  static const char hook_name[] = "tvm.rpc.server.shutdown";
  const TVMFFIByteArray name = {hook_name, sizeof hook_name - 1};
  TVMFFIObjectHandle hook;
  return TVMFFIFunctionCreate(NULL, on_shutdown, NULL, &hook) || TVMFFIFunctionSetGlobal(&name, hook, 1) ? -1 : 0;
}
