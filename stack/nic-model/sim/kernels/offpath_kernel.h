/*
 * What a kernel for `offpath sim` is written against.
 *
 *     #include <offpath_kernel.h>
 *
 *     void kernel(const struct task *task) {
 *         nic_atomic_add(task->l2, task->payload_size);
 *     }
 *
 * `kernel` runs once for each packet, to its end, on many PUs at once. It is freestanding C for
 * RV32IMA: there is memcpy, memmove, memset and memcmp, but no other library, no floating point and
 * no 64-bit division. Globals are in L2 and shared by all of the tenant's PUs. The stack has 16 KiB.
 *
 * A kernel is stopped, and an event posted, if it outruns its cycle limit, executes an illegal
 * instruction, or touches anything but its packet, stack, globals, segments and host pages.
 */
#ifndef OFFPATH_KERNEL_H
#define OFFPATH_KERNEL_H

/* The same as in <stdint.h>, which not every packaging of clang has for a bare target. */
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __INT32_TYPE__ int32_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;

/* Sizes are in bytes. */
struct task {
    /* From the IP header on, in this PU's L1. It may be changed. */
    void *packet;
    uint32_t packet_size;
    /* What follows the UDP or TCP header. It is aligned to 4 bytes. */
    void *payload;
    uint32_t payload_size;
    /* The tenant's segment in this cluster's L1. Each cluster has its own, which starts as zeros. */
    void *l1;
    uint32_t l1_size;
    /* What the code and globals leave of the tenant's one segment in L2. It starts as zeros. */
    void *l2;
    uint32_t l2_size;
    /* The first range of the tenant's `host_pages`. */
    uint32_t host;
    uint32_t host_size;
    /* The tenant's `argument` in the scenario. */
    uint32_t argument;
    /* The most that one IO command may move, and one send; the calls below see to it. */
    uint32_t fragment;
    uint32_t send_fragment;
};

/* How every generated payload of 16 bytes or more begins. The range is within `host_pages`. */
struct request {
    uint32_t address, address_high;
    uint32_t size, size_high;
};

void kernel(const struct task *task);

/* Optional. It runs once, before the first packet and at no cost, with no packet and no IO. */
void setup(const struct task *task);

void *memcpy(void *to, const void *from, size_t size);
void *memmove(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *left, const void *right, size_t size);

enum nic_command { NIC_WAIT, NIC_HOST_WRITE, NIC_HOST_READ, NIC_SEND, NIC_COPY };

static inline void nic_issue(enum nic_command command, uintptr_t to, uintptr_t from, uint32_t size) {
    register uintptr_t a0 __asm__("a0") = to;
    register uintptr_t a1 __asm__("a1") = from;
    register uint32_t a2 __asm__("a2") = size;
    register uint32_t a7 __asm__("a7") = command;
    __asm__ volatile("ecall" : : "r"(a0), "r"(a1), "r"(a2), "r"(a7) : "memory");
}

/* Returns when all the transfers that this run of the kernel has started have ended. */
static inline void nic_wait(void) {
    register uint32_t a7 __asm__("a7") = NIC_WAIT;
    __asm__ volatile("ecall" : : "r"(a7) : "memory");
}

/* This loop is software fragmentation. In the other modes `fragment` exceeds every size. */
static inline void nic_transfer(const struct task *task, enum nic_command command, uintptr_t to,
                                uintptr_t from, uint32_t size) {
    const uint32_t fragment = command == NIC_SEND ? task->send_fragment : task->fragment;
    for (; size > fragment; to += fragment, from += fragment, size -= fragment) {
        nic_issue(command, to, from, fragment);
        nic_wait();
    }
    nic_issue(command, to, from, size);
}

/* The next four start a transfer, or its last fragment. The packet stays in L1 until all have ended. */

static inline void nic_host_write(const struct task *task, uint32_t to, const void *from,
                                  uint32_t size) {
    nic_transfer(task, NIC_HOST_WRITE, to, (uintptr_t)from, size);
}

static inline void nic_host_read(const struct task *task, void *to, uint32_t from, uint32_t size) {
    nic_transfer(task, NIC_HOST_READ, (uintptr_t)to, from, size);
}

/* Puts exactly these bytes on the egress link. */
static inline void nic_send(const struct task *task, const void *from, uint32_t size) {
    nic_transfer(task, NIC_SEND, 0, (uintptr_t)from, size);
}

/* DMA within the NIC, such as between L2 and the stack. */
static inline void nic_copy(const struct task *task, void *to, const void *from, uint32_t size) {
    nic_transfer(task, NIC_COPY, (uintptr_t)to, (uintptr_t)from, size);
}

/* Adds to an aligned 32-bit word, and returns what it held. The other __atomic builtins work too. */
static inline uint32_t nic_atomic_add(void *word, uint32_t amount) {
    return __atomic_fetch_add((uint32_t *)word, amount, __ATOMIC_RELAXED);
}

#endif
