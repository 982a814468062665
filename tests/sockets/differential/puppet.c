/* The line to the test, which listens on the Unix socket that PUPPET_LINE names. */
#include "puppet.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { NAME_SIZE = 24 };

struct order {
    char name[NAME_SIZE];
    int32_t arg[ARGUMENTS];
    /* The call's data is `size` bytes, of which the first `given` follow the order. */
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

/* By number, so that a library under test sees only the calls that were ordered. */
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
    struct call call = {.data = calloc((size_t)order->size + 1, 1), .size = (size_t)order->size};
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

void obey(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = getenv("PUPPET_LINE");
    /* The name is abstract, so it begins with a zero. */
    const int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s",
                                path ? path : "");
    const size_t size = offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length;
    const int line = (int)syscall(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (syscall(SYS_connect, line, &address, size) != 0) {
        die("PUPPET_LINE");
    }
    tell(line, (struct report){.result = gettid()}, NULL);
    for (struct order order; move(SYS_read, line, &order, sizeof order);) {
        carry_out(line, &order);
    }
}

int main(void) {
    obey();
    return EXIT_SUCCESS;
}
