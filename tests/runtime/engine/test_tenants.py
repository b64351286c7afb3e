"""Tenants in the engine: against BitDelta's own files, transformers and PEFT, and apart from each other."""

import threading
from copy import deepcopy
from functools import cache
from itertools import zip_longest

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot.quant.formats import FORMATS, pack
from aot.quant.quantize import quantize
from runtime import Engine, IngotError
from runtime.engine.conversation import Conversation
from runtime.executor.delta_packing import pack_table
from runtime.format.batch import Batch, Chunk
from runtime.scheduler.speculation.settings import OFF
from runtime.system.hardware import DRIVERS
from tests.conftest import EXACT, GREEDY, export, need_device, random_tokens, shared
from tests.support import tiny, tuning
from tests.support.marks import with_slow

ROOM = "--tenants=3"


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def ask(engine, tenant, prompt, count=12, **options):
    return engine.generate(prompt, GREEDY, max_tokens=count, ignore_eos=True, tenant=tenant, **options)


def together(replies):
    for _ in zip_longest(*(each.pieces() for each in replies)):
        pass
    return [each.token_ids for each in replies]


def one_batch(engine, prompts):
    """Each tenant's logits for its prompt, from a single call of the step."""
    tenants, starts = list(map(engine.registry.find, prompts)), np.cumsum([0, *map(len, prompts.values())])
    chunks = [
        Chunk(tokens, range(start, start + len(tokens)), len(tokens), tenant=tenant.key)
        for tenant, tokens, start in zip(tenants, prompts.values(), starts, strict=False)
    ]
    parts = np.split(engine.step(Batch.causal(chunks, engine.limits.attention_window)), starts[1:-1])
    return [each[:, : tenant.prompts.vocab_size] for each, tenant in zip(parts, tenants, strict=True)]


@pytest.mark.parametrize("backend", with_slow(DRIVERS, "vulkan"))
def test_the_originals_files(backend, tmp_path):
    need_device(backend)
    folder = shared("fixtures/bitdelta")
    expected, names = np.load(folder / "expected.npz"), ["tenant_a", "base", "tenant_b"]
    deltas = {name: tmp_path / name for name in names if name != "base"}
    for name, output in deltas.items():
        tuning.ingot("delta", "import", folder / name, "--base", folder / "base", "-o", output)
    if backend == "cpu":
        deltas["tenant_b"] = folder / "tenant_b" / "diff.pt"
    engine, prompt = (
        Engine(export(folder / "base", *EXACT, ROOM, "--backend", backend), deltas=deltas),
        expected["input_ids"],
    )

    for name, mixed in zip(names, one_batch(engine, dict.fromkeys(names, prompt)), strict=True):
        close(mixed, expected[f"{name}_logits"])
        close(engine.logits(prompt, tenant=name), expected[f"{name}_logits"])
        assert ask(engine, name, prompt, 16).finish().token_ids == expected[f"{name}_greedy"].tolist()
    steps = engine.scheduler.steps
    assert together([ask(engine, each, prompt, 16, speculation=OFF) for each in names]) == [
        expected[f"{each}_greedy"].tolist() for each in names
    ]
    assert engine.scheduler.steps - steps == 16
    close(engine.logits(expected["tenant_b_added_ids"], tenant="tenant_b"), expected["tenant_b_added_logits"])
    assert ask(engine, "tenant_b", "<|im_start|>").request.tokens[-1] == 385
    with pytest.raises(IngotError, match="Ids run from 0 to 383"):
        engine.logits(expected["tenant_b_added_ids"], tenant="tenant_a")


