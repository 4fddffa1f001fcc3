"""The `backend` fixture runs a test on the CPU, as AVX2 code, as CUDA on the host, and on a GPU."""

import shutil
import sys
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from malus.errors import DeviceError
from malus.kernels import cpu, cuda, launch
from malus.processing import colour_detection
from tests.support import host_cuda

NO_GPU = "no GPU"
AVX2 = cpu.Target("haswell", "+avx,+avx2,+fma")

_compile = launch._compile.__wrapped__


@cache
def _kernel_cache(name):
    return cache(_compile)


@cache
def _missing_gpu():
    try:
        cuda.gpu_name()
    except DeviceError as error:
        return str(error)
    return None


class Backend:
    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name in ("cuda-on-host", "gpu") else "cpu"

    def send(self, value):
        """Arrays as this back end takes them. Only a real GPU gets a copy."""
        if isinstance(value, np.ndarray) and self.device == "cuda":
            return (
                sys.modules["cupy"].asarray(value)
                if self.name == "gpu"
                else host_cuda.ndarray(value)
            )
        return _nested(self.send, value)

    def fetch(self, value):
        if self.device == "cuda":
            assert not isinstance(value, np.ndarray), "a result has left the device"
        return value.get() if hasattr(value, "set") else _nested(self.fetch, value)

    def __call__(self, function, *args, **keywords):
        return self.fetch(function(*self.send(args), **self.send(keywords)))


def _nested(convert, value):
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return tuple(map(convert, value)) if isinstance(value, tuple) else value


def activate(name, monkeypatch):
    if name == "avx2":
        if "+avx2" not in cpu.host().features:
            pytest.skip("this processor has no AVX2")
        monkeypatch.setattr(cpu, "host", lambda: AVX2)
    elif name == "cuda-on-host":
        if not (shutil.which("g++") and find_spec("cuda") and find_spec("cuda.bindings")):
            pytest.skip("needs g++, and the dependency group nvrtc")
        for module, stand_in in host_cuda.modules().items():
            monkeypatch.setitem(sys.modules, module, stand_in)
    elif name == "gpu" and _missing_gpu():
        pytest.skip(NO_GPU)
    monkeypatch.setattr(launch, "_compile", _kernel_cache(name))
    colour_detection._get_latest_results.cache_clear()
    return Backend(name)


@pytest.fixture(params=["cpu", "avx2", "cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    return activate(request.param, monkeypatch)
