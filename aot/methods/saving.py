"""Saves tensors atomically, and keeps a calibration's resume state, so that a stopped one continues where it was."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aot.progress import counter, say
from runtime.system.atomic import atomic_write, remove_partials
from runtime.system.errors import IngotError, first_line

Results = dict[str, Tensor]
Step = Callable[[int, Tensor], tuple[Tensor, Results]]  # From a layer's number and states to the next, and results.


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file that appears whole or not at all. No other process may be writing to `path`."""
    remove_partials(path)
    try:
        with atomic_write(path) as partial:
            save_file({name: each.detach().contiguous() for name, each in tensors.items()}, partial)
    except SafetensorError as error:
        raise IngotError(f"Cannot write {path} ({first_line(error)}). Make room, and run the command again.") from error


class ResumeState:
    """A folder of named results. `check_inputs` is called before anything is saved, and raises if it must not be."""

    def __init__(self, folder: Path, check_inputs: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        self._check_inputs = check_inputs

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def read(self, name: str, prefix: str = "") -> Results:
        with safe_open(self.path(name), "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118  No dict.

    def cached(self, name: str, make: Callable[[], Results]) -> Results:
        if not self.path(name).exists():
            self.write(name, make())
        return self.read(name)

    def by_layer(
        self, stage: str, label: str, layers: Sequence[int], start: Callable[[], Tensor], step: Step
    ) -> Tensor:
        """Run `step` on the layers not yet done, and return the last states. Results are saved as `stage.number`."""
        saved = self.cached(stage, lambda: {"states": start(), "done": torch.tensor(0)})
        states, done = saved.pop("states"), int(saved["done"])
        if done:
            say(f"{label}: {done} of {len(layers)} layers were done before.")
        with counter(label, len(layers), done, "layer") as progress:
            for count, number in enumerate(layers[done:], done + 1):
                states, results = step(number, states)
                self.write(f"{stage}.{number}", results)
                self.write(stage, {"states": states, "done": torch.tensor(count)})
                del results
                progress.update()
        return states

    def write(self, name: str, tensors: Results) -> None:
        self._check_inputs()
        save_tensors(tensors, self.path(name))
