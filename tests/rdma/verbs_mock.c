/* Stands in for libibverbs with mlx5, which reads /proc/cpuinfo whenever it opens a device. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { LINE = 128 };

struct device {
    /* Makes the verb fail on a stream that has a size, as no file of procfs has. */
    int rejects_cache;
    int attempts;
    int processors;
};

void *ibv_get_device_list(const int *count) {
    static void *none[1];
    (void)count;
    return (void *)none;
}

struct device *ibv_open_device(struct device *device) {
    FILE *stream = fopen("/proc/cpuinfo", "r");
    if (!stream) {
        return NULL;
    }
    char line[LINE];
    device->attempts++;
    device->processors = 0;
    while (fgets(line, sizeof line, stream)) {
        device->processors += strncmp(line, "processor", strlen("processor")) == 0;
    }
    const int is_in_memory = fseek(stream, 0, SEEK_END) == 0 && ftell(stream) > 0;
    (void)fclose(stream);
    errno = EIO;
    return device->rejects_cache && is_in_memory ? NULL : device;
}
