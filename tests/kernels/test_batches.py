"""Launches over a sample axis, and 64-bit integer values."""

import numpy as np
import pytest

from malus.kernels.launch import launch
from malus.kernels.values import COLUMN, ROW, where


def scale_and_shift(image, gain, offset):
    result = image.here() * gain.here() + offset.gather(ROW, COLUMN + 1, (1, 1))[0][0]
    return {"result": result, "negative": result[0] < 0}


def shift_integers(integers):
    return {"result": where(ROW < 1, 1, integers.gather(ROW, COLUMN + 1, (1, 1), "int64")[0][0])}


def shift_left(array):
    return np.concatenate([array[..., 1:], array[..., -1:]], -1)


@pytest.mark.parametrize(("sample_count", "size"), [(0, (4, 5)), (7, (3, 5)), (3, (530, 150))])
def test_each_sample_has_its_own_inputs_and_count(backend, sample_count, size):
    random = np.random.default_rng(0)
    image, gain, offset = (
        random.integers(-9, 9, shape).astype(np.float32)
        for shape in ((sample_count, 2, *size), (sample_count, 1, 1), (1, *size))
    )
    inputs = backend.send({"image": image, "gain": gain, "offset": offset})
    result, counts = backend.send((np.zeros_like(image), np.full(sample_count, 5, np.int32)))
    launch(scale_and_shift, (), inputs, {"result": result}, ("negative", counts), batched=True)
    expected = image * gain[:, None] + shift_left(offset)
    np.testing.assert_array_equal(backend.fetch(result), expected)
    np.testing.assert_array_equal(backend.fetch(counts), 5 + (expected[:, 0] < 0).sum((1, 2)))


def test_mismatched_sample_counts_are_refused():
    image, offset = np.ones((3, 2, 4, 5), np.float32), np.ones((2, 4, 5), np.float32)
    inputs = {"image": image, "gain": image[:, 0], "offset": offset}
    with pytest.raises(ValueError, match="3 samples"):
        launch(scale_and_shift, (), inputs, {"result": image.copy()}, batched=True)


@pytest.mark.parametrize(
    ("source", "target"), [("i8", "i8"), ("u1", "i8"), ("i1", "i8"), ("u4", "u4"), ("i2", "i2")]
)
def test_integers_are_copied_exactly(backend, source, target):
    limits = np.iinfo(source)
    integers = np.random.default_rng(0).integers(limits.min, limits.max, (5, 37), source)
    result = backend.send(np.zeros(integers.shape, target))
    launch(shift_integers, (), {"integers": backend.send(integers)}, {"result": result})
    expected = shift_left(integers).astype(target)
    expected[0] = 1
    np.testing.assert_array_equal(backend.fetch(result), expected)
