"""The names that `ingot list` shows, and what they stand for wherever a MODEL is given.

Every build has one. `ingot pull` records the name that it gives. Any other follows from the build: its model's name,
and a tag for the options that are not the default, as in `smollm2_360m:int8`.
"""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from aot import catalog
from aot.cache import keys, provenance, pulled, store, upkeep
from aot.cache.upkeep import CachedBuild
from runtime.format.builds import PLACEMENT_OPTIONS, REFUSE_ON_STDOUT, check_options, is_build
from runtime.format.manifest import MIXED, Manifest, weight_format
from runtime.format.split import Placement
from runtime.system import hardware
from runtime.system.advice import did_you_mean
from runtime.system.errors import IngotError, report_errors
from runtime.system.files import user_path

Options = Mapping[str, Any]  # An export's.
ROUNDING_OPTIONS = ("quantization", "bits", "calibration", "expert_bits", "expert_allocation", "expert_rule")


@dataclass(frozen=True)
class NamedBuild:
    name: str
    build: CachedBuild
    manifest: Manifest
    model: str | None = None  # The MODEL and the options that would make it again, where those are known.
    options: Options | None = None
    pulled_state: str | None = None  # If it was pulled.
    older: tuple[CachedBuild, ...] = ()  # Others of the same model and options, which it has replaced.
    is_listed: bool = True  # One that was pulled under another name is listed only by that.

    @property
    def folder(self) -> Path:
        return self.build.folder


def listed(artifacts: Path) -> list[NamedBuild]:
    """Return the models that are here, the newest first."""
    return _listed(_named(artifacts))


def find(artifacts: Path, name: str) -> NamedBuild:
    """Return the build that has this name or this folder, or else the usual one of this MODEL."""
    named = _named(artifacts)
    if is_build(name):
        manifest = Manifest.load(folder := user_path(name).resolve())
        found = next((each for each in _listed(named) if each.folder == folder), None)
        return found or NamedBuild(folder.name, CachedBuild(folder, manifest), manifest)
    if found := _lookup(named, name):
        return found
    with suppress(IngotError):
        row = catalog.find_row(name)
        source = provenance.source_id(row.hf_model_name)
        own = [
            each for each in named.values() if each.build.source == source and row.name in (None, each.manifest.model)
        ]
        if found := next((each for each in own if each.options == {}), own[0] if len(own) == 1 else None):
            return found
    close = did_you_mean(name, (each.name for each in named.values() if each.is_listed))
    raise IngotError(f"There is no model {name!r} here.{close} `ingot list` shows them, and `ingot pull` adds one.")


def resolve(artifacts: Path, model: str, options: Options) -> tuple[str, Options]:
    """Return what a MODEL and its options stand for: a build's folder, or else a source and the options to export with.

    A name stands for its build, unless the options ask for another or its files have changed since it was pulled.
    """
    return _resolved(_meant(artifacts, model), model, options)


def _resolved(found: NamedBuild | None, model: str, options: Options) -> tuple[str, Options]:
    if not found:
        return model, options
    has_options = _has_options(found, options)
    if _can_be_made(found) and (not has_options or _has_changed(found)):
        return str(found.model), _merged(found, options)
    if not has_options:
        way_out = "Its source is gone, so leave those options out."
        if found.model and not _is_gone(found.model):
            way_out = f"Leave those options out, or name its source: {found.model}"
        raise IngotError(f"{model} is {found.manifest.label}, and cannot be built otherwise. {way_out}")
    return str(found.folder), options


def recipe(artifacts: Path, model: str, options: Options) -> tuple[str, Options]:
    """Like `resolve`, but return the source of a name's build wherever that can be made again."""
    if (found := _meant(artifacts, model)) and _can_be_made(found):
        return str(found.model), _merged(found, options)
    return _resolved(found, model, options)


def source(artifacts: Path, model: str) -> str:
    """Return the MODEL that a name was built from, for work on its float weights. Any other MODEL stays as it is."""
    found = _meant(artifacts, model)
    return (found.model or str(found.folder)) if found else model


def find_row(artifacts: Path, model: str) -> catalog.Row:
    return catalog.find_row(model, lambda: (each.name for each in listed(artifacts)))


