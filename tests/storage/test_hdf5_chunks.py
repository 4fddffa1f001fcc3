"""The parallel reader against HDF5's own."""

import h5py
import numpy as np
import pytest

import malus
from malus.storage import hdf5, hdf5_chunks


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(hdf5_chunks, "MIN_BYTES", 0)
    monkeypatch.setattr(hdf5_chunks, "_TASK_BYTES", 1000)


@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">f4", "u1", "<i2"])
@pytest.mark.parametrize("seed", range(4))
def test_random_chunk_shapes_read_exactly(tmp_path, dtype, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 12, rng.integers(2, 5))
    expected = rng.uniform(0, 255, shape).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        chunks = tuple(rng.integers(1, shape + 1))
        file.create_dataset("a", data=expected, chunks=chunks, fletcher32=True)
    with h5py.File(tmp_path / "a.h5") as file:
        actual = hdf5_chunks.read_chunks_in_parallel(file["a"])
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("file_options", "dataset_options", "row_count"),
    [
        ({}, {"fletcher32": False}, 8),
        ({}, {"shuffle": True}, 8),
        ({}, {"compression": "gzip"}, 8),
        ({"userblock_size": 512}, {}, 8),
        ({}, {}, 4),
    ],
    ids=["no checksum", "shuffled", "compressed", "user block", "unwritten chunks"],
)
def test_other_layouts_are_read_by_hdf5(tmp_path, file_options, dataset_options, row_count):
    expected = np.arange(64.0).reshape(8, 8)
    expected[row_count:] = 0
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        options = {"chunks": (4, 4), "fletcher32": True} | dataset_options
        file.create_dataset("a", (8, 8), float, **options)[:row_count] = expected[:row_count]
    with h5py.File(tmp_path / "a.h5") as file:
        assert hdf5_chunks.read_chunks_in_parallel(file["a"]) is None
        np.testing.assert_array_equal(hdf5.whole(file["a"]), expected)


def test_flipped_bit_in_any_chunk_is_reported(tmp_path):
    path = tmp_path / "calibration.h5"
    A = np.eye(4)[..., None, None] + np.random.default_rng(0).normal(0, 0.01, (4, 4, 30, 40))
    malus.Calibration(A, np.eye(4)).save(path)
    np.testing.assert_array_equal(malus.Calibration.load(path).A, A)
    chunks, intact = [], path.read_bytes()
    with h5py.File(path) as file:
        file["A"].id.chunk_iter(chunks.append)
    assert len(chunks) > 1
    for index, chunk in enumerate(chunks):
        damaged = bytearray(intact)
        damaged[chunk.byte_offset + (0, chunk.size // 2, chunk.size - 1)[index % 3]] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(malus.MalusError, match=r"calibration\.h5: is damaged"):
            malus.Calibration.load(path)
