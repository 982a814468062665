// Comch's servers and clients. A peer that dies without a word causes no event, only failed sends.
#include "doca_comch.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#define MOST_TASKS 256
#define MOST_RECEIVES 8192

struct packet {
    struct packet *next;
    struct task *task;
    size_t len;
    struct {
        uint32_t type, number;
        char bytes[LONGEST_MESSAGE];
    } wire;
};

typedef void on_change(void *event, struct connection *, uint8_t has_succeeded);
typedef void on_consumer(void *event, struct connection *, uint32_t id);

struct endpoint {
    struct context context;
    // A server's.
    struct device *representor;
    int listener;
    struct sockaddr_un address;
    struct connection *connections;
    uint32_t longest;
    void (*on_message)(void *event, uint8_t *bytes, uint32_t len, struct connection *);
    on_change *on_connect, *on_disconnect;
    on_consumer *on_new_consumer, *on_expired_consumer;
};

struct device *device_of(const struct connection *it) {
    return it->endpoint->context.device;
}
bool takes_consumers(const struct connection *it) {
    return it->endpoint->on_new_consumer;
}

static void send_unsent(struct connection *connection) {
    for (struct packet *packet; (packet = connection->unsent); free(packet)) {
        bool is_sent = send(connection->fd, &packet->wire, 8 + packet->len, MSG_NOSIGNAL) >= 0;
        if (!is_sent && errno == EAGAIN) {
            return;
        }
        connection->unsent = packet->next;
        if (packet->task) {
            finish(packet->task, is_sent ? OK : IO_FAILED);
        }
    }
}

void transmit(struct connection *connection, enum type type, uint32_t number, const void *bytes,
              size_t len, struct task *task) {
    struct packet *packet = malloc(sizeof *packet);
    struct packet **end = &connection->unsent;
    packet->next = NULL, packet->task = task, packet->len = len;
    packet->wire.type = type, packet->wire.number = number;
    if (len) {
        memcpy(packet->wire.bytes, bytes, len);
    }
    while (*end) {
        end = &(*end)->next;
    }
    *end = packet;
    send_unsent(connection);
}

void fail_unsent(struct connection *connection, const struct context *of) {
    for (struct packet *it = connection->unsent; it; it = it->next) {
        if (it->task && it->task->context == of) {
            finish(it->task, IO_FAILED), it->task = NULL;
        }
    }
}

static struct connection *attach(struct endpoint *endpoint, int fd) {
    struct connection *connection = make("connection", sizeof *connection);
    connection->endpoint = endpoint, connection->fd = fd;
    connection->next = endpoint->connections, endpoint->connections = connection;
    watch(&endpoint->context, fd);
    return connection;
}

static void hang_up(struct connection *connection) {
    if (connection->fd >= 0) {
        close(connection->fd);
    }
    connection->fd = -1;
    send_unsent(connection);
}

// Its producers and consumers may still be stopped and destroyed.
static void detach(struct connection *connection) {
    struct connection **link = &connection->endpoint->connections;
    while (*link != connection) {
        link = &(*link)->next;
    }
    *link = connection->next;
    hang_up(connection);
    connection->object.users = 0;
    destroy(connection);
}

#define HANDLER(name, body)                                                                        \
    static void name(struct event *event) {                                                        \
        struct connection *connection = event->subject;                                            \
        struct endpoint *endpoint = connection->endpoint;                                          \
        if (!connection->object.is_dead) {                                                         \
            body;                                                                                  \
        }                                                                                          \
    }
HANDLER(connected, transmit(connection, ACCEPTED, 0, NULL, 0, NULL);
        endpoint->on_connect(event, connection, 1))
HANDLER(accepted, if (endpoint->context.state == STARTING) endpoint->context.state = RUNNING)
HANDLER(disconnected, endpoint->on_disconnect(event, connection, 1); detach(connection))
HANDLER(dismissed, if (endpoint->context.state != STOPPING) endpoint->context.state = STOPPING;
        hang_up(connection))
HANDLER(heard, endpoint->on_message(event, event->bytes, event->number, connection))
HANDLER(consumer_came,
        endpoint->on_new_consumer(event, connection, connection->remote_consumer = event->number))
HANDLER(consumer_left, connection->credits = 0;
        endpoint->on_expired_consumer(event, connection, event->number))

