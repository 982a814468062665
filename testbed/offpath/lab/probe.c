/*
 * Times TCP connections with plain blocking calls.
 *
 *   probe serve HOST PORT
 *   probe latency HOST PORT SIZE SECONDS [LAP]     prints the mean round trip in microseconds
 *   probe throughput HOST PORT SIZE SECONDS [LAP]  prints the gigabytes a second that arrive
 *   probe crowd HOST PORT SIZE CONNECTIONS         has SIZE echoed on each, prints "idle" and waits
 *
 * Under hetero-socket, single bytes are first echoed until they no longer pass through the kernel.
 * LAP bytes are echoed next, so that no page of a buffer that large is new when the clock starts.
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <arpa/inet.h>
#include <linux/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum word { MODE = 1, HOST, PORT, SIZE, EXTENT, LAP };
enum { LARGEST = 1 << 24, MOST_CONNECTIONS = 1 << 16, BATCH = 16, WARM_UP_SHARE = 4 };
enum { MOST_ROUNDS = 20000 };
static const double GIGA = 1e9;
static const double MEGA = 1e6;

/* What a client sends first after those bytes. */
struct order {
    enum { ECHO, SINK, CROWD } job;
    uint32_t size, connections, lap;
};

static char buffer[LARGEST];
static struct pollfd crowd[MOST_CONNECTIONS];

static int need(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(EXIT_FAILURE);
    }
    return result;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / GIGA;
}

