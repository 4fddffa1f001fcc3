"""Where CuPy differs from NumPy, or from what its names suggest."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import malus
from malus.errors import DeviceError
from malus.pipeline.engines import CpuEngine, choose_engine
from tests.support.backends import activate

MOSAIC = np.random.default_rng(0).integers(0, 4096, (8, 12), np.uint16)


@pytest.fixture
def cupy(monkeypatch):
    activate("cuda-on-host", monkeypatch)
    return sys.modules["cupy"]


def s0(engine, raw):
    out = {"s0": engine.empty(raw.shape, np.float32)}
    engine.submit(lambda frame, maps, _: malus.demosaic(frame, out=maps), raw, out).wait()
    return out["s0"]


def test_frames_of_any_byte_order_and_size_may_follow_one_another(backend):
    engine = choose_engine(backend.device)
    for raw in (MOSAIC.astype(">u2"), MOSAIC, MOSAIC[:6], MOSAIC[:, :8], MOSAIC):
        np.testing.assert_array_equal(s0(engine, raw), s0(CpuEngine(), raw.astype(np.uint16)))


def test_other_threads_use_the_gpu_that_was_current_when_the_engine_was_made(cupy):
    with cupy.cuda.Device(1):
        engine = choose_engine("cuda")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(engine.upload, MOSAIC).result().device.id == 1
        found = thread.submit(s0, engine, MOSAIC).result()
    np.testing.assert_array_equal(found, s0(CpuEngine(), MOSAIC))


def test_a_card_that_the_compiler_has_dropped_is_left_alone(cupy, monkeypatch):
    card = {"name": b"Quadro P2000", "major": 6, "minor": 1}
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda _: card)
    assert choose_engine("auto").name.startswith("cpu")
    with pytest.raises(DeviceError, match=r"P2000 has compute capability 6\.1.*needs 7\.5.*cuda12"):
        choose_engine("cuda")


def test_an_output_may_overlap_a_separately_wrapped_input(backend):
    memory = backend.send(np.vstack([MOSAIC, MOSAIC]).astype(np.float32))
    found = malus.demosaic(memory[:8], out={"s0": memory[4:12]})
    np.testing.assert_array_equal(backend.fetch(found)["s0"], malus.demosaic(MOSAIC)["s0"])
