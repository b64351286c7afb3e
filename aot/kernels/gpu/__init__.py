"""The kernels of every GPU backend.

They use only threads, shared memory and barriers, within the least that Vulkan promises. None depends on the size of a
subgroup or on a matrix unit, so the source that is tested on one device is the source that runs on all.
"""
