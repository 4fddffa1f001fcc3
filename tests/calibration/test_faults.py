"""A faulty calibration is refused, with its cause."""

from dataclasses import replace

import numpy as np
import pytest

import malus
from tests.calibration.bench import CLASSIC, SIX, Bench, element

SIZE = (32, 40)


def calibrate(frames, references, **options):
    references = [replace(r, B=B) for r, B in zip(references, frames[1:], strict=True)]
    return malus.ecm(frames[0], references, **options)


def measured(seed, design=CLASSIC, snr=100, **build):
    bench = Bench(seed, SIZE, **build)
    air, references = bench.run(design, snr, shot=seed % 2, leak=1e-3)
    return bench, np.array([air, *(r.B for r in references)]), references


def refusal(match, frames, references, **options):
    with pytest.raises(malus.CalibrationError, match=match) as caught:
        calibrate(frames, references, **options)
    return caught.value


@pytest.mark.parametrize(("seed", "snr"), [(30, None), (31, 100), (32, 100), (33, 40)])
def test_one_per_cent_of_dark_or_flicker(seed, snr):
    bench, frames, references = measured(seed, snr=snr)
    error = refusal(r"offset of (0\.9|1\.0).* not subtracted", frames + 10, references)
    assert error.cause == "dark"
    assert error.calibration.report.misfit > 0
    assert refusal("subtracted twice", frames - 10, references).cause == "dark"
    assert bench.error(calibrate(frames + 10, references, dark=10)) < (0.2 / snr if snr else 1e-5)

    flickering = frames * bench.rng.normal(1, 0.01, (4, 4, 4, 1, 1))
    assert refusal("flickers", flickering, references).cause == "flicker"
    report = calibrate(flickering, references, tolerance=0.02).report
    assert report.calibrated_fraction > 0.99
    assert 0.003 < report.misfit < 0.02
    if snr != 40:
        assert report.eigenvalue_ratio > 1.2 * report.expected_ratio


@pytest.mark.parametrize(
    ("design", "i", "j", "match"),
    [
        (
            CLASSIC,
            0,
            1,
            "air looks like a polarizer: was it swapped with reference 1 .*degrees.\\?",
        ),
        (CLASSIC, 0, 3, "air and reference 3 .* swapped"),
        (CLASSIC, 2, 3, "reference 2 .* looks like a retarder.*reference 3 .* like a polarizer"),
        (SIX, 2, 4, "reference 2 .* and reference 4 .* swapped"),
        (SIX, 3, 6, "swapped"),
    ],
)
def test_swapped_files(design, i, j, match):
    _, frames, references = measured(34, design)
    frames[[i, j]] = frames[[j, i]]
    assert refusal(match, frames, references).cause == "swapped"


@pytest.mark.parametrize(("i", "j"), [(1, 2), (0, 3)])
def test_a_repeated_file(i, j):
    _, frames, references = measured(35)
    frames[j] = frames[i]
    assert refusal(f"reference {j} .* measure the same", frames, references).cause == "reference"


@pytest.mark.parametrize(
    ("design", "analyser", "match"),
    [
        ([*CLASSIC[:2], ("retarder", 45)], 4, "never near 0 or 45"),
        ([*CLASSIC[:2], ("retarder", 0)], 4, "never near 0 or 45"),
        ([*CLASSIC[:2], ("retarder", 30, "generator", 180)], 4, "of 180"),
        ([*CLASSIC[:2], ("polarizer", 45)], 4, "quarter-wave"),
        ([(*entry, "both", 90) for entry in CLASSIC], 4, "eighth-wave"),
        (CLASSIC, "bare", "bare DoFP"),
    ],
)
def test_degenerate_references(design, analyser, match):
    _, frames, references = measured(36, design, analyser=analyser)
    assert refusal(match, frames, references).cause == "degenerate"


@pytest.mark.parametrize("seed", range(37, 41))
def test_a_retarder_that_is_really_at_45_degrees(seed):
    bench, frames, references = measured(seed)
    frames[3] = bench.measure(element(45, 90), 100)
    assert refusal("as measured", frames, references).cause == "degenerate"


def test_the_wrong_wave_plate():
    bench, frames, references = measured(41)
    frames[3] = bench.measure(element(30, 150), 100)
    assert refusal("retardance of 150, not 90", frames, references).cause == "reference"


def test_an_uneven_reference():
    bench, frames, references = measured(42)
    frames[3] *= 1 + 0.1 * bench.x
    assert refusal("uneven", frames, references).cause == "misfit"


def test_no_light_or_too_much():
    bench, frames, references = measured(43)
    assert refusal("no pixel", 0 * frames, references).cause == "signal"
    assert refusal("no pixel", np.nan * frames, references).cause == "signal"
    assert refusal("saturated", frames, references, saturation=100).cause == "saturation"
    assert refusal("saturated at 1100", np.minimum(frames, 1100), references).cause == "saturation"
    frames[2] = bench.measure(np.zeros((4, 4)), 100)
    assert refusal("reference 2 .* is dark", frames, references).cause == "signal"


def test_a_generator_with_no_circular_state():
    bench = Bench(44, SIZE)
    bench.W[3] = 0
    with pytest.raises(malus.CalibrationError, match="generator's states are too alike"):
        malus.ecm(*bench.run(snr=100))


@pytest.mark.parametrize("seed", range(8))
def test_nonsense_is_refused(seed):
    rng = np.random.default_rng(seed)
    frames = rng.random((4, 4, 4, 1, 1)) ** 3 + rng.random((4, 4, 4, 6, 6)) * 10.0 ** -(seed % 4)
    assert refusal(".", frames, measured(45)[2]).cause


def test_mistaken_arguments():
    air, references = Bench(46, (40, 40)).run()
    wide = np.ones((40, 40))
    moved = np.moveaxis(air, (0, 1), (2, 3))
    for match, call in {
        "np.moveaxis": lambda: malus.ecm(moved, references),
        r"not \(na, ng, H, W\)": lambda: malus.ecm(air[0], references),
        "at least 3 analyser": lambda: malus.ecm(air[:2], references),
        "reference 1 .* has shape": lambda: malus.ecm(air[..., :5], references),
        "list of malus.Polarizer": lambda: malus.ecm(air, [air]),
        "include a polarizer": lambda: malus.ecm(air, []),
        "the limit is 2048": lambda: malus.ecm(wide, [malus.Polarizer(wide, 0)]),
        "the limit is 32": lambda: malus.ecm(air, references * 11),
        "dark is": lambda: malus.ecm(air, references, dark=np.zeros((3, 3))),
        "tolerance": lambda: malus.ecm(air, references, tolerance=-1),
        "finite": lambda: malus.Retarder(air, 30, np.nan),
        "Did you mean 'analyser'": lambda: malus.Polarizer(air, 0, arm="analyzer"),
    }.items():
        with pytest.raises(malus.MalusError, match=match):
            call()
