/* A lambda that answers `here`, obeys `trap` and `loop`, and passes the rest to the host. */
#include <offpath_lambda.h>

int doorman(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    const struct bytes order = request_argument(headers, match_data);
    if (bytes_equal(order, BYTES("here"))) {
        reply_text(match_data, "the DPU answered");
        return RETURN_FORWARD;
    }
    if (bytes_equal(order, BYTES("trap"))) {
        __builtin_trap();
    }
    for (volatile int spins = bytes_equal(order, BYTES("loop")); spins;) {
    }
    return RETURN_TO_HOST;
}
