"""Check this machine's GPUs against its CPU, time them, and write one JSON file. See docs/gpu-report.md."""

import argparse
import json
import operator
import os
import shutil
import signal
import sys
import tarfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu import pack, summary
from benchmarks.gpu.cases import CHECKS, PACK_FOLDER, PEER, THREADS_BUILD, TIMED, build_folder, shape_and_check
from benchmarks.gpu.parts import FAILURES, Part, Runner

FORMAT_VERSION = 1
THREADS = (16, 8, 4, 2, 1)
_SECONDS, _SOFTWARE_SECONDS = 540, 400  # The whole budget.
_PART_SHARE, _SOFTWARE_PART_SHARE = 0.2, 0.5  # Of the budget. A software driver may compile one build for minutes.
_CHECKS_SHARE = 0.35  # Likewise. Tiny checks that have not begun by then wait, so that a slow target stops no timing.
_BUILDING_SHARE = 0.6  # Likewise. The cache keeps what was built by then, for the next run.


class Report:
    """The JSON file, which is written again after each part."""

    def __init__(self, path: Path) -> None:
        self._path, self._began = path, time.monotonic()
        self.parts: list[Part] = []
        self.fields: dict[str, Any] = {"format_version": FORMAT_VERSION, "is_finished": False, "commit": pack.commit()}
        self.fields["began"] = datetime.now(UTC).isoformat(timespec="seconds")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.save()

    def add(self, part: Part) -> None:
        self.parts.append(part)
        self.save()
        if part["status"] != "skipped":
            print(f"{self.fields['seconds']:4} s  {summary.label(part)}: {part['status']}", file=sys.stderr, flush=True)

    def save(self) -> None:
        self.fields["seconds"] = round(time.monotonic() - self._began)
        draft = self._path.with_name(f"{self._path.name}.partial")
        contents = self.fields | {"timings": summary.timings(self.parts), "parts": self.parts}
        draft.write_text(json.dumps(contents, indent=1) + "\n")
        draft.replace(self._path)


