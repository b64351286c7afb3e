"""The fields of the methods' JSON files. Readers import this on use, so that a cached export does not load pydantic."""

from typing import Any, Literal

from pydantic import Field

from runtime.system.validation import StrictModel, WholeNumber

_MAX = 1e30  # Sums of such numbers still fit f32.


class ThresholdFields(StrictModel, extra="ignore"):
    hook_type: Literal["pre_hook"] = Field("pre_hook", description="pre_hook, since only inputs can be pruned")
    mode: float = Field(ge=-_MAX, le=_MAX, description="a finite number")
    threshold: float = Field(ge=0, le=_MAX, description="a finite number, 0 or more")


class SkipFields(StrictModel):
    ratio: float = Field(ge=0, le=1, description="a number from 0 to 1")
    magnitude: float = Field(_MAX, ge=0, le=_MAX, description=f"a number from 0 to {_MAX:g}")


class PruningFields(StrictModel):
    protected_tokens: WholeNumber = Field(ge=0, lt=2**31, description="a whole number, 0 or more")
    layers: list[SkipFields] = Field(description="a list with an entry for each layer")


class EagleConfigFields(StrictModel, extra="ignore"):
    eagle_aux_hidden_state_layer_ids: list[int] | None = Field(None, description="layers' numbers, in a list")


class Eagle3Fields(EagleConfigFields):
    draft_vocab_size: WholeNumber | None = Field(None, gt=0, description="a whole number above 0")
    target_hidden_size: WholeNumber | None = Field(None, gt=0, description="a whole number above 0")
    transformer_layer_config: dict[str, Any] | None = Field(None, description="a layer's config")
    eagle_config: EagleConfigFields | None = Field(None, description="an object")
    norm_before_residual: bool | None = Field(None, description="true or false")
    norm_before_fc: bool = Field(False, description="true or false")


class HeadFields(StrictModel, extra="ignore"):
    vocabulary: list[int] | None = Field(None, description="token ids, in a list")
