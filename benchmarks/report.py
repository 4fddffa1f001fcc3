"""How benchmarks time things, and print figures beside their targets."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    value: float
    sense: str = ""
    """< or >, if there is a target."""
    target: float = 0


def milliseconds(
    *works: Callable[[], object],
    rounds: int = 5,
    each_s: float = 0.15,
    enough_s: float = math.inf,
    pause_s: float = 0,
) -> list[float]:
    """The median time of each. They take turns, so that a busy spell slows them all alike.

    A call that takes over `enough_s` is timed once, and at 20 times that it gets no warm-up.
    `pause_s` follows each round, for a peer whose threads go on spinning after it returns.
    """
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, seen in zip(works, times, strict=True):
            if seen and min(seen) > 1e3 * enough_s:
                continue
            start = time.perf_counter()
            work()
            if (first := time.perf_counter() - start) > 20 * enough_s:
                seen.append(1e3 * first)
                continue
            end = time.perf_counter() + each_s
            while (start := time.perf_counter()) < end:
                work()
                seen.append(1e3 * (time.perf_counter() - start))
        time.sleep(pause_s)
    return [statistics.median(seen) for seen in times]


def show(rows: Iterable[tuple]) -> int:
    """Print the rows, and return 1 if any misses its target."""
    missed = False
    for name, value, sense, target in (Row(*row) for row in rows):
        met = not sense or (value < target if sense == "<" else value > target)
        verdict = f"{sense} {target:<6g} {'ok' if met else 'MISSED'}" if sense else ""
        print(f"{name:68} {value:9.4g}  {verdict}", flush=True)
        missed |= not met
    return int(missed)
