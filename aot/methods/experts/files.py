"""Reads the experts' widths from a build's `expert_bits.json`, or from the pickles that MC-MoE writes."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from aot.checkpoint.pickles import check_old_format, check_pickle
from aot.methods.experts.allocation import WIDTHS, ExpertBudget, ExpertStatistics
from aot.methods.experts.picture import FORMAT_VERSION
from runtime.format.spec import ModelSpec
from runtime.system.errors import first_line
from runtime.system.files import BadFile, check_size, read_json

_MAX_BYTES = 10_000_000
STATISTICS_FILES = ("experts_act_frequency.pkl", "experts_act_weight.pkl", "experts_quant_loss.pkl")
_MAX_TENSOR_LENGTH = 1024  # It has a number for each layer, expert or width.
_GIVEN_WIDTHS = (1, 2, 3, 4, 5, 6)
_OTHER = "Use one that was made for this model, or give --expert-bits alone."


def _storage(saved: bytes) -> Any:
    """Load a tensor's storage safely. Torch's own function would unpickle the bytes freely."""
    check_old_format(io.BytesIO(saved), len(saved))
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)


def _numbers(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
    if len(shape) > 1 or not all(0 < each <= _MAX_TENSOR_LENGTH for each in shape):
        raise ValueError("a tensor in it is not a list of numbers")
    tensor = torch._utils._rebuild_tensor(storage, offset, shape, strides)
    return tensor if shape else tensor.item()


_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch.storage", "_load_from_bytes"): _storage,
    ("torch._utils", "_rebuild_tensor_v2"): _numbers,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that makes only containers, numbers and short tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r:.80}, which is not plain data")
        return _ALLOWED[module, name]


def _load(path: Path) -> Any:
    if not path.is_file():
        raise BadFile(f"There is no file {path}. A folder of statistics needs {', '.join(STATISTICS_FILES)}.")
    check_size(path, _MAX_BYTES, f"so it is not an allocation. {_OTHER}")
    if path.suffix.lower() == ".json":
        fields = read_json(path)
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise BadFile(f"{path} has format {version!r:.40}, not {FORMAT_VERSION}. Correct it, or upgrade Ingot.")
        return fields.get("bits")
    data = path.read_bytes()
    try:
        check_pickle(data, len(data))
        return _RestrictedUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # A foreign file can make the unpickler raise anything.
        raise BadFile(f"Cannot read {path} ({first_line(error)}). Give a file as MC-MoE writes it.") from error


def _read_table(path: Path, spec: ModelSpec, has_widths: bool = False) -> list[list[Any]]:
    """Return a number for each layer and expert, or with `has_widths` a list of one for each of WIDTHS."""

    def items(entries: Any, keys: range | tuple[int, ...], noun: str) -> list[Any]:
        entries = entries.tolist() if torch.is_tensor(entries) else entries
        entries = dict(enumerate(entries)) if isinstance(entries, list) else entries
        is_complete = isinstance(entries, dict) and entries.keys() >= set(keys)
        if not is_complete or (noun != "widths" and len(entries) > len(keys)):
            raise BadFile(f"{path} does not have an entry for each of the model's {len(keys)} {noun}. {_OTHER}")
        return [entries[each] for each in keys]

    def number(value: Any) -> Any:
        if type(value) not in (int, float) or not 0 <= value < 1e100:
            raise BadFile(f"{path} holds something other than a finite number, 0 or more, for an expert. {_OTHER}")
        return value

    def entry(value: Any) -> Any:
        return list(map(number, items(value, WIDTHS, "widths"))) if has_widths else number(value)

    assert spec.moe
    layers = items(_load(path), range(len(spec.moe_layers)), "layers")
    return [list(map(entry, items(each, range(spec.moe.num_experts), "experts"))) for each in layers]


def read_widths(path: Path, spec: ModelSpec, budget: ExpertBudget | None) -> list[list[int]]:
    """Return the bits of each layer's experts. A folder holds statistics, by which the budget is spent."""
    if path.is_dir() and not budget:
        raise BadFile(f"{path} is a folder of statistics. Add --expert-bits.")
    if budget and not path.is_dir():
        raise BadFile(f"{path} sets the bits. Drop --expert-bits.")
    if budget:
        tables = (_read_table(path / name, spec, has_widths=name == STATISTICS_FILES[-1]) for name in STATISTICS_FILES)
        return [budget.spend(ExpertStatistics(*layer)) for layer in zip(*tables, strict=True)]
    widths = _read_table(path, spec)
    if strays := {each for layer in widths for each in layer}.difference(_GIVEN_WIDTHS):
        raise BadFile(f"{path} gives an expert {min(strays):g} bits. Use whole numbers from 1 to {_GIVEN_WIDTHS[-1]}.")
    return [list(map(int, each)) for each in widths]
