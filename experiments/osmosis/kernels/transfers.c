/* Transfers one after another. From its low byte up, `argument` has their kind, count and size. */
#include <offpath_kernel.h>

enum { SEND, HOST_WRITE, HOST_READ, L2_READ };
enum { BYTE = 8 };

void kernel(const struct task *task) {
    const uint8_t kind = task->argument;
    const uint32_t size = task->argument >> 2 * BYTE;
    for (uint8_t left = task->argument >> BYTE; left > 0; left--) {
        if (kind == SEND) {
            nic_send(task, task->l1, size);
        } else if (kind == HOST_WRITE) {
            nic_host_write(task, task->host, task->l1, size);
        } else if (kind == HOST_READ) {
            nic_host_read(task, task->l1, task->host, size);
        } else {
            nic_copy(task, task->l1, task->l2, size);
        }
        nic_wait();
    }
}
