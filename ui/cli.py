"""Run a language model, compiling it first if it is not in the cache."""

from __future__ import annotations

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import runtime
from runtime import IngotError
from runtime.format.builds import add_export_options, find_build, is_build
from runtime.format.manifest import Manifest
from runtime.scheduler.limits import MIN_WINDOW, Window
from runtime.system import cpu
from runtime.system.errors import report_errors
from runtime.system.hardware import find_device
from ui.commands import calibration, deltas, drafts, experts, inventory, perplexity, serving, thinking
from ui.commands.common import add_command, count, export_options, port_from, refuse_options
from ui.commands.prompt_input import read_prompt
from ui.terminal import output

# Nothing above imports NumPy or IREE. Those load inside `main`, which explains it if there is no memory for them.
if TYPE_CHECKING:
    from ui.chat.models import ModelPool

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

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


def _window(text: str) -> Window:
    if text in ("auto", "off"):
        return "auto" if text == "auto" else None
    if not text.isdecimal() or int(text) < MIN_WINDOW:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, off or a whole number of at least {MIN_WINDOW}")
    return int(text)


def _add_window(parser: argparse.ArgumentParser, default: str) -> None:
    help_text = (
        "evict old tokens to keep N; auto is the model's context, as far as memory allows (default: %(default)s)"
    )
    parser.add_argument("--window", type=_window, default=default, metavar="N|auto|off", help=help_text)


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


