"""As much of `iree-run-module` as the kernel tests use. It is Python, since the emulated device has to be."""

import argparse
from pathlib import Path

import iree.runtime as rt
import numpy as np


def download(device, view):
    source = view.get_buffer()
    memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
    usage = rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED
    staging = device.allocator.allocate_buffer(int(memory), int(usage), source.byte_length())
    done = device.create_semaphore(0)
    device.queue_copy(source, staging, [(done, 0)], [(done, 1)])
    done.wait(1)
    return staging.map().asarray(view.shape, rt.HalElementType.map_to_dtype(view.element_type)).copy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--device", "--module", "--function"):
        parser.add_argument(name, required=True)
    for name in ("--input", "--output"):
        parser.add_argument(name, action="append", default=[], type=lambda text: text.removeprefix("@"))
    options = parser.parse_args()

    instance, device = rt.VmInstance(), rt.get_device(options.device)
    module = rt.VmModule.copy_buffer(instance, Path(options.module).read_bytes())
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
    inputs, outputs = rt.VmVariantList(len(options.input)), rt.VmVariantList(len(options.output))
    for path in options.input:
        inputs.push_ref(rt.asdevicearray(device, np.ascontiguousarray(np.load(path)))._buffer_view.ref)
    context.invoke(module.lookup_function(options.function), inputs, outputs)
    for index, path in enumerate(options.output):
        np.save(path, download(device, outputs.get_as_object(index, rt.HalBufferView)))


if __name__ == "__main__":
    main()
