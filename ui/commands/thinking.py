"""The options for a thinking model, which `generate`, `chat` and `serve` share."""

import argparse

from runtime.format.builds import whole_number
from runtime.text.thoughts import EFFORTS, Thinking


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("thinking, for a model that can").add_argument
    add("--think", action=argparse.BooleanOptionalAction, help="think before answering (default: the model's way)")
    add("--reasoning-effort", choices=EFFORTS, help="for a model that takes one, as gpt-oss does")
    add("--thinking-budget", type=whole_number(0, 2**31), metavar="N", help="end a thought after N tokens")


def chosen(options: argparse.Namespace) -> Thinking:
    return Thinking.of_effort(options.reasoning_effort, options.think, options.thinking_budget)
