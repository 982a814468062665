// The progress engine, contexts and tasks. Nothing completes but in `doca_pe_progress`, and the
// engine's handle announces only what happens after a request, and only once.
#include "doca.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

struct engine {
    struct object object;
    // The handle holds `sources` only while it is armed.
    int handle, sources, bell;
    bool is_armed, is_in_callback, polls_all;
    pid_t process;
    struct context *contexts;
    struct event *first, *last;
};

static void control(int epoll, int operation, int fd) {
    epoll_ctl(epoll, operation, fd, &(struct epoll_event){.events = EPOLLIN});
}

void watch(struct context *context, int fd) {
    control(context->engine->sources, EPOLL_CTL_ADD, fd);
}

void post(struct context *context, void (*run)(struct event *), void *subject, uint32_t number,
          const void *bytes) {
    struct engine *engine = context->engine;
    struct event *event = malloc(sizeof *event + (bytes ? number : 0));
    *event = (struct event){run, context, subject, number, NULL};
    if (bytes) {
        memcpy(event->bytes, bytes, number);
    }
    engine->last = *(engine->first ? &engine->last->next : &engine->first) = event;
    if (engine->is_armed) {
        eventfd_write(engine->bell, 1);
    }
}

code doca_pe_create(struct engine **out) {
    struct engine *engine = *out = make("engine", sizeof *engine);
    engine->handle = epoll_create1(EPOLL_CLOEXEC), engine->sources = epoll_create1(EPOLL_CLOEXEC);
    control(engine->sources, EPOLL_CTL_ADD, engine->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    engine->process = getpid();
    return OK;
}

code doca_pe_destroy(struct engine *engine) {
    use(engine, "engine");
    close(engine->handle), close(engine->sources), close(engine->bell);
    return destroy(engine), OK;
}

code doca_pe_set_event_mode(struct engine *engine, uint32_t mode) {
    use(engine, "engine");
    return engine->polls_all = mode == 1, OK;
}

code doca_pe_get_notification_handle(const struct engine *engine, int *out) {
    use(engine, "engine");
    return *out = engine->handle, OK;
}

static void pump(struct engine *engine) {
    for (struct context *it = engine->contexts; it; it = it->next) {
        if (it->state != IDLE && it->behaviour->pump) {
            it->behaviour->pump(it);
        }
    }
}

code doca_pe_request_notification(struct engine *engine) {
    use(engine, "engine");
    require(engine->polls_all, "in this mode the last notification must be cleared first");
    pump(engine);
    eventfd_read(engine->bell, &(eventfd_t){0});
    if (!engine->is_armed) {
        control(engine->handle, EPOLL_CTL_ADD, engine->sources);
    }
    return engine->is_armed = true, OK;
}

code doca_pe_connect_ctx(struct engine *engine, struct context *context) {
    use(engine, "engine"), use(context, NULL);
    require(context->state == IDLE && !context->engine, "a context is connected once, while idle");
    (context->engine = engine)->object.users++;
    context->next = engine->contexts, engine->contexts = context;
    return OK;
}

static void become_idle(struct context *context) {
    context->state = IDLE;
    if (context->behaviour->become_idle) {
        context->behaviour->become_idle(context);
    }
}

uint8_t doca_pe_progress(struct engine *engine) {
    use(engine, "engine");
    require(!engine->is_in_callback, "a callback must not poll");
    require(engine->process == getpid(), "a forked child must not use its parent's queues");
    if (!engine->first) {
        pump(engine);
    }
    struct event *event = engine->first;
    if (!event) {
        for (struct context *it = engine->contexts; it; it = it->next) {
            if (it->state == STOPPING && !it->object.users) {
                return become_idle(it), 1;
            }
        }
        return 0;
    }
    if (engine->is_armed) {
        control(engine->handle, EPOLL_CTL_DEL, engine->sources);
    }
    engine->is_armed = false, engine->first = event->next, engine->is_in_callback = true;
    if (event->context->state != IDLE) {
        event->run(event);
    }
    engine->is_in_callback = false;
    free(event);
    return 1;
}

void *make_context(const char *kind, size_t size, const struct behaviour *behaviour,
                   struct device *device) {
    use(device, "device");
    struct context *context = make(kind, size);
    context->behaviour = behaviour;
    (context->device = device)->object.users++;
    return context;
}

code destroy_context(struct context *context) {
    require(context->state == IDLE, "a context must be idle when it is destroyed");
    if (context->engine) {
        struct context **link = &context->engine->contexts;
        while (*link != context) {
            link = &(*link)->next;
        }
        *link = context->next;
        context->engine->object.users--;
    }
    context->device->object.users--;
    return destroy(context), OK;
}

code doca_ctx_start(struct context *context) {
    use(context, NULL);
    require(context->state == IDLE && context->engine,
            "it must be idle, and connected to an engine");
    require(context->most_tasks, "its tasks must be configured");
    code outcome = context->behaviour->start ? context->behaviour->start(context) : OK;
    context->state = outcome == OK ? RUNNING : outcome == IN_PROGRESS ? STARTING : IDLE;
    return outcome;
}

code doca_ctx_stop(struct context *context) {
    use(context, NULL);
    require(context->state == RUNNING || context->state == STARTING, "it has stopped already");
    context->state = STOPPING;
    if (context->behaviour->stop) {
        context->behaviour->stop(context);
    }
    return context->object.users ? IN_PROGRESS : (become_idle(context), OK);
}

code doca_ctx_get_state(const struct context *context, uint32_t *out) {
    use(context, NULL);
    return *out = context->state, OK;
}

code doca_ctx_set_user_data(struct context *context, uint64_t data) {
    use(context, NULL);
    return context->data = data, OK;
}

code doca_ctx_get_user_data(const struct context *context, uint64_t *out) {
    use(context, NULL);
    return *out = context->data, OK;
}

void doca_ctx_flush_tasks(struct context *context) {
    use(context, NULL);
    require(context->state != IDLE, "an idle context has nothing to flush");
    if (context->behaviour->flush) {
        context->behaviour->flush(context);
    }
}

code configure_tasks(struct context *context, on_task *done, on_task *failed, uint32_t most) {
    require_idle(context);
    require(done && failed && most, "tasks need both callbacks, and a number");
    context->done = done, context->failed = failed, context->most_tasks = most;
    return OK;
}

code new_task(struct context *context, const char *kind, struct buffer *from, struct buffer *to,
              struct task **out) {
    require(context->state == RUNNING, "only a running context has tasks");
    if ((uint32_t)context->object.users == context->most_tasks) {
        return NO_MEMORY;
    }
    struct task *task = *out = make(kind, sizeof *task);
    (task->context = context)->object.users++;
    task->from = from, task->to = to;
    return OK;
}

// A buffer cannot be released while a task that has it is submitted.
static void hold_buffers(struct task *task, int change) {
    struct buffer *buffers[] = {task->from, task->to};
    for (int n = 0; n < 2; n++) {
        if (!buffers[n]) {
            continue;
        }
        use(buffers[n], "buffer");
        require(buffers[n]->map->device == task->context->device, "a buffer is another device's");
        buffers[n]->object.users += change;
    }
    task->is_submitted = change > 0;
}

code doca_task_submit_ex(struct task *task, uint32_t flags) {
    use(task, NULL);
    require(!task->is_submitted && task->context->state == RUNNING,
            "it is submitted once, to a running context");
    require(!task->to || task->to->map->access & LOCAL_WRITE,
            "the device may not write that buffer");
    hold_buffers(task, 1);
    code outcome = task->context->behaviour->submit(task, flags & 1);
    if (outcome) {
        hold_buffers(task, -1);
    }
    return outcome;
}

code doca_task_submit(struct task *task) {
    return doca_task_submit_ex(task, 1);
}

static void call_back(struct event *event) {
    struct task *task = event->subject;
    hold_buffers(task, -1);
    (task->status ? event->context->failed : event->context->done)(task, task->data,
                                                                   event->context->data);
}

void finish(struct task *task, code status) {
    task->status = status;
    post(task->context, call_back, task, 0, NULL);
}

void doca_task_free(struct task *task) {
    use(task, NULL);
    require(!task->is_submitted, "a submitted task is DOCA's");
    task->context->object.users--;
    destroy(task);
}

code doca_task_get_status(const struct task *task) {
    return use(task, NULL), task->status;
}
uint64_t doca_task_get_user_data(const struct task *task) {
    return use(task, NULL), task->data;
}
void doca_task_set_user_data(struct task *task, uint64_t data) {
    use(task, NULL), task->data = data;
}
