"""Fuzzes the readers of checkpoints: floats, GGUF, GPTQ, AWQ, MC-MoE's `qmodel.pt`, and draft heads."""

import re
import struct
from collections import Counter

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from aot.architectures.registry import parse_spec, read_spec
from aot.catalog import Row
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.draft.kinds import Kind, open_draft
from aot.methods.draft.model import MODULES
from aot.methods.draft.tensors import CHECKPOINTS
from aot.model.decoder import Model
from aot.model.imported_formats import keeping_plan, report
from aot.model.linears import is_rule
from aot.model.weights import UNCALIBRATED, _pieces
from runtime.format.layout import EMBEDDING, HEAD
from tests.support import packing, tiny
from tests.support.fuzzing import Reader, loaded, torch_saved

CONFIG = dict(model_type="llama", hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)
CONFIG |= dict(vocab_size=16, num_key_value_heads=2)
MIXTRAL = CONFIG | dict(model_type="mixtral", num_local_experts=2)


def floats(config):
    torch.manual_seed(0)
    return {name: torch.randn(each).half() for name, each in parse_spec(config, "it").tensor_shapes.items()}


def pack_all(model, checkpoint):
    """As an export does. The weight file has room for just so many bytes."""
    sizes = Counter()
    for name, piece in _pieces(model, checkpoint, UNCALIBRATED):
        sizes[name] += piece.nbytes
    checkpoint.check_all_read()
    assert sizes == {name: each.nbytes for name, each in model.named_buffers() if not is_rule(name)}


def read_checkpoint(folder):
    source = CheckpointSource.open(str(next(folder.glob("*.gguf"), folder)))
    config, tokenizer = read_spec(source.folder), read_tokenizer(source.folder)
    text, checkpoint = read_text_settings(source.folder, tokenizer, Row("it")), source.checkpoint()
    with torch.device("meta"):
        model = Model(config, "int4", "f16", "")
    if source.quantized_as:
        plan = keeping_plan(model, checkpoint, keeps_all=True, has_tenants=False)
        with torch.device("meta"):
            model = Model(config, "mixed", "f16", "", plan=plan)
    pack_all(model, checkpoint)
    report(model, checkpoint)
    return config, checkpoint, tokenizer, text


def checking(matrix_of):
    """`matrix_of` reads a projection without our code. Both the floats and the codes must give that."""

    def check(folder, result):
        config, checkpoint, _, text = result
        assert all(type(each) is int for each in text.stop_tokens)
        find = matrix_of(folder, config)
        for stem, shape in config.projection_shapes.items():
            name, expected = f"{stem}.weight", np.float32(find(stem))
            np.testing.assert_allclose(checkpoint.read(name, *shape).float(), expected, rtol=1e-6)
            if (info := checkpoint.quant_info(name)) and info.fmt:
                ours, order = (
                    checkpoint.read_quantized(name, info.fmt, *shape).dequantize(),
                    info.order or range(shape[1]),
                )
                np.testing.assert_allclose(ours, expected[:, order], atol=0.01 * np.abs(expected).max() + 1e-4)

    return check


def stored_floats(folder, _):
    held = {}
    for path in sorted(folder.iterdir()):
        if path.suffix in (".bin", ".safetensors"):
            held |= torch.load(path, weights_only=True) if path.suffix == ".bin" else load_file(path)

    def find(stem):
        if f"{stem}.weight" in held:
            return held[f"{stem}.weight"].detach().float()
        layer, expert, part = re.fullmatch(r"(.*)\.block_sparse_moe\.experts\.(\d+)\.w(\d)", stem).groups()
        stack = held[f"{layer}.mlp.experts.{'down' if part == '2' else 'gate_up'}_proj"][int(expert)].float()
        return stack if part == "2" else stack.chunk(2)[part == "3"]

    return find


