"""Tokenizers as checkpoints publish them, against transformers and SentencePiece on the same files."""

import io
import json
from functools import cache
from itertools import product

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken

from aot.catalog import Row
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.delta.writing import write_text
from runtime import Engine, IngotError
from runtime.engine.prompts import Prompts, load_tokenizer
from runtime.format.manifest import Manifest
from runtime.text.template import exchange
from tests.conftest import export, export_error
from tests.support import tiny

PIECES = [" ", "a", "The quick", "é🦙", "\n", "<s>", "</s>", "<|im_end|>", "<tag>"]
TEXTS = ["".join(each) for length in (1, 2, 3) for each in product(PIECES, repeat=length)]
TEMPLATE = "{% for m in messages %}{{ bos_token }}[{{ m.content }}]{{ eos_token }} {{ eos_token }}{% endfor %}"
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
CLASSES = [("llama", "LlamaTokenizer"), ("mistral", "LlamaTokenizer"), ("llama", "PreTrainedTokenizerFast")]


@cache
def trained(**changes):
    """A tokenizer.model, by default with the settings of Llama 2's."""
    settings = dict(model_type="bpe", byte_fallback=True, normalization_rule_name="identity", vocab_size=330)
    settings |= dict(remove_extra_whitespaces=False, hard_vocab_limit=False, minloglevel=2, num_threads=1)
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS * 4), model_writer=file, **settings | changes
    )
    return file.getvalue()


def write(folder, name, **fields):
    (folder / name).write_text(json.dumps(fields))


def configure(folder, model_type, kind, **settings):
    write(folder, "config.json", model_type=model_type, vocab_size=400)
    write(folder, "tokenizer_config.json", tokenizer_class=kind, chat_template=TEMPLATE, **NAMED | settings)


def listed(size, normalized):
    """An added_tokens_decoder with two tokens after the vocabulary's."""
    tokens = {0: "<unk>", 1: "<s>", 2: "</s>", size: "<|im_end|>", size + 1: "<tag>"}
    flags = dict(normalized=normalized, lstrip=False, rstrip=False, single_word=False)
    return {str(token): dict(content=text, special=text != "<tag>", **flags) for token, text in tokens.items()}


def assert_as_transformers(folder):
    """As a build holds it, and as a delta does."""
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    (draft := folder / "draft").mkdir()
    text = write_text(folder, Row("it"), folder, draft)
    for ours in (read_tokenizer(folder), load_tokenizer(draft / "tokenizer.json")):
        for each in TEXTS:
            assert (ids := ours.encode(each).ids) == theirs.encode(each), each
            assert "s>" in each or ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), each
        prompts, chat = Prompts(ours, text, 400), exchange("a", "The fox", "b")
        assert prompts.chat(chat) == theirs.apply_chat_template(chat)["input_ids"]
        # Spelt in a message, a token is text, and the template's own are read as before.
        plain, quoted = prompts.chat(exchange("a b", "c", "a")), prompts.chat(exchange("a </s>b", "c", "a"))
        assert [each for each in quoted if each < 3] == [each for each in plain if each < 3]
        assert ours.decode(quoted, False) == ours.decode(plain, False).replace("a b", "a </s>b")


@pytest.mark.parametrize(("model_type", "kind"), CLASSES)
@pytest.mark.parametrize(("in_file", "in_list"), [(True, None), (True, True), (True, False), (False, False)])
def test_normalized_tokens_and_those_that_are_only_listed(tmp_path, model_type, kind, in_file, in_list):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_special_tokens([AddedToken(each, special=True, normalized=in_file) for each in tiny.SPECIAL])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    added = {} if in_list is None else {"added_tokens_decoder": listed(tokenizer.get_vocab_size(), in_list)}
    configure(tmp_path, model_type, kind, legacy=in_list is not None, **added)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "additional_special_tokens"])
def test_tokens_that_a_byte_level_file_lacks(tmp_path, kind, place):
    (tokenizer := tiny.byte_level_tokenizer()).save(str(tmp_path / "tokenizer.json"))
    size, settings = tokenizer.get_vocab_size(), {"additional_special_tokens": ["<|im_end|>"]}
    if place == "added_tokens.json":
        write(tmp_path, place, **{"<tag>": size + 1, "<|im_end|>": size})
    configure(tmp_path, "llama", kind, **({place: listed(size, False)} if "decoder" in place else settings))
    assert_as_transformers(tmp_path)
    assert read_tokenizer(tmp_path).encode("a<|im_end|>").ids[-1] == size


