/* Goes round an empty loop `argument` times. */
#include <offpath_kernel.h>

void kernel(const struct task *task) {
    for (uint32_t left = task->argument; left > 0; left--) {
        __asm__ volatile("");
    }
}
