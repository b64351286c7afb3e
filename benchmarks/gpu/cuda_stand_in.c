// A libcuda.so with one sm_90 device, whose memory is the host's. cuda_stand_in.py compiles and loads it.
// Every call does its work before it returns, so streams and events have nothing to keep.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };
enum { WRITE_COMBINED = 4, ALIGNMENT = 256, MAX_THREADS = 1024, MAX_GRID_YZ = 65535, MAX_SHARED_BYTES = 227 * 1024 };

typedef struct { uint64_t start, size; } Allocation;
typedef struct Function { const char *ptx; char *name; struct Function *next; } Function;
typedef struct { char *ptx; Function *functions; } Module;
typedef int OnLaunch(const char *ptx, const char *name, const unsigned *sizes, void **parameters);

// The calls that have work to do, and are defined below.
#define WORKING(X) \
    X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetCount) \
    X(cuDeviceGetName) X(cuDeviceGetUuid) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
    X(cuGetProcAddress) X(cuLaunchHostFunc) X(cuLaunchKernel) X(cuMemAlloc) X(cuMemAllocFromPoolAsync) \
    X(cuMemAllocManaged) X(cuMemFree) X(cuMemFreeAsync) X(cuMemFreeHost) X(cuMemHostAlloc) \
    X(cuMemHostGetDevicePointer) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemcpyAsync) X(cuMemcpyHtoDAsync) \
    X(cuMemsetD16Async) X(cuMemsetD32Async) X(cuMemsetD8Async) X(cuModuleGetFunction) X(cuModuleLoadDataEx) \
    X(cuModuleUnload) X(cuMemGetInfo_v2)
// Those that only give a handle, through their first argument.
#define CREATING(X) X(cuCtxCreate) X(cuDevicePrimaryCtxRetain) X(cuEventCreate) X(cuMemPoolCreate) X(cuStreamCreate)
// Those that only succeed. Any call in none of the three lists, such as a graph's, fails as not supported.
#define IDLE(X) \
    X(cuCtxDestroy) X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuDevicePrimaryCtxRelease) X(cuEventDestroy) \
    X(cuEventQuery) X(cuEventRecord) X(cuEventSynchronize) X(cuFuncSetAttribute) X(cuInit) X(cuMemPoolDestroy) \
    X(cuMemPoolGetAttribute) X(cuMemPoolSetAccess) X(cuMemPoolSetAttribute) X(cuMemPoolTrimTo) X(cuMemPrefetchAsync) \
    X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent)
#define CALLS(X) WORKING(X) CREATING(X) IDLE(X)
#define COUNTED(X) CALLS(X) X(write_combined_allocations)

