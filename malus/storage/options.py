"""The options that settle what a file leaves in doubt. Each is also a flag of the same name."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from malus.settings import Settings

Kind = Literal["mosaic", "intensities", "mueller"]
Order = Literal["analyser", "generator"]

AXIS_LETTERS = (
    "y rows, x columns, a analyser or matrix row, g generator or matrix column, "
    "n all states in a row, t frames"
)


def _lengths(value: object) -> object:
    if not isinstance(value, str | int):
        return value
    if not re.fullmatch(r"[0-9]+( *[xX] *[0-9]+)?", str(value)):
        raise ValueError("write whole numbers with an x between them, such as 4x4 or 388x516")
    return re.findall("[0-9]+", str(value))


def _axes(axes: str) -> str:
    if not re.fullmatch("(ag|n)?t?xy", "".join(sorted(axes))):
        raise ValueError(f"give one letter for each axis, such as yxag: {AXIS_LETTERS}")
    return axes


class ReadOptions(Settings):
    kind: Kind | None = Field(default=None, description="What the files hold.")
    axes: Annotated[str, AfterValidator(_axes)] | None = Field(
        default=None, description=f"The order of the stored axes, such as yxag: {AXIS_LETTERS}."
    )
    size: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_lengths)] | None = Field(
        default=None, description="Height x width of a .cod file, such as 388x516."
    )
    states: (
        Annotated[
            tuple[PositiveInt, ...], Field(min_length=1, max_length=2), BeforeValidator(_lengths)
        ]
        | None
    ) = Field(
        default=None, description="Analyser x generator states, such as 8x8, or a number of pairs."
    )
    order: Order | None = Field(
        default=None, description="Which state changes fastest in a flat stack or a folder."
    )
    variable: str | None = Field(
        default=None, description="The array to read from a .npz or .mat file."
    )
    wavelength: PositiveInt | None = Field(
        default=None, description="In nm, for a lab folder that has several."
    )

    _kind_is_assumed: bool = PrivateAttr(False)

    def assuming(self, kind: Kind) -> Self:
        """Of this kind, unless these options or a file itself say otherwise."""
        return self if self.kind else self.of_kind(kind, assumed=True)

    def of_kind(self, kind: Kind, *, assumed: bool = False) -> Self:
        options = self.model_copy(update={"kind": kind})
        options._kind_is_assumed = assumed
        return options

    @property
    def stated_kind(self) -> Kind | None:
        return None if self._kind_is_assumed else self.kind

    @model_validator(mode="after")
    def _states_fit_the_kind(self) -> Self:
        if self.states and self.kind == "mosaic":
            raise ValueError("mosaics have no states: leave out kind or states")
        if self.kind == "mueller" and self.states not in (None, (4, 4)):
            raise ValueError("Mueller matrices are 4x4: leave out kind or states")
        return self
