/* Hashes a key of 8 bytes, reads that entry of a table in L2, and gives the host the packet. */
#include <offpath_kernel.h>

enum { KEY_BYTES = 8, ENTRIES = 1024 };

static const uint32_t FNV_BASIS = 2166136261U;
static const uint32_t FNV_PRIME = 16777619U;

void kernel(const struct task *task) {
    const uint8_t *key = task->payload;
    uint32_t hash = FNV_BASIS;
    for (uint32_t i = 0; i < KEY_BYTES; i++) {
        hash = (hash ^ key[i]) * FNV_PRIME;
    }
    *(uint32_t *)task->packet = ((const uint32_t *)task->l2)[hash % ENTRIES];
    nic_host_write(task, task->host, task->packet, task->packet_size);
    nic_wait();
}
