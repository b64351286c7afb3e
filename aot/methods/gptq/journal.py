"""Keeps a calibration's progress in a folder, so that a stopped one goes on where it was."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aot.progress import counter, say
from runtime.system.errors import IngotError, first_line

Results = dict[str, Tensor]
Step = Callable[[int, Tensor], tuple[Tensor, Results]]  # From a layer's number and states to the next, and results.


class Journal:
    def __init__(self, folder: Path, check_inputs: Callable[[], None] = lambda: None) -> None:
        """`check_inputs` is called before anything is saved, and raises if it must not be."""
        self.folder = folder
        self._check_inputs = check_inputs

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def read(self, name: str, prefix: str = "") -> Results:
        with safe_open(self.path(name), "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118  No dict.

    def once(self, name: str, make: Callable[[], Results]) -> Results:
        if not self.path(name).exists():
            self.write(name, make())
        return self.read(name)

    def walk(self, stage: str, label: str, layers: Sequence[int], start: Callable[[], Tensor], step: Step) -> Tensor:
        """Gives the last states. Each layer's results are kept as `stage.number`."""
        saved = self.once(stage, lambda: {"states": start(), "done": torch.tensor(0)})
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
        draft = self.folder / "draft"
        try:
            save_file({key: each.contiguous() for key, each in tensors.items()}, draft)
        except SafetensorError as error:
            raise IngotError(f"Cannot write in {self.folder} ({first_line(error)}). Is the disk full?") from error
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(self.path(name))
