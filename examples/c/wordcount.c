/* Counts the words of a text: `split` cuts it into pieces and fans them out to `count`. */
#include <ctype.h>
#include <inttypes.h>
#include <offpath.h>
#include <stdio.h>
#include <string.h>

enum { PIECES = 4, HTTP_OK = 200, LONGEST_NUMBER = 16 };

static int append_number(offpath_buffer *buffer, uint32_t number)
{
    return offpath_buffer_append(buffer, &number, sizeof number);
}

/* Both handlers leave their reply in the request's own buffer. */
static int count(offpath_buffer *payload)
{
    const uint8_t *text = offpath_buffer_data(payload);
    uint32_t words = 0;
    for (size_t i = 0; i < offpath_buffer_len(payload); i++) {
        words += !isspace(text[i]) && (i == 0 || isspace(text[i - 1]));
    }
    offpath_buffer_set_len(payload, 0);
    return append_number(payload, words);
}

/* Starts up to PIECES calls, cutting at white space so that no word is counted twice. */
static size_t fan_out(offpath_function *self, uint16_t counter, struct offpath_text text,
                      int64_t timeout_ms, offpath_call **calls)
{
    size_t started = 0;
    offpath_buffer *piece = NULL;
    while (started < PIECES && offpath_alloc(self, &piece) == OFFPATH_OK) {
        size_t len = text.len / (PIECES - started);
        while (len < text.len && !isspace((unsigned char)text.data[len])) {
            len++;
        }
        offpath_buffer_append(piece, text.data, len);
        calls[started++] = offpath_start_call(self, counter, piece, timeout_ms);
        text.data += len;
        text.len -= len;
    }
    return started;
}

static int split(offpath_function *self, uint16_t counter, const struct offpath_event *event)
{
    struct offpath_http_request request;
    int status = offpath_http_parse(event->payload, &request);
    if (status != OFFPATH_OK) {
        return status;
    }

    offpath_call *calls[PIECES];
    offpath_buffer *replies[PIECES];
    size_t started = fan_out(self, counter, request.body, event->time_left_ms, calls);
    status = offpath_join(calls, started, replies);
    uint32_t total = 0;
    for (size_t i = 0; i < started; i++) {
        uint32_t words = 0;
        if (replies[i] != NULL && offpath_buffer_len(replies[i]) == sizeof words) {
            memcpy(&words, offpath_buffer_data(replies[i]), sizeof words);
        }
        total += words;
        offpath_free(replies[i]);
    }
    if (status != OFFPATH_OK || started < PIECES) {
        return status != OFFPATH_OK ? status : OFFPATH_EXHAUSTED;
    }

    char body[LONGEST_NUMBER];
    int len = snprintf(body, sizeof body, "%" PRIu32 "\n", total);
    offpath_buffer_set_len(event->payload, 0);
    offpath_buffer_append(event->payload, body, (size_t)len);
    const char *const headers[] = {"Content-Type", "text/plain", NULL};
    return offpath_http_respond(event->payload, HTTP_OK, headers);
}

int main(int argc, char **argv)
{
    const char *why = NULL;
    offpath_function *self = offpath_attach(&why);
    if (self == NULL) {
        (void)fprintf(stderr, "wordcount: %s\n", why);
        return 1;
    }
    int is_counter = argc > 1 && strcmp(argv[1], "count") == 0;
    uint16_t counter = 0;
    int status = offpath_resolve(self, "count", &counter);

    struct offpath_event event;
    while (status == OFFPATH_OK &&
           (status = offpath_recv(self, &event, OFFPATH_DEFAULT_TIMEOUT)) == OFFPATH_OK) {
        int outcome = is_counter ? count(event.payload) : split(self, counter, &event);
        if (outcome == OFFPATH_OK) {
            offpath_reply(event.responder, event.payload);
        } else {
            offpath_free(event.payload);
            offpath_fail(event.responder, outcome);
        }
    }
    (void)fprintf(stderr, "wordcount: %s\n", offpath_strerror(status));
    offpath_detach(self);
    return 1;
}
