"""A file's fault is told by its place, its value and what it must be."""

from typing import Literal

import pytest
from pydantic import Field, model_validator

from runtime import IngotError
from runtime.system.validation import StrictModel, WholeNumber, validate


class Layer(StrictModel):
    ratio: float = Field(ge=0, le=1, description="a number from 0 to 1")
    hook: Literal["pre", "post"] = "pre"


class Settings(StrictModel):
    count: WholeNumber = Field(4, ge=0, description="a whole number, 0 or more")
    stop: int | list[int] = Field(0, description="an id or a list of them")
    layers: list[Layer] | None = None

    @model_validator(mode="after")
    def check(self):
        if self.layers and len(self.layers) > self.count:
            raise ValueError("there are more layers than count.")
        return self


def test_good_data_becomes_the_model():
    found = validate(Settings, {"count": 2.0, "layers": [{"ratio": 1}]}, "a.json")
    assert (repr(found.count), repr(found.layers[0].ratio), found.stop) == ("2", "1.0", 0)


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        ([], "it is [], but must be an object with the fields count, stop, layers."),
        *(
            ({"count": each}, f"count is {each!r}, but must be a whole number, 0 or more.")
            for each in (-1, "1", True, 1.5, float("inf"))
        ),
        ({"stop": "x"}, "stop is 'x', but must be an id or a list of them."),
        ({"cont": 1}, "it has the unknown field 'cont'. The fields are count, stop, layers."),
        ({"layers": [0.5]}, "layers[0] is 0.5, but must be an object with the fields ratio, hook."),
        ({"layers": [{}]}, "layers[0].ratio is missing. Set it to a number from 0 to 1."),
        *(
            ({"layers": [{"ratio": each}]}, f"layers[0].ratio is {each!r:.100}, but must be a number from 0 to 1.")
            for each in (float("nan"), True, None, 10**400)
        ),
        ({"layers": [{"ratio": 0, "hook": 1}]}, "layers[0].hook is 1, but must be 'pre' or 'post'."),
        ({"count": 0, "layers": [{"ratio": 0}]}, "there are more layers than count."),
    ],
    ids=lambda each: str(each)[:30],
)
def test_faults_are_worded(data, fault):
    with pytest.raises(IngotError) as caught:
        validate(Settings, data, "a.json", "Correct it.")
    assert str(caught.value) == f"a.json: {fault} Correct it."


def test_a_key_is_not_taken_for_a_field():
    with pytest.raises(IngotError, match=r"^a.json: \['hook'\].ratio is 2, but must be a number from 0 to 1.$"):
        validate(dict[str, Layer], {"hook": {"ratio": 2}}, "a.json")
