// Devices and representors. A ConnectX comes first on the host, and the other port on the DPU.
#include "doca.h"

#include <stdio.h>

#define HOST_PCI "0000:81:00.0"
#define DPU_PCI "0000:03:00.0"
#define SOFT_ROCE "rxe0"
#define MOST 8

struct list {
    struct object object;
    struct info *entries[MOST];
    struct info infos[MOST];
    uint32_t count;
};

static bool has_log;

const char *doca_version_runtime(void) {
    return getenv("CARD_DOCA_VERSION") ?: "3.0.0058";
}
const char *doca_error_get_descr(code error) {
    return error == NO_MEMORY ? "no memory" : "refused";
}

code doca_log_backend_create_with_fd_sdk(int fd, void **out) {
    require(fd == STDERR_FILENO && !has_log, "the log goes once to standard error");
    *out = &has_log;
    return OK;
}

code doca_log_backend_set_sdk_level(void *log, uint32_t level) {
    require(log == &has_log && level >= 30 && level <= 70 && level % 10 == 0,
            "errors must be logged");
    has_log = true;
    return OK;
}

static void add(struct list *list, const char *kind, const char *name, const char *pci,
                unsigned jobs, bool is_physical) {
    list->infos[list->count] = (struct info){{.kind = kind}, name, pci, jobs, is_physical, NULL};
    list->entries[list->count] = &list->infos[list->count];
    list->count++;
}

code doca_devinfo_create_list(struct info ***out, uint32_t *count) {
    require(has_log, "the log must be on first");
    struct list *list = make("list", sizeof *list);
    unsigned on_host = is_side("host") ? EXPORTS | DIALS : 0;
    if (on_host) {
        add(list, "info", "mlx5_9", "0000:17:00.0", on_host, true);
    }
    if (is_side("dpu")) {
        if (!on_host) {
            add(list, "info", "mlx5_1", "0000:03:00.1", IMPORTS | COPIES | SERVES, true);
        }
        add(list, "info", "mlx5_0", DPU_PCI, IMPORTS | COPIES | SERVES, true);
    }
    add(list, "info", SOFT_ROCE, on_host ? HOST_PCI : DPU_PCI,
        on_host | (is_side("dpu") ? IMPORTS : 0), on_host);
    *out = list->entries, *count = list->count;
    return OK;
}

code doca_devinfo_rep_create_list(struct device *device, int filter, struct info ***out,
                                  uint32_t *count) {
    use(device, "device");
    require(filter == 2 && device->info.jobs & SERVES,
            "only a DPU's physical function has representors");
    struct list *list = make("list", sizeof *list);
    bool is_first_port = !strcmp(device->info.pci, DPU_PCI);
    add(list, "rep info", "pf0vf0", "0000:81:00.3", 0, false);
    add(list, "rep info", "pf0hpf", is_first_port ? HOST_PCI : "0000:81:00.1", 0, true);
    for (uint32_t n = 0; n < list->count; n++) {
        list->infos[n].parent = device;
    }
    *out = list->entries, *count = list->count;
    return OK;
}

code doca_devinfo_destroy_list(struct info **entries) {
    struct list *list = (void *)((char *)entries - offsetof(struct list, entries));
    use(list, "list");
    for (uint32_t n = 0; n < list->count; n++) {
        list->infos[n].object.is_dead = true;
    }
    destroy(list);
    return OK;
}

code doca_devinfo_rep_destroy_list(struct info **entries) {
    return doca_devinfo_destroy_list(entries);
}

code offers(const struct info *info, enum job job) {
    use(info, "info");
    return info->jobs & job ? OK : NOT_SUPPORTED;
}

#define FLAG(function, job)                                                                        \
    code function(const struct info *info, uint8_t *out) {                                         \
        return *out = !offers(info, job), OK;                                                      \
    }
FLAG(doca_mmap_cap_is_export_pci_supported, EXPORTS)
FLAG(doca_mmap_cap_is_create_from_export_pci_supported, IMPORTS)
FLAG(doca_devinfo_rep_cap_is_filter_net_supported, SERVES)

code doca_devinfo_get_pci_addr_str(const struct info *info, char *out) {
    use(info, "info");
    return memcpy(out, info->pci, strlen(info->pci) + 1), OK;
}

code doca_devinfo_rep_get_pci_addr_str(const struct info *info, char *out) {
    use(info, "rep info");
    return memcpy(out, info->pci, strlen(info->pci) + 1), OK;
}

code doca_devinfo_get_ibdev_name(const struct info *info, char *out, uint32_t size) {
    use(info, "info");
    require(size >= 64, "the name needs 64 bytes");
    return memcpy(out, info->name, strlen(info->name) + 1), OK;
}

code doca_devinfo_rep_get_iface_name(const struct info *info, char *out, uint32_t size) {
    use(info, "rep info");
    require(size >= 256, "the name needs 256 bytes");
    return memcpy(out, info->name, strlen(info->name) + 1), OK;
}

code doca_devinfo_rep_get_pci_func_type(const struct info *info, uint32_t *out) {
    use(info, "rep info");
    return *out = !info->is_physical, OK;
}

code doca_dev_open(struct info *info, struct device **out) {
    use(info, "info");
    *out = make("device", sizeof **out);
    (*out)->info = *info;
    return OK;
}

struct info *doca_dev_as_devinfo(struct device *device) {
    use(device, "device");
    return &device->info;
}

code doca_rdma_bridge_get_dev_pd(struct device *device, struct ibv_pd **out) {
    use(device, "device");
    require(!strcmp(device->info.name, SOFT_ROCE), "this device has no port on the fabric");
    struct ibv_device **all = ibv_get_device_list(NULL);
    for (struct ibv_device **it = all; *it && !device->domain; it++) {
        if (!strcmp(ibv_get_device_name(*it), SOFT_ROCE)) {
            device->domain = ibv_alloc_pd(ibv_open_device(*it));
        }
    }
    ibv_free_device_list(all);
    return (*out = device->domain) ? OK : DRIVER;
}

code doca_dev_close(struct device *device) {
    use(device, "device");
    destroy(device);
    device->info.object.is_dead = true;
    if (device->domain) {
        struct ibv_context *context = device->domain->context;
        require(!ibv_dealloc_pd(device->domain),
                "queues or regions still use its protection domain");
        ibv_close_device(context);
    }
    return OK;
}

code doca_dev_rep_open(struct info *info, struct device **out) {
    use(info, "rep info");
    *out = make("representor", sizeof **out);
    (*out)->info = *info;
    ((*out)->parent = info->parent)->object.users++;
    return OK;
}

code doca_dev_rep_close(struct device *representor) {
    use(representor, "representor");
    representor->parent->object.users--;
    return destroy(representor), OK;
}
