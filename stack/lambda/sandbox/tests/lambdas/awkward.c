/* A lambda whose answer depends on every global that a pass might mistreat. */
#include <offpath_lambda.h>

#ifndef NAME
#define NAME awkward
#define SEED 1
#endif

enum { FACTOR = 7, HISTORY = 300 };

uint64_t never_written = FACTOR;
uint32_t count;
uint64_t sum = SEED;
double mean = -SEED;
float scale = 1;

uint32_t pointed_to = 1;
uint32_t *volatile pointer = &pointed_to;
uint32_t passed;
union {
    uint32_t bits;
    float number;
} volatile punned;
volatile uint32_t halves[2] = {0, SEED};
char twin_a[] = "twin";
char twin_b[] = "twin";
uint32_t history[HISTORY];
uint8_t pinned[HISTORY] LAMBDA_NEAR;
uint32_t banished LAMBDA_FAR = 2;
uint32_t prepared[2];

__attribute__((constructor)) static void prepare(void) {
    prepared[pointed_to] = SEED * never_written;
}

LAMBDA_SHARED uint32_t bump(uint32_t *number) { return ++*number; }

/* The same code in both lambdas, on a variable that each must keep to itself. */
LAMBDA_SHARED uint32_t next(void) { return ++count; }

LAMBDA_SHARED uint32_t alike_a(uint32_t number) { return number + 1; }
LAMBDA_SHARED uint32_t alike_b(uint32_t number) { return number + 1; }
uint32_t (*volatile functions[2])(uint32_t) = {alike_a, alike_b};
char *volatile twins[2] = {twin_a, twin_b};

static void show(MATCH_DATA_T *match_data, uint64_t number) {
    reply_number(match_data, number);
    reply_text(match_data, " ");
}

int NAME(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data) {
    const uint32_t size = match_data->payload.size;
    const struct udp_header *udp = hdr_get_udp(headers);
    show(match_data, prepared[1]);
    show(match_data, functions[0] != functions[1]);
    show(match_data, twins[0] != twins[1]);

    sum = sum * never_written + next() + (udp ? udp->source_port : 0);
    mean = (mean + size) / 2;
    scale = size % 2 ? scale / 2 + 1 : scale + 1;
    *pointer += functions[size % 2](size);
    punned.number = scale;
    halves[1] += size;
    twins[size % 2][0]++;
    history[count % HISTORY] += size;
    pinned[count % HISTORY]++;
    banished += size;

    show(match_data, sum);
    show(match_data, (int64_t)(mean * HISTORY));
    show(match_data, pointed_to);
    show(match_data, bump(&passed));
    show(match_data, passed + punned.bits + halves[1] + banished);
    show(match_data, history[size] + pinned[size]);
    reply_text(match_data, twin_a);
    return RETURN_FORWARD;
}
