"""A kernel's way into the arena of a Linear, which `runtime/format/layout.py` describes."""

from aot.kernels.dispatch import Dim, Kernel, Unit
from aot.kernels.vectors import BITS, Buffer, Index, Value
from runtime.format.layout import MOST_RANK, Field

REDUCED_WIDTH = 3 * MOST_RANK  # Of a token's product with DOWN. Only its first RANK numbers are written.


class Arena:
    """Declares the operands `tenants, arena`. Words can be read as `units` too."""

    def __init__(self, kernel: Kernel, tokens: Dim, *units: Unit) -> None:
        self._tenants, self._words = kernel.input("i32", tokens), kernel.input("i32", "words")
        self._views = {("i32", 0): self._words} | {
            unit: kernel.alias(self._words, unit) for unit in dict.fromkeys(units)
        }

    def field(self, token: Value, field: Field) -> Value:
        return self._words.load(self._tenants.load(token).to("index") * len(Field) + field).to("index")

    def has(self, token: Value, field: Field) -> Value:
        """1 or 0."""
        return self.field(token, field).min(1)

    def array(self, token: Value, field: Field, unit: Unit = ("f32", 0)) -> Buffer:
        bits, start = BITS[unit[0]] * (unit[1] or 1), self.field(token, field)
        return self._views[unit].after(start * (32 // bits) if bits < 32 else start // (bits // 32))

    def load(self, token: Value, field: Field, base: Buffer, at: Index, lanes: int = 0) -> Value:
        """From the tenant's f32 array if it has one, or else from the base's."""
        has = self.has(token, field)
        return has.below(1).select(base.load(at, lanes), self.array(token, field).load(has * at, lanes))

    def matrices(
        self, token: Value, field: Field, base: tuple[Buffer, Buffer | None]
    ) -> list[tuple[Value, Buffer, Buffer | None]]:
        """The base's EMBEDDING or HEAD and the tenant's, as: 1 if this token reads it or else 0, codes, scales."""
        has, (weight, scales) = self.has(token, field), base
        own_scales = scales and self.array(token, Field[f"{field.name}_SCALES"], scales.unit)
        return [(has.like(1) - has, *base), (has, self.array(token, field, weight.unit), own_scales)]

    def heads(
        self, token: Value, base: tuple[Buffer, Buffer | None], strips: int
    ) -> list[tuple[Value, Buffer, Buffer | None]]:
        """As `matrices`, with how many strips of each this token reads."""
        (is_base, *_), (_, weight, scales) = self.matrices(token, Field.HEAD, base)
        return [(is_base * strips, *base), (self.field(token, Field.HEAD_STRIPS), weight, scales)]

    @classmethod
    def beside(cls, kernel: Kernel, tokens: Dim, weight: Buffer, scales: Buffer | None) -> "Arena":
        """One in which `matrices` can find the likes of these."""
        return cls(kernel, tokens, *(each.unit for each in (weight, scales) if each))
