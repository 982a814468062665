/* Saves every register to L1 and restores it, `argument` times: the least that preemption costs. */
#include <offpath_kernel.h>

#define FOR_EACH_REGISTER(instruction)                                                             \
    ".irp n,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
        instruction " x\\n, 4 * \\n(%0)\n.endr\n"

enum { REGISTERS = 32 };

void kernel(const struct task *task) {
    uint32_t frame[REGISTERS];
    for (uint32_t left = task->argument; left > 0; left--) {
        __asm__ volatile(FOR_EACH_REGISTER("sw") FOR_EACH_REGISTER("lw") : : "r"(frame) : "memory");
    }
}
