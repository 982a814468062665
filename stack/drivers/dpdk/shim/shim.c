/* The part of DPDK that Offpath uses, behind an ABI that does not change with
 * DPDK's.
 *
 * Much of DPDK is inline functions over structures that differ from release to
 * release, so this file is compiled against the installed headers, and
 * `offpath-dpdk` loads it at run time. One thread makes all calls, but each
 * queue after a device's first may have a thread of its own. */

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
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
#include <rte_flow.h>
#include <rte_interrupts.h>
#include <rte_lcore.h>
#include <rte_mbuf.h>

enum {
  BURST = 32,
  DESCRIPTORS = 1024,
  /* Both rings full, and the cache and a burst each way beside them. */
  BUFFERS = 4095,
  CACHE = 256,
  MESSAGE = 512,
  MOST_QUEUES = 64,
};

/* Raised with every change to a signature below. */
const uint32_t offpath_dpdk_abi = 2;

struct frame {
  uint8_t *data;
  size_t length;
};

struct device {
  uint16_t id, queues;
  atomic_int users;
  struct rte_mempool *pools[MOST_QUEUES];
};

/* One queue each way. */
struct port {
  struct device *device;
  uint16_t id, queue;
  struct rte_mempool *pool;
  /* Lent to the caller. */
  struct rte_mbuf *received[BURST];
  uint16_t received_count;
  /* Not yet taken by the driver. */
  struct rte_mbuf *outgoing[BURST];
  uint16_t outgoing_count;
};

static char message[MESSAGE];

/* Functions that can fail return why, or NULL. The text lasts until the next
 * call. */
static const char *failed(const char *what, int code) {
  (void)snprintf(message, sizeof message, "cannot %s: %s", what,
                 rte_strerror(abs(code)));
  return message;
}

/* Loads librte_NAME from the folder and release of the librte_eal that is in
 * use. */
const char *offpath_dpdk_load(const char *name) {
  static const char eal[] = "librte_eal.so";
  Dl_info found;
  const char *place = dladdr((void *)rte_eal_init, &found)
                          ? strstr(found.dli_fname, eal)
                          : NULL;
  if (!place) {
    return failed("find librte_eal", ENOENT);
  }
  (void)snprintf(message, sizeof message, "%.*slibrte_%s.so%s",
                 (int)(place - found.dli_fname), found.dli_fname, name,
                 place + strlen(eal));
  return dlopen(message, RTLD_NOW | RTLD_GLOBAL) ? NULL : dlerror();
}

const char *offpath_dpdk_start(int argc, char **argv) {
  return rte_eal_init(argc, argv) < 0 ? failed("start DPDK", rte_errno) : NULL;
}

/* No device is probed unasked, so the new port is the first that is not open
 * yet. DPDK's own search by name does not cover the auxiliary bus, which has
 * the subfunctions. */
static const char *probe(struct device *device, const char *name) {
  static bool is_open[RTE_MAX_ETHPORTS];
  if (rte_dev_probe(name) < 0) {
    return "DPDK finds no such device, or its driver refuses it; check its "
           "name and access";
  }
  const char *error = "it has no Ethernet port";
  uint16_t id = 0;
  RTE_ETH_FOREACH_DEV(id) {
    if (!is_open[id] && error) {
      device->id = id;
      error = NULL;
    }
    is_open[id] = true;
  }
  return error;
}

static int add_queue(struct device *device, uint16_t queue) {
  const int node = SOCKET_ID_ANY;
  char name[RTE_MEMPOOL_NAMESIZE];
  (void)snprintf(name, sizeof name, "offpath%u-%u", device->id, queue);
  struct rte_mempool *pool = device->pools[queue] = rte_pktmbuf_pool_create(
      name, BUFFERS, CACHE, 0, RTE_MBUF_DEFAULT_BUF_SIZE, node);
  uint16_t rx = DESCRIPTORS;
  uint16_t tx = DESCRIPTORS;
  int code =
      pool ? rte_eth_dev_adjust_nb_rx_tx_desc(device->id, &rx, &tx) : rte_errno;
  code = code ? code
              : rte_eth_rx_queue_setup(device->id, queue, rx, node, NULL, pool);
  return code ? code
              : rte_eth_tx_queue_setup(device->id, queue, tx, node, NULL);
}

