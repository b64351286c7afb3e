"""How a kernel reads a Linear's delta buffer, which `runtime/format/layout.py` describes."""

from aot.kernels.dispatch import Dim, Kernel, Unit
from aot.kernels.vectors import BITS, Buffer, Index, Value
from runtime.format.layout import MAX_RANK, Field

Matrix = tuple[Buffer, Buffer | None]  # Codes or floats, and any scales.
REDUCED_WIDTH = 4 * MAX_RANK  # Of a token's product with DOWN. Only its first RANK numbers are written.


class DeltaBufferView:
    """Declares the operands `tenants, deltas`. The buffer's i32 words can be read as `units` too."""

    def __init__(self, kernel: Kernel, tokens: Dim, *units: Unit, entry: tuple[int, int] = (0, 1)) -> None:
        """If a tenant has several entries in the directory, `entry` is which one to read, and how many it has."""
        self._entry = entry
        self._tenants = kernel.input("i32", tokens)
        self._words = kernel.input("i32", "words")
        self._views = {unit: kernel.alias(self._words, unit) for unit in dict.fromkeys(units)}
        self._views.setdefault(("i32", 0), self._words)

    def field(self, token: Value, field: Field) -> Value:
        row, (number, count) = self._tenants.load(token).to("index"), self._entry
        row = row if count == 1 else row.equals(0).select(row, (row - 1) * count + (number + 1))
        return self._words.load(row * len(Field) + field).to("index")

    def has(self, token: Value, field: Field) -> Value:
        """Return 1 if the token's tenant has this array, and else 0."""
        return self.field(token, field).min(1)

    def array(self, token: Value, field: Field, unit: Unit = ("f32", 0)) -> Buffer:
        bits = BITS[unit[0]] * (unit[1] or 1)
        start = self.field(token, field)
        return self._views[unit].after(start * (32 // bits) if bits < 32 else start // (bits // 32))

    def load(self, token: Value, field: Field, base: Buffer, at: Index, lanes: int = 0) -> Value:
        """Load from the tenant's f32 array if it has one, or else from the base's."""
        has = self.has(token, field)
        return has.below(1).select(base.load(at, lanes), self.array(token, field).load(has * at, lanes))

    def matrices(self, token: Value, field: Field, base: Matrix) -> list[tuple[Value, Matrix]]:
        """Return the base's EMBEDDING or HEAD and the tenant's, each after 1 if this token reads it or else 0."""
        weight, scales = base
        has = self.has(token, field)
        tenant_scales = scales and self.array(token, Field[f"{field.name}_SCALES"], scales.unit)
        return [(has.like(1) - has, base), (has, (self.array(token, field, weight.unit), tenant_scales))]

    def heads(self, token: Value, base: Matrix, row_blocks: int) -> list[tuple[Value, Matrix]]:
        """Return the base's head and the tenant's, each after the number of its row blocks that this token reads."""
        (is_base, _), (_, tenant) = self.matrices(token, Field.HEAD, base)
        return [(is_base * row_blocks, base), (self.field(token, Field.HEAD_BLOCKS), tenant)]

    @classmethod
    def beside(cls, kernel: Kernel, tokens: Dim, base: Matrix) -> "DeltaBufferView":
        """Return a view in which `matrices` can find matrices in the format of `base`."""
        return cls(kernel, tokens, *(each.unit for each in base if each))
