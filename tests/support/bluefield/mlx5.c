// libmlx5's direct verbs, and the firmware's commands for alias keys. The layouts are those of
// UCX's ib_mlx5_ifc.h, read here as whole big-endian words.
#include "card.h"

#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>

enum { QUERY_HCA_CAP = 0x100, CREATE_MKEY = 0x200, CREATE_OBJECT = 0xa00, ALLOW_ACCESS = 0xb16 };
enum { MKEY = 0xff01, BAD_PARAMETER = 3 };

struct mlx5dv_devx_obj {
    struct object object;
    // An indirect key's.
    uint32_t region_key;
    int record_fd;
    struct record *record;
    // An alias's.
    struct import import;
};

static struct ibv_pd *domains[1024];
static _Atomic unsigned domain_count;
// By their records' descriptors, which are their indices.
static struct mlx5dv_devx_obj *keys[4096];

static uint32_t word(const void *box, size_t byte) {
    return be32toh(((uint32_t *)box)[byte / 4]);
}
static uint64_t wide(const void *box, size_t byte) {
    return (uint64_t)word(box, byte) << 32 | word(box, byte + 4);
}
static void put(void *box, size_t byte, uint32_t value) {
    ((uint32_t *)box)[byte / 4] = htobe32(value);
}

static int refuse(void *out) {
    put(out, 0, BAD_PARAMETER << 24);
    put(out, 4, 0xbad);
    return errno = EREMOTEIO;
}

static struct ibv_pd *domain_of(struct ibv_context *context, uint32_t number) {
    require(number && number <= domain_count && domains[number]->context == context,
            "the protection domain must be this context's");
    return domains[number];
}

bool mlx5dv_is_supported(struct ibv_device *device) {
    return device;
}

int mlx5dv_init_obj(struct mlx5dv_obj *asked, uint64_t kinds) {
    require(kinds == MLX5DV_OBJ_PD, "the stand-in knows only protection domains");
    unsigned number = ++domain_count;
    domains[number] = asked->pd.in;
    asked->pd.out->pdn = number;
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    (void)domain, (void)wanted;
    misuse(__func__, "libmlx5 would copy short receives with memcpy, to any address");
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted,
                                struct mlx5dv_qp_init_attr *own) {
    require(wanted->comp_mask == IBV_QP_INIT_ATTR_PD && wanted->pd->context == context,
            "it needs a protection domain of this context");
    require(own->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS &&
                own->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            "libmlx5 would copy short receives with memcpy, to any address");
    __typeof__(ibv_create_qp) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_create_qp");
    return real(wanted->pd, (struct ibv_qp_init_attr *)wanted);
}

int mlx5dv_devx_general_cmd(struct ibv_context *context, const void *in, size_t in_len, void *out,
                            size_t out_len) {
    require(context && in_len >= 16 && out_len >= 16, "a mailbox is too short");
    memset(out, 0, out_len);
    if (word(in, 0) == QUERY_HCA_CAP << 16) {
        require(out_len == 16 + 4096, "the answer needs room for a page of capabilities");
        require(word(in, 4) == 1 || word(in, 4) == 0x41, "it must ask for current, general ones");
        require(getpid() < 1 << 16, "the stand-in numbers functions by their processes");
        if (word(in, 4) == 1) {
            put(out, 16 + 4, getpid());
        } else if (getenv("CARD_ALIAS_KEYS")) {
            put(out, 16 + 0x1c, 0x100), put(out, 16 + 0x24, 4);
        }
        return 0;
    }
    require(word(in, 0) == (uint32_t)ALLOW_ACCESS << 16 && in_len == 64, "an unknown command");
    uint32_t index = word(in, 0x14);
    if (!getenv("CARD_ALIAS_KEYS") || word(in, 0x10) != MKEY || index >= 4096 || !keys[index]) {
        return refuse(out);
    }
    memcpy(keys[index]->record->secret, (char *)in + 32, 32);
    keys[index]->record->is_allowed = true;
    return 0;
}

static struct mlx5dv_devx_obj *create_key(struct ibv_context *context, const char *in, size_t len,
                                          void *out) {
    const char *key = in + 16;
    const char *entries = in + 0x110;
    uint64_t count = word(in, 0x60);
    uint64_t start = wide(key, 16);
    uint64_t size = wide(key, 24);
    uint64_t each = 1ULL << (word(key, 0x38) & 31);
    require(is_side("host"), "only the host exports");
    require(count && len == 0x110 + 16 * count && word(key, 0x34) == count,
            "the entries are miscounted");
    require(word(key, 0) == 0x3f00, "it must have fixed-size entries, and allow reads and writes");
    require(word(key, 4) == 0xffffff00, "it must serve any queue pair, with a tag of zero");
    require(start % each == 0 && size % 8 == 0 && size + getpagesize() <= count * each,
            "the range must be aligned, and the entries cover a page more");
    int access;
    struct ibv_mr *region = find_region(word(entries, 4), &access);
    require(region && region->pd == domain_of(context, word(key, 12)),
            "the entries' key is unknown");
    require(access & IBV_ACCESS_LOCAL_WRITE, "the registration must be writable");
    for (uint64_t n = 0; n < count; n++) {
        require(word(entries, 16 * n + 4) == region->lkey &&
                    wide(entries, 16 * n + 8) == start + n * each,
                "the entries must keep each address as it is");
    }
    uint64_t address = (uintptr_t)region->addr;
    require(start <= address && address + region->length <= start + size,
            "it must cover the region");

    struct mlx5dv_devx_obj *made = make("key", sizeof *made);
    made->region_key = region->lkey;
    made->record_fd = export_memory(address, region->length, &made->record);
    keys[made->record_fd] = made;
    put(out, 8, made->record_fd);
    return made;
}

static struct mlx5dv_devx_obj *create_alias(struct ibv_context *context, const char *in,
                                            void *out) {
    const char *alias = in + 16;
    require(is_side("dpu"), "only the DPU imports");
    require(word(in, 4) == MKEY && word(in, 12) == 1U << 31, "it must be the alias of a key");
    struct ibv_pd *domain = domain_of(context, word(alias, 48));
    struct import found = {0};
    if (!getenv("CARD_ALIAS_KEYS") ||
        !import_memory(&found, (int)(word(alias, 0) >> 16), (int)word(alias, 4)) ||
        !found.record.is_allowed || memcmp(found.record.secret, alias + 16, 32) != 0) {
        return refuse(out), NULL;
    }
    struct mlx5dv_devx_obj *made = make("key", sizeof *made);
    made->import = found;
    give_key(&made->import, domain);
    put(out, 8, made->import.key >> 8);
    note("alias key");
    return made;
}

struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in,
                                               size_t in_len, void *out, size_t out_len) {
    memset(out, 0, out_len);
    if (word(in, 0) == CREATE_MKEY << 16 && in_len > 0x110 && out_len == 16) {
        return create_key(context, in, in_len, out);
    }
    require(word(in, 0) == CREATE_OBJECT << 16 && in_len == 80 && out_len == 80,
            "an unknown command");
    return create_alias(context, in, out);
}

int mlx5dv_devx_obj_destroy(struct mlx5dv_devx_obj *key) {
    use(key, "key");
    if (key->record) {
        int access;
        require(find_region(key->region_key, &access),
                "the registration must outlive its indirect key");
        keys[key->record_fd] = NULL;
        close(key->record->memory_fd);
        close(key->record_fd);
    } else {
        release_import(&key->import);
    }
    destroy(key);
    return 0;
}
