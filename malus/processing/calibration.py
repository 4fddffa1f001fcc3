"""A polarimeter's matrices A and W, and `measure`: from intensities B = A M W to maps."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, InputError
from malus.kernels import program
from malus.kernels.cpu import for_each
from malus.kernels.launch import launch
from malus.kernels.values import Value
from malus.optics.mueller import Specimen, from_grid, from_pairs
from malus.optics.pixels import any_of, intensities
from malus.processing.arrays import Array, Place, check_matrix_axes, number
from malus.processing.averaging import Averager, blocks, check_binning
from malus.processing.calibration_arrays import compute_finite_median, freeze_array
from malus.processing.inverses import invert_pairs, invert_per_pixel
from malus.processing.levels import raw_inputs
from malus.processing.maps import Maps, compute, mueller_outputs
from malus.processing.mueller import TOLERANCE, given_matrix, specimen, thresholds

MAX_FRAMES = 1024
"""In one measurement."""
_PAIRS_AT_ONCE = 32
"""Any more would overflow the registers, and take ever longer to compile."""


class Calibration:
    """A polarimeter, as its analyser states A and generator states W, for B = A M W.

    Args:
        A: (na, 4) or, per pixel, (na, 4, H, W). Rows are analyser states. With three columns it
            is a linear analyser, which measures only the first three rows of M.
        W: (4, ng) or (4, ng, H, W). Columns are generator states.
        noise: The measured standard deviation of the elements of normalised M. The tolerance of
            `admissible` is three times this.
        metadata: Text and numbers to keep with it.

    Pixels at which A or W is not finite or can't be inverted measure NaN.
    """

    is_paired = False

    def __init__(
        self,
        A: Array,
        W: Array,
        *,
        noise: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.A, self.W = freeze_array(A, "A"), freeze_array(W, "W")
        self.noise = None if noise is None else number(noise, "noise", at_least=0)
        self.metadata = dict(metadata or {})
        check_state_shapes(self.A.shape, self.W.shape, paired=self.is_paired)
        self._inverses: dict[int | None, dict[str, Any]] = {None: self._invert()}
        self._binned: dict[int, Calibration] = {}

    @classmethod
    def paired(cls, A: Array, W: Array, **keywords: Any) -> Self:
        """A polarimeter that takes n frames, frame k with the states A[k] and W[:, k]."""
        calibration = cls.__new__(cls)
        calibration.is_paired = True
        cls.__init__(calibration, A, W, **keywords)
        return calibration

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Calibration":
        from malus.storage.calibration import read_calibration

        A, W, paired, noise, metadata = read_calibration(Path(path))
        A.flags.writeable = W.flags.writeable = False
        try:
            return (cls.paired if paired else cls)(A, W, noise=noise, metadata=metadata)
        except InputError as error:
            raise FileError(f"{path}: {error}") from error

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        from malus.storage.calibration import StoredCalibration, write_calibration

        stored = StoredCalibration(self.A, self.W, self.is_paired, self.noise, self.metadata)
        write_calibration(Path(path), stored, overwrite=overwrite)

    @property
    def datasets(self) -> dict[str, NDArray[Any]]:
        """Its arrays, by their names in a saved file."""
        return {"A": self.A, "W": self.W}

    @property
    def states(self) -> tuple[int, ...]:
        """The shape of B at one pixel."""
        return (len(self.A),) if self.is_paired else (len(self.A), self.W.shape[1])

    @property
    def rows(self) -> int:
        """How many rows of M it measures."""
        return int(self.A.shape[1])

    @property
    def size(self) -> tuple[int, ...]:
        """(H, W) if A or W is per pixel, else ()."""
        return self.A.shape[2:] or self.W.shape[2:]

    @property
    def tolerance(self) -> float:
        return max(TOLERANCE, 3 * (self.noise or 0))

    @cached_property
    def hash(self) -> str:
        digest = hashlib.sha256(repr((self.states, self.A.shape, self.W.shape)).encode())
        digest.update(self.A.data)
        digest.update(self.W.data)
        return digest.hexdigest()[:16]

    @cached_property
    def noise_gain(self) -> float:
        """The noise of M[0, 0] for unit noise in B, at a typical pixel."""
        inverses = self._inverses[None].items()
        first = [m[:, 0] if name == "generator" else m[0] for name, m in inverses]
        medians: list[float] = []

        def append_median_norm(row: NDArray[Any]) -> None:
            norms = np.einsum("k...,k...->...", row, row)
            medians.append(compute_finite_median(np.sqrt(norms, out=norms)))

        for_each(append_median_norm, first, most_threads=len(first) if self.size else 1)
        return math.prod(medians)

    def binned(self, binning: int) -> "Calibration":
        """The calibration for intensities binned by this factor."""
        if binning == 1:
            return self
        if binning not in self._binned:
            A, W = (m if m.ndim == 2 else blocks(m, binning).mean((2, 3)) for m in (self.A, self.W))
            make = Calibration.paired if self.is_paired else Calibration
            self._binned[binning] = make(A, W, noise=self.noise, metadata=self.metadata)
        return self._binned[binning]

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse intensities of a shape that this calibration doesn't fit."""
        check_matrix_axes(shape, self.states, "B")
        if self.size not in ((), shape[-2:]):
            raise InputError(f"B has {shape[-2:]} pixels, but the calibration has {self.size}")

    def measure(
        self,
        B: Array,
        outputs: str | Iterable[str] | None = None,
        out: Maps | None = None,
        *,
        dark: Array | float | None = None,
        saturation: float | None = None,
        binning: int = 1,
        min_signal: float = 0.0,
        tolerance: float | None = None,
        cloude_filter: bool = False,
        fill: float | None = None,
        clipped: Array | None = None,
        count: Array | None = None,
    ) -> Maps:
        """Compute float32 maps from intensities. What wasn't measured is NaN.

        Args:
            B: (na, ng, H, W), or (n, H, W) for pairs. A further first axis is averaged over.
            dark: A level, one (H, W) frame, or a frame for each state, to subtract.
            binning: Average the intensities over squares of this many pixels a side.
            tolerance: For `admissible`. By default it follows the calibration's noise.

        The other arguments are those of `decompose` and `demosaic`.
        """
        wanted = mueller_outputs(outputs, out, self.rows)
        if cloude_filter:
            mueller_outputs("mueller_filtered", rows=self.rows)
        place = Place(B, "B")
        shape, n = place.array.shape, len(self.states)
        repeated = len(shape) == n + 3 and shape[1:-2] == self.states and shape[0] > 0
        self.check(shape[repeated:])
        if repeated or binning != 1:
            averager = Averager(check_binning(binning, shape[-2:]))
            for frame in B if repeated else [B]:
                averager.add(frame, dark=dark, saturation=saturation, clipped=clipped)
            return self.binned(binning).measure(
                averager.mean, wanted, out, min_signal=min_signal, tolerance=tolerance,
                cloude_filter=cloude_filter, fill=fill, clipped=averager.clipped, count=count,
            )  # fmt: skip
        with place.active():
            if place.gpu not in self._inverses:
                self._inverses[place.gpu] = place.keep(self._inverses[None])
            inputs = raw_inputs(place, None, dark, saturation, clipped) | self._inverses[place.gpu]
            physics: Any = _measured
            if self.is_paired and self.states[0] > _PAIRS_AT_ONCE:
                physics, inputs = given_matrix, _sum_pairs(place, self.rows, inputs)
            inputs |= thresholds(min_signal, self.tolerance if tolerance is None else tolerance)
            options = (bool(cloude_filter),)
            return compute(place, physics, options, inputs, wanted, shape[-2:], out, fill, count)

    def __repr__(self) -> str:
        states = (
            f"{self.states[0]} pairs" if self.is_paired else "{}x{} states".format(*self.states)
        )
        pixels = "{}x{} pixels".format(*self.size) if self.size else "the same at every pixel"
        return f"<Calibration: {states}, {pixels}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_inverses": {None: self._inverses[None]}, "_binned": {}}

    def _invert(self) -> dict[str, Any]:
        if self.is_paired:
            return {
                "pairs": _require_invertible(
                    invert_pairs(self.A, self.W), "the list of state pairs"
                )
            }
        analyser = _require_invertible(invert_per_pixel(self.A), "A")
        generator = _require_invertible(invert_per_pixel(self.W.swapaxes(0, 1)), "W")
        return {"analyser": analyser, "generator": generator.swapaxes(0, 1)}


