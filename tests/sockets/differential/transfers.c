/* Every call that moves bytes. The first argument is the descriptor, and the second any flags. */
#include "puppet.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

/* What _FORTIFY_SOURCE turns the plain calls into. */
ssize_t read_chk(int from, void *data, size_t size, size_t room) __asm__("__read_chk");
ssize_t recv_chk(int from, void *data, size_t size, size_t room, int flags) __asm__("__recv_chk");
ssize_t recvfrom_chk(int from, void *data, size_t size, size_t room, int flags, void *address,
                     socklen_t *length) __asm__("__recvfrom_chk");

enum { PIECES = 4 };

struct vector {
    struct iovec piece[PIECES];
};

/* Uneven pieces, one of them empty. */
static struct vector cut(char *data, size_t size) {
    const size_t first = size / 4;
    const size_t second = size / 3;
    return (struct vector){{
        {data, first},
        {NULL, 0},
        {data + first, second},
        {data + first + second, size - first - second},
    }};
}

static long by_vector(const struct call *call, ssize_t (*move)(int, const struct iovec *, int)) {
    const struct vector vector = cut(call->data, call->size);
    return move(call->arg[0], vector.piece, PIECES);
}

static long make_sendmsg(const struct call *call) {
    struct vector vector = cut(call->data, call->size);
    const struct msghdr message = {.msg_iov = vector.piece, .msg_iovlen = PIECES};
    return sendmsg(call->arg[0], &message, call->arg[1]);
}

/* TCP gives no address, no control data and no flags. Anything else is reported as an error. */
static long make_recvmsg(const struct call *call) {
    struct vector vector = cut(call->data, call->size);
    struct sockaddr_storage address;
    struct cmsghdr control;
    struct msghdr message = {
        .msg_name = &address,
        .msg_namelen = sizeof address,
        .msg_iov = vector.piece,
        .msg_iovlen = PIECES,
        .msg_control = &control,
        .msg_controllen = sizeof control,
        .msg_flags = MSG_TRUNC,
    };
    const long got = recvmsg(call->arg[0], &message, call->arg[1]);
    return got > 0 && (message.msg_namelen || message.msg_controllen || message.msg_flags) ? -1
                                                                                           : got;
}

static long make_sendmmsg(const struct call *call) {
    struct vector vector = cut(call->data, call->size);
    struct mmsghdr message = {.msg_hdr = {.msg_iov = vector.piece, .msg_iovlen = PIECES}};
    return sendmmsg(call->arg[0], &message, 1, call->arg[1]) == 1 ? (long)message.msg_len : -1;
}

static long make_recvmmsg(const struct call *call) {
    struct vector vector = cut(call->data, call->size);
    struct mmsghdr message = {.msg_hdr = {.msg_iov = vector.piece, .msg_iovlen = PIECES}};
    const int got = recvmmsg(call->arg[0], &message, 1, call->arg[1], NULL);
    return got == 1 ? (long)message.msg_len : -1;
}

#define SENDER (&(struct sockaddr){0}), (&(socklen_t){sizeof(struct sockaddr)})

VERB(write, write(arg[0], data, size))
VERB(writev, by_vector(call, writev))
VERB(send, send(arg[0], data, size, arg[1]))
VERB(sendto, sendto(arg[0], data, size, arg[1], NULL, 0))
VERB(read, read(arg[0], data, size))
VERB(readv, by_vector(call, readv))
VERB(recv, recv(arg[0], data, size, arg[1]))
VERB(recvfrom, recvfrom(arg[0], data, size, arg[1], SENDER))
VERB(read_chk, read_chk(arg[0], data, size, size))
VERB(recv_chk, recv_chk(arg[0], data, size, size, arg[1]))
VERB(recvfrom_chk, recvfrom_chk(arg[0], data, size, size, arg[1], SENDER))
/* These take where to, where from and how much. For a file, the data is its offset if any. */
VERB(sendfile, sendfile(arg[0], arg[1], size ? data : NULL, (size_t)arg[2]))
VERB(sendfile64, sendfile64(arg[0], arg[1], size ? data : NULL, (size_t)arg[2]))
VERB(splice, splice(arg[1], NULL, arg[0], NULL, (size_t)arg[2], (unsigned)arg[3]))

const struct verb transfer_verbs[] = {
    ENTRY(write),    ENTRY(writev),     ENTRY(send),     ENTRY(sendto),   ENTRY(sendmsg),
    ENTRY(sendmmsg), ENTRY(read),       ENTRY(readv),    ENTRY(recv),     ENTRY(recvfrom),
    ENTRY(recvmsg),  ENTRY(recvmmsg),   ENTRY(read_chk), ENTRY(recv_chk), ENTRY(recvfrom_chk),
    ENTRY(sendfile), ENTRY(sendfile64), ENTRY(splice),   {0},
};
