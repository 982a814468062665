/*
 * clients HOST PORT CLIENTS SECONDS keep|close REQUEST ENDING
 *
 * Each client sends REQUEST, reads until the reply ends with ENDING, and begins again, with `close`
 * on a new connection. It prints the replies a second, and fails if a client has had none.
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum word { HOST = 1, PORT, CLIENTS, SECONDS, MODE, REQUEST, ENDING, WORDS };
enum { MOST_CLIENTS = 1024, LONGEST_REPLY = 4096, PATIENCE_MS = 10000 };
static const double GIGA = 1e9;

static struct client {
    int socket;
    size_t filled;
    char reply[LONGEST_REPLY];
} clients[MOST_CLIENTS];

static void insist(bool has_worked, const char *what) {
    if (!has_worked) {
        perror(what);
        exit(EXIT_FAILURE);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / GIGA;
}

static void dial(struct client *client, int epoll, const struct sockaddr_in *address) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = client};
    client->socket = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(client->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    insist(connect(client->socket, (const void *)address, sizeof *address) == 0, "connect");
    insist(epoll_ctl(epoll, EPOLL_CTL_ADD, client->socket, &event) == 0, "epoll_ctl");
}

static void ask(struct client *client, const char *request) {
    client->filled = 0;
    insist(write(client->socket, request, strlen(request)) == (ssize_t)strlen(request), "write");
}

static bool is_answered(struct client *client, const char *ending) {
    const size_t length = strlen(ending);
    const ssize_t got =
        read(client->socket, client->reply + client->filled, LONGEST_REPLY - client->filled);
    insist(got > 0, "a reply does not end as it should");
    client->filled += (size_t)got;
    return client->filled >= length &&
           memcmp(client->reply + client->filled - length, ending, length) == 0;
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    const int wanted = count == WORDS ? (int)strtod(words[CLIENTS], NULL) : 0;
    if (wanted < 1 || wanted > MOST_CLIENTS ||
        inet_pton(AF_INET, words[HOST], &address.sin_addr) != 1) {
        (void)fputs("usage: clients HOST PORT CLIENTS SECONDS keep|close REQUEST ENDING\n", stderr);
        return 2;
    }
    address.sin_port = htons((uint16_t)strtod(words[PORT], NULL));
    const bool closes = strcmp(words[MODE], "close") == 0;
    const int epoll = epoll_create1(0);
    const double began = now();
    const double until = began + strtod(words[SECONDS], NULL);
    for (int index = 0; index < wanted; index++) {
        dial(&clients[index], epoll, &address);
        ask(&clients[index], words[REQUEST]);
    }
    long replies = 0;
    for (int busy = wanted; busy > 0;) {
        struct epoll_event events[MOST_CLIENTS];
        const int ready = epoll_wait(epoll, events, MOST_CLIENTS, PATIENCE_MS);
        const bool goes_on = now() < until;
        insist(ready > 0, "no reply ends as it should");
        for (int index = 0; index < ready; index++) {
            struct client *client = events[index].data.ptr;
            if (!is_answered(client, words[ENDING])) {
                continue;
            }
            replies++;
            busy -= !goes_on;
            if (closes || !goes_on) {
                close(client->socket);
            }
            if (closes && goes_on) {
                dial(client, epoll, &address);
            }
            if (goes_on) {
                ask(client, words[REQUEST]);
            }
        }
    }
    printf("%f\n", (double)replies / (now() - began));
    return EXIT_SUCCESS;
}
