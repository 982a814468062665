/* Making, setting up, copying and closing descriptors. */
#include "puppet.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LENGTH (&(socklen_t){(socklen_t)size})

VERB(socket, socket(arg[0], arg[1], 0))
VERB(bind, bind(arg[0], data, (socklen_t)size))
VERB(listen, listen(arg[0], SOMAXCONN))
VERB(connect, connect(arg[0], data, (socklen_t)size))
VERB(accept, accept(arg[0], NULL, NULL))
VERB(accept4, accept4(arg[0], data, LENGTH, arg[1]))
VERB(getsockname, getsockname(arg[0], data, LENGTH))
VERB(getpeername, getpeername(arg[0], data, LENGTH))
VERB(setsockopt, setsockopt(arg[0], arg[1], arg[2], data, (socklen_t)size))
VERB(getsockopt, getsockopt(arg[0], arg[1], arg[2], data, LENGTH))
VERB(fcntl, fcntl(arg[0], arg[1], arg[2]))
VERB(fcntl64, fcntl64(arg[0], arg[1], arg[2]))
VERB(ioctl, ioctl(arg[0], (unsigned long)arg[1], data))
VERB(shutdown, shutdown(arg[0], arg[1]))
VERB(dup, dup(arg[0]))
VERB(dup2, dup2(arg[0], arg[1]))
VERB(dup3, dup3(arg[0], arg[1], arg[2]))
VERB(close, close(arg[0]))
VERB(close_range, close_range((unsigned)arg[0], (unsigned)arg[0], 0))
VERB(close_by_number, syscall(SYS_close, arg[0]))
VERB(pipe, pipe(data))
VERB(memfd_create, memfd_create("file", 0))
VERB(lseek, lseek(arg[0], arg[1], arg[2]))

const struct verb descriptor_verbs[] = {
    ENTRY(socket),       ENTRY(bind),        ENTRY(listen),          ENTRY(connect),
    ENTRY(accept),       ENTRY(accept4),     ENTRY(getsockname),     ENTRY(getpeername),
    ENTRY(setsockopt),   ENTRY(getsockopt),  ENTRY(fcntl),           ENTRY(fcntl64),
    ENTRY(ioctl),        ENTRY(shutdown),    ENTRY(dup),             ENTRY(dup2),
    ENTRY(dup3),         ENTRY(close),       ENTRY(close_range),     ENTRY(close_by_number),
    ENTRY(pipe),         ENTRY(memfd_create), ENTRY(lseek),          {0},
};