static bool put(int peer, const void *data, size_t size) {
    return send(peer, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static bool get(int peer, void *data, size_t size) {
    for (ssize_t got = 0; size > 0; size -= (size_t)got, data = (char *)data + got) {
        got = read(peer, data, size);
        if (got <= 0) {
            return false;
        }
    }
    return true;
}

static void insist(bool has_worked) {
    if (!has_worked) {
        (void)fputs("the connection has broken\n", stderr);
        exit(EXIT_FAILURE);
    }
}

static int tcp_socket(bool has_no_delay) {
    const int made = need(socket(AF_INET, SOCK_STREAM, 0), "socket");
    setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &(int){has_no_delay}, sizeof(int));
    return made;
}

static int welcome(int listener) {
    const int peer = need(accept(listener, NULL, NULL), "accept");
    for (char goes_on = 1; goes_on && get(peer, &goes_on, 1);) {
        put(peer, &goes_on, 1);
    }
    return peer;
}

static bool echo(int peer, size_t size) {
    return get(peer, buffer, size) && put(peer, buffer, size);
}

static void sink(int peer, size_t size) {
    uint64_t total = 0;
    for (ssize_t got = 0; (got = read(peer, buffer, size)) > 0;) {
        total += (uint64_t)got;
    }
    put(peer, &total, sizeof total);
}

/* The server waits in epoll and the client in poll, so that both must be idle. */
static void hold(int listener, int first, struct order order) {
    const int epoll = need(epoll_create1(0), "epoll");
    struct epoll_event event = {.events = EPOLLIN};
    for (uint32_t count = 0; count < order.connections; count++) {
        const int peer = count ? welcome(listener) : first;
        insist(echo(peer, order.size));
        need(epoll_ctl(epoll, EPOLL_CTL_ADD, peer, &event), "epoll");
    }
    epoll_wait(epoll, &event, 1, -1);
    exit(EXIT_SUCCESS);
}

static _Noreturn void serve(const struct sockaddr_in *address) {
    const int listener = tcp_socket(true);
    need(bind(listener, (const struct sockaddr *)address, sizeof *address), "bind");
    need(listen(listener, SOMAXCONN), "listen");
    for (;;) {
        const int peer = welcome(listener);
        struct order order;
        if (get(peer, &order, sizeof order) && order.size <= LARGEST &&
            order.lap <= LARGEST && (!order.lap || echo(peer, order.lap))) {
            if (order.job == CROWD) {
                hold(listener, peer, order);
            } else if (order.job == SINK) {
                sink(peer, order.size);
            }
            while (order.job == ECHO && echo(peer, order.size)) {
            }
        }
        close(peer);
    }
}

static uint64_t carried_by_kernel(int peer) {
    struct tcp_info info = {0};
    getsockopt(peer, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_bytes_sent + info.tcpi_bytes_received;
}

static int dial(const struct sockaddr_in *address, bool has_no_delay) {
    const int peer = tcp_socket(has_no_delay);
    need(connect(peer, (const struct sockaddr *)address, sizeof *address), "connect");
    int rounds = getenv("OFFPATH_SOCKET_BROKER") ? MOST_ROUNDS : 0;
    for (char goes_on = 1; goes_on;) {
        const uint64_t before = carried_by_kernel(peer);
        goes_on = (char)(rounds-- > 0);
        insist(put(peer, &goes_on, 1) && get(peer, &goes_on, 1));
        rounds = carried_by_kernel(peer) == before ? 0 : rounds;
    }
    return peer;
}

static int begin(const struct sockaddr_in *address, struct order order) {
    const int peer = dial(address, order.job == ECHO);
    insist(put(peer, &order, sizeof order));
    insist(!order.lap || (put(peer, buffer, order.lap) && get(peer, buffer, order.lap)));
    return peer;
}

/* Sends messages for that long, and returns how many. The clock is read once a batch. */
static double repeat(int peer, struct order order, double seconds) {
    long count = 0;
    for (const double until = now() + seconds; count % BATCH || !count || now() < until; count++) {
        insist(put(peer, buffer, order.size));
        insist(order.job == SINK || get(peer, buffer, order.size));
    }
    return (double)count;
}

static double latency(const struct sockaddr_in *address, struct order order, double seconds) {
    const int peer = begin(address, order);
    repeat(peer, order, seconds / WARM_UP_SHARE);
    const double began = now();
    const double count = repeat(peer, order, seconds);
    return MEGA * (now() - began) / count;
}

/* The kernel may merge small writes, as it does for bw_tcp. The time runs until all has arrived. */
static double throughput(const struct sockaddr_in *address, struct order order, double seconds) {
    const uint32_t size = order.size;
    const int peer = begin(address, order);
    const double warm_up = repeat(peer, order, seconds / WARM_UP_SHARE);
    const double began = now();
    const double count = repeat(peer, order, seconds);
    uint64_t arrived = 0;
    shutdown(peer, SHUT_WR);
    insist(get(peer, &arrived, sizeof arrived) && arrived == (uint64_t)(warm_up + count) * size);
    return count * size / (now() - began) / GIGA;
}

static void gather(const struct sockaddr_in *address, uint32_t size, uint32_t connections) {
    const struct order order = {CROWD, size, connections, 0};
    for (uint32_t count = 0; count < connections; count++) {
        const int peer = dial(address, true);
        insist(count || put(peer, &order, sizeof order));
        insist(put(peer, buffer, size) && get(peer, buffer, size));
        crowd[count] = (struct pollfd){.fd = peer, .events = POLLIN};
    }
    puts("idle");
    (void)fflush(stdout);
    need(poll(crowd, connections, -1), "poll");
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    struct rlimit descriptors;
    if (count <= PORT || inet_pton(AF_INET, words[HOST], &address.sin_addr) != 1) {
        (void)fputs("usage: probe MODE HOST PORT [SIZE EXTENT [LAP]]\n", stderr);
        return 2;
    }
    address.sin_port = htons((uint16_t)strtod(words[PORT], NULL));
    need(getrlimit(RLIMIT_NOFILE, &descriptors), "getrlimit");
    descriptors.rlim_cur = descriptors.rlim_max;
    need(setrlimit(RLIMIT_NOFILE, &descriptors), "setrlimit");
    if (strcmp(words[MODE], "serve") == 0) {
        serve(&address);
    }

    const double size = count > EXTENT ? strtod(words[SIZE], NULL) : 0;
    const double extent = count > EXTENT ? strtod(words[EXTENT], NULL) : 0;
    const double lap = count > LAP ? strtod(words[LAP], NULL) : 0;
    if (size < 1 || size > LARGEST || lap < 0 || lap > LARGEST || extent <= 0 ||
        extent > MOST_CONNECTIONS) {
        (void)fprintf(stderr, "sizes are at most %d, and EXTENT %d\n", LARGEST, MOST_CONNECTIONS);
        return 2;
    }
    /* Untouched, every page of it would be the same page of zeros. */
    memset(buffer, 1, (size_t)size);
    struct order order = {ECHO, (uint32_t)size, 1, (uint32_t)lap};
    if (strcmp(words[MODE], "crowd") == 0) {
        gather(&address, (uint32_t)size, (uint32_t)extent);
    } else if (strcmp(words[MODE], "latency") == 0) {
        printf("%f\n", latency(&address, order, extent));
    } else {
        order.job = SINK;
        printf("%f\n", throughput(&address, order, extent));
    }
    return EXIT_SUCCESS;
}
