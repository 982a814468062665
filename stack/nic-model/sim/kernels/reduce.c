/* Adds each payload, word by word, to a vector in L1. The result is the sum of the clusters'. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    const uint32_t *words = task->payload;
    uint32_t *vector = task->l1;
    const uint32_t count = task->payload_size / sizeof *words;
    for (uint32_t i = 0; i < count; i++) {
        nic_atomic_add(&vector[i], words[i]);
    }
}
