"""Every lowering, by the name that `aot.targets.Target` gives it."""

from aot.kernels.cpu.isa import ISAS
from aot.kernels.cpu.lowering import CpuLowering
from aot.kernels.gpu.fast.lowering import GPUS, lowerings
from aot.kernels.gpu.lowering import GpuLowering
from aot.kernels.lowering import Lowering

LOWERINGS: dict[str, Lowering] = {"gpu": GpuLowering(), **{name: CpuLowering(isa) for name, isa in ISAS.items()}}
LOWERINGS.update(each for name, row in GPUS.items() for each in lowerings(name, *row))
