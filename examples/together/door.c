/* Answers on the DPU whatever needs no host: the menu, and orders that are not `ITEM=COUNT`. */
#include <offpath_lambda.h>

enum { LONGEST_ITEM = 32, LONGEST_COUNT = 4 };

/* How many bytes in a row, from `start` on, lie within `bounds`. */
static size_t span(struct bytes text, size_t start, const char bounds[2]) {
    size_t end = start;
    while (end < text.size && text.data[end] >= bounds[0] && text.data[end] <= bounds[1]) {
        end++;
    }
    return end - start;
}

static int is_order(struct bytes text) {
    const size_t item = span(text, 0, "az");
    if (item == 0 || item > LONGEST_ITEM || item == text.size || text.data[item] != '=') {
        return 0;
    }
    const size_t count = span(text, item + 1, "09");
    return count > 0 && count <= LONGEST_COUNT && item + 1 + count == text.size;
}

int door(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    const struct bytes order = request_argument(headers, match_data);
    if (order.size == 0) {
        reply_content_type(match_data, "text/plain");
        reply_text(match_data, "We have tea, coffee and cake.\n");
        return RETURN_FORWARD;
    }
    if (!is_order(order)) {
        return reply_error(match_data, STATUS_BAD_REQUEST, "an order looks like ?tea=2");
    }
    return RETURN_TO_HOST;
}
