"""Validates a batch's label maps, and transforms them without interpolation."""

import math
from functools import cache
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.learn.augment_batch import BatchTransform, split_range
from malus.learn.augment_kernels import LabelEncoding, transform_labels
from malus.processing.arrays import Array, Place, native, to_host

_PLANES_PER_LAUNCH = 8
_SIGN_BIT = -(2**63)
"""Set in the uint64 labels that an int64 cannot hold."""


class Labels:
    """Maps of any type, which are never blended.

    Attributes:
        result: (N, ..., H, W), in a type that holds the ignore label.
        pending: The (source, result) views, each (N, planes, H, W), that are not yet transformed.
    """

    def __init__(
        self, context: Place, batched: bool, labels: Array, like: tuple[int, ...], ignore: int
    ) -> None:
        count, size = like[0], like[-2:]
        context.order_with(labels)
        # NumPy arrays keep their mask: `to_host` would make that NaN, and the classes floats.
        needs_download = context.gpu is None and not isinstance(labels, np.ndarray)
        given = (to_host if needs_download else native)(labels, "labels")
        one = given.shape[batched:]
        if one[-2:] != size or (batched and len(given) != count):
            form = ", ".join(map(str, (*[count] * batched, "...", *size)))
            raise InputError(
                f"labels have shape {given.shape}, not ({form}). They must be maps with rows and "
                "columns last; a label for a whole image needs no augmenting"
            )
        dtype, self.encoding = _choose_encoding(ignore, given.dtype)
        is_checkable = isinstance(given, np.ndarray)  # On a GPU, a check would block.
        if is_checkable and self.encoding.unknown_mask == _SIGN_BIT and (given >= 2**63).any():
            raise InputError(f"no type holds both these uint64 labels and ignore={ignore}")
        if isinstance(given, np.ma.MaskedArray):
            given = np.ma.filled(given.astype(dtype), ignore)
        if given.dtype != dtype and (dtype.kind == "f" or not given.dtype.isnative):
            given = given.astype(dtype)
        self.result = context.empty((count, *one), dtype)
        shape = (count, math.prod(one[:-2]), *size)
        source, result = (
            _view_as_integers(array).reshape(shape)
            for array in (context.xp.asarray(given), self.result)
        )
        self.pending = (
            [(source, result)]
            if 0 < shape[1] <= _PLANES_PER_LAUNCH
            else [(source[:, s], result[:, s]) for s in split_range(shape[1], _PLANES_PER_LAUNCH)]
        )

    def transform_pending(self, transform: BatchTransform, valid: Any) -> None:
        while self.pending:
            source, result = self.pending.pop()
            inputs = {"labels": source, "valid": valid}
            transform.launch_kernel(transform_labels, (self.encoding,), inputs, {"labels": result})


def _view_as_integers(array: Any) -> Any:
    """View floats and uint64 as signed integers, which kernels copy bit for bit."""
    if array.dtype.kind == "f" or array.dtype == np.uint64:
        return array.view(f"i{array.itemsize}")
    return array


@cache
def _choose_encoding(ignore: int, given: np.dtype[Any]) -> tuple[np.dtype[Any], LabelEncoding]:
    """Return the result's type: `given` if it holds `ignore`, as -100 would be 156 in a uint8."""
    with np.errstate(over="ignore"):
        holds = given.itemsize <= 8 and np.array(ignore).astype(given).item() == ignore
    dtype = given.newbyteorder("=") if holds else np.dtype("f8" if given.kind == "f" else "i8")

    def get_bits(value: float) -> int:
        return int(_view_as_integers(np.array([value], dtype))[0])

    if dtype.kind == "f":
        return dtype, LabelEncoding(get_bits(ignore), get_bits(np.inf))
    can_overflow = given.name == "uint64" and not holds
    return dtype, LabelEncoding(get_bits(ignore), _SIGN_BIT if can_overflow else 0)
