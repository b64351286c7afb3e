"""The quantized matmul in linalg, for targets that cannot take hand-written kernels.

It is one generic over `i4` or `i8`, the only form that IREE 3.14 compiles for every GPU. Activations stay f32.
"""

from functools import cache

from aot.formats import GROUP, STRIP, Format
from aot.kernels.dispatch import Dim, Function, Operand
from aot.kernels.vectors import Code, Value


@cache
def matmul(form: Format, tokens: Dim, strips: int, groups: int) -> Function:
    """`(x, weight, scales) -> y`. Loops: token, strip, row, group, vector, input in the word, and nibble."""
    vectors, code_type, nibbles = (4, "i4", 2) if form.levels else (8, "i8", 1)
    x = Operand("%x", "f32", (tokens, groups * GROUP)).type
    x_split = Operand("%split", "f32", (tokens, groups, vectors, nibbles, 4)).type
    weight = Operand("%weight", "i8", (strips, groups, *form.block_shape)).type
    codes = Operand("%codes", code_type, (strips, groups, *form.block_shape, nibbles)).type
    scales = Operand("%scales", "f16", (strips, groups, STRIP)).type
    y_split = Operand("%sums", "f32", (tokens, strips, STRIP)).type
    y = Operand("%y", "f32", (tokens, strips * STRIP)).type
    count, dynamic = (tokens, "") if isinstance(tokens, int) else ("%tokens", "%tokens")
    indices = ("t, g, j, h, i", "s, g, j, r, i, h", "s, g, r", "t, s, r")
    maps = ", ".join(f"affine_map<(t, s, r, g, j, i, h) -> ({each})>" for each in indices)
    loops = ", ".join(['"parallel"'] * 3 + ['"reduction"'] * 4)

    code = Code()
    value, scale, before = Value(code, "%value", "f32"), Value(code, "%scale", "f16"), Value(code, "%sum", "f32")
    level = _look_up(code, form.levels) if form.levels else Value(code, "%code", "i8")
    after = before + level.to("f32") * scale.to("f32") * value
    body = "\n".join(code.lines)
    return Function.named(
        f"portable_{form.name}",
        f"""
util.func private @NAME(%x: {x}, %weight: {weight}, %scales: {scales}) -> {y} {{
  %axis = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %axis : {x}
  %split = tensor.expand_shape %x [[0], [1, 2, 3, 4]] output_shape [{count}, {groups}, {vectors}, {nibbles}, 4]
      : {x} into {x_split}
  %codes = flow.tensor.bitcast %weight : {weight} -> {codes}
  %empty = tensor.empty({dynamic}) : {y_split}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {y_split}) -> {y_split}
  %sums = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{loops}]}}
      ins(%split, %codes, %scales : {x_split}, {codes}, {scales}) outs(%zeros : {y_split}) {{
  ^bb0(%value: f32, %code: {code_type}, %scale: f16, %sum: f32):
{body}
    linalg.yield {after.name} : f32
  }} -> {y_split}
  %y = tensor.collapse_shape %sums [[0], [1, 2]] : {y_split} into {y}
  util.return %y : {y}
}}""",
    )


def _look_up(code: Code, levels: tuple[int, ...]) -> Value:
    """Pick a byte out of four constant words, since `tensor.extract` does not compile on every GPU."""
    number = code.emit("arith.extui %code : i4 to i32", "i32")
    table = bytes(level + 128 for level in levels)
    words = [number.like(int.from_bytes(table[at : at + 4], "little", signed=True)) for at in range(0, 16, 4)]
    word = number.below(8).select(number.below(4).select(*words[:2]), number.below(12).select(*words[2:]))
    return (word >> (number & 3) * 8 & 255) - 128
