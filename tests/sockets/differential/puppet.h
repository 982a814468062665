/* A puppet makes the libc calls that a test orders, one at a time, and reports what they return. */
#ifndef PUPPET_H
#define PUPPET_H

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <stddef.h>

enum { ARGUMENTS = 4 };

struct call {
    int arg[ARGUMENTS];
    /* Whatever the call takes or fills in through a pointer. */
    void *data;
    size_t size;
};

struct verb {
    const char *name;
    long (*make)(const struct call *call);
};

/* Each table ends with a verb that has no name. */
extern const struct verb bypass_verbs[], descriptor_verbs[], life_verbs[], transfer_verbs[],
    wait_verbs[];

/* Connects this thread to the test, and obeys it until it hangs up. */
void obey(void);

/* Defines `make_NAME`, which returns an expression of `arg`, `data` and `size`. */
#define VERB(name, expression)                                                                     \
    static long make_##name(const struct call *call) {                                             \
        const int *arg = call->arg;                                                                \
        void *data = call->data;                                                                   \
        const size_t size = call->size;                                                            \
        (void)arg, (void)data, (void)size;                                                         \
        return (expression);                                                                       \
    }
#define ENTRY(name) {#name, make_##name}

#endif
