/*
 * relay FROM TO: passes each connection at the Unix socket FROM on to the one at TO.
 *
 * It stands for Molecule's shim. A thread for each direction blocks in read, which is the quickest
 * that a relay can be without polling.
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { CHUNK = 1 << 16 };

struct direction {
    int from, to;
};

static int need(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(EXIT_FAILURE);
    }
    return result;
}

static void *pump(void *argument) {
    const struct direction way = *(struct direction *)argument;
    char chunk[CHUNK];
    ssize_t size = 0;
    free(argument);
    while ((size = read(way.from, chunk, sizeof chunk)) > 0 &&
           send(way.to, chunk, (size_t)size, MSG_NOSIGNAL) == size) {
    }
    shutdown(way.to, SHUT_WR);
    return NULL;
}

static void start(int from, int to) {
    struct direction *way = malloc(sizeof *way);
    pthread_t thread;
    if (!way) {
        abort();
    }
    *way = (struct direction){from, to};
    if (pthread_create(&thread, NULL, pump, way) != 0) {
        abort();
    }
    pthread_detach(thread);
}

static struct sockaddr_un address_of(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

int main(int count, char **words) {
    if (count != 3) {
        (void)fputs("usage: relay FROM TO\n", stderr);
        return 2;
    }
    const struct sockaddr_un from = address_of(words[1]);
    const struct sockaddr_un to = address_of(words[2]);
    const int listener = need(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    need(bind(listener, (const struct sockaddr *)&from, sizeof from), "bind");
    need(listen(listener, SOMAXCONN), "listen");
    puts("ready");
    (void)fflush(stdout);
    for (;;) {
        const int caller = need(accept(listener, NULL, NULL), "accept");
        const int callee = need(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
        need(connect(callee, (const struct sockaddr *)&to, sizeof to), "connect");
        start(caller, callee);
        start(callee, caller);
    }
}
