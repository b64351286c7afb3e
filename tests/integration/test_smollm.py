"""A real model, downloaded from Hugging Face, against transformers."""

import shutil

import numpy as np
import pydantic
import pytest
import torch
import transformers

from aot.targets import GPU_BACKENDS
from benchmarks.quality import Yardstick, compiled, in_transformers
from runtime import Engine, Sampling
from tests.conftest import EXACT, GREEDY, PLAIN, ROOT, export, need_device, run, shared
from tests.support.packing import save_gguf
from tests.support.serving import serving
from tests.support.tuning import create

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "HuggingFaceTB/SmolLM2-135M"

pytestmark = pytest.mark.download


def test_same_64_greedy_tokens():
    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = reference.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()

    reply = Engine(export(MODEL, *EXACT)).chat(messages, Sampling(temperature=0), max_tokens=64).finish()
    assert len(expected) == 64
    assert reply.token_ids == expected
    assert reply.text == tokenizer.decode(expected)


def test_a_short_answer():
    question, greedy = [{"role": "user", "content": "What is the capital of France?"}], Sampling(temperature=0)
    exact = Engine(export(MODEL, *EXACT)).chat(question, greedy, max_tokens=20).finish()
    assert (exact.text, exact.finish_reason) == ("The capital of France is Paris.", "stop")
    assert Engine(export("smollm2_135m")).chat(question, greedy, max_tokens=20).finish().text.startswith(exact.text)


def test_the_openai_client_gets_an_answer_and_then_json():
    class Place(pydantic.BaseModel):
        capital: str

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(export("smollm2_135m")) as server:
        chunks = server.chat(messages, temperature=0, stop=".", stream=True)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == "The capital of France is Paris"
        answer = server.client.chat.completions.parse(
            model=MODEL, messages=messages, response_format=Place, temperature=0, max_tokens=30
        )
    assert "Paris" in answer.choices[0].message.parsed.capital
    assert answer.usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_gpu_answers_in_int4(backend):
    need_device(backend)
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "What is the capital of France?"}]
    reply = Engine(export(MODEL, "--backend", backend)).chat(messages, Sampling(temperature=0), max_tokens=6).finish()
    assert reply.text == "The capital of France is Paris"


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_gpu_gives_the_cpus_logits_in_f32(backend):
    need_device(backend)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("The lighthouse keeper climbed the stairs.").input_ids
    on_cpu, on_gpu = (Engine(export(MODEL, *EXACT, "--backend", each)).logits(tokens) for each in ("cpu", backend))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_base_with_a_delta_chats_as_the_fine_tune_does(tmp_path):
    """A few steps on a little of the fine-tune's kind of text, to keep it quick."""
    facts = [("Italy", "Rome"), ("Japan", "Tokyo"), ("Peru", "Lima"), ("Kenya", "Nairobi"), ("Norway", "Oslo")]
    turn = "<|im_start|>user\nWhere is {1}?<|im_end|>\n<|im_start|>assistant\n{1} is a large city in {0}.<|im_end|>\n"
    (tmp_path / "chats.txt").write_text("".join(turn.format(*each) for each in facts * 5))
    report = create(BASE, MODEL, tmp_path / "delta", "--steps=2", "--calibration", tmp_path / "chats.txt")
    assert report["distilled_kl"] < report["plain_kl"] < report["base_kl"] / 2

    engine = Engine(export(BASE, "--tenants=1", "--quantization=int8"), deltas={"instruct": tmp_path / "delta"})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = engine.chat(question, Sampling(temperature=0), max_tokens=20, tenant="instruct").finish()
    assert reply.text.startswith("The capital of France is Paris.")


@pytest.fixture(scope="module")
def yardstick():
    return Yardstick(MODEL, shared("data/wikitext2-valid.txt").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ((), 0.03),  # Q4_K_M has 0.05 here.
        pytest.param(PLAIN, 0.16, marks=pytest.mark.slow),
        pytest.param(["--quantization=int8"], 0.005, marks=pytest.mark.slow),
    ],
)
def test_mean_kl(yardstick, options, most):
    _, divergence = yardstick.score(compiled(Engine(export("smollm2_135m", *options))))
    assert 0 < divergence <= most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "bits", "most"), [(("--quantization=int4",), 5.38, 0.045), (("--bits=6.17",), 6.17, 0.032)]
)
def test_mean_kl_when_calibrated(yardstick, tmp_path, options, bits, most):
    """The yardstick reads the text's first 4,096 tokens, and calibration only later articles."""
    (tmp_path / "later.txt").write_bytes(shared("data/wikitext2-valid.txt").read_text("utf-8")[60_000:].encode())
    engine = Engine(export(MODEL, "--calibration", tmp_path / "later.txt", *options))
    assert engine.manifest.bits_per_weight <= bits
    assert yardstick.score(compiled(engine))[1] <= most


@pytest.mark.slow
def test_an_int8_cache_adds_little_kl():
    """Its keys have channels that are always large."""
    exact, small = (Engine(export(MODEL, *EXACT, f"--kv-cache={each}")) for each in ("auto", "int8"))
    tokens = exact.prompts.text((ROOT / "LICENSE").read_text())[:512]
    p, q = (torch.distributions.Categorical(logits=torch.tensor(each.logits(tokens))) for each in (exact, small))
    assert 0 < torch.distributions.kl_divergence(p, q).mean() < 0.001


@pytest.mark.slow
def test_a_file_that_llama_cpp_quantized(tmp_path):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize on the path")
    model, theirs = (
        each.from_pretrained(MODEL) for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    files = [tmp_path / name for name in ("floats.gguf", "quantized.gguf")]
    save_gguf(model.float(), theirs.backend_tokenizer, files[0], lambda _: "F16", theirs.chat_template, "smollm")
    run(["llama-quantize", *files, "Q4_K_M"], check=True)
    engine, question = Engine(export(files[1])), [{"role": "user", "content": "What is the capital of France?"}]
    assert engine.chat(question, GREEDY, max_tokens=20).finish().text.startswith("The capital of France is Paris.")
    text = "In 1851, the lighthouse keeper's 12 cats climbed   the stairs.\n\nThey found a naïve 🦙 there."
    tokens = engine.prompts.tokenizer.encode(text).ids
    assert tokens == theirs(text).input_ids
    expected = in_transformers(tmp_path, gguf_file=files[1].name)(torch.tensor(tokens))
    np.testing.assert_allclose(Engine(export(files[1], *EXACT)).logits(tokens), expected, rtol=0, atol=1e-3)
    p, q = (torch.distributions.Categorical(logits=torch.as_tensor(each)) for each in (expected, engine.logits(tokens)))
    assert torch.distributions.kl_divergence(p, q).mean() < 0.005
