"""How calls use streams, checked against the rules that the CuPy and torch stand-ins enforce."""

import sys
from functools import partial

import numpy as np
import pytest

import malus
from malus.processing import gpu_streams
from tests.support import host_cuda, host_torch
from tests.support.backends import activate
from tests.support.host_torch import create_tensor

GENERATOR = np.random.default_rng(0)
MOSAIC = GENERATOR.integers(20, 200, (32, 40), np.uint8)
MUELLER = GENERATOR.random((4, 4, 6, 8), np.float32)
ANGLES = GENERATOR.uniform(0, 60, (6, 8)).astype(np.float32)
compute_maps = partial(malus.demosaic, method="superpixel")
CALLS = {
    "demosaic": (MOSAIC, lambda mosaic: compute_maps(mosaic)["dolp"]),
    "rotate_maps": (MOSAIC, lambda mosaic: malus.rotate(compute_maps(mosaic), 30)["dolp"]),
    "flip": (MUELLER, lambda image: malus.flip(image, "up-down")),
}


@pytest.fixture
def torch(monkeypatch):
    activate("cuda-on-host", monkeypatch)
    monkeypatch.setitem(sys.modules, "torch", stand_in := host_torch.Torch())
    yield stand_in
    host_cuda.Stream.null.use()
    for function in (gpu_streams._wrap_stream, gpu_streams._get_torch_dtype):
        function.cache_clear()


@pytest.mark.parametrize("convert", [host_cuda.ndarray, create_tensor])
def test_stream_selected_with_use_stays_current(torch, convert):
    stream = host_cuda.Stream(non_blocking=True).use()
    compute_maps(convert(MOSAIC))
    assert host_cuda.get_current_stream() is stream


@pytest.mark.parametrize("name", CALLS)
def test_call_on_tensors_can_be_captured_in_a_graph(torch, name):
    """The capture fails if the call downloads, or if it involves CuPy's current stream."""
    array, call = CALLS[name]
    tensor, stream = create_tensor(np.ones_like(array)), host_cuda.Stream()
    with torch.select_stream(stream):
        call(tensor)
        stream.begin_capture()
        result = call(tensor)
        graph = stream.end_capture()
    tensor.view_on_host()[...] = array
    graph.launch(stream)
    stream.synchronize()
    np.testing.assert_array_equal(result.view_on_host(), call(array))


def test_tensor_on_another_device_runs_on_its_own_stream(torch):
    with host_cuda.Device(1):
        stream = host_cuda.Stream()
    with torch.select_stream(stream):
        result = malus.angle_difference(create_tensor(ANGLES, device_index=1), 20)
    stream.synchronize()
    np.testing.assert_array_equal(result.view_on_host(), malus.angle_difference(ANGLES, 20))


@pytest.mark.parametrize("main_library", ["cupy", "torch"])
def test_argument_of_the_other_library_is_read_in_the_order_of_its_stream(torch, main_library):
    streams = {"cupy": host_cuda.Stream().use(), "torch": host_cuda.Stream()}
    if main_library == "torch":
        first, second = create_tensor(ANGLES), host_cuda.ndarray(np.zeros_like(ANGLES))
        second_memory, second_stream = second.host, streams["cupy"]
    else:
        first, second = host_cuda.ndarray(ANGLES), create_tensor(np.zeros_like(ANGLES))
        second_memory, second_stream = second.view_on_host(), streams["torch"]
    second_stream.queue.append(partial(second_memory.fill, 20))
    with torch.select_stream(streams["torch"]):
        result = malus.angle_difference(first, second)
    second_stream.queue.append(partial(second_memory.fill, np.nan))
    second_stream.synchronize()
    actual = result.view_on_host() if main_library == "torch" else result.host
    np.testing.assert_array_equal(actual, malus.angle_difference(ANGLES, 20))


def test_torch_waits_until_tensor_weights_are_read(torch):
    weights, torch_stream = create_tensor(np.ones_like(ANGLES)), host_cuda.Stream()
    with torch.select_stream(torch_stream):
        mean = malus.angle_mean(host_cuda.ndarray(ANGLES), axis=0, weights=weights)
    torch_stream.synchronize()
    np.testing.assert_array_equal(mean.host, malus.angle_mean(ANGLES, axis=0))
