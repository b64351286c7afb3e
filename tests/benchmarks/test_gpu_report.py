"""The GPU report: that no part can lose another's result, how it judges, and a whole run from a pack."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import checks, dispatches, pack, summary
from benchmarks.gpu.cases import CHECKS, PEER
from benchmarks.gpu.parts import Runner
from benchmarks.gpu.report import Report
from tests.conftest import ROOT, need_device, run


def test_each_way_that_a_part_ends_is_in_the_file_at_once(tmp_path):
    (tmp_path / "ends.py").write_text(
        "import os, time\n"
        "def fine(folder): return {'name': folder.name}\n"
        "def raises(): raise ValueError('no good')\n"
        "def crashes(): os.kill(os.getpid(), 9)\n"
        "def hangs(): time.sleep(60)\n"
    )
    path = tmp_path / "report.json"
    runner = Runner(60, os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path}"}, Report(path).add)

    def saved(function, limit=30, **arguments):
        runner.run({"kind": "test"}, limit, f"ends:{function}", **arguments)
        part = json.loads(path.read_text())["parts"][-1]
        return part["status"], part.get("reason") or part["name"]

    assert saved("raises") == ("error", "no good")
    assert saved("crashes") == ("error", "It was killed by signal 9.")
    assert saved("hangs", limit=1) == ("timed out", "It took over 1 seconds.")
    assert saved("fine", folder=Path("a/b")) == ("ok", "b")
    runner.stop()
    assert saved("hangs") == ("skipped", "No time was left.")


@pytest.mark.parametrize(
    ("name", "wrong_rows", "status"),
    [("int4", 0, "ok"), ("7b-int4", 1, "wrong"), ("f16", 0, "wrong"), ("experts", 2, "ok"), ("experts", 6, "wrong")],
)
def test_only_experts_may_have_a_few_wrong_rows(name, wrong_rows, status):
    expected = np.ones((20, 8), np.float32)
    found = expected * 1.02
    found[:wrong_rows] = 0
    assert checks.judge(name, {"step": found}, {"step": expected})["status"] == status


def test_ratios_are_taken_within_rounds():
    def part(target, number, speed):
        speeds = dict.fromkeys(["prefill", "decode", "decode_long", "long_over_short"], speed) | {"step_ms": {"1": 1}}
        return {"kind": "timing", "build": "7b-int4", "target": target, "round": number, "status": "ok", **speeds}

    parts = [part("cuda:sm_80", 1, 8), part("cuda:sm_80", 2, 100), part(PEER, 1, 16)]
    parts += [part("cuda:sm_80-portable", 1, 2), part("vulkan:portable", 1, 1)]
    ratios = summary.timings(parts)[0]["ratios"]
    assert {name: each["decode"] for name, each in ratios.items()} == {PEER: 0.5, "cuda:sm_80-portable": 4}


def test_shares_are_of_the_median_step_on_the_device(tmp_path):
    events = [{"cat": "cuda_driver", "name": "cuLaunchKernel", "dur": 50}, {"name": "process_name"}]
    for attend in (900, 6, 6):
        events += [{"cat": "kernel", "name": name, "dur": us} for name, us in [("a_kernel", attend), *[("b", 1)] * 2]]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert dispatches.summarize(dispatches.trace_events(trace), 3) == [
        {"name": "a", "calls": 1, "us": 6, "share": 0.75},
        {"name": "b", "calls": 2, "us": 2, "share": 0.25},
    ]


@pytest.mark.slow
def test_a_pack_runs_with_only_numpy(tmp_path):
    need_device("vulkan")
    options = ["--output", tmp_path / "pack", "--targets", "vulkan:portable", "--shapes", "tiny", "--pythons"]
    run([sys.executable, "-m", pack.__name__, *options], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (next(tmp_path.glob("bare/lib/*/site-packages")) / each.name).symlink_to(each)
    options = ["--pack", tmp_path / "pack", "--output", tmp_path / "report.json", "--shapes", "tiny", "--rounds", 1]
    result = run([tmp_path / "bare/bin/python", "-m", "benchmarks.gpu.report", *options], cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    passed = {
        (each["kind"], each.get("build"))
        for each in json.loads((tmp_path / "report.json").read_text())["parts"]
        if each["status"] == "ok"
    }
    assert passed >= {("check", each) for each in CHECKS}
    assert passed >= {("timing", "tiny-int4"), ("dispatches", "tiny-int4"), ("threads", "1.1b-int4")}
    assert passed >= {("crossing", "split"), ("crossing", "cpu-experts")}
