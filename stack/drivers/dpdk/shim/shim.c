/* The part of DPDK that Offpath uses, behind an ABI that does not change with DPDK's.
 *
 * Much of DPDK is inline functions over structures that differ from release to release, so this
 * file is compiled against the installed headers, and `offpath-dpdk` loads it at run time.
 * One thread makes all calls. */

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_interrupts.h>
#include <rte_mbuf.h>

enum {
    BURST = 32,
    DESCRIPTORS = 1024,
    /* Both rings full, and the cache and a burst each way beside them. */
    BUFFERS = 4095,
    CACHE = 256,
    MESSAGE = 512,
};

/* Raised with every change to a signature below. */
const uint32_t offpath_dpdk_abi = 1;

struct frame {
    uint8_t *data;
    size_t length;
};

struct port {
    uint16_t id;
    struct rte_mempool *pool;
    /* Lent to the caller. */
    struct rte_mbuf *received[BURST];
    uint16_t received_count;
    /* Not yet taken by the driver. */
    struct rte_mbuf *outgoing[BURST];
    uint16_t outgoing_count;
};

static char message[MESSAGE];

/* Functions that can fail return why, or NULL. The text lasts until the next call. */
static const char *failed(const char *what, int code) {
    (void)snprintf(message, sizeof message, "cannot %s: %s", what, rte_strerror(abs(code)));
    return message;
}

/* Loads librte_NAME from the folder and release of the librte_eal that is in use. */
const char *offpath_dpdk_load(const char *name) {
    static const char eal[] = "librte_eal.so";
    Dl_info found;
    const char *place = dladdr((void *)rte_eal_init, &found) ? strstr(found.dli_fname, eal) : NULL;
    if (!place) {
        return failed("find librte_eal", ENOENT);
    }
    (void)snprintf(message, sizeof message, "%.*slibrte_%s.so%s", (int)(place - found.dli_fname),
                   found.dli_fname, name, place + strlen(eal));
    return dlopen(message, RTLD_NOW | RTLD_GLOBAL) ? NULL : dlerror();
}

const char *offpath_dpdk_start(int argc, char **argv) {
    return rte_eal_init(argc, argv) < 0 ? failed("start DPDK", rte_errno) : NULL;
}

static const char *probe(struct port *port, const char *device) {
    int code = rte_dev_probe(device);
    if (code < 0) {
        return "DPDK finds no such device, or its driver refuses it; check its name and access";
    }
    struct rte_dev_iterator iterator;
    RTE_ETH_FOREACH_MATCHING_DEV(port->id, device, &iterator) {
        rte_eth_iterator_cleanup(&iterator);
        return NULL;
    }
    return "it has no Ethernet port";
}

static const char *start(struct port *port, bool is_promiscuous) {
    const int node = SOCKET_ID_ANY;
    char name[RTE_MEMPOOL_NAMESIZE];
    (void)snprintf(name, sizeof name, "offpath%u", port->id);
    port->pool = rte_pktmbuf_pool_create(name, BUFFERS, CACHE, 0, RTE_MBUF_DEFAULT_BUF_SIZE, node);
    if (!port->pool) {
        return failed("allocate its buffers", rte_errno);
    }
    const struct rte_eth_conf defaults = {0};
    uint16_t rx = DESCRIPTORS;
    uint16_t tx = DESCRIPTORS;
    int code = rte_eth_dev_configure(port->id, 1, 1, &defaults);
    code = code ? code : rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &rx, &tx);
    code = code ? code : rte_eth_rx_queue_setup(port->id, 0, rx, node, NULL, port->pool);
    code = code ? code : rte_eth_tx_queue_setup(port->id, 0, tx, node, NULL);
    if (code) {
        return failed("configure it", code);
    }
    code = is_promiscuous ? rte_eth_promiscuous_enable(port->id) : 0;
    if (code && code != -ENOTSUP) {
        return failed("make it promiscuous", code);
    }
    code = rte_eth_dev_start(port->id);
    return code ? failed("start it", code) : NULL;
}

void offpath_dpdk_close(struct port *port) {
    rte_pktmbuf_free_bulk(port->received, port->received_count);
    rte_pktmbuf_free_bulk(port->outgoing, port->outgoing_count);
    (void)rte_eth_dev_stop(port->id);
    (void)rte_eth_dev_close(port->id);
    rte_mempool_free(port->pool);
    free(port);
}

