/* An image transformer. The request is RGBA pixels, and the reply one grey byte for each. */
#include <offpath_lambda.h>

LAMBDA_IDEMPOTENT;

/* The weights of ITU-R BT.601, in 256ths. */
enum { RED = 77, GREEN = 150, BLUE = 29, HALF = 128, BITS = 8, CHANNEL = 0xff };

int to_grey(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    (void)headers;
    if (match_data->payload.size % sizeof(uint32_t)) {
        return reply_error(match_data, STATUS_BAD_REQUEST, "a pixel has four bytes");
    }
    const size_t count = match_data->payload.size / sizeof(uint32_t);
    const uint32_t *restrict pixels = (const uint32_t *)match_data->payload.data;
    uint8_t *restrict grey = reply_extend(match_data, count);
    for (size_t i = 0; i < count; i++) {
        const uint32_t red = pixels[i] & CHANNEL;
        const uint32_t green = pixels[i] >> BITS & CHANNEL;
        const uint32_t blue = pixels[i] >> 2 * BITS & CHANNEL;
        grey[i] = (RED * red + GREEN * green + BLUE * blue + HALF) >> BITS;
    }
    reply_content_type(match_data, "application/octet-stream");
    return RETURN_FORWARD;
}
