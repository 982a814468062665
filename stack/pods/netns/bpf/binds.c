// Sees every bind in the watched network namespaces, and refuses those of
// barred ports.
//
// Each port has a home side, which settles who gets it. A bind on the other
// side leaves a claim, and waits for the daemons to bring the verdict.
//
// It includes no header, so that one clang builds it for every machine. The
// numbers are those of linux/bpf.h, and src/binds.rs sets the sizes of the hash
// maps.

typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))

enum { REFUSE, ALLOW };
enum { NEVER, INSIDE, OUTSIDE };
enum { WAITING, GRANTED, DENIED };
enum { TCP = 6, UDP = 17, MOST_TURNS = 1 << 23, PATIENCE_NS = 100000000 };
enum {
  MAP_HASH = 1,
  MAP_RINGBUF = 27,
  NO_PREALLOC = 1,
  PAGE = 4096,
  EADDRINUSE = 98
};

// The start of `struct bpf_sock`.
struct socket {
  u32 bound_dev_if, family, type, protocol, mark, priority, src_ip4, src_ip6[4],
      src_port;
};

struct map {
  u32 type, key_size, value_size, max_entries, flags;
};

struct binding {
  u64 namespace;
  u32 protocol, port;
};

// Which binds of a namespace must be claimed: none, those inside this range or
// those outside it.
struct terms {
  u32 claims, first, last;
};

struct claim {
  struct binding binding;
  u64 verdict;
};

struct wait {
  u64 cookie, until, verdict;
};

// NOLINTBEGIN(performance-no-int-to-ptr): a helper's address is its number.
static void *(*const lookup)(struct map *, const void *key) = (void *)1;
static long (*const update)(struct map *, const void *key, const void *value,
                            u64 flags) = (void *)2;
static long (*const delete)(struct map *, const void *key) = (void *)3;
static u64 (*const now)(void) = (void *)5;
static u64 (*const socket_cookie)(struct socket *) = (void *)46;
static u64 (*const netns_cookie)(struct socket *) = (void *)122;
static long (*const ringbuf_output)(struct map *, void *data, u64 size,
                                    u64 flags) = (void *)130;
static long (*const loop)(u32 turns, void *step, void *context,
                          u64 flags) = (void *)181;
static int (*const set_retval)(int) = (void *)187;
// NOLINTEND(performance-no-int-to-ptr)

SECTION("maps")
struct map namespaces = {MAP_HASH, sizeof(u64), sizeof(struct terms), 1,
                         NO_PREALLOC};
SECTION("maps")
struct map barred = {MAP_HASH, sizeof(struct binding), 1, 1, NO_PREALLOC};
// By the socket's cookie. This map is the truth, so a full `changes` loses
// nothing.
SECTION("maps")
struct map bound = {MAP_HASH, sizeof(u64), sizeof(struct binding), 1,
                    NO_PREALLOC};
SECTION("maps")
struct map claims = {MAP_HASH, sizeof(u64), sizeof(struct claim), 1,
                     NO_PREALLOC};
SECTION("maps") struct map changes = {MAP_RINGBUF, 0, 0, PAGE, 0};

SECTION("license") char licence[] = "Apache-2.0";

#define INLINE static inline __attribute__((always_inline))

static long is_over(u64 turn, struct wait *wait) {
  (void)turn;
  const struct claim *claim = lookup(&claims, &wait->cookie);
  wait->verdict = claim ? claim->verdict : GRANTED;
  return wait->verdict != WAITING || now() > wait->until;
}

// This hook cannot sleep, so it spins. A bind that gets no verdict in time goes
// ahead.
INLINE int is_denied(u64 cookie, struct binding binding) {
  const struct claim claim = {binding, WAITING};
  struct wait wait = {cookie, now() + PATIENCE_NS, WAITING};
  update(&claims, &cookie, &claim, 0);
  ringbuf_output(&changes, &cookie, sizeof cookie, 0);
  loop(MOST_TURNS, is_over, &wait, 0);
  return wait.verdict == DENIED;
}

INLINE int must_claim(const struct terms *terms, struct binding binding) {
  const int is_inside =
      terms->first <= binding.port && binding.port <= terms->last;
  const int is_shared =
      binding.port && (binding.protocol == TCP || binding.protocol == UDP);
  return is_shared && terms->claims == (is_inside ? INSIDE : OUTSIDE);
}

// It enters the socket and then looks for a bar, whereas the daemon bars a
// claimed port and then looks for a socket. So at least one sees the other.
// Ringing is the barrier between the two steps.
INLINE int enter(u64 cookie, struct binding binding) {
  update(&bound, &cookie, &binding, 0);
  ringbuf_output(&changes, &cookie, sizeof cookie, 0);
  if (lookup(&barred, &binding)) {
    delete(&bound, &cookie);
    return REFUSE;
  }
  return ALLOW;
}

INLINE int on_bind(struct socket *socket) {
  struct binding binding = {netns_cookie(socket), socket->protocol,
                            socket->src_port};
  const struct terms *terms = lookup(&namespaces, &binding.namespace);
  if (!terms) {
    return ALLOW;
  }
  u64 cookie = socket_cookie(socket);
  int outcome = REFUSE;
  if (!lookup(&barred, &binding)) {
    if (!must_claim(terms, binding) || !is_denied(cookie, binding)) {
      outcome = enter(cookie, binding);
    }
    delete(&claims, &cookie);
    ringbuf_output(&changes, &cookie, sizeof cookie, 0);
  }
  if (outcome == REFUSE) {
    set_retval(-EADDRINUSE);
    return REFUSE;
  }
  return ALLOW;
}

SECTION("cgroup/post_bind4") int offpath_bind4(struct socket *socket) {
  return on_bind(socket);
}
SECTION("cgroup/post_bind6") int offpath_bind6(struct socket *socket) {
  return on_bind(socket);
}

SECTION("cgroup/sock_release") int offpath_release(struct socket *socket) {
  u64 namespace = netns_cookie(socket);
  if (!lookup(&namespaces, &namespace)) {
    return ALLOW;
  }
  u64 cookie = socket_cookie(socket);
  if (delete(&bound, &cookie) == 0) {
    ringbuf_output(&changes, &cookie, sizeof cookie, 0);
  }
  return ALLOW;
}
