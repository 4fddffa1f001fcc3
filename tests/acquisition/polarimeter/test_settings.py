import subprocess
import sys

import numpy as np
import pytest
from pydantic import ValidationError

from malus.acquisition.polarimeter.settings import PolarimeterSettings
from tests.support.polarimeters import polarizer, retarder, shipped


def changed(name, path, value):
    """A shipped source with the setting at a dotted path replaced, or removed by None."""
    section = source = shipped(name)["source"]
    *parents, key = [int(part) if part.isdigit() else part for part in path.split(".")]
    for parent in parents:
        section = section[parent]
    section[key] = value
    if value is None:
        del section[key]
    return source


def test_nominal_matrices_agree_with_jones_calculus():
    rng = np.random.default_rng(0)
    for _ in range(10):
        turns, delays = rng.uniform(0, 180, (2, 5)).tolist(), rng.uniform(40, 140, (2, 5)).tolist()
        first, last = rng.uniform(0, 180, 2)
        source = shipped("rotating_grid")["source"]
        for arm, channel, k, step in (("generator", "first", 0, 1), ("analyser", "second", 1, -1)):
            optics = [
                {"type": "polarizer", "angle": str([first, last][k])},
                {"type": "retarder", "angle": channel, "retardance": delays[k]},
            ]
            source[arm] = {"states": {channel: turns[k]}, "optics": optics[::step]}
        A, W = PolarimeterSettings(**source).nominal()
        for n in range(5):
            light = retarder(delays[0][n], turns[0][n]) @ polarizer(first)[:, 0]
            row = polarizer(last)[0] @ retarder(delays[1][n], turns[1][n])
            np.testing.assert_allclose([A[n], W[:, n]], [row, 2 * light], atol=1e-12)


def test_the_oracle_has_the_projects_handedness():
    assert retarder(90, 0)[2, 3] == pytest.approx(1)
    assert polarizer(30)[0, 2] == pytest.approx(np.sin(np.radians(60)) / 2)


def test_without_optics_there_are_no_nominal_matrices():
    source = changed("lc_lcc25", "generator.optics", None)
    del source["analyser"]["optics"]
    assert PolarimeterSettings(**source).nominal() is None


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("rotating_grid", "devices.mounts.settle_ms", None, r"settle_ms\s+Field required"),
        ("rotating_grid", "camera.exposure_us", "auto", "can't have `fps` or"),
        ("rotating_grid", "camera.trigger", "Line0", "left out for stepped"),
        ("rotating_grid", "camera.pixel_format", "Mono12p", "Mono12p is packed"),
        ("rotating_grid", "layout", [[0, 45], [135, 90]], "is for `sensor: dofp`"),
        ("rotating_grid", "generator.optics", None, "for both the generator and the analyser"),
        ("rotating_grid", "generator.optics.1.angle", "frist", "Did you mean 'first'"),
        ("rotating_grid", "generator.optics.1.angle", "nan", "unknown channel 'nan'"),
        ("rotating_grid", "generator.optics.1.angle", [1, "x"], "a number of degrees"),
        ("rotating_grid", "generator.optics.1.angle", [1, 2], "has 2 values, for 4"),
        ("rotating_grid", "generator.optics.1.retardance", 180, "generator's states are too few"),
        ("rotating_grid", "analyser.states.second", [0, 45, 90, 135], "analyser's states are too"),
        ("rotating_grid", "analyser.states.second", list(range(257)), "the limit is 1024"),
        ("rotating_grid", "analyser.states.first", [1, 2, 3, 4], "first must belong to one"),
        ("rotating_grid", "analyser.states.third", [1, 2, 3, 4], "unknown channel 'third'"),
        ("rotating_grid", "devices.mounts.channels.idle", {"address": 5}, "idle must belong"),
        ("rotating_grid", "paired", True, "pairs of states are too few"),
        ("rotating_pairs", "analyser.states.second", [0, 30], "as many states each"),
        ("lc_lcc25", "generator.states.lc1", [1, 2, 3], "differ in length"),
        ("lc_lcc25", "generator.states.lc1", [1, 2, 3, 26], "lc1 can't be set to 26"),
        ("lc_nidaq", "camera.trigger", None, "an input such as Line0"),
        ("lc_nidaq", "camera.exposure_us", None, "needs the camera's `exposure_us`"),
        ("lc_nidaq", "camera.exposure_us", 10_001, "don't fit in `period_ms`, 60"),
        ("lc_nidaq", "devices.board.trigger_line", None, "device board: .*`trigger_line`"),
        ("dofp_retarder", "devices.board.clock", None, "device board: .*`clock` commands"),
        ("dofp_bare", "layout", [[0, 45], [90, 90]], "once each"),
        ("dofp_bare", "sensor", None, "for both the generator and the analyser"),
        ("polarizer", "analyser.optics", None, "the analyser needs its `optics`"),
        ("polarizer", "analyser.states.axis", [0, 90, 180], "too few or too alike"),
    ],
)
def test_mistakes_are_refused_without_hardware(name, path, value, message):
    with pytest.raises(ValidationError, match=message) as caught:
        PolarimeterSettings(**changed(name, path, value))
    assert caught.value.error_count() == 1


@pytest.mark.parametrize(
    ("name", "message"), [("lc_lcc25", "needs one device"), ("rotating_grid", "has no clock")]
)
def test_clocked_sequencing_needs_one_device_with_a_clock(name, message):
    source = changed(name, "sequencing", {"type": "clocked", "period_ms": 500})
    source["camera"]["trigger"] = "Line0"
    with pytest.raises(ValidationError, match=message):
        PolarimeterSettings(**source)


def test_importing_the_settings_loads_no_driver():
    code = (
        "import sys, malus.acquisition.polarimeter.settings\n"
        "print({'harvesters', 'genicam', 'serial', 'nidaqmx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
