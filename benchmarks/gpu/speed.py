"""Time Ingot int4 on each GPU backend that is here, against transformers in f16 if torch has CUDA."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from aot.targets import GPU_BACKENDS
from benchmarks.rounds import Speeds, interleave, ratio
from benchmarks.shapes import SHAPES, random_build
from runtime import Engine, IngotError, Sampling
from runtime.bench.speed import measure, random_prompt
from runtime.format.batch import Batch, Chunk
from runtime.system import hardware
from runtime.system.errors import report_errors

PROMPT_TOKENS, NEW_TOKENS = 128, 64
ROWS = (1, 2, 8, 16, 64)
_PEER = "transformers"


def transformers_peer(shape: str) -> Callable[[], Speeds]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPES[shape]), dtype=torch.float16)
        prompt = torch.tensor([random_prompt(SHAPES[shape]["vocab_size"], PROMPT_TOKENS)])

    @torch.inference_mode()
    def run() -> Speeds:
        tokens, cache, marks = prompt, None, [time.perf_counter()]
        for _ in range(NEW_TOKENS + 1):
            output = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            tokens.item()  # Waits for the GPU, as streaming a token must.
            marks.append(time.perf_counter())
        return PROMPT_TOKENS / (marks[1] - marks[0]), NEW_TOKENS / (marks[-1] - marks[1])

    return run


def step_milliseconds(engine: Engine, rows: int) -> float:
    """With logits for each row, as when draft tokens are verified."""
    batch, marks = Batch.causal([Chunk([5] * rows, range(PROMPT_TOKENS + rows), rows)]), [time.perf_counter()]
    for _ in range(9):
        engine.step(batch)
        marks.append(time.perf_counter())
    return 1000 * median(end - start for start, end in pairwise(marks))


def compare(shape: str, backends: list[str], rounds: int) -> list[str]:
    engines = {each: Engine(random_build(shape, f"--backend={each}"), cache_slots=1024) for each in backends}
    contenders: dict[str, Callable[[], Speeds]] = {
        name: partial(measure, engine, PROMPT_TOKENS, NEW_TOKENS, Sampling(temperature=0))
        for name, engine in engines.items()
    }
    contenders |= {_PEER: transformers_peer(shape)} if torch.cuda.is_available() else {}
    speeds, lines = {name: list(zip(*each, strict=True)) for name, each in interleave(contenders, rounds).items()}, []
    for name, stages in speeds.items():
        cells = [shape, name]
        for stage, own in enumerate(stages):
            cells += [
                f"{median(own):,.0f}",
                ratio(own, speeds[_PEER][stage]) if _PEER in speeds.keys() - {name} else "",
            ]
        cells.append(", ".join(f"{step_milliseconds(engines[name], each):.1f}" for each in ROWS if name in engines))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.speed", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1.1b", "7b"])
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        backends = [name for name in GPU_BACKENDS if any(not each.is_software for each in hardware.devices(name))]
        if not backends:
            raise IngotError("This machine has no GPU. `ingot devices` says what each backend needs.")
        lines = [line for shape in options.shapes for line in compare(shape, backends, options.rounds)]
        print(f"| Shape | Runtime | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio | Step of {ROWS} rows, ms |")
        print("| --- " * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
