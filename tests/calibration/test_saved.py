"""Calibration from files, which are made here by Jones calculus."""

import struct

import numpy as np
import pytest
import tifffile

import malus
from malus.errors import FileError, InputError, MalusError
from tests.calibration.bench import element
from tests.support import oracle
from tests.support.calibrating import run
from tests.support.polarimeters import SAMPLE, polarizer, retarder

SIZE, DARK = (24, 32), 200.0
STATES = np.array(
    [[3**0.5, 1, 1, 1], [3**0.5, 1, -1, -1], [3**0.5, -1, 1, -1], [3**0.5, -1, -1, 1]]
)
A, W = STATES @ retarder(20, 10) / 12**0.5, retarder(15, 70) @ STATES.T / 3**0.5
CLASSIC = {
    "air": np.eye(4),
    "polarizer_0": polarizer(0),
    "polarizer_90": polarizer(91),
    "retarder_30": retarder(87, 31),
    "known_retarder_110": retarder(90, 110),
    "known_polarizer_20": polarizer(20),
}


def measured(M, random, flicker=0.0):
    light = (A @ M @ W * random.normal(1, flicker, (4, 4)))[..., None, None]
    return DARK + light * np.linspace(2e4, 3e4, SIZE[1]) + random.normal(0, 20, (4, 4, *SIZE))


def save(folder, samples):
    random = np.random.default_rng(0)
    for name, M in samples.items():
        np.save(folder / f"{name}.npy", measured(M, random).astype(np.uint16))
    np.save(folder / "dark.npy", np.full(SIZE, DARK - 0.5))


def ecm(folder, *flags):
    return run("calibrate", "ecm", folder, "-o", folder / "cal.h5", *flags)


def error_on_another_sample(folder):
    B = measured(SAMPLE, np.random.default_rng(1))
    M = malus.Calibration.load(folder / "cal.h5").measure(B, "mueller", dark=DARK)["mueller"]
    return np.abs(M.mean((2, 3)) - SAMPLE).max()


def test_named_files_and_a_check_on_them(tmp_path):
    save(tmp_path, CLASSIC)
    assert "cal.h5: validated" in ecm(tmp_path)
    assert error_on_another_sample(tmp_path) < 1e-3
    metadata = malus.Calibration.load(tmp_path / "cal.h5").metadata
    assert metadata["validated"]
    assert "checked" not in metadata  # Such files don't say when they were measured.
    check = "calibrate", "check", tmp_path, "--calibration", tmp_path / "cal.h5"
    assert "passed" in run(*check)
    save(tmp_path, {"known_retarder_110": retarder(80, 110)})
    with pytest.raises(MalusError, match=r"retardance is 80\.0"):
        run(*check)


@pytest.mark.parametrize(
    ("wrong", "shown_by"),
    [
        ({"retarder_30": retarder(87, 121)}, "known_retarder_110: fast axis is [12]"),
        ({"retarder_30": retarder(87, -31)}, "known_retarder_110: fast axis is 70"),
        ({"retarder_30": retarder(87, 59)}, "known_retarder_110: fast axis is 160"),
        ({"polarizer_0": polarizer(90), "polarizer_90": polarizer(0)}, "known_polarizer_20: axis"),
        ({"known_polarizer_20": np.eye(4) * 9}, "known_polarizer_20: share of pixels lost"),
        ({"known_retarder_110": retarder(90, 110) * [1, 0.9, 0.9, 0.9]}, "110: residual"),
    ],
)
def test_what_fits_perfectly_but_is_wrong_is_not_saved(tmp_path, wrong, shown_by):
    save(tmp_path, CLASSIC)
    ecm(tmp_path)
    before = [(tmp_path / name).read_bytes() for name in ("cal.h5", "cal.html")]
    for name, M in wrong.items():
        B = measured(M, np.random.default_rng(len(name)))
        np.save(tmp_path / f"{name}.npy", B.clip(0, 65535).astype(np.uint16))
    with pytest.raises(MalusError, match=f"validation failed.*{shown_by}"):
        ecm(tmp_path, "--overwrite")
    assert [(tmp_path / name).read_bytes() for name in ("cal.h5", "cal.html")] == before
    assert "validation failed" in (tmp_path / "cal.failed.html").read_text(encoding="utf-8").lower()


@pytest.mark.parametrize(("leak", "phase"), [(1e-3, 0), (1e-2, 70), (0.05, 0)])
def test_a_known_polarizer_may_leak_as_real_ones_do(tmp_path, leak, phase):
    save(tmp_path, CLASSIC | {"known_polarizer_20": element(20, phase, leak)})
    if leak <= 0.01:
        assert "cal.h5: validated" in ecm(tmp_path)
    else:
        with pytest.raises(MalusError, match="known_polarizer_20: residual"):
            ecm(tmp_path)