class Schedule:
    """Runs the parts, the most valuable first."""

    def __init__(self, runner: Runner, root: Path, cpus: list[str], gpus: list[str], cores: int, limit: float) -> None:
        self._runner, self._root, self._cpus, self._gpus, self._cores = runner, root, cpus, gpus, cores
        self._limit, self._written = limit, set[str]()
        self._broken = set[tuple[str, str]]()  # Builds and targets that would only fail again.

    def run(self, shapes: Sequence[str], rounds: int) -> None:
        main, others = [TIMED[each][0] for each in shapes], [name for each in shapes for name in TIMED[each][1:]]
        late: list[tuple[str, str]] = []

        def check_if_early(name: str, gpu: str) -> None:
            if self._runner.elapsed < _CHECKS_SHARE * self._runner.seconds:
                self._check(name, gpu)
            else:
                late.append((name, gpu))

        # These are not timed, so they share the cores. Most of a check is the driver compiling kernels, on one core.
        jobs: list[Callable[[], None]] = [partial(self._write_weights, name) for name in main]
        jobs += [partial(check_if_early, name, gpu) for name in CHECKS for gpu in self._gpus]
        with ThreadPoolExecutor(max(1, min(self._cores // 2, 8))) as pool:
            try:
                list(pool.map(operator.call, jobs))
            except BaseException:
                self._runner.stop()  # Or the pool would wait for its children.
                raise
        for name in main:
            self._check_and_time(name)
        for name in main:
            for gpu in self._gpus:
                self._part("dispatches", name, gpu, "dispatches:shares", build=build_folder(self._root, gpu, name))
        for (name, check), gpu in product(CHECKS.items(), self._gpus):
            if check.like and (whole := build_folder(self._root, gpu, check.like)).exists():
                self._part(
                    "crossing", name, gpu, "timing:crossing", whole=whole, split=build_folder(self._root, gpu, name)
                )
        self._time_threads()
        for name, gpu in late:
            self._check(name, gpu)
        for name in others:
            self._check_and_time(name)
        for number, name in product(range(2, rounds + 1), main):
            self._time(name, number)

    def _check_and_time(self, name: str) -> None:
        self._write_weights(name)
        for gpu in self._gpus:
            self._check(name, gpu)
        self._time(name, 1)

    def _check(self, name: str, gpu: str) -> None:
        self._part("check", name, gpu, "checks:compare", root=self._root, name=name, target=gpu, cpu=self._cpus[0])

    def _time(self, name: str, number: int) -> None:
        """Time a round. Each contender has the device to itself, and each round begins with another."""
        shape, check = shape_and_check(name)
        contenders = [*self._gpus, *[PEER] * (check == "int4")]
        for turn in range(len(contenders)):
            if (each := contenders[(turn + number - 1) % len(contenders)]) == PEER:
                self._part("timing", name, PEER, "llama_bench:measure", {"round": number}, root=self._root, shape=shape)
            else:
                build = build_folder(self._root, each, name)
                self._part("timing", name, each, "timing:gpu", {"round": number}, build=build)

    def _time_threads(self) -> None:
        self._write_weights(THREADS_BUILD)
        build = build_folder(self._root, cpu := self._cpus[-1], THREADS_BUILD)
        for count in (each for each in THREADS if each <= self._cores):
            self._part("threads", THREADS_BUILD, cpu, "timing:cpu", {"threads": count}, build=build, threads=count)

    def _write_weights(self, name: str) -> None:
        targets = [each for each in (*self._cpus, *self._gpus) if build_folder(self._root, each, name).exists()]
        if targets and name not in self._written:
            self._written.add(name)
            labels, function = {"kind": "weights", "build": name}, f"{__package__}.weights:write"
            part = self._runner.run(labels, self._limit, function, root=self._root, name=name, targets=targets)
            if part["status"] in FAILURES:
                self._broken |= {(name, each) for each in targets}

    def _part(
        self, kind: str, name: str, target: str, function: str, more: Part | None = None, /, **given: Any
    ) -> None:
        labels = {"kind": kind, "build": name, "target": target, **(more or {})}
        needed = [] if target == PEER else [target, self._cpus[0]] if kind == "check" else [target]
        if target == PEER and not shutil.which(PEER):
            self._runner.skip(labels, f"{PEER} is not on the path.")
        elif not all(build_folder(self._root, each, name).exists() for each in needed):
            self._runner.skip(labels, "Its build was not made.")
        elif (name, target) in self._broken:
            self._runner.skip(labels, "An earlier part of this build failed.")
        else:
            status = self._runner.run(labels, self._limit, f"{__package__}.{function}", **given)["status"]
            if status in ("error", "timed out") and kind != "dispatches":
                self._broken.add((name, target))


def run(report: Report, runner: Runner, root: Path, options: argparse.Namespace) -> str | None:
    """Fill the report. Return what kept it from checking any GPU, if anything did."""

    def prepare(kind: str, function: str, limit: float = _PART_SHARE * _SECONDS, **given: Any) -> Part:
        return runner.run({"kind": kind}, limit, f"{__package__}.{function}", **given)

    if (machine := prepare("machine", "machine:describe"))["status"] != "ok":
        return "IREE's runtime does not start here. It needs NumPy, and a pack or `make setup`."
    packed = report.fields["pack"]
    if packed and packed["builder"] != machine["builder"]:
        print("warning: the pack was made from other code than this. Run `make gpu-pack` again.", file=sys.stderr)
    firsts = {each["backend"]: each for each in reversed(machine["devices"]) if each["backend"] != "cpu"}
    real = [backend for backend, device in firsts.items() if not device["is_software"]]
    runner.seconds = options.seconds or (_SECONDS if real else _SOFTWARE_SECONDS)
    shapes = options.shapes or (["1.1b", "7b"] if real else ["tiny"] if firsts else [])
    targets = (packed or prepare("targets", "machine:own_targets", backends=real or [*firsts])).get("targets", [])
    if targets and not packed:
        limit = _BUILDING_SHARE * runner.seconds
        prepare("building", "builds:make_all", limit, root=root, targets=targets, shapes=shapes)
    obstacles = prepare("obstacles", "machine:obstacles", root=root).get("targets", {})
    for target, obstacle in obstacles.items():
        if real and not (obstacle or target.partition(":")[0] in ("cpu", *real)):
            obstacles[target] = "its device is a software one, and this machine has a real GPU"
    report.fields["targets"] = {each: obstacles.get(each, "it was not built") or "runs" for each in targets}
    usable = [each for each, verdict in report.fields["targets"].items() if verdict == "runs"]
    cpus, gpus = ([each for each in usable if each.startswith("cpu:") == is_cpu] for is_cpu in (True, False))
    if cpus:
        limit = (_PART_SHARE if real else _SOFTWARE_PART_SHARE) * runner.seconds
        Schedule(runner, root, cpus, gpus, machine["cores"], limit).run(shapes if gpus else [], options.rounds)
    return None if cpus and gpus else f"The report needs a CPU target and a GPU target: {report.fields['targets']}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    parser.add_argument("--pack", type=Path, default=PACK_FOLDER, help="if it is not there, the builds are made here")
    parser.add_argument(
        "--seconds", type=float, help=f"for all parts (default: {_SECONDS}, or {_SOFTWARE_SECONDS} with no GPU)"
    )
    parser.add_argument("--shapes", nargs="*", choices=TIMED, help="default: 1.1b and 7b, or tiny on a software device")
    parser.add_argument("--rounds", type=int, default=3, help="of timings (default: %(default)s)")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the children and the weights go too.
    report = Report(options.output)
    with TemporaryDirectory(prefix="ingot-gpu-report-") as name:
        root = Path(name)
        try:
            report.fields["pack"] = pack.unpack(options.pack, root) if options.pack.exists() else None
        except (OSError, EOFError, ValueError, tarfile.TarError) as error:
            sys.exit(f"error: cannot read the pack in {options.pack} ({error}). Run `make gpu-pack` again.")
        # With no receipts from earlier runs, every known answer is checked.
        environment = {**os.environ, **pack.environment(root), "XDG_CACHE_HOME": str(root / "cache"), "TMPDIR": name}
        fault = run(report, Runner(options.seconds or _SECONDS, environment, report.add), root, options)
    report.fields["is_finished"] = True
    report.save()
    print(*summary.lines(report.parts), f"Wrote {options.output} in {report.fields['seconds']} seconds.", sep="\n")
    sys.exit(f"error: {fault}" if fault else any(each["status"] in FAILURES for each in report.parts))


if __name__ == "__main__":
    main()
