import os
import tracemalloc
from xml.etree import ElementTree

import cv2
import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from cmap import Colormap

from malus.errors import FileError, InputError
from malus.storage import mat
from malus.storage.maps import MapStyle, write_maps

ANGLE = MapStyle("°", (0, 180), "cmocean:phase", cyclic=True)
STYLES = {
    "aop": ANGLE,
    "stokes": MapStyle("counts <&>", None, "viridis"),
    "mueller": MapStyle("", None, "viridis"),
    "saturated": MapStyle("", (0, 1), "gray"),
}
ENDINGS = [".npz", ".mat", ".ome.tif", ".mp4", ".png"]


def frame(seed):
    rng = np.random.default_rng(seed)
    maps = {
        "aop": rng.random((7, 5), np.float32).T * 180,
        "stokes": rng.random((3, 5, 7), np.float32),
        "mueller": rng.random((4, 4, 5, 7), np.float32),
        "saturated": rng.random((5, 7)) > 0.5,
        "not asked for": np.zeros((5, 7)),
    }
    maps["aop"][1, 2] = np.nan
    return maps


def write(path, frames):
    """Returns what should be in the file. Spoils each array after use, as a pipeline does."""
    with write_maps(path, STYLES, frames=frames) as writer:
        for i in range(frames or 1):
            maps = frame(i)
            writer.add(maps)
            for array in maps.values():
                array[...] = 0
    stacked = {name: np.stack([frame(i)[name] for i in range(frames or 1)]) for name in STYLES}
    return stacked if frames else {name: array[0] for name, array in stacked.items()}


@pytest.mark.parametrize("frames", [None, 1, 3])
def test_npz(tmp_path, frames):
    expected = write(tmp_path / "é.NPZ", frames)
    with np.load(tmp_path / "é.NPZ") as file:
        assert file.files == list(STYLES)
        for name in STYLES:
            np.testing.assert_array_equal(file[name], expected[name], strict=True)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("frames", [None, 3])
def test_mat(tmp_path, frames):
    expected = write(tmp_path / "a.mat", frames)
    file = scipy.io.loadmat(tmp_path / "a.mat", mat_dtype=True)
    for name in STYLES:
        np.testing.assert_array_equal(file[name], expected[name], strict=True)


@pytest.mark.parametrize(("name", "frames"), [("a.ome.tif", None), ("a.ome.tiff", 3), ("a.tif", 2)])
def test_ome_tiff(tmp_path, name, frames):
    expected = write(tmp_path / name, frames)
    with tifffile.TiffFile(tmp_path / name) as file:
        assert (file.series[0].kind, file.series[0].axes) == ("ome", "TCYX" if frames else "CYX")
        pixels = file.asarray().reshape(-1, 21, 5, 7)
        channels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Channel")
    names = [channel.get("Name") for channel in channels]
    assert names[:2] == ["aop (°)", "stokes[0] (counts <&>)"]
    assert names[-3:] == ["mueller[3,2]", "mueller[3,3]", "saturated"]
    planes = [array.reshape(frames or 1, -1, 5, 7) for array in expected.values()]
    np.testing.assert_array_equal(pixels, np.concatenate(planes, axis=1), strict=True)