static const char *start(struct device *device, bool is_promiscuous,
                         bool is_isolated) {
  struct rte_flow_error error;
  struct rte_eth_dev_info about;
  struct rte_eth_conf wanted = {0};
  int code = is_isolated ? rte_flow_isolate(device->id, 1, &error) : 0;
  if (code) {
    return failed("leave the kernel its traffic", code);
  }
  code = rte_eth_dev_info_get(device->id, &about);
  /* A packet socket has no RSS. There the kernel deals frames out by the same
   * addresses. */
  if (!code && device->queues > 1 && about.flow_type_rss_offloads) {
    wanted.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    wanted.rx_adv_conf.rss_conf.rss_hf =
        (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP) & about.flow_type_rss_offloads;
  }
  code = code ? code
              : rte_eth_dev_configure(device->id, device->queues,
                                      device->queues, &wanted);
  for (uint16_t queue = 0; !code && queue < device->queues; queue++) {
    code = add_queue(device, queue);
  }
  if (code) {
    return failed("configure it", code);
  }
  code = is_promiscuous ? rte_eth_promiscuous_enable(device->id) : 0;
  if (code && code != -ENOTSUP) {
    return failed("make it promiscuous", code);
  }
  code = rte_eth_dev_start(device->id);
  return code ? failed("start it", code) : NULL;
}

/* The device closes with its last queue. */
void offpath_dpdk_close(struct port *port) {
  struct device *device = port->device;
  rte_pktmbuf_free_bulk(port->received, port->received_count);
  rte_pktmbuf_free_bulk(port->outgoing, port->outgoing_count);
  free(port);
  if (--device->users == 0) {
    (void)rte_eth_dev_stop(device->id);
    (void)rte_eth_dev_close(device->id);
    for (uint16_t queue = 0; queue < device->queues; queue++) {
      rte_mempool_free(device->pools[queue]);
    }
    free(device);
  }
}

/* Gives a port for each of `queues`. An isolated device takes only what
 * `offpath_dpdk_steer` names. */
const char *offpath_dpdk_open(const char *name, bool is_promiscuous,
                              bool is_isolated, uint16_t queues,
                              struct port *opened[],
                              uint8_t mac[RTE_ETHER_ADDR_LEN]) {
  if (queues < 1 || queues > MOST_QUEUES) {
    return failed("have that many queues", EINVAL);
  }
  struct device *device = calloc(1, sizeof *device);
  const char *error =
      device ? probe(device, name) : failed("allocate a port", ENOMEM);
  if (error) {
    free(device);
    return error;
  }
  device->users = device->queues = queues;
  error = start(device, is_promiscuous, is_isolated);
  struct rte_ether_addr address = {0};
  (void)rte_eth_macaddr_get(device->id, &address);
  memcpy(mac, address.addr_bytes, RTE_ETHER_ADDR_LEN);
  for (uint16_t queue = 0; queue < queues; queue++) {
    if (!(opened[queue] = malloc(sizeof(struct port)))) {
      abort();
    }
    *opened[queue] = (struct port){.device = device,
                                   .id = device->id,
                                   .queue = queue,
                                   .pool = device->pools[queue]};
  }
  for (uint16_t queue = 0; error && queue < queues; queue++) {
    offpath_dpdk_close(opened[queue]);
  }
  return error;
}

/* Spreads the datagrams for one address and UDP port over the queues, until
 * `offpath_dpdk_unsteer`. */
