/* Every call that waits for readiness. The first argument is the timeout in milliseconds. */
#include "puppet.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <time.h>

/* What _FORTIFY_SOURCE turns the plain calls into. */
int poll_chk(void *set, nfds_t count, int timeout, size_t room) __asm__("__poll_chk");
int ppoll_chk(void *set, nfds_t count, const struct timespec *timeout, const sigset_t *mask,
              size_t room) __asm__("__ppoll_chk");

enum { KILO = 1000, LONGEST_PAUSE_US = 200, PAUSE_STEP_US = 37 };

#define SPAN(type, scale) (arg[0] < 0 ? NULL : &(type){arg[0] / KILO, arg[0] % KILO * (scale)})
#define TIMESPEC SPAN(struct timespec, (long)KILO * KILO)
#define TIMEVAL SPAN(struct timeval, (long)KILO)
#define POLLED data, size / sizeof(struct pollfd)
#define SELECTED arg[1], (fd_set *)data, (fd_set *)data + 1, (fd_set *)data + 2
#define EVENTS arg[1], data, (int)(size / sizeof(struct epoll_event))

static long long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (long long)now.tv_sec * KILO * KILO + now.tv_nsec / KILO;
}

/* Waits in `epoll` if there is one, or else in poll, unless the socket blocks by itself. */
static bool take_byte(int from, int epoll, unsigned char *byte) {
    long got = 0;
    while ((got = recv(from, byte, 1, 0)) < 0 && errno == EAGAIN) {
        const int ready = epoll >= 0 ? epoll_wait(epoll, &(struct epoll_event){0}, 1, -1)
                                     : poll(&(struct pollfd){.fd = from, .events = POLLIN}, 1, -1);
        if (ready != 1) {
            return false;
        }
    }
    return got == 1;
}

/*
 * Takes a byte and sends the next, `size` times, and keeps those that it took. Its pauses sweep
 * across the moment at which the peer gives up polling and sleeps, where a wake-up can be lost.
 */
static long make_rally(const struct call *call) {
    unsigned char *taken = call->data;
    for (size_t round = 0; round < call->size; round++) {
        if (!take_byte(call->arg[0], call->arg[1], &taken[round])) {
            return -1;
        }
        const long long until = now_us() + (long long)(round * PAUSE_STEP_US % LONGEST_PAUSE_US);
        while (now_us() < until) {
        }
        if (send(call->arg[0], &(unsigned char){taken[round] + 1}, 1, 0) != 1) {
            return -1;
        }
    }
    return (long)call->size;
}

static unsigned long long carried_by_kernel(int socket) {
    struct tcp_info info = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_bytes_sent + info.tcpi_bytes_received;
}

/*
 * Echoes bytes until a zero comes. The end that leads sends that once the kernel has had no part in
 * as many rounds as its second argument says, or after as many in all as its third, if that is
 * not zero. It gives the number of all rounds.
 */
static long make_warm_up(const struct call *call) {
    const int socket = call->arg[0];
    const int wanted = call->arg[1];
    const int most = call->arg[2];
    unsigned long long carried = 0;
    unsigned char byte = 1;
    long rounds = 0;
    for (int quiet = 0; byte; rounds++) {
        if (wanted) {
            const unsigned long long before = carried;
            carried = carried_by_kernel(socket);
            quiet = carried == before ? quiet + 1 : 0;
            byte = quiet < wanted && (!most || rounds < most);
        }
        if ((wanted && send(socket, &byte, 1, 0) != 1) ||
            poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, -1) != 1 ||
            recv(socket, &byte, 1, 0) != 1 || (!wanted && send(socket, &byte, 1, 0) != 1)) {
            return -1;
        }
    }
    return rounds;
}

VERB(poll, poll(POLLED, arg[0]))
VERB(ppoll, ppoll(POLLED, TIMESPEC, NULL))
VERB(poll_chk, poll_chk(POLLED, arg[0], size))
VERB(ppoll_chk, ppoll_chk(POLLED, TIMESPEC, NULL, size))
VERB(select, select(SELECTED, TIMEVAL))
VERB(pselect, pselect(SELECTED, TIMESPEC, NULL))
VERB(epoll_wait, epoll_wait(EVENTS, arg[0]))
VERB(epoll_pwait, epoll_pwait(EVENTS, arg[0], NULL))
VERB(epoll_create, epoll_create1(0))
VERB(epoll_ctl, epoll_ctl(arg[0], arg[1], arg[2], data))

const struct verb wait_verbs[] = {
    ENTRY(poll),         ENTRY(ppoll),     ENTRY(poll_chk),   ENTRY(ppoll_chk),
    ENTRY(select),       ENTRY(pselect),   ENTRY(epoll_wait), ENTRY(epoll_pwait),
    ENTRY(epoll_create), ENTRY(epoll_ctl), ENTRY(rally),      ENTRY(warm_up),
    {0},
};
