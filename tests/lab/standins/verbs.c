/* A libibverbs.so.1 with the adapters that STANDIN_VERBS names, separated by commas.
 *
 * Registering memory really locks it. mlock obeys RLIMIT_MEMLOCK and CAP_IPC_LOCK as the kernel's RDMA code does, with
 * the same errors. Each registration is logged to STANDIN_VERBS_LOG.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct region { void *address; size_t length; };

char **ibv_get_device_list(int *count) {
    char **devices = calloc(33, sizeof *devices), *names = strdup(getenv("STANDIN_VERBS"));
    *count = 0;
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) devices[(*count)++] = name;
    return devices;
}

const char *ibv_get_device_name(char *device) { return device; }
void *ibv_open_device(char *device) { return device; }
int ibv_close_device(void *context) { return 0; }
void *ibv_alloc_pd(void *context) { return context; }
int ibv_dealloc_pd(void *domain) { return 0; }

struct region *ibv_reg_mr(char *domain, void *address, size_t length, int access) {
    FILE *log = fopen(getenv("STANDIN_VERBS_LOG"), "a");
    if (log) {
        fprintf(log, "%s %zu %d\n", domain, length, access);
        fclose(log);
    }
    if (mlock(address, length)) return NULL;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){address, length};
    return region;
}

int ibv_dereg_mr(struct region *region) { return munlock(region->address, region->length); }
