// A Vulkan driver that passes every call on to lavapipe, but sleeps while it waits for any of several semaphores.
// Lavapipe polls them without a pause, and IREE keeps two threads in such a wait for as long as a device is open.
// It is linked against lavapipe, so the loader finds the driver's other entry points there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

enum { VK_SEMAPHORE_WAIT_ANY_BIT = 1, VK_TIMEOUT = 2, SHORTEST_SLEEP_US = 50, LONGEST_SLEEP_US = 10000 };

typedef struct {
    int sType;
    const void *pNext;
    uint32_t flags;  // The fields after this one are only passed on.
} VkSemaphoreWaitInfo;
typedef void *GetProcAddr(void *handle, const char *name);
typedef int WaitSemaphores(void *device, const VkSemaphoreWaitInfo *info, uint64_t timeout_ns);

static GetProcAddr *real_get_device_proc_addr;
static WaitSemaphores *real_wait_semaphores;

static int wait_semaphores(void *device, const VkSemaphoreWaitInfo *info, uint64_t timeout_ns) {
    if (!(info->flags & VK_SEMAPHORE_WAIT_ANY_BIT)) return real_wait_semaphores(device, info, timeout_ns);
    for (uint64_t waited_us = 0;;) {
        int result = real_wait_semaphores(device, info, 0);
        if (result != VK_TIMEOUT || waited_us >= timeout_ns / 1000) return result;
        uint64_t sleep_us = SHORTEST_SLEEP_US + waited_us / 8;
        if (sleep_us > LONGEST_SLEEP_US) sleep_us = LONGEST_SLEEP_US;
        usleep(sleep_us);
        waited_us += sleep_us;
    }
}

static void *get_device_proc_addr(void *device, const char *name) {
    void *found = real_get_device_proc_addr(device, name);
    if (!found || (strcmp(name, "vkWaitSemaphores") && strcmp(name, "vkWaitSemaphoresKHR"))) return found;
    real_wait_semaphores = found;
    return wait_semaphores;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    GetProcAddr *real = dlsym(RTLD_NEXT, "vk_icdGetInstanceProcAddr");
    void *found = real(instance, name);
    if (!found || strcmp(name, "vkGetDeviceProcAddr")) return found;
    real_get_device_proc_addr = found;
    return get_device_proc_addr;
}