def adapted(base, folder, **settings):
    """PEFT's model, once it has saved its adapter."""
    torch.manual_seed(0)
    model = peft.get_peft_model(deepcopy(base), peft.LoraConfig(**settings)).eval()
    for each in model.parameters():
        if each.requires_grad:
            each.data += torch.randn_like(each) * 0.1
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("name", "backend"), [*(("qwen3", each) for each in DRIVERS), ("odd", "cpu")])
def test_signs_and_a_lora_in_one_batch_against_transformers(checkpoint, tmp_path, name, backend):
    """Between them these have biases, norms on heads, a tied head, and widths that need padding."""
    need_device(backend)
    base, folder, tokens = tiny.random_model(name), checkpoint(name), random_tokens(11)
    finetune = tuning.tuned(base, seed=1, added_tokens=21)
    lora = adapted(base, tmp_path / "adapter", r=5, lora_alpha=7, target_modules="all-linear")
    tuning.ingot("delta", "import", tmp_path / "adapter", "--base", folder, "-o", tmp_path / "lora")
    deltas = {"signs": tuning.save_delta(folder, finetune, tmp_path / "signs"), "lora": tmp_path / "lora"}
    engine = Engine(export(folder, *EXACT, ROOM, "--backend", backend), deltas=deltas)

    prompts = {"signs": [*tokens, 420], None: tokens, "lora": tokens}
    models = [tuning.compressed(base, finetune), base, lora]
    for (tenant, prompt), model, mixed in zip(prompts.items(), models, one_batch(engine, prompts), strict=True):
        close(mixed, tiny.logits(model, prompt))
        close(engine.logits(prompt[-1:], tenant=tenant), tiny.logits(model, prompt[-1:]))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT remarks on each of these choices.
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", dict(r=40, target_modules=["q_proj", "v_proj", "up_proj"], use_rslora=True, bias="all")),
        (
            "qwen3",
            dict(
                target_modules=["k_proj", "o_proj"], rank_pattern={"o_proj": 3}, alpha_pattern={"1.self_attn.k_proj": 2}
            ),
        ),
        (
            "qwen3",
            dict(target_modules=["down_proj"], layers_to_transform=[1], modules_to_save=["lm_head", "input_layernorm"]),
        ),
        ("qwen3", dict(target_modules=["embed_tokens", "lm_head", "gate_proj"])),
        ("odd", dict(target_modules=["q_proj"], modules_to_save=["embed_tokens"])),
        ("odd", dict(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])),
        ("odd", dict(target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        ("odd", dict(target_modules=["q_proj"], modules_to_save=["lm_head"], ensure_weight_tying=True)),
        ("odd", dict(target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)),
        ("odd", dict(target_modules=["q_proj", "embed_tokens"])),
        ("odd", dict(target_modules=["q_proj", "lm_head"])),
    ],
)
def test_each_kind_of_adapter_against_peft(checkpoint, tmp_path, name, settings):
    model, tokens = adapted(tiny.random_model(name), tmp_path / "adapter", **settings), random_tokens(9)
    tuning.ingot("delta", "import", tmp_path / "adapter", "--base", checkpoint(name), "-o", tmp_path / "lora")
    engine = Engine(export(checkpoint(name), *EXACT, ROOM), deltas={"lora": tmp_path / "lora"})
    close(engine.logits(tokens, tenant="lora"), tiny.logits(model, tokens))


@pytest.fixture(scope="module")
def delta(checkpoint, tmp_path_factory):
    def make(seed):
        finetune, folder = tuning.tuned(tiny.random_model("llama"), seed), tmp_path_factory.mktemp("delta") / "delta"
        return tuning.save_delta(checkpoint("llama"), finetune, folder)

    return cache(make)


@pytest.fixture
def start(checkpoint, delta):
    """An int4 engine, with a tenant for each name and seed."""
    build = export(checkpoint("llama"), ROOM)
    return lambda window=None, **seeds: Engine(
        build, window=window, deltas={name: delta(seed) for name, seed in seeds.items()}
    )


def test_int4_stays_as_near_the_fine_tune_as_it_does_to_the_base(start):
    base, tokens, engine = tiny.random_model("llama"), random_tokens(60), start(a=1)
    expected = tiny.logits(tuning.compressed(base, tuning.tuned(base, 1)), tokens)
    usual = np.std(engine.logits(tokens) - tiny.logits(base, tokens))
    assert (
        np.std(engine.logits(tokens, tenant="a") - expected)
        < 1.2 * usual
        < np.std(engine.logits(tokens) - expected) / 2
    )


def test_a_batch_changes_no_bit_of_a_tenant_nor_of_the_base(start):
    engine, prompts = start(a=1, b=2), {"a": random_tokens(70), None: random_tokens(5, 1), "b": random_tokens(2, 2)}
    for (tenant, prompt), mixed in zip(prompts.items(), one_batch(engine, prompts), strict=True):
        np.testing.assert_array_equal(mixed, engine.logits(prompt, tenant=tenant))
        np.testing.assert_array_equal(mixed[:1], engine.logits(prompt[:1], tenant=tenant))


def test_tenants_change_no_bit_of_a_base_whose_tables_are_int8_anyway(checkpoint, delta):
    alone, roomy = (export(checkpoint("llama"), "--quantization=int4", *each) for each in ([], [ROOM]))
    tokens = random_tokens(70)
    np.testing.assert_array_equal(Engine(roomy, deltas={"a": delta(1)}).logits(tokens), Engine(alone).logits(tokens))


