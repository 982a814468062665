/* One transfer of the packet's size, of the kind that `argument` selects. */
#include <offpath_kernel.h>

enum { SEND, HOST_WRITE, HOST_READ, L2_READ };

void kernel(const struct task *task) {
    switch (task->argument) {
    case SEND:
        nic_send(task, task->packet, task->packet_size);
        break;
    case HOST_WRITE:
        nic_host_write(task, task->host, task->packet, task->packet_size);
        break;
    case HOST_READ:
        nic_host_read(task, task->packet, task->host, task->packet_size);
        break;
    case L2_READ:
        nic_copy(task, task->packet, task->l2, task->packet_size);
        break;
    default:
        __builtin_trap();
    }
}
