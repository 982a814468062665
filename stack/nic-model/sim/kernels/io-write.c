/* A storage write: what follows the request goes to the host address that the request names. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    const struct request *request = task->payload;
    if (task->payload_size >= sizeof *request) {
        nic_host_write(task, request->address, request + 1, task->payload_size - sizeof *request);
    }
}
