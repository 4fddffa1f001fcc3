import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import malus
from malus.kernels import memory

SIZE = 1100, 1024


@pytest.mark.parametrize(
    "hold", [lambda a: a, lambda a: a[5:].T[::2], memoryview, lambda a: np.from_dlpack(a)]
)
def test_a_result_is_intact_while_anything_refers_to_it(hold):
    held = hold(malus.demosaic(np.full(SIZE, 7, "u1"), "s0")["s0"])
    for _ in range(3):
        malus.demosaic(np.full(SIZE, 9, "u1"), "s0")
    assert (np.asarray(held) == 14).all()


def test_memory_that_nothing_refers_to_is_used_again():
    memory.recycled_empty(SIZE, "f4")
    tracemalloc.start()
    memory.recycled_empty(SIZE, "f4")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_spare_memory_is_bounded():
    tracemalloc.start()
    for more in range(40):
        memory.recycled_empty(((20 << 20) + more,), "u1")
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < memory.MAX_SPARE_BYTES


def test_threads_never_share_a_block():
    def undisturbed(value):
        (array := memory.recycled_empty(SIZE, "f4")).fill(value)
        return (array == value).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(undisturbed, range(100)))