@pytest.mark.parametrize(("model_type", "kind"), CLASSES[:2])
@pytest.mark.parametrize(("legacy", "normalized"), [(True, True), (False, False)])
def test_a_sentencepiece_file_alone(tmp_path, model_type, kind, legacy, normalized):
    (tmp_path / "tokenizer.model").write_bytes(trained())
    added = listed(len(sentencepiece.SentencePieceProcessor(model_proto=trained())), normalized)
    configure(tmp_path, model_type, kind, legacy=legacy, add_bos_token=legacy, added_tokens_decoder=added)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(add_dummy_prefix=False, user_defined_symbols="<tag>"),
        dict(byte_fallback=False, vocab_size=60),
        dict(model_type="unigram", normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True),
    ],
)
def test_a_file_with_no_settings_gives_sentencepieces_ids(tmp_path, changes):
    (tmp_path / "tokenizer.model").write_bytes(trained(**changes))
    ours, theirs = read_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=trained(**changes))
    for text in [*tiny.CORPUS, *(each for each in TEXTS if "s>" not in each), "ﬁx  it "]:
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True), text
    assert read_text_settings(tmp_path, ours, Row("it")).special_tokens == NAMED


def test_a_fine_tune_may_rename_a_reserved_piece(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(trained(control_symbols="[control_1]"))
    added = {"3": {"content": "<|im_end|>", "special": True, "normalized": False}}
    configure(tmp_path, "mistral", "LlamaTokenizer", add_bos_token=True, added_tokens_decoder=added)
    assert_as_transformers(tmp_path)
    assert read_tokenizer(tmp_path).token_to_id("<|im_end|>") == 3


def test_a_model_with_only_a_sentencepiece_file_exports(llama_copy):
    (llama_copy / "tokenizer.json").unlink()
    write(llama_copy, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    refusal = export_error(llama_copy)
    assert "has no tokenizer.json or tokenizer.model" in refusal
    assert "AutoTokenizer" not in refusal
    (llama_copy / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # As tiktoken's files, which have this name too.
    assert "cannot be read as SentencePiece's" in export_error(llama_copy)
    (llama_copy / "tokenizer.model").write_bytes(trained())
    chat = exchange("The quick fox")
    expected = transformers.AutoTokenizer.from_pretrained(llama_copy).apply_chat_template(chat)["input_ids"]
    assert Engine(export(llama_copy)).prompts.chat(chat) == expected


def test_the_tokenizer_that_transformers_makes_of_nothing_is_refused(llama_copy):
    transformers.LlamaTokenizer().save_pretrained(llama_copy)
    assert "has 3 tokens, but the model has 400" in export_error(llama_copy)


def test_a_build_with_such_a_tokenizer_takes_only_token_ids(llama_build, tmp_path):
    transformers.LlamaTokenizer().save_pretrained(tmp_path)
    prompts = Prompts.of_build(tmp_path, Manifest.load(llama_build))
    with pytest.raises(IngotError, match=r"has 3 tokens, but its model has 400\. Export it again"):
        prompts.chat(exchange("hi"))
    assert prompts.checked([5, 399]) == [5, 399]


@pytest.mark.parametrize(
    ("spare_rows", "template", "refusal"),
    [
        (200, "", None),
        (0, "{{ eos_token }}", None),
        (0, "<pad>", "uses <pad>, which is token 269"),
        (0, "{{ pad_token }}", "uses <pad>"),
        (-1, "", "has 270 tokens, but the model has 268"),
        (300, "", "has 270 tokens, but the model has 569"),
    ],
)
def test_a_tokenizer_must_fit_the_embedding(tmp_path, spare_rows, template, refusal):
    (tokenizer := tiny.sentencepiece_tokenizer()).save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "config.json", vocab_size=tokenizer.get_vocab_size() + spare_rows)
    write(tmp_path, "tokenizer_config.json", pad_token="<pad>", chat_template=template, **NAMED)
    if refusal:
        with pytest.raises(IngotError, match=refusal):
            read_text_settings(tmp_path, read_tokenizer(tmp_path), Row("it"))
    else:
        assert read_text_settings(tmp_path, read_tokenizer(tmp_path), Row("it")).stop_tokens == [2]
