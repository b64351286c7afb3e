"""Print, as JSON, the mean calls to the GPU's driver in one decode step of a CUDA or Vulkan build. It needs no GPU."""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from benchmarks.gpu.counting import CountingDriver
from benchmarks.gpu.cuda_stand_in import CudaStandIn
from benchmarks.gpu.vulkan_calls import CountingLavapipe
from runtime import IngotError
from runtime.executor.device import open_devices
from runtime.executor.step import Step
from runtime.format.batch import Batch, Chunk
from runtime.format.manifest import Manifest
from runtime.system.errors import report_errors

WARM_UP_STEPS = 4
_SETTLE_SECONDS = 0.1  # IREE's threads go on releasing a step's resources after it has returned.


def mean_calls(folder: Path, steps: int) -> dict[str, float]:
    """Call this once in a process, before anything else there has looked for a GPU."""
    manifest = Manifest.load(folder)
    if manifest.backend not in ("cuda", "vulkan"):
        raise IngotError(f"{folder} is a build for {manifest.backend}. Export one with --backend cuda or vulkan.")
    manifest.verify(folder)
    driver = CudaStandIn() if manifest.backend == "cuda" else CountingLavapipe()
    # The stand-in runs no kernel, so the known answer would fail. It must not be remembered as passed either.
    with mock.patch("runtime.executor.step.cached_check"):
        step = Step(folder, manifest, open_devices(manifest), WARM_UP_STEPS + steps)
    _decode(step, range(WARM_UP_STEPS), driver)
    calls = _decode(step, range(WARM_UP_STEPS, WARM_UP_STEPS + steps), driver)
    return {name: round(count / steps, 2) for name, count in sorted(calls.items())}


def _decode(step: Step, positions: range, driver: CountingDriver) -> Counter[str]:
    for position in positions:
        try:
            step(Batch.causal([Chunk([5], range(position + 1), 1)]))
        except IngotError as error:
            # Logits that no kernel wrote are NaN. A step looks at them last, when it has made all its calls.
            if not (isinstance(driver, CudaStandIn) and "not finite" in str(error)):
                raise
    time.sleep(_SETTLE_SECONDS)
    return driver.take_calls()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build's folder")
    parser.add_argument("--steps", type=int, default=128, help="how many to average over (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    print(json.dumps(mean_calls(options.build, options.steps), indent=2))


if __name__ == "__main__":
    with report_errors():
        main()