const char *offpath_dpdk_steer(struct port *port, uint32_t address,
                               uint16_t udp_port, struct rte_flow **rule) {
  uint16_t queues[MOST_QUEUES];
  for (uint16_t queue = 0; queue < port->device->queues; queue++) {
    queues[queue] = queue;
  }
  const struct rte_flow_item_ipv4 ip = {.hdr.dst_addr =
                                            rte_cpu_to_be_32(address)};
  const struct rte_flow_item_ipv4 ip_mask = {.hdr.dst_addr = UINT32_MAX};
  const struct rte_flow_item_udp udp = {.hdr.dst_port =
                                            rte_cpu_to_be_16(udp_port)};
  const struct rte_flow_item_udp udp_mask = {.hdr.dst_port = UINT16_MAX};
  const struct rte_flow_item pattern[] = {
      {.type = RTE_FLOW_ITEM_TYPE_ETH},
      {.type = RTE_FLOW_ITEM_TYPE_IPV4, .spec = &ip, .mask = &ip_mask},
      {.type = RTE_FLOW_ITEM_TYPE_UDP, .spec = &udp, .mask = &udp_mask},
      {.type = RTE_FLOW_ITEM_TYPE_END},
  };
  const struct rte_flow_action_rss spread = {.types =
                                                 RTE_ETH_RSS_NONFRAG_IPV4_UDP,
                                             .queue_num = port->device->queues,
                                             .queue = queues};
  const struct rte_flow_action actions[] = {
      {.type = RTE_FLOW_ACTION_TYPE_RSS, .conf = &spread},
      {.type = RTE_FLOW_ACTION_TYPE_END},
  };
  struct rte_flow_error error;
  *rule = rte_flow_create(port->id, &(struct rte_flow_attr){.ingress = 1},
                          pattern, actions, &error);
  return *rule ? NULL : failed("steer a UDP port to it", rte_errno);
}

void offpath_dpdk_unsteer(struct port *port, struct rte_flow *rule) {
  struct rte_flow_error error;
  (void)rte_flow_destroy(port->id, rule, &error);
}

bool offpath_dpdk_is_up(const struct port *port) {
  struct rte_eth_link link;
  return rte_eth_link_get_nowait(port->id, &link) == 0 &&
         link.link_status == RTE_ETH_LINK_UP;
}

/* One burst, which stays valid until the next. A frame too long for one buffer
 * is left out. */
size_t offpath_dpdk_receive(struct port *port, struct frame frames[BURST]) {
  /* Only a thread that DPDK knows gets a cache of buffers. */
  if (rte_lcore_id() == LCORE_ID_ANY) {
    (void)rte_thread_register();
  }
  rte_pktmbuf_free_bulk(port->received, port->received_count);
  port->received_count =
      rte_eth_rx_burst(port->id, port->queue, port->received, BURST);
  size_t count = 0;
  for (uint16_t i = 0; i < port->received_count; i++) {
    const struct rte_mbuf *buffer = port->received[i];
    if (buffer->nb_segs == 1) {
      frames[count++] =
          (struct frame){rte_pktmbuf_mtod(buffer, uint8_t *), buffer->data_len};
    }
  }
  return count;
}

/* Offers the driver what waits, and keeps what its ring has no room for.
 * Returns how many. */
size_t offpath_dpdk_flush(struct port *port) {
  if (port->outgoing_count) {
    uint16_t sent = rte_eth_tx_burst(port->id, port->queue, port->outgoing,
                                     port->outgoing_count);
    port->outgoing_count -= sent;
    for (uint16_t i = 0; i < port->outgoing_count; i++) {
      port->outgoing[i] = port->outgoing[sent + i];
    }
  }
  return port->outgoing_count;
}

/* Queues a frame, which the caller fills before its next call. NULL if there is
 * no room. */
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

/* When a memif's peer leaves, DPDK's interrupt thread unmaps the rings, even
 * under a burst that is reading them. So that thread is held in a callback, and
 * takes turns with the bursts. */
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
  struct rte_intr_handle *handle =
      rte_intr_instance_alloc(RTE_INTR_INSTANCE_F_PRIVATE);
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
