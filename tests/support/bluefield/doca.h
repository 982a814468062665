// What the parts of the stand-in for DOCA share. The rules are those of DOCA 3.0's API reference.
#pragma once
#include "card.h"

typedef enum {
    OK = 0,
    IN_USE = 3,
    NOT_SUPPORTED = 4,
    AGAIN = 5,
    NO_MEMORY = 7,
    ABORTED = 12,
    IO_FAILED = 17,
    DRIVER = 21,
    IN_PROGRESS = 26,
} code;
enum { LOCAL_WRITE = 1, PCI_READ = 16, PCI_WRITE = 32 };
enum state { IDLE, STARTING, RUNNING, STOPPING };
enum job { EXPORTS = 1, IMPORTS = 2, COPIES = 4, SERVES = 8, DIALS = 16 };

struct info {
    struct object object;
    const char *name, *pci;
    unsigned jobs;
    bool is_physical;
    // A representor's.
    struct device *parent;
};

// Or a representor.
struct device {
    struct object object;
    struct info info;
    struct ibv_pd *domain;
    struct device *parent;
};

struct map {
    struct object object;
    struct device *device;
    char *start;
    size_t len;
    uint32_t access;
    bool is_started, is_imported;
    struct record *record;
    struct {
        int pid, fd;
        const char pci[16];
    } export;
    struct import import;
};

struct buffer {
    struct object object;
    struct object *inventory;
    struct map *map;
    // Where the device finds it, which for imported memory is not at the caller's address.
    char *bytes;
    size_t len, used;
};

struct task {
    struct object object;
    struct context *context;
    uint64_t data;
    code status;
    bool is_submitted;
    struct buffer *from, *to;
    struct connection *connection;
    const void *bytes;
    uint32_t len, consumer;
    struct task *next;
};

typedef void on_task(struct task *, uint64_t task_data, uint64_t context_data);

struct behaviour {
    code (*start)(struct context *);
    code (*submit)(struct task *, bool is_flushed);
    // Looks at the outside, and may post events.
    void (*pump)(struct context *);
    // Fails the tasks that have been submitted.
    void (*stop)(struct context *);
    void (*become_idle)(struct context *);
    void (*flush)(struct context *);
};

struct context {
    // Its users are its tasks.
    struct object object;
    const struct behaviour *behaviour;
    struct device *device;
    struct engine *engine;
    enum state state;
    uint64_t data;
    on_task *done, *failed;
    uint32_t most_tasks;
    struct context *next;
};

// Something for `doca_pe_progress` to do.
struct event {
    void (*run)(struct event *);
    struct context *context;
    void *subject;
    uint32_t number;
    struct event *next;
    uint8_t bytes[];
};

code offers(const struct info *info, enum job job);
void *make_context(const char *kind, size_t size, const struct behaviour *, struct device *);
code destroy_context(struct context *context);
code configure_tasks(struct context *context, on_task *done, on_task *failed, uint32_t most);
#define require_idle(context)                                                                      \
    require((context)->state == IDLE, "a context is configured only while idle")
code new_task(struct context *context, const char *kind, struct buffer *from, struct buffer *to,
              struct task **out);
void finish(struct task *task, code status);
void post(struct context *context, void (*run)(struct event *), void *subject, uint32_t number,
          const void *bytes);
// Has input on `fd` wake the engine, once that is armed.
void watch(struct context *context, int fd);
