/* Hashes the application's header, looks a host address up in L2, and writes the payload there. */
#include <offpath_kernel.h>

enum { HEADER_BYTES = 32, SLOTS = 64, SLOT_BYTES = 16384 };

static const uint32_t FNV_BASIS = 2166136261U;
static const uint32_t FNV_PRIME = 16777619U;

static uint32_t table[SLOTS];

void setup(const struct task *task) {
    const uint32_t room = task->host_size / SLOT_BYTES;
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        table[slot] = task->host + (room ? slot % room : 0) * SLOT_BYTES;
    }
}

void kernel(const struct task *task) {
    const uint8_t *header = task->payload;
    const uint32_t size = task->payload_size < HEADER_BYTES ? task->payload_size : HEADER_BYTES;
    uint32_t hash = FNV_BASIS;
    for (uint32_t i = 0; i < size; i++) {
        hash = (hash ^ header[i]) * FNV_PRIME;
    }
    nic_host_write(task, table[hash % SLOTS], task->payload, task->payload_size);
}