DENSE, EXPERTS = floats(CONFIG), floats(MIXTRAL)
STACKED = {name: each for name, each in EXPERTS.items() if ".experts." not in name}
STACKED["model.layers.0.mlp.experts.gate_up_proj"] = torch.randn(2, 128, 32)
STACKED["model.layers.0.mlp.experts.down_proj"] = torch.randn(2, 32, 64)
INDEX = {"weight_map": {HEAD: "part.bin", EMBEDDING: "part.bin"}}
FLOATS = Reader(
    read_checkpoint,
    checking(stored_floats),
    {"config.json": CONFIG | {"eos_token_id": [2]}, "pytorch_model.bin.index.json": INDEX, "part.bin": DENSE},
    {"config.json": MIXTRAL, "model.safetensors": STACKED},
)


def test_float_checkpoints():
    FLOATS.fuzz(60)


def gguf_value(value):
    """Its type, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(data := value.encode(errors="surrogatepass"))) + data
    if isinstance(value, list):
        items = list(map(gguf_value, value))
        return 9, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(each for _, each in items)
    kinds = {bool: (7, "?"), float: (6, "f"), int: (11, "q") if value < 0 else (4, "I") if value < 2**32 else (10, "Q")}
    return kinds[type(value)][0], struct.pack(f"<{kinds[type(value)][1]}", value)


def write_gguf(held):
    """Unlike the library's writer, it believes any shape, type and offset."""
    data = b"GGUF" + struct.pack("<IQQ", 3, len(held["tensors"]), len(held["fields"]))
    for key, (kind, value) in zip(held["fields"], map(gguf_value, held["fields"].values()), strict=True):
        data += gguf_value(key)[1] + struct.pack("<I", kind) + value
    for name, (shape, kind, offset) in held["tensors"].items():
        data += gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return data + bytes(-len(data) % 32) + held["data"]


def gguf_name(name):
    if found := re.search(r"experts\.\d\.w(\d)", name):
        return f"blk.0.ffn_{['gate', 'down', 'up'][int(found[1]) - 1]}_exps.weight"
    return GGUF_NAMES.get_name(name, (".weight",))


def gguf_file(config, kinds, own_fields):
    stacks, tensors, data = {}, {}, b""
    for name, each in floats(config).items():
        stacks.setdefault(gguf_name(name), []).append(each.float().numpy())
    for number, (name, stack) in enumerate(stacks.items()):
        array = np.stack(stack) if "_exps" in name else stack[0]
        kind = packing.Kind[kinds[number % len(kinds)] if array.ndim > 1 else "F32"]
        tensors[name] = [list(array.shape[::-1]), int(kind), len(data)]
        data += gguf.quantize(array, kind).tobytes()
        data += bytes(-len(data) % 32)
    sizes = {"embedding_length": 32, "feed_forward_length": 64, "block_count": 1, "attention.head_count": 2}
    sizes |= {"rope.freq_base": 1e4, "rope.dimension_count": 16, "expert_count": config.get("num_local_experts", 0)}
    words = {"tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁"], "token_type": [2, 3, 3, 1, 1, 1, 1]}
    words |= {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True, **own_fields}
    fields = {"general.architecture": "llama", "general.alignment": 32, "split.count": 1}
    fields |= {f"llama.{name}": each for name, each in sizes.items()} | {"tokenizer.chat_template": tiny.TEMPLATE}
    fields |= {f"tokenizer.ggml.{name}": each for name, each in words.items()}
    return {"model.gguf": {"fields": fields, "tensors": tensors, "data": data}}


