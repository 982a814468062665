// A Comch connection, which is a Unix socket that carries typed messages.
#pragma once
#include "doca.h"

#define LONGEST_MESSAGE 4080

enum type { ACCEPTED, BYE, MESSAGE, NEW_CONSUMER, EXPIRED_CONSUMER, POSTED, PRODUCED };

struct connection {
    // Its users are its producers and consumers.
    struct object object;
    struct endpoint *endpoint;
    int fd;
    struct packet *unsent;
    struct context *consumer;
    // The other side's consumer, and how many buffers that has posted.
    uint32_t remote_consumer, credits;
    struct connection *next;
};

// `task`, if there is one, finishes once the packet has left.
void transmit(struct connection *, enum type, uint32_t number, const void *bytes, size_t len,
              struct task *task);
void fail_unsent(struct connection *connection, const struct context *of);
void consume(struct context *consumer, const void *bytes, size_t len);
struct device *device_of(const struct connection *connection);
bool takes_consumers(const struct connection *connection);
