/*
 * relay FROM TO: passes each connection at FROM on to TO. Each is the absolute
 * path of a Unix socket, or a TCP port of localhost.
 *
 * It stands for Molecule's shim. A thread for each direction blocks in read,
 * which is the quickest that a relay can be without polling.
 */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { CHUNK = 1 << 16, DECIMAL = 10 };

struct direction {
  int from, to;
};

static int need(int result, const char *what) {
  if (result < 0) {
    perror(what);
    exit(EXIT_FAILURE);
  }
  return result;
}

static void *pump(void *argument) {
  const struct direction way = *(struct direction *)argument;
  char chunk[CHUNK];
  ssize_t size = 0;
  free(argument);
  while ((size = read(way.from, chunk, sizeof chunk)) > 0 &&
         send(way.to, chunk, (size_t)size, MSG_NOSIGNAL) == size) {
  }
  shutdown(way.to, SHUT_WR);
  return NULL;
}

static void start(int from, int to) {
  struct direction *way = malloc(sizeof *way);
  pthread_t thread;
  if (!way) {
    abort();
  }
  *way = (struct direction){from, to};
  if (pthread_create(&thread, NULL, pump, way) != 0) {
    abort();
  }
  pthread_detach(thread);
}

struct address {
  union {
    struct sockaddr any;
    struct sockaddr_un path;
    struct sockaddr_in port;
  };
  socklen_t size;
};

static struct address address_of(const char *word) {
  struct address address = {.path.sun_family = AF_UNIX,
                            .size = sizeof address.path};
  if (word[0] == '/') {
    (void)snprintf(address.path.sun_path, sizeof address.path.sun_path, "%s",
                   word);
    return address;
  }
  address.port.sin_family = AF_INET;
  address.port.sin_port = htons((uint16_t)strtol(word, NULL, DECIMAL));
  address.port.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.size = sizeof address.port;
  return address;
}

/* A listener's connections inherit its option. */
static int socket_for(const struct address *address) {
  const int made =
      need(socket(address->any.sa_family, SOCK_STREAM, 0), "socket");
  if (address->any.sa_family == AF_INET) {
    need(setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)),
         "setsockopt");
  }
  return made;
}

int main(int count, char **words) {
  if (count != 3) {
    (void)fputs("usage: relay FROM TO\n", stderr);
    return 2;
  }
  const struct address from = address_of(words[1]);
  const struct address to = address_of(words[2]);
  const int listener = socket_for(&from);
  need(bind(listener, &from.any, from.size), "bind");
  need(listen(listener, SOMAXCONN), "listen");
  puts("ready");
  (void)fflush(stdout);
  for (;;) {
    const int caller = need(accept(listener, NULL, NULL), "accept");
    const int callee = socket_for(&to);
    need(connect(callee, &to.any, to.size), "connect");
    start(caller, callee);
    start(callee, caller);
  }
}
