/* Writes the whole packet to the host. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    nic_host_write(task, task->host, task->packet, task->packet_size);
    nic_wait();
}
