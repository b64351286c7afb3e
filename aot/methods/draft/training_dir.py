"""The folder that a head is trained in. It keeps an unfinished run, so that the same command can resume it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aot.methods.draft.head import FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE
from runtime.system import disk
from runtime.system.errors import IngotError
from runtime.system.files import read_json
from runtime.system.locks import file_lock

WORK_FOLDER, PLAN_FILE = "unfinished", "plan.json"
_HEAD_FILES = (WEIGHTS_FILE, METADATA_FILE, "config.json")  # The last marks a head as whole.
_GO_ON = "Make room, and run the command again to go on."


def check_place(output: Path, force: bool) -> None:
    if os.path.lexists(output) and (held := set(os.listdir(output)) if output.is_dir() else {""}):
        is_ours = METADATA_FILE in held or (output / WORK_FOLDER / PLAN_FILE).exists()
        if not is_ours or held - {*_HEAD_FILES, WORK_FOLDER}:
            raise IngotError(f"{output} exists, and holds something other than a head of ours. Give another --output.")
        if WORK_FOLDER not in held and not force:
            raise IngotError(f"{output} is a draft head already. Give another --output, or --force to replace it.")


@contextmanager
def training_dir(output: Path, plan: dict[str, object], force: bool) -> Iterator[Path]:
    """Yield a locked folder to work in. On success the head's files move up from it, and the rest is removed.

    `plan` is what a run must share with the one that it resumes.
    """

    def refuse() -> None:
        raise IngotError(f"Another run is training in {output}. Wait for it, or give another --output.")

    check_place(output, force)
    work = output / WORK_FOLDER
    work.mkdir(parents=True, exist_ok=True)
    plan = {"format_version": FORMAT_VERSION, **plan}
    with disk.writing(output, _GO_ON), file_lock(work / PLAN_FILE, if_busy=refuse):
        saved = list(work.glob("*.safetensors"))
        begun = read_json(work / PLAN_FILE) if saved else {}
        if begun != plan:
            if saved and not force:
                changed = next((name for name in plan if plan[name] != begun.get(name)), "plan")
                raise IngotError(
                    f"{output} holds an unfinished run with another {changed}. Give the same one to go on with it,"
                    " or --force to start again."
                )
            for path in saved:
                path.unlink()
            (work / PLAN_FILE).write_text(json.dumps(plan) + "\n", encoding="utf-8")  # In place: it is the lock.
        yield work
        (output / _HEAD_FILES[-1]).unlink(missing_ok=True)
        for name in _HEAD_FILES:
            (work / name).replace(output / name)
        shutil.rmtree(work)
