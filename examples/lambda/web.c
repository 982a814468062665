/* A web server. The request is a page's number, or `served` for how many pages it has served. */
#include <offpath_lambda.h>

/* Tells one build of this lambda from another: -D LAMBDA_TAG=blue. */
#ifndef LAMBDA_TAG
#define LAMBDA_TAG 0000
#endif
#define QUOTE(text) #text
#define PAGE(number, tag) "Hello from page " #number " of lambda " QUOTE(tag) ".\n"

LAMBDA_IDEMPOTENT;

enum { PAGES = 3, PAGE_SIZE = sizeof PAGE(0, LAMBDA_TAG) - 1 };

static const char pages[PAGES][PAGE_SIZE + 1] = {
    PAGE(0, LAMBDA_TAG),
    PAGE(1, LAMBDA_TAG),
    PAGE(2, LAMBDA_TAG),
};
static uint64_t served;

int web_server(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    const struct bytes name = request_argument(headers, match_data);
    const size_t page = name.size ? name.data[0] - (size_t)'0' : 0;
    reply_content_type(match_data, "text/plain");
    if (name.size <= 1 && page < PAGES) {
        served++;
        memcpy(reply_extend(match_data, PAGE_SIZE), pages[page], PAGE_SIZE);
    } else if (bytes_equal(name, BYTES("served"))) {
        reply_number(match_data, served);
        reply_text(match_data, "\n");
    } else {
        return reply_error(match_data, STATUS_NOT_FOUND, "no such page");
    }
    return RETURN_FORWARD;
}
