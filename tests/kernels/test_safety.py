"""Kernels stay inside their arrays, and work from many threads and after a fork."""

import ctypes
import mmap
import multiprocessing
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import malus
from malus.kernels.launch import launch
from tests.support import oracle
from tests.support.backends import activate

posix = pytest.mark.skipif(os.name != "posix", reason="needs mprotect and fork")


def fenced(array, side):
    """A copy that touches a page on which any access is a segmentation fault."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    offset = page if side == "start" else page + inner - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


@posix
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", ["cpu", "avx2", "cuda-on-host"])
def test_nothing_is_read_or_written_past_an_array(name, side, monkeypatch):
    backend, random = activate(name, monkeypatch), np.random.default_rng(0)

    def check(function, array, *args, **keywords):
        expected = backend(function, array, *args, **keywords)
        if isinstance(expected, dict):
            out = {key: fenced(np.zeros_like(values), side) for key, values in expected.items()}
        else:
            out = fenced(np.zeros_like(expected), side)
        np.testing.assert_equal(
            backend(function, fenced(array, side), *args, out=out, **keywords), expected
        )

    for size in [(2, 3), (3, 15), (2, 18), (5, 33), (3, 48), (9, 519)]:
        mosaic = random.integers(0, 255, size, np.uint8)
        for method in ("difference", "bicubic", "superpixel"):
            check(malus.demosaic, mosaic, method=method)
            check(malus.demosaic, mosaic.repeat(7, axis=1), method=method, packing="14p")
        M = oracle.random_mueller(random, size).astype(np.float32)
        check(malus.decompose, M)
        check(malus.flip, M, "left-right")
        for interpolation in ("nearest", "bilinear", "bicubic"):
            check(
                malus.rotate,
                M[:3, 0],
                135,
                kind="stokes",
                interpolation=interpolation,
                fill="mirror",
            )


def test_arrays_that_do_not_fit_are_refused():
    def copy(given):
        return {"result": given.here()}

    with pytest.raises(ValueError, match="don't fit"):
        launch(copy, (), {"given": np.zeros((4, 4))}, {"result": np.zeros((5, 4), "f4")})


def test_threads_compile_and_run_at_once():
    mosaics = [np.random.default_rng(i).integers(0, 99, (500 + i, 700), np.int16) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda m: malus.demosaic(m, ("s2", "i90")), mosaics * 4))
    for mosaic, maps in zip(mosaics * 4, results, strict=True):
        np.testing.assert_equal(maps, malus.demosaic(mosaic, ("s2", "i90")))


def _in_child(mosaic, expected):
    np.testing.assert_equal(malus.demosaic(mosaic), expected)
    np.testing.assert_equal(malus.demosaic(mosaic, ("aop", "i135"))["aop"], expected["aop"])


@posix
def test_a_forked_child_compiles_and_runs():
    mosaic = np.random.default_rng(1).integers(0, 255, (1000, 1000), np.uint8)
    child = multiprocessing.get_context("fork").Process(
        target=_in_child, args=(mosaic, malus.demosaic(mosaic))
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
