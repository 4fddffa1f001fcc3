import json
import struct

import numpy as np
import pytest
import scipy.io

from malus.errors import FileError
from malus.storage.inputs import (
    ReadOptions,
    describe_file,
    open_inputs,
    read_cod,
    read_dark,
    read_matrices,
)

RNG = np.random.default_rng(0)
SCAN, DARK, A, W = RNG.random((4, 4, 4, 5, 7), np.float32)
NONE = ReadOptions()


def write_cod(path, matrices, header=None):
    """Element by element, as the format is described."""
    height, width = matrices.shape[2:]
    values = np.empty(matrices.size, "<f4")
    y, x = np.indices((height, width))
    pixel = y * width + x if header is None else x * height + y
    for r, c in np.ndindex(4, 4):
        values[16 * pixel + 4 * c + r] = matrices[r, c]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((b"" if header is None else header.ljust(560, b"\0")) + values.tobytes())
    return path


HEADER = struct.pack("<6I", 1, 1, 560, 0, 7, 5)


@pytest.mark.parametrize("header", [None, b"", b"\xff" * 560])
def test_a_usual_size_is_told_from_the_length(tmp_path, header):
    matrices = RNG.random((4, 4, 388, 516), np.float32)
    path = write_cod(tmp_path / "a.cod", matrices, header)
    np.testing.assert_array_equal(read_cod(path), matrices, strict=True)


def test_another_size_comes_from_the_header_or_the_option(tmp_path):
    path = write_cod(tmp_path / "a.cod", SCAN, HEADER)
    np.testing.assert_array_equal(read_cod(path), SCAN)
    with pytest.raises(FileError, match="header says 5x7"):
        read_cod(path, (7, 5))
    np.testing.assert_array_equal(read_cod(write_cod(path, SCAN), (5, 7)), SCAN)
    for size in (None, (5, 8)):
        with pytest.raises(FileError, match=r"a\.cod: its 2240 bytes.*--size"):
            read_cod(path, size)


def test_a_map_is_read_but_is_no_measurement(tmp_path):
    SCAN[0, 0].tofile(tmp_path / "550_cond_A.cod")
    np.testing.assert_array_equal(read_cod(tmp_path / "550_cond_A.cod", (5, 7)), SCAN[0, 0])
    with pytest.raises(FileError, match="single map"):
        open_inputs([tmp_path / "550_cond_A.cod"], ReadOptions(size="5x7"))


def test_an_unknown_name_needs_the_kind(tmp_path):
    path = write_cod(tmp_path / "550_MM.cod", SCAN, HEADER)
    with pytest.raises(FileError, match="--kind"):
        open_inputs([path], NONE)
    assert open_inputs([path], ReadOptions(kind="mueller"))[0].saturation is None


@pytest.mark.parametrize(("brightest", "level"), [(16383, 16383), (16384, 16383), (20000, 65530)])
def test_saturation(tmp_path, brightest, level):
    scan = SCAN.copy()
    scan[0, 0, 0, :2] = brightest, np.nan
    write_cod(tmp_path / "550_Intensite.cod", scan, HEADER)
    assert open_inputs([tmp_path], NONE)[0].saturation == level


@pytest.fixture
def specimen(tmp_path):
    for nm in (550, 650):
        for role, matrices in (("Intensite", SCAN), ("Bruit", DARK)):
            write_cod(tmp_path / f"raw_data/{nm}nm/{nm}_{role}.cod", matrices * nm, HEADER)
        for role, matrices in (("A", A), ("W", W)):
            write_cod(tmp_path / f"calibration/{nm}nm/{nm}_{role}.cod", matrices * nm)
    (tmp_path / "raw_data/450nm").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("place", "wavelength"),
    [("", 650), ("raw_data", 650), ("raw_data/650nm", None), ("raw_data/65*/*_Int*", None)],
)
def test_a_measurement_is_found_from_any_level(specimen, monkeypatch, place, wavelength):
    monkeypatch.chdir(specimen)
    inputs = open_inputs([place], ReadOptions(wavelength=wavelength))
    (item,) = inputs
    assert inputs.kind == "intensities"
    np.testing.assert_equal((item.data, item.dark), (SCAN * 650, DARK * 650))
    np.testing.assert_equal(item.matrices, (A * 650, W * 650))
    assert item.matrices_from.endswith("650_A.cod")
    np.testing.assert_equal(read_matrices("calibration", inputs.options), item.matrices)
    np.testing.assert_equal(read_dark(specimen, inputs.options), item.dark)


@pytest.mark.parametrize("wavelength", [None, 450])
def test_a_wavelength_is_never_guessed(specimen, wavelength):
    with pytest.raises(FileError, match=r"550_Intensite\.cod, 650_Intensite\.cod.*--wavelength"):
        open_inputs([specimen], ReadOptions(wavelength=wavelength))


@pytest.mark.parametrize("place", ["calibration/650nm", "calibration/650nm/650_W.cod"])
def test_a_calibration_of_another_wavelength_is_refused(specimen, place):
    inputs = open_inputs([specimen / "raw_data/550nm"], NONE)
    with pytest.raises(FileError, match="for 550 nm"):
        read_matrices(specimen / place, inputs.options)


def test_a_pattern_does_not_make_the_dark_a_frame(specimen):
    with pytest.raises(FileError, match=r"550_Bruit\.cod: is a dark"):
        open_inputs([specimen / "raw_data/550nm/*.cod"], NONE)


