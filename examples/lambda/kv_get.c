/* A client of memcached. The request is a key, and the reply its value. */
#include "memcached.h"

LAMBDA_IDEMPOTENT;

int kv_get(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    const struct bytes answer = match_data->answer;
    if (!answer.data) {
        const struct bytes key = request_argument(headers, match_data);
        if (!memcached_begin(match_data, "get", &key)) {
            return memcached_bad_key(match_data);
        }
        return memcached_send(match_data);
    }
    if (bytes_equal(answer, BYTES("END\r\n"))) {
        return reply_error(match_data, STATUS_NOT_FOUND, "no such key");
    }

    /* A line that starts with VALUE, then the value, then `end`. */
    const struct bytes end = BYTES("\r\nEND\r\n");
    const uint8_t *newline = memchr(answer.data, '\n', answer.size);
    const size_t line = newline ? newline + 1 - answer.data : answer.size;
    if (!bytes_start_with(answer, BYTES("VALUE ")) || answer.size < line + end.size ||
        memcmp(answer.data + answer.size - end.size, end.data, end.size) != 0) {
        return memcached_failed(match_data);
    }
    reply_append(match_data, answer.data + line, answer.size - line - end.size);
    reply_content_type(match_data, "application/octet-stream");
    return RETURN_FORWARD;
}
