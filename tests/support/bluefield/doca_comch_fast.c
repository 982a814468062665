// Comch's producers and consumers. A send is refused for now while no buffer is posted for it.
#include "doca_comch.h"

struct fast {
    struct context context;
    struct connection *connection;
    // A consumer's.
    struct map *map;
    struct task *posted;
};

#define CONSUMER_ID 7

static code produce(struct task *task, bool is_flushed) {
    struct connection *connection = ((struct fast *)task->context)->connection;
    require(is_flushed && task->consumer == connection->remote_consumer,
            "there is no such consumer");
    require(task->from->map->access & (PCI_READ | PCI_WRITE),
            "the buffer needs permission for PCI");
    require(task->from->used && task->from->used <= LONGEST_MESSAGE, "a wrong length");
    if (!connection->credits) {
        return AGAIN;
    }
    connection->credits--;
    transmit(connection, PRODUCED, 0, task->from->bytes, task->from->used, task);
    return OK;
}

static void stop_producing(struct context *context) {
    fail_unsent(((struct fast *)context)->connection, context);
}

static void registered(struct event *event) {
    if (event->context->state == STARTING) {
        event->context->state = RUNNING;
    }
}

static code start_consuming(struct context *context) {
    struct connection *connection = ((struct fast *)context)->connection;
    connection->consumer = context;
    transmit(connection, NEW_CONSUMER, CONSUMER_ID, NULL, 0, NULL);
    post(context, registered, NULL, 0, NULL);
    note("comch consumer");
    return IN_PROGRESS;
}

static code post_receive(struct task *task, bool is_flushed) {
    struct fast *consumer = (struct fast *)task->context;
    require(is_flushed && task->to->map == consumer->map,
            "the buffer must be in the consumer's map");
    struct task **end = &consumer->posted;
    while (*end) {
        end = &(*end)->next;
    }
    *end = task;
    transmit(consumer->connection, POSTED, 0, NULL, 0, NULL);
    return OK;
}

void consume(struct context *context, const void *bytes, size_t len) {
    struct fast *consumer = (struct fast *)context;
    struct task *task = consumer->posted;
    require(task && len <= task->to->len - task->to->used,
            "the message does not fit the posted buffer");
    consumer->posted = task->next;
    memcpy(task->to->bytes + task->to->used, bytes, len);
    task->to->used += len;
    finish(task, OK);
}

static void stop_consuming(struct context *context) {
    struct fast *consumer = (struct fast *)context;
    consumer->connection->consumer = NULL;
    transmit(consumer->connection, EXPIRED_CONSUMER, CONSUMER_ID, NULL, 0, NULL);
    for (; consumer->posted; consumer->posted = consumer->posted->next) {
        finish(consumer->posted, IO_FAILED);
    }
}

static const struct behaviour producing = {.submit = produce, .stop = stop_producing};
static const struct behaviour consuming = {
    .start = start_consuming, .submit = post_receive, .stop = stop_consuming};

static struct fast *create(const char *kind, const struct behaviour *behaviour,
                           struct connection *connection) {
    use(connection, "connection");
    require(takes_consumers(connection), "the connection needs callbacks for consumers");
    struct fast *fast = make_context(kind, sizeof *fast, behaviour, device_of(connection));
    (fast->connection = connection)->object.users++;
    return fast;
}

code doca_comch_producer_create(struct connection *connection, struct fast **out) {
    return *out = create("producer", &producing, connection), OK;
}

code doca_comch_consumer_create(struct connection *connection, struct map *map, struct fast **out) {
    use(map, "map");
    require(map->is_started && map->access & PCI_WRITE,
            "the map must have started, with permission for PCI");
    *out = create("consumer", &consuming, connection);
    ((*out)->map = map)->object.users++;
    return OK;
}

#define FAST(kind, task_name)                                                                      \
    code doca_comch_##kind##_cap_is_supported(const struct info *info) {                           \
        return offers(info, SERVES | DIALS);                                                       \
    }                                                                                              \
    struct fast *doca_comch_##kind##_as_ctx(struct fast *it) {                                     \
        return use(it, #kind), it;                                                                 \
    }                                                                                              \
    struct task *doca_comch_##kind##_task_##task_name##_as_task(struct task *it) {                 \
        return use(it, #kind " task"), it;                                                         \
    }                                                                                              \
    code doca_comch_##kind##_task_##task_name##_set_conf(struct fast *it, on_task *done,           \
                                                         on_task *failed, uint32_t most) {         \
        return use(it, #kind), configure_tasks(&it->context, done, failed, most);                  \
    }                                                                                              \
    code doca_comch_##kind##_destroy(struct fast *it) {                                            \
        use(it, #kind);                                                                            \
        it->connection->object.users--;                                                            \
        if (it->map)                                                                               \
            it->map->object.users--;                                                               \
        return destroy_context(&it->context);                                                      \
    }
FAST(producer, send)
FAST(consumer, post_recv)

code doca_comch_producer_task_send_alloc_init(struct fast *producer, struct buffer *from,
                                              uint8_t *immediate, uint32_t len, uint32_t consumer,
                                              struct task **out) {
    use(producer, "producer");
    require(!immediate && !len, "the stand-in has no immediate data");
    code outcome = new_task(&producer->context, "producer task", from, NULL, out);
    if (!outcome) {
        (*out)->consumer = consumer;
    }
    return outcome;
}

code doca_comch_consumer_task_post_recv_alloc_init(struct fast *consumer, struct buffer *to,
                                                   struct task **out) {
    use(consumer, "consumer");
    return new_task(&consumer->context, "consumer task", NULL, to, out);
}
