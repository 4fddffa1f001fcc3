"""On a GPU the processor replays a frame's launches. Its maps must be those of the CPU."""

import sys

import numpy as np
import pytest

from malus.acquisition.source import Capture, SourceInfo
from malus.kernels import launch
from malus.pipeline.config import ProcessingSettings
from malus.pipeline.processor import Processor
from malus.storage.inputs import ReadOptions
from tests.support.backends import activate

SIZE = (12, 16)
STATES = np.eye(4) + 0.1 * np.random.default_rng(0).random((2, 4, 4))
ANALYSER = 0.5 * np.array([[1, 1, 0], [1, 0, 1], [1, -1, 0], [1, 0, -1]])
MOSAIC = {"shape": SIZE, "dtype": "uint16"}
SUPERPIXEL = {"method": "superpixel"}
CASES = {
    "mosaic": (MOSAIC, {}),
    "packed": ({"shape": (12, 24), "dtype": "uint8", "packing": "12p"}, SUPERPIXEL),
    "colour": (MOSAIC, SUPERPIXEL | {"colour": "RGGB", "transform": {"rotate": 30}}),
    "flipped": (MOSAIC, SUPERPIXEL | {"transform": {"flip": "left-right"}}),
    "averaged": (MOSAIC, SUPERPIXEL | {"average": 3}),
    "network": (MOSAIC, {"method": "learned"}),
    "float16": (MOSAIC | {"dtype": "float16"}, SUPERPIXEL),
    "intensities": (
        {"shape": (4, 4, *SIZE), "dtype": "uint16", "kind": "intensities", "matrices": STATES},
        {"binning": 2},
    ),
    "analysed": (
        {"shape": (4, *SIZE), "dtype": "uint16", "kind": "analysed", "matrices": (ANALYSER, None)},
        {},
    ),
    "mueller": ({"shape": (4, 4, *SIZE), "dtype": "float32", "kind": "mueller"}, {}),
}


@pytest.fixture(params=["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch):
    activate(request.param, monkeypatch)
    return sys.modules["cupy"]


class ProcessorRig:
    """Gives every frame new arrays, and keeps the old ones so that their addresses differ."""

    def __init__(self, case, xp):
        source, settings = CASES[case]
        self.info = SourceInfo("noise", **source | {"dtype": np.dtype(source["dtype"])})
        self.processor = Processor(
            ProcessingSettings(**settings), None, self.info, ReadOptions(), xp.asarray
        )
        self._xp, self._count, self._arrays = xp, xp.zeros(1, np.int32), []

    def compute_maps(self, seed, black_level=0.0):
        generator, applied = np.random.default_rng(seed), None
        while applied is None:
            raw = self._xp.asarray(
                generator.integers(20, 220, self.info.shape).astype(self.info.dtype)
            )
            out = self.processor.empty_maps(self._xp.empty)
            self._arrays.append((raw, out))
            capture = Capture(0, black_level=black_level, saturation=219.0)
            applied = self.processor.process(capture, raw, out, self._count)
        arrays = out | {"count": self._count}
        return {name: a.copy() if self._xp is np else a.get() for name, a in arrays.items()}


@pytest.mark.parametrize("case", CASES)
def test_each_frame_gets_its_own_maps(cupy, case):
    on_gpu, on_cpu = ProcessorRig(case, cupy), ProcessorRig(case, np)
    for seed in range(4):
        actual, expected = on_gpu.compute_maps(seed), on_cpu.compute_maps(seed)
        if case == "network":  # Its convolutions sum in another order.
            np.testing.assert_allclose(actual["s0"], expected["s0"], atol=0.01)
        else:
            np.testing.assert_equal(actual, expected)


def test_changed_settings_take_effect_at_once(cupy):
    rigs = ProcessorRig("flipped", cupy), ProcessorRig("flipped", np)
    steps = [(0, 0, ["dolp"]), (5, 0, ["dolp"]), (5, 20, ["dolp"]), (5, 20, ["aop"])]
    steps += [(5, 20, ["aop", "saturated"]), (5, 20, ["aop"]), (5, 40, ["aop"])]
    for index, (black_level, angle, outputs) in enumerate(steps):
        for rig in rigs:
            rig.processor.set_transform(rotate=angle)
            rig.processor.set_outputs(outputs, lambda _: None)
        for seed in (2 * index, 2 * index + 1):
            np.testing.assert_equal(*(rig.compute_maps(seed, float(black_level)) for rig in rigs))


@pytest.mark.parametrize("case", ["mosaic", "colour", "analysed", "mueller"])
def test_later_frames_bind_no_launch(cupy, case, monkeypatch):
    rig = ProcessorRig(case, cupy)
    expected = rig.compute_maps(0)
    monkeypatch.setattr(launch, "_compile", None)
    np.testing.assert_equal(rig.compute_maps(0) | {"count": 0}, expected | {"count": 0})
