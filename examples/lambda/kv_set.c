/*
 * A client of memcached. The request is a key, a space and a value; or over HTTP, a key as the query
 * and a value as the body. It is not idempotent: run again, it could undo a later request.
 */
#include "memcached.h"

int kv_set(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    if (match_data->answer.data) {
        if (!bytes_equal(match_data->answer, BYTES("STORED\r\n"))) {
            return memcached_failed(match_data);
        }
        reply_text(match_data, "stored\n");
        reply_content_type(match_data, "text/plain");
        return RETURN_FORWARD;
    }

    const struct http_header *http = hdr_get_http(headers);
    struct bytes value = match_data->payload;
    struct bytes key;
    if (http && http->query.size) {
        key = http->query;
    } else {
        const uint8_t *space = memchr(value.data, ' ', value.size);
        if (!space) {
            return reply_error(match_data, STATUS_BAD_REQUEST, "send a key, a space and a value");
        }
        key = (struct bytes){value.data, space - value.data};
        value = (struct bytes){space + 1, value.size - key.size - 1};
    }
    if (!memcached_begin(match_data, "set", &key)) {
        return memcached_bad_key(match_data);
    }
    /* No flags, and no expiry. */
    reply_text(match_data, " 0 0 ");
    reply_number(match_data, value.size);
    reply_text(match_data, "\r\n");
    reply_append(match_data, value.data, value.size);
    return memcached_send(match_data);
}
