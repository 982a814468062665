/* Usage: switches processes|threads COUNT. Prints the CPU's nanoseconds for one context switch. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#include <sched.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { STACK_BYTES = 1 << 16, DECIMAL = 10, NS_PER_SECOND = 1000000000 };

static jmp_buf first, second;

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        _exit(1);
    }
}

/* CPU time, so that whatever else runs on this core does not count. */
static double now(void) {
    struct timespec time;
    require(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0, "clock_gettime");
    return (double)time.tv_sec * NS_PER_SECOND + (double)time.tv_nsec;
}

static double processes(long count) {
    int there[2];
    int back[2];
    char byte = 0;
    require(pipe(there) == 0 && pipe(back) == 0, "pipe");
    const pid_t child = fork();
    require(child >= 0, "fork");
    if (child == 0) {
        close(there[1]);
        while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) {
        }
        _exit(0);
    }
    close(back[1]);
    /* A round trip is two switches, and this process is charged for half of it. */
    const double began = now();
    for (long i = 0; i < count; i++) {
        require(write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1, "pipe");
    }
    const double spent = now() - began;
    close(there[1]);
    waitpid(child, NULL, 0);
    return spent / (double)count;
}

/* Unlike swapcontext, this makes no system call. */
static void yield(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) {
        _longjmp(to, 1);
    }
}

static void other_thread(void) {
    for (;;) {
        yield(second, first);
    }
}

static double threads(long count) {
    static char stack[STACK_BYTES];
    static ucontext_t other;
    require(getcontext(&other) == 0, "getcontext");
    other.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&other, other_thread, 0);
    if (!_setjmp(first)) {
        require(setcontext(&other) == 0, "setcontext");
    }
    const double began = now();
    for (long i = 0; i < count; i++) {
        yield(first, second);
    }
    return (now() - began) / (double)(2 * count);
}

int main(int argc, char **argv) {
    const long count = argc == 3 ? strtol(argv[2], NULL, DECIMAL) : 0;
    if (count < 1) {
        (void)fputs("usage: switches processes|threads COUNT\n", stderr);
        return 2;
    }
    cpu_set_t one;
    const int core = sched_getcpu();
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    require(sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
    printf("%f\n", strcmp(argv[1], "processes") == 0 ? processes(count) : threads(count));
    return 0;
}
