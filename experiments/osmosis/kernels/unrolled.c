/* Reduce with next to no loop overhead, which is what PULP's hardware loops would leave. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    const uint32_t *words = task->payload;
    uint32_t *vector = task->l1;
    const uint32_t count = task->payload_size / sizeof *words;
#pragma clang loop unroll_count(8)
    for (uint32_t i = 0; i < count; i++) {
        nic_atomic_add(&vector[i], words[i]);
    }
}
