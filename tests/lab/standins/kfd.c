/* Preloaded, it is as much of AMD's kernel driver and of libdrm as the real HIP runtime needs to list its devices.
 *
 * /dev/kfd and the render nodes are ordinary files, so the kernel itself refuses those that are missing or forbidden.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <rocm_smi/kfd_ioctl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_NODES 64
#define FAMILY_OF_INSTINCTS 141

static int opened(const char *path, int flags, int mode) {
    struct stat status;
    int file = syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    if (file < 0 && errno == EACCES) errno = !stat(path, &status) && !(status.st_mode & 0777) ? EPERM : EACCES;
    if (file < 0 || (strcmp(path, "/dev/kfd") && !strstr(path, "/dev/dri/"))) return file;
    close(file);
    file = memfd_create("device", 0); /* the runtime maps all its memory from these */
    return ftruncate(file, 1LL << 40) ? -1 : file;
}

#define OPENER(name)                                   \
    int name(const char *path, int flags, ...) {       \
        va_list rest;                                  \
        va_start(rest, flags);                         \
        return opened(path, flags, va_arg(rest, int)); \
    }
OPENER(open)
OPENER(open64)
int __open_2(const char *path, int flags) { return opened(path, flags, 0); }

static void list_apertures(struct kfd_ioctl_get_process_apertures_new_args *request) {
    struct kfd_process_device_apertures *each = (void *)request->kfd_process_device_apertures_ptr;
    unsigned room = request->num_of_nodes;
    request->num_of_nodes = 0;
    for (int node = 0; node < MOST_NODES; node++) {
        char path[80];
        unsigned gpu = 0;
        snprintf(path, sizeof path, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", node);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        if (fscanf(file, "%u", &gpu) == 1 && gpu && request->num_of_nodes++ < room)
            *each++ = (struct kfd_process_device_apertures){
                .gpu_id = gpu,
                .lds_base = 1ULL << 48, .lds_limit = (1ULL << 48) | UINT32_MAX,
                .scratch_base = 1ULL << 49, .scratch_limit = (1ULL << 49) | UINT32_MAX,
                .gpuvm_base = 1 << 24, .gpuvm_limit = (1ULL << 47) - 1,
            };
        fclose(file);
    }
}

#define CASE(name, type) break; case _IOC_NR(AMDKFD_IOC_##name): for (struct kfd_ioctl_##type##_args *it = argument; it; it = NULL)

int ioctl(int file, unsigned long request, void *argument) {
    static uint64_t unused_offset = 1 << 20;
    static uint32_t events;
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE) return syscall(SYS_ioctl, file, request, argument);
    switch (_IOC_NR(request)) {
    default:
        CASE(GET_VERSION, get_version) it->major_version = 1, it->minor_version = 14;
        CASE(GET_CLOCK_COUNTERS, get_clock_counters) it->system_clock_counter = it->system_clock_freq = 1000000000;
        CASE(GET_PROCESS_APERTURES_NEW, get_process_apertures_new) list_apertures(it);
        CASE(CREATE_EVENT, create_event) it->event_id = it->event_slot_index = ++events;
        CASE(WAIT_EVENTS, wait_events) usleep(10000), it->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
        CASE(SET_XNACK_MODE, set_xnack_mode) it->xnack_enabled = it->xnack_enabled > 0;
        CASE(MAP_MEMORY_TO_GPU, map_memory_to_gpu) it->n_success = it->n_devices;
        CASE(UNMAP_MEMORY_FROM_GPU, unmap_memory_from_gpu) it->n_success = it->n_devices;
        CASE(ALLOC_MEMORY_OF_GPU, alloc_memory_of_gpu) {
            it->handle = it->mmap_offset = unused_offset;
            unused_offset += (it->size | 0xfff) + 1;
        }
    }
    return 0;
}

int drmOpenRender(int minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/dri/renderD%d", minor);
    return opened(path, O_RDWR, 0);
}

int amdgpu_device_initialize(int file, uint32_t *major, uint32_t *minor, intptr_t *device) {
    *device = dup(file);
    return 0;
}

int amdgpu_query_gpu_info(intptr_t device, uint32_t info[16]) {
    memset(info, 0, 16 * sizeof *info);
    info[3] = FAMILY_OF_INSTINCTS;
    return 0;
}

int amdgpu_query_info(intptr_t device, unsigned what, unsigned size, void *answer) {
    memset(answer, 0, size);
    return 0;
}

int amdgpu_device_get_fd(intptr_t device) { return device; }
int amdgpu_device_deinitialize(intptr_t device) { return 0; }
const char *amdgpu_get_marketing_name(intptr_t device) { return "stand-in"; }
