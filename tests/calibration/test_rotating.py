import numpy as np
import pytest
from scipy.io import loadmat

import malus
from tests.calibration.bench import SAMPLES, element

STEPS = np.arange(8) * 22.5


def intensities(M, generator, analyser, zeros, retardances, sense=1):
    def one(g, a):
        light = M @ element(g - zeros[0], retardances[0]) @ [1, 1, 0, 0]
        plate = element(sense * (a - zeros[1]), retardances[1])
        return 500 * (element(-sense * zeros[2], leak=0) @ plate @ light)[0]

    return np.vectorize(one)(generator, analyser)


@pytest.mark.parametrize("seed", range(6))
def test_a_simulated_instrument_measures_other_samples(seed):
    rng = np.random.default_rng(seed)
    zeros, retardances = rng.uniform(0, 180, 3), rng.uniform(65, 140, 2)
    paired, sense = seed % 3 == 0, (-1) ** seed
    g, a = (np.arange(36) * 5.0, np.arange(36) * 25.0) if paired else (STEPS, STEPS[:, None])
    air = intensities(np.eye(4), g, a, zeros, retardances, sense)
    fit = malus.fit_rotating_retarders(
        air, g, a, mirror=sense < 0, generator_zero=zeros[0] + rng.uniform(-40, 40)
    )
    found = fit.generator_zero, fit.analyser_zero, fit.polarizer_zero
    np.testing.assert_allclose(found, zeros, atol=1e-5)
    B = intensities(SAMPLES[0], g, a, zeros, retardances, sense)[..., None, None]
    M = fit.calibration(g, a, paired=paired).measure(B, "mueller")["mueller"]
    np.testing.assert_allclose(M[..., 0, 0], SAMPLES[0], atol=1e-5)


def test_the_zeros_of_queau_and_others(data):
    folder = data / "mueller" / "queau_drr"
    mirror = np.load(folder / "mirror_medians.npy")
    theirs = loadmat(folder / "calibration_reflexion.mat")
    polarizer = np.arange(0, 360, 45)[:, None, None]
    fit = malus.fit_rotating_retarders(mirror, STEPS[:, None], STEPS, polarizer, mirror=True)
    for found, name, period in (
        (fit.generator_zero, "alpha_0_g", 90),
        (fit.analyser_zero, "alpha_0_a", 90),
        (fit.polarizer_zero, "theta_0_a", 180),
    ):
        assert abs((found - theirs[name].item() + period / 2) % period - period / 2) < 0.05
    calibration = fit.calibration(STEPS, STEPS, channel=4)
    M = calibration.measure(mirror[4, 0].T[..., None, None], "mueller_normalized")
    diagonal = np.diag(M["mueller_normalized"][..., 0, 0])
    np.testing.assert_allclose(diagonal, [1, 1.032, 1.038, 1.009], atol=0.01)


def test_runs_that_determine_nothing_are_refused():
    g, a = STEPS, STEPS[:, None]
    air = intensities(np.eye(4), g, a, (10, 70, 20), (100, 110))
    noise = np.random.default_rng(0).random(air.shape)
    for match, arguments in {
        "misses the model": (noise, g, a),
        "degenerate": (air[0], g, 0),
        "B has shape": (air[:5], g, a),
        "don't fit together": (air, g, g[:3]),
        "finite": (air * np.nan, g, a),
    }.items():
        with pytest.raises(malus.MalusError, match=match):
            malus.fit_rotating_retarders(*arguments)
