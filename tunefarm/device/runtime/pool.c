#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "measure.h"
#include "overflow.h"
#include "support.h"

enum { MOST_THREADS = 256, CACHE_LINE_BYTES = 64, SPINS_PER_LOOK_AT_CLOCK = 64 };

/* Waking a sleeping core takes as long as a small kernel runs, so a thread stays awake across the gaps in a model.
 * Past HOG_MS it offers its core to others, in case the thread that it waits for has none.
 */
static const double HOG_MS = 0.02, AWAKE_MS = 2.0;

enum { IDLE, OFFERED, ASLEEP };

typedef struct {
    _Alignas(CACHE_LINE_BYTES) atomic_int state;
} seat;

typedef struct {
    atomic_int arrived, round;
} barrier;

static struct {
    seat seats[MOST_THREADS];
    _Alignas(CACHE_LINE_BYTES) atomic_int unfinished;
    _Alignas(CACHE_LINE_BYTES) tvm_task task;
    void *closure;
    tvm_task_group group;
    barrier barrier;
    int threads;
    atomic_bool failed, overflowed;
    char error[TF_ERROR_BYTES];
} pool;

static pthread_mutex_t launching = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool inside_task;

int32_t tf_thread_count(void) {
    const char *stated = getenv("TUNEFARM_THREADS");
    long count = stated ? strtol(stated, NULL, 10) : 0;
    cpu_set_t allowed;
    if (count < 1) count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    return (int32_t)(count < MOST_THREADS ? count : MOST_THREADS);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* False if the word still had that value after AWAKE_MS. */
static bool spin_while(atomic_int *word, int value) {
    for (double start_ms = 0;;) {
        for (int i = 0; i < SPINS_PER_LOOK_AT_CLOCK; i++, relax())
            if (atomic_load(word) != value) return true;
        double now_ms = tf_now_ms();
        if (start_ms == 0) start_ms = now_ms;
        if (now_ms - start_ms > AWAKE_MS) return false;
        if (now_ms - start_ms > HOG_MS) sched_yield();
    }
}

static bool change(atomic_int *word, int from, int to) { return atomic_compare_exchange_strong(word, &from, to); }

static void run_if_offered(int index) {
    if (!change(&pool.seats[index].state, OFFERED, IDLE)) return;
    if (pool.task(index, &pool.group, pool.closure) != 0 && !atomic_exchange(&pool.failed, true))
        strcpy(pool.error, tunefarm_error());
    if (tf_take_cpu_overflow()) atomic_store(&pool.overflowed, true);
    atomic_fetch_sub(&pool.unfinished, 1);
}

static void *work(void *own_seat) {
    atomic_int *state = &((seat *)own_seat)->state;
    inside_task = true;
    tf_take_cpu_overflow(); /* A new thread inherits its maker's. */
    for (;;) {
        if (!spin_while(state, IDLE) && change(state, IDLE, ASLEEP))
            while (atomic_load(state) == ASLEEP) syscall(SYS_futex, state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL, NULL, 0);
        run_if_offered((int)((seat *)own_seat - pool.seats));
    }
    return NULL;
}

/* The workers block the signals that are meant for the application's own threads. */
static void start_workers(void) {
    static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < TF_COUNT(FAULTS); i++) sigdelset(&blocked, FAULTS[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int wanted = tf_thread_count();
    pthread_t thread;
    for (pool.threads = 1; pool.threads < wanted; pool.threads++) {
        if (pthread_create(&thread, NULL, work, &pool.seats[pool.threads]) != 0) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A forked child has none of the workers, nor the thread that may have been launching. */
static void start_afresh(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&launching, NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }

int tf_parallel_launch(tvm_task task, void *closure, int wanted_tasks) {
    (void)wanted_tasks;
    if (inside_task) return task(0, &(tvm_task_group){NULL, 1}, closure);

    tf_tally.launches++;
    pthread_mutex_lock(&launching);
    if (!pool.threads) start_workers();
    pool.task = task;
    pool.closure = closure;
    pool.group = (tvm_task_group){&pool.barrier, pool.threads};
    atomic_store(&pool.failed, false);
    atomic_store(&pool.unfinished, pool.threads);
    for (int i = 0; i < pool.threads; i++)
        if (atomic_exchange(&pool.seats[i].state, OFFERED) == ASLEEP)
            syscall(SYS_futex, &pool.seats[i].state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);

    /* Seat 0 is the caller's. It then takes over the task of any worker that has not got a core yet. */
    inside_task = true;
    for (int i = 0; i < pool.threads; i++) run_if_offered(i);
    inside_task = false;
    for (int left; (left = atomic_load(&pool.unfinished)) > 0;) spin_while(&pool.unfinished, left);

    /* Each thread has an overflow flag of its own. The caller gets them all, as if it had done the work itself. */
    if (atomic_exchange(&pool.overflowed, false)) tf_raise_cpu_overflow();
    bool failed = atomic_load(&pool.failed);
    if (failed) tf_fail(TUNEFARM_RUN_FAILED, "%s", pool.error);
    pthread_mutex_unlock(&launching);
    return failed ? -1 : 0;
}

int tf_parallel_barrier(int task, tvm_task_group *group) {
    (void)task;
    barrier *shared = group->barrier;
    if (!shared) return 0;
    int round = atomic_load(&shared->round);
    if (atomic_fetch_add(&shared->arrived, 1) + 1 == group->task_count) {
        atomic_store(&shared->arrived, 0);
        atomic_store(&shared->round, !round);
    }
    while (!spin_while(&shared->round, round)) continue;
    return 0;
}
