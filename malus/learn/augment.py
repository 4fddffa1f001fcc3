"""`Augment`: random rotations and flips of training samples, as if the specimen had been moved."""

from typing import Any

import numpy as np

from malus.errors import InputError, unknown
from malus.learn.augment_batch import BatchTransform
from malus.learn.augment_labels import Labels
from malus.learn.augment_samples import Images, Triples
from malus.learn.augment_seeds import Draws
from malus.optics.resampling import TAPS
from malus.processing.arrays import Array, Place, number

KINDS = ("mueller", "stokes", "raw")
FILLS = ("identity", "mirror")


class Augment:
    """Flips and turns samples at random, and their polarization with them.

    The defaults are those of "Physically Consistent Image Augmentation for Deep Learning in
    Mueller Matrix Polarimetry". Every worker process draws numbers of its own.

    Args:
        kind: mueller, for (4, 4, H, W) or (16, H, W); stokes, for (3 or 4, H, W); or raw, for a
            tuple (B, A, W). Shapes can't tell: four Stokes images look like a Mueller image.
        rotate: The chance of a turn.
        max_angle: Turns are uniform within this many degrees either way.
        flip_left_right: The chance of that flip.
        flip_up_down: Likewise, and independently.
        interpolation: nearest, bilinear or bicubic.
        fill: For pixels from outside the frame: identity or mirror.
        ignore: The label of pixels that aren't valid.
        dark: For raw samples, as in `Calibration.measure`. B comes back less the dark.
        saturation: Likewise. It is a raw value, so leave the dark in B.
        seed: The same seed gives the same draws.
    """

    def __init__(
        self,
        kind: str,
        *,
        rotate: float = 0.5,
        max_angle: float = 45.0,
        flip_left_right: float = 0.25,
        flip_up_down: float = 0.25,
        interpolation: str = "bilinear",
        fill: str = "identity",
        ignore: int = -100,
        dark: Array | float | None = None,
        saturation: float | None = None,
        seed: int | None = None,
    ) -> None:
        _check_choice(kind, KINDS, "kind")
        _check_choice(interpolation, tuple(TAPS), "interpolation")
        _check_choice(fill, FILLS, "fill")
        if not isinstance(ignore, int | np.integer) or not -(2**31) <= ignore < 2**31:
            raise InputError(f"ignore must be a whole number that fits 32 bits, not {ignore!r}")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"seed must be a whole number from 0 up, not {seed!r}")
        levels = {"dark": dark, "saturation": saturation}
        for name, level in levels.items():
            if level is not None and kind != "raw":
                raise InputError(f"{name} is for raw samples, not for kind {kind!r}")
        self._chances = [
            _up_to(1, flip_left_right, "flip_left_right, a chance,"),
            _up_to(1, flip_up_down, "flip_up_down, a chance,"),
            _up_to(1, rotate, "rotate, a chance,"),
        ]
        self._max_angle = _up_to(180, max_angle, "max_angle")
        self._kind, self._ignore, self._draws = kind, int(ignore), Draws(seed)
        self._interpolation, self._fill, self._levels = interpolation, fill, levels

    def __call__(self, image: Any, labels: Array | None = None) -> dict[str, Any]:
        """Augment one sample. Arrays come back in the image's kind, and on its device.

        Returns:
            image: In the shape given, float32, and finite.
            valid: (H, W), false where a pixel is from outside the frame, or wasn't measured.
            labels: If given, as (..., H, W). They hold `ignore` where they aren't valid, and keep
                their type unless it can't hold that.
            angle, mirrored: The arguments of the `Transform` that was drawn.
        """
        return self._augment(image, labels, batched=False)

    def batch(self, images: Any, labels: Array | None = None) -> dict[str, Any]:
        """The same for samples along a first axis, with a draw for each.

        The number of kernel launches does not depend on the batch size, and on a GPU the call
        does not wait for the device. `angle` and `mirrored` are arrays of shape (N,).
        """
        return self._augment(images, labels, batched=True)

    def _augment(self, image: Any, labels: Array | None, batched: bool) -> dict[str, Any]:
        raw = self._kind == "raw"
        # A DataLoader makes a list of a tuple.
        if raw and not (isinstance(image, tuple | list) and len(image) == 3):
            raise InputError("a raw sample is a tuple of three arrays: (B, A, W)")
        if not raw and isinstance(image, tuple | list | dict):
            raise InputError(
                f"kind {self._kind!r} takes one array, not a {type(image).__name__}. "
                "Labels are the second argument, and (B, A, W) is kind 'raw'"
            )
        place = Place(image[0], "B") if raw else Place(image, "image")
        with place.active():
            samples = (
                Triples(place, batched, image[1], image[2], self._fill == "mirror", self._levels)
                if raw
                else Images(place, batched, self._kind)
            )
            shape = samples.given.shape
            maps = None if labels is None else Labels(place, batched, labels, shape, self._ignore)
            angles, mirrored = self._draw_transforms(shape[0])
            transform = BatchTransform(
                place, angles, mirrored, shape[-2:], self._interpolation, self._fill
            )
            valid = place.empty((shape[0], *shape[-2:]), "bool")
            arrays = samples.apply_transform(transform, valid, maps)

            def give(array: Any) -> Array:
                return place.give(array if batched else array[0])

            images = tuple(map(give, arrays))
            result = {"image": images if raw else images[0], "valid": give(valid)}
            if maps is not None:
                maps.transform_pending(transform, valid)
                result["labels"] = give(maps.result)
            result["angle"] = give(transform.angles) if batched else angles.item()
            result["mirrored"] = give(transform.mirrored) if batched else mirrored.item()
            return result

    def _draw_transforms(self, sample_count: int) -> tuple[Any, Any]:
        """Return each sample's `Transform` arguments: its angle in degrees, and `mirrored`."""
        uniform = self._draws.uniform((sample_count, 4))
        left_right, up_down, rotated = (uniform[:, :3] < self._chances).T
        rotation = rotated * (self._max_angle * (2 * uniform[:, 3] - 1) % 360)
        # A left-right flip is an up-down flip and a rotation by 180 degrees.
        return (180.0 * left_right + rotation) % 360, left_right ^ up_down


def _check_choice(value: Any, valid: tuple[str, ...], name: str) -> None:
    if value not in valid:
        raise InputError(unknown(name, value, valid))


def _up_to(most: float, value: Any, name: str) -> float:
    if not 0 <= (found := number(value, name)) <= most:
        raise InputError(f"{name} must be from 0 to {most}, not {value!r}")
    return found