def test_other_references_in_double_pass_from_files_of_any_name(tmp_path):
    save(tmp_path, {"air": np.eye(4), "a": polarizer(0), "b": polarizer(90), "c": retarder(92, 29)})
    save(tmp_path, {"d": retarder(250, 65), "e": polarizer(160)})
    names = "polarizer_0", "polarizer_90", "retarder_30_45", "retarder_65_125", "polarizer_-20"
    flags = [
        f"--{'reference' if file < 'd' else 'known'}={name}_both={tmp_path / file}.npy"
        for name, file in zip(names, "abcde", strict=True)
    ]
    assert "known_retarder_65_125_both: retardance is 250.0" in ecm(tmp_path, *flags)
    assert error_on_another_sample(tmp_path) < 1e-3


def lab_folder(root, flicker=0.0):
    """As the instrument writes them: a header, then columns of matrices stored by columns."""
    (folder := root / "550nm").mkdir()
    random = np.random.default_rng(0)
    samples = zip(
        ("B0", "P0", "P90", "L30", "Bruit"), (*list(CLASSIC.values())[:4], 0 * A), strict=True
    )
    for role, M in samples:
        header = struct.pack("<16xII", SIZE[1], SIZE[0]).ljust(560, b"\0")
        values = measured(M, random, flicker).transpose(3, 2, 1, 0).astype("<f4")
        (folder / f"550_{role}.cod").write_bytes(header + values.tobytes())


def test_a_labs_cod_files_have_no_known_sample(tmp_path):
    lab_folder(tmp_path)
    with pytest.raises(InputError, match="--unvalidated"):
        ecm(tmp_path)
    assert "NOT VALIDATED" in ecm(tmp_path, "--unvalidated")
    assert error_on_another_sample(tmp_path) < 1e-3
    metadata = malus.Calibration.load(tmp_path / "cal.h5").metadata
    assert (metadata["wavelength_nm"], metadata["validated"]) == (550, False)
    (tmp_path / "550nm" / "550_P90.cod").unlink()
    with pytest.raises(FileError, match=r"no _P90\.cod"):
        ecm(tmp_path, "--unvalidated", "--overwrite")


def test_an_instrument_as_rough_as_a_real_labs_is_refused_with_the_way_out(tmp_path):
    lab_folder(tmp_path, flicker=0.042)
    with pytest.raises(malus.CalibrationError, match=r"flickers.*with --tolerance"):
        ecm(tmp_path, "--unvalidated")
    assert [path.name for path in tmp_path.glob("cal*")] == ["cal.failed.html"]
    ecm(tmp_path, "--unvalidated", "--tolerance", 0.05)
    assert sorted(path.name for path in tmp_path.glob("cal*")) == ["cal.h5", "cal.html"]
    metadata = malus.Calibration.load(tmp_path / "cal.h5").metadata
    assert 10 * np.log10(metadata["eigenvalue_ratio"]) > -26.2
    assert metadata["calibrated_fraction"] > 0.99


@pytest.mark.parametrize(
    ("name", "words"),
    [("polarizer90", "names no sample"), ("polarizer_180", "the same sample"), ("air", "same")],
)
def test_a_stray_file_is_not_passed_over(tmp_path, name, words):
    save(tmp_path, CLASSIC)
    (tmp_path / f"{name}.tif").touch()
    with pytest.raises(FileError, match=words):
        ecm(tmp_path)


def test_a_sensor_from_stacks_of_frames(tmp_path):
    random, layout = np.random.default_rng(0), [[0, 45], [135, 90]]
    gain = random.normal(1, 0.02, SIZE)
    sweep = {f"polarizer_{angle}": angle for angle in np.arange(8) * 22.5}
    for name, angle in (sweep | {"known_polarizer_70": 70}).items():
        cell = np.cos(np.radians(np.subtract(layout, angle))) ** 2
        frames = DARK + 3e4 * gain * np.tile(cell, (12, 16)) + random.normal(0.5, 10, (5, *SIZE))
        tifffile.imwrite(tmp_path / f"{name}.tif", frames.astype(np.uint16))
    arguments = "calibrate", "sensor", tmp_path, "-o", tmp_path / "cal.h5"
    with pytest.raises(InputError, match="needs a dark"):
        run(*arguments)
    with pytest.raises(InputError, match="layout"):
        run(*arguments, "--dark", DARK)
    with pytest.raises(MalusError, match=r"validation failed.*axis is (-20|160)"):
        run(*arguments, "--dark", DARK, "--layout", "90,135,45,0")  # This fits, 90 degrees off.
    run(*arguments, "--dark", DARK, "--layout", "0,45,135,90")
    sensor = malus.SensorCalibration.load(tmp_path / "cal.h5")
    np.testing.assert_allclose(sensor.gain, gain / gain.mean(), atol=1e-3)
    assert np.abs(oracle.wrapped(sensor.angle - np.tile(layout, (12, 16)))).max() < 0.05