#define INDEX(name) INDEX_##name,
#define NAME(name) #name,
#define COUNT(name) counts[INDEX_##name]++
enum { COUNTED(INDEX) NUM_COUNTS };
static const char *const names[] = {COUNTED(NAME)};
static _Atomic uint64_t counts[NUM_COUNTS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // Guards the table of allocations.
static Allocation *allocations;
static size_t num_allocations, capacity;
static OnLaunch *_Atomic on_launch;
static _Thread_local void *current_context;

// What Python calls.

const char *counter_name(int index) { return index < NUM_COUNTS ? names[index] : NULL; }
uint64_t take_count(int index) { return __atomic_exchange_n(&counts[index], 0, __ATOMIC_SEQ_CST); }
void set_on_launch(OnLaunch *callback) { on_launch = callback; }

// Copies the live allocations if there is room for them, and returns how many there are.
size_t copy_allocations(Allocation *out, size_t room) {
    pthread_mutex_lock(&lock);
    size_t count = num_allocations;
    if (count && count <= room) memcpy(out, allocations, count * sizeof *out);
    pthread_mutex_unlock(&lock);
    return count;
}

// Memory.

static int remember(void *start, size_t size) {
    pthread_mutex_lock(&lock);
    if (num_allocations == capacity) {
        capacity = 2 * capacity + 64;
        if (!(allocations = realloc(allocations, capacity * sizeof *allocations))) abort();
    }
    allocations[num_allocations++] = (Allocation){(uintptr_t)start, size};
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

static int forget(void *start) {
    int result = INVALID_VALUE;
    pthread_mutex_lock(&lock);
    for (size_t i = num_allocations; result && i--;) {
        if (allocations[i].start != (uintptr_t)start) continue;
        allocations[i] = allocations[--num_allocations];
        result = SUCCESS;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static int allocate(void **out, size_t size) {
    if (!size) return INVALID_VALUE;
    // The gap at the end keeps a short overrun out of the next allocation, where it would pass for a valid access.
    if (posix_memalign(out, ALIGNMENT, size + ALIGNMENT)) return OUT_OF_MEMORY;
    memset(*out, 0xFF, size);  // A NaN in every float type.
    return remember(*out, size);
}

static int release(void *start) {
    if (start && forget(start)) return INVALID_VALUE;
    free(start);
    return SUCCESS;
}

static int copy(void *to, const void *from, size_t size) {
    memmove(to, from, size);
    return SUCCESS;
}

int cuMemAlloc(void **out, size_t size) { COUNT(cuMemAlloc); return allocate(out, size); }
int cuMemAllocManaged(void **out, size_t size) { COUNT(cuMemAllocManaged); return allocate(out, size); }
int cuMemAllocFromPoolAsync(void **out, size_t size) { COUNT(cuMemAllocFromPoolAsync); return allocate(out, size); }
int cuMemFree(void *start) { COUNT(cuMemFree); return release(start); }
int cuMemFreeAsync(void *start) { COUNT(cuMemFreeAsync); return release(start); }
int cuMemFreeHost(void *start) { COUNT(cuMemFreeHost); return release(start); }
int cuMemHostRegister(void *start, size_t size) { COUNT(cuMemHostRegister); return remember(start, size); }
int cuMemHostUnregister(void *start) { COUNT(cuMemHostUnregister); return forget(start); }
int cuMemHostGetDevicePointer(void **out, void *host) { COUNT(cuMemHostGetDevicePointer); *out = host; return SUCCESS; }
int cuMemcpyAsync(void *to, void *from, size_t size) { COUNT(cuMemcpyAsync); return copy(to, from, size); }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { COUNT(cuMemcpyHtoDAsync); return copy(to, from, size); }

int cuMemGetInfo_v2(size_t *left, size_t *total) {
    COUNT(cuMemGetInfo_v2);
    *left = *total = (size_t)8 << 30;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < num_allocations; i++) *left -= allocations[i].size < *left ? allocations[i].size : *left;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    COUNT(cuMemHostAlloc);
    if (flags & WRITE_COMBINED) COUNT(write_combined_allocations);
    return allocate(out, size);
}

#define MEMSET(bits) \
    int cuMemsetD##bits##Async(uint##bits##_t *to, uint##bits##_t value, size_t count) { \
        COUNT(cuMemsetD##bits##Async); \
        while (count--) *to++ = value; \
        return SUCCESS; \
    }
MEMSET(8) MEMSET(16) MEMSET(32)

// Kernels.

int cuModuleLoadDataEx(Module **out, const char *ptx) {
    COUNT(cuModuleLoadDataEx);
    if (!(*out = malloc(sizeof **out))) return OUT_OF_MEMORY;
    **out = (Module){strdup(ptx), NULL};
    return SUCCESS;
}

int cuModuleGetFunction(Function **out, Module *module, const char *name) {
    COUNT(cuModuleGetFunction);
    if (!(*out = malloc(sizeof **out))) return OUT_OF_MEMORY;
    **out = (Function){module->ptx, strdup(name), module->functions};
    module->functions = *out;
    return SUCCESS;
}

int cuModuleUnload(Module *module) {
    COUNT(cuModuleUnload);
    for (Function *each = module->functions, *next; each; each = next) {
        next = each->next;
        free(each->name);
        free(each);
    }
    free(module->ptx);
    free(module);
    return SUCCESS;
}

int cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters) {
    COUNT(cuLaunchKernel);
    unsigned threads = block_x * block_y * block_z;
    if (!(grid_x && grid_y && grid_z && threads) || grid_y > MAX_GRID_YZ || grid_z > MAX_GRID_YZ) return INVALID_VALUE;
    if (threads > MAX_THREADS || shared_bytes > MAX_SHARED_BYTES) return INVALID_VALUE;
    unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
    OnLaunch *callback = on_launch;
    return callback && callback(function->ptx, function->name, sizes, parameters) ? LAUNCH_FAILED : SUCCESS;
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    COUNT(cuLaunchHostFunc);
    function(argument);
    return SUCCESS;
}

// The device.

static int attribute_value(int attribute) {
    switch (attribute) {  // The numbers are those of CUdevice_attribute.
        case 1: case 2: case 3: return MAX_THREADS;  // In a block, and along its x and y.
        case 4: return 64;                           // Along its z.
        case 5: return INT32_MAX;                    // Blocks along a grid's x.
        case 6: case 7: return MAX_GRID_YZ;
        case 8: return 48 * 1024;                    // A block's shared memory, unless it asks for more.
        case 10: return 32;                          // Threads in a warp.
        case 16: return 132;                         // Multiprocessors.
        case 18: return 0;                           // Whether it is integrated.
        case 75: return 9;                           // Compute capability, major and minor.
        case 76: return 0;
        case 97: return MAX_SHARED_BYTES;
        default: return 1;                           // Most others ask whether it has some feature.
    }
}

static const char *error_name(int error) {
    switch (error) {
        case INVALID_VALUE: return "CUDA_ERROR_INVALID_VALUE";
        case OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
        case LAUNCH_FAILED: return "CUDA_ERROR_LAUNCH_FAILED";
        case NOT_SUPPORTED: return "CUDA_ERROR_NOT_SUPPORTED";
        default: return "CUDA_ERROR_UNKNOWN";
    }
}

int cuCtxGetCurrent(void **out) { COUNT(cuCtxGetCurrent); *out = current_context; return SUCCESS; }
int cuCtxSetCurrent(void *context) { COUNT(cuCtxSetCurrent); current_context = context; return SUCCESS; }
int cuDeviceGet(int *out) { COUNT(cuDeviceGet); *out = 0; return SUCCESS; }
int cuDeviceGetAttribute(int *out, int which) {
    COUNT(cuDeviceGetAttribute);
    *out = attribute_value(which);
    return SUCCESS;
}
int cuDeviceGetCount(int *out) { COUNT(cuDeviceGetCount); *out = 1; return SUCCESS; }
int cuDeviceGetName(char *out, int room) {
    COUNT(cuDeviceGetName);
    snprintf(out, room, "CUDA stand-in");
    return SUCCESS;
}
int cuDeviceGetUuid(char *out) { COUNT(cuDeviceGetUuid); memset(out, 0, 16); return SUCCESS; }
int cuDriverGetVersion(int *out) { COUNT(cuDriverGetVersion); *out = 13000; return SUCCESS; }
int cuGetErrorName(int error, const char **out) { COUNT(cuGetErrorName); *out = error_name(error); return SUCCESS; }
int cuGetErrorString(int error, const char **out) { COUNT(cuGetErrorString); *out = error_name(error); return SUCCESS; }

static _Atomic uintptr_t last_handle;
#define DEFINE_CREATING(name) int name(uintptr_t *out) { COUNT(name); *out = ++last_handle; return SUCCESS; }
#define DEFINE_IDLE(name) int name(void) { COUNT(name); return SUCCESS; }
CREATING(DEFINE_CREATING)
IDLE(DEFINE_IDLE)

static int not_supported(void) { return NOT_SUPPORTED; }

int cuGetProcAddress(const char *wanted, void **out) {
    COUNT(cuGetProcAddress);
    *out = not_supported;
#define MATCH(name) if (!strcmp(wanted, #name)) *out = name;
    CALLS(MATCH)
    return SUCCESS;
}
