"""The procedure: sweep each cell, choose the states, check them, and time the changes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from malus.calibration.faults import CalibrationError
from malus.calibration.lc.geometry import Optics, best_four, condition, factorise
from malus.calibration.lc.photometer import Photometer
from malus.calibration.lc.session import SIGMAS, Session
from malus.calibration.lc.settling import settling_time
from malus.calibration.lc.sweep import Curve, Span
from malus.calibration.references import Floats

MAX_CONDITION = 4.0
MAX_MISFIT = 0.06
"""The RMS difference between the light and ideal optics, over half its swing."""
MIN_POLARIZATION = 0.7
"""Of both arms together."""
SETTLED_DEG, ROUGHLY_SETTLED_DEG = 0.5, 3.0
"""How near a cell's retardance has to be to its last value; and the most that noise may force."""
STEPS = 10
_COST_OF_A_WAVE = 0.3
"""In condition number. Higher voltages settle sooner, and drift less with temperature."""


@dataclass(frozen=True)
class Tuning:
    states: dict[str, list[float]]
    """Each cell's value in the four states of its arm."""
    condition_w: float
    condition_a: float
    misfit: float
    """Between the light in these states and its prediction, as for MAX_MISFIT."""
    settling_s: dict[str, float]
    """Of each cell's slowest change between its states."""
    settled_deg: float


def tune(
    meter: Photometer,
    generator: Mapping[str, Span],
    analyser: Mapping[str, Span],
    guess_s: float,
    on_step: Callable[[], None] = lambda: None,
) -> Tuning:
    """Each arm has two cells, in any order. `on_step` is called STEPS times."""
    session, cells = Session(meter, {**analyser, **generator}, guess_s), [*analyser, *generator]
    on_step()
    curves = []
    for cell in cells:
        curves.append(session.sweep(cell))
        on_step()
    optics = _measure_optics(session, cells, curves)
    on_step()

    places: list[Floats] = []
    conditions, chosen = [], []
    for name, vectors, pair in (
        ("analyser", optics.a, curves[:2]),
        ("generator", optics.w, curves[2:]),
    ):
        waves = np.add.outer(*(curve.retardance for curve in pair)) / (2 * np.pi)
        chosen.append(four := best_four(vectors, _COST_OF_A_WAVE * waves.ravel()))
        places += np.unravel_index(four, waves.shape)
        conditions.append(_condition(name, vectors[four], optics))
    states = {
        cell: curve.values[place].tolist()
        for cell, curve, place in zip(cells, curves, places, strict=True)
    }
    measured = [
        session.light({cell: states[cell][a if cell in analyser else g] for cell in cells})
        for a, g in np.ndindex(4, 4)
    ]
    misfit = _misfit(np.reshape(measured, (4, 4)), optics, *chosen)

    times, tolerances = {}, []
    for index, cell in enumerate(cells):
        times[cell], degrees = _time_cell(session, optics, cells, curves, index, places[index])
        tolerances.append(degrees)
        on_step()
    return Tuning(states, conditions[1], conditions[0], misfit, times, max(tolerances))


def _measure_optics(session: Session, cells: Sequence[str], curves: Sequence[Curve]) -> Optics:
    """For every pair of values in each arm.

    The light is linear in each cell's (1, cos, sin) of retardance, so three of its values will do.
    """
    places, weights = [], []
    for _, retardance in curves:
        wanted = np.linspace(0, min(retardance[-1], 4 * np.pi / 3), 3)
        distances: Floats = retardance - wanted[:, None]
        places.append(three := np.abs(distances).argmin(axis=1))
        terms = np.column_stack([np.ones(len(retardance)), np.cos(retardance), np.sin(retardance)])
        weights.append(terms @ np.linalg.pinv(terms[three]))
    grid = itertools.product(*(c.values[p].tolist() for c, p in zip(curves, places, strict=True)))
    light = np.reshape([session.light(dict(zip(cells, v, strict=True))) for v in grid], (9, 9))
    optics = factorise(np.kron(*weights[:2]) @ light, np.kron(*weights[2:]))
    if optics is None:
        raise CalibrationError(
            "the states of an arm hardly leave one circle on the Poincaré sphere. Check that its "
            "two cells' axes are about 45 degrees apart, and that the beam is clear",
            "states",
        )
    analyser, generator = (
        np.add.outer(places[k] * len(curves[k + 1].values), places[k + 1]).ravel() for k in (0, 2)
    )
    _misfit(light, optics, analyser, generator)
    if optics.contrast < MIN_POLARIZATION * optics.mean:
        raise CalibrationError(
            f"the light is only {optics.contrast / optics.mean:.0%} polarized. Take out any sample "
            "or diffuser between the arms, keep stray light out, and use light of one colour",
            "signal",
        )
    return optics


