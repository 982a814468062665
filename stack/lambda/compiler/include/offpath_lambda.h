/*
 * What a lambda is written against.
 *
 *     #include <offpath_lambda.h>
 *
 *     int echo(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
 *         reply_append(match_data, match_data->payload.data, match_data->payload.size);
 *         return RETURN_FORWARD;
 *     }
 *
 * Every function with this signature that is not static is a lambda. It runs once for each request,
 * to its end. Its globals are its own, and keep their values from one request to the next. It is
 * freestanding C for wasm32, and the only library is what this file declares.
 */
#ifndef OFFPATH_LAMBDA_H
#define OFFPATH_LAMBDA_H

/* The same as in <stdint.h> and <stddef.h>, which not every packaging of clang has for wasm32. */
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;
#ifndef NULL
#define NULL ((void *)0)
#endif

void *memcpy(void *restrict to, const void *restrict from, size_t size);
void *memmove(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *one, const void *other, size_t size);
void *memchr(const void *data, int byte, size_t size);
size_t strlen(const char *text);
int strcmp(const char *one, const char *other);
int strncmp(const char *one, const char *other, size_t size);

/* What a lambda returns. */
enum {
    /* Send the reply. */
    RETURN_FORWARD = 0,
    RETURN_DROP = 1,
    /* Pass the packet on to the host, as if no rule had matched it. */
    RETURN_TO_HOST = 2,
    /* Only as the result of `ask`. */
    RETURN_ASK = 3,
};

/* Any status from 200 to 599 will do. */
enum {
    STATUS_OK = 200,
    STATUS_BAD_REQUEST = 400,
    STATUS_NOT_FOUND = 404,
    STATUS_BAD_GATEWAY = 502,
};

/* At file scope: says that running one request twice does no harm, so it may be retried. */
#define LAMBDA_IDEMPOTENT const char offpath_idempotent = 1

/* For a function in a header that several lambdas include. A program then has one copy of it. */
#define LAMBDA_SHARED __attribute__((weak, noinline))

/* For a global: keeps it beside the request, or away from it, whatever its size. */
#define LAMBDA_NEAR OFFPATH_SECTION(near, __COUNTER__)
#define LAMBDA_FAR OFFPATH_SECTION(far, __COUNTER__)
#define OFFPATH_SECTION(tier, number) __attribute__((section(OFFPATH_QUOTE(offpath.tier.number))))
#define OFFPATH_QUOTE(text) #text

/* Bytes with no NUL at their end. */
struct bytes {
    const uint8_t *data;
    size_t size;
};

/* Of a string literal. */
#define BYTES(text) ((struct bytes){(const uint8_t *)"" text, sizeof(text) - 1})

static inline int bytes_start_with(struct bytes bytes, struct bytes start) {
    return bytes.size >= start.size && memcmp(bytes.data, start.data, start.size) == 0;
}

static inline int bytes_equal(struct bytes one, struct bytes other) {
    return one.size == other.size && memcmp(one.data, other.data, one.size) == 0;
}

/* The request and its reply. What it points to is gone when the lambda returns. */
typedef struct match_data {
    /* Whole, however many packets it came in, and aligned to 16 bytes. Over HTTP, the body. */
    struct bytes payload;
    /* The service's answer to `ask`. On a request's first run, `data` is NULL. */
    struct bytes answer;
    /* 0 on a request's first run, and after `ask` what the lambda left here. */
    uint64_t state;
    /* STATUS_OK unless the lambda changes it. */
    uint32_t status;

    /* The rest is for the functions in this file and for the parser. */
    uint32_t is_too_large;
    uint8_t *reply;
    size_t reply_size;
    struct bytes content_type;
    struct bytes service;
    struct bytes packet;
    struct bytes method;
    struct bytes target;
} MATCH_DATA_T;

/* Numbers in headers are in the lambda's own byte order. */
typedef struct extracted_headers EXTRACTED_HEADERS_T;

enum { ETHERNET_ADDRESS_SIZE = 6 };

