"""The kinds of `quantization_config` that can be read. Checking one needs no torch, so a refusal is quick."""

from typing import Any

from runtime.system.files import BadFile

_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")
# By method, the values that a setting may have if it is stated.
_PACKINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": ("false",)},
    "awq": {"version": ("gemm",), "zero_point": ("true",)},
    "fp8": {},
    "mxfp4": {},
    "compressed-tensors": {"format": (*_BYTE_FORMATS, "pack-quantized"), "transform_config": ("{}",)},
}


def method_of(settings: Any) -> str:
    return str(settings.get("quant_method") if isinstance(settings, dict) else None).lower()


def has_codes(settings: dict[str, Any]) -> bool:
    """Return whether a build can keep the weights as they are. Those of a byte each are read as floats instead."""
    return method_of(settings) != "fp8" and settings.get("format") not in _BYTE_FORMATS


def weight_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return how compressed-tensors stores the weights of each of its groups of modules."""
    groups = settings.get("config_groups")
    stated = (
        (each.get("weights") for each in groups.values() if isinstance(each, dict)) if isinstance(groups, dict) else ()
    )
    return [each for each in stated if isinstance(each, dict)]


def check_packing(settings: Any, where: str) -> None:
    """Refuse a `quantization_config` unless it describes weights in a layout that we read."""
    if (method := method_of(settings)) not in _PACKINGS:
        raise BadFile(
            f"{where}: quantization_config has the method {method!r}."
            " Use GPTQ, AWQ, FP8, MXFP4, compressed-tensors, GGUF or float weights."
        )
    for name, choices in _PACKINGS[method].items():
        if settings.get(name) is not None and str(settings[name]).lower() not in choices:
            raise BadFile(
                f"{where}: quantization_config has {name} = {settings[name]!r:.100}."
                f" Use a checkpoint with {' or '.join(choices)}."
            )
    for weights in weight_settings(settings):
        if (bits := weights.get("num_bits", 8)) not in (2, 4, 8):
            raise BadFile(f"{where}: quantization_config has num_bits = {bits!r:.100}. Use 2, 4 or 8 bits.")
