/* What lambdas have of the C library, and what clang may call unasked. */
#include <offpath_lambda.h>

/* Each of these built-ins becomes one instruction. */
void *memcpy(void *restrict to, const void *restrict from, size_t size) {
    return __builtin_memcpy(to, from, size);
}

void *memmove(void *to, const void *from, size_t size) { return __builtin_memmove(to, from, size); }

void *memset(void *to, int byte, size_t size) { return __builtin_memset(to, byte, size); }

int memcmp(const void *one, const void *other, size_t size) {
    for (const uint8_t *left = one, *right = other; size; size--, left++, right++) {
        if (*left != *right) {
            return *left - *right;
        }
    }
    return 0;
}

void *memchr(const void *data, int byte, size_t size) {
    for (const uint8_t *at = data; size; size--, at++) {
        if (*at == (uint8_t)byte) {
            return (void *)at;
        }
    }
    return NULL;
}

size_t strlen(const char *text) {
    size_t size = 0;
    while (text[size]) {
        size++;
    }
    return size;
}

int strncmp(const char *one, const char *other, size_t size) {
    for (; size; size--, one++, other++) {
        if (*one != *other || !*one) {
            return (uint8_t)*one - (uint8_t)*other;
        }
    }
    return 0;
}

int strcmp(const char *one, const char *other) { return strncmp(one, other, (size_t)-1); }

enum { HALF = 32, WHOLE = 64 };

/* Hashes and checks for overflow multiply to 128 bits. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__uint128_t __multi3(__uint128_t one, __uint128_t other) {
    const uint64_t a = one;
    const uint64_t b = other;
    const uint64_t low = (uint64_t)(uint32_t)a * (uint32_t)b;
    const uint64_t cross = (a >> HALF) * (uint32_t)b + (low >> HALF);
    const uint64_t middle = (uint32_t)a * (b >> HALF) + (uint32_t)cross;
    const uint64_t carry = (a >> HALF) * (b >> HALF) + (cross >> HALF) + (middle >> HALF);
    const uint64_t high = carry + a * (uint64_t)(other >> WHOLE) + (uint64_t)(one >> WHOLE) * b;
    return (__uint128_t)high << WHOLE | (uint64_t)(a * b);
}