def usual_names(artifacts: Path) -> dict[Path, str]:
    """Return each build's name without the tag of its options, by its folder."""
    return _model_names([each for each in upkeep.builds(artifacts) if each.manifest])


@cache
def _default_devices(backends: tuple[str, ...]) -> list[hardware.Hardware]:
    with suppress(IngotError):
        return hardware.find_devices(backends, None)
    return []


def devices_for(manifest: Manifest) -> list[hardware.Hardware] | None:
    """Return the best device here for each shard, if the build can run on those."""
    if not (ranges := _default_devices(tuple(manifest.placement.backends))):
        return None
    devices = manifest.placement.of_shards(ranges, _default_devices(("cpu",))[0])
    return None if manifest.mismatch(devices) else devices


def _listed(named: Mapping[str, NamedBuild]) -> list[NamedBuild]:
    return sorted((each for each in named.values() if each.is_listed), key=lambda each: -each.build.made_at)


def _meant(artifacts: Path, model: str) -> NamedBuild | None:
    """Return the build that a MODEL names. A path keeps its meaning, and so does a row or an id that was not pulled."""
    if is_build(model):
        return None
    is_row, is_pulled = model in catalog.read_rows(), catalog.plain_name(model) in pulled.read(artifacts)
    if not is_row and os.path.lexists(user_path(model)):
        found = _lookup(_named(artifacts), model) if is_pulled else None
        return found if found and found.model == provenance.source_id(str(user_path(model).absolute())) else None
    if not is_pulled and (is_row or ("/" in model and ":" not in model)):
        return None
    found = _lookup(_named(artifacts), model)
    return None if found and not found.pulled_state and found.model == found.name else found


def _lookup(named: Mapping[str, NamedBuild], name: str) -> NamedBuild | None:
    if found := named.get(name) or named.get(catalog.plain_name(name)):
        return found
    for each in named.values():
        for build in (each.build, *each.older):
            if build.manifest and name == build.name:
                return NamedBuild(name, build, build.manifest, each.model)
    return None


def _named(artifacts: Path) -> dict[str, NamedBuild]:
    builds = {each.name: each for each in upkeep.builds(artifacts) if each.manifest}
    records = {name: each for name, each in pulled.read(artifacts).items() if each.build in builds}
    taken = {each.build for each in records.values()}
    named = {}
    for each in _by_own_name(list(builds.values())):
        record = records.get(each.name)
        is_other = record and record.build not in [build.name for build in (each.build, *each.older)]
        name = f"{each.name}:default" if is_other else each.name
        named[name] = replace(each, name=name, is_listed=each.build.name not in taken)
    for name, record in records.items():
        build, alike = builds[record.build], (named[name].build, *named[name].older) if name in named else ()
        assert build.manifest
        older = tuple(each for each in alike if each.name not in taken)
        named[name] = NamedBuild(name, build, build.manifest, record.model, record.options, record.state, older)
    return named


def _by_own_name(builds: list[CachedBuild]) -> list[NamedBuild]:
    """Name the builds by what they are. The newest of several alike has the name."""
    model_names, found = _model_names(builds), dict[str, NamedBuild]()
    for build in sorted(builds, key=lambda each: -each.made_at):
        assert build.manifest
        model, tag = model_names[build.folder], _tag(build.manifest)
        name = f"{model}{'-' if ':' in model else ':'}{tag}" if tag else model
        if name in found:
            found[name] = replace(found[name], older=(*found[name].older, build))
        else:
            made_from = model if _source_of(model) == build.source else build.source
            found[name] = NamedBuild(name, build, build.manifest, made_from, None if tag else {})
    return list(found.values())


def _model_names(builds: list[CachedBuild]) -> dict[Path, str]:
    """Return the name of each build's model. Where two models would share one, each gets a few digits of its own."""
    short = {row.hf_model_name: name for name, row in reversed(catalog.builtin_rows().items())}
    rivals = defaultdict[str, list[CachedBuild]](list)
    for each in builds:
        assert each.manifest
        rivals[short.get(each.manifest.model, each.manifest.model)].append(each)
    names: dict[Path, str] = {}
    for name, group in rivals.items():
        sources = {each.folder: each.source or each.name for each in group}  # Without a record, each may be another.
        recorded, newest = {each.source for each in group} - {None}, max(group, key=lambda each: each.made_at)
        owner = _source_of(name) or (len(recorded) < 2 and next(iter(recorded), newest.name))
        names |= {folder: name if each == owner else f"{name}-{keys.key(each)[:4]}" for folder, each in sources.items()}
    return names


