"""Makes a timed build's random weights where the report runs, in seconds and with only NumPy."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.cases import RECIPE_FILE, build_folder
from runtime.format.manifest import WEIGHTS_FILES, Manifest
from runtime.system.digests import Digest, file_sha256

_SLACK = 2**16  # Items. Each parameter starts at another place in a shared random array, so that no two are alike.


class Recipe(NamedTuple):
    """How to fill one parameter."""

    size: int  # In bytes.
    dtype: str
    values: list[float] | None  # All of it if they fill it, and else those to draw from. None is any bytes.


def write(root: Path, name: str, targets: list[str]) -> dict[str, Any]:
    """Write one weight file, and complete each target's build with it."""
    folders = [build_folder(root, each, name) for each in targets]
    recipes = {key: Recipe(*each) for key, each in json.loads((folders[0] / RECIPE_FILE).read_text()).items()}
    random, index = np.random.default_rng(0), rt.ParameterIndex()

    @cache
    def pool(count: int, dtype: str, values: tuple[float, ...]) -> NDArray[Any]:
        drawn = np.frombuffer(bytearray(random.bytes(count + _SLACK)), np.uint8)
        return np.array(values, dtype)[drawn % len(values)] if values else drawn

    for key, (size, dtype, values) in recipes.items():
        count, start = size // np.dtype(dtype).itemsize, random.integers(_SLACK)
        is_whole = values and len(values) == count
        array = np.array(values, dtype) if is_whole else pool(count, dtype, tuple(values or ()))[start:][:count]
        index.add_buffer(key, array.view(np.uint8))
    path, file_name = root / f"{name}.irpa", WEIGHTS_FILES["irpa"]
    index.create_archive_file(str(path))
    digest = Digest(size=path.stat().st_size, sha256=file_sha256(path))
    for folder in folders:
        (folder / file_name).symlink_to(path)  # A hard link would touch the file, which would then be hashed again.
        manifest = Manifest.load(folder)
        replace(manifest, files=manifest.files | {file_name: digest}).save(folder)
    return {"bytes": digest["size"]}