def _require_invertible(inverse: NDArray[Any], name: str) -> NDArray[Any]:
    """Return `inverse`, (m, n, H, W), unless it is NaN at every pixel."""
    if np.isnan(inverse[0, 0]).all():
        hint = " For a linear analyser, pass A[:, :3]" if name != "W" else ""
        raise InputError(
            f"{name} can't be inverted: it is not finite, or its states are too few or too "
            f"alike to determine M.{hint}"
        )
    return inverse


def check_state_shapes(A: tuple[int, ...], W: tuple[int, ...], *, paired: bool) -> None:
    for name, shape, axis, lengths, form in (
        ("A", A, 1, (3, 4), "na, 4"),
        ("W", W, 0, (4,), "4, ng"),
    ):
        if len(shape) in (2, 4) and shape[axis] in lengths and 0 not in shape:
            continue
        hint = ""
        if len(shape) == 4 and shape[2 + axis] in lengths:
            hint = f" Matrix axes come first: pass np.moveaxis({name}, (2, 3), (0, 1))"
        raise InputError(f"{name} has shape {shape}, not ({form}) or ({form}, H, W).{hint}")
    if len(A) == len(W) == 4 and A[2:] != W[2:]:
        raise InputError(f"A has {A[2:]} pixels, but W has {W[2:]}")
    if paired and A[0] != W[1]:
        raise InputError(f"pairs need as many rows of A ({A[0]}) as columns of W ({W[1]})")
    if (frames := A[0] if paired else A[0] * W[1]) > MAX_FRAMES:
        raise InputError(f"{frames} frames in a measurement: the limit is {MAX_FRAMES}")


