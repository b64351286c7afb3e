"""The quantized matmul in linalg, for targets that cannot take hand-written kernels.

It is one generic over the stored bytes, and activations stay f32. IREE 3.14 is particular about its form: with this
layout, `i4` elements or `linalg.index` fail for SPIR-V, and CUDA and HIP want x first and each weight scaled alone.
"""

from functools import cache

from aot.formats import GROUP, STRIP, Format
from aot.kernels.dispatch import Dim, Function, Operand
from aot.kernels.vectors import Code, Value, total


@cache
def matmul(form: Format, tokens: Dim, strips: int, groups: int) -> Function:
    """`(x, weight, scales) -> y`. Loops: token, strip, row, group, vector, and byte in the word."""
    vectors, halves = form.block_shape[0], range(2 if form.levels else 1)  # An int4 byte meets two inputs.
    x = Operand("%x", "f32", (tokens, groups * GROUP)).type
    x_split = Operand("%split", "f32", (tokens, groups, vectors, len(halves) * 4)).type
    x_half = Operand("%half", "f32", (tokens, groups, vectors, 4)).type
    weight = Operand("%weight", "i8", (strips, groups, *form.block_shape)).type
    scales = Operand("%scales", "f16", (strips, groups, STRIP)).type
    y_split = Operand("%sums", "f32", (tokens, strips, STRIP)).type
    y = Operand("%y", "f32", (tokens, strips * STRIP)).type
    count, dynamic = (tokens, "") if isinstance(tokens, int) else ("%tokens", "%tokens")
    slices = "\n".join(
        f"  %half{h} = tensor.extract_slice %split[0, 0, 0, {4 * h}] [{count}, {groups}, {vectors}, 4] [1, 1, 1, 1]"
        f" : {x_split} to {x_half}"
        for h in halves
    )
    indices = (*["t, g, j, i"] * len(halves), "s, g, j, r, i", "s, g, r", "t, s, r")
    maps = ", ".join(f"affine_map<(t, s, r, g, j, i) -> ({each})>" for each in indices)
    loops = ", ".join(['"parallel"'] * 3 + ['"reduction"'] * 3)

    code = Code()
    byte = Value(code, "%byte", "i8").to("i32")
    levels = [_look_up(form.levels, byte >> 4 * h & 15) for h in halves] if form.levels else [byte]
    scale = Value(code, "%scale", "f16").to("f32")
    products = [level.to("f32") * scale * Value(code, f"%value{h}", "f32") for h, level in enumerate(levels)]
    after = Value(code, "%sum", "f32") + total(products)
    body = "\n".join(code.lines)
    return Function.named(
        f"portable_{form.name}",
        f"""
util.func private @NAME(%x: {x}, %weight: {weight}, %scales: {scales}) -> {y} {{
  %axis = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %axis : {x}
  %split = tensor.expand_shape %x [[0], [1, 2, 3]] output_shape [{count}, {groups}, {vectors}, {len(halves) * 4}]
      : {x} into {x_split}
{slices}
  %empty = tensor.empty({dynamic}) : {y_split}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {y_split}) -> {y_split}
  %sums = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{loops}]}}
      ins({"".join(f"%half{h}, " for h in halves)}%weight, %scales : {f"{x_half}, " * len(halves)}{weight}, {scales})
      outs(%zeros : {y_split}) {{
  ^bb0({"".join(f"%value{h}: f32, " for h in halves)}%byte: i8, %scale: f16, %sum: f32):
{body}
    linalg.yield {after.name} : f32
  }} -> {y_split}
  %y = tensor.collapse_shape %sums [[0], [1, 2]] : {y_split} into {y}
  util.return %y : {y}
}}""",
    )


def _look_up(levels: tuple[int, ...], number: Value) -> Value:
    """Pick a byte out of four constant words, since `tensor.extract` does not compile on every GPU."""
    table = bytes(level + 128 for level in levels)
    words = [number.like(int.from_bytes(table[at : at + 4], "little", signed=True)) for at in range(0, 16, 4)]
    word = number.below(8).select(number.below(4).select(*words[:2]), number.below(12).select(*words[2:]))
    return (word >> (number & 3) * 8 & 255) - 128
