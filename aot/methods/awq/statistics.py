"""Finds each matrix's input scales, from the mean square of its inputs in one pass of the float model."""

import torch
from torch import Tensor

from aot.calibration.passages import check_inputs
from aot.model.forward import run_layer
from aot.model.reference import ReferenceModel, Tensors
from aot.progress import counter
from aot.quant.matrices import check_finite
from aot.quant.scaling import Scaling
from runtime.format.layout import HEAD
from runtime.format.spec import ModelSpec
from runtime.format.stages import LinearStage, MoeStage

_PRIOR_TOKENS = 32  # An expert's own inputs are joined by so many that are typical of its layer's.
_ROWS_AT_ONCE = 1024  # Of a matrix, widened to f32.


class _Observer(ReferenceModel):
    """Runs the float model, and sums the squares of each matrix's inputs."""

    def __init__(self, spec: ModelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors, self._product)
        self.seen = dict[str, tuple[Tensor, int]]()  # The sums, and the count of tokens.
        self._columns = dict[str, Tensor]()

    def project(self, stage: LinearStage, x: Tensor) -> Tensor:
        self.note(stage.name, x)
        return super().project(stage, x)

    def note(self, name: str, x: Tensor) -> None:
        """A text's first token counts too. Its activations can be huge, and all of attention depends on them."""
        check_inputs(name, x)
        rows = x.flatten(0, -2)
        self.seen[name] = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float64).square(), len(rows)

    def column_energies(self, *projections: str) -> Tensor:
        """Return the sum of squares of each column of the matrix that these make."""
        for name in set(projections) - set(self._columns):  # No token chose it.
            self._product(name, torch.empty(0, self.tensors[f"{name}.weight"].shape[1]))
        return torch.stack([self._columns.pop(name) for name in projections]).sum(0)

    def _product(self, name: str, x: Tensor) -> Tensor:
        matrix = self.tensors[f"{name}.weight"]
        y, self._columns[name] = x.new_empty(*x.shape[:-1], len(matrix)), torch.zeros(matrix.shape[1])
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            rows = matrix[start : start + _ROWS_AT_ONCE].float()
            check_finite(name, rows)
            self._columns[name] += rows.square().sum(0)
            y[..., start : start + _ROWS_AT_ONCE] = x @ rows.T
        return y


@torch.no_grad()
def find_scalings(spec: ModelSpec, tensors: Tensors, tokens: Tensor) -> dict[str, Scaling]:
    """Return a scaling for each of the layers' matrices and for the LM head. `tokens` is `[passages, tokens]`."""
    model, scalings = _Observer(spec, tensors), {}
    x = model.embed(tokens)
    with counter("Measuring activations", len(spec.layers), unit="layer") as progress:
        for stages in spec.stages:
            x = run_layer(stages, model, x)
            for stage in stages:
                for stack in stage.linears.values():
                    prior = _typical(model, stage, stack) if isinstance(stage, MoeStage) else torch.zeros(())
                    for each in stack:
                        squares = model.seen.get(each.name, (torch.zeros(each.in_features), 0))[0]
                        columns = model.column_energies(*each.projections)
                        scalings[each.name] = Scaling.of(squares + _PRIOR_TOKENS * prior, columns)
            progress.update()
    head = "embed_tokens" if spec.tie_word_embeddings else "lm_head"
    model.note(head, model.final_norm(x))
    return scalings | {head: Scaling.of(model.seen[head][0], model.column_energies(HEAD.removesuffix(".weight")))}


def _typical(model: _Observer, stage: MoeStage, stack: tuple[LinearStage, ...]) -> Tensor:
    """Return the mean squares of the inputs of all the layer's experts.

    Their first matrices read the same hidden state. Later inputs are each one's own, and alike only in size.
    """
    sums, counts = zip(*(model.seen[each.name] for each in stack if each.name in model.seen), strict=True)
    mean = torch.stack(sums).sum(0) / sum(counts)
    return mean if stack[0] == stage.experts[0][0] else mean.mean()
