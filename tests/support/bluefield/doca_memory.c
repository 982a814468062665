// Memory maps, their export and import, and buffers.
#include "doca.h"

#include <sys/mman.h>

struct inventory {
    struct object object;
    size_t capacity;
    bool is_started;
};

#define require_unstarted(map)                                                                     \
    (use(map, "map"), require(!(map)->is_started, "a map is configured only before it starts"))

code doca_mmap_create(struct map **out) {
    *out = make("map", sizeof **out);
    (*out)->access = LOCAL_WRITE;
    return OK;
}

code doca_mmap_add_dev(struct map *map, struct device *device) {
    require_unstarted(map);
    use(device, "device");
    require(!map->device, "the stand-in's maps have one device");
    (map->device = device)->object.users++;
    return OK;
}

code doca_mmap_set_memrange(struct map *map, void *start, size_t len) {
    require_unstarted(map);
    require(start && len && !map->len, "the range is set once, and is not empty");
    map->start = start, map->len = len;
    return OK;
}

code doca_mmap_set_permissions(struct map *map, uint32_t access) {
    require_unstarted(map);
    require(access < 128 && (access & LOCAL_WRITE || !(access & (PCI_WRITE | 4))),
            "an invalid set of flags");
    map->access = access;
    return OK;
}

code doca_mmap_start(struct map *map) {
    require_unstarted(map);
    require(map->device && map->len, "a map needs a device and a range");
    if (mlock(map->start, map->len)) {
        return DRIVER;
    }
    map->is_started = true;
    return OK;
}

code doca_mmap_get_memrange(const struct map *map, void **start, size_t *len) {
    use(map, "map");
    *start = map->start, *len = map->len;
    return OK;
}

code doca_mmap_export_pci(struct map *map, const struct device *device, const void **out,
                          size_t *len) {
    use(map, "map");
    require(map->is_started && !map->is_imported && map->device == device,
            "it must have started on this device");
    require(map->access & (PCI_READ | PCI_WRITE), "it needs permission for PCI");
    if (offers(&device->info, EXPORTS)) {
        return NOT_SUPPORTED;
    }
    map->export.pid = getpid();
    map->export.fd = export_memory((uintptr_t)map->start, map->len, &map->record);
    memcpy((char *)map->export.pci, device->info.pci, strlen(device->info.pci) + 1);
    map->record->is_allowed = map->access & PCI_WRITE;
    *out = &map->export, *len = sizeof map->export;
    return OK;
}

code doca_mmap_create_from_export(const void *data, const void *bytes, size_t len,
                                  struct device *device, struct map **out) {
    use(device, "device");
    struct map found = {.device = device, .is_started = true, .is_imported = true};
    require(!data && len == sizeof found.export, "the export is not whole");
    memcpy(&found.export, bytes, len);
    if (offers(&device->info, IMPORTS)) {
        return NOT_SUPPORTED;
    }
    // The ConnectX's exports are out of a BlueField's reach.
    if (strcmp(found.export.pci, "0000:81:00.0") != 0 ||
        !import_memory(&found.import, found.export.pid, found.export.fd)) {
        return DRIVER;
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address of the host.
    found.start = (char *)found.import.record.address, found.len = found.import.record.len;
    found.access = found.import.record.is_allowed ? LOCAL_WRITE : 0;
    *out = make("map", sizeof found);
    found.object = (*out)->object;
    memcpy(*out, &found, sizeof found);
    device->object.users++;
    return OK;
}

code doca_rdma_bridge_get_mmap_mkey_from_pd(struct map *map, struct ibv_pd *domain, uint32_t *out) {
    use(map, "map");
    require(map->is_imported && domain && map->device->domain == domain,
            "the map is not on that domain's device");
    require(map->access & LOCAL_WRITE, "receives need a map that the host has opened for writing");
    if (!map->import.region) {
        give_key(&map->import, domain);
    }
    note("doca key");
    return *out = map->import.key, OK;
}

code doca_mmap_destroy(struct map *map) {
    use(map, "map");
    destroy(map);
    if (map->is_imported) {
        release_import(&map->import);
    } else {
        require(!map->is_started || !munlock(map->start, map->len),
                "the memory must outlive its map");
    }
    if (map->record) {
        close(map->record->memory_fd), close(map->export.fd);
    }
    if (map->device) {
        map->device->object.users--;
    }
    return OK;
}

code doca_buf_inventory_create(size_t capacity, struct inventory **out) {
    require(capacity, "an inventory cannot be empty");
    *out = make("inventory", sizeof **out);
    (*out)->capacity = capacity;
    return OK;
}

code doca_buf_inventory_start(struct inventory *inventory) {
    use(inventory, "inventory");
    return inventory->is_started = true, OK;
}

code doca_buf_inventory_destroy(struct inventory *inventory) {
    use(inventory, "inventory");
    return destroy(inventory), OK;
}

code doca_buf_inventory_buf_get_by_args(struct inventory *inventory, struct map *map, char *start,
                                        size_t len, char *data, size_t used, struct buffer **out) {
    use(inventory, "inventory"), use(map, "map");
    require(inventory->is_started && map->is_started, "both must have started");
    require(len && start >= map->start && start + len <= map->start + map->len,
            "the range must lie in the map");
    require(data == start && used <= len, "the data must lie in the range");
    if ((size_t)inventory->object.users == inventory->capacity) {
        return NO_MEMORY;
    }
    struct buffer *buffer = *out = make("buffer", sizeof *buffer);
    (buffer->inventory = &inventory->object)->users++;
    (buffer->map = map)->object.users++;
    buffer->bytes = map->is_imported ? map->import.bytes + (start - map->start) : start;
    buffer->len = len, buffer->used = used;
    return OK;
}

code doca_buf_get_data_len(const struct buffer *buffer, size_t *out) {
    use(buffer, "buffer");
    return *out = buffer->used, OK;
}

code doca_buf_dec_refcount(struct buffer *buffer, uint16_t *left) {
    use(buffer, "buffer");
    buffer->inventory->users--, buffer->map->object.users--;
    if (left) {
        *left = 0;
    }
    return destroy(buffer), OK;
}
