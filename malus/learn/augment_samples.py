"""What `Augment` transforms. Each class validates a batch, and launches kernels on all of it.

A lone sample is a batch of one, but errors speak of the shapes that the caller gave.
"""

import math
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.kernels.launch import launch
from malus.learn import augment_kernels as kernels
from malus.learn.augment_batch import BatchTransform, split_range
from malus.learn.augment_labels import Labels
from malus.processing.arrays import Array, Place, check_numbers
from malus.processing.calibration import check_state_shapes
from malus.processing.levels import raw_inputs

_PLANES = {"mueller": ((4, 4), (16,)), "stokes": ((4,), (3,))}
_ALL_COLUMNS, _OUTER_COLUMNS, _INNER_COLUMNS = (0, 4, 1), (0, 4, 3), (1, 3, 1)
_PLANES_PER_LAUNCH = 8
"""For raw samples, which may have any number. It bounds registers and cache conflicts."""


def _check_planes(
    shape: tuple[int, ...], allowed: tuple[tuple[int, ...], ...], name: str, batched: bool
) -> None:
    """Refuse a shape unless it is ([N,] *planes, H, W) for one of the allowed planes."""
    one = shape[batched:]
    if one[:-2] in allowed:
        return
    forms = (", ".join(map(str, ("N",) * batched + planes)) for planes in allowed)
    problem = f"{name} has shape {shape}, not {' or '.join(f'({f}, H, W)' for f in forms)}."
    if batched and shape[:-2] in allowed:
        problem += " For one sample, call the Augment itself"
    elif not batched and shape[1:-2] in allowed:
        problem += " If it is a batch, call .batch"
    elif one[2:] in allowed:
        axes = "(-4, -3), (-2, -1)" if len(one) == 4 else "(-3, -2), (-2, -1)"
        problem += f" Rows and columns come last: pass np.moveaxis({name}, {axes})"
    raise InputError(problem)


class Images:
    """Mueller or Stokes images."""

    def __init__(self, context: Place, batched: bool, kind: str) -> None:
        given, self._context, self._kind = context.array, context, kind
        check_numbers(given, "image")
        _check_planes(given.shape, _PLANES[kind], "image", batched)
        self.given = given if batched else given[None]

    def apply_transform(
        self, transform: BatchTransform, valid: Any, labels: Labels | None
    ) -> tuple[Any, ...]:
        """Return the transformed arrays. Fill `valid`, and the labels that fit into the launch."""
        image, result = self.given, self._context.empty(self.given.shape)
        inputs, outputs, encoding = {}, {"valid": valid}, None
        if labels is not None and labels.pending:
            encoding, (inputs["labels"], outputs["labels"]) = labels.encoding, labels.pending.pop()
        if self._kind == "stokes":
            inputs["image"], outputs["image"] = transform.view_source(image), result
            transform.launch_kernel(kernels.transform_image, (None, encoding), inputs, outputs)
            return (result,)

        shape, counts = (len(image), 4, 4, *image.shape[-2:]), transform.pixel_counts
        source, target = transform.view_source(image.reshape(shape)), result.reshape(shape)
        last_row, scratch = {"last_row": image.reshape(shape)[:, 3]}, {"missing": valid}
        launch(kernels.detect_missing_row, (), last_row, scratch, ("missing", counts), batched=True)

        def transform_columns(
            columns: kernels.Columns, more_inputs: dict[str, Any], more_outputs: dict[str, Any]
        ) -> None:
            part = np.s_[:, :, slice(*columns)]
            transform.launch_kernel(
                kernels.transform_image,
                (columns, encoding if "labels" in more_inputs else None),
                {"image": source[part], "last_row_count": counts, **more_inputs},
                {"image": target[part], **more_outputs},
            )

        if self._context.gpu is not None:
            transform_columns(_ALL_COLUMNS, inputs, outputs)
            return (result,)
        # On a CPU, 16 planes at once would evict each other from the cache.
        first, both = (self._context.empty(valid.shape, "bool") for _ in range(2))
        transform_columns(_OUTER_COLUMNS, {}, {"finite": first})
        transform_columns(
            _INNER_COLUMNS, inputs | {"previous_finite": first}, outputs | {"finite": both}
        )
        if not np.array_equal(first, both):
            transform_columns(_OUTER_COLUMNS, {"previous_finite": both}, {})
        return (result,)


