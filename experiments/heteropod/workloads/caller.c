/*
 * caller HOST PORT WARM_UP_PATH WARM_UPS PATH SECONDS
 *
 * Keeps one GET in flight on one connection: WARM_UPS of the first path, and then the second for so
 * many seconds. It prints the mean latency of those in microseconds. A status but 200 is a failure.
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum word { HOST = 1, PORT, WARM_UP_PATH, WARM_UPS, PATH, SECONDS, WORDS };
enum { LONGEST = 1 << 16, PATIENCE_S = 30 };
static const double GIGA = 1e9;
static const double MEGA = 1e6;
static const char SUCCESS[] = "HTTP/1.1 200";
static const char LENGTH[] = "\r\ncontent-length:";
static const char BLANK_LINE[] = "\r\n\r\n";

static char text[LONGEST];

static void insist(bool has_worked, const char *fault) {
    if (!has_worked) {
        (void)fprintf(stderr, "%s\n%s\n", fault, text);
        exit(EXIT_FAILURE);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / GIGA;
}

static bool is_whole(size_t filled) {
    const char *blank_line = strstr(text, BLANK_LINE);
    if (!blank_line) {
        return false;
    }
    const char *length = strcasestr(text, LENGTH);
    insist(length && strncmp(text, SUCCESS, strlen(SUCCESS)) == 0, "the answer is no success");
    const size_t head = (size_t)(blank_line - text) + strlen(BLANK_LINE);
    return filled >= head + (size_t)strtod(length + strlen(LENGTH), NULL);
}

static void get(int server, const char *path) {
    char *end = stpcpy(stpcpy(stpcpy(text, "GET "), path), " HTTP/1.1\r\nHost: pod\r\n\r\n");
    insist(write(server, text, (size_t)(end - text)) == end - text, "cannot send");
    size_t filled = 0;
    do {
        const ssize_t got = read(server, text + filled, LONGEST - 1 - filled);
        insist(got > 0, "no whole answer has come");
        filled += (size_t)got;
        text[filled] = 0;
    } while (!is_whole(filled));
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    insist(count == WORDS && inet_pton(AF_INET, words[HOST], &address.sin_addr) == 1,
           "usage: caller HOST PORT WARM_UP_PATH WARM_UPS PATH SECONDS");
    address.sin_port = htons((uint16_t)strtod(words[PORT], NULL));
    const int server = socket(AF_INET, SOCK_STREAM, 0);
    const struct timeval patience = {.tv_sec = PATIENCE_S};
    setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    insist(connect(server, (const void *)&address, sizeof address) == 0, "cannot connect");
    for (long left = (long)strtod(words[WARM_UPS], NULL); left > 0; left--) {
        get(server, words[WARM_UP_PATH]);
    }
    const double began = now();
    const double until = began + strtod(words[SECONDS], NULL);
    long answers = 0;
    do {
        get(server, words[PATH]);
        answers++;
    } while (now() < until);
    printf("%f\n", MEGA * (now() - began) / (double)answers);
    return EXIT_SUCCESS;
}
