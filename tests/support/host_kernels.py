"""Compiles a CUDA kernel with NVRTC, then builds the same source with g++ and runs it here."""

import ctypes
import math
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

HEADER = Path(__file__).with_suffix(".h")
MAX_PARAMETER_BYTES = 4096
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK_THREADS = 1024
_FAILURES = {
    1: "the arguments do not match the kernel's parameters",
    2: "misaligned address",
    3: "only some threads of a block reached a barrier",
}


def compile_cubin(source, options):
    """Return the machine code for compute capability 9.0."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    flags = [flag.encode() for flag in (*options, "-ftz=true", "-arch=sm_90")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    return code


@cache
def _build_launcher(source, name, options):
    assert compile_cubin(source, options).startswith(b"\x7fELF")
    has_barriers = int("__syncthreads" in source)
    text = f'#include "{HEADER}"\n{source}\nDEFINE_LAUNCHER({name}, {has_barriers})\n'
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        flags = ["-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-ffp-contract=off"]
        command = ["g++", *flags, "-xc++", "-", "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(library)).launch_on_host


def _copy_argument(argument):
    """Convert as CuPy does: a device array to its address, a host array of size 1 by value."""
    if hasattr(argument, "device") and not isinstance(argument, np.ndarray | np.generic):
        return np.array(argument.data.ptr, np.uint64)
    value = np.array(argument)
    assert value.size == 1, "a kernel cannot take a host array"
    return value


class HostKernel:
    def __init__(self, source, name, options=()):
        self._launcher = _build_launcher(source, name, tuple(options))

    def bind_arguments(self, grid, block, arguments):
        """Return a function that runs the kernel with a copy of these arguments."""
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        assert all(1 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)), grid
        assert 1 <= math.prod(block) <= MAX_BLOCK_THREADS, block
        values = [_copy_argument(argument) for argument in arguments]
        assert sum(value.nbytes for value in values) <= MAX_PARAMETER_BYTES
        codes = [-value.nbytes if value.dtype.kind == "f" else value.nbytes for value in values]

        def run_kernel():
            status = self._launcher(
                (ctypes.c_uint * 6)(*grid, *block),
                (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
                (ctypes.c_long * (len(codes) + 1))(*codes, 0),
            )
            assert not status, _FAILURES[status]

        return run_kernel