@pytest.mark.parametrize("ending", [".npz", ".mat", ".ome.tif"])
def test_memory_does_not_grow_with_the_frames(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(mat, "BLOCK_BYTES", 2**19)
    maps = {"aop": np.zeros((256, 256), np.float32)}
    with write_maps(tmp_path / f"a{ending}", {"aop": ANGLE}, frames=100) as writer:
        tracemalloc.start()
        for _ in range(100):
            writer.add(maps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * maps["aop"].nbytes


@pytest.mark.parametrize("block_bytes", [1, 300, 5000])
def test_mat_is_turned_a_block_at_a_time(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(mat, "BLOCK_BYTES", block_bytes)
    test_mat(tmp_path, 7)


@pytest.mark.parametrize("frames", [None, 3])
def test_a_large_mat_is_of_version_7_3(tmp_path, monkeypatch, frames):
    monkeypatch.setattr(mat, "MAX_VERSION_5_BYTES", 1000)
    expected = write(tmp_path / "a.mat", frames)
    assert scipy.io.matlab.matfile_version(tmp_path / "a.mat") == (2, 0)
    with h5py.File(tmp_path / "a.mat") as file:
        assert file["saturated"].attrs["MATLAB_class"] == b"logical"
        for name in STYLES:
            np.testing.assert_array_equal(file[name][()].T, expected[name])


@pytest.mark.parametrize("fps", [None, 1e-4, 59.9912, 74.9987, 1e6])
def test_a_film_shows_each_frame_in_the_colours_of_its_map(tmp_path, fps):
    angles = [10, 70, np.nan, 190]
    with write_maps(tmp_path / "é.mp4", {"aop": ANGLE}, frames=4, fps=fps) as writer:
        for angle in angles:
            writer.add({"aop": np.full((51, 77), angle, np.float32)})
    film = cv2.VideoCapture(str(tmp_path / "é.mp4"))
    seen = np.array([film.read()[1][120, 160, ::-1] for _ in angles], int)
    assert not film.read()[0]
    film.release()
    colours = 255 * Colormap(ANGLE.colormap)(np.array([10, 70, 10]) / 180)[:, :3]
    np.testing.assert_allclose(seen[[0, 1, 3]], colours, atol=8)
    assert np.ptp(seen[2]) > 240


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_interruption_leaves_nothing(tmp_path, ending):
    with (
        pytest.raises(KeyboardInterrupt),
        write_maps(tmp_path / f"a{ending}", STYLES, frames=1 if ending == ".png" else 2) as writer,
    ):
        writer.add(frame(0))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ([], "1 of 2 frames"),
        ([frame(1), frame(2)], "only 2"),
        ([{**frame(1), "aop": np.zeros((7, 5), np.float32)}], r"aop is \(7, 5\)"),
        ([{"aop": frame(1)["aop"]}], "has no stokes"),
    ],
)
def test_frames_that_do_not_fit_leave_nothing(tmp_path, later, cause):
    with (
        pytest.raises(InputError, match=cause),
        write_maps(tmp_path / "a.npz", STYLES, frames=2) as writer,
    ):
        for maps in [frame(0), *later]:
            writer.add(maps)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.npy", "Did you mean '.npz'"),
        ("missing/a.npz", "no folder"),
        ("old.npz", "--overwrite"),
        ("a.png", "one frame"),
    ],
)
def test_the_path_is_checked_on_entry(tmp_path, name, cause):
    (tmp_path / "old.npz").touch()
    with pytest.raises(FileError, match=cause):
        write_maps(tmp_path / name, STYLES, frames=2).__enter__()


def sheet(tmp_path, values, style):
    with write_maps(tmp_path / "a.png", {"map": style}, frames=None, overwrite=True) as writer:
        writer.add({"map": values.astype(np.float32)})
    return cv2.imread(str(tmp_path / "a.png"))[..., ::-1].astype(int)


def share_of(picture, colour):
    return np.mean(np.abs(picture - np.asarray(colour)[:3] * 255).max(axis=-1) < 12)


def test_a_sheet_never_averages_angles(tmp_path):
    angles = np.random.default_rng(0).choice([1, 179], (1500, 1500))
    picture = sheet(tmp_path, angles, ANGLE)
    colour = Colormap(ANGLE.colormap)
    assert share_of(picture, colour(0.0).rgba) > 0.6
    assert share_of(picture, colour(0.5).rgba) < 0.005  # the colour bar


def test_nan_has_a_colour_of_its_own_and_row_0_is_on_top(tmp_path):
    values = np.zeros((40, 40))
    values[:20] = np.nan
    picture = sheet(tmp_path, values, MapStyle("$", (0, 1), "gray"))
    top, bottom = picture[150, 300], picture[450, 300]
    assert np.ptp(top) == 255
    assert bottom.tolist() == [0, 0, 0]


def test_a_mueller_grid_diverges_from_zero_and_has_rows_down(tmp_path):
    matrix = np.eye(4)
    matrix[0, 3], matrix[3, 0] = 1, -1
    picture = sheet(tmp_path, np.tile(matrix[..., None, None], (9, 9)), STYLES["mueller"])
    upper_right, lower_left, zero = picture[100, 490], picture[490, 100], picture[100, 230]
    assert upper_right[0] > upper_right[2] + 30
    assert lower_left[2] > lower_left[0] + 30
    assert zero.min() > 210


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize("shape", [(1, 3000), (4, 4, 2, 2)])
def test_blank_maps_can_be_drawn(tmp_path, value, shape):
    assert sheet(tmp_path, np.full(shape, value), STYLES["stokes"]).std() > 0


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.skipif(cv2.__version__ < "5", reason="older ones report no failed write")
def test_a_film_stops_soon_after_its_disk_fills(tmp_path):
    import resource

    noise, before = np.random.default_rng(0), resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(FileError, match="disk full"),
        write_maps(tmp_path / "a.mp4", {"aop": ANGLE}, frames=200) as film,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
        try:
            for _ in range(200):
                film.add({"aop": 180 * noise.random((320, 320), np.float32)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert film.added < 50
    assert not list(tmp_path.iterdir())