def _source_of(name: str) -> str | None:
    """Return the source that a name means by itself, whatever is in the cache or in the current folder."""
    with suppress(IngotError, OSError):
        if (row := catalog.find_row(name)).name or not row.is_local:
            return provenance.source_id(row.hf_model_name)
    return None


def _tag(manifest: Manifest) -> str:
    is_usual = manifest.is_mix or manifest.quantization == MIXED
    parts = [
        not is_usual and weight_format(manifest.quantization, manifest.precision),
        manifest.bits and f"{manifest.bits:g}bit",
        manifest.expert_bits and f"experts{manifest.expert_bits:g}bit",
        manifest.expert_allocation and "allocated",
        manifest.calibration not in (None, "builtin") and not (manifest.bits or manifest.expert_bits) and "gptq",
        manifest.is_mix and not (manifest.calibration or manifest.random_weights) and "uncalibrated",
        manifest.precision == "f32" and manifest.quantization != "none" and "f32",
        manifest.kv_cache and "kv8",
        manifest.has_given_template and "template",
        manifest.tenants and "tenants",
        (manifest.draft and manifest.draft.name) != manifest.default_draft and "no" * (not manifest.draft) + "draft",
        manifest.thresholds and "sparse",
        manifest.skipping and "pruned",
        manifest.random_weights and "random",
        *_placement_tags(manifest.placement),
        not devices_for(manifest) and manifest.target,
    ]
    return "-".join(str(each) for each in parts if each)


def _placement_tags(placement: Placement) -> list[str]:
    if len(placement.backends) > 1:
        tags = [f"{backend}{count}" for backend, count in zip(placement.backends, placement.layers, strict=True)]
    else:
        tags = [each for each in placement.backends if each != "cpu"]
    return tags + [f"cpuexperts{placement.cpu_experts}"] * bool(placement.cpu_experts)


def _is_gone(model: str) -> bool:
    try:
        catalog.find_row(model)
    except IngotError:
        return True
    return False


def _can_be_made(found: NamedBuild) -> bool:
    if not found.model or found.options is None or _is_gone(found.model):
        return False
    return all(map(os.path.exists, pulled.paths(found.options)))


def _has_options(found: NamedBuild, options: Options) -> bool:
    try:
        check_options(found.folder, options)
    except IngotError:
        return False
    return not (options.get("quantization") == "int4" and found.manifest.is_mix)


def _has_changed(found: NamedBuild) -> bool:
    """Tell whether a name's row, or a local file that it was built from, is another than when it was pulled."""
    return found.pulled_state is not None and found.pulled_state != pulled.state(str(found.model), found.options or {})


def _merged(found: NamedBuild, options: Options) -> Options:
    """Return the given options over the name's own. Those that only make sense together are replaced together."""
    given = {name: value for name, value in options.items() if value is not None}
    dropped = [*ROUNDING_OPTIONS] if given.keys() & ROUNDING_OPTIONS else []
    backend, own = found.manifest.placement.backend, found.options or {}
    dropped += PLACEMENT_OPTIONS if given.get("backend", backend) != backend else ()
    return {**options, **{name: value for name, value in own.items() if name not in dropped}, **given}


def main() -> None:
    """Print the folder of a name's build, for `Engine`, which may not import this package."""
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument(REFUSE_ON_STDOUT, action="store_true")
    name = parser.parse_args().name
    with report_errors(sys.stdout):
        try:
            print(find(store.artifacts_folder(None), name).folder)
        except IngotError:
            if os.path.isdir(user_path(name)) or name.startswith(("/", ".", "~")):
                Manifest.load(user_path(name))  # It says what is wrong with the folder.
            raise


if __name__ == "__main__":
    main()
