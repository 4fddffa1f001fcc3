"""The procedure against the truth of simulated instruments, on a clock that takes no time."""

import numpy as np
import pytest

from malus.calibration.faults import CalibrationError
from malus.calibration.lc.sweep import Span
from malus.calibration.lc.tuning import STEPS, tune
from tests.support.liquid_crystals import CELLS, Instrument, Meter
from tests.support.polarimeters import SAMPLE, retarder

VOLTS = Span(0, 25)


def tuned(meter, span=VOLTS, guess_s=0.15, order=CELLS, **more):
    arms = [dict.fromkeys(cells, span) for cells in (order[:2], order[2:])]
    return tune(meter, *arms, guess_s, **more)


def assert_true(found, instrument, within=0.02):
    truth = instrument.conditions(found.states)
    np.testing.assert_allclose([found.condition_w, found.condition_a], truth, rtol=within)
    for name, cell in instrument.cells.items():
        needed = cell.settling_s(found.states[name], found.settled_deg)
        assert 0.95 * needed < found.settling_s[name] < 1.25 * needed
    return truth.max()


@pytest.mark.parametrize("seed", range(1000, 1009))
def test_usual_instruments(seed):
    meter, steps = Meter(instrument := Instrument(seed)), []
    span = [VOLTS, Span(0.5004, 7.9996)][seed % 2]
    order = CELLS if seed % 4 else ("lc2", "lc1", "lc4", "lc3")
    found = tuned(meter, span, order=order, on_step=lambda: steps.append(1))
    assert assert_true(found, instrument) < 1.9
    assert (found.settled_deg, len(steps)) == (0.5, STEPS)
    assert span.low <= min(meter.sent) <= max(meter.sent) <= span.high


@pytest.mark.parametrize(
    ("build", "meter", "within"),
    [
        ({"ripple": 0.015}, {"flicker": 0.002}, 0.06),
        ({"slowest_s": 0.4}, {}, 0.02),
        ({"slowest_s": 0.01}, {"frame_s": 0.2}, 0.02),
        ({}, {"jitter_s": 0.02}, 0.02),
        ({"waves": (4, 6)}, {}, 0.02),
        ({"waves": (0.7, 0.9)}, {}, 0.02),
        ({"between": retarder(50, 20)}, {}, 0.02),
        ({}, {"lamp": lambda now: 3000 * (1 - now / 10_000)}, 0.03),
    ],
    ids=["rough", "slow cells", "slow camera", "jitter", "thick", "thin", "window", "fading lamp"],
)
def test_harder_instruments_with_no_guess_of_the_settling_time(build, meter, within):
    instrument = Instrument(1100, **build)
    assert assert_true(tuned(Meter(instrument, **meter), guess_s=0), instrument, within) < 2


def test_with_any_axes_a_proposal_is_true_or_there_is_none():
    proposals = 0
    for seed in range(1200, 1216):
        instrument = Instrument(seed, tuple(np.random.default_rng(seed).uniform(0, 180, 5)))
        try:
            found = tuned(Meter(instrument))
        except CalibrationError:
            continue
        proposals += 1
        assert assert_true(found, instrument, 0.05) < 4.2
    assert 2 <= proposals < 16


@pytest.mark.parametrize(
    ("build", "meter", "message"),
    [
        ({}, {"lamp": lambda now: 0}, "lamp is on"),
        ({}, {"flicker": 0.05}, "on and steady"),
        ({}, {"flicker": 0.008}, "noise hides"),
        ({}, {"lamp": lambda now: 3000 * (1 + 0.2 * np.sin(now))}, "warm up"),
        ({}, {"lamp": lambda now: 3000 * np.exp(-now / 300)}, "has drifted"),
        ({"slowest_s": 10}, {}, "not steady 5 s after"),
        ({"layout": (27, 72, 45, 0, 0)}, {}, "lc4 doesn't change|check that the other cells"),
        ({"layout": (45, 48, 0, 45, 0)}, {}, "45 degrees"),
        ({"waves": (0.15, 0.2)}, {}, "quarter of a wave"),
        ({"between": SAMPLE}, {}, "any sample"),
        ({"between": np.diag([1, 0.5, 0.5, 0.5])}, {}, "only 50% polarized"),
    ],
)
def test_refusals(build, meter, message):
    with pytest.raises(CalibrationError, match=message):
        tuned(Meter(Instrument(1300, **build), **meter))


def test_a_dead_cell_is_named_and_channels_in_the_wrong_arm_are_refused():
    instrument = Instrument(1301)
    with pytest.raises(CalibrationError, match="right arm"):
        tuned(Meter(instrument), order=("lc1", "lc3", "lc2", "lc4"))
    instrument.cells["lc3"].full = 0
    with pytest.raises(CalibrationError, match="lc3 doesn't change the light"):
        tuned(Meter(instrument))


def test_a_converter_gets_whole_counts():
    class Converter(Meter):
        def set(self, state):
            assert all(value.is_integer() for value in state.values())
            super().set({name: value / 409.5 for name, value in state.items()})

    found = tuned(Converter(instrument := Instrument(1302)), Span(0, 4095))
    volts = {name: np.divide(counts, 409.5) for name, counts in found.states.items()}
    assert instrument.conditions(volts).max() < 1.9
