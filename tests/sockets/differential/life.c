/* Processes, threads and signals. Each new process or thread is a puppet with a
 * line of its own. */
#include "puppet.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static char self[] = "/proc/self/exe";
static char *const command[] = {self, NULL};
static atomic_int caught[NSIG];

static long forked(void) {
  const pid_t child = fork();
  if (child == 0) {
    obey();
    _exit(EXIT_SUCCESS);
  }
  return child;
}

static long spawned(void) {
  pid_t child = 0;
  return posix_spawn(&child, self, NULL, NULL, command, environ) == 0 ? child
                                                                      : -1;
}

/* As Python's subprocess does: the child closes a descriptor while it shares
 * our memory. */
static long vforked(int unwanted) {
  // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
  const pid_t child = vfork();
  if (child == 0) {
    close(unwanted);
    execv(self, command);
    _exit(EXIT_FAILURE);
  }
  // NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
  return child;
}

static void *run_thread(void *unused) {
  obey();
  return unused;
}

static long threaded(void) {
  pthread_t thread;
  return pthread_create(&thread, NULL, run_thread, NULL) == 0
             ? pthread_detach(thread)
             : -1;
}

static void count(int number) { caught[number]++; }

static long catch_signal(int number, int flags) {
  const struct sigaction action = {.sa_handler = count, .sa_flags = flags};
  return sigaction(number, &action, NULL);
}

/* These two are for a puppet that stands for the test on another machine, at
 * idle priority. */
static long launched(const char *script) {
  (void)signal(SIGCHLD, SIG_IGN);
  const pid_t child = fork();
  if (child == 0) {
    (void)signal(SIGCHLD, SIG_DFL);
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    execl("/bin/sh", "sh", "-c", script, (char *)NULL);
    _exit(EXIT_FAILURE);
  }
  return child;
}

static long read_whole(char *path, size_t size) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  const long count = file < 0 ? -1 : read(file, path, size);
  close(file);
  return count;
}

VERB(launch, launched(data))
VERB(read_file, read_whole(data, size))
VERB(idle, sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}))
VERB(kill, kill(arg[0], SIGKILL))
VERB(getpid, getpid())
VERB(fork, forked())
VERB(posix_spawn, spawned())
VERB(vfork, vforked(arg[0]))
VERB(exec, execv(self, command))
VERB(exec_plain, (unsetenv("LD_PRELOAD"), execl(self, self, (char *)NULL)))
VERB(exit, (exit(EXIT_SUCCESS), 0))
VERB(exit_now, (_exit(EXIT_SUCCESS), 0))
VERB(thread, threaded())
VERB(catch, catch_signal(arg[0], arg[1]))
VERB(caught, caught[arg[0]])
VERB(tgkill, tgkill(getpid(), arg[0], arg[1]))

const struct verb life_verbs[] = {
    ENTRY(fork),
    ENTRY(posix_spawn),
    ENTRY(vfork),
    ENTRY(exec),
    ENTRY(exit),
    ENTRY(exit_now),
    ENTRY(thread),
    ENTRY(catch),
    ENTRY(caught),
    ENTRY(tgkill),
    ENTRY(exec_plain),
    ENTRY(launch),
    ENTRY(read_file),
    ENTRY(idle),
    ENTRY(kill),
    ENTRY(getpid),
    {0},
};
