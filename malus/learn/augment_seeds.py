"""Random numbers that a seed repeats, and that no two worker processes share.

A copied generator would give every worker, in every epoch, the same numbers. Torch's worker seeds
are no cure: they repeat if torch is seeded each epoch, and differ between runs if it never is.
So each new process gets the next child of its parent's generator, however it is started.
"""

import os
from multiprocessing import current_process
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from malus.kernels.cpu import in_loader_worker


class Draws:
    def __init__(self, seed: int | None) -> None:
        self.__setstate__((np.random.default_rng(seed), False))

    def __getstate__(self) -> tuple[np.random.Generator, bool]:
        for_new_process = get_spawning_popen() is not None
        return self._child() if for_new_process else self._random, for_new_process

    def __setstate__(self, state: tuple[np.random.Generator, bool]) -> None:
        self._random, self._unshared = state
        _ALIVE.add(self)

    def uniform(self, shape: tuple[int, ...]) -> NDArray[Any]:
        if not self._unshared and in_loader_worker():
            # Made here, as a module's globals are under spawn, so every worker has its twin.
            # A process's name counts those that its parent has started.
            key = [*self._random.integers(2**32, size=4), *current_process().name.encode()]
            self._random, self._unshared = np.random.default_rng(key), True
        return self._random.random(shape)

    def _child(self) -> np.random.Generator:
        return self._random.spawn(1)[0]


_ALIVE: WeakSet[Draws] = WeakSet()


def _count_children() -> None:
    for draws in list(_ALIVE):
        draws._child()


def _become_children() -> None:
    for draws in list(_ALIVE):
        draws._random, draws._unshared = draws._child(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_children, after_in_child=_become_children)
