"""A generator or an analyser: its states, and the ideal optics that they nominally make."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from malus.acquisition.devices.base import State
from malus.errors import unknown
from malus.optics import elements
from malus.settings import Settings


def _one_message(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            "should be a number of degrees, a list with one for each state, or a channel's name"
        ) from None


Degrees = Annotated[
    float | list[float] | str, Field(union_mode="left_to_right"), WrapValidator(_one_message)
]


class Polarizer(Settings):
    type: Literal["polarizer"] = "polarizer"
    angle: Degrees


class Retarder(Settings):
    type: Literal["retarder"] = "retarder"
    angle: Degrees
    """Of the fast axis."""
    retardance: Degrees


class Arm(Settings):
    states: dict[str, Annotated[list[float], Field(min_length=1)]] = Field(default_factory=dict)
    """For each of the devices' channels in this arm, its value in each state."""
    optics: list[Annotated[Polarizer | Retarder, Field(discriminator="type")]] = Field(
        default_factory=list, max_length=16
    )
    """In the order in which the light meets them."""

    @model_validator(mode="after")
    def _one_value_a_state(self) -> Self:
        if len(lengths := {len(values) for values in self.states.values()}) > 1:
            raise ValueError(f"the lists under `states` differ in length: {sorted(lengths)}")
        for element in self.optics:
            for key, value in element.model_dump(exclude={"type"}).items():
                if isinstance(value, str) and value not in self.states:
                    raise ValueError(f"`{key}`: {unknown('channel', value, self.states)}")
                if isinstance(value, list) and len(value) != self.count:
                    raise ValueError(
                        f"the {element.type}'s `{key}` has {len(value)} values, "
                        f"for {self.count} under `states`"
                    )
        return self

    @property
    def count(self) -> int:
        return max(map(len, self.states.values()), default=1)

    def state(self, index: int) -> State:
        return {channel: values[index] for channel, values in self.states.items()}

    def mueller(self) -> NDArray[Any]:
        """(4, 4, count)."""
        total = np.repeat(np.eye(4)[..., None], self.count, axis=2)
        for element in self.optics:
            angle = self._each_state(element.angle)
            if isinstance(element, Retarder):
                matrix = elements.retarder(self._each_state(element.retardance), angle)
            else:
                matrix = elements.polarizer(angle)
            total = elements.product(matrix, total)
        return total

    def _each_state(self, value: float | list[float] | str) -> NDArray[Any]:
        return np.broadcast_to(self.states[value] if isinstance(value, str) else value, self.count)
