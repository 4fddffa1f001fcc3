import json
import pickle

import cv2
import h5py
import numpy as np
import pytest

import malus
from tests.support import oracle

SIZE = (12, 37)


def measurement(seed=0, na=4, ng=4, per_pixel=True):
    random = np.random.default_rng(seed)
    A, W = oracle.polarimeter(random, na, ng, SIZE if per_pixel else ())
    M = oracle.random_mueller(random, SIZE)
    return A, M, W, oracle.intensities(A, M, W)


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize(("na", "ng"), [(4, 4), (6, 4), (5, 7)])
def test_a_grid_gives_the_least_squares_matrix(backend, na, ng, per_pixel):
    A, _, W, B = measurement(1, na, ng, per_pixel)
    B += 0.01 * np.random.default_rng(2).normal(size=B.shape)
    M = oracle.image(
        np.linalg.pinv(oracle.stack(A)) @ oracle.stack(B) @ np.linalg.pinv(oracle.stack(W))
    )
    maps = backend(
        malus.Calibration(A, W).measure, B, ("mueller", "depolarization", "linear_retardance")
    )
    oracle.assert_maps_close(maps, oracle.decompose(M), fraction=2e-5)


def test_one_matrix_may_be_global():
    A, M, _, _ = measurement(3)
    W = measurement(4, per_pixel=False)[2]
    found = malus.Calibration(A, W).measure(oracle.intensities(A, M, W), "mueller")["mueller"]
    np.testing.assert_allclose(found, M, atol=1e-5)


@pytest.mark.parametrize("n", [30, 101])
@pytest.mark.parametrize("per_pixel", [False, True])
def test_pairs(backend, per_pixel, n):
    A, M, W, grid = measurement(5, n, n, per_pixel)
    dark = np.random.default_rng(0).uniform(size=(n, *SIZE))
    B = np.einsum("kkyx->kyx", grid) + dark
    B[7, 2, 3], M[..., 2, 3] = 99, np.nan
    found = backend(malus.Calibration.paired(A, W).measure, B, "mueller", dark=dark, saturation=50)
    np.testing.assert_allclose(found["mueller"], M, atol=2e-5)


def test_dark_frames_saturation_and_unmeasured_pixels(backend):
    A, M, W, B = measurement(6)
    dark = np.random.default_rng(7).uniform(2000, 3000, B.shape)
    raw = np.rint(1e4 * B + dark).astype(np.uint16)
    raw[2, 1, 5, 20] = 65535
    A[1, 1, 0, 0], A[:, :, 3, 3], W[:, 0, 4, 4] = np.nan, 0, W[:, 1, 4, 4]
    names, count = (
        ("mueller", "intensity", "fast_axis", "saturated"),
        backend.send(np.zeros(1, "i4")),
    )
    maps = backend(malus.Calibration(A, W).measure, raw, names, dark=dark, count=count)
    assert np.argwhere(maps["saturated"]).tolist() == [[5, 20]]
    assert backend.fetch(count)[0] == 1
    assert np.isfinite(maps["intensity"][5, 20])
    M[..., [5, 0, 3, 4], [20, 0, 3, 4]] = np.nan
    np.testing.assert_allclose(maps["mueller"], 1e4 * M, atol=3)
    np.testing.assert_array_equal(np.isnan(maps["fast_axis"]), np.isnan(M[0, 0]))


def test_one_dark_frame_serves_every_state(backend):
    A, M, W, B = measurement(8, per_pixel=False)
    dark = np.random.default_rng(9).uniform(size=SIZE)
    found = backend(malus.Calibration(A, W).measure, B + dark, "mueller", dark=dark)["mueller"]
    np.testing.assert_allclose(found, M, atol=1e-5)