const char *offpath_dpdk_open(const char *device, bool is_promiscuous, struct port **opened,
                              uint8_t mac[RTE_ETHER_ADDR_LEN]) {
    struct port *port = calloc(1, sizeof *port);
    const char *error = port ? probe(port, device) : failed("allocate a port", ENOMEM);
    if (error) {
        free(port);
        return error;
    }
    error = start(port, is_promiscuous);
    if (error) {
        offpath_dpdk_close(port);
        return error;
    }
    struct rte_ether_addr address = {0};
    (void)rte_eth_macaddr_get(port->id, &address);
    memcpy(mac, address.addr_bytes, RTE_ETHER_ADDR_LEN);
    *opened = port;
    return NULL;
}

bool offpath_dpdk_is_up(const struct port *port) {
    struct rte_eth_link link;
    return rte_eth_link_get_nowait(port->id, &link) == 0 && link.link_status == RTE_ETH_LINK_UP;
}

/* One burst, which stays valid until the next. A frame too long for one buffer is left out. */
size_t offpath_dpdk_receive(struct port *port, struct frame frames[BURST]) {
    rte_pktmbuf_free_bulk(port->received, port->received_count);
    port->received_count = rte_eth_rx_burst(port->id, 0, port->received, BURST);
    size_t count = 0;
    for (uint16_t i = 0; i < port->received_count; i++) {
        const struct rte_mbuf *buffer = port->received[i];
        if (buffer->nb_segs == 1) {
            frames[count++] = (struct frame){rte_pktmbuf_mtod(buffer, uint8_t *), buffer->data_len};
        }
    }
    return count;
}

/* Offers the driver what waits, and keeps what its ring has no room for. Returns how many. */
size_t offpath_dpdk_flush(struct port *port) {
    if (port->outgoing_count) {
        uint16_t sent = rte_eth_tx_burst(port->id, 0, port->outgoing, port->outgoing_count);
        port->outgoing_count -= sent;
        for (uint16_t i = 0; i < port->outgoing_count; i++) {
            port->outgoing[i] = port->outgoing[sent + i];
        }
    }
    return port->outgoing_count;
}

/* Queues a frame, which the caller fills before its next call. NULL if there is no room. */
uint8_t *offpath_dpdk_append(struct port *port, size_t length) {
    if (length > RTE_MBUF_DEFAULT_DATAROOM ||
        (port->outgoing_count == BURST && offpath_dpdk_flush(port) == BURST)) {
        return NULL;
    }
    struct rte_mbuf *buffer = rte_pktmbuf_alloc(port->pool);
    if (!buffer) {
        return NULL;
    }
    buffer->data_len = (uint16_t)length;
    buffer->pkt_len = (uint32_t)length;
    port->outgoing[port->outgoing_count++] = buffer;
    return rte_pktmbuf_mtod(buffer, uint8_t *);
}

/* When a memif's peer leaves, DPDK's interrupt thread unmaps the rings, even under a burst that is
 * reading them. So that thread is held in a callback, and takes turns with the bursts. */
static sem_t is_held;
static sem_t may_go;

static void await(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) {
    }
}

static void hold(void *unused) {
    (void)unused;
    sem_post(&is_held);
    await(&may_go);
}

const char *offpath_dpdk_hold_interrupts(void) {
    sem_init(&is_held, 0, 0);
    sem_init(&may_go, 0, 0);
    /* Never read, so it is among the events of every round. */
    int ready = eventfd(1, EFD_CLOEXEC);
    if (ready < 0) {
        return failed("make an eventfd", errno);
    }
    struct rte_intr_handle *handle = rte_intr_instance_alloc(RTE_INTR_INSTANCE_F_PRIVATE);
    int code = handle ? rte_intr_fd_set(handle, ready) : -ENOMEM;
    code = code ? code : rte_intr_type_set(handle, RTE_INTR_HANDLE_EXT);
    code = code ? code : rte_intr_callback_register(handle, hold, NULL);
    rte_intr_instance_free(handle);
    if (code) {
        return failed("reach DPDK's interrupt thread", code);
    }
    await(&is_held);
    return NULL;
}

/* Lets the held thread handle one round of events. */
void offpath_dpdk_serve_interrupts(void) {
    sem_post(&may_go);
    await(&is_held);
}
