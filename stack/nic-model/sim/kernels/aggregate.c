/* Sums every word of every payload into the first word of L2, with one atomic a packet. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    const uint32_t *words = task->payload;
    const uint32_t count = task->payload_size / sizeof *words;
    uint32_t sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += words[i];
    }
    nic_atomic_add(task->l2, sum);
}
