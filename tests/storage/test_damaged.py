"""Empty, cut and wrong-shaped files, in every place where a command takes one."""

import json
import shutil

import cv2
import h5py
import numpy as np
import pytest
import scipy.io
import tifffile

from malus import MalusError
from tests.support import oracle
from tests.support.calibrating import run

RNG = np.random.default_rng(0)
MOSAIC = RNG.integers(100, 4000, (16, 24), np.uint16)
B = RNG.integers(100, 4000, (4, 4, 10, 12), np.uint16)
A, W = oracle.polarimeter(RNG)

COMMANDS = {
    "a.png": "frame.npy {}",
    "a.tif": "frame.npy {}",
    "a.bmp": "{}",
    "a.npy": "frame.npy --dark {}",
    "a.npz": "B.npz {} --calibration mueller.h5",
    "a.mat": "B.npz {} --calibration mueller.h5",
    "550_Intensite.cod": "{} --size 10x12 --calibration mueller.h5",
    "AW.json": "B.npz --calibration {}",
    "AW.npz": "B.npz --calibration {}",
    "AW.mat": "B.npz --calibration {}",
    "mueller.h5": "B.npz --calibration {}",
    "sensor.h5": "frame.npy --sensor {}",
    "dark.h5": "frame.npy --dark {}",
    "camera.h5": "{}",
    "polarimeter.h5": "{}",
}


def save(name, pixels=lambda array: array):
    """A file of another program's, with `pixels` applied to its array."""
    match name.split("."):
        case [_, "png" | "bmp" as ending]:
            cv2.imwrite(name, pixels(MOSAIC).astype(np.uint8 if ending == "bmp" else np.uint16))
        case [_, "tif"]:
            tifffile.imwrite(name, pixels(MOSAIC))
        case [_, "npy"]:
            np.save(name, pixels(MOSAIC))
        case [_, "cod"]:
            pixels(B).T.astype("<f4").tofile(name)
        case [stem, "npz" | "mat" | "json" as ending]:
            arrays = {"A": pixels(A), "W": W} if stem == "AW" else {"B": pixels(B)}
            if ending == "json":
                with open(name, "w") as file:  # noqa: PTH123
                    json.dump(arrays, file, default=np.ndarray.tolist)
            elif ending == "mat":
                scipy.io.savemat(name, arrays)
            else:
                np.savez(name, **arrays)


@pytest.fixture
def folder(version1, monkeypatch):
    monkeypatch.chdir(version1)
    save("frame.npy")
    save("B.npz")
    (version1 / "out").mkdir()
    return version1


def process(name):
    run("process", *COMMANDS[name].format(name).split(), "--device", "cpu", "-o", "out/maps.npz")


def assert_refused(folder, name, cause=""):
    with pytest.raises(MalusError, match=f"{name}.*{cause}") as caught:
        process(name)
    assert "\n" not in str(caught.value)
    assert not list((folder / "out").iterdir())


@pytest.mark.parametrize("name", COMMANDS)
def test_empty_cut_and_overwritten_files(folder, name):
    save(name)
    whole = (folder / name).read_bytes()
    for content in (whole[:9], whole[: len(whole) // 2], whole[: len(whole) * 9 // 10], b"text\n"):
        (folder / name).write_bytes(content)
        assert_refused(folder, name)
    (folder / name).write_bytes(b"")
    assert_refused(folder, name, "empty")
    (folder / name).write_bytes(whole)
    process(name)
    assert [path.name for path in (folder / "out").iterdir()] == ["maps.npz"]


@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.endswith("h5")])
def test_other_programs_files_of_the_wrong_shape(folder, name):
    for change in (lambda a: a[:1], lambda a: a[..., :1], lambda a: a.reshape(1, -1)[:, 1:]):
        save(name, change)
        assert_refused(folder, name)


@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("mueller.h5", "A"),
        ("sensor.h5", "gain"),
        ("dark.h5", "mean"),
        ("camera.h5", "raw"),
        ("camera.h5", "exposure_us"),
        ("camera.h5", "processed/rotate"),
        ("camera.h5", "files/dark.h5/mean"),
        ("polarimeter.h5", "raw"),
    ],
)
def test_our_own_files_with_a_wrong_or_missing_dataset(folder, name, dataset):
    shutil.copy(name, "whole")
    with h5py.File(name) as file:
        right = file[dataset][()]
    text = np.full(right.shape, b"x")
    extra_axes = right[..., None, None, None]
    for wrong in (None, 5.0, extra_axes, right[..., None][..., :0], text, right.astype("c8")):
        shutil.copy("whole", name)
        with h5py.File(name, "r+") as file:
            del file[dataset]
            if wrong is not None:
                file[dataset] = wrong
        assert_refused(folder, name)
        with pytest.raises(MalusError, match=name):
            run("info", name if "files" not in dataset else f"{name}/files/dark.h5")


def test_a_file_of_ours_in_the_place_of_another(folder):
    for name in ("mueller.h5", "sensor.h5", "camera.h5"):
        shutil.copy("dark.h5", name)
        assert_refused(folder, name, "is a malus dark, not a")
    with h5py.File("dark.h5", "w") as file:
        file["mean"] = MOSAIC
    assert_refused(folder, "dark.h5", "not a file of Malus's")
