/*
 * echo_check PORT        echoes each connection, waiting in epoll
 * echo_check PORT HOST   has a stream echoed, checks every byte and prints how many there were
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <arpa/inet.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { DECIMAL = 10, LARGEST = 1 << 20, ROUNDS = 3, PERIOD = 251, WARM_UP = 500 };
static unsigned char buffer[LARGEST];

static ssize_t need(ssize_t result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(EXIT_FAILURE);
    }
    return result;
}

static _Noreturn void serve(int listener) {
    for (;;) {
        const int peer = (int)need(accept(listener, NULL, NULL), "accept");
        const int epoll = (int)need(epoll_create1(0), "epoll");
        struct epoll_event event = {.events = EPOLLIN};
        need(epoll_ctl(epoll, EPOLL_CTL_ADD, peer, &event), "epoll");
        ssize_t got = 1;
        while (got > 0 && need(epoll_wait(epoll, &event, 1, -1), "epoll")) {
            got = need(recv(peer, buffer, LARGEST, MSG_DONTWAIT), "recv");
            need(write(peer, buffer, (size_t)got), "write");
        }
        close(epoll);
        close(peer);
    }
}

static void *write_stream(void *peer) {
    static unsigned char output[LARGEST];
    size_t position = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t size = 1; size <= LARGEST; size *= 2) {
            for (size_t index = 0; index < size; index++) {
                output[index] = position++ % PERIOD;
            }
            need(write(*(int *)peer, output, size), "write");
        }
    }
    need(shutdown(*(int *)peer, SHUT_WR), "shutdown");
    return NULL;
}

static int check(int peer) {
    /* Enough for the connection to leave the kernel. */
    for (int round = 0; round < WARM_UP; round++) {
        need(write(peer, buffer, 1), "write");
        need(read(peer, buffer, 1), "read");
    }
    pthread_t writer;
    need(-pthread_create(&writer, NULL, write_stream, &peer), "pthread_create");
    size_t position = 0;
    for (ssize_t got = 0; (got = need(read(peer, buffer, LARGEST), "read")) > 0;) {
        for (ssize_t index = 0; index < got; index++) {
            if (buffer[index] != position++ % PERIOD) {
                return EXIT_FAILURE;
            }
        }
    }
    return printf("%zu\n", position) < 0;
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    address.sin_port = htons((uint16_t)strtol(words[1], NULL, DECIMAL));
    const int made = (int)need(socket(AF_INET, SOCK_STREAM, 0), "socket");
    if (count == 2) {
        need(bind(made, (struct sockaddr *)&address, sizeof address), "bind");
        need(listen(made, 1), "listen");
        serve(made);
    }
    inet_pton(AF_INET, words[2], &address.sin_addr);
    need(connect(made, (struct sockaddr *)&address, sizeof address), "connect");
    return check(made);
}
