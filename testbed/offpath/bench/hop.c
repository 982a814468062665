/* Says hello. Given a function's name it asks that instead, and passes the answer on. */
#include <offpath.h>
#include <stdio.h>
#include <string.h>

enum { HTTP_OK = 200 };
static const char HELLO[] = "Hello, world!";

int main(int argc, char **argv)
{
    const char *why = NULL;
    offpath_function *self = offpath_attach(&why);
    if (self == NULL) {
        (void)fprintf(stderr, "hop: %s\n", why);
        return 1;
    }
    const int is_first = strcmp(argv[1], "first") == 0;
    uint16_t next = 0;
    int status = argc > 2 ? offpath_resolve(self, argv[2], &next) : OFFPATH_OK;

    struct offpath_event event;
    while (status == OFFPATH_OK &&
           (status = offpath_recv(self, &event, OFFPATH_DEFAULT_TIMEOUT)) == OFFPATH_OK) {
        offpath_buffer *answer = event.payload;
        offpath_buffer_set_len(answer, 0);
        int outcome = OFFPATH_OK;
        if (argc > 2) {
            outcome = offpath_wait(offpath_start_call(self, next, answer, event.time_left_ms), &answer);
        } else {
            outcome = offpath_buffer_append(answer, HELLO, strlen(HELLO));
        }
        if (outcome == OFFPATH_OK && is_first) {
            outcome = offpath_http_respond(answer, HTTP_OK, NULL);
        }
        if (outcome == OFFPATH_OK) {
            offpath_reply(event.responder, answer);
        } else {
            offpath_free(answer);
            offpath_fail(event.responder, outcome);
        }
    }
    (void)fprintf(stderr, "hop: %s\n", offpath_strerror(status));
    return 1;
}
