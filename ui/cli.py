"""Run a language model, compiling it first if it is not in the cache."""

import argparse
import os
import sys
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any

from runtime.system import cpu
from runtime.system.advice import did_you_mean
from runtime.system.errors import exit_quietly, report_errors
from ui.commands import calibration, deltas, drafts, experts, inventory, loading, models, perplexity, replying, serving
from ui.commands.common import count, port_from, resolve_model

# Nothing above imports NumPy or IREE. Those load inside `main`, which explains it if there is no memory for them.

_HELP = f"""usage: ingot COMMAND [OPTIONS]

Ingot compiles a language model for this machine, and runs it.

  run MODEL [PROMPT]   Chat with a model, or answer one prompt
  ui [MODEL]           Chat in the browser
  pull MODEL           Download and build a model
  list                 List the models here; --all adds those that you can pull by name
  show MODEL           Describe one, or say whether it would fit
  rm NAME              Remove one
  ps                   List those that are loaded
  serve [MODEL]        Serve the APIs of OpenAI, Anthropic and Ollama

More: chat, generate, devices, cache, bench, perplexity, delta, draft, calibrate, experts.
`ingot COMMAND --help` explains each. To begin: ingot run {loading.DEFAULT_MODEL}
"""
_OLLAMAS = {  # Commands and options of Ollama's, and what does their job here.
    "create": " `ingot pull FILE --name NAME` builds a GGUF file or a folder under a name.",
    "cp": " `ingot pull NAME --name OTHER` gives a model a second name.",
    "stop": " A model is unloaded when the process that `ingot ps` shows ends, or when `ingot serve` finds it idle.",
    "--format": " --schema FILE holds the answer to a JSON Schema.",
    "--verbose": " --json has a reply's timings.",
}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        return _HELP


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="ingot", usage="ingot COMMAND [OPTIONS]")
    parser.add_argument("--version", action="version", version=version("ingot-llm"))
    commands = parser.add_subparsers(
        required=True, metavar="COMMAND", prog="ingot", parser_class=argparse.ArgumentParser
    )
    _add_commands(commands)
    if not arguments or arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    if not (command := arguments[0]).startswith("-") and command not in commands.choices:
        way_out = _OLLAMAS.get(command) or did_you_mean(command, commands.choices)
        parser.error(f"there is no command {command!r}.{way_out} `ingot help` lists them.")
    options, others = parser.parse_known_args(arguments)
    if "takes_words" in options and not any(each.startswith("-") for each in others):  # A prompt needs no quotes.
        options.prompt = " ".join([options.prompt, *others]) if others else options.prompt
    elif others:
        known = commands.choices[command]._option_string_actions
        flag = next((each.partition("=")[0] for each in others if each.startswith("--")), "")
        parser.error(f"unrecognized arguments: {' '.join(others)}.{_OLLAMAS.get(flag) or did_you_mean(flag, known)}")
    return options


def _add_commands(commands: Any) -> None:
    timing = loading.add_model_command(commands, "bench", _bench, has_json=True)
    timing.add_argument("--prompt-tokens", type=count, default=128, metavar="N", help="default: 128")
    timing.add_argument("--new-tokens", type=count, default=64, metavar="N", help="default: 64")
    timing.add_argument("--profile", action="store_true", help="also time each kernel, the host and the memory")

    perplexity.add_options(loading.add_model_command(commands, "perplexity", _perplexity, has_json=True))

    ui = loading.add_model_command(commands, "ui", _ui, "the last one used")
    ui.set_defaults(model=None)  # The page then opens at once, and the model can be picked before any is built.
    loading.add_window(ui, "auto")
    ui.add_argument("--port", type=port_from(1), help="on 127.0.0.1 (default: the first free one from 7860)")
    ui.add_argument("--no-browser", action="store_true", help="do not open the page")

    serve = loading.add_model_command(commands, "serve", _serve, "every model that has been built")
    serve.set_defaults(model=None)
    serving.add_options(serve)
    loading.add_window(serve, "off")
    for module in (replying, models, deltas, drafts, calibration, experts, inventory):
        module.add_commands(commands)


def _bench(options: argparse.Namespace) -> None:
    """Measure prefill and decode speed."""
    from ui.commands import bench

    bench.run(loading.engine(options), options)


def _perplexity(options: argparse.Namespace) -> None:
    """Measure how far a build is from the float model."""
    perplexity.run(options, lambda: loading.engine(options))


def _ui(options: argparse.Namespace) -> None:
    """Chat in the browser."""
    from ui.web.memory import Memory

    models = loading.model_pool(options, Memory().recent)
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
    serving.run(options, lambda: loading.engine(options))


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        exit_quietly()
    with report_errors():
        cpu.keep_to_quota()
        options = _parse(sys.argv[1:] if arguments is None else arguments)
        if "model" in options:
            resolve_model(options)
        if "delta" in options:
            deltas.resolve_options(options)
            drafts.resolve_options(options)
        options.run(options)


if __name__ == "__main__":
    main()
