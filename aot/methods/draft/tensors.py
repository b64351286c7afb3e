"""Reads a draft's tensors as floats, under the names that its module has for them."""

import torch
from torch import Tensor

from aot.checkpoint.reader import ALL_ROWS, ROWS_READ_AT_ONCE, Checkpoint, QuantInfo
from aot.methods.draft.kinds import Draft, Kind
from aot.methods.draft.model import FIRST_QKV
from aot.progress import say
from runtime.format.layout import EMBEDDING, HEAD
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError

_OWN_EMBEDDING = "embed_tokens.weight"


class DraftCheckpoint(Checkpoint):
    """A small model's tensors, with only some rows of its LM head. It is the base of the heads' too."""

    def __init__(self, draft: Draft, model: Checkpoint, model_spec: ModelSpec) -> None:
        self._draft, self._own, self._hidden = draft, draft.checkpoint(), draft.spec.hidden_size
        self._tables = (self._own, draft.spec) if draft.layout.kind == Kind.MODEL else (model, model_spec)
        self._model_spec = model_spec
        self._check()

    def read(self, name: str, *shape: int, rows: slice = ALL_ROWS) -> Tensor:
        """A Linear that only a head has is read with no `shape`."""
        if name == HEAD:
            return self._head_rows(rows)
        return self._table(name, rows) if name == EMBEDDING else self._tensor(name, *shape)[rows]

    def table_name(self, name: str, spec: ModelSpec) -> str:
        return name

    def quant_info(self, name: str) -> QuantInfo | None:
        return None

    def check_all_read(self) -> None:
        self._own.check_all_read()

    def _check(self) -> None:
        """Refuse or warn of what does not fit."""

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._own.read(name, *shape)

    def _table(self, name: str, rows: slice) -> Tensor:
        checkpoint, spec = self._tables
        return checkpoint.read(checkpoint.table_name(name, spec), spec.vocab_size, spec.hidden_size, rows=rows)

    def _head_rows(self, rows: slice) -> Tensor:
        tokens = torch.tensor(self._draft.vocabulary[rows], dtype=torch.long)
        picked = torch.empty(len(tokens), self._hidden)
        for start in (tokens // ROWS_READ_AT_ONCE * ROWS_READ_AT_ONCE).unique().tolist():
            is_here = (start <= tokens) & (tokens < start + ROWS_READ_AT_ONCE)
            picked[is_here] = self._table(HEAD, slice(start, start + ROWS_READ_AT_ONCE))[
                tokens[is_here] - start
            ].float()
        return picked


class _Eagle(DraftCheckpoint):
    def _check(self) -> None:
        name, has_bias = self._draft.source.name, self._draft.layout.has_bias
        if "layers.0.hidden_norm.weight" in self._own:
            raise IngotError(f"{name} is an EAGLE-3 head, but its config.json does not say so. Add draft_vocab_size.")
        if ("fc.bias" in self._own) != has_bias:
            raise IngotError(f"config.json of {name} is wrong about fc.bias. Set bias to {str(not has_bias).lower()}.")
        if _OWN_EMBEDDING in self._own:
            rows = slice(ROWS_READ_AT_ONCE)
            own = self._own.read(_OWN_EMBEDDING, self._draft.spec.vocab_size, self._hidden, rows=rows)
            ours, theirs = (each.float().flatten() for each in (own, self._table(EMBEDDING, rows)))
            if not torch.cosine_similarity(ours, theirs, dim=0) > 0.999:
                say(f"warning: {name} holds another model's embedding. Replies stay the same, but may gain no speed.")

    def _tensor(self, name: str, *shape: int) -> Tensor:
        if name == "fc_token.bias":
            return self._published("fc.bias", self._hidden)
        if name.startswith("fc_"):
            return self._published("fc.weight", self._hidden, 2 * self._hidden).chunk(2, 1)[name == "fc_state.weight"]
        return self._published(name.removeprefix("model."), *shape)

    def _published(self, name: str, *shape: int) -> Tensor:
        return self._own.read(name, *shape)


class _Mtp(_Eagle):
    def _check(self) -> None:
        """It comes with its model."""

    def _published(self, name: str, *shape: int) -> Tensor:
        """In a GGUF file its layer follows the model's own."""
        part, layer = name.removesuffix(".weight"), len(self._model_spec.layers)
        if not self._draft.source.gguf:
            norms = {"token_norm": "pre_fc_norm_embedding.weight", "state_norm": "pre_fc_norm_hidden.weight"}
            return self._own.read(f"model.{norms.get(part, name)}", *shape)
        parts = {"fc": "eh_proj", "token_norm": "enorm", "state_norm": "hnorm", "norm": "shared_head_norm"}
        in_layer = f"model.layers.{layer}.{name.removeprefix('layers.0.')}"
        return self._own.read(f"blk.{layer}.nextn.{parts[part]}.weight" if part in parts else in_layer, *shape)

    def check_all_read(self) -> None:
        """The rest is the model's own, or further layers of the head, which are for tokens further on."""


class _Eagle3(DraftCheckpoint):
    def _check(self) -> None:
        if _OWN_EMBEDDING not in self._own and self._hidden != self._model_spec.hidden_size:
            raise IngotError(f"{self._draft.source.name} lacks embed_tokens, and is not as wide as the model's.")

    def _table(self, name: str, rows: slice) -> Tensor:
        if name == EMBEDDING and _OWN_EMBEDDING in self._own:
            return self._own.read(_OWN_EMBEDDING, self._draft.spec.vocab_size, self._hidden, rows=rows)
        return super()._table(name, rows)

    def _head_rows(self, rows: slice) -> Tensor:
        if HEAD not in self._own and self._hidden == self._model_spec.hidden_size:
            return super()._head_rows(rows)
        return self._own.read(HEAD, len(self._draft.vocabulary), self._hidden, rows=rows)

    def _tensor(self, name: str, *shape: int) -> Tensor:
        projections = self._draft.spec.matrices[FIRST_QKV].projections

        def halves(projection: str) -> tuple[Tensor, ...]:
            stored = f"{projection.removeprefix('model.')}.weight"
            return self._own.read(stored, projections[projection], 2 * self._hidden).chunk(2, 1)

        if name == "qkv_token.weight":
            return torch.cat([halves(each)[0] for each in projections])
        if (part := name.removesuffix(".weight")) in projections:
            return halves(part)[1]
        if name == "fc.weight":
            return self._own.read(name, self._hidden, self._draft.layout.tapped_width)
        norms = {
            "model.fc_norm": "input_norm.weight",
            "model.token_norm": "layers.0.input_layernorm.weight",
            "model.layers.0.input_layernorm": "layers.0.hidden_norm.weight",
        }
        return self._own.read(norms.get(part, name.removeprefix("model.")), *shape)


CHECKPOINTS = {Kind.MODEL: DraftCheckpoint, Kind.EAGLE: _Eagle, Kind.MTP: _Mtp, Kind.EAGLE3: _Eagle3}
