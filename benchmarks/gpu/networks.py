"""The networks through `demosaic` at 5 MP, beside the same networks in eager torch (float32)."""

import math
from collections.abc import Iterator
from functools import partial

import cupy
import torch
from torch.nn import functional

import malus
from benchmarks import inputs
from benchmarks.gpu.timing import time_call_ms, time_graph_ms
from malus.learn.export import load_parameters
from malus.learn.layers import Network, stokes_maps
from malus.learn.training import NETWORKS
from malus.optics.mosaic import SONY
from malus.processing.models import SHIPPED, model_path

TARGET_FPS = {"learned": 75}


def load_torch_network(name: str) -> Network:
    network = NETWORKS[name](SONY)
    load_parameters(network, name, model_path(name))
    return network.eval().requires_grad_(False).cuda()


def demosaic_in_torch(network: Network, mosaic: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return s0, dolp and aop. Unlike Malus, it does not handle clipped or dark pixels."""
    reach = network.reach
    padded = functional.pad(mosaic.float()[None, None], [reach] * 4, "reflect")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        s0, s1, s2 = stokes_maps(network.images(padded)[..., reach:-reach, reach:-reach])
    return {"s0": s0, "dolp": s1.hypot(s2) / s0, "aop": (s2.atan2(s1).rad2deg() / 2) % 180}


def measure_rows() -> Iterator[tuple]:
    mosaic = cupy.asarray(inputs.mosaic())
    tensor = torch.from_numpy(mosaic.get().astype("int32")).cuda()
    for name in SHIPPED:
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            out = malus.demosaic(mosaic, method=name, colour="mono")
        yield f"{name}, 5 MP: device memory of a call, MB", pool.total_bytes() / 1e6
        pool.free_all_blocks()
        call = partial(malus.demosaic, mosaic, method=name, out=out, saturation=math.inf)
        call_ms = time_call_ms(call)
        target = (">", TARGET_FPS[name]) if name in TARGET_FPS else ()
        yield f"{name}, 5 MP: demosaic, fps", 1e3 / call_ms, *target
        yield f"{name}, 5 MP: replayed as a CUDA graph, ms", time_graph_ms([call], repeat_count=1)
        peer = partial(demosaic_in_torch, load_torch_network(name), tensor)
        peer_ms = time_call_ms(peer)
        yield f"{name}, 5 MP: eager torch, fps", 1e3 / peer_ms
        yield f"{name}, 5 MP: times faster than eager torch", peer_ms / call_ms
        expected = peer()["s0"][0, 0].cpu().numpy()
        error = abs(out["s0"].get() - expected).max() / expected.max()
        yield f"{name}, 5 MP: largest relative difference from torch in s0", error, "<", 1e-5
