"""The `ingot` command: as a process where its streams or limits matter, and otherwise in this one."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import jsonschema
import pytest

from runtime import Engine, IngotError, Sampling
from tests.conftest import (
    ANSWER,
    INGOT,
    PARROT_TEXT,
    PLAIN,
    THOUGHT,
    assert_refused,
    export,
    generate_ids,
    random_tokens,
    run,
)
from tests.support import tiny
from tests.support.commands import ingot, spawn
from ui import cli


def test_generate_prints_only_the_reply(parrot, parrot_build):
    for model in (parrot, parrot_build):
        result = spawn("generate", model, "hi")
        assert (result.returncode, result.stdout) == (0, PARROT_TEXT + "\n")


@pytest.mark.parametrize(("prompt", "flag", "same"), [("5, 6,7", "--token-ids", [5, 6, 7]), ("a b", "--raw", "a b")])
def test_generate_json(llama_build, prompt, flag, same):
    options = "--json --ignore-eos --max-tokens 9 --seed 4 --temperature 1.5 --top-k 50 --top-p 0.9 --threads 1"
    printed = json.loads(spawn("generate", llama_build, prompt, flag, "--speculate=off", *options.split()).stdout)
    sampling = Sampling(seed=4, temperature=1.5, top_k=50, top_p=0.9)
    reply = Engine(llama_build).generate(same, sampling, max_tokens=9, ignore_eos=True).finish()
    assert min(printed.pop("prefill_seconds"), printed.pop("decode_seconds")) > 0
    assert printed == {
        "text": reply.text,
        "token_ids": reply.token_ids,
        "finish_reason": "length",
        "prompt_tokens": reply.prompt_tokens,
        "steps": 8,
        "random_weights": False,
    }


def test_a_checkpoint_without_a_tokenizer_takes_token_ids(checkpoint, llama_copy):
    """In plain int4, since a calibration would read other tokens."""
    for path in llama_copy.glob("tokenizer*"):
        path.unlink()
    build, with_tokenizer = (export(each, *PLAIN) for each in (llama_copy, checkpoint("llama")))
    expected = Engine(with_tokenizer).generate([5, 6], Sampling(temperature=0), max_tokens=3).finish().token_ids
    result = ingot("generate", build, "5,6", "--token-ids", "--temperature=0", "--max-tokens=3")
    assert result.stdout == "{},{},{}\n".format(*expected)
    assert_refused(ingot("generate", build, "hi"), "no tokenizer. Give token ids")


def test_bench_says_that_weights_are_random(checkpoint):
    result = ingot("bench", export(checkpoint("llama"), "--random-weights"), "--json")
    printed = json.loads(result.stdout)
    assert min(printed["prefill_tokens_per_second"], printed["decode_tokens_per_second"]) > 0
    assert printed["random_weights"]
    assert "RANDOM WEIGHTS" in result.stderr


def test_generate_in_a_window_tells_what_it_dropped(llama_build):
    tokens = random_tokens(600)
    options = ["--token-ids", "--window=64", "--json", "--temperature=0", "--ignore-eos", "--max-tokens=20"]
    result = ingot("generate", llama_build, ",".join(map(str, tokens)), *options)
    assert json.loads(result.stdout)["token_ids"] == generate_ids(Engine(llama_build, window=64), tokens)
    assert result.stderr.startswith("warning: The prompt has 600 tokens, and the window holds 64. It dropped 536")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_model_cannot_command_the_terminal(parrot_build):
    reader, writer = os.openpty()
    subprocess.run([*INGOT, "generate", parrot_build, "hi"], stdout=writer, check=True)
    shown = b""
    os.set_blocking(reader, False)
    with suppress(BlockingIOError):
        while True:
            shown += os.read(reader, 4096)
    os.close(reader), os.close(writer)
    assert b"[2J" in shown
    assert b"\x1b" not in shown


def test_a_terminal_without_the_character(parrot_build):
    assert "END>d?" in spawn("generate", parrot_build, "hi", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["generate", ""], "empty. Give some text"),
        (["generate", " "], "empty. Give some text"),
        (["generate", "x" * 600], "the model holds 512. Shorten it"),
        (["generate", "1,two", "--token-ids"], "whole numbers"),
        (["generate", "hi", "--top-p=2"], "from 0 to 1"),
        (["generate", "hi", "--quantization=int8"], "built with quantization int4"),
        (["generate", "hi", "--window=600"], "from 8 to 512"),
        (["chat", "--device=vulkan"], "cannot run on 'vulkan'"),
        (["chat", "--open=nothing"], "no saved chat 'nothing'"),
        (["bench", "--prompt-tokens=500"], "Lower --prompt-tokens"),
    ],
)
def test_bad_requests(llama_build, arguments, advice):
    assert_refused(ingot(arguments[0], llama_build, *arguments[1:]), advice)


def test_bad_models(llama_copy, llama_build, tmp_path):
    shutil.copytree(llama_build, tmp_path / "build", ignore=shutil.ignore_patterns("manifest.json"))
    assert_refused(ingot("generate", tmp_path / "build", "hi"), "has no manifest.json")
    assert_refused(spawn("generate", "mistral7b", "hi"), "Did you mean mistral_7b?")
    (llama_copy / "chat_template.jinja").unlink()
    assert_refused(ingot("chat", export(llama_copy)), "generate --raw")
    tiny.edit_json(llama_copy / "config.json", model_type="gpt2")
    assert_refused(spawn("generate", llama_copy, "hi"), "Use a model of one of these: gemma3, gemma3_text, ")


@pytest.mark.parametrize(("command", "port", "lowest"), [("ui", 0, 1), ("ui", 65536, 1), ("serve", 65536, 0)])
def test_a_port_out_of_range_is_a_wrong_flag(command, port, lowest):
    result = ingot(command, "nothing", "--port", port)
    assert result.returncode == 2
    assert f"is not a port, from {lowest} to 65535" in result.stderr


def test_piped_text_and_files_join_the_prompt(llama_build, tmp_path):
    (file := tmp_path / "my notes.txt").write_text("The lazy dog, é", encoding="utf-8-sig")
    engine = Engine(llama_build)
    for arguments, piped, meant in [
        (["Summarize:"], "The quick fox", "Summarize:\n\nThe quick fox"),
        (["-"], "The quick fox", "The quick fox"),
        ([], "\ufeffThe quick fox", "The quick fox"),
        (["-f", file, "Summarize:"], "", "Summarize:\n\nThe lazy dog, é"),
    ]:
        result = ingot("generate", llama_build, *arguments, "--json", "--temperature=0", "--max-tokens=8", piped=piped)
        expected = engine.chat([{"role": "user", "content": meant}], Sampling(temperature=0), max_tokens=8).finish()
        printed = json.loads(result.stdout)
        assert (printed["prompt_tokens"], printed["token_ids"]) == (expected.prompt_tokens, expected.token_ids)
    assert_refused(ingot("generate", llama_build, "-f", tmp_path / "absent.txt"), "absent.txt")


def test_a_silent_pipe_is_waited_for_only_if_it_was_asked_for(parrot_build):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with (
        subprocess.Popen([*INGOT, "generate", parrot_build, "hi"], encoding="utf-8", **streams) as unasked,
        subprocess.Popen([*INGOT, "generate", parrot_build, "-"], encoding="utf-8", **streams) as asked,
    ):
        assert (unasked.wait(60), unasked.stdout.read()) == (0, PARROT_TEXT + "\n")
        assert "nothing came on standard input" in unasked.stderr.read()
        assert "Waiting for the end of standard input" in asked.stderr.readline()
        assert asked.communicate("hi", 60)[0] == PARROT_TEXT + "\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), ("<&- >&- 2>&-", 0), (">/dev/full", 1)])
def test_a_stream_that_is_closed_or_full_gives_no_traceback(parrot_build, redirection, status):
    for command in (["generate", parrot_build, "hi"], ["devices"]):
        result = run(["sh", "-c", f'exec "$@" {redirection}', "sh", *INGOT, *command])
        assert (result.returncode, result.stderr.count("\n")) == (status, status), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="caps a process's memory as Linux does")
@pytest.mark.parametrize("limit", ["-v 60000", "-v 100000", "-v 300000", "-d 30000", "-d 70000"])
def test_too_little_memory_gives_no_traceback(parrot_build, limit):
    result = run(["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", *INGOT, "generate", parrot_build, "hi"])
    assert "Traceback" not in result.stderr
    assert (result.stdout == PARROT_TEXT + "\n") if result.returncode == 0 else ("memory" in result.stderr.lower())


def test_generate_keeps_a_thought_out_of_stdout(thinker_build):
    command = "generate", thinker_build, "hi", "--temperature=0"
    result = ingot(*command, "--think")
    assert (result.stdout, result.stderr) == (f"{ANSWER}\n", f"{THOUGHT}\n\n")
    reply = json.loads(ingot(*command, "--json", "--thinking-budget=1").stdout)
    assert (reply["text"], reply["reasoning_content"], reply["reasoning_tokens"]) == (ANSWER, "Let", 1)
    assert json.loads(ingot(*command, "--json", "--no-think").stdout)["prompt_tokens"] == reply["prompt_tokens"] + 2
    assert "ended in its thought" in ingot(*command, "--max-tokens=2").stderr
    assert_refused(ingot(*command, "--raw", "--no-think"), "needs the chat template")


def test_help_is_short_and_a_wrong_word_gets_a_suggestion():
    shown = ingot()
    assert (shown.returncode, shown.stdout) == (0, ingot("help").stdout)
    assert len(lines := shown.stdout.splitlines()) < 20
    assert [each.split()[0] for each in lines if each.startswith("  ")][:3] == ["run", "ui", "pull"]
    commands = argparse.ArgumentParser().add_subparsers()
    cli._add_commands(commands)
    assert [name for name in commands.choices if not re.search(rf"\b{name}\b", shown.stdout)] == ["ls"]
    for arguments, advice in [
        (["pul"], "mean pull?"),
        (["run", "a", "--temprature=1"], "--temperature"),
        (["cp"], "--name"),
    ]:
        result = ingot(*arguments)
        assert (result.returncode, advice in result.stderr) == (2, True), result.stderr


def test_advice_fits_its_front_end(llama_build):
    told = ingot("run", llama_build, "x" * 600).stderr
    assert ("--window auto" in told, "streaming_llm" in told) == (True, False)
    with pytest.raises(IngotError, match='window="auto"') as refusal:
        Engine(llama_build, cache_slots=50).generate([5] * 600)
    assert "--" not in str(refusal.value)


def test_an_answer_keeps_to_a_schema(llama_build, tmp_path):
    schema = {
        "type": "object",
        "properties": {"é": {"enum": ["a", 7]}, "ok": {"type": "boolean"}},
        "required": ["é", "ok"],
    }
    (file := tmp_path / "my schema.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-16")
    answer = ingot("generate", llama_build, "hi", "--schema", file, "--seed=1").stdout
    jsonschema.validate(json.loads(answer), schema)
    engine = Engine(llama_build)
    assert (
        engine.chat([{"role": "user", "content": "hi"}], Sampling(seed=1), schema=schema).finish().text + "\n" == answer
    )
    assert "cut short" in ingot("run", llama_build, "hi", "--schema", file, "--max-tokens=2").stderr
    for text, advice in [
        ("{", "is not JSON"),
        ("[]", "must hold a JSON Schema"),
        ('{"type": "x"}', "cannot be enforced"),
    ]:
        file.write_text(text)
        assert_refused(ingot("generate", "never/built", "hi", "--schema", file), advice)
    tool = {"function": {"name": "a"}}
    for wrong, advice in [
        ({"schema": int}, "only what JSON can"),
        ({"tools": [{"name": "a"}]}, r"tools\[0\]\.function: Field required"),
        ({"tools": [tool], "tool_choice": "b"}, "not in tools"),
        ({"tools": [tool]}, "does not support tools"),
    ]:
        with pytest.raises(IngotError, match=advice):
            engine.chat([{"role": "user", "content": "hi"}], **wrong)


def test_nothing_is_printed_of_what_a_thread_still_holds_at_exit(parrot_build):
    script = f"""
import sys, threading, time
from runtime import Engine
from ui import cli
threading.Thread(target=lambda _: time.sleep(99), args=[Engine({str(parrot_build)!r})], daemon=True).start()
"""
    assert "nanobind: leaked" in run([sys.executable, "-c", script]).stderr
    assert run([sys.executable, "-c", f"{script}cli.main()"]).stderr == ""
