/* Reads a packet's worth from the host and sends it: once, and again for each KiB of its size. */
#include <offpath_kernel.h>

enum { KIB = 1024, SOURCE = 3, DESTINATION = 4, PORTS = 5, PORT_BITS = 16 };

void kernel(const struct task *task) {
    uint32_t *words = task->packet;
    const uint32_t size = task->packet_size;
    const uint32_t source = words[SOURCE];
    words[SOURCE] = words[DESTINATION];
    words[DESTINATION] = source;
    words[PORTS] = words[PORTS] << PORT_BITS | words[PORTS] >> PORT_BITS;
    for (uint32_t round = 0; round <= size / KIB; round++) {
        nic_host_read(task, words, task->host, size);
        nic_wait();
        nic_send(task, words, size);
        nic_wait();
    }
}
