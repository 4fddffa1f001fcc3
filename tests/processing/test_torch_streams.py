"""Results are ordered on whichever stream is current, while a slow kernel delays that stream."""

import numpy as np
import pytest

import malus
from tests.support import oracle
from tests.support.backends import activate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

DELAY_CYCLES = 200_000_000
MOSAIC = np.random.default_rng(0).integers(20, 200, (96, 128), np.uint8)
MUELLER = oracle.random_mueller(np.random.default_rng(1), (40, 52)).astype(np.float32)
CALLS = {
    "demosaic": (MOSAIC, lambda x, out: malus.demosaic(x, "dolp", out=out and {"dolp": out[0]})),
    "decompose": (
        MUELLER,
        lambda x, out: malus.decompose(x, "retardance", out=out and {"retardance": out[0]}),
    ),
    "rotate": (MUELLER, lambda x, out: {"M": malus.rotate(x, 30, out=out and out[0])}),
}


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    activate("gpu", monkeypatch)
    return pytest.importorskip("cupy")


def call_function(name, array, out=None):
    (result,) = CALLS[name][1](array, None if out is None else [out]).values()
    return result


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("output", ["new", "tensor", "cupy"])
@pytest.mark.parametrize("input_library", ["torch", "cupy"])
@pytest.mark.parametrize("default_stream", [False, True])
def test_call_runs_between_earlier_and_later_work(
    cupy, name, output, input_library, default_stream
):
    source = torch.from_numpy(CALLS[name][0]).cuda()
    expected = call_function(name, CALLS[name][0])
    tensor, out_tensor = torch.zeros_like(source), torch.zeros(expected.shape, device="cuda")
    array, out_array = cupy.from_dlpack(tensor), cupy.from_dlpack(out_tensor)
    given = tensor if input_library == "torch" else array
    out = {"new": None, "tensor": out_tensor, "cupy": out_array}[output]
    streams = {"torch": torch.cuda.default_stream() if default_stream else torch.cuda.Stream()}
    cupy_stream = cupy.cuda.Stream(non_blocking=True)
    streams["cupy"] = torch.cuda.ExternalStream(cupy_stream.ptr)
    output_library = {"new": input_library, "tensor": "torch", "cupy": "cupy"}[output]
    copy = torch.zeros_like(out_tensor)

    for delay_cycles in (1, DELAY_CYCLES):  # The first pass compiles and allocates.
        copy.zero_(), out_tensor.zero_(), tensor.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[input_library]):
            torch.cuda._sleep(delay_cycles)
            tensor.copy_(source)
        with torch.cuda.stream(streams["torch"]), cupy_stream:
            result = call_function(name, given, out)
            was_busy = not streams[input_library].query()
        with torch.cuda.stream(streams[input_library]):
            tensor.zero_()
        with torch.cuda.stream(streams[output_library]), cupy_stream:
            copy.copy_(result if output_library == "torch" else torch.from_dlpack(result))
        del result
        torch.cuda.synchronize()
        np.testing.assert_array_equal(copy.cpu(), expected)
    assert was_busy, "the call waited for the device"


def test_record_stream_protects_a_result_from_reuse():
    mosaic, reader = torch.from_numpy(MOSAIC).cuda(), torch.cuda.Stream()
    other_mosaic, expected = mosaic.flip(0), malus.demosaic(MOSAIC, "s0")["s0"]
    result = malus.demosaic(mosaic, "s0")["s0"]
    reader.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(reader):
        torch.cuda._sleep(DELAY_CYCLES)
        copy = result.clone()
    result.record_stream(reader)
    del result
    later_results = [malus.demosaic(other_mosaic, "s0") for _ in range(8)]
    torch.cuda.synchronize()
    np.testing.assert_array_equal(copy.cpu(), expected)
    assert not np.array_equal(later_results[0]["s0"].cpu(), expected)


def test_calibration_uploaded_on_one_stream_serves_another():
    generator = np.random.default_rng(2)
    A, W = np.eye(4)[..., None, None] + 0.1 * generator.random((2, 4, 4, 40, 52))
    intensities = torch.from_numpy(MUELLER).cuda()
    expected = malus.Calibration(A, W).measure(MUELLER, "mueller")["mueller"]
    malus.Calibration(W, A).measure(intensities, "mueller")
    calibration = malus.Calibration(A, W)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        calibration.measure(intensities, "mueller")
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = calibration.measure(intensities, "mueller")["mueller"].cpu()
    np.testing.assert_array_equal(actual, expected)


def test_calls_can_be_captured_in_a_torch_graph():
    mosaic, graph = (
        torch.zeros(MOSAIC.shape, dtype=torch.uint8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    malus.rotate(malus.demosaic(mosaic), 30)
    with torch.cuda.graph(graph):
        maps = malus.rotate(malus.demosaic(mosaic), 30)
    mosaic.copy_(torch.from_numpy(MOSAIC))
    graph.replay()
    actual = {name: tensor.cpu().numpy() for name, tensor in maps.items()}
    np.testing.assert_equal(actual, malus.rotate(malus.demosaic(MOSAIC), 30))
