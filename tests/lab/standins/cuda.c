/* A libcuda.so.1 that says whether GPUDirect RDMA (attribute 116) and DMA-BUF (124) are supported, and whose
 * memory is an address that nothing may touch. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { return *device = 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = (attribute == 116 || attribute == 124) && atoi(getenv("STANDIN_GPUDIRECT"));
    return 0;
}

static void *current;
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &current, 0; }
int cuCtxSetCurrent(void *context) { return current = context, 0; }

int cuMemAlloc_v2(unsigned long long *address, size_t size) {
    if (current != &current || strncmp(getenv("CUDA_VISIBLE_DEVICES"), "GPU-", 4)) return 201; /* no context */
    return *address = 0x7f0000000200, getenv("STANDIN_GPU_FULL") ? 2 : 0;
}
