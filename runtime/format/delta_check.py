"""Checks that a delta belongs on a base. On another one it would write plausible, wrong text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from runtime.format.delta import Delta
from runtime.format.layout import EMBEDDING, EXTRA_TOKENS, GROUP, HEAD, MAX_RANK
from runtime.format.manifest import Base
from runtime.format.spec import CONFIG_DEFAULTS
from runtime.system.files import BadFile

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 16
_LEAST_LIKENESS = 0.3  # As a cosine. A fine-tune's is near 1, and an unrelated model's near 0.
_FREE_SETTINGS = ("vocab_size", "tie_word_embeddings", "max_position_embeddings")
_OTHER_BASE = "Use the model that it was tuned from."


def sample_places(base_size: int, vocab_size: int) -> tuple[list[int], slice]:
    """Return the rows and columns of the embedding that `Base.sample` holds, as far as `vocab_size` reaches."""
    rows = np.linspace(0, base_size, _SAMPLED_ROWS + 2)[1:-1].astype(int).tolist()
    return [row for row in rows if row < vocab_size], slice(_SAMPLED_COLUMNS)


def check_settings(name: str, config: Mapping[str, Any], base: Base) -> None:
    """Refuse another architecture: tenants share the step, and with it everything that is not a weight."""
    if "hidden_size" in config:  # It is whole, so what it leaves out has the default.
        config = CONFIG_DEFAULTS | dict(config)
    for setting, value in (CONFIG_DEFAULTS | base.config).items():
        if setting not in _FREE_SETTINGS and (own := config.get(setting, value)) != value:
            other = {"rope_frequencies": "other RoPE settings than", "by_layer": "other settings by layer than"}
            told = other.get(setting, f"{setting} {own}, but it is {value} in")
            raise BadFile(f"{name} has {told} {base.name}. {_OTHER_BASE} If that is this one, export it on its own.")


def check_likeness(name: str, sample: ArrayLike, base: Base) -> None:
    """Refuse a delta whose embedding is unrelated to the base's. Another fine-tune of the right model passes."""
    own, usual = np.ravel(sample), (base.sample or [])[: np.size(sample)]
    if usual and own @ usual < _LEAST_LIKENESS * np.linalg.norm(own) * np.linalg.norm(usual):
        raise BadFile(f"{name} was not tuned from {base.name}: their embeddings are unrelated. {_OTHER_BASE}")


def check_fit(delta: Delta, base: Base) -> int:
    """Refuse a delta unless it was made for this base, and return the tenant's vocabulary size."""
    description = delta.description
    pairs = [
        (description.base_fingerprint, base.fingerprint),
        (description.base_tables_fingerprint, base.tables_fingerprint),
    ]
    if any(own and usual and own != usual for own, usual in pairs):
        other = "other weights" if description.base_name == base.name else base.name
        raise BadFile(f"{delta.name} was made for the base {description.base_name}, not for {other}. {_OTHER_BASE}")
    if description.config:
        check_settings(delta.name, description.config, base)
    vocab_size = _vocab_size(delta, base)
    _check_shapes(delta, base, vocab_size)
    if EMBEDDING in delta.shapes and not description.base_fingerprint:
        rows, columns = sample_places(base.spec.vocab_size, vocab_size)
        check_likeness(delta.name, [delta.read(EMBEDDING, slice(row, row + 1))[0, columns] for row in rows], base)
    return vocab_size


def check_vocab_size(name: str, size: int, base: Base) -> None:
    if not size:
        raise BadFile(f"{name} has an embedding of no tokens. Save it again.")
    if size > (usual := base.spec.vocab_size) + EXTRA_TOKENS:
        raise BadFile(
            f"{name} has {size} tokens and {base.name} has {usual}, but a tenant may add at most {EXTRA_TOKENS}."
            " Export the fine-tune on its own."
        )


def head_name(delta: Delta, base: Base) -> str | None:
    """Return the tensor that is the tenant's LM head, or None if it uses the base's."""
    is_tied = (delta.description.config or base.config).get("tie_word_embeddings")
    return next((each for each in ([HEAD, EMBEDDING] if is_tied else [HEAD]) if each in delta.shapes), None)


def _length(delta: Delta, name: str | None, absent: int) -> int:
    """Return the length of a tensor's first axis, or `absent`."""
    return next(iter(delta.shapes[name]), 0) if name in delta.shapes else absent


def _vocab_size(delta: Delta, base: Base) -> int:
    embedding, head = (_length(delta, each, base.spec.vocab_size) for each in (EMBEDDING, head_name(delta, base)))
    if embedding != head:
        raise BadFile(f"{delta.name} has an embedding of {embedding} tokens, but a head of {head}. Save both with it.")
    check_vocab_size(delta.name, head, base)
    return head


def _check_shapes(delta: Delta, base: Base, vocab_size: int) -> None:
    """Refuse missing, stray and misshapen tensors, since the kernels trust the shapes."""
    spec, shapes, matrices = base.spec, delta.shapes, base.spec.projection_shapes
    wanted: dict[str, tuple[int, ...]] = {name: (size,) for name, size in spec.vector_sizes.items()}
    wanted |= dict.fromkeys([EMBEDDING, HEAD], (vocab_size, spec.hidden_size))
    tables = {f"model.{name}.weight": (vocab_size, width) for name, width in spec.layer_tables.items()}
    wanted |= tables
    if vocab_size > spec.vocab_size and (lacking := tables.keys() - shapes.keys()):
        raise BadFile(f"{delta.name} adds tokens, but lacks {min(lacking)}. Save the per-layer embedding with it.")
    signed = [
        name for name in matrices if f"{name}.mask" in shapes or f"{name}.A" not in shapes
    ]  # A pair may stand in.
    together = [[f"{name}.{kind}" for kind in ("mask", "coeff") for name in signed]]
    for name, (rows, inputs) in matrices.items():
        if (rank := _length(delta, f"{name}.B", 1) or 1) > MAX_RANK:
            raise BadFile(
                f"{name} in {delta.name} has rank {rank}, and a tenant's may be {MAX_RANK}."
                " Merge the adapter into its base, and use `ingot delta create`."
            )
        wanted[f"{name}.mask"] = (-(-inputs // GROUP), rows)
        wanted[f"{name}.coeff"] = (rows,) if shapes.get(f"{name}.coeff") else ()
        wanted |= {f"{name}.A": (inputs, rank), f"{name}.B": (rank, rows)}
        together.append([f"{name}.A", f"{name}.B"])
    for stage in spec.matrices.values():  # One array holds each of these groups.
        together += [[f"{part}.bias" for part in stage.projections], list(stage.head_norms)]
    for name, shape in shapes.items():
        if name.removesuffix(".weight") in matrices:  # As BitDelta saves a Mixtral's experts.
            raise BadFile(f"{delta.name} holds {name} whole, not as a delta. Make one with `ingot delta create`.")
        if shape != wanted.get(name):
            has = f"calls for {list(wanted[name])}" if name in wanted else "has no place for it"
            raise BadFile(f"{delta.name} holds {name} {list(shape)}, but {base.name} {has}. {_OTHER_BASE}")
    for names in together:
        if (missing := [each for each in names if each not in shapes]) and missing != names:
            raise BadFile(f"{delta.name} lacks {missing[0]}, which {base.name} calls for. {_OTHER_BASE}")
