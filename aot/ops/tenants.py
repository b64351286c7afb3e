"""The ops of a build with tenants. Each token takes its tenant's arrays from a Linear's delta buffer, `deltas`.

`tenants` is i32 `[T]`, each token's entry in the buffer's directory. `runtime/format/layout.py` describes the buffer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aot.kernels import inputs as kernels
from aot.kernels.dispatch import Function, Kernel
from aot.kernels.lowering import Emit, Input, Lowering, NormRef, Ref
from aot.kernels.matmul import MatmulSpec
from aot.ops.custom_op import Args, Op, PortableOp
from aot.ops.experts import expert_count
from aot.ops.inputs import embedding_rows, for_each_row
from aot.ops.linear import add_present, base_product, join_pairs, matmul_spec, packed_matmul, rms_norm
from aot.quant.formats import FORMATS
from runtime.format.layout import BLOCK_ROWS, Field, head_blocks
from runtime.format.manifest import Column


class _TenantArrays(NamedTuple):
    """One tenant's arrays in a delta buffer, for the references."""

    deltas: Tensor
    number: int

    def field(self, field: Field) -> int:
        return int(self.deltas[self.number * len(Field) + field])

    def array(self, field: Field, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.deltas[self.field(field) :].view(dtype)[: math.prod(shape)].view(shape)

    def vector(self, field: Field, base: Tensor) -> Tensor:
        return self.array(field, *base.shape) if self.field(field) else base

    def matrix(self, field: Field, row_blocks: int, base: Args) -> tuple[Tensor, Tensor | None]:
        """Return the weight and scales of the tenant's embedding or head, or else the base's."""
        if not self.field(field):
            return base.weight, base.scales
        weight = self.array(field, row_blocks, *base.weight.shape[1:], dtype=base.weight.dtype)
        if base.scales is None:
            return weight, None
        return weight, self.array(Field[f"{field.name}_SCALES"], row_blocks, *base.scales.shape[1:], dtype=torch.half)

    def delta(self, x: Tensor, row_blocks: int) -> Tensor:
        """Return the product of `x` with the low-rank pair and the signs."""
        rank, width = self.field(Field.RANK), x.shape[1]
        down = self.array(Field.DOWN, rank // BLOCK_ROWS, width, BLOCK_ROWS).transpose(0, 1).flatten(1)
        y = x @ down @ self.array(Field.UP, row_blocks, rank, BLOCK_ROWS).transpose(0, 1).flatten(1)
        if self.field(Field.SIGNS):
            packed = self.array(Field.SIGNS, row_blocks, width // 8, 1, BLOCK_ROWS, dtype=torch.uint8)
            signs = (packed >> torch.arange(8, dtype=torch.uint8)[:, None] & 1).flatten(1, 2) * 2.0 - 1
            y += (x @ signs).transpose(0, 1).flatten(1) * self.array(Field.SIGN_SCALES, row_blocks * BLOCK_ROWS)
        return y


def _by_tenant(x: Tensor, args: Args, work: Callable[[Tensor, _TenantArrays], Tensor]) -> Tensor:
    """Apply `work` to each tenant's rows of `x`, and return its results in the order of `x`."""
    parts = [work(x[args.tenants == each], _TenantArrays(args.deltas, each)) for each in args.tenants.unique().tolist()]
    return torch.cat(parts)[args.tenants.argsort(stable=True).argsort()]


class _DeltaLinear(Op):
    """Returns `x @ (W + scales * signs + (DOWN @ UP).T).T + bias + residual`, and then any activation.

    Any input scales belong to W alone. Without a weight, the residual holds the product with W already.
    """

    signature = (
        "delta_linear(Tensor x, Tensor? weight, Tensor? scales, Tensor? input_scales, Tensor? bias, Tensor? residual,"
        " Tensor tenants, Tensor deltas, str activation, str parts) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        def delta(x: Tensor, tenant: _TenantArrays) -> Tensor:
            bias = None if args.bias is None else tenant.vector(Field.BIAS, args.bias)
            return add_present(tenant.delta(x, base.shape[1] // BLOCK_ROWS), bias)

        product = None if args.weight is None else base_product(args.x, args)
        base = add_present(product, args.residual)
        y = base + _by_tenant(args.x, args, delta)
        return join_pairs(args.activation, y)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        spec = matmul_spec(args)._replace(delta=True, base=bool(args.weight))
        operands = [args.weight, args.scales, args.bias, args.residual, args.tenants, args.deltas]
        return lowering.linear(emit, spec, Input(args.x, scales=args.input_scales), operands)


class _TenantHead(Op):
    signature = "tenant_head(Tensor x, Tensor weight, Tensor? scales, Tensor tenants, Tensor deltas, str fmt) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        def logits(x: Tensor, tenant: _TenantArrays) -> Tensor:
            y = packed_matmul(x, *tenant.matrix(Field.HEAD, tenant.field(Field.HEAD_BLOCKS), args), FORMATS[args.fmt])
            return torch.nn.functional.pad(y, (0, head_blocks(len(args.weight)) * BLOCK_ROWS - y.shape[1]))

        return _by_tenant(args.x, args, logits)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        row_blocks, groups = args.weight.shape[:2]
        spec = MatmulSpec(FORMATS[args.fmt], args.x.rows(), row_blocks, groups, tenant_head=True)
        return lowering.linear(emit, spec, Input(args.x), [args.weight, args.scales, args.tenants, args.deltas])


class _TenantEmbed(PortableOp):
    signature = (
        "tenant_embed(Tensor metadata, Tensor weight, Tensor? scales, Tensor tenants, Tensor deltas, str fmt,"
        " float factor) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        def rows(ids: Tensor, tenant: _TenantArrays) -> Tensor:
            row_blocks = int(ids.max()) // BLOCK_ROWS + 1
            return embedding_rows(ids, *tenant.matrix(Field.EMBEDDING, row_blocks, args), args.fmt)

        return _by_tenant(args.metadata[:, Column.TOKEN], args, rows) * args.factor

    def write(self, args: Args, kernel: Kernel) -> Function:
        sizes = args.metadata.rows(), args.weight.shape[:2]
        return kernels.embed(kernel, FORMATS[args.fmt], *sizes, args.factor, has_tenants=True)


class _TenantRmsNorm(Op):
    signature = (
        "tenant_rms_norm(Tensor x, Tensor weight, Tensor tenants, Tensor deltas, float epsilon, int width) -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        def normalize(x: Tensor, tenant: _TenantArrays) -> Tensor:
            return rms_norm(x, tenant.vector(Field.NORM_WEIGHT, args.weight), args.epsilon, args.width)

        return _by_tenant(args.x, args, normalize)

    def lower(self, args: Args, lowering: Lowering, emit: Emit) -> list[Ref]:
        norm = NormRef(args.weight, args.epsilon, args.width)
        return lowering.rms_norm(emit, args.x, norm, [args.tenants, args.deltas])


class _TenantVector(PortableOp):
    """Returns each token's own version of `base`, which is f32 `[1, width]`.

    It is the `field` of entry `number`, out of the `count` that each tenant has in the directory.
    """

    signature = "tenant_vector(Tensor base, Tensor tenants, Tensor deltas, int field, int number, int count) -> Tensor"

    def reference(self, args: Args) -> Tensor:
        entries = (each and (each - 1) * args.count + args.number + 1 for each in args.tenants.tolist())
        return torch.cat([_TenantArrays(args.deltas, each).vector(Field(args.field), args.base) for each in entries])

    def write(self, args: Args, kernel: Kernel) -> Function:
        entry = args.number, args.count
        return kernels.tenant_vector(kernel, args.tenants.rows(), args.base.shape[1], Field(args.field), entry)


class _AddExpertBiases(PortableOp):
    """Adds to each row the bias of its expert: the tenant's own, or else the base's part of `bias`."""

    signature = (
        "add_expert_biases(Tensor y, Tensor bias, Tensor experts, Tensor starts, Tensor tenants, Tensor deltas)"
        " -> Tensor"
    )

    def reference(self, args: Args) -> Tensor:
        rows = zip(args.tenants.tolist(), for_each_row(args.bias, args.y, args.experts), strict=True)
        return args.y + torch.stack([_TenantArrays(args.deltas, each).vector(Field.BIAS, base) for each, base in rows])

    def write(self, args: Args, kernel: Kernel) -> Function:
        return kernels.add_expert_biases(kernel, args.y.rows(), args.y.shape[1], expert_count(args.starts))


delta_linear = _DeltaLinear.define()
tenant_head = _TenantHead.define()
tenant_embed = _TenantEmbed.define()
tenant_rms_norm = _TenantRmsNorm.define()
tenant_vector = _TenantVector.define()
add_expert_biases = _AddExpertBiases.define()
