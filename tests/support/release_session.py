"""What a user did with the release. It runs as a script on the release's code, in a folder that holds its inputs.

It imports nothing of today's. It stores one of everything, and in answers.json what each gave.
"""

import io
import json
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from aot import export
from ui import cli

EXACT = ["--quantization=none", "--precision=f32"]
WITH_EVERYTHING = [*EXACT, "--tenants=1", "--thresholds=thresholds.json", "--draft=./head"]
PROMPT = "The quick brown fox"
REPLY = ["--max-tokens=24", "--ignore-eos", "--json"]
# The options of `ingot generate`, by what they show.
CASES = {
    "base": ["--temperature=0"],
    "penalized": ["--temperature=0", "--repetition-penalty=2"],
    "tenant": ["--temperature=0", "--delta=tuned=delta", "--tenant=tuned"],
    "drafted": ["--temperature=0", "--speculate=eagle", "--total-token=4"],
}
CHAT = ["build", "--temperature=0", "--max-tokens=8"]


def stdout_of(main, *words, typed=""):
    stdin, sys.stdin = sys.stdin, io.TextIOWrapper(io.BytesIO(typed.encode()), "utf-8")
    try:
        with redirect_stdout(io.StringIO()) as output:
            main(list(map(str, words)))
    finally:
        sys.stdin = stdin
    return output.getvalue()


def ingot(*words, typed=""):
    return stdout_of(cli.main, *words, typed=typed)


def built(model, *options):
    return Path(stdout_of(export.main, f"--model={model}", "--backend=cpu", *options).splitlines()[-1])


def answer(model, *options):
    return json.loads(ingot("generate", model, PROMPT, *REPLY, *options))


def store_everything():
    text = ["--calibration=text.txt", "--passages=2"]
    ingot("delta", "create", "--base=./llama", "--finetune=./tuned", "--steps=0", "-o", "delta")
    ingot("calibrate", "./llama", *text, "-o", "thresholds.json")
    ingot("draft", "train", "./llama", "--text=text.txt", "--minutes=0.03", "-o", "head")
    ingot("experts", "calibrate", "./mixtral", *text, "-o", "pruning.json")
    shutil.copytree(built("./llama", *WITH_EVERYTHING), "build")
    pruned = ["--expert-bits=2.5", "--calibration=none", "--prune-experts=pruning.json"]
    shutil.copytree(built("./mixtral", *pruned), "experts")
    deployed = ["--replicas=1", "--threads=1", "--store=store", "--write-config=serve.yaml"]
    ingot("serve", "build", "--delta=tuned=delta", *deployed)
    ingot("chat", *CHAT, "--system=Be brief.", typed="café\nAnd then?\n/save chat.json\n")

    answers = {name: answer("build", *options) for name, options in CASES.items()}
    answers["experts"] = answer("experts", "--temperature=0")
    answers["chat"] = ingot("chat", *CHAT, "--open=chat.json", typed="Go on.\n/save longer.json\n")
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    assert Path(cli.__file__).is_relative_to(sys.argv[1]), "These are not the release's packages."
    torch.set_num_threads(1)
    store_everything()
