"""A batch is augmented in a fixed number of launches, with the results of its samples."""

import numpy as np
import pytest

import malus
from malus.kernels.cpu import CpuKernel
from tests.support import host_cuda
from tests.support.backends import activate

SIZE = (13, 19)
KINDS = {"mueller": "mueller", "stokes": "stokes", "uniform states": "raw", "pixel states": "raw"}


def make_batch(case, sample_count, size=SIZE):
    """Random images, each with an unmeasured pixel. Every other M has no last row."""
    random = np.random.default_rng(0)
    planes = {"stokes": (3,), "uniform states": (5, 4)}.get(case, (4, 4))
    images = random.uniform(1, 900, (sample_count, *planes, *size)).astype(np.float32)
    images[:, 1, ..., size[0] // 2, size[1] // 3] = 1000 if case == "uniform states" else np.nan
    if case == "mueller":
        images[1::2, 3] = np.nan
        images[:, 2, 1, 0, -1] = images[:, 0, 3, -1, 0] = np.inf  # Each is in one half of M only.
    if case == "uniform states":
        return images.astype(np.uint16), random.random((sample_count, 5, 3)), random.random((4, 4))
    if case == "pixel states":
        A = random.random((sample_count, 4, 4, *size), np.float32)
        A[..., :1, :2] = np.inf
        return images, A, random.random((4, 4, *size), np.float32)
    return images


def make_augment(case, **keywords):
    levels = {"dark": np.full(SIZE, 0.5), "saturation": 1000} if case == "uniform states" else {}
    return malus.Augment(KINDS[case], **{"seed": 2, "flip_up_down": 0.5} | levels | keywords)


def get_sample(batch, index):
    if isinstance(batch, tuple):
        return batch[0][index], *(m[index] if m.ndim % 2 else m for m in batch[1:])
    return batch[index]


@pytest.mark.parametrize(
    ("case", "keywords"),
    [
        ("mueller", {}),
        ("mueller", {"rotate": 0}),
        ("stokes", {"interpolation": "bicubic", "fill": "mirror"}),
        ("stokes", {"interpolation": "nearest"}),
        ("uniform states", {}),
        ("uniform states", {"fill": "mirror"}),
        ("pixel states", {}),
    ],
)
def test_a_batch_equals_its_samples_on_the_cpu(backend, case, keywords):
    images = make_batch(case, 9)
    labels = np.random.default_rng(1).integers(0, 2**62, (9, 9 if keywords else 1, *SIZE))
    batch = backend(make_augment(case, **keywords).batch, images, labels)
    assert keywords.get("rotate") == 0 or 0 < np.count_nonzero(batch["angle"] % 180) < 9
    assert 0 < batch["valid"].mean() < 1
    augment = make_augment(case, **keywords)
    for index in range(9):
        actual = {name: get_sample(value, index) for name, value in batch.items()}
        np.testing.assert_equal(actual, augment(get_sample(images, index), labels[index]))


@pytest.mark.parametrize("size", [SIZE, (1, 1), (2, 3), (40, 17)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_each_sample_equals_its_drawn_transform(size, interpolation):
    images = np.random.default_rng(0).random((12, 4, 4, *size), np.float32)
    images[::3, 2, 1, 0, -1] = np.nan
    labels = np.arange(images[:, 0, 0].size).reshape(12, *size)
    batch = make_augment("mueller", interpolation=interpolation).batch(images, labels)
    for index, valid in enumerate(batch["valid"]):
        transform = malus.Transform(batch["angle"][index], batch["mirrored"][index])
        image = transform.apply(images[index], interpolation=interpolation)
        np.testing.assert_array_equal(valid, np.isfinite(image).all((0, 1)))
        expected = np.where(valid, image, np.eye(4)[..., None, None])
        np.testing.assert_array_equal(batch["image"][index], expected)
        expected = np.where(valid, transform.apply(labels[index], kind="labels"), -100)
        np.testing.assert_array_equal(batch["labels"][index], expected)


def test_a_last_row_with_one_measured_value_is_not_replaced(backend):
    images = np.ones((2, 16, *SIZE), np.float32)
    images[:, 12:] = np.nan
    images[1, 14, -1, -1] = 1
    valid = backend(make_augment("mueller", rotate=0).batch, images)["valid"]
    assert valid[0].all() and not valid[1].any()


@pytest.mark.parametrize("case", KINDS)
def test_gpu_work_does_not_depend_on_the_batch_size_and_never_blocks(monkeypatch, case):
    backend, counts = activate("cuda-on-host", monkeypatch), []
    for sample_count in (9, 40):
        images, labels = (
            backend.send(make_batch(case, sample_count)),
            np.ones((sample_count, *SIZE)),
        )
        host_cuda.calls.clear()
        make_augment(case).batch(images, backend.send(labels))
        counts.append(dict(host_cuda.calls))
    assert counts[0] == counts[1]
    assert not counts[0].keys() & {"synchronize", "download"}
    if KINDS[case] != "raw":
        assert (counts[0]["launch"], counts[0]["upload"]) == (1 + (case == "mueller"), 1)


@pytest.mark.parametrize("case", KINDS)
def test_cpu_launch_count_does_not_depend_on_the_batch_size(monkeypatch, case):
    counts, run_kernel = [], CpuKernel.__call__

    def count_launch(*arguments):
        counts[-1] += 1
        run_kernel(*arguments)

    monkeypatch.setattr(CpuKernel, "__call__", count_launch)
    for sample_count in (9, 40):
        counts.append(0)
        make_augment(case).batch(make_batch(case, sample_count))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("case", KINDS)
def test_an_empty_batch_gives_empty_results(backend, case):
    batch = backend(make_augment(case).batch, make_batch(case, 0), np.ones((0, *SIZE), "u1"))
    assert batch["valid"].shape == batch["labels"].shape == (0, *SIZE)


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", "u4", "f2", "f4", "f8"])
def test_labels_of_every_type_are_copied_exactly(backend, dtype):
    labels = np.random.default_rng(0).uniform(0, 2, (1, *SIZE)).round(dtype[0] == "f").astype(dtype)
    expected = labels[:, ::-1].copy()
    if dtype[0] == "f":
        labels[0, -1, :3], expected[0, 0, :3] = (np.nan, np.inf, -np.inf), 1
    augment = make_augment("stokes", rotate=0, flip_left_right=0, flip_up_down=1, ignore=1)
    actual = backend(augment.batch, np.ones((1, 3, *SIZE), np.float32), labels)["labels"]
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_values_that_a_gpu_cannot_check_without_blocking_are_ignored(monkeypatch, name):
    backend, augment = activate(name, monkeypatch), malus.Augment("raw", rotate=0)
    B, A, W = make_batch("pixel states", 2)
    A[1] = np.nan
    labels = np.full((2, 2, *SIZE), 7, np.uint64)
    labels[:, 1] = 2**63 + 7
    batch = backend(augment.batch, (B, A, W), labels)
    assert all(np.isfinite(array).all() for array in batch["image"])
    assert batch["valid"][0].any() and not batch["valid"][1].any()
    np.testing.assert_array_equal(batch["labels"][:, 0], np.where(batch["valid"], 7, -100))
    assert (batch["labels"][:, 1] == -100).all()
