"""What a matmul of any backend does to its product before storing it."""

from dataclasses import dataclass

from aot.kernels.dispatch import Dim, Kernel
from aot.kernels.vectors import Buffer, Value


@dataclass(frozen=True)
class Fusion:
    bias: bool
    addend: bool
    gated: bool  # Rows alternate between gate and up, and each pair gives one output.
    delta: bool = False  # Each token's tenant adds to the product, and may have a bias of its own.
    base: bool = True  # If not, there is only the delta: the base's product is in the addend.

    def operands(self, kernel: Kernel, tokens: Dim, rows: int) -> tuple[Buffer | None, Buffer | None, Buffer]:
        """Declares the bias, the addend and the result."""
        return (
            kernel.input("f32", rows) if self.bias else None,
            kernel.input("f32", tokens, rows) if self.addend else None,
            kernel.output("f32", tokens, rows // 2 if self.gated else rows),
        )


def swiglu(gate: Value, up: Value) -> Value:
    return gate / (gate.code.exp(gate * -1) + 1) * up
