/* hop.c for Nightcore's C worker, which loads it. NEXT, if defined, names the function to ask. */
#include <stdlib.h>
#include <string.h>

typedef int (*invoke)(void *, const char *, const char *, size_t, const char **, size_t *);
typedef void (*append)(void *, const char *, size_t);

struct worker {
    void *context;
    invoke call;
    append answer;
};

int faas_init(void) { return 0; }

int faas_create_func_worker(void *context, invoke call, append answer, void **handle)
{
    struct worker *self = malloc(sizeof *self);
    if (self == NULL) {
        return 1;
    }
    *self = (struct worker){context, call, answer};
    *handle = self;
    return 0;
}

int faas_destroy_func_worker(void *handle)
{
    free(handle);
    return 0;
}

int faas_func_call(void *handle, const char *input, size_t input_length)
{
    const struct worker *self = handle;
    const char *text = "Hello, world!";
    size_t length = strlen(text);
    (void)input;
    (void)input_length;
#ifdef NEXT
    if (self->call(self->context, NEXT, "", 0, &text, &length) != 0) {
        return 1;
    }
#endif
    self->answer(self->context, text, length);
    return 0;
}
