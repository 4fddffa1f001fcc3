"""The maps that Malus can compute. Each is the property of the same name of the light or matrix."""

from typing import NamedTuple


class Output(NamedTuple):
    """What the stream, the files and the pictures need to know about a map."""

    unit: str = ""
    limits: tuple[float, float] | None = None
    colormap: str = "gray"
    planes: tuple[int, ...] = ()
    dtype: str = "float32"
    cyclic: bool = False
    coloured: bool = False
    """Whether its planes are red, green and blue."""


_DIVERGING = "crameri:vik"
_INTENSITY = Output("counts")
_SIGNED = Output("counts", None, _DIVERGING)
_FRACTION = Output("", (0, 1), "viridis")
_ORIENTATION = Output("deg", (0, 180), "colorcet:CET_C6", cyclic=True)
_RETARDANCE = Output("deg", (0, 180), "magma")
_CALIBRATED = "a.u."
"""M's scale is its calibration's: counts with an ideal A and W, and air's with fitted ones."""
_MATRIX = Output(_CALIBRATED, None, _DIVERGING, (4, 4))
_UNIT_MATRIX = Output("", (-1, 1), _DIVERGING, (4, 4))
_FLAG = Output("", (0, 1), dtype="bool")

DOFP = {
    "i0": _INTENSITY,
    "i45": _INTENSITY,
    "i90": _INTENSITY,
    "i135": _INTENSITY,
    "s0": _INTENSITY,
    "s1": _SIGNED,
    "s2": _SIGNED,
    "dolp": _FRACTION,
    "aop": _ORIENTATION,
    "saturated": _FLAG,
}
"""Properties of `stokes.LinearLight`."""

COLOURS, PICTURE = "RGB", "rgb"
COLOUR = {name: output._replace(planes=(3,), coloured=True) for name, output in DOFP.items()}
COLOUR[PICTURE] = Output("", (0, 1), planes=(3,), coloured=True)
"""Properties of `colour.ColourLight`."""

MUELLER = {
    "mueller": _MATRIX,
    "mueller_normalized": _UNIT_MATRIX,
    "mueller_filtered": _MATRIX,
    "intensity": Output(_CALIBRATED),
    "diattenuation": _FRACTION,
    "diattenuation_axis": _ORIENTATION,
    "polarizance": _FRACTION,
    "depolarization": _FRACTION,
    "depolarization_index": _FRACTION,
    "retardance": _RETARDANCE,
    "linear_retardance": _RETARDANCE,
    "circular_retardance": Output("deg", (-180, 180), "crameri:vikO", cyclic=True),
    "fast_axis": _ORIENTATION,
    "slow_axis": _ORIENTATION,
    "diattenuator": _MATRIX,
    "retarder": _UNIT_MATRIX,
    "depolarizer": _UNIT_MATRIX,
    "eigenvalues": _FRACTION._replace(planes=(4,)),
    "min_eigenvalue": Output("", (-0.25, 0.25), _DIVERGING),
    "entropy": _FRACTION,
    "admissible": _FLAG,
    "negative_determinant": _FLAG,
    "saturated": _FLAG,
}
"""Properties of `mueller.Specimen`."""

THREE_ROWS = (
    "mueller",
    "mueller_normalized",
    "intensity",
    "diattenuation",
    "diattenuation_axis",
    "saturated",
)
"""What is known from a Mueller matrix's first three rows, all that a linear analyser measures."""

DEFAULT_DOFP = ("s0", "dolp", "aop")
DEFAULT_COLOUR = (*DEFAULT_DOFP, PICTURE)
DEFAULT_MUELLER = ("intensity", "diattenuation", "depolarization", "linear_retardance", "fast_axis")
