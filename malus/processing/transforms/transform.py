"""`rotate`, `flip` and `Transform`: what the instrument would see if the specimen were moved."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from malus.errors import InputError, unknown
from malus.optics.resampling import TAPS
from malus.processing.arrays import Array, Place, check_matrix_axes, check_numbers, native, number
from malus.processing.transforms.geometry import Geometry
from malus.processing.transforms.moving import Move, move_image, move_labels
from malus.processing.transforms.raw import move_raw
from malus.processing.transforms.results import move_maps

AXES = {"left-right": 90.0, "up-down": 0.0}
KINDS = ("mueller", "stokes", "plain", "labels")
_FOR_MAPS = ("outputs", "min_signal", "tolerance", "cloude_filter")
FILLS = ("nan", "identity", "mirror")


@dataclass(frozen=True)
class Transform:
    """Turns and flips, chained so that an image is resampled once.

    `Transform().flip("left-right").rotate(30).apply(M)` flips first. Any chain comes to a flip
    about the horizontal axis, or none, followed by a turn.
    """

    angle: float = 0.0
    mirrored: bool = False

    def rotate(self, angle: float) -> "Transform":
        """Then turn by `angle` degrees, counter-clockwise as displayed, about the centre."""
        return Transform((self.angle + number(angle, "angle") % 360) % 360, self.mirrored)

    def flip(self, axis: str | float) -> "Transform":
        """Then mirror "left-right", "up-down", or about a line through the centre at this angle."""
        if isinstance(axis, str) and axis not in AXES:
            raise InputError(f"{unknown('flip', axis, AXES)}, or an axis in degrees")
        angle = AXES[axis] if isinstance(axis, str) else number(axis, "axis")
        return Transform((2 * (angle % 180) - self.angle) % 360, not self.mirrored)

    def inverse(self) -> "Transform":
        return self if self.mirrored else Transform(-self.angle % 360)

    def filled(self, image: Array, *, expand: bool = False) -> Array:
        """True at the pixels that `apply` fills: those from outside the frame."""
        place = _place(image)
        with place.active():
            return place.give(self._move(place, "nearest", None, expand).sources()[2])

    def apply(
        self,
        image: Any,
        *,
        kind: str = "mueller",
        interpolation: str = "bilinear",
        fill: str | float | None = None,
        expand: bool = False,
        out: Any = None,
        **keywords: Any,
    ) -> Any:
        """Move an image, and turn its polarization with it.

        Args:
            image: An array of the given kind; a dict of maps from `demosaic`, or from `measure`
                if it includes mueller; or a raw tuple (B, A, W).
            kind: Of an array: mueller (4, 4, H, W); stokes (3 or 4, H, W); plain (..., H, W), for
                what has no direction; or labels, which keep their type and are never blended.
            interpolation: nearest, bilinear or bicubic.
            fill: For pixels from outside the frame: "nan" (the default), "identity" or "mirror".
                A number replaces every NaN. Labels default to -1, or an unsigned type's largest.
            expand: Enlarge the result so that no corner is cut.
            out: An earlier result, whose arrays are reused.
            keywords: For maps: outputs, min_signal, tolerance and cloude_filter, as in
                `decompose`; the thresholds default to those that the maps were computed with.
                For a raw tuple: dark and saturation, as in `Calibration.measure`. B comes back
                less the dark.
        """
        if kind not in KINDS:
            raise InputError(unknown("kind", kind, KINDS))
        place, allowed = _place(image), {Mapping: _FOR_MAPS, tuple: ("dark", "saturation")}
        valid = next((names for sort, names in allowed.items() if isinstance(image, sort)), ())
        for name in keywords.keys() - valid:
            raise InputError(
                unknown("keyword", name, ("kind", "interpolation", "fill", "expand", "out", *valid))
            )
        if not valid:
            _check_kind(place.array, kind)
        move = self._move(place, interpolation, fill, expand)
        with place.active():
            if isinstance(image, Mapping):
                return move_maps(move, image, out, **keywords)
            if isinstance(image, tuple):
                return move_raw(move, image, out, **keywords)
            if kind == "labels":
                return move_labels(move, native(image, "labels"), out)
            return move_image(move, place.array, kind, out)

    def _move(
        self, place: Place, interpolation: str, fill: str | float | None, expand: bool
    ) -> Move:
        if interpolation not in TAPS:
            raise InputError(unknown("interpolation", interpolation, TAPS))
        if not (
            fill is None or isinstance(fill, Real) or (isinstance(fill, str) and fill in FILLS)
        ):
            raise InputError(f"{unknown('fill', fill, FILLS)}, or a number")
        if place.array.ndim < 2:
            raise InputError(f"an image has shape (..., H, W), not {place.array.shape}")
        geometry = Geometry(
            number(self.angle, "angle"), self.mirrored, place.array.shape[-2:], expand
        )
        if isinstance(fill, str):
            return Move(place, geometry, interpolation, fill, None)
        return Move(place, geometry, interpolation, "nan", fill)


def rotate(image: Any, angle: float, **keywords: Any) -> Any:
    """Turn by `angle` degrees, counter-clockwise as displayed. See `Transform.apply`."""
    return Transform().rotate(angle).apply(image, **keywords)


def flip(image: Any, axis: str | float, **keywords: Any) -> Any:
    """Mirror "left-right", "up-down", or about an axis at an angle. See `Transform.apply`."""
    return Transform().flip(axis).apply(image, **keywords)


def _place(image: Any) -> Place:
    if isinstance(image, Mapping):
        if not image:
            raise InputError("there are no maps to transform")
        return Place(next(iter(image.values())), "a map")
    if isinstance(image, tuple):
        if len(image) != 3:
            raise InputError(f"a raw tuple is (B, A, W), not {len(image)} arrays")
        return Place(image[0], "B")
    return Place(image, "image")


def _check_kind(image: Any, kind: str) -> None:
    shape = image.shape
    if kind != "labels":
        check_numbers(image, f"an image of kind {kind!r}, unlike 'labels',")
    if kind == "stokes":
        n = next((n for n in (*shape[:1], *shape[-1:]) if n in (3, 4)), 4)
        check_matrix_axes(shape, (n,), "S")
    elif kind == "mueller" and (
        len(shape) == 2 != shape[0] != 4 or (len(shape) == 3 and shape[0] in (3, 4))
    ):
        kinds = "'stokes'" if len(shape) == 3 else "'plain' or kind='labels'"
        raise InputError(f"M has shape {shape}, not (4, 4, H, W). Did you mean kind={kinds}?")
    elif kind == "mueller":
        check_matrix_axes(shape, (4, 4), "M")
