/* Sums a payload's words, and adds that to the cluster's total with one atomic. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    const uint32_t *words = task->payload;
    const uint32_t *const end = words + task->payload_size / sizeof *words;
    uint32_t sum = 0;
    while (words < end) {
        sum += *words++;
    }
    nic_atomic_add(task->l1, sum);
}
