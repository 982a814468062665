/* The Offpath function library. Link with -loffpath.
 *
 * Threads: a function handle, and everything got from it, belongs to the thread that attached.
 * Other threads and forked children attach for themselves.
 *
 * Ownership: an argument marked "consumed" must not be used again, whatever the result. Pointers
 * must not be NULL unless that is said to be allowed.
 *
 * ABI: within one OFFPATH_ABI_VERSION, functions and statuses are only added, and no signature,
 * number or struct layout changes.
 */
#ifndef OFFPATH_H
#define OFFPATH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFFPATH_ABI_VERSION 1

/* As a timeout: 5 s for a call, no limit for a wait. */
#define OFFPATH_DEFAULT_TIMEOUT (-1)

/* What every function that returns an int returns, unless it says otherwise. */
enum offpath_status {
    OFFPATH_OK = 0,
    OFFPATH_DEADLINE = 1,
    OFFPATH_UNAVAILABLE = 2,
    OFFPATH_LOST = 3,
    OFFPATH_OVERLOADED = 4,
    OFFPATH_EXHAUSTED = 5,
    OFFPATH_TOO_LARGE = 6,
    OFFPATH_DENIED = 7,
    OFFPATH_FAILED = 8,
    OFFPATH_UNKNOWN_FUNCTION = 9,
    OFFPATH_DETACHED = 10,
    OFFPATH_DOWNSTREAM = 11,
};

typedef struct offpath_function offpath_function;
typedef struct offpath_buffer offpath_buffer;
typedef struct offpath_call offpath_call;
typedef struct offpath_responder offpath_responder;

/* A request or message if `responder` is set, else the end of a detached call. */
struct offpath_event {
    offpath_buffer *payload;      /* yours; NULL only if `status` is an error */
    offpath_responder *responder; /* pass it to offpath_reply or offpath_fail, once */
    uint64_t tag;                 /* of the call */
    int32_t status;               /* of the call */
    uint32_t time_left_ms;        /* of the request; pass it on to nested calls */
    uint16_t caller;              /* of the request */
    uint8_t wants_reply;          /* 0 for a message, whose reply is discarded */
};

/* Bytes inside a buffer, not terminated. */
struct offpath_text {
    const char *data;
    size_t len;
};

struct offpath_http_request {
    struct offpath_text method;
    struct offpath_text path;
    struct offpath_text query;
    struct offpath_text headers; /* "name: value\r\n" lines */
    struct offpath_text body;    /* at the start of the buffer */
};

/* Returns the OFFPATH_ABI_VERSION of the library. */
int offpath_abi_version(void);
/* The text is good until this thread next calls offpath_strerror or offpath_attach. */
const char *offpath_strerror(int status);

/* Attaches as the function that this process was started for. On failure returns NULL and, if
 * `why` is not NULL, points it at a text that lasts like that of offpath_strerror.
 *
 * With `start = "fork"` in the manifest, the program's first call is where it forks: the call
 * returns once in each replica. If it has a second thread or a socket by then, or anything else
 * that they would share, they start warm. */
offpath_function *offpath_attach(const char **why);
/* The same, for a language's runtime. It neither looks for other threads nor flushes streams, so
 * the caller must have made the process fit to be forked. */
offpath_function *offpath_attach_forking(const char **why);
/* In its place, if the runtime finds the process unfit: has the replicas start warm, and exits. */
void offpath_decline_fork(const char *why);
/* For a runtime that forks by itself: the first once the program has loaded, and the second in each
 * child. Each returns NULL, or why a child cannot have its own copy of what the process holds.
 * `beside_rdma` says whether offpath_rdma_open has been called. */
const char *offpath_prepare_forks(int beside_rdma);
const char *offpath_after_fork(void);
/* Consumes `function`. The instance leaves once its calls and responders are gone too. */
void offpath_detach(offpath_function *function);
int offpath_resolve(offpath_function *function, const char *name, uint16_t *target);
struct offpath_text offpath_name_of(offpath_function *function, uint16_t target);

/* Takes a buffer from the tenant's pool, with no bytes in it yet. */
int offpath_alloc(offpath_function *function, offpath_buffer **buffer);
/* Consumes `buffer`, which may be NULL. */
void offpath_free(offpath_buffer *buffer);
uint8_t *offpath_buffer_data(offpath_buffer *buffer);
size_t offpath_buffer_len(const offpath_buffer *buffer);
/* Zero for the payload of an empty reply. */
size_t offpath_buffer_capacity(const offpath_buffer *buffer);
int offpath_buffer_set_len(offpath_buffer *buffer, size_t len);
/* `bytes` must not lie in `buffer` itself. */
int offpath_buffer_append(offpath_buffer *buffer, const void *bytes, size_t len);

/* Starts a call and consumes `payload`, which may be NULL for none. Start several to fan out. The
 * result is never NULL: errors come out when the call is waited for. */
offpath_call *offpath_start_call(offpath_function *function, uint16_t target,
                                 offpath_buffer *payload, int64_t timeout_ms);
/* Likewise, for a message that gets no reply. The call ends when the receiver has taken it. */
offpath_call *offpath_send(offpath_function *function, uint16_t target, offpath_buffer *payload,
                           int64_t timeout_ms);
/* Consumes `call` and blocks until it ends. `reply` may be NULL; *reply is NULL after an error. */
int offpath_wait(offpath_call *call, offpath_buffer **reply);
/* offpath_wait on each of `count` calls. Returns the first error among them. */
int offpath_join(offpath_call *const *calls, size_t count, offpath_buffer **replies);
/* Consumes `call`. Its result will come out of offpath_recv, marked with `tag`. */
void offpath_detach_call(offpath_call *call, uint64_t tag);
/* Consumes `call` and discards its result. The callee still runs. */
void offpath_abandon(offpath_call *call);

/* Blocks for the next event. OFFPATH_DEADLINE means that none came within `timeout_ms`. */
int offpath_recv(offpath_function *function, struct offpath_event *event, int64_t timeout_ms);
/* Consumes both. `payload` may be NULL for an empty reply. */
void offpath_reply(offpath_responder *responder, offpath_buffer *payload);
/* Consumes `responder` and ends the call with an error. */
void offpath_fail(offpath_responder *responder, int status);

/* For an event loop of your own: call offpath_arm, wait at most the milliseconds that it returns
 * (-1 is no limit) for offpath_fd to be readable, call offpath_notify if it is, and in any case
 * call offpath_recv with a timeout of zero until it has nothing. */
int offpath_fd(offpath_function *function);
int64_t offpath_arm(offpath_function *function);
void offpath_notify(offpath_function *function);

/* OFFPATH_FAILED if `payload` is not a request from the gateway. */
int offpath_http_parse(const offpath_buffer *payload, struct offpath_http_request *request);
/* Turns a buffer that holds a body into a response. `headers` may be NULL, or is name, value,
 * name, value and so on, then NULL. After an error the buffer is as it was. */
int offpath_http_respond(offpath_buffer *body, uint16_t status, const char *const *headers);

#ifdef __cplusplus
}
#endif

#endif