@pytest.mark.parametrize("window", [None, 32])
def test_no_tenant_reads_what_another_has_cached(start, window):
    prompt, names = random_tokens(50), ["a", "b", None]
    cold = [ask(start(window, a=1, b=2), each, prompt).finish().token_ids for each in names]
    assert len(set(map(tuple, cold))) == 3

    engine = start(window, a=1, b=2)
    replies = [ask(engine, each, prompt).finish() for each in names]
    assert [(each.token_ids, each.cached_tokens) for each in replies] == [(each, 0) for each in cold]
    replies = [ask(engine, each, prompt).finish() for each in names]
    assert [each.token_ids for each in replies] == cold
    assert all(each.cached_tokens for each in replies)

    engine = start(window, a=1, b=2)
    assert together(replies := [ask(engine, each, prompt) for each in names]) == cold
    assert [each.cached_tokens for each in replies] == [0, 0, 0]


def test_a_replacement_starts_cold_while_a_begun_reply_ends_on_the_old_weights(start, delta):
    prompt, engine = random_tokens(40), start(a=1)
    old, new = (ask(start(a=seed), "a", prompt, 30).finish().token_ids for seed in (1, 2))
    pieces = (begun := ask(engine, "a", prompt, 30)).pieces()
    next(pieces), next(pieces), next(pieces)
    engine.add_tenant("a", delta(2))
    reply = ask(engine, "a", prompt, 30).finish()
    assert (reply.token_ids, reply.cached_tokens) == (new, 0)
    list(pieces)
    assert begun.token_ids == old


def test_a_removed_tenant_leaves_no_memory_and_no_way_to_its_successor(start, delta):
    def words():
        return [each.view.shape for each in engine.step.delta_buffers.current]

    engine = start()
    empty = words()
    engine.add_tenant("a", delta(1))
    chat, unread = Conversation(engine, tenant="a"), ask(engine, "a", [5, 6])
    chat.say("hi", GREEDY, max_tokens=3).finish()
    engine.remove_tenant("a")
    assert (engine.tenants, words(), engine.scheduler.stats().slots_cached) == ([], empty, 0)
    engine.add_tenant("b", delta(2))
    for reply in (unread, chat.say("and?")):
        with pytest.raises(IngotError, match="removed or replaced"):
            reply.finish()
    with pytest.raises(IngotError, match=r"no tenant 'a'\. The tenants are b\."):
        ask(engine, "a", [5])


def test_changes_do_not_disturb_a_tenant_that_is_generating(start, delta):
    engine, prompt, answers, done = start(other=2, a=1), random_tokens(8), set(), threading.Event()
    expected = tuple(ask(engine, "a", prompt).finish().token_ids)

    def keep_asking():
        while not done.is_set():
            answers.add(tuple(ask(engine, "a", prompt, reuse_prefix=False).finish().token_ids))

    (asker := threading.Thread(target=keep_asking)).start()
    try:
        for _ in range(10):
            engine.remove_tenant("other")
            engine.add_tenant("other", delta(2))
    finally:
        done.set()
        asker.join()
    assert answers == {expected}


def test_room_and_names(start, delta, llama_build, checkpoint):
    engine = start(a=1, b=1, c=1)
    engine.add_tenant("b", delta(2))
    for name, advice in [("d", "room for 3 tenants.*--tenants 4"), ("", "cannot be named"), ("a\n", "cannot be named")]:
        with pytest.raises(IngotError, match=advice):
            engine.add_tenant(name, delta(1))
    for change in (lambda name: engine.add_tenant(name, delta(1)), engine.remove_tenant):
        with pytest.raises(IngotError, match="is the base"):
            change(engine.manifest.model)
    assert engine.tenants == ["a", "b", "c"]
    with pytest.raises(IngotError, match=r"room for no tenants.*--tenants 1"):
        Engine(llama_build, deltas={"a": delta(1)})
    assert Engine(export(checkpoint("llama"), "--tenants=9")).manifest.parts == engine.manifest.parts


def test_a_token_outside_its_own_tenants_vocabulary_never_reaches_a_kernel(start, checkpoint, tmp_path):
    engine, finetune = start(), tuning.tuned(tiny.random_model("llama"), 1, added_tokens=40)
    engine.add_tenant("wide", tuning.save_delta(checkpoint("llama"), finetune, tmp_path / "wide"))
    with pytest.raises(ValueError, match="token that is out of range"):
        one_batch(engine, {"wide": [439], None: [439]})


@given(st.sampled_from(["int8", "f16", "f32"]), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2**16))
def test_a_tenants_table_is_packed_as_the_builder_packs_the_bases(name, row_blocks, groups, seed):
    random, form = np.random.default_rng(seed), FORMATS[name]
    rows = torch.from_numpy(
        random.normal(size=(16 * row_blocks, 32 * groups)) * random.choice([0, 1e-7, 1, 100], (16 * row_blocks, 1))
    ).float()
    expected = pack(*quantize(rows, form)) if form.quantized else pack(rows, None, form)[:1]
    assert [each.tobytes() for each in pack_table(rows.numpy(), name)] == [each.numpy().tobytes() for each in expected]
