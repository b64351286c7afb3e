"""Tiny checkpoints and tokenizers, made by transformers and tokenizers as published ones are."""

import json
from itertools import pairwise

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<unk>", "<s>", "</s>"]
CORPUS = ["The quick brown fox jumps over the lazy dog.", "def f(x):\n    return x  # naïve café", "a b  c, user: hi"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

_COMMON = dict(num_hidden_layers=2, vocab_size=400, max_position_embeddings=512, initializer_range=0.15)
_HEADS = dict(num_attention_heads=4, num_key_value_heads=2)
_SMALL = dict(hidden_size=64, intermediate_size=96, rms_norm_eps=2**-17, **_HEADS)
CONFIGS = {
    "llama": dict(model_type="llama", hidden_size=64, intermediate_size=160, **_HEADS),
    # Its head_dim is not hidden_size over heads.
    "mistral": dict(
        model_type="mistral",
        hidden_size=80,
        intermediate_size=96,
        head_dim=16,
        sliding_window=8,
        tie_word_embeddings=True,
        **_HEADS,
    ),
    # It has biases on q, k and v, and names a window that it does not use.
    "qwen2": dict(model_type="qwen2", hidden_size=64, intermediate_size=96, sliding_window=8, **_HEADS),
    # It has q and k norms, and here a bias on o too.
    "qwen3": dict(model_type="qwen3", hidden_size=48, intermediate_size=64, head_dim=24, attention_bias=True, **_HEADS),
    "mixtral": dict(model_type="mixtral", hidden_size=64, intermediate_size=96, num_local_experts=8, **_HEADS),
    # Its last layer has no RoPE. Here and below, each float is one that GGUF's f32 holds, so both forms share a module.
    "smollm3": dict(model_type="smollm3", num_hidden_layers=4, pad_token_id=0, **_SMALL),
    "phi3": dict(model_type="phi3", sliding_window=8, pad_token_id=0, eos_token_id=2, head_dim=128, **_SMALL),
    "granite": dict(
        model_type="granite",
        head_dim=256,
        embedding_multiplier=3.0,
        attention_multiplier=1 / 32,
        residual_multiplier=0.375,
        logits_scaling=1.5,
        tie_word_embeddings=True,
        **_SMALL | dict(rms_norm_eps=2**-5),  # So large that it matters.
    ),
    # No width is a multiple of a weight group or a vector.
    "odd": dict(
        model_type="llama",
        hidden_size=50,
        intermediate_size=77,
        num_attention_heads=5,
        num_key_value_heads=1,
        vocab_size=401,
        tie_word_embeddings=True,
    ),
}


def byte_level_tokenizer():
    """As Llama 3's and SmolLM2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: spaces are part of a piece, and what has no piece falls back to bytes."""
    merges = [("▁", "a"), ("▁", "▁"), ("▁", "b"), ("b", "c")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé.", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def random_model(name, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**_COMMON | CONFIGS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter_name, parameter in model.named_parameters():
        if "norm" in parameter_name:
            parameter.data.uniform_(0.5, 1.5)
        elif "bias" in parameter_name:
            parameter.data.normal_(0, 0.5)
    return model


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def reshard(folder, kind, **options):
    """Replace model.safetensors by three shards and their index."""
    tensors, stem = load_file(folder / "model.safetensors"), "pytorch_model" if kind == "bin" else "model"
    places = {name: f"{stem}-0000{i % 3 + 1}-of-00003.{kind}" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        held = {name: tensor.clone() for name, tensor in tensors.items() if places[name] == shard}
        torch.save(held, folder / shard, **options) if kind == "bin" else save_file(held, folder / shard)
    (folder / f"{stem}.{kind}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()
    return sorted(folder.glob(f"{stem}-*"))


def save_parrot(folder, script, cue=":"):
    """A model that answers `cue` with `script`, whose items are a token's text or a single byte, and then ends."""
    tokenizer, model = byte_level_tokenizer(), random_model("llama")
    byte_names = bytes_to_unicode()
    tokenizer.add_tokens([piece for piece in script if isinstance(piece, str)])
    names = [
        byte_names[ord(cue)],
        *(piece if isinstance(piece, str) else byte_names[piece] for piece in script),
        "</s>",
    ]
    with torch.no_grad():  # With the layers silenced, each token alone decides the next.
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for before, after in pairwise(map(tokenizer.token_to_id, names)):
            model.lm_head.weight[after] = 10 * model.model.embed_tokens.weight[before]
    return save(model, folder, tokenizer)


def edit_json(path, drop=(), **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if name not in drop}))


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def reference_logits(folder, tokens):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)


def kept(tokens, window, sinks=4):
    """What StreamingLLM leaves of them."""
    return tokens if len(tokens) <= window else tokens[:sinks] + tokens[sinks - window :]


def next_logits(model, tokens):
    return logits(model, tokens)[-1]


def continuation(model, tokens, count, window, sinks=4):
    """Greedy, with the kept tokens read afresh at each step."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(next_logits(model, kept(tokens, window, sinks)).argmax()))
    return tokens[-count:]
