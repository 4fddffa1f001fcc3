"""Every later release has to open these files. Never make them again to pass a test."""

import json

import h5py
import numpy as np
import pytest

import malus
from malus.errors import FileError
from malus.pipeline.descriptions import of_file
from malus.storage.dark import read_dark_file
from malus.storage.recording import StoredRecording
from tests.support import oracle
from tests.support.calibrating import run

OPENERS = {
    "camera": malus.open_recording,
    "polarimeter": malus.open_recording,
    "mueller": malus.Calibration.load,
    "sensor": malus.SensorCalibration.load,
    "dark": read_dark_file,
}


def expected(folder, name):
    with np.load(folder / "expected.npz") as file:
        values = {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}
    return values | json.loads(str(values.pop("facts", "{}")))


def assert_holds(found, values):
    for key in values.keys() - {"format", "version", "facts"}:
        np.testing.assert_equal(getattr(found, {"paired": "is_paired"}.get(key, key)), values[key])


def assert_close(found, wanted):
    assert np.isfinite(wanted).all()
    np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("mueller", "mueller.h5"),
        ("mueller", "polarimeter.h5/files/calibration.h5"),
        ("sensor", "sensor.h5"),
        ("sensor", "camera.h5/files/sensor.h5"),
        ("dark", "dark.h5"),
        ("dark", "camera.h5/files/dark.h5"),
    ],
)
def test_calibrations_and_darks_open(version1, name, path):
    assert_holds(OPENERS[name](version1 / path), expected(version1, name))
    assert of_file(version1 / path)["kind"].endswith(("calibration", "dark"))


@pytest.mark.parametrize(
    ("name", "outputs"),
    [("camera", ["s0", "s1", "s2", "dolp"]), ("polarimeter", ["mueller", "depolarization"])],
)
def test_recordings_give_what_was_live(version1, name, outputs):
    path, live = version1 / f"{name}.h5", expected(version1, name)
    recording, stored = malus.open_recording(path), StoredRecording(path)
    assert (len(recording), recording.outputs, recording.flaws) == (4, outputs, "")
    assert [frame.exposure_us for frame in recording] == [5000, 5000, 2500, 2500]
    for key in live.keys() - outputs:
        np.testing.assert_array_equal([getattr(frame, key) for frame in recording], live[key])
    assert stored.map_names == outputs[-1:]
    np.testing.assert_array_equal(
        [stored.read_map(outputs[-1], row) for row in range(4)], live[outputs[-1]]
    )
    run("process", path, "-o", version1 / "maps.npz", "--device", "cpu")
    with np.load(version1 / "maps.npz") as processed:
        for output in outputs:
            assert_close(processed[output], live[output])
            assert_close([frame.maps()[output] for frame in recording], live[output])
    assert of_file(path)["frames"] == 4


def test_the_stored_matrices_follow_from_the_stored_frames(version1):
    live, states = expected(version1, "polarimeter"), expected(version1, "mueller")
    with h5py.File(version1 / "polarimeter.h5") as file:
        B = live["raw"][0] - file["files/dark.h5/mean"][()]
    A, B, W = map(oracle.stack, (states["A"], B, states["W"]))
    assert_close(live["mueller"][0], oracle.image(np.linalg.solve(A, B) @ np.linalg.inv(W)))


@pytest.mark.parametrize("name", OPENERS)
def test_a_newer_version_asks_for_a_newer_malus(version1, name):
    with h5py.File(path := version1 / f"{name}.h5", "r+") as file:
        file.attrs["version"] = 1000
        file.clear()
    for read in (OPENERS[name], of_file):
        with pytest.raises(FileError, match=rf"{name}\.h5: .*version 1000, .* a newer Malus"):
            read(path)


@pytest.mark.parametrize("stored_method", [{"method": "difference"}, {}])
def test_recording_of_the_first_default_method_replays_with_it(version1, stored_method):
    with h5py.File(path := version1 / "camera.h5", "r+") as file:
        settings = json.loads(file.attrs["processing"]) | {"sensor": None, "dark": 0}
        del settings["method"]
        file.attrs["processing"] = json.dumps(settings | stored_method)
    frame = malus.open_recording(path)[0]
    run("process", path, "-o", version1 / "maps.npz", "--device", "cpu")
    with np.load(version1 / "maps.npz") as processed:
        for s0 in (frame["s0"], processed["s0"][0]):
            assert_close(s0, oracle.demosaic(frame.raw, "difference")["s0"])
    chosen = malus.open_recording(path, method="ratio")[0]["s0"]
    assert_close(chosen, oracle.demosaic(frame.raw, "ratio")["s0"])
    assert np.abs(chosen - frame["s0"]).max() > 1


def test_new_recording_stores_the_default_method(tmp_path):
    source = {"type": "simulated_dofp", "width": 32, "height": 24}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"source": source}))
    with h5py.File(malus.capture(config, "specimen").path) as file:
        assert json.loads(file.attrs["processing"])["method"] == "ratio"


def test_description_lists_the_method_of_mosaics_only(version1):
    assert of_file(version1 / "camera.h5")["processing method"] == "bilinear"
    assert "processing method" not in of_file(version1 / "polarimeter.h5")
