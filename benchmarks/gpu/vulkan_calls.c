// A Vulkan driver that counts calls, and passes them on to lavapipe. vulkan_calls.py compiles and loads it.
// It wraps the tests' driver, which keeps lavapipe from spinning while it waits.
#define vk_icdGetInstanceProcAddr quiet_get_instance_proc_addr
#include "../../tests/support/quiet_lavapipe.c"
#undef vk_icdGetInstanceProcAddr

// Functions of a device. Each must take at most ten arguments, all of them integers or pointers.
#define CALLS(X) \
    X(vkAllocateCommandBuffers) X(vkAllocateDescriptorSets) X(vkAllocateMemory) X(vkBeginCommandBuffer) \
    X(vkBindBufferMemory) X(vkCmdBindDescriptorSets) X(vkCmdBindPipeline) X(vkCmdCopyBuffer) X(vkCmdDispatch) \
    X(vkCmdDispatchIndirect) X(vkCmdFillBuffer) X(vkCmdPipelineBarrier) X(vkCmdPipelineBarrier2) \
    X(vkCmdPushConstants) X(vkCmdPushDescriptorSetKHR) X(vkCmdUpdateBuffer) X(vkCreateBuffer) X(vkCreateCommandPool) \
    X(vkCreateComputePipelines) X(vkDestroyPipeline) X(vkCreateDescriptorPool) X(vkCreateFence) X(vkCreateSemaphore) X(vkDestroyBuffer) \
    X(vkDestroyCommandPool) X(vkDestroyDescriptorPool) X(vkDestroyFence) X(vkDestroySemaphore) X(vkDeviceWaitIdle) \
    X(vkFlushMappedMemoryRanges) X(vkFreeCommandBuffers) X(vkFreeMemory) X(vkGetSemaphoreCounterValue) \
    X(vkInvalidateMappedMemoryRanges) X(vkMapMemory) X(vkQueueBindSparse) X(vkQueueSubmit) X(vkQueueSubmit2) \
    X(vkQueueWaitIdle) X(vkResetCommandBuffer) X(vkResetCommandPool) X(vkResetDescriptorPool) X(vkSignalSemaphore) \
    X(vkUnmapMemory) X(vkUpdateDescriptorSets) X(vkWaitForFences) X(vkWaitSemaphores)

// On x86-64 and aarch64 Linux each such argument takes one word, and spare ones do no harm. So one signature serves.
typedef uintptr_t Word;
#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j
typedef Word Call(WORDS);

#define INDEX(name) INDEX_##name,
#define NAME(name) #name,
#define WRAPPER(name) counted_##name,
#define DEFINE_WRAPPER(name) \
    static Word counted_##name(WORDS) { \
        __atomic_fetch_add(&counts[INDEX_##name], 1, __ATOMIC_SEQ_CST); \
        return real_calls[INDEX_##name](a, b, c, d, e, f, g, h, i, j); \
    }

enum { CALLS(INDEX) NUM_CALLS };
static uint64_t counts[NUM_CALLS];
static Call *real_calls[NUM_CALLS];
CALLS(DEFINE_WRAPPER)
static const char *const names[] = {CALLS(NAME)};
static Call *const wrappers[] = {CALLS(WRAPPER)};

const char *counter_name(int index) { return index < NUM_CALLS ? names[index] : NULL; }
uint64_t take_count(int index) { return __atomic_exchange_n(&counts[index], 0, __ATOMIC_SEQ_CST); }

static void *counting_get_device_proc_addr(void *device, const char *name) {
    void *found = get_device_proc_addr(device, name);
    for (int index = 0; found && index < NUM_CALLS; index++) {
        if (strcmp(name, names[index])) continue;
        real_calls[index] = found;
        return wrappers[index];
    }
    return found;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *found = quiet_get_instance_proc_addr(instance, name);
    return found == get_device_proc_addr ? counting_get_device_proc_addr : found;
}
