// Keys to a host's memory, which Soft-RoCE knows nothing of: each request is checked and
// translated.
#include "card.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#define FIRST_INDEX 0xa00000u
#define MOST 4096
// Soft-RoCE fails such a request with a protection error, as a card does.
#define NO_KEY 0xdead00u

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct import *imports[MOST];
static unsigned import_count;
static struct registration {
    struct ibv_mr *region;
    int access;
} registrations[MOST];
static struct ibv_context_ops soft;

static void translate(struct ibv_sge *parts, int count, struct ibv_pd *domain, bool is_inline) {
    for (struct ibv_sge *part = parts; part < parts + count; part++) {
        unsigned index = (part->lkey >> 8) - FIRST_INDEX;
        if (index >= import_count) {
            continue;
        }
        struct import *import = imports[index];
        require(import && part->lkey == import->key, "the key is wrong, or has been destroyed");
        require(import->region->pd == domain, "the key is another protection domain's");
        require(!is_inline, "the processor cannot read the host's memory");
        uint64_t offset = part->addr - import->record.address;
        require(offset <= import->record.len && part->length <= import->record.len - offset,
                "the range must lie in what the host exported");
        part->addr = (uintptr_t)import->bytes + offset;
        part->lkey = is_revoked(import) ? NO_KEY : import->region->lkey;
    }
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    for (int error; request; request = request->next) {
        struct ibv_sge parts[request->num_sge + 1];
        struct ibv_send_wr one = *request;
        one.next = NULL;
        one.sg_list = memcpy(parts, request->sg_list, one.num_sge * sizeof *parts);
        translate(parts, one.num_sge, pair->pd, one.send_flags & IBV_SEND_INLINE);
        if ((error = soft.post_send(pair, &one, bad))) {
            return *bad = request, error;
        }
    }
    return 0;
}

static int post_receive(struct ibv_srq *queue, struct ibv_recv_wr *request,
                        struct ibv_recv_wr **bad) {
    for (int error; request; request = request->next) {
        struct ibv_sge parts[request->num_sge + 1];
        struct ibv_recv_wr one = *request;
        one.next = NULL;
        one.sg_list = memcpy(parts, request->sg_list, one.num_sge * sizeof *parts);
        translate(parts, one.num_sge, queue->pd, false);
        if ((error = soft.post_srq_recv(queue, &one, bad))) {
            return *bad = request, error;
        }
    }
    return 0;
}

void give_key(struct import *import, struct ibv_pd *domain) {
    import->region = ibv_reg_mr(domain, import->bytes, import->record.len, IBV_ACCESS_LOCAL_WRITE);
    pthread_mutex_lock(&lock);
    require(import->region && import_count < MOST, "cannot register the host's memory");
    import->key = (FIRST_INDEX + import_count) << 8;
    imports[import_count++] = import;
    struct ibv_context_ops *operations = &domain->context->ops;
    if (operations->post_send != post_send) {
        soft = *operations;
    }
    operations->post_send = post_send;
    operations->post_srq_recv = post_receive;
    pthread_mutex_unlock(&lock);
}

void release_import(struct import *import) {
    if (import->region) {
        imports[(import->key >> 8) - FIRST_INDEX] = NULL;
        ibv_dereg_mr(import->region);
    }
    munmap(import->bytes, import->record.len);
    close(import->record_fd);
}

static void *original(const char *name) {
    return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
}

static struct registration *place_of(const struct ibv_mr *region) {
    struct registration *it = registrations;
    while (it < registrations + MOST - 1 && it->region != region) {
        it++;
    }
    return it;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd * domain, void *start, size_t len, int access) {
    struct ibv_mr *(*real)(struct ibv_pd *, void *, size_t, int) = original("ibv_reg_mr");
    struct ibv_mr *region = real(domain, start, len, access);
    pthread_mutex_lock(&lock);
    *place_of(NULL) = (struct registration){region, access};
    pthread_mutex_unlock(&lock);
    return region;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    pthread_mutex_lock(&lock);
    place_of(region)->region = NULL;
    pthread_mutex_unlock(&lock);
    return ((int (*)(struct ibv_mr *))original("ibv_dereg_mr"))(region);
}

struct ibv_mr *find_region(uint32_t key, int *access) {
    struct ibv_mr *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct registration *it = registrations; it < registrations + MOST; it++) {
        if (it->region && it->region->lkey == key) {
            found = it->region, *access = it->access;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}
