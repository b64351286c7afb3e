"""`ingot run`, `generate` and `chat`: a model's replies in the terminal."""

from __future__ import annotations

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import runtime
from runtime import IngotError
from runtime.system.files import parse_json, read_text, user_path
from ui.commands import loading, thinking
from ui.commands.common import count, refuse_options
from ui.commands.prompt_input import read_prompt
from ui.terminal import output

_LONGEST_SCHEMA = 1_000_000  # Characters, white space included.
_UNSET = object()
_SAMPLING_HELP = {
    "temperature": "0 is greedy",
    "top_k": "keep only the K most probable tokens; 0 is off",
    "top_p": "keep the most probable tokens that make up this share",
    "min_p": "drop tokens less probable than this share of the top one",
    "repetition_penalty": "above 1 discourages tokens of the prompt and the reply",
    "presence_penalty": "discourages tokens of the reply",
    "frequency_penalty": "discourages tokens of the reply, by how often they came",
    "seed": "makes a reply repeatable",
}


def add_commands(commands: Any) -> None:
    run = loading.add_model_command(commands, "run", _run, has_json=True)
    generate = loading.add_model_command(commands, "generate", _generate, has_json=True)
    chat = loading.add_model_command(commands, "chat", _chat, loading.DEFAULT_MODEL)
    for each in (run, generate):
        _add_prompt_options(each)
    for each in (run, chat):
        each.add_argument(
            "--open", metavar="NAME", help="go on with a saved chat: its name, or a path that ends in .json"
        )
    for each, window in [(run, "auto in a chat, else off"), (generate, "off"), (chat, "auto")]:
        loading.add_window(each, window)
        _add_reply_options(each)
    run.set_defaults(window=_UNSET, takes_words=True)


def _add_prompt_options(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_argument("prompt", metavar="[PROMPT]", help="a user's turn; any piped text follows it")
    prompt.required = False  # With nargs="?", argparse would not find a PROMPT that comes after an option.
    help_text = "add this file's text to the prompt; repeatable. Here or as PROMPT, - is standard input"
    parser.add_argument("-f", "--file", action="append", default=[], metavar="FILE", help=help_text)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--raw", action="store_true", help="PROMPT is plain text to continue")
    kind.add_argument("--token-ids", action="store_true", help="PROMPT is comma-separated token ids")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's stop tokens")
    help_text = "hold the answer to the JSON Schema in this file"
    parser.add_argument("--schema", type=Path, metavar="FILE", help=help_text)


def _add_reply_options(parser: argparse.ArgumentParser) -> None:
    from runtime.scheduler.sampling import SamplingParams

    parser.add_argument("--system", metavar="TEXT", help="system prompt (default: the model's)")
    parser.add_argument("--max-tokens", type=count, metavar="N", help="default: as many as the context holds")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end the reply here; repeatable")
    thinking.add_options(parser)
    group = parser.add_argument_group("sampling")
    for name, usual in SamplingParams()._asdict().items():
        kind = float if isinstance(usual, float) else int
        default = "" if usual is None else f" (default: the model's, or {usual})"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="X", help=_SAMPLING_HELP[name] + default)


def _sampling(options: argparse.Namespace) -> runtime.Sampling:
    return runtime.Sampling(**{field.name: getattr(options, field.name) for field in fields(runtime.Sampling)})


def _run(options: argparse.Namespace) -> None:
    """Chat with a model, or answer one prompt."""
    is_for_one = any(getattr(options, name) for name in ("file", "raw", "token_ids", "schema", "json", "ignore_eos"))
    is_for_one = is_for_one or options.prompt is not None
    if is_for_one:
        refuse_options(options, ["open"], "is for a chat. Leave out it, or the prompt and its options.")
    is_chat = not is_for_one and (options.open or os.isatty(0))
    if options.window is _UNSET:
        options.window = "auto" if is_chat else None
    (_chat if is_chat else _generate)(options)


def _read_schema(given: Path) -> dict[str, Any]:
    """Return the schema, which is checked now so that a wrong one does not wait for a build."""
    from runtime.constraints.schemas import Schema, enforceable

    try:
        schema = parse_json(read_text(user_path(given), _LONGEST_SCHEMA))
    except ValueError as error:
        raise IngotError(
            f"{given} is not JSON of under {_LONGEST_SCHEMA:,} characters ({error}). Correct it."
        ) from None
    if not isinstance(schema, dict):
        raise IngotError(f'{given} must hold a JSON Schema, such as {{"type": "object"}}.')
    enforceable(Schema(schema, f"The schema in {given}"))
    return schema


def _generate(options: argparse.Namespace) -> None:
    """Answer one prompt."""
    sampling = _sampling(options)
    if options.raw or options.token_ids:
        cause = "needs the chat template, which --raw and --token-ids skip. Leave one of them out."
        refuse_options(options, ["system", "schema", "think", "reasoning_effort", "thinking_budget"], cause)
    schema = options.schema and _read_schema(options.schema)
    prompt: Any = read_prompt(options.prompt, options.file)
    if not prompt or not (options.raw or prompt.strip()):
        raise IngotError('The prompt is empty. Give some text, as in: ingot run MODEL "Hello"')
    if options.token_ids:
        try:
            prompt = [int(each) for each in prompt.replace(",", " ").split()]
        except ValueError:
            raise IngotError("With --token-ids, the prompt must be whole numbers, as in 1,15,42.") from None
    engine = loading.engine(options)
    if engine.limits.is_cut_by_memory:
        output.tell(str(engine.limits), faint=True)
    if options.deltas and not options.tenant:
        output.tell("The base answers. Pick a tenant with --tenant.", faint=True)
    limits = {name: getattr(options, name) for name in ("tenant", "max_tokens", "stop", "ignore_eos")}
    if options.raw or options.token_ids:
        reply = engine.generate(prompt, sampling, **limits)
    else:
        from runtime.text.template import exchange, system_messages

        messages = [*system_messages(options.system), *exchange(prompt)]
        reply = engine.chat(messages, sampling, thinking=thinking.chosen(options), schema=schema, **limits)
    if reply.notice:
        output.tell(f"warning: {reply.notice}")
    if options.json:
        output.print_json(reply.finish(), engine)
    else:
        output.stream(reply, engine, options.tenant)
    if schema is not None and reply.finish_reason == "length":
        output.tell("warning: the reply ran out of tokens, so its JSON is cut short. Raise --max-tokens.")


def _chat(options: argparse.Namespace) -> None:
    """Chat in the terminal."""
    from ui.chat import saved
    from ui.chat.session import ChatSession
    from ui.terminal import shell

    sampling = _sampling(options)
    file = shell.chat_file(options.open) if options.open else None
    contents = saved.read(file) if file else saved.SavedChat(None, [])
    chat = ChatSession(loading.model_pool(options))
    chat.restore(contents, file)
    chat.system = chat.system if options.system is None else options.system
    shell.Shell(chat, sampling, thinking.chosen(options), max_tokens=options.max_tokens, stop=options.stop).run()
