/* Ways to use a descriptor that go round libc's `read`, `write` and `poll`. */
#include "puppet.h"

#include <aio.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { KILO = 1000, REGISTERS = 5, MOST_RULES = 64 };
static const double A_FRACTION = 1.5;

/* Without libc, so that no preloaded library can see it. */
static long unseen(long number, const long arg[REGISTERS]) {
#if defined(__x86_64__)
    register long fourth __asm__("r10") = arg[3];
    register long fifth __asm__("r8") = arg[4];
    long result = number;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(arg[0]), "S"(arg[1]), "d"(arg[2]), "r"(fourth), "r"(fifth)
                     : "rcx", "r11", "memory");
#elif defined(__aarch64__)
    register long result __asm__("x0") = arg[0];
    register long second __asm__("x1") = arg[1];
    register long third __asm__("x2") = arg[2];
    register long fourth __asm__("x3") = arg[3];
    register long fifth __asm__("x4") = arg[4];
    register long call __asm__("x8") = number;
    __asm__ volatile("svc 0"
                     : "+r"(result)
                     : "r"(second), "r"(third), "r"(fourth), "r"(fifth), "r"(call)
                     : "memory");
#else
#error "add this architecture's system call instruction"
#endif
    errno = result < 0 ? (int)-result : errno;
    return result < 0 ? -1 : result;
}

#define UNSEEN(number, ...) unseen(number, (long[REGISTERS]){__VA_ARGS__})

/* Each descriptor keeps its stream, as closing that would close the descriptor. */
static FILE *stream_of(int descriptor, const char *mode) {
    static FILE *streams[KILO][2];
    FILE **stream = descriptor == STDOUT_FILENO ? &stdout : &streams[descriptor][*mode == 'w'];
    if (!*stream) {
        *stream = fdopen(descriptor, mode);
        (void)setvbuf(*stream, NULL, _IONBF, 0);
    }
    return *stream;
}

static long make_fwrite(const struct call *call) {
    FILE *stream = stream_of(call->arg[0], "w");
    const size_t count = fwrite(call->data, 1, call->size, stream);
    return fflush(stream) == 0 ? (long)count : -1;
}

static long awaited(int (*begin)(struct aiocb *), const struct call *call) {
    struct aiocb request = {
        .aio_fildes = call->arg[0], .aio_buf = call->data, .aio_nbytes = call->size};
    begin(&request);
    aio_suspend(&(const struct aiocb *){&request}, 1, NULL);
    return aio_return(&request);
}

/* The descriptor in the control data of one byte. */
static long make_pass(const struct call *call) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    int passed = call->arg[1];
    if (passed < 0) {
        if (recvmsg(call->arg[0], &message, 0) < 0) {
            return -1;
        }
        memcpy(&passed, CMSG_DATA(header), sizeof passed);
        return passed;
    }
    *header = (struct cmsghdr){CMSG_LEN(sizeof passed), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &passed, sizeof passed);
    return sendmsg(call->arg[0], &message, 0);
}

/* From here on, all system calls kill the process but a puppet's own, and those of the heap. */
static long make_confine(const struct call *call) {
    static const unsigned allowed[] = {SYS_read,   SYS_write, SYS_close,     SYS_brk,
                                       SYS_munmap, SYS_mmap,  SYS_exit_group};
    enum { ALLOWED = sizeof allowed / sizeof *allowed };
    struct sock_filter rules[MOST_RULES] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    for (unsigned index = 0; index < ALLOWED; index++) {
        rules[1 + index] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, allowed[index],
                                                        ALLOWED - index, 0);
    }
    rules[1 + ALLOWED] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
    rules[2 + ALLOWED] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    const struct sock_fprog filter = {3 + ALLOWED, rules};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    switch (call->arg[0]) {
    case 0:
        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    case 1:
        return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter);
    default:
        return UNSEEN(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)&filter);
    }
}

#define WHOLE (&(struct iovec){data, size})
#define POLLED (long)data, (long)(size / sizeof(struct pollfd))
#define SPAN (long)&(struct timespec){arg[0] / KILO, (long)(arg[0] % KILO) * KILO * KILO}

VERB(close_unseen, UNSEEN(SYS_close, arg[0]))
VERB(write_unseen, UNSEEN(SYS_write, arg[0], (long)data, (long)size))
VERB(read_unseen, UNSEEN(SYS_read, arg[0], (long)data, (long)size))
VERB(poll_unseen, UNSEEN(SYS_ppoll, POLLED, SPAN))
VERB(write_by_number, syscall(SYS_write, arg[0], data, size))
VERB(read_by_number, syscall(SYS_read, arg[0], data, size))
VERB(poll_by_number, syscall(SYS_ppoll, POLLED, SPAN, NULL, 0))
VERB(fread, (long)fread(data, 1, size, stream_of(arg[0], "r")))
/* The fraction shows that arguments in every kind of register arrive. */
VERB(dprintf, dprintf(arg[0], "%.*s%.1f", (int)size - 3, (char *)data, A_FRACTION))
VERB(pwritev2, pwritev2(arg[0], WHOLE, 1, -1, 0))
VERB(preadv2, preadv2(arg[0], WHOLE, 1, -1, 0))
VERB(aio_write, awaited(aio_write, call))
VERB(aio_read, awaited(aio_read, call))

const struct verb bypass_verbs[] = {
    ENTRY(close_unseen),    ENTRY(write_unseen),   ENTRY(read_unseen),    ENTRY(poll_unseen),
    ENTRY(write_by_number), ENTRY(read_by_number), ENTRY(poll_by_number), ENTRY(fwrite),
    ENTRY(fread),           ENTRY(dprintf),        ENTRY(pwritev2),       ENTRY(preadv2),
    ENTRY(aio_write),       ENTRY(aio_read),       ENTRY(pass),           ENTRY(confine),
    {0},
};
