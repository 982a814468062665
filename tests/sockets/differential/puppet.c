/* The line to the test. PUPPET_LINE names its Unix socket, or from another
 * machine its IP:PORT. */
#include "puppet.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { NAME_SIZE = 24, DECIMAL = 10 };

struct order {
  char name[NAME_SIZE];
  int32_t arg[ARGUMENTS];
  /* The call's data is `size` bytes, of which the first `given` follow the
   * order. */
  int32_t size, given;
  /* How many of them go back. If negative, as many as the call returns. */
  int32_t wanted;
  /* Whether to report just before the call too, as it is expected to block. */
  int32_t is_announced;
};

struct report {
  int32_t result, error, size;
};

static _Noreturn void die(const char *what) {
  perror(what);
  _exit(EXIT_FAILURE);
}

/* By number, so that a library under test sees only the calls that were
 * ordered. */
static bool move(long number, int line, void *data, size_t size) {
  for (size_t done = 0; done < size;) {
    const long moved = syscall(number, line, (char *)data + done, size - done);
    if (moved > 0) {
      done += (size_t)moved;
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

static void tell(int line, struct report report, void *data) {
  if (!move(SYS_write, line, &report, sizeof report) ||
      !move(SYS_write, line, data, (size_t)report.size)) {
    die("report");
  }
}

static const struct verb *find(const char *name) {
  const struct verb *tables[] = {bypass_verbs,   descriptor_verbs, life_verbs,
                                 transfer_verbs, wait_verbs,       NULL};
  for (const struct verb **table = tables; *table; table++) {
    for (const struct verb *verb = *table; verb->name; verb++) {
      if (strncmp(verb->name, name, NAME_SIZE) == 0) {
        return verb;
      }
    }
  }
  errno = ENOSYS;
  die(name);
}

static void carry_out(int line, const struct order *order) {
  const struct verb *verb = find(order->name);
  struct call call = {.data = calloc((size_t)order->size + 1, 1),
                      .size = (size_t)order->size};
  memcpy(call.arg, order->arg, sizeof call.arg);
  if (!call.data || !move(SYS_read, line, call.data, (size_t)order->given)) {
    die("order");
  }
  if (order->is_announced) {
    tell(line, (struct report){0}, NULL);
  }
  struct report report = {.result = (int32_t)verb->make(&call)};
  if (report.result < 0) {
    report.error = errno;
  } else {
    report.size = order->wanted < 0 ? report.result : order->wanted;
  }
  tell(line, report, call.data);
  free(call.data);
}

static int dial(int family, const void *address, size_t size) {
  const int line =
      (int)syscall(SYS_socket, family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (syscall(SYS_connect, line, address, size) != 0) {
    die("PUPPET_LINE");
  }
  (void)syscall(SYS_setsockopt, line, IPPROTO_TCP, TCP_NODELAY, &(int){1},
                sizeof(int));
  return line;
}

static int open_line(const char *given) {
  struct sockaddr_un near = {.sun_family = AF_UNIX};
  /* The name is abstract, so it begins with a zero. */
  char *name = near.sun_path + 1;
  const int length =
      snprintf(name, sizeof near.sun_path - 1, "%s", given ? given : "");
  char *port = strchr(name, ':');
  if (!port) {
    return dial(AF_UNIX, &near,
                offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
  }
  *port++ = 0;
  const struct sockaddr_in far = {
      .sin_family = AF_INET,
      .sin_port = htons((uint16_t)strtol(port, NULL, DECIMAL)),
      .sin_addr = {inet_addr(name)}};
  return dial(AF_INET, &far, sizeof far);
}

void obey(void) {
  const int line = open_line(getenv("PUPPET_LINE"));
  tell(line, (struct report){.result = gettid()}, NULL);
  for (struct order order; move(SYS_read, line, &order, sizeof order);) {
    carry_out(line, &order);
  }
}

int main(void) {
  obey();
  return EXIT_SUCCESS;
}
