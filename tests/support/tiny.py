"""Tiny checkpoints and tokenizers, made by transformers and tokenizers as published ones are."""

import json
from copy import deepcopy
from itertools import pairwise

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<unk>", "<s>", "</s>"]
CORPUS = ["The quick brown fox jumps over the lazy dog.", "def f(x):\n    return x  # naïve café", "a b  c, user: hi"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# Unless told not to think, a reply may start with a thought. The mention of its marks is what says so.
THINKING_TEMPLATE = TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"

_COMMON = dict(num_hidden_layers=2, vocab_size=400, max_position_embeddings=512, initializer_range=0.15)
_HEADS = dict(num_attention_heads=4, num_key_value_heads=2)
_SMALL = dict(hidden_size=64, intermediate_size=96, rms_norm_eps=2**-17, **_HEADS)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA_4 = dict(head_dim=16, sliding_window=8, final_logit_softcapping=4.0, **_SMALL)
_LINEAR = "linear_attention"
_HYBRID = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=32)
_HYBRID |= dict(head_dim=32, **_SMALL)
_SHARED = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=64)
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
    # Its middle layer is dense. YaRN is as Qwen advises for long texts.
    "qwen3_moe": dict(
        model_type="qwen3_moe",
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        rope_parameters=dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128),
        **_SMALL,
    ),
    "qwen2_moe": dict(
        model_type="qwen2_moe", num_experts=6, moe_intermediate_size=32, shared_expert_intermediate_size=64, **_SMALL
    ),
    "gemma3_text": dict(
        model_type="gemma3_text",
        num_hidden_layers=3,
        layer_types=[_SLIDING, _FULL, _SLIDING],
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=8,
        rope_parameters={_SLIDING: dict(rope_type="default"), _FULL: dict(rope_type="linear", factor=8.0)},
        **_SMALL,
    ),
    # As E2B: an embedding for each layer, and last layers that read earlier keys and have wider blocks.
    "gemma4_text": dict(
        model_type="gemma4_text",
        num_hidden_layers=4,
        layer_types=[_SLIDING, _FULL] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=400,
        global_head_dim=32,
        **_GEMMA_4,
    ),
    # As 26B-A4B: experts beside the dense blocks, and full layers whose keys are their values.
    "gemma4_moe": dict(
        model_type="gemma4_text",
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=32,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        global_head_dim=32,
        layer_types=[_SLIDING, _FULL],
        **_GEMMA_4,
    ),
    "gemma4_unified_text": dict(
        model_type="gemma4_unified_text", layer_types=[_SLIDING, _FULL], global_head_dim=32, **_GEMMA_4
    ),
    "gpt_oss": dict(
        model_type="gpt_oss", num_local_experts=8, head_dim=16, sliding_window=8, **_SMALL | dict(intermediate_size=64)
    ),
    "ministral": dict(model_type="ministral", head_dim=16, sliding_window=8, layer_types=[_FULL, _SLIDING], **_SMALL),
    "ministral3": dict(
        model_type="ministral3",
        head_dim=16,
        rope_parameters=dict(
            rope_type="yarn",
            rope_theta=1e4,
            factor=32.0,
            original_max_position_embeddings=16,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.25,
        ),
        **_SMALL,
    ),
    # As Phi-4-mini: LongRoPE, on three quarters of each head.
    "phi4_mini": dict(
        model_type="phi3",
        pad_token_id=0,
        eos_token_id=2,
        original_max_position_embeddings=32,
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=1e4,
            partial_rotary_factor=0.75,
            short_factor=[1 + each / 8 for each in range(12)],
            long_factor=[1.5 + each for each in range(12)],
        ),
        **_SMALL | dict(num_attention_heads=2, num_key_value_heads=1),
    ),
    # It has a DeltaNet on each side of its attention layer.
    "qwen3_5_text": dict(
        model_type="qwen3_5_text", num_hidden_layers=3, layer_types=[_LINEAR, _FULL, _LINEAR], **_HYBRID
    ),
    "qwen3_5_moe_text": dict(model_type="qwen3_5_moe_text", layer_types=[_LINEAR, _FULL], **_SHARED, **_HYBRID),
    "qwen3_next": dict(model_type="qwen3_next", layer_types=[_LINEAR, _FULL], **_SHARED, **_HYBRID),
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
    config = transformers.AutoConfig.for_model(**deepcopy(_COMMON | CONFIGS[name] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter_name, parameter in model.named_parameters():
        if "norm" in parameter_name or parameter_name.endswith("scale"):
            adds_one = config.model_type == "gemma3_text" or hasattr(config, "linear_key_head_dim")
            parameter.data.uniform_(0.5, 1.5).sub_(float(adds_one and "linear_attn" not in parameter_name))
            if config.model_type.startswith("gemma4") and "q_norm" in parameter_name:  # No other factor scales scores.
                parameter.data /= len(parameter) ** 0.5
        elif parameter_name.endswith("gate_up_proj_bias"):  # Some pass gpt-oss's limit.
            parameter.data.normal_(0, 0.5).add_(7 * torch.randn(parameter.shape).trunc().clamp(-1, 1))
        elif parameter_name.endswith("A_log"):  # As in trained models, some heads remember hundreds of tokens.
            parameter.data.uniform_(-6, 1)
        elif "conv1d" in parameter_name:  # Large enough for SiLU to bend.
            parameter.data.normal_(0, 0.8)
        elif parameter_name.endswith("sinks"):
            parameter.data.normal_(1, 1)
        elif "bias" in parameter_name:
            parameter.data.normal_(0, 0.5)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def save(model, folder, tokenizer=None, template=TEMPLATE, **options):
    model.save_pretrained(folder, **options)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=template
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


def save_parrot(folder, script, cue=":", template=TEMPLATE):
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
    return save(model, folder, tokenizer, template)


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
