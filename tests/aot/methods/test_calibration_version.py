"""Holds what `keying.VERSION` stands for. Stored calibrations are reused for as long as it stays the same.

If the method's output changes on purpose, raise the version and record the new output here.
"""

import json

import numpy as np
import pytest
import torch

from aot.architectures.registry import parse_spec
from aot.cache import keys
from aot.checkpoint.source import CheckpointSource
from aot.methods.awq import text as builtin
from aot.methods.experts.allocation import ExpertBudget
from aot.methods.gptq import keying, text
from aot.methods.gptq.allocation import BitBudget
from aot.methods.gptq.calibration import Calibration, calibrate
from aot.methods.saving import ResumeState
from aot.model.decoder import Model
from aot.model.mix import with_input_scales
from aot.quant.formats import dequantize
from aot.quant.matrices import join_rows
from runtime.format.manifest import TextSettings
from tests.support import tiny

SHAPE = dict(num_hidden_layers=2, vocab_size=128, hidden_size=128, intermediate_size=256, num_attention_heads=4)
DENSE = parse_spec(SHAPE | {"model_type": "llama"}, "dense")
MIXTRAL = parse_spec(
    SHAPE | dict(model_type="mixtral", num_hidden_layers=1, num_key_value_heads=4, num_local_experts=4), "mixtral"
)

GOLDEN = {
    2: {
        "distances": [0.0999, 0.0875, 0.1035, 0.0940, 0.1017, 0.0936, 0.0990, 0.1365],
        "formats": "int6, int5, int5, int6, int6 int5 int5, int3, int3_zero128, int4, int4_zero128 int3 int3, int6",
        "widths": ["int3_zero128", "int1_zero128", "int3_zero128", "int1_zero128"],
        "losses": [339.3, 124.7, 741.8, 110.0],
        "keys": ["f09d854591321acc", "77e4c78c67695748", "acd2832adb772942"],
        "passages": [(16, 512), (32, 512)],
        "builtin": "b94cfd1f817719c7",
    }
}


def calibrated(config, quantization, bits, for_experts, folder):
    """The weights and tokens come from NumPy's legacy generator, whose numbers never change."""
    random = np.random.RandomState(0)
    shapes = {name: shape for name, shape in config.tensor_shapes.items() if len(shape) == 2}
    tensors = {
        name: random.standard_normal(shape) * random.uniform(0.03, 0.2) for name, shape in sorted(shapes.items())
    }
    tensors |= {name: random.uniform(0.2, 2, 128) for name in sorted(config.vector_sizes)}
    tensors = {name: torch.from_numpy(each).float() for name, each in tensors.items()}
    tokens = torch.from_numpy(random.zipf(1.3, (16, 128)) % 128)

    def new_model(plan):
        settings = (config, quantization, "f16", "", ())
        return Model(*settings, with_input_scales(Model(*settings, plan), plan))

    formats = BitBudget(new_model, bits, pins_tables=False) if bits else {}
    calibrate(new_model, tensors, lambda: tokens, formats, for_experts, ResumeState(folder))
    return Calibration(folder), new_model, tensors


def test_the_codes(tmp_path):
    """Codes differ a little between processors, so each Linear's distance from its floats stands for them."""
    found, new_model, tensors = calibrated(DENSE, "int4", None, None, tmp_path)
    distances = []
    for name, stage in DENSE.matrices.items():
        exact = join_rows([tensors[f"{each}.weight"] for each in stage.projections], stage.is_gated)
        rounded = dequantize(*found.packed(name), new_model({}).matrices[name].fmt)
        rounded *= found.scalings()[name].input_scales
        distances.append(((rounded - exact).norm() / exact.norm()).item())
    assert distances == pytest.approx(GOLDEN[keying.VERSION]["distances"], rel=0.02)


def test_the_formats_that_a_budget_buys(tmp_path):
    plan = calibrated(DENSE, "mixed", 5, None, tmp_path)[0].plan
    assert ", ".join(plan[name].fmt for name in sorted(plan)) == GOLDEN[keying.VERSION]["formats"]


def test_the_experts_statistics_and_widths(tmp_path):
    found = calibrated(MIXTRAL, "mixed", None, ExpertBudget(8, "error"), tmp_path)[0]
    (statistics,) = found.statistics(MIXTRAL)
    widths = [found.plan[f"layers.0.down_proj.{expert}"].fmt for expert in range(4)]
    assert widths == GOLDEN[keying.VERSION]["widths"]
    assert [each[1] for each in statistics.loss] == pytest.approx(GOLDEN[keying.VERSION]["losses"], rel=0.03)


def test_the_keys(tmp_path):
    """A key that changed by accident would leave every stored calibration unused."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    weights = keying.HashedWeights(CheckpointSource.open(str(tmp_path)), lambda: None).hash
    own_text = keying.writer_inputs(tiny.sentencepiece_tokenizer(), TextSettings(tiny.TEMPLATE, {}, [2], "Be brief."))
    found = [
        keying.calibration_key(weights, DENSE, [[1, 2]], keying.Rounding("int4", None, {}, None)),
        keying.calibration_key(weights, DENSE, own_text, keying.Rounding("mixed", (4.5, False, []), {}, None)),
        keying.calibration_key(
            weights, MIXTRAL, own_text, keying.Rounding("mixed", None, {}, ExpertBudget(8, "error"))
        ),
    ]
    assert found == GOLDEN[keying.VERSION]["keys"]
    assert [text.size(DENSE), text.size(MIXTRAL)] == GOLDEN[keying.VERSION]["passages"]
    assert keys.key(builtin.CHATS, builtin.PROSE, builtin.CODE, builtin.LANGUAGES) == GOLDEN[keying.VERSION]["builtin"]
