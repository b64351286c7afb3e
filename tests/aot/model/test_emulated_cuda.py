"""A whole CUDA build, in a process whose GPU is emulated."""

import json
import shutil
import sys

import numpy as np
import pytest

from runtime import Engine
from tests.conftest import EXACT, ROOT, export, random_tokens, run
from tests.support.ptx import child

# A prompt, a few tokens and then one each take their own entry point.
SCRIPT = """
import sys
import numpy as np
from runtime import Engine
from runtime.format.batch import Batch, Chunk

build, output, *tokens = sys.argv[1:]
engine, tokens = Engine(build), list(map(int, tokens))
chunks = [Chunk(tokens[start:stop], range(stop), stop - start) for start, stop in [(0, 40), (40, 45), (45, 46)]]
np.save(output, np.concatenate([engine.step(Batch.causal([each])) for each in chunks]))
assert engine.manifest.backend == "cuda" and "torch" not in sys.modules
"""


def test_a_cuda_build_passes_its_known_answer_and_gives_the_cpus_logits(one_layer, one_layer_build, tmp_path):
    build, tokens = export(one_layer[1], *EXACT, "--backend=cuda", "--target=sm_80"), random_tokens(46)
    result = run(child.python("-c", SCRIPT, build, tmp_path / "logits.npy", *tokens))
    assert (result.returncode, result.stderr) == (0, "")
    expected = Engine(one_layer_build).logits(tokens)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-4)


def test_a_fault_in_a_kernel_fails_the_step_and_is_shown(one_layer):
    build = export(one_layer[1], *EXACT, "--backend=cuda", "--target=sm_80")
    forget = "from tests.support.ptx.arithmetic import OPERATIONS; del OPERATIONS['fma']"
    result = run(child.python("-c", f"{forget}; import runtime; runtime.Engine({str(build)!r}).logits([5])"))
    assert result.returncode == 1
    assert "unknown instruction: `fma" in result.stderr
    assert "failed in a step" in result.stderr


def test_a_decode_step_waits_once_and_allocates_nothing(one_layer):
    build = export(one_layer[1], *EXACT, "--backend=cuda", "--target=sm_80")
    if not shutil.which("cc"):
        pytest.skip("not run: the stand-in needs a C compiler, `cc`")
    result = run([sys.executable, "-m", "benchmarks.gpu.calls", build, "--steps=2"], cwd=ROOT, check=True)
    calls = json.loads(result.stdout)
    assert calls.keys() == {"cuCtxSetCurrent", "cuEventRecord", "cuEventSynchronize", "cuLaunchKernel"}
    assert calls["cuEventSynchronize"] == 1
