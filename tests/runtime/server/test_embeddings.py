"""Embeddings, against sentence-transformers on the same files."""

import json
import shutil

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import processors

from runtime import Engine, IngotError
from runtime.engine.embeddings import Embedder
from tests.conftest import EXACT, export, export_error, need_device
from tests.support import tiny
from tests.support.serving import HI, alone_and_in_replicas, serving

TEXTS = ["The quick brown fox", " naïve café 🦙\n", "a", "def f(x): " * 12]


def save(folder, *modes, normalize=True, template=None, **settings):
    """As Qwen3-Embedding: a model without a head, whose tokenizer ends each text with a token."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    body = Transformer(
        str(tiny.save(tiny.random_model("qwen3"), folder / "source", tokenizer, template)), max_seq_length=100
    )
    body.tokenizer.pad_token = "<unk>"
    modules = [body, Pooling(48, modes), *[Normalize()] * normalize]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(
        str(folder / "embedder"), create_model_card=False
    )
    return folder / "embedder"


def reference(folder, texts, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("embedder"), "lasttoken")


@pytest.fixture(scope="module", params=alone_and_in_replicas(pytest.mark.slow))
def server(embedder, request):
    with serving(export(embedder, *EXACT), *request.param) as running:
        yield running


def embed(server, texts, **options):
    response = server.client.embeddings.create(model=server.model, input=texts, **options)
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return np.array([each.embedding for each in response.data])


def test_a_batch_in_floats_and_in_base64(server, embedder):
    server.client._strict_response_validation = False  # It would refuse base64 before it decodes that.
    expected = reference(embedder, TEXTS)
    np.testing.assert_allclose(embed(server, TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(embed(server, TEXTS, encoding_format="float"), expected, atol=1e-4)
    np.testing.assert_allclose(server.ollama.embed(server.model, TEXTS).embeddings, expected, atol=1e-4)
    np.testing.assert_allclose(server.ollama.embeddings(server.model, TEXTS[0]).embedding, expected[0], atol=1e-4)
    tokens = server.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    response = server.post("embeddings", input=tokens).json()
    np.testing.assert_allclose(response["data"][0]["embedding"], expected[0], atol=1e-4)
    assert response["usage"] == {"prompt_tokens": len(tokens), "total_tokens": len(tokens)}


def test_fewer_dimensions_are_normalized_again(server, embedder):
    expected = reference(embedder, TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, TEXTS, dimensions=8, encoding_format="float"), expected, atol=1e-4)
    assert "has 48" in server.post("embeddings", input="a", dimensions=49).json()["error"]["message"]


def test_the_most_inputs_each_give_what_they_give_alone(server):
    together = embed(server, [str(number % 70) for number in range(2048)], encoding_format="float")
    for number in (0, 63, 64, 2047):
        assert (together[number] == embed(server, str(number % 70), encoding_format="float", user="alone")).all()
    assert server.post("embeddings", input=["a"] * 2049).status_code == 400


def test_a_long_input_is_refused_or_for_ollama_cut(server, embedder):
    long = "z" * 200
    assert server.post("embeddings", input=["a", long]).json()["error"]["code"] == "context_length_exceeded"
    np.testing.assert_allclose(
        server.ollama.embed(server.model, long).embeddings, reference(embedder, [long]), atol=1e-4
    )
    assert server.http.post("/api/embed", json={"input": long, "truncate": False}).status_code == 400


def test_it_writes_no_text(server, embedder):
    assert server.ollama.show(server.model).capabilities == ["embedding"]
    with pytest.raises(openai.BadRequestError, match="makes embeddings"):
        server.chat()
    with pytest.raises(IngotError, match="makes embeddings"):
        Engine(export(embedder, *EXACT)).chat(HI)


def vectors(folder, texts=TEXTS * 2, options=EXACT):
    engine = Engine(export(folder, *options))
    requests = [Embedder(engine, engine.registry.base).request(each, None, truncate=True) for each in texts]
    engine.scheduler.submit(requests)
    while not all(each.is_finished for each in requests):
        engine.scheduler.step()
    assert any(each.cached_tokens for each in requests)
    return [each.vector for each in requests]


def test_every_pooling_a_default_prompt_and_a_saved_width(tmp_path):
    modes = "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    settings = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 280}
    folder = save(tmp_path, *modes, normalize=False, **settings)
    np.testing.assert_allclose(vectors(folder), reference(folder, TEXTS * 2), atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_the_default_build_is_close(embedder, backend):
    need_device(backend)
    cosines = np.einsum("ij,ij->i", vectors(embedder, options=[f"--backend={backend}"]), reference(embedder, TEXTS * 2))
    assert cosines.min() > 0.95


def test_a_model_that_was_saved_with_a_chat_template_reads_messages(tmp_path):
    template = tiny.TEMPLATE.replace("assistant:", "{{ 'assistant:' if add_generation_prompt else eos_token }}")
    folder = save(tmp_path, "lasttoken", template=template, prompts={"query": "Find."}, default_prompt_name="query")
    assert "message" in (folder / "sentence_bert_config.json").read_text()
    texts = [*TEXTS[:3], "z" * 200] * 2
    np.testing.assert_allclose(vectors(folder, texts), reference(folder, texts), atol=1e-4)


def test_the_older_settings_that_published_models_have(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "older")
    export(folder, *EXACT)  # The change below must not be missed for being in a subfolder.
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)  # As Qwen3-Embedding has one, which goes unused.
    (folder / "sentence_bert_config.json").unlink()
    older = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(older))
    np.testing.assert_allclose(vectors(folder), reference(folder, TEXTS * 2), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("modules.json", "{}", "has the modules"),
        ("modules.json", "[3]", "not a list of modules"),
        (
            "modules.json",
            json.dumps([{"type": f"m.{each}", "path": ""} for each in ("Transformer", "Pooling", "Dense")]),
            "Dense",
        ),
        (
            "modules.json",
            json.dumps([{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "../1_Pooling"}]),
            "at the top",
        ),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "pooling_mode"),
        ("sentence_bert_config.json", '{"do_lower_case": true}', "do_lower_case"),
    ],
)
def test_what_would_give_other_vectors_is_refused(embedder, tmp_path, file, text, cause):
    (shutil.copytree(embedder, tmp_path / "copy") / file).write_text(text)
    assert cause in export_error(tmp_path / "copy")
