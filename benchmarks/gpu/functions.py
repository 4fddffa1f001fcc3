"""Whole calls of the array functions on CUDA tensors, beside the same work in plain torch."""

from collections.abc import Callable, Iterator
from functools import partial

import cupy
import numpy as np
import torch

import malus
from benchmarks import inputs
from benchmarks.gpu import torch_peers
from benchmarks.gpu.timing import time_call_ms


def upload_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).cuda()


def list_dofp_cases() -> Iterator[tuple[str, Callable, Callable, float]]:
    """Yield a name, Malus's call, torch's, and the speed-up that is the target."""
    whole = inputs.mosaic()
    for size, target in (((2048, 2448), 10), ((750, 1001), 1), ((64, 64), 1)):
        mosaic = upload_tensor(whole[: size[0], : size[1]])
        name, peer = (
            f"demosaic {size[1]}x{size[0]}",
            partial(torch_peers.build_demosaic(size), mosaic),
        )
        yield name, partial(malus.demosaic, mosaic), peer, target
        if target > 1:
            array = cupy.asarray(whole)
            yield (
                f"{name}, out=",
                partial(malus.demosaic, mosaic, out=malus.demosaic(mosaic)),
                peer,
                10,
            )
            yield f"{name}, CuPy", partial(malus.demosaic, array), peer, 10
    colour = upload_tensor(inputs.colour_mosaic())
    call = partial(malus.demosaic, colour, ("s0", "dolp", "aop"), colour="RGGB")
    yield "demosaic, colour", call, partial(torch_peers.demosaic_colour, colour), 1

    frames = torch.rand(4, *whole.shape, device="cuda")
    inverse = torch.tensor([[0.5, 0.5, 0.5, 0.5], [1, 0, -1, 0], [0, 1, 0, -1]], device="cuda")
    call = partial(malus.measure_stokes, frames, [0, 45, 90, 135])
    yield "measure_stokes", call, partial(torch_peers.measure_stokes, frames, inverse), 1
    mosaic, mean = upload_tensor(whole), torch.zeros(whole.shape, device="cuda")
    clipped = torch.zeros_like(mean, dtype=torch.bool)
    yield (
        "Averager.add",
        partial(malus.Averager().add, mosaic),
        lambda: (mean.lerp_(mosaic.float(), 0.1), clipped.logical_or_(mosaic == 255)),
        0,
    )

    first, second = 180 * frames[:2]
    for name, arguments, keywords in (
        ("angle_difference", (first, second), {}),
        ("angle_mean", (first,), {}),
        ("angle_spread", (first,), {"window": 5}),
    ):
        functions = getattr(malus, name), getattr(torch_peers, f"compute_{name}")
        yield name, *(partial(function, *arguments, **keywords) for function in functions), 0


def list_mueller_cases() -> Iterator[tuple[str, Callable, Callable, float]]:
    for size in ((388, 516), (1024, 1224)):
        label, (B, A, W) = f"{size[1]}x{size[0]}", inputs.triple(size)
        calibration, intensities = malus.Calibration(A, W), upload_tensor(B)
        b, a, w = (upload_tensor(np.moveaxis(each, (0, 1), (2, 3))) for each in (B, A, W))
        peer = partial(torch_peers.measure_mueller_maps, b, a.inverse(), w.inverse())
        yield f"B to maps {label}", partial(calibration.measure, intensities, inputs.MAPS), peer, 1
        M = calibration.measure(intensities, "mueller")["mueller"]
        peer = partial(torch_peers.build_rotation(M.shape, 30), M)
        yield f"rotate {label}", partial(malus.rotate, M, 30), peer, 0
        peer = partial(torch_peers.build_flip(), M)
        yield f"flip {label}", partial(malus.flip, M, "left-right"), peer, 0


def measure_rows() -> Iterator[tuple]:
    for cases in (list_dofp_cases(), list_mueller_cases()):
        for name, call, peer, target in cases:
            malus_ms, torch_ms = time_call_ms(call), time_call_ms(peer)
            yield f"{name}: Malus, ms", malus_ms
            yield f"{name}: torch, ms", torch_ms
            yield f"{name}: times faster", torch_ms / malus_ms, ">" if target else "", target
