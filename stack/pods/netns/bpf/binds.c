// Sees every bind in the watched network namespaces, and refuses those of barred ports.
//
// It includes no header, so that one clang builds it for every machine. The numbers are those of
// linux/bpf.h, and src/binds.rs sets the sizes of the hash maps.

typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))

enum { REFUSE, ALLOW };
enum { MAP_HASH = 1, MAP_RINGBUF = 27, NO_PREALLOC = 1, PAGE = 4096, EADDRINUSE = 98 };

// The start of `struct bpf_sock`.
struct socket {
    u32 bound_dev_if, family, type, protocol, mark, priority, src_ip4, src_ip6[4], src_port;
};

struct map {
    u32 type, key_size, value_size, max_entries, flags;
};

struct binding {
    u64 namespace;
    u32 protocol, port;
};

// NOLINTBEGIN(performance-no-int-to-ptr): a helper's address is its number.
static void *(*const lookup)(struct map *, const void *key) = (void *)1;
static long (*const update)(struct map *, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const delete)(struct map *, const void *key) = (void *)3;
static u64 (*const socket_cookie)(struct socket *) = (void *)46;
static u64 (*const netns_cookie)(struct socket *) = (void *)122;
static long (*const ringbuf_output)(struct map *, void *data, u64 size, u64 flags) = (void *)130;
static int (*const set_retval)(int) = (void *)187;
// NOLINTEND(performance-no-int-to-ptr)

SECTION("maps") struct map namespaces = {MAP_HASH, sizeof(u64), 1, 1, NO_PREALLOC};
SECTION("maps") struct map barred = {MAP_HASH, sizeof(struct binding), 1, 1, NO_PREALLOC};
// By the socket's cookie. This map is the truth, so a full `changes` loses nothing.
SECTION("maps") struct map bound = {MAP_HASH, sizeof(u64), sizeof(struct binding), 1, NO_PREALLOC};
SECTION("maps") struct map changes = {MAP_RINGBUF, 0, 0, PAGE, 0};

SECTION("license") char licence[] = "Apache-2.0";

static inline __attribute__((always_inline)) int on_bind(struct socket *socket) {
    struct binding binding = {netns_cookie(socket), socket->protocol, socket->src_port};
    if (!lookup(&namespaces, &binding.namespace)) {
        return ALLOW;
    }
    if (lookup(&barred, &binding)) {
        set_retval(-EADDRINUSE);
        return REFUSE;
    }
    u64 cookie = socket_cookie(socket);
    update(&bound, &cookie, &binding, 0);
    ringbuf_output(&changes, &cookie, sizeof cookie, 0);
    return ALLOW;
}

SECTION("cgroup/post_bind4") int offpath_bind4(struct socket *socket) { return on_bind(socket); }
SECTION("cgroup/post_bind6") int offpath_bind6(struct socket *socket) { return on_bind(socket); }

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