def stored_gguf(folder, config):
    """By the library's own reader, and llama.cpp's rules for where tensors lie."""
    file = gguf.GGUFReader(folder / "model.gguf")
    held, end = {each.name: each for each in file.tensors}, file.data_offset
    for each in sorted(file.tensors, key=lambda each: each.data_offset):
        assert each.data_offset >= end
        assert each.data_offset % int(file.alignment) == 0
        end = each.data_offset + each.n_bytes

    def find(stem):
        tensor = held[gguf_name(f"{stem}.weight")]
        matrix = gguf.dequantize(tensor.data, tensor.tensor_type)
        if stem.endswith(("q_proj", "k_proj")):
            return (
                matrix.reshape(-1, config.layers[0].attention.head_dim // 2, 2, matrix.shape[1])
                .swapaxes(1, 2)
                .reshape(matrix.shape)
            )
        return matrix[int(stem.split(".")[-2])] if ".experts." in stem else matrix

    return find


def check_gguf(folder, result):
    checking(stored_gguf)(folder, result)
    if tokenizer := result[2]:
        tokens = gguf.GGUFReader(folder / "model.gguf").fields["tokenizer.ggml.tokens"].contents()
        assert all(tokens[tokenizer.token_to_id(each)] == each for each in tokens)
        tokenizer.decode(tokenizer.encode("ab a").ids)


GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
GGUFS = Reader(
    read_checkpoint,
    check_gguf,
    gguf_file(CONFIG, ["Q4_0", "Q5_1", "Q8_0", "F16", "BF16"], {"model": "llama", "scores": [0.0] * 7}),
    gguf_file(MIXTRAL, ["Q4_1", "Q5_0"], {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b"]}),
    writers={".gguf": write_gguf},
)


def test_gguf_files():
    GGUFS.fuzz(120)


def packed_files(method, bits):
    """Its feed-forward's last projection is packed."""
    torch.manual_seed(0)
    codes, zeros = torch.randint(2**bits, (32, 64)), torch.randint(1, 2**bits, (32, 2))
    own = packing.packed_tensors(method, bits, codes, zeros, torch.rand(32, 2).half(), torch.randperm(64) // 32)
    tensors = {name: each for name, each in DENSE.items() if "down_proj" not in name}
    tensors |= {f"model.layers.0.mlp.down_proj.{name}": each for name, each in own.items()}
    tensors["model.layers.0.mlp.down_proj.bias"] = torch.zeros(32)
    settings = {"quant_method": method, "bits": bits, "group_size": 32}
    return {"config.json": CONFIG | {"quantization_config": settings}, "model.safetensors": tensors}


def stored_packed(folder, config):
    held, settings = load_file(folder / "model.safetensors"), loaded(folder / "config.json")["quantization_config"]
    is_awq = settings["quant_method"].lower() == "awq"

    def numbers(words, bits):
        stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
        found = stream.reshape(len(words), -1, bits) @ 2 ** np.arange(bits)
        return found.reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(found.shape) if is_awq else found

    def find(stem):
        if f"{stem}.qweight" not in held:
            return held[f"{stem}.weight"].float()
        words, zeros, scales = (held[f"{stem}.{each}"] for each in ("qweight", "qzeros", "scales"))
        bits = 32 * zeros.shape[1] // scales.shape[1]
        codes = numbers(words, bits) if is_awq else numbers(words.T, bits).T
        zeros = (numbers(zeros, bits) + (not is_awq)) % 2**bits
        groups = held.get(f"{stem}.g_idx", torch.arange(len(codes)) // -(-len(codes) // len(scales)))
        groups = np.array(groups.tolist(), np.int64)
        return ((codes - zeros[groups]) * scales.double().numpy()[groups]).T

    return find


PACKED = Reader(read_checkpoint, checking(stored_packed), packed_files("gptq", 3), packed_files("awq", 4))


def test_gptq_and_awq():
    PACKED.fuzz(100)


def mcmoe_file():
    torch.manual_seed(0)
    modules = {name.removesuffix(".weight"): {"weight": each} for name, each in EXPERTS.items()}
    for part, kind, room, words in [("w1", "2bit_u8", 4, torch.uint8), ("w3", "3bit_32", 10, torch.int32)]:
        meta = dict(nbits=int(kind[0]), shape=[64, 32], axis=1, packing=kind, quant_zero=False)
        meta |= dict(scale=torch.rand(64, 1).half(), zero=torch.rand(64, 1).half())
        codes = torch.randint(2**30, (-(-64 // room), 32)).to(words)
        modules[f"model.layers.0.block_sparse_moe.experts.0.{part}"] = {"W_q": codes, "meta": meta}
    return {"config.json": MIXTRAL, "qmodel.pt": modules}


def stored_mcmoe(folder, _):
    modules = torch.load(folder / "qmodel.pt", weights_only=True)

    def find(stem):
        if "weight" in (module := modules[stem]):
            return module["weight"].detach().float()
        meta, words = module["meta"], module["W_q"].long()
        bits, slabs = {"2bit_u8": (2, 4), "3bit_32": (3, 10)}[meta["packing"]]
        codes = torch.cat([words // 2 ** (bits * (slabs - 1 - each)) % 2**bits for each in range(slabs)])
        zeros, scales = (meta[each].detach().float() for each in ("zero", "scale"))
        return ((codes[: len(scales)] - zeros) * scales).reshape(*map(int, meta["shape"]))

    return find


MCMOE = Reader(read_checkpoint, checking(stored_mcmoe), mcmoe_file())


def test_mcmoe_models():
    MCMOE.fuzz(80)


class Target:
    """The model that a head drafts for."""

    def table_name(self, name, _):
        return name

    def read(self, name, *_, rows):
        return DENSE[name][rows]


def read_head(folder):
    head = open_draft(str(folder), CheckpointSource("it", folder, None), config := parse_spec(CONFIG, "it"))
    with torch.device("meta"):
        model = MODULES[head.layout.kind](head, "int4", "f16", "")
    pack_all(model, checkpoint := CHECKPOINTS[head.layout.kind](head, Target(), config))
    return head, checkpoint


def check_head(folder, result):
    (head, checkpoint), held = result, torch.load(folder / "pytorch_model.bin", weights_only=True)
    listed = loaded(folder / "ingot.json").get("vocabulary") if (folder / "ingot.json").exists() else None
    assert head.vocabulary == (listed or list(range(16)))
    assert torch.equal(checkpoint.read(HEAD), DENSE[HEAD][head.vocabulary].float())
    halves = [checkpoint.read(f"fc_{each}.weight") for each in ("token", "state")]
    assert torch.equal(torch.cat(halves, 1), held["fc.weight"])
    assert head.layout.has_bias == ("fc.bias" in held)


LAYER = {name[6:]: each for name, each in DENSE.items() if re.search("_proj|post_attention|embed", name)}
HEADS = Reader(
    read_head,
    check_head,
    {
        "config.json": CONFIG | {"bias": True, "qkv_bias": False},
        "ingot.json": {"format_version": 1, "training": {"steps": 3}, "vocabulary": [5, 2, 9]},
        "pytorch_model.bin": LAYER | {"fc.weight": torch.rand(32, 64), "fc.bias": torch.rand(32)},
    },
    writers={".bin": torch_saved},
)


def check_eagle3(folder, result):
    (head, checkpoint), held = result, torch.load(folder / "pytorch_model.bin", weights_only=True)
    assert head.layout.kind == Kind.EAGLE3
    assert head.vocabulary == (held["d2t"] + torch.arange(3)).long().tolist()
    assert torch.equal(checkpoint.read("fc.weight"), held["fc.weight"])


WIDE = {name: torch.cat([each] * 2, 1) for name, each in LAYER.items() if re.search("[qkv]_proj", name)}
NORMS = dict.fromkeys(["norm.weight", "layers.0.hidden_norm.weight", "layers.0.input_layernorm.weight"], torch.ones(32))
OWN = {"fc.weight": torch.rand(32, 32), "lm_head.weight": torch.rand(3, 32), "d2t": torch.tensor([2, 4, 7])}
EAGLE3 = Reader(
    read_head,
    check_eagle3,
    {
        "config.json": CONFIG
        | {"draft_vocab_size": 3, "eagle_aux_hidden_state_layer_ids": [0], "norm_before_fc": False},
        "pytorch_model.bin": LAYER | WIDE | NORMS | OWN,
    },
    writers={".bin": torch_saved},
)


@pytest.mark.parametrize("reader", [HEADS, EAGLE3], ids=["eagle", "eagle3"])
def test_draft_heads(reader):
    reader.fuzz(60)