class Triples:
    """Raw (B, A, W). In a batch, A and W may each be shared or have one entry for each sample."""

    def __init__(
        self,
        context: Place,
        batched: bool,
        A: Array,
        W: Array,
        mirror: bool,
        levels: dict[str, Any],
    ) -> None:
        B, self._context, self._mirror, self._levels = context.array, context, mirror, levels
        check_numbers(B, "B")
        self.given = B if batched else B[None]
        count, size, self._states = len(self.given) if B.ndim else 0, B.shape[-2:], []
        for name, matrix in (("A", context.take(A, "A")), ("W", context.take(W, "W"))):
            own = batched and matrix.ndim in (3, 5)
            if own and len(matrix) != count:
                raise InputError(f"B has {count} samples, but {name} has shape {matrix.shape}")
            self._states.append(matrix if own else matrix[None])
        shapes = [matrix.shape[1:] for matrix in self._states]
        paired = self.given.shape[1:-2] == shapes[0][:1] == shapes[1][1:2]
        check_state_shapes(shapes[0], shapes[1], paired=paired)
        na, ng = shapes[0][0], shapes[1][1]
        # Fewer pairs can't measure M, and one 4x4 grid would pass for a batch of them.
        pairs = [(na,)] if na == ng >= 4 * shapes[0][1] else []
        _check_planes(B.shape, ((na, ng), (na * ng,), *pairs), "B", batched)
        if {shape[2:] for shape in shapes} - {(), size}:
            raise InputError(f"B has {size} pixels, but A has shape {shapes[0]} and W {shapes[1]}")
        self._planes = (na,) if self.given.shape[1:-2] in pairs else (na, ng)

    def apply_transform(
        self, transform: BatchTransform, valid: Any, labels: Labels | None
    ) -> tuple[Any, ...]:
        """As for `Images`. What wasn't measured becomes air, seen through usable states."""
        context, source = self._context, self._subtract_dark()
        B, keep = context.empty(source.shape), context.empty(valid.shape, "bool")
        finite = {"finite_b": self._transform_planes(transform, "intensities", source, B)}
        A, finite["finite_a"] = self._transform_states(transform, "A", self._states[0])
        W, finite["finite_w"] = self._transform_states(transform, "W", self._states[1])
        transform.launch_kernel(kernels.combine_masks, (), finite, {"valid": valid, "keep": keep})
        if context.gpu is not None or not keep.all():
            B = self._fill_with_air(B.reshape(len(B), *self._planes, *B.shape[-2:]), A, W, keep)
        return B.reshape(self.given.shape), *(
            result if given.ndim == 5 or self._mirror else result[..., 0, 0]
            for result, given in zip((A, W), self._states, strict=True)
        )

    def _subtract_dark(self) -> Any:
        """Return B as (N, planes, H, W), less the dark, and NaN where it is clipped."""
        size, (dark, saturation) = self.given.shape[-2:], self._levels.values()
        B = self.given.reshape(len(self.given), math.prod(self._planes), *size)
        if not len(B) or (dark is None and saturation is None and B.dtype.kind == "f"):
            return B
        self._context.order_with(dark)
        shape = (*self._planes, *size)
        if getattr(dark, "shape", None) == self.given.shape[1:]:
            dark = dark.reshape(shape)
        levels = raw_inputs(Place(B[0].reshape(shape), "B"), None, dark, saturation)
        dark, result = levels["dark"], self._context.empty(B.shape)
        if getattr(dark, "ndim", 0):
            dark = self._context.xp.broadcast_to(dark.reshape(1, -1, *size), (1, *B.shape[1:]))
        for part in split_range(B.shape[1], _PLANES_PER_LAUNCH):
            inputs = {"raw": B[:, part], "saturation": levels["saturation"]}
            inputs["dark"] = dark[:, part] if getattr(dark, "ndim", 0) else dark
            launch(kernels.subtract_dark, (), inputs, {"values": result[:, part]}, batched=True)
        return result

    def _transform_planes(
        self, transform: BatchTransform, kind: str, source: Any, result: Any
    ) -> Any:
        """Fill `result` in parts along axis 1. Return the mask of pixels that are all finite."""
        step = _PLANES_PER_LAUNCH // (4 if kind == "states" else 1)
        inputs = {"reference": self.given, "previous_finite": None}
        source = transform.view_source(source)
        for part in split_range(source.shape[1], step):
            finite = self._context.empty((len(result), *result.shape[-2:]), "bool")
            inputs["source"], outputs = (
                source[:, part],
                {"values": result[:, part], "finite": finite},
            )
            transform.launch_kernel(kernels.transform_planes, (kind,), inputs, outputs)
            inputs["previous_finite"] = finite
        return finite

    def _transform_states(
        self, transform: BatchTransform, name: str, matrix: Any
    ) -> tuple[Any, Any]:
        """Return A or W as (N, rows, columns, H, W) or (..., 1, 1), and where it was finite."""
        context, count, is_uniform = self._context, len(self.given), matrix.ndim == 3
        source = matrix[..., None, None] if is_uniform else matrix
        # A mirrored border has the other handedness, so A and W then differ from pixel to pixel.
        size = (1, 1) if is_uniform and not self._mirror else self.given.shape[-2:]
        result = context.empty((count, *matrix.shape[1:3], *size))
        by_state = (m.swapaxes(1, 2) if name == "W" else m for m in (source, result))
        kind = "uniform states" if is_uniform else "states"
        finite = self._transform_planes(transform, kind, *by_state)
        # On a GPU, these checks would block. A sample without finite states is then not valid.
        if context.gpu is None and finite.all():
            return result, finite
        if context.gpu is None and not finite.any(axis=(1, 2)).all():
            raise InputError(f"{name} is not finite at any pixel")
        if count and not is_uniform:
            xp, planes = context.xp, result.reshape(count, -1, math.prod(size))
            first_finite = planes[xp.arange(count), :, finite.reshape(count, -1).argmax(axis=1)]
            xp.copyto(planes, first_finite[..., None], where=~finite.reshape(count, 1, -1))
        return result, finite

    def _fill_with_air(self, B: Any, A: Any, W: Any, keep: Any) -> Any:
        result, is_grid = self._context.empty(B.shape), B.ndim == 5
        step = max(_PLANES_PER_LAUNCH // B.shape[2], 1) if is_grid else _PLANES_PER_LAUNCH
        for part in split_range(B.shape[1], step):
            inputs = {"B": B[:, part], "A": A[:, part], "W": W if is_grid else W[:, :, part]}
            outputs = {"B": result[:, part]}
            launch(kernels.fill_with_air, (), inputs | {"keep": keep}, outputs, batched=True)
        return result