def _add_model_command(
    commands: Any, name: str, run: Any, default: str | None = None, has_json: bool = False
) -> argparse.ArgumentParser:
    """Add a subcommand that runs a MODEL, with the options for building and loading it."""
    parser = add_command(commands, name, run, has_json)
    add = parser.add_argument
    help_text = "a build's folder, a row of model_map.yaml, a Hugging Face id, a checkpoint's folder or a GGUF file"
    if default:
        add("model", metavar="MODEL", nargs="?", default=default, help=f"{help_text} (default: {default})")
    else:
        add("model", metavar="MODEL", help=help_text)
    add("--device", help="such as cpu, vulkan or cuda://1 (default: the backend's best)")
    add("--threads", type=count, metavar="N", help="at most this many (default: one per core)")
    help_text = "tokens cached (default: up to four contexts or windows, as far as memory allows)"
    add("--cache-slots", type=count, metavar="N", help=help_text)
    deltas.add_tenant_options(parser, can_pick=name != "serve")
    drafts.add_speculation_options(parser, "off" if name == "bench" else "auto")
    parser.set_defaults(window=None, tenant=None, delta_dir=None, export_options=add_export_options(parser))
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ingot", description=__doc__)
    parser.add_argument("--version", action="version", version=version("ingot-llm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = _add_model_command(commands, "generate", _generate, has_json=True)
    prompt = generate.add_argument("prompt", metavar="[PROMPT]", help="a user's turn; any piped text follows it")
    prompt.required = False  # With nargs="?", argparse would not find a PROMPT that comes after an option.
    help_text = "add this file's text to the prompt; repeatable. Here or as PROMPT, - is standard input"
    generate.add_argument("-f", "--file", action="append", default=[], metavar="FILE", help=help_text)
    kind = generate.add_mutually_exclusive_group()
    kind.add_argument("--raw", action="store_true", help="PROMPT is plain text to continue")
    kind.add_argument("--token-ids", action="store_true", help="PROMPT is comma-separated token ids")
    generate.add_argument("--ignore-eos", action="store_true", help="go on past the model's stop tokens")
    _add_window(generate, "off")
    _add_reply_options(generate)

    chat = _add_model_command(commands, "chat", _chat, DEFAULT_MODEL)
    chat.add_argument("--open", metavar="NAME", help="go on with a saved chat: its name, or a path that ends in .json")
    _add_window(chat, "auto")
    _add_reply_options(chat)

    timing = _add_model_command(commands, "bench", _bench, has_json=True)
    timing.add_argument("--prompt-tokens", type=count, default=128, metavar="N", help="default: 128")
    timing.add_argument("--new-tokens", type=count, default=64, metavar="N", help="default: 64")
    timing.add_argument("--profile", action="store_true", help="also time each kernel, the host and the memory")

    perplexity.add_options(_add_model_command(commands, "perplexity", _perplexity, has_json=True))

    ui = _add_model_command(commands, "ui", _ui, DEFAULT_MODEL)
    ui.set_defaults(model=None)  # The page then opens at once, and the model can be picked before any is built.
    _add_window(ui, "auto")
    ui.add_argument("--port", type=port_from(1), help="on 127.0.0.1 (default: the first free one from 7860)")
    ui.add_argument("--no-browser", action="store_true", help="do not open the page")

    serve = _add_model_command(commands, "serve", _serve, "every model that has been built")
    serve.set_defaults(model=None)
    serving.add_options(serve)
    _add_window(serve, "off")
    for module in (deltas, drafts, calibration, experts, inventory):
        module.add_commands(commands)
    return parser


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    names = ("device", "threads", "cache_slots", "window", "deltas", "speculation")
    return {name: getattr(options, name) for name in names}


def _build(options: argparse.Namespace) -> Path:
    with ThreadPoolExecutor(1) as background:  # Importing the engine takes as long as finding a cached build.
        background.submit(lambda: runtime.Engine)
        return find_build(options.model, options.device, export_options(options))


def _engine(options: argparse.Namespace) -> runtime.Engine:
    engine = runtime.Engine(_build(options), **_engine_options(options))
    if engine.manifest.random_weights and is_build(options.model):
        output.tell(engine.manifest.label)
    return engine


def _models(options: argparse.Namespace) -> ModelPool:
    """Return the pool that a chat picks from, with the model loaded if one is named."""
    folder = None if options.model is None else _build(options)
    from ui.chat.models import ModelPool

    if folder and options.device:  # A chat would move to the build's own device without a word.
        find_device(Manifest.load(folder).backend, options.device)
    name = options.model or DEFAULT_MODEL
    models = ModelPool(name, export_options(options), _engine_options(options), options.tenant)
    if folder:
        output.tell(str(models.load(models.first, folder).limits), faint=True)
    return models


def _sampling(options: argparse.Namespace) -> runtime.Sampling:
    return runtime.Sampling(**{field.name: getattr(options, field.name) for field in fields(runtime.Sampling)})


def _generate(options: argparse.Namespace) -> None:
    """Answer one prompt."""
    sampling = _sampling(options)
    if options.raw or options.token_ids:
        cause = "needs the chat template, which --raw and --token-ids skip. Leave one of them out."
        refuse_options(options, ["system", "think", "reasoning_effort", "thinking_budget"], cause)
    prompt: Any = read_prompt(options.prompt, options.file)
    if not prompt or not (options.raw or prompt.strip()):
        raise IngotError('The prompt is empty. Give some text, as in: ingot generate MODEL "Hello"')
    if options.token_ids:
        try:
            prompt = [int(each) for each in prompt.replace(",", " ").split()]
        except ValueError:
            raise IngotError("With --token-ids, the prompt must be whole numbers, as in 1,15,42.") from None
    engine = _engine(options)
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
        reply = engine.chat(messages, sampling, thinking=thinking.chosen(options), **limits)
    if reply.notice:
        output.tell(f"warning: {reply.notice}")
    if options.json:
        output.print_json(reply.finish(), engine)
    else:
        output.stream(reply, engine, options.tenant)


def _chat(options: argparse.Namespace) -> None:
    """Chat in the terminal."""
    from ui.chat import saved
    from ui.chat.session import ChatSession
    from ui.terminal import shell

    sampling = _sampling(options)
    file = shell.chat_file(options.open) if options.open else None
    contents = saved.read(file) if file else saved.SavedChat(None, [])
    chat = ChatSession(_models(options))
    chat.restore(contents, file)
    chat.system = chat.system if options.system is None else options.system
    shell.Shell(chat, sampling, thinking.chosen(options), max_tokens=options.max_tokens, stop=options.stop).run()


def _bench(options: argparse.Namespace) -> None:
    """Measure prefill and decode speed."""
    from ui.commands import bench

    bench.run(_engine(options), options)


def _perplexity(options: argparse.Namespace) -> None:
    """Measure how far a build is from the float model."""
    perplexity.run(options, lambda: _engine(options))


def _ui(options: argparse.Namespace) -> None:
    """Chat in the browser."""
    models = _models(options)
    # Gradio makes HTTP clients on import, which we never use, and a SOCKS proxy would fail that.
    proxies = {name: os.environ.pop(name) for name in list(os.environ) if name.lower().endswith("_proxy")}
    try:
        from ui.web import access, app  # It takes seconds.
    finally:
        os.environ.update(proxies)
    with app.serving(models, options.port) as address, ExitStack() as stack, suppress(KeyboardInterrupt):
        if not options.no_browser:
            stack.enter_context(access.opened_in_browser(address))
        print(f"Chat at {address} (Ctrl-C to stop)", flush=True)
        while True:
            time.sleep(1)


def _serve(options: argparse.Namespace) -> None:
    """Serve the APIs of OpenAI, Anthropic and Ollama."""
    serving.run(options, lambda: _engine(options))


def main(arguments: list[str] | None = None) -> None:
    with report_errors():
        cpu.keep_to_quota()
        options = _parser().parse_args(arguments)
        if "delta" in options:
            deltas.resolve_options(options)
            drafts.resolve_options(options)
        options.run(options)


if __name__ == "__main__":
    main()