def test_half_a_calibration_is_refused(specimen):
    (specimen / "calibration/550nm/550_W.cod").unlink()
    with pytest.raises(FileError, match="a pair"):
        open_inputs([specimen / "raw_data/550nm"], NONE)[0]


def test_a_calibration_folder_is_described(specimen):
    facts = describe_file(specimen / "calibration/550nm", ReadOptions(size="5x7"))
    assert facts == {"kind": "calibration", "A": "(4, 4, 5, 7)", "W": "(4, 4, 5, 7)"}


TEXT = json.dumps({"A": A[..., 0, 0].tolist(), "W": W[..., 0, 0].tolist()})


@pytest.mark.parametrize(
    ("names", "used"),
    [(["AW_550", "AW_650"], "AW_550"), (["AW"], "AW"), (["AW_650"], None), (["a", "b"], None)],
)
def test_a_json_beside_a_scan_is_used_if_it_is_the_only_one(tmp_path, names, used):
    write_cod(tmp_path / "550_Intensite.cod", SCAN, HEADER)
    (tmp_path / "notes.json").write_text('{"exposure": 3}')
    for name in names:
        (tmp_path / f"{name}.json").write_text(TEXT)
    item = open_inputs([tmp_path], NONE)[0]
    assert item.matrices_from == (used and str(tmp_path / f"{used}.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_matrices_from_json(tmp_path, encoding):
    (tmp_path / "a.JSON").write_text(TEXT, encoding)
    np.testing.assert_equal(read_matrices(tmp_path / "a.JSON", NONE), (A[..., 0, 0], W[..., 0, 0]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT[:-5], "line 1"),
        ('{"A": [[1], [1, 2]], "W": []}', "list of rows"),
        ("[]", "list of rows"),
        ('{"A": [[1, 0, 0, null]], "W": [[1], [0], [0], [0]]}', "null"),
        ('{"A": [[1, 0]], "W": [[1], [0], [0], [0]]}', "row of 4"),
        ("[" * 10**5, "damaged"),
        (" " * 2**20 + TEXT, "1 MiB"),
    ],
    ids=range(7),
)
def test_bad_json(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(FileError, match=rf"a\.json: .*{cause}"):
        read_matrices(tmp_path / "a.json", NONE)


@pytest.mark.parametrize("axes", ["agyx", "yxag", "ag"])
def test_matrices_from_arrays(tmp_path, axes):
    a, w = RNG.random((6, 4, 5, 7)), RNG.random((4, 8, 5, 7))
    arrays = {"A": np.einsum(f"agyx->{axes}", a), "W": np.einsum(f"agyx->{axes}", w)}
    np.savez(tmp_path / "a.npz", **arrays)
    scipy.io.savemat(str(tmp_path / "a.mat"), arrays)
    for name in ("a.npz", "a.mat"):
        found = read_matrices(tmp_path / name, ReadOptions(axes="gayx"))
        np.testing.assert_equal(found, tuple(arrays.values()) if axes == "ag" else (a, w))


def test_flat_matrices_need_the_order(tmp_path):
    flat = {name: m.transpose(2, 3, 1, 0).reshape(5, 7, 16) for name, m in (("A", A), ("W", W))}
    np.savez(tmp_path / "a.npz", **flat)
    np.testing.assert_equal(
        read_matrices(tmp_path / "a.npz", ReadOptions(order="analyser")), (A, W)
    )
    with pytest.raises(FileError, match="--order"):
        read_matrices(tmp_path / "a.npz", NONE)


def test_the_real_scan_gives_the_labs_diattenuation(data):
    folder = data / "mueller/horao_scan"
    (item,) = open_inputs([folder], NONE)
    a, w = item.matrices
    m = np.linalg.inv(a) @ (item.data - item.dark).transpose(2, 3, 0, 1) @ np.linalg.inv(w)
    with np.load(folder / "libmpMuelMat_output.npz") as theirs:
        ours = np.linalg.norm(m[..., 0, 1:], axis=-1) / m[..., 0, 0]
        np.testing.assert_allclose(ours, theirs["totD"], atol=1e-5)
    assert describe_file(folder)["calibration"].endswith("mean_AW_550.json")


def test_a_real_map_is_smooth_at_the_size_that_is_told(data):
    values = read_cod(data / "mueller/horao_ecm_logs/550_cond_A.cod")
    assert values.shape == (388, 516)
    right, wrong = (np.abs(np.diff(v, axis=0)).mean() for v in (values, values.reshape(516, 388)))
    assert right < wrong


@pytest.mark.parametrize("pixels", [(), (18, 20)])
@pytest.mark.parametrize("name", "AW")
def test_a_transposed_square_matrix_is_refused(tmp_path, name, pixels):
    states = np.array([[1, 1, 0, 0], [1, -1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1.05]])
    a = np.multiply.outer(states, np.ones(pixels))
    right = {"A": a, "W": a.swapaxes(0, 1)}
    np.savez(tmp_path / "right.npz", **right)
    np.testing.assert_equal(read_matrices(tmp_path / "right.npz", NONE), (right["A"], right["W"]))
    np.savez(tmp_path / "wrong.npz", **right | {name: right[name].swapaxes(0, 1)})
    with pytest.raises(FileError, match=f"{name} looks transposed"):
        read_matrices(tmp_path / "wrong.npz", NONE)
