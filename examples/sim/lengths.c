/* Counts packets by size in L2, and passes every 64th on to the host. */
#include <offpath_kernel.h>

enum { BUCKET_BYTES = 128, BUCKETS = 16, SAMPLE_EVERY = 64 };

static uint32_t seen;

void kernel(const struct task *task) {
    uint32_t *buckets = task->l2;
    const uint32_t bucket = task->packet_size / BUCKET_BYTES;
    nic_atomic_add(&buckets[bucket < BUCKETS ? bucket : BUCKETS - 1], 1);
    if (nic_atomic_add(&seen, 1) % SAMPLE_EVERY == 0) {
        nic_host_write(task, task->host, task->packet, task->packet_size);
    }
}