struct ethernet_header {
    uint8_t destination[ETHERNET_ADDRESS_SIZE];
    uint8_t source[ETHERNET_ADDRESS_SIZE];
    /* Of what follows the VLAN tag, if there is one. */
    uint16_t type;
    /* 0 if there is no tag. */
    uint16_t vlan;
    uint8_t header_size;
};

struct ipv4_header {
    uint32_t source;
    uint32_t destination;
    uint16_t length;
    uint16_t identification;
    uint8_t type_of_service;
    uint8_t time_to_live;
    uint8_t protocol;
    uint8_t header_size;
};

struct udp_header {
    uint16_t source_port;
    uint16_t destination_port;
    uint16_t length;
};

struct http_header {
    struct bytes method;
    struct bytes path;
    /* What follows the `?`, not decoded. */
    struct bytes query;
};

/*
 * The compiler makes the address of each of these the offset of a header's slot. It infers the
 * headers that a lambda uses from those that its code still mentions after optimisation.
 */
extern const char offpath_slot_ethernet, offpath_slot_ipv4, offpath_slot_udp, offpath_slot_http;

enum { OFFPATH_HEADER_SIZE = 24 };

struct offpath_slot {
    uint8_t header[OFFPATH_HEADER_SIZE];
    uint32_t is_valid;
};

static inline const void *offpath_header(EXTRACTED_HEADERS_T *headers, const char *offset) {
    const struct offpath_slot *slot = (const void *)((const char *)headers + (uintptr_t)offset);
    return slot->is_valid ? slot->header : NULL;
}

/* Each gives NULL if the request did not come with that header. */
static inline const struct ethernet_header *hdr_get_ethernet(EXTRACTED_HEADERS_T *headers) {
    return offpath_header(headers, &offpath_slot_ethernet);
}

static inline const struct ipv4_header *hdr_get_ipv4(EXTRACTED_HEADERS_T *headers) {
    return offpath_header(headers, &offpath_slot_ipv4);
}

static inline const struct udp_header *hdr_get_udp(EXTRACTED_HEADERS_T *headers) {
    return offpath_header(headers, &offpath_slot_udp);
}

static inline const struct http_header *hdr_get_http(EXTRACTED_HEADERS_T *headers) {
    return offpath_header(headers, &offpath_slot_http);
}

/* The query of an HTTP request that has one, and otherwise the payload. */
static inline struct bytes request_argument(EXTRACTED_HEADERS_T *headers,
                                            const MATCH_DATA_T *match_data) {
    const struct http_header *http = hdr_get_http(headers);
    return http && http->query.size ? http->query : match_data->payload;
}

/*
 * Makes the reply longer, and gives the new bytes for the lambda to fill. If the reply would pass
 * 4 MiB or the lambda's memory limit, this does not return and the request fails.
 */
uint8_t *reply_extend(MATCH_DATA_T *match_data, size_t size);

void reply_append(MATCH_DATA_T *match_data, const void *data, size_t size);

/* In decimal. */
void reply_number(MATCH_DATA_T *match_data, uint64_t number);

/* Replaces the reply with one line of text. Gives RETURN_FORWARD. */
int reply_error(MATCH_DATA_T *match_data, uint32_t status, const char *text);

static inline void reply_text(MATCH_DATA_T *match_data, const char *text) {
    reply_append(match_data, text, strlen(text));
}

/* `type` must outlive the call of the lambda, as a literal does. */
static inline void reply_content_type(MATCH_DATA_T *match_data, const char *type) {
    match_data->content_type = (struct bytes){(const uint8_t *)type, strlen(type)};
}

/*
 * `return ask(match_data, "memcached")` sends the reply so far to a service that the manifest
 * names, and not to the caller. Other requests run meanwhile. When the answer comes, the lambda runs
 * again with the same request, an empty reply, `answer` and `state`.
 */
static inline int ask(MATCH_DATA_T *match_data, const char *service) {
    match_data->service = (struct bytes){(const uint8_t *)service, strlen(service)};
    return RETURN_ASK;
}

#endif
