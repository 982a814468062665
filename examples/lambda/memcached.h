/* What the two key-value clients share of memcached's text protocol. */
#ifndef MEMCACHED_H
#define MEMCACHED_H

#include <offpath_lambda.h>

enum { MAX_KEY = 250, DELETE = 0x7f };

/* Starts a command, unless the key is one that would end early and be read as more commands. */
LAMBDA_SHARED int memcached_begin(MATCH_DATA_T *match_data, const char *verb,
                                  const struct bytes *key) {
    for (size_t i = 0; i < key->size; i++) {
        if (key->data[i] <= ' ' || key->data[i] == DELETE) {
            return 0;
        }
    }
    if (key->size == 0 || key->size > MAX_KEY) {
        return 0;
    }
    reply_text(match_data, verb);
    reply_text(match_data, " ");
    reply_append(match_data, key->data, key->size);
    return 1;
}

LAMBDA_SHARED int memcached_send(MATCH_DATA_T *match_data) {
    reply_text(match_data, "\r\n");
    return ask(match_data, "memcached");
}

static inline int memcached_bad_key(MATCH_DATA_T *match_data) {
    return reply_error(match_data, STATUS_BAD_REQUEST,
                       "a key has 1 to 250 bytes, and no space or control character");
}

/* Passes on an answer that is not the one hoped for. */
LAMBDA_SHARED int memcached_failed(MATCH_DATA_T *match_data) {
    reply_error(match_data, STATUS_BAD_GATEWAY, "memcached answered:");
    reply_append(match_data, match_data->answer.data, match_data->answer.size);
    return RETURN_FORWARD;
}

#endif