def _measured(
    cloude_filter: bool,
    raw: program.Array,
    min_signal: Value,
    tolerance: Value,
    analyser: Any = None,
    generator: Any = None,
    pairs: program.Array | None = None,
    **levels: Any,
) -> Specimen:
    b, clipped = intensities(raw.here(), raw, **levels)
    m = from_pairs(pairs.here(), b) if pairs else from_grid(analyser.here(), b, generator.here())
    return specimen(m, any_of(clipped), cloude_filter, min_signal, tolerance)


def _sum_pairs(place: Place, rows: int, inputs: dict[str, Any]) -> dict[str, Any]:
    """M and its flag, from a long list of pairs, a part at a time."""
    frames, *size = inputs["raw"].shape
    buffers = [
        {"matrix": place.empty((rows, 4, *size)), "flag": place.empty(tuple(size), "bool")}
        for _ in range(2)
    ]
    total: dict[str, Any] = {}
    for turn, start in enumerate(range(0, frames, _PAIRS_AT_ONCE)):
        part = slice(start, start + _PAIRS_AT_ONCE)
        given = {name: v[part] if np.ndim(v) == 3 else v for name, v in inputs.items()}
        launch(
            _add_pairs, (), given | total | {"pairs": inputs["pairs"][:, part]}, buffers[turn % 2]
        )
        total = buffers[turn % 2]
    return total


def _add_pairs(
    raw: program.Array, pairs: program.Array, matrix: Any = None, flag: Any = None, **levels: Any
) -> dict[str, Any]:
    b, clipped = intensities(raw.here(), raw, **levels)
    m, saturated = from_pairs(pairs.here(), b), any_of(clipped)
    if matrix is not None:
        m, saturated = m + matrix.here(), saturated | flag.here()
    return {"matrix": m, "flag": saturated}
