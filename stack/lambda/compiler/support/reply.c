/* The reply, which grows from the end of the request towards the lambda's memory limit. */
#include <offpath_lambda.h>

enum { MAX_MESSAGE = 4 << 20, WASM_PAGE = 1 << 16, DECIMAL = 10 };

static void give_up(MATCH_DATA_T *match_data) {
    match_data->is_too_large = 1;
    __builtin_trap();
}

uint8_t *reply_extend(MATCH_DATA_T *match_data, size_t size) {
    if (size > MAX_MESSAGE - match_data->reply_size) {
        give_up(match_data);
    }
    uint8_t *start = match_data->reply + match_data->reply_size;
    const size_t room = __builtin_wasm_memory_size(0) * WASM_PAGE - (uintptr_t)start;
    if (__builtin_expect(size > room, 0) &&
        __builtin_wasm_memory_grow(0, (size - room + WASM_PAGE - 1) / WASM_PAGE) == (size_t)-1) {
        give_up(match_data);
    }
    match_data->reply_size += size;
    return start;
}

/* Not inlined into the functions below, which would make every program larger. */
__attribute__((noinline)) void reply_append(MATCH_DATA_T *match_data, const void *data,
                                            size_t size) {
    memmove(reply_extend(match_data, size), data, size);
}

void reply_number(MATCH_DATA_T *match_data, uint64_t number) {
    char digits[sizeof "18446744073709551615"];
    size_t start = sizeof digits;
    do {
        digits[--start] = (char)('0' + number % DECIMAL);
        number /= DECIMAL;
    } while (number);
    reply_append(match_data, digits + start, sizeof digits - start);
}

int reply_error(MATCH_DATA_T *match_data, uint32_t status, const char *text) {
    match_data->status = status;
    match_data->reply_size = 0;
    reply_text(match_data, text);
    *reply_extend(match_data, 1) = '\n';
    reply_content_type(match_data, "text/plain");
    return RETURN_FORWARD;
}
