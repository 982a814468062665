/* A neighbour that computes for some tens of microseconds. */
#include <offpath_lambda.h>

enum { ROUNDS = 50000 };

int busy(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    volatile size_t sum = request_argument(headers, match_data).size;
    for (size_t round = 0; round < ROUNDS; round++) {
        sum += round;
    }
    (void)sum;
    reply_text(match_data, "done\n");
    return RETURN_FORWARD;
}
