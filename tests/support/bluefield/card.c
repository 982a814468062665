// Objects, their lifetimes, and the host's memory as the card reaches it.
#include "card.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define RECORD "card-export"

static atomic_int alive;
static pid_t maker;

void note(const char *feature) {
    const char *file = getenv("CARD_LOG");
    int fd = file ? open(file, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (fd >= 0) {
        dprintf(fd, "%s\n", feature), close(fd);
    }
}

void misuse(const char *function, const char *rule) {
    char line[256];
    (void)snprintf(line, sizeof line, "misuse in %s: %s", function, rule);
    (void)fprintf(stderr, "%s\n", line);
    note(line);
    abort();
}

bool is_side(const char *side) {
    const char *own = getenv("CARD_SIDE");
    require(own, "CARD_SIDE must be set");
    return !strcmp(own, side) || !strcmp(own, "both");
}

void *make(const char *kind, size_t size) {
    struct object *object = calloc(1, size);
    object->kind = kind;
    if (!maker) {
        maker = getpid();
    }
    alive++;
    return object;
}

void destroy(void *it) {
    struct object *object = it;
    if (object->users) {
        misuse(object->kind, "it is destroyed while something uses it");
    }
    object->is_dead = true;
    alive--;
}

void check_object(const char *function, const void *it, const char *kind) {
    const struct object *object = it;
    if (!object || (kind && strcmp(object->kind, kind) != 0)) {
        misuse(function, "a wrong kind of object");
    }
    if (object->is_dead) {
        misuse(function, "the object has been destroyed");
    }
}

// A thread that is connecting may hold the last reference for some seconds.
__attribute__((destructor)) static void check_for_leaks(void) {
    if (maker != getpid()) {
        return;
    }
    for (int naps = 0; alive && naps < 800; naps++) {
        usleep(10000);
    }
    require(!alive, "objects were leaked");
}

int export_memory(uint64_t address, uint64_t len, struct record **record) {
    unsigned long start = 0;
    unsigned long end = 0;
    unsigned long offset = 0;
    unsigned long inode = 0;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps)) {
        // NOLINTNEXTLINE(cert-err34-c): the kernel wrote it.
        if (sscanf(line, "%lx-%lx %*s %lx %*s %lu", &start, &end, &offset, &inode) == 4 &&
            start <= address && address < end) {
            break;
        }
    }
    (void)fclose(maps);
    require(start <= address && address + len <= end, "the range must be mapped");
    struct stat file;
    int memory = 0;
    while (fstat(memory, &file) || !S_ISREG(file.st_mode) || file.st_ino != inode) {
        require(++memory < 4096, "the stand-in exports only files that are open");
    }

    int fd = memfd_create(RECORD, MFD_CLOEXEC);
    require(!ftruncate(fd, sizeof **record) && !flock(fd, LOCK_EX), "cannot make a record");
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    // Through a descriptor of its own, as the mapping would keep the lock.
    int again = open(path, O_RDWR | O_CLOEXEC);
    *record = mmap(NULL, sizeof **record, PROT_READ | PROT_WRITE, MAP_SHARED, again, 0);
    require(*record != MAP_FAILED, "cannot map a record");
    close(again);
    **record = (struct record){.address = address,
                               .len = len,
                               .offset = offset + address - start,
                               .memory_fd = fcntl(memory, F_DUPFD_CLOEXEC, 0)};
    return fd;
}

bool import_memory(struct import *import, int pid, int record_fd) {
    char path[64];
    char name[64] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, record_fd);
    if (readlink(path, name, sizeof name - 1) < 0 || !strstr(name, RECORD)) {
        return false;
    }
    import->record_fd = open(path, O_RDONLY | O_CLOEXEC);
    struct record *record = &import->record;
    if (read(import->record_fd, record, sizeof *record) != sizeof *record) {
        return false;
    }
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, record->memory_fd);
    int memory = open(path, O_RDWR | O_CLOEXEC);
    import->bytes =
        mmap(NULL, record->len, PROT_READ | PROT_WRITE, MAP_SHARED, memory, (off_t)record->offset);
    close(memory);
    return import->bytes != MAP_FAILED;
}

bool is_revoked(const struct import *import) {
    return !flock(import->record_fd, LOCK_SH | LOCK_NB);
}