static void receive(struct connection *connection) {
    struct endpoint *endpoint = connection->endpoint;
    struct context *context = &endpoint->context;
    struct packet packet;
    ssize_t len;
    // A peer that left input unread is reported as a reset, ahead of its last packets.
    while ((len = recv(connection->fd, &packet.wire, sizeof packet.wire, 0)) >= 8 ||
           (len < 0 && errno == ECONNRESET)) {
        if (len < 0) {
            continue;
        }
        uint32_t number = packet.wire.number;
        switch (packet.wire.type) {
        case ACCEPTED:
            post(context, accepted, connection, 0, NULL);
            break;
        case BYE:
            post(context, endpoint->representor ? disconnected : dismissed, connection, 0, NULL);
            break;
        case NEW_CONSUMER:
            post(context, consumer_came, connection, number, NULL);
            break;
        case EXPIRED_CONSUMER:
            post(context, consumer_left, connection, number, NULL);
            break;
        case POSTED:
            connection->credits++;
            break;
        case PRODUCED:
            if (connection->consumer) {
                consume(connection->consumer, packet.wire.bytes, len - 8);
            }
            break;
        case MESSAGE:
            require(len - 8 <= endpoint->longest,
                    "the peer's message is longer than this side takes");
            post(context, heard, connection, len - 8, packet.wire.bytes);
        }
    }
    if (len == 0) {
        hang_up(connection);
    }
}

