"""Time a model that is cut into ranges on the CPU against the whole one, which gives the cost of a cut."""

import argparse
from functools import partial
from statistics import median

from benchmarks.rounds import in_step, ratio
from benchmarks.shapes import SHAPES, random_build
from runtime import Engine, IngotError, Reply, Sampling, Speculation
from runtime.bench.speed import random_prompt, speeds
from runtime.system.errors import report_errors

PROMPT_TOKENS, NEW_TOKENS = 128, 128


def engine(shape: str, ranges: int) -> Engine:
    count = SHAPES[shape]["num_hidden_layers"]
    layers = ",".join(str((count + at) // ranges) for at in range(ranges))
    split = [f"--backend={','.join(['cpu'] * ranges)}", f"--layers={layers}"] if ranges > 1 else []
    return Engine(random_build(shape, *split), speculation=Speculation(method="off"))


def reply(model: Engine) -> Reply:
    prompt = random_prompt(model.manifest.shape.vocab_size, PROMPT_TOKENS)
    return model.generate(prompt, Sampling(temperature=0), max_tokens=NEW_TOKENS, ignore_eos=True, reuse_prefix=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.split", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["135m", "1.1b"], help="default: %(default)s")
    parser.add_argument("--ranges", nargs="+", type=int, default=[2, 16], help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    options = parser.parse_args()
    print("| Shape | Ranges | Prefill, over one | Decode | µs for each cut |\n| --- | --- | --- | --- | --- |")
    with report_errors():
        for shape in options.shapes:
            contenders = {str(count): partial(reply, engine(shape, count)) for count in (1, *options.ranges)}
            replies = in_step(contenders, options.rounds)
            if len({tuple(each.token_ids) for rounds in replies.values() for each in rounds}) > 1:
                raise IngotError("The greedy answers differ between splits.")
            whole = [*zip(*map(speeds, replies.pop("1")), strict=True)]
            for name, rounds in replies.items():
                own = [*zip(*map(speeds, rounds), strict=True)]
                cost = median(1e6 / a - 1e6 / b for a, b in zip(own[1], whole[1], strict=True)) / (int(name) - 1)
                print(f"| {shape} | {name} | {ratio(own[0], whole[0])} | {ratio(own[1], whole[1])} | {cost:.0f} |")


if __name__ == "__main__":
    main()