@pytest.mark.parametrize("binning", [1, 2, 3])
def test_averaging_and_binning_work_on_intensities(backend, binning):
    A, _, W, B = measurement(10)
    random, dark = np.random.default_rng(11), np.full(SIZE, 0.25)
    frames = B + dark + 0.02 * random.normal(size=(3, *B.shape))
    frames[1, 3, 3, 7, 7] = 99

    def binned(planes):
        h, w = (n // binning for n in SIZE)
        return (
            planes[..., : h * binning, : w * binning]
            .reshape(4, 4, h, binning, w, binning)
            .mean((3, 5))
        )

    a, b, w = (oracle.stack(binned(m)) for m in (A, frames.mean(0) - dark, W))
    expected = oracle.image(np.linalg.inv(a) @ b @ np.linalg.inv(w))
    expected[..., 7 // binning, 7 // binning] = np.nan
    measure = malus.Calibration(A, W).measure
    found = backend(measure, frames, "mueller", dark=dark, saturation=50, binning=binning)
    np.testing.assert_allclose(found["mueller"], expected, atol=1e-5)


def test_a_linear_analyser_measures_three_rows(backend):
    _, M, W, _ = measurement(12)
    A = oracle.diattenuator(1, np.array([0, 45, 90, 135]))[:, 0] / 2
    with pytest.raises(malus.MalusError, match=r"A\[:, :3\]"):
        malus.Calibration(A, W)
    calibration, B = malus.Calibration(A[:, :3], W), oracle.intensities(A, M, W)
    maps = backend(calibration.measure, B, ("mueller", "diattenuation"))
    expected = oracle.decompose(M)
    expected["mueller"][3] = np.nan
    oracle.assert_maps_close(maps, expected)
    oracle.assert_maps_close(backend(malus.rotate, maps, 0), expected)
    rest = backend(
        malus.decompose, maps["mueller"], ("depolarization", "polarizance", "entropy", "retarder")
    )
    assert all(np.isnan(values).all() for values in rest.values())
    with pytest.raises(malus.MalusError, match="depolarization can't be measured"):
        calibration.measure(B, "depolarization")


def test_the_tolerance_follows_the_noise():
    A, _, W, _ = measurement(13, per_pixel=False)
    random = np.random.default_rng(14)
    plate = oracle.retarder(90, 30)[..., None, None] + 0.01 * random.normal(size=(4, 4, 50, 50))
    B = oracle.intensities(A, plate, W)
    assert malus.Calibration(A, W).measure(B, "admissible")["admissible"].mean() < 0.01
    assert malus.Calibration(A, W, noise=0.01).measure(B, "admissible")["admissible"].mean() > 0.999


@pytest.mark.parametrize("paired", [False, True])
def test_a_saved_calibration_comes_back_whole(tmp_path, paired):
    A, _, W, _ = measurement(15, 20, 20)
    make = malus.Calibration.paired if paired else malus.Calibration
    calibration = make(A, W, noise=0.004, metadata={"serial": "µ-7", "wavelength_nm": 550})
    calibration.save(path := tmp_path / "é.h5")
    for copy in (malus.Calibration.load(str(path)), pickle.loads(pickle.dumps(calibration))):
        np.testing.assert_array_equal(copy.A, A)
        np.testing.assert_array_equal(copy.W, W)
        assert (copy.hash, copy.is_paired, copy.noise) == (calibration.hash, paired, 0.004)
        assert copy.metadata == {"serial": "µ-7", "wavelength_nm": 550}
    assert make(A + 1e-9, W).hash != calibration.hash
    with pytest.raises(malus.MalusError, match="exists"):
        calibration.save(path)


def test_bad_calibration_files_are_named(tmp_path):
    A, _, W, _ = measurement(16)
    malus.Calibration(A, W).save(good := tmp_path / "good.h5")
    content = bytearray(good.read_bytes())
    (tmp_path / "cut.h5").write_bytes(content[:-9000])
    content[len(content) // 2] ^= 0xFF
    (tmp_path / "flipped.h5").write_bytes(content)
    h5py.File(tmp_path / "foreign.h5", "w").close()
    with h5py.File(good, "r+") as file:
        file.attrs["version"] = 99
    for name in ("cut.h5", "flipped.h5", "foreign.h5", "good.h5", "absent.h5"):
        with pytest.raises(malus.MalusError, match=name):
            malus.Calibration.load(tmp_path / name)


def test_mistakes_are_named():
    A, _, W, B = measurement(17)
    calibration = malus.Calibration(A, W)
    for call, message in [
        (lambda: malus.Calibration(oracle.stack(A), W), r"np.moveaxis\(A"),
        (lambda: malus.Calibration(A[:3], W), "too few"),
        (lambda: malus.Calibration(A, np.ones((4, 4))), "W can't be inverted"),
        (lambda: malus.Calibration(A, W[..., 1:]), "but W has"),
        (lambda: malus.Calibration.paired(A, W), "too few"),
        (lambda: malus.Calibration(np.ones((99, 4)), np.ones((4, 99))), "limit"),
        (lambda: calibration.measure(oracle.stack(B)), r"np.moveaxis\(B"),
        (lambda: calibration.measure(B[..., 1:]), "but the calibration has"),
        (lambda: calibration.measure(B.reshape(16, *SIZE)), "reshape"),
        (lambda: calibration.measure(B, binning=0), "binning"),
        (lambda: calibration.measure(B, "dolp"), "unknown output"),
    ]:
        with pytest.raises(malus.MalusError, match=message):
            call()


def test_the_labs_own_maps_of_a_real_scan(backend, data):
    scan = data / "mueller" / "horao_scan"
    B, dark = (
        oracle.image(np.fromfile(scan / f"550_{name}.cod", "<f4").reshape(128, 128, 4, 4).mT)
        for name in ("Intensite", "Bruit")
    )
    matrices = json.loads((scan / "mean_AW_550.json").read_text())
    with np.load(scan / "libmpMuelMat_output.npz") as file:
        lab = {
            "linear_retardance": file["linR"],
            "retardance": file["totR"],
            "slow_axis": file["oriRfull"],
        }
        lab["circular_retardance"], diattenuation, depolarization = (
            -file["cirR"],
            file["totD"],
            file["totP"],
        )
    names = [*lab, "diattenuation", "depolarization", "negative_determinant"]
    maps = backend(malus.Calibration(matrices["A"], matrices["W"]).measure, B, names, dark=dark)
    for name, expected in lab.items():
        assert (
            oracle.wrapped(maps[name] - expected, 180 if "axis" in name else 360) < 0.05
        ).mean() >= 0.995
    np.testing.assert_allclose(maps["diattenuation"], diattenuation, atol=1e-4)
    positive = ~maps["negative_determinant"]
    np.testing.assert_allclose(
        maps["depolarization"][positive], depolarization[positive], atol=1e-4
    )


def test_a_real_dual_rotating_retarder_of_64_states(backend, data):
    angles, folder = np.arange(8) * 22.5, data / "mueller" / "queau_drr" / "smileys_630"
    labels = [int(angle + 0.5) for angle in angles]
    B = np.array([[cv2.imread(str(folder / f"{g}_{a}.png"), -1) for g in labels] for a in labels])

    def states(d, sign):
        c, s, d = np.cos(np.radians(2 * angles)), np.sin(np.radians(2 * angles)), np.radians(d)
        return np.array(
            [c * 0 + 1, 1 - (1 - np.cos(d)) * s * s, (1 - np.cos(d)) * c * s, sign * np.sin(d) * s]
        )

    calibration = malus.Calibration(states(72.30, 1).T, states(72.35, -1))
    m = backend(calibration.measure, B, "mueller_normalized", saturation=np.inf)[
        "mueller_normalized"
    ]
    diagonal = np.nanmedian(np.einsum("iiyx->iyx", m), axis=(1, 2))
    np.testing.assert_allclose(diagonal, [1, 0.1505, -0.1297, -0.0570], atol=2e-4)


def test_only_matrices_that_could_still_change_are_copied():
    A, W = np.eye(4), np.eye(4)
    (view := W[:]).flags.writeable = False
    calibration = malus.Calibration(A, view)
    A[:], W[:] = 2, 2
    np.testing.assert_array_equal([calibration.A, calibration.W], [np.eye(4)] * 2)
    assert malus.Calibration(calibration.A, calibration.W).A is calibration.A
