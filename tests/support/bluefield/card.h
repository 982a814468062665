// A stand-in for a BlueField: the DOCA and mlx5dv functions that Offpath calls, over Soft-RoCE and
// Unix sockets. Misuse that their references forbid or leave undefined aborts, and so does a leak.
//
//   CARD_SIDE        host, dpu, or both for a test that plays the two in one process
//   CARD_ALIAS_KEYS  set if the firmware has them
//   CARD_LOG         a file that gets a line for each feature that is used, and for each misuse
#pragma once
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define require(condition, rule) ((condition) ? (void)0 : misuse(__func__, rule))
_Noreturn void misuse(const char *function, const char *rule);
void note(const char *feature);
bool is_side(const char *side);

// The start of every object. None is ever freed, so a later use is always caught.
struct object {
    const char *kind;
    bool is_dead;
    int users;
};
void *make(const char *kind, size_t size);
void destroy(void *object);
void check_object(const char *function, const void *object, const char *kind);
#define use(object, kind) check_object(__func__, object, kind)

// Memory that a host has opened to its DPU. The record is a file, which the host keeps locked.
struct record {
    uint64_t address, len, offset;
    int memory_fd;
    bool is_allowed;
    uint8_t secret[32];
};
int export_memory(uint64_t address, uint64_t len, struct record **record);

struct import {
    struct record record;
    int record_fd;
    char *bytes;
    struct ibv_mr *region;
    uint32_t key;
};
bool import_memory(struct import *import, int pid, int record_fd);
bool is_revoked(const struct import *import);
// Gives it a key, whose last byte is zero, that queue pairs of the domain take with host addresses.
void give_key(struct import *import, struct ibv_pd *domain);
void release_import(struct import *import);
// The registration that has this key, or null.
struct ibv_mr *find_region(uint32_t key, int *access);
