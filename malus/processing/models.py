"""A demosaicking network's file, run by ONNX Runtime on the CPU and by `inference` on a GPU."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from malus.errors import DeviceError, FileError, InputError
from malus.optics.mosaic import SONY, Layout, check_layout, crossed_place
from malus.processing.inference.elementwise import make_contiguous
from malus.processing.inference.executor import GraphExecutor
from malus.processing.inference.graph import UnsupportedGraphError
from malus.storage import hdf5
from malus.storage.model import ENDING, read_model
from malus.storage.stored import reading

SHIPPED = ("learned", "forknet")
PUBLISHED = "forknet-published"
VERSION = 1
MAX_REACH = 64
_SIDE_BY_SIDE: Layout = ((0, 90), (45, 135))
_PROBE_SIZE, _PROBE_TOLERANCE = (20, 28), 1e-3
"""The tolerance is relative to the largest result. It detects misread graphs, not rounding."""


def is_network(method: object) -> bool:
    if isinstance(method, str):
        return method in SHIPPED or method.lower().endswith(ENDING)
    return isinstance(method, PathLike | Model)


def trained_layout(layout: Layout) -> Layout:
    """The one whose network serves this layout.

    Exchanging analysers while crossed pairs stay crossed only turns or mirrors the polarization.
    Crossed analysers above each other lie side by side in the transposed frame.
    """
    return SONY if crossed_place(layout) == (1, 1) else _SIDE_BY_SIDE


def model_path(method: str | PathLike[str], layout: Layout = SONY) -> Path:
    if method not in SHIPPED:
        return Path(method)
    variant = "" if trained_layout(layout) == SONY else "-side-by-side"
    return Path(__file__).parent / "weights" / f"{method}{variant}{ENDING}"


def find_model(method: "str | PathLike[str] | Model", layout: Layout) -> "Model":
    """One that can measure. A file is loaded again only when it has changed."""
    model = method if isinstance(method, Model) else _from_file(model_path(method, layout))
    model.check_layout(layout)
    return model


def _from_file(path: Path) -> "Model":
    with reading(outer := hdf5.outer_file(path)):
        status = outer.stat()
    model = _loaded(path.absolute(), status.st_mtime_ns, status.st_size)
    if model.network == PUBLISHED:
        raise InputError(
            f"{path} is Fork-Net as published, which can't measure AoP. Only `malus evaluate` "
            "takes it"
        )
    return model


@lru_cache(maxsize=8)
def _loaded(path: Path, *_state: int) -> "Model":
    return Model(path)


def _runtime() -> Any:
    # Otherwise it reports to Microsoft, from its import on. Older versions know only the call.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"networks need ONNX Runtime ({error}). Install Malus with its learned extra"
        ) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class GpuModel(NamedTuple):
    executor: GraphExecutor
    bytes_per_pixel: float
    """The peak device memory of a run, for each pixel of its mosaic."""


class Model:
    """From a mosaic (H, W) to its cells (4, 2, 2, H/2, W/2), which hold beyond `reach` of the edge.

    The four images are those at 0, 45, 90 and 135 degrees, if the mosaic has its `layout`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._runtime, self._opening = path, _runtime(), threading.Lock()
        self._bytes = read_model(path)
        try:
            self._cpu = self._open_session()
            self.texts: dict[str, str] = self._cpu.get_modelmeta().custom_metadata_map
            about = json.loads(self.texts["malus"])
            newer = about["version"] > VERSION
            self.network, self.reach = str(about["network"]), int(about["reach"])
            self.layout = trained_layout(check_layout(about["layout"]))
        except Exception as error:  # ONNX Runtime's own have no narrower base.
            raise FileError(f"{path}: is cut short, or not a model from `malus train`.") from error
        if newer:
            raise FileError(f"{path}: is from a newer Malus. Upgrade to use it.")
        if self.reach not in range(2, MAX_REACH + 1, 2):
            raise FileError(f"{path}: its reach of {self.reach} isn't even and up to {MAX_REACH}.")
        self._gpus: dict[int, GpuModel] = {}
        try:  # Two sizes, as a graph of a fixed one would fail only in the middle of a run.
            for width in (8, 10):
                self.cells(np.ones((8, width), np.float32))
        except Exception as error:
            raise FileError(
                f"{path}: doesn't turn `mosaic` (1, 1, H, W) of any even size into `cells` "
                "(1, 16, H/2, W/2)."
            ) from error

    def check_layout(self, layout: Layout) -> None:
        if trained_layout(layout) != self.layout:
            raise InputError(
                f"{self._path} was trained for the layout {self.layout}, whose crossed analysers "
                f"lie otherwise than in {layout}. Train one with --layout"
            )

    def cells(self, mosaic: Any) -> Any:
        """Of a contiguous float32 array, on its own device. Threads may call it side by side.

        On a GPU, which must be the current device, the work is queued on the current stream.
        """
        shape = (4, 2, 2, mosaic.shape[0] // 2, mosaic.shape[1] // 2)
        if isinstance(mosaic, np.ndarray):
            return self._cpu.run(None, {"mosaic": mosaic[None, None]})[0].reshape(shape)
        executor = self.load_on_gpu(mosaic.device.id).executor
        with self._translate_unsupported_graph():
            return make_contiguous(executor.run(mosaic[None, None])).reshape(shape)

    def load_on_gpu(self, device_id: int) -> GpuModel:
        """Return the model on the current device. Only the first call for a device blocks."""
        with self._opening:
            if device_id not in self._gpus:
                with self._translate_unsupported_graph():
                    self._gpus[device_id] = self._build_gpu_model()
        return self._gpus[device_id]

    def _build_gpu_model(self) -> GpuModel:
        """Compile the graph's kernels by running it once, and check it against ONNX Runtime."""
        executor = GraphExecutor(self._bytes, "mosaic", "cells")
        probe = np.random.default_rng(0).uniform(0.5, 1, (1, 1, *_PROBE_SIZE)).astype(np.float32)
        device_probe = sys.modules["cupy"].asarray(probe)
        expected, actual = self.cells(probe[0, 0]), executor.run(device_probe).get()
        tolerance = _PROBE_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if actual.size != expected.size or not np.allclose(
            actual.ravel(), expected.ravel(), rtol=0, atol=tolerance, equal_nan=True
        ):
            raise UnsupportedGraphError("its result on a test input differs from ONNX Runtime's")
        return GpuModel(executor, executor.measure_peak_bytes(device_probe) / probe.size)

    @contextmanager
    def _translate_unsupported_graph(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedGraphError as error:
            raise DeviceError(
                f"{self._path} can't run on a GPU: {error}. Use device: cpu, or pass a mosaic "
                "in host memory"
            ) from error

    def _open_session(self) -> Any:
        options = self._runtime.SessionOptions()
        # Our threads take a tile each. Its own would spin between frames, and not survive a fork.
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        providers = ["CPUExecutionProvider"]
        return self._runtime.InferenceSession(self._bytes, options, providers, enable_fallback=0)