static void pump(struct context *context) {
    struct endpoint *endpoint = (struct endpoint *)context;
    for (int fd; endpoint->representor && (fd = accept4(endpoint->listener, NULL, NULL,
                                                        SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        post(context, connected, attach(endpoint, fd), 0, NULL);
    }
    for (struct connection *it = endpoint->connections; it; it = it->next) {
        if (it->fd >= 0) {
            send_unsent(it), receive(it);
        }
    }
}

static code start(struct context *context) {
    struct endpoint *endpoint = (struct endpoint *)context;
    require(endpoint->on_message && (!endpoint->representor || endpoint->on_connect),
            "its events need callbacks");
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (!endpoint->representor) {
        if (connect(fd, &endpoint->address, sizeof endpoint->address)) {
            return close(fd), ABORTED;
        }
        return attach(endpoint, fd), IN_PROGRESS;
    }
    if (bind(fd, &endpoint->address, sizeof endpoint->address) || listen(fd, 512)) {
        return close(fd), IN_USE;
    }
    watch(context, endpoint->listener = fd);
    note("comch");
    return OK;
}

static void stop(struct context *context) {
    for (struct connection *it = ((struct endpoint *)context)->connections; it; it = it->next) {
        fail_unsent(it, context);
    }
}

static void become_idle(struct context *context) {
    struct endpoint *endpoint = (struct endpoint *)context;
    // One that the server dismissed keeps its connection until it is destroyed.
    for (struct connection *it = endpoint->connections; it; it = it->next) {
        transmit(it, BYE, 0, NULL, 0, NULL), hang_up(it);
    }
    if (endpoint->representor) {
        close(endpoint->listener);
    }
}

static code submit(struct task *task, bool is_flushed) {
    require(is_flushed, "nothing would flush it");
    transmit(task->connection, MESSAGE, 0, task->bytes, task->len, task);
    return OK;
}

static const struct behaviour behaviour = {start, submit, pump, stop, become_idle, NULL};

static struct endpoint *create(const char *kind, struct device *device, const char *host,
                               const char *name) {
    struct endpoint *endpoint = make_context(kind, sizeof *endpoint, &behaviour, device);
    require(name && strlen(name) < 64, "the name is too long");
    endpoint->address.sun_family = AF_UNIX, endpoint->longest = 64;
    (void)snprintf(endpoint->address.sun_path + 1, sizeof endpoint->address.sun_path - 1,
                   "comch/%s/%s", host, name);
    return endpoint;
}

code doca_comch_server_create(struct device *device, struct device *representor, const char *name,
                              struct endpoint **out) {
    use(representor, "representor");
    require(representor->parent == device, "the representor is another device's");
    *out = create("server", device, representor->info.pci, name);
    ((*out)->representor = representor)->object.users++;
    return OK;
}

code doca_comch_client_create(struct device *device, const char *name, struct endpoint **out) {
    if (offers(&device->info, DIALS)) {
        return NOT_SUPPORTED;
    }
    return *out = create("client", device, device->info.pci, name), OK;
}

static code destroy_endpoint(struct endpoint *endpoint) {
    for (struct connection *it; (it = endpoint->connections); detach(it)) {
        require(!it->object.users, "a connection's producers and consumers must go first");
    }
    if (endpoint->representor) {
        endpoint->representor->object.users--;
    }
    return destroy_context(&endpoint->context);
}

static code new_send(struct endpoint *endpoint, struct connection *to, const void *bytes,
                     uint32_t len, struct task **out) {
    use(to, "connection");
    require(to->endpoint == endpoint && len && len <= endpoint->longest,
            "a wrong connection or length");
    code outcome = new_task(&endpoint->context, "send", NULL, NULL, out);
    if (!outcome) {
        (*out)->connection = to, (*out)->bytes = bytes, (*out)->len = len;
    }
    return outcome;
}

#define SETTING(kind, name, parameters, body)                                                      \
    code doca_comch_##kind##_##name parameters {                                                   \
        use(it, #kind);                                                                            \
        require_idle(&it->context);                                                                \
        body;                                                                                      \
        return OK;                                                                                 \
    }
#define ENDPOINT(kind)                                                                             \
    struct endpoint *doca_comch_##kind##_as_ctx(struct endpoint *it) {                             \
        return use(it, #kind), it;                                                                 \
    }                                                                                              \
    code doca_comch_##kind##_destroy(struct endpoint *it) {                                        \
        return use(it, #kind), destroy_endpoint(it);                                               \
    }                                                                                              \
    struct endpoint *doca_comch_##kind##_get_##kind##_ctx(struct connection *it) {                 \
        return use(it, "connection"), use(it->endpoint, #kind), it->endpoint;                      \
    }                                                                                              \
    code doca_comch_##kind##_task_send_alloc_init(struct endpoint *it, struct connection *to,      \
                                                  const void *bytes, uint32_t len,                 \
                                                  struct task **out) {                             \
        return use(it, #kind), new_send(it, to, bytes, len, out);                                  \
    }                                                                                              \
    SETTING(kind, set_max_msg_size, (struct endpoint * it, uint32_t size),                         \
            require(size <= LONGEST_MESSAGE, "too long");                                          \
            it->longest = size)                                                                    \
    SETTING(kind, set_recv_queue_size, (struct endpoint * it, uint32_t size),                      \
            require(size &&size <= MOST_RECEIVES, "too many"))                                     \
    SETTING(kind, event_msg_recv_register, (struct endpoint * it, __typeof__(it->on_message) on),  \
            it->on_message = on)                                                                   \
    SETTING(kind, event_consumer_register,                                                         \
            (struct endpoint * it, on_consumer * came, on_consumer * left),                        \
            it->on_new_consumer = came;                                                            \
            it->on_expired_consumer = left)                                                        \
    SETTING(kind, task_send_set_conf,                                                              \
            (struct endpoint * it, on_task * done, on_task * failed, uint32_t most),               \
            require(most <= MOST_TASKS, "too many");                                               \
            configure_tasks(&it->context, done, failed, most))
ENDPOINT(server)
ENDPOINT(client)
SETTING(server, event_connection_status_changed_register,
        (struct endpoint * it, on_change *came, on_change *left), it->on_connect = came;
        it->on_disconnect = left)

code doca_comch_server_disconnect(struct endpoint *server, struct connection *connection) {
    use(server, "server"), use(connection, "connection");
    if (connection->object.users) {
        return IN_USE;
    }
    if (connection->unsent) {
        return AGAIN;
    }
    transmit(connection, BYE, 0, NULL, 0, NULL);
    return detach(connection), OK;
}

code doca_comch_client_get_connection(struct endpoint *client, struct connection **out) {
    use(client, "client");
    require(client->context.state == RUNNING, "it has no connection yet");
    return *out = client->connections, OK;
}

struct task *doca_comch_task_send_as_task(struct task *task) {
    return use(task, "send"), task;
}
code doca_comch_cap_server_is_supported(const struct info *info) {
    return offers(info, SERVES);
}
code doca_comch_cap_client_is_supported(const struct info *info) {
    return offers(info, DIALS);
}
#define LIMIT(name, value)                                                                         \
    code doca_comch_cap_get_max_##name(const struct info *info, uint32_t *out) {                   \
        return *out = (value), offers(info, SERVES | DIALS);                                       \
    }
LIMIT(msg_size, LONGEST_MESSAGE)
LIMIT(recv_queue_size, MOST_RECEIVES)
LIMIT(send_tasks, MOST_TASKS)
