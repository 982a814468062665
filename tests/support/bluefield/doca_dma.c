// DMA. A copy waits for a flush, and its limits are small so that tests reach them.
#include "doca.h"

#define MOST_TASKS 64
#define LONGEST (64 << 10)

struct dma {
    struct context context;
    struct task *unflushed;
};

static bool is_reachable(const struct buffer *buffer) {
    return !buffer->map->is_imported || !is_revoked(&buffer->map->import);
}

// The newest first, as nothing says that copies finish in order.
static void flush(struct context *context) {
    for (struct task **list = &((struct dma *)context)->unflushed, *task; (task = *list);
         *list = task->next) {
        bool works =
            context->state == RUNNING && is_reachable(task->from) && is_reachable(task->to);
        if (works) {
            memcpy(task->to->bytes + task->to->used, task->from->bytes, task->from->used);
        }
        task->to->used += works ? task->from->used : 0;
        finish(task, works ? OK : IO_FAILED);
    }
}

static code submit(struct task *task, bool is_flushed) {
    struct dma *dma = (struct dma *)task->context;
    require(task->from->used && task->from->used <= LONGEST,
            "a copy has 1 byte to the most that the device takes");
    require(task->from->used <= task->to->len - task->to->used,
            "a copy goes after the data that is there");
    task->next = dma->unflushed, dma->unflushed = task;
    if (is_flushed) {
        flush(task->context);
    }
    return OK;
}

static const struct behaviour behaviour = {.submit = submit, .stop = flush, .flush = flush};

code doca_dma_cap_task_memcpy_is_supported(const struct info *info) {
    return offers(info, COPIES);
}
code doca_dma_cap_task_memcpy_get_max_buf_size(const struct info *info, uint64_t *out) {
    return *out = LONGEST, offers(info, COPIES);
}
code doca_dma_cap_get_max_num_tasks(struct dma *dma, uint32_t *out) {
    return use(dma, "dma"), *out = MOST_TASKS, OK;
}
struct dma *doca_dma_as_ctx(struct dma *dma) {
    return use(dma, "dma"), dma;
}
struct task *doca_dma_task_memcpy_as_task(struct task *task) {
    return use(task, "copy"), task;
}
code doca_dma_destroy(struct dma *dma) {
    return use(dma, "dma"), destroy_context(&dma->context);
}

code doca_dma_create(struct device *device, struct dma **out) {
    if (offers(&device->info, COPIES)) {
        return NOT_SUPPORTED;
    }
    *out = make_context("dma", sizeof **out, &behaviour, device);
    note("dma");
    return OK;
}

code doca_dma_task_memcpy_set_conf(struct dma *dma, on_task *done, on_task *failed, uint32_t most) {
    use(dma, "dma");
    require(most <= MOST_TASKS, "more tasks than the device has");
    return configure_tasks(&dma->context, done, failed, most);
}

code doca_dma_task_memcpy_alloc_init(struct dma *dma, struct buffer *from, struct buffer *to,
                                     uint64_t data, struct task **out) {
    use(dma, "dma");
    code outcome = new_task(&dma->context, "copy", from, to, out);
    if (!outcome) {
        (*out)->data = data;
    }
    return outcome;
}
