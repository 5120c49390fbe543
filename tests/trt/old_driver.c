/* A mock libcuda with one card, which offers only what a driver of CUDA 12.2 does. Its memory is the host's. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DRIVER_VERSION = 12020, INVALID_VALUE = 1, INVALID_CONTEXT = 201 };
enum { FOUND, SYMBOL_NOT_FOUND, VERSION_NOT_SUFFICIENT };

static int depth;      /* of the stack of contexts */
static float clock_ms; /* it advances by 2 with each event */

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = DRIVER_VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Orin", size); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 1, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = 8ull << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 76 ? 7 : 8; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &depth; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return depth ? 0 : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(void *context) { depth++; return 0; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuMemGetInfo_v2(size_t *unused, size_t *total) { *unused = 6ull << 30; *total = 8ull << 30; return 0; }
int cuMemAlloc_v2(void **address, size_t size) { *address = malloc(size); return 0; }
int cuMemFree_v2(void *address) { free(address); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, void *stream) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *stream) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, void *stream) { memcpy(to, from, size); return 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) { return 0; }
int cuStreamEndCapture(void *stream, void **graph) { *graph = malloc(1); return 0; }
int cuGraphInstantiateWithFlags(void **ready, void *graph, uint64_t flags) { *ready = malloc(1); return 0; }
int cuGraphLaunch(void *ready, void *stream) { return 0; }
int cuGraphDestroy(void *graph) { free(graph); return 0; }
int cuGraphExecDestroy(void *ready) { free(ready); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = malloc(1); return 0; }
int cuStreamDestroy_v2(void *stream) { free(stream); return 0; }
int cuStreamSynchronize(void *stream) { return 0; }
int cuStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cuStreamWaitEvent(void *stream, float *event, unsigned flags) { return 0; }
int cuEventCreate(float **event, unsigned flags) { *event = malloc(sizeof(float)); return 0; }
int cuEventDestroy_v2(float *event) { free(event); return 0; }
int cuEventRecord(float *event, void *stream) { *event = clock_ms += 2; return 0; }
int cuEventElapsedTime(float *ms, float *start, float *end) { *ms = *end - *start; return 0; }
int cuGetProcAddress_v2(const char *symbol, void **address, int version, uint64_t flags, int *status);

/* Each function, with the version of CUDA that gave it this signature. */
#define FIRST(name, since) {#name, name, since}
#define SECOND(name, since) {#name, name##_v2, since}
static const struct { const char *name; void *address; int since; } FUNCTIONS[] = {
    FIRST(cuInit, 2000), FIRST(cuDriverGetVersion, 2020), SECOND(cuGetProcAddress, 12000),
    FIRST(cuDeviceGetCount, 2000), FIRST(cuDeviceGet, 2000), FIRST(cuDeviceGetName, 2000),
    FIRST(cuDeviceGetAttribute, 2000), FIRST(cuDevicePrimaryCtxRetain, 7000),
    FIRST(cuCtxGetDevice, 2000), SECOND(cuCtxPushCurrent, 4000), SECOND(cuCtxPopCurrent, 4000),
    FIRST(cuCtxSynchronize, 2000),
    SECOND(cuMemGetInfo, 3020), SECOND(cuMemAlloc, 3020), SECOND(cuMemFree, 3020),
    SECOND(cuMemcpyHtoDAsync, 3020), SECOND(cuMemcpyDtoHAsync, 3020),
    FIRST(cuStreamCreate, 2000), SECOND(cuStreamDestroy, 4000), FIRST(cuStreamSynchronize, 2000),
    FIRST(cuStreamIsCapturing, 10000), FIRST(cuStreamWaitEvent, 3020),
    FIRST(cuEventCreate, 2000), SECOND(cuEventDestroy, 4000), FIRST(cuEventRecord, 2000),
    FIRST(cuEventElapsedTime, 2000),
    SECOND(cuMemcpyDtoDAsync, 3020), SECOND(cuStreamBeginCapture, 10010), FIRST(cuStreamEndCapture, 10000),
    FIRST(cuGraphInstantiateWithFlags, 11040), FIRST(cuGraphLaunch, 10000),
    FIRST(cuGraphDestroy, 10000), FIRST(cuGraphExecDestroy, 10000),
};

int cuGetProcAddress_v2(const char *symbol, void **address, int version, uint64_t flags, int *status) {
    int found = SYMBOL_NOT_FOUND;
    *address = NULL;
    if (version > DRIVER_VERSION) return INVALID_VALUE;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++) {
        if (strcmp(symbol, FUNCTIONS[i].name)) continue;
        found = version < FUNCTIONS[i].since ? VERSION_NOT_SUFFICIENT : FOUND;
        if (found == FOUND) *address = FUNCTIONS[i].address;
    }
    if (status) *status = found;
    return 0;
}
