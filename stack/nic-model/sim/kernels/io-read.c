/* A storage read: fetches the range that the request names from the host, and sends it. */
#include <offpath_kernel.h>

enum { BUFFER_BYTES = 8192 };

void kernel(const struct task *task) {
    const struct request *request = task->payload;
    if (task->payload_size < sizeof *request) {
        return;
    }
    uint8_t buffer[BUFFER_BYTES];
    for (uint32_t done = 0; done < request->size; done += BUFFER_BYTES) {
        const uint32_t left = request->size - done;
        const uint32_t size = left < BUFFER_BYTES ? left : BUFFER_BYTES;
        nic_host_read(task, buffer, request->address + done, size);
        nic_wait();
        nic_send(task, buffer, size);
        nic_wait();
    }
}
