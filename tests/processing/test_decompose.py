import json

import numpy as np
import pytest

import malus
from malus.optics.outputs import MUELLER
from tests.support import oracle

ALL = [name for name in MUELLER if name != "saturated"]
RETARDER = (
    "retarder",
    "retardance",
    "linear_retardance",
    "circular_retardance",
    "fast_axis",
    "slow_axis",
)
NAN = np.nan


def at_one_pixel(backend, matrix, names=ALL, **keywords):
    picture = np.repeat(np.asarray(matrix, np.float32)[..., None, None], 16, axis=3)
    return {
        n: m[..., 0, 0] for n, m in backend(malus.decompose, picture, names, **keywords).items()
    }


def test_the_oracle_has_the_stated_conventions():
    assert oracle.retarder(30, 0)[2, 3] == pytest.approx(0.5)
    assert oracle.rotator(15)[2, 1] == pytest.approx(0.5)
    assert oracle.diattenuator(1, 45)[0, 2] == pytest.approx(1)


@pytest.mark.parametrize("retardance", [(0.1, 0.2), (0.2, 178), (178, 179)])
@pytest.mark.parametrize("depolarization", [(0, 0), (0, 0.96), (0.96, 0.97)])
def test_every_output_of_physical_matrices(backend, retardance, depolarization):
    M = oracle.random_mueller(
        np.random.default_rng(1), (40, 51), depolarization, retardance
    ).astype("f4")
    oracle.assert_maps_close(backend(malus.decompose, M, ALL), oracle.decompose(M))


@pytest.mark.parametrize("sigma", [0.003, 0.1])
def test_noisy_matrices_with_negative_determinants(backend, sigma):
    random = np.random.default_rng(2)
    M = oracle.random_mueller(random, (100, 101), (0, 1))
    M[1:] += sigma * random.normal(size=M[1:].shape)
    M = M.astype(np.float32)
    expected, maps = oracle.decompose(M), backend(malus.decompose, M, ALL)
    assert expected["negative_determinant"].sum() > 10
    assert 0 < expected["admissible"].mean() < 1
    clear = (expected["gap"] > 3e-3) & (np.abs(expected["min_eigenvalue"] + 1e-5) > 1e-6)
    assert clear.mean() > 0.98
    oracle.assert_maps_close(maps, expected, clear)
    oracle.assert_maps_close({"depolarization": maps["depolarization"]}, expected)


def test_any_mix_of_singular_values():
    random, size = np.random.default_rng(3), (300, 400)
    values = random.choice([1, 1, 0.999, 0.5, 0.499, 0.03, 1e-3, 1e-5, 0], (*size, 3))
    values = values * random.choice([-1, 1], values.shape)
    u, v = (np.linalg.qr(random.normal(size=(*size, 3, 3)))[0] for _ in range(2))
    M = np.zeros((*size, 4, 4)) + np.eye(4)
    M[..., 1:, 1:] = u * values[..., None, :] @ v
    M = oracle.image(M).astype(np.float32)
    expected, maps = oracle.decompose(M), malus.decompose(M, ("depolarization", "retarder"))
    oracle.assert_maps_close({"depolarization": maps.pop("depolarization")}, expected)
    oracle.assert_maps_close(maps, expected, expected["gap"] > 0.02)
    error = np.abs(maps["retarder"] - expected["retarder"]).max((0, 1))
    assert not (error > 0.05).any(), "an ill-conditioned retarder must be near, or NaN"
    assert np.isnan(error[expected["gap"] < 1e-6]).all()


def test_the_factors_multiply_back(backend):
    M = oracle.random_mueller(np.random.default_rng(4), (9, 33))
    names = ("depolarizer", "retarder", "diattenuator")
    factors = backend(malus.decompose, M, names)
    np.testing.assert_allclose(oracle.intensities(*factors.values()), M, atol=1e-5)


NO_RETARDER = dict.fromkeys(RETARDER, NAN)
PURE = {"depolarization": 0, "depolarization_index": 1, "entropy": 0, "admissible": True}
PURE |= {"eigenvalues": [1, 0, 0, 0], "negative_determinant": False}
PLAIN = {"diattenuation": 0, "polarizance": 0, "diattenuation_axis": NAN}
NO_PHASE = {"retardance": 0, "linear_retardance": 0, "circular_retardance": 0, "fast_axis": NAN}
NOTHING = {name: NAN for name in ALL if name not in ("mueller", "intensity")}
NOTHING |= {"admissible": False, "negative_determinant": False}


def with_element(value):
    matrix = np.eye(4)
    matrix[2, 3] = value
    return matrix