def _misfit(measured: Floats, optics: Optics, analyser: Floats, generator: Floats) -> float:
    error = measured - optics.light(analyser, generator)
    if not (misfit := float(np.sqrt(np.mean(error**2)) / optics.contrast)) <= MAX_MISFIT:
        raise CalibrationError(
            f"the light is {misfit:.0%} off what a polarizer and two retarders in each arm give. "
            "Take any sample out of the beam, let the lamp and the cells warm up, and check that "
            "each channel is under the right arm and each arm's axes are about 45 degrees apart"
        )
    return misfit


def _condition(arm: str, states: Floats, optics: Optics) -> float:
    """Air can't tell which arm depolarizes, so each gets an equal share."""
    found = float(condition(states * np.sqrt(optics.contrast / max(optics.mean, optics.contrast))))
    if not found <= MAX_CONDITION:
        raise CalibrationError(
            f"the {arm}'s best states have a condition number of {found:.1f}, above "
            f"{MAX_CONDITION:g}. Widen the range, or turn its cells: the one beside the polarizer "
            "to 27 to 45 degrees from it, and the other 45 degrees further",
            "states",
        )
    return found


def _time_cell(
    session: Session,
    optics: Optics,
    cells: Sequence[str],
    curves: Sequence[Curve],
    index: int,
    places: Floats,
) -> tuple[float, float]:
    """Its slowest change between these places on its curve, and to within how many degrees.

    A discarded cycle can end in any state, so the changes are not only those of the cycle.
    """
    values = curves[index].values
    slowest, degrees = 0.0, SETTLED_DEG
    for place in np.unique(places)[::-1]:
        others, slope = _steepest(optics, curves, index, place)
        within = max(SETTLED_DEG, np.degrees(SIGMAS * session.noise / slope))
        if (degrees := max(degrees, within)) > ROUGHLY_SETTLED_DEG:
            raise CalibrationError(
                f"the light's noise hides {degrees:.1f} degrees of {cells[index]}'s retardance, "
                "too much to time it. Use more light, or a steadier lamp",
                "flicker",
            )
        end = {c: float(k.values[p]) for c, k, p in zip(cells, curves, others, strict=True)}
        for start in sorted({places.min(), places.max()} - {place}):
            slowest = settling_time(
                session.meter, end | {cells[index]: float(values[start])}, end,
                tolerance=slope * np.radians(within), hold_s=2 * max(session.wait_s, slowest),
                at_least_s=slowest,
            )  # fmt: skip
    return slowest, float(degrees)


def _steepest(
    optics: Optics, curves: Sequence[Curve], index: int, place: int
) -> tuple[Sequence[int], float]:
    """The place of each cell that shows a change of this one best, and the counts per radian."""
    shapes = [(len(curves[k].values), len(curves[k + 1].values)) for k in (0, 2)]
    arm, axis = divmod(index, 2)
    own, facing = (optics.a, optics.w) if arm == 0 else (optics.w, optics.a)
    motion = np.gradient(own.reshape(*shapes[arm], 3), curves[index].retardance, axis=axis)
    slopes = np.abs(np.take(motion, place, axis) @ facing.T)
    beside, *across = np.unravel_index(slopes.argmax(), (len(slopes), *shapes[1 - arm]))
    pair = [place, beside] if axis == 0 else [beside, place]
    places = [*pair, *across] if arm == 0 else [*across, *pair]
    return [int(p) for p in places], float(optics.contrast * slopes.max())
