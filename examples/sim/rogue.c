/* Misbehaves in the way that `argument` selects. */
#include <offpath_kernel.h>

enum { LOOP, OVERRUN, FOREIGN_PAGE };

void kernel(const struct task *task) {
    while (task->argument == LOOP) {
        __asm__ volatile("");
    }
    if (task->argument == OVERRUN) {
        ((uint8_t *)task->l1)[task->l1_size] = 1;
    }
    if (task->argument == FOREIGN_PAGE) {
        nic_host_write(task, task->host + task->host_size, task->packet, task->packet_size);
    }
}