IDEAL = {
    "identity": (np.eye(4), PURE | PLAIN | NO_PHASE),
    "quarter wave": (
        oracle.retarder(90, 30),
        PURE | PLAIN | {"retardance": 90, "fast_axis": 30, "slow_axis": 120},
    ),
    "half wave": (
        oracle.retarder(180, 20),
        PURE
        | NO_RETARDER
        | {"retardance": 180, "linear_retardance": 180, "retarder": oracle.retarder(180, 20)},
    ),
    "rotator": (
        oracle.rotator(10),
        PURE | NO_PHASE | {"retardance": 20, "circular_retardance": -20},
    ),
    "polarizer": (
        oracle.diattenuator(1, 33) / 2,
        PURE | NO_RETARDER | {"diattenuation": 1, "diattenuation_axis": 33},
    ),
    "ideal depolarizer": (
        np.diag([2.0, 0, 0, 0]),
        PLAIN
        | NO_RETARDER
        | {
            "depolarization": 1,
            "entropy": 1,
            "depolarization_index": 0,
            "admissible": True,
            "depolarizer": np.diag([1, 0, 0, 0]),
        },
    ),
    "partial depolarizer": (
        np.diag([1, 0.5, 0.5, 0.2]),
        PLAIN | NO_PHASE | {"depolarization": 0.6},
    ),
    "rank one": (np.diag([1, 0.9, 0, 0]), NO_RETARDER | {"depolarization": 0.7}),
    "reflection": (
        np.diag([1, 0.3, 0.2, -0.1]),
        NO_PHASE | {"negative_determinant": True, "depolarization": 0.8},
    ),
    "zeros": (np.zeros((4, 4)), NOTHING | {"intensity": 0}),
    "negative": (-np.eye(4), NOTHING | {"intensity": -1}),
    "one NaN": (with_element(NAN), NOTHING | {"intensity": 1, "mueller": NAN}),
    "one infinity": (with_element(np.inf), NOTHING | {"mueller": NAN}),
}


@pytest.mark.parametrize("case", IDEAL)
def test_ideal_elements(backend, case):
    matrix, expected = IDEAL[case]
    maps = at_one_pixel(backend, matrix)
    oracle.assert_maps_close(
        {name: maps[name] for name in expected}, expected, degrees=1e-3, fraction=2e-5
    )


def test_rounding_rejects_no_ideal_element():
    random = np.random.default_rng(5)
    angles = random.uniform(0, 180, (3, 50, 100))
    plates = oracle.retarder(angles[0], angles[1])
    assert malus.decompose(oracle.image(plates), "admissible")["admissible"].all()
    maps = malus.decompose(oracle.image(plates @ oracle.diattenuator(1, angles[2])), ALL)
    assert maps["admissible"].all()
    assert np.isnan(maps["retardance"]).all()


def test_the_tolerance_of_admissibility(backend):
    matrix = np.diag([1, 1, 1, 1.04])  # Its smallest eigenvalue is -0.01.
    assert not at_one_pixel(backend, matrix, "admissible", tolerance=0.0099)["admissible"]
    assert at_one_pixel(backend, matrix, "admissible", tolerance=0.0101)["admissible"]


def test_the_cloude_filter_makes_noisy_matrices_admissible(backend):
    random = np.random.default_rng(6)
    M = oracle.random_mueller(random, (20, 40), (0, 0)) + 0.01 * random.normal(size=(4, 4, 20, 40))
    assert oracle.decompose(M)["admissible"].mean() < 0.1
    names = ("admissible", "depolarization", "linear_retardance")
    maps = backend(malus.decompose, M, names, cloude_filter=True)
    assert maps["admissible"].all()
    oracle.assert_maps_close(maps, oracle.decompose(oracle.decompose(M)["mueller_filtered"]))


def test_matrix_axes_last_are_refused_and_work_once_moved():
    M = oracle.random_mueller(np.random.default_rng(7), (30, 70))
    last = np.ascontiguousarray(oracle.stack(M))
    with pytest.raises(malus.MalusError, match=r"np.moveaxis\(M, \(2, 3\), \(0, 1\)\)"):
        malus.decompose(last)
    np.testing.assert_equal(malus.decompose(np.moveaxis(last, (2, 3), (0, 1))), malus.decompose(M))


def test_published_matrices(backend, data):
    vectors = json.loads((data / "mueller" / "published_vectors.json").read_text())["vectors"]
    assert len(vectors) == 5
    for vector in vectors:
        computed, published = vector["computed_here_not_published"], vector["published"] or {}
        lab = computed["libmpMuelMat"]
        expected = {
            "diattenuation": lab["totD"],
            "depolarization": lab["totP"],
            "retardance": lab["totR"],
            "linear_retardance": lab["linR"],
            "circular_retardance": -lab["cirR"],
            "slow_axis": lab["oriRfull"],
            "eigenvalues": np.array(computed["coherency_eigenvalues"][::-1]),
        } | {
            name: np.array(published[name])
            for name in ("retarder", "depolarizer")
            if name in published
        }
        maps = at_one_pixel(backend, vector["M"])
        oracle.assert_maps_close(
            {n: maps[n] for n in expected}, expected, degrees=1e-3, fraction=1e-5
        )


def test_a_wafer_is_rarely_admissible_until_filtered(data):
    rows = np.loadtxt(data / "mueller" / "wafer" / "Wafer_MM_70.txt", comments=";")
    M = rows[:, 1:].T.reshape(4, 4, 1, -1)
    assert malus.decompose(M, "admissible", tolerance=0)["admissible"].mean() == pytest.approx(
        0.026, abs=5e-4
    )
    assert malus.decompose(M, "admissible", cloude_filter=True)["admissible"].all()
