"""After its first call, no array function waits for a GPU."""

import sys

import numpy as np
import pytest

import malus
from malus.optics.mosaic import SONY
from malus.processing.sensor import ideal_angles
from tests.support import host_cuda, oracle
from tests.support.backends import activate

SIZE = (40, 48)
GENERATOR = np.random.default_rng(0)
MOSAIC = GENERATOR.integers(20, 200, SIZE, np.uint8)
COLOUR_MOSAIC = np.tile(np.kron([[200, 90], [90, 30]], np.ones((2, 2))), (10, 12)).astype(np.uint8)
MUELLER = oracle.random_mueller(GENERATOR, SIZE).astype(np.float32)
A, W = (np.eye(4)[..., None, None] + 0.1 * GENERATOR.random((2, 4, 4, *SIZE))).astype(np.float32)
DELAY_KERNEL = """extern "C" __global__ void delay(long long cycle_count) {
  for (const long long start = clock64(); clock64() - start < cycle_count;) {}
}"""


def list_calls(send):
    """Return calls by name, on arrays that `send` has brought to the device."""
    mosaic, M, a, w = send((MOSAIC, MUELLER, A, W))
    labels, angles = send((MOSAIC.astype(np.int64), MOSAIC.astype(np.float32)))
    ones = np.ones(SIZE)
    sensor = malus.SensorCalibration(0 * ones, ones, ones, ideal_angles(SONY, SIZE))
    calibration, averager = malus.Calibration(A, W), malus.Averager()
    return {
        "demosaic": lambda: malus.demosaic(mosaic),
        "packed": lambda: malus.demosaic(mosaic, method="superpixel", packing="12p"),
        "sensor": lambda: malus.demosaic(mosaic, "s0", "superpixel", sensor=sensor, dark=ones),
        "measure": lambda: calibration.measure(M, "diattenuation"),
        "measure_stokes": lambda: malus.measure_stokes(M[0], [0, 45, 90, 135]),
        "decompose": lambda: malus.decompose(M, "depolarization"),
        "average": lambda: averager.add(mosaic),
        "rotate": lambda: malus.rotate(M, 30),
        "rotate_raw": lambda: malus.rotate((M, a, w), 30, fill="identity"),
        "rotate_labels": lambda: malus.rotate(labels, 30, kind="labels"),
        "flip_maps": lambda: malus.flip(malus.demosaic(mosaic), "up-down"),
        "angle_difference": lambda: malus.angle_difference(angles, 20),
        "angle_mean": lambda: malus.angle_mean(angles),
        "angle_spread": lambda: malus.angle_spread(angles, window=3),
    }


CALL_NAMES = list(list_calls(lambda arrays: arrays))


@pytest.fixture(params=["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda_backend(request, monkeypatch):
    return activate(request.param, monkeypatch)


def measure_blocking(cuda_backend, call):
    """Return whether `call` waited for the work that was queued before it."""
    if cuda_backend.name == "cuda-on-host":
        before = host_cuda.calls["synchronize"]
        call()
        return host_cuda.calls["synchronize"] > before
    cupy = sys.modules["cupy"]
    cupy.RawKernel(DELAY_KERNEL, "delay")((1,), (1,), (np.int64(600_000_000),))
    delayed = cupy.cuda.get_current_stream().record()
    call()
    has_waited = delayed.done
    cupy.cuda.get_current_stream().synchronize()
    return has_waited


@pytest.mark.parametrize("name", CALL_NAMES)
def test_later_call_does_not_block(cuda_backend, name):
    call = list_calls(cuda_backend.send)[name]
    call(), call()
    sys.modules["cupy"].cuda.get_current_stream().synchronize()
    assert not measure_blocking(cuda_backend, call)


def test_download_counts_as_blocking(cuda_backend):
    assert measure_blocking(cuda_backend, cuda_backend.send(MOSAIC).get)


def test_colour_mosaic_after_mono_gives_nan_then_raises(cuda_backend):
    expected = malus.demosaic(MOSAIC)
    np.testing.assert_equal(cuda_backend(malus.demosaic, MOSAIC), expected)
    assert np.isnan(list(cuda_backend(malus.demosaic, COLOUR_MOSAIC).values())).all()
    for _ in range(2):
        with pytest.raises(malus.MalusError, match='colour="RGGB"'):
            cuda_backend(malus.demosaic, COLOUR_MOSAIC)
    np.testing.assert_equal(cuda_backend(malus.demosaic, MOSAIC), expected)
