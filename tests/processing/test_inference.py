"""Networks on a GPU, against ONNX Runtime on the CPU."""

import json
import sys

import numpy as np
import pytest

import malus
from malus.processing import models, network
from malus.processing.inference import elementwise
from malus.processing.inference.executor import GraphExecutor
from tests.support import host_cuda, oracle
from tests.support.backends import activate
from tests.support.networks import needs_runtime, scene

onnx = pytest.importorskip("onnx")
pytestmark = needs_runtime
FOUR = ("i0", "i45", "i90", "i135")
LAYOUTS = [oracle.SONY, ((0, 90), (45, 135)), ((135, 0), (45, 90))]
"""Crossed analysers on the diagonal, side by side, and above each other."""


@pytest.fixture(params=["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    yield activate(request.param, monkeypatch)
    models._loaded.cache_clear()


@pytest.fixture
def stand_in(monkeypatch):
    yield activate("cuda-on-host", monkeypatch)
    models._loaded.cache_clear()


def make_weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def build_model(body, constants=None, opset=18):
    """Serialise a graph from `mosaic` to `cells`, given in ONNX's text syntax."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> test (float[] mosaic) => (float[] cells) '
        f"{{ {body.replace(';', chr(10))} }}"
    )
    for name, value in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    about = {"version": 1, "network": "test", "reach": 2, "layout": oracle.SONY}
    onnx.helper.set_model_props(model, {"malus": json.dumps(about)})
    return model.SerializeToString()


def assert_matches_runtime(backend, content, tensor):
    expected = models._runtime().InferenceSession(content).run(None, {"mosaic": tensor})[0]
    actual = GraphExecutor(content, "mosaic", "cells").run(backend.send(tensor)).get()
    np.testing.assert_allclose(actual, expected, atol=3e-6 * np.nanmax(abs(expected)), strict=True)


def assert_matches_cpu(backend, mosaic, method, layout=oracle.SONY):
    expected = malus.demosaic(mosaic, FOUR, method, layout=layout)
    actual = backend(malus.demosaic, mosaic, FOUR, method, layout=layout)
    for name in FOUR:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=3e-6 * mosaic.max())


@pytest.mark.parametrize("method", models.SHIPPED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shipped_networks_match_the_cpu(gpu, method, layout):
    large = [(301, 517), (1501, 1700)] if gpu.name == "gpu" else []
    for size in [(2, 3), (9, 13), *large]:
        assert_matches_cpu(gpu, 4000 * oracle.sample_mosaic(scene(1, size), layout), method, layout)


@pytest.mark.parametrize("method", models.SHIPPED)
@pytest.mark.parametrize("scale", [0, 1e-6, 1e7])
def test_extreme_exposures_match_the_cpu(gpu, method, scale):
    """A GPU flushes subnormal numbers to zero, which the networks' floors must not reach."""
    mosaic = scale * oracle.sample_mosaic(scene(1, (8, 20)))
    mosaic[:, 4:] = 0
    assert_matches_cpu(gpu, mosaic, method)


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions_match_the_runtime(gpu, seed):
    random = np.random.default_rng(seed)
    group, channel_count, batch_size = random.integers(1, 4, 3)
    filter_count = group * (1, 2, 3, 4, 5, 8, 16, 24)[seed]
    strides, dilations, pads = (random.integers(*r).tolist() for r in [(1, 3, 2)] * 2 + [(0, 4, 4)])
    attributes = f"group={group}, strides={strides}, dilations={dilations}, pads={pads}"
    body = f"y = Conv<{attributes}>(mosaic, w{', b' * (seed % 3 > 0)});"
    body += ("cells = Relu(y)", "r = Relu(y); cells = Add(r, y)")[seed % 2]
    weights = make_weights(filter_count, channel_count, *random.integers(1, 6, 2))
    content = build_model(body, {"w": weights, "b": make_weights(filter_count)})
    assert_matches_runtime(gpu, content, make_weights(batch_size, group * channel_count, 51, 151))


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        *((f"cells = {name}(mosaic)", {}) for name in list(elementwise.EXPRESSIONS)[:6]),
        *((f"cells = {name}(mosaic)", {}) for name in ("Sigmoid", "Tanh", "Exp", "Max")),
        *(
            (f"cells = {name}(c, mosaic)", {"c": make_weights(8, 1, 10)})
            for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")
        ),
        ("cells = Min(mosaic, a, b)", {"a": make_weights(6, 1), "b": make_weights(10)}),
        ("cells = Clip(mosaic, a, b)", {"a": np.float32(-0.5), "b": np.float32(0.2)}),
        ('cells = Clip(mosaic, "", b)', {"b": np.float32(0.2)}),
        ("cells = MatMul(a, mosaic)", {"a": make_weights(3, 6)}),
        ("cells = MatMul(mosaic, a)", {"a": make_weights(8, 10, 7)}),
        ("cells = ReduceMean(mosaic, axes)", {"axes": [-1, 1]}),
        ("cells = ReduceSum<keepdims=0>(mosaic, axes)", {"axes": [2, 0]}),
        ("cells = ReduceMean(mosaic)", {}),
        ("cells = ReduceSum<noop_with_empty_axes=1>(mosaic)", {}),
        ("cells = AveragePool<kernel_shape=[2, 3], strides=[2, 1]>(mosaic)", {}),
        (
            "cells = AveragePool<kernel_shape=[3,3], pads=[1,0,2,1], count_include_pad=1>(mosaic)",
            {},
        ),
        ("cells = DepthToSpace<blocksize=2>(mosaic)", {}),
        ('cells = DepthToSpace<blocksize=2, mode="CRD">(mosaic)', {}),
        ("cells = SpaceToDepth<blocksize=2>(mosaic)", {}),
        ("a, b, c = Split<axis=1, num_outputs=3>(mosaic); cells = Concat<axis=-3>(c, a, b)", {}),
        ("a, b = Split<axis=-1>(mosaic, n); cells = Concat<axis=3>(b, a)", {"n": [3, 7]}),
        (
            "y = Slice(mosaic, a, b, axes, steps); cells = Neg(y)",
            {"a": [-2, 1], "b": [-(2**63), 2**63 - 1], "axes": [3, 1], "steps": [-3, 2]},
        ),
        ("y = Gather<axis=2>(mosaic, i); cells = Unsqueeze(y, axes)", {"i": -2, "axes": [-1, 0]}),
        ("y = Transpose(mosaic); cells = Reshape(y, shape)", {"shape": [0, -1, 4]}),
        ("y = Reshape(mosaic, s); cells = Squeeze(y, axes)", {"s": [1, -1, 1], "axes": [-1]}),
        ("w = Abs(mosaic); cells = Conv(mosaic, w)", {}),
        (
            "s = Shape(mosaic); k = Constant<value_int=-4>(); n = Gather(s, i); q = Div(n, k);"
            "m = Neg(q); u = Unsqueeze(m, z); t = Concat<axis=0>(u, s); cells = Expand(mosaic, t)",
            {"i": 3, "z": [0]},
        ),
    ],
)
def test_operators_match_the_runtime(gpu, body, constants):
    assert_matches_runtime(gpu, build_model(body, constants), make_weights(2, 8, 6, 10))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("cells = Softplus(y)", 18, "the operator Softplus is not supported"),
        ("cells = Relu(y)", 11, "its opset is 11"),
        (
            "cells = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(y)",
            18,
            "count_include_pad=0",
        ),
        ('cells = AveragePool<kernel_shape=[3, 3], auto_pad="SAME_UPPER">(y)', 18, "auto_pad="),
        ("k = Constant<value=double {1}>(); cells = Relu(y)", 18, "'k' is float64"),
    ],
)
def test_unsupported_graph_is_an_error_only_on_the_gpu(gpu, tmp_path, body, opset, message):
    body = f"y = Conv<strides=[2, 2]>(mosaic, w); {body}"
    path, mosaic = tmp_path / "mine.onnx", np.ones((8, 8), np.float32)
    path.write_bytes(build_model(body, {"w": make_weights(16, 1, 2, 2)}, opset))
    assert np.isfinite(malus.demosaic(mosaic, "s0", path)["s0"]).all()
    with pytest.raises(malus.MalusError, match=rf"mine\.onnx can't run on a GPU: .*{message}.*cpu"):
        gpu(malus.demosaic, mosaic, "s0", path)


def test_disagreement_with_the_runtime_is_an_error(stand_in, monkeypatch):
    monkeypatch.setitem(elementwise._OPCODES, "Sub", elementwise._OPCODES["Add"])
    with pytest.raises(malus.MalusError, match="differs from ONNX Runtime's"):
        stand_in(malus.demosaic, np.ones((8, 8)), method="learned")


def test_missing_parser_error_names_the_extra(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(malus.MalusError, match="learned extra"):
        stand_in(malus.demosaic, np.ones((8, 8)), method="learned")


def test_tiles_stay_within_the_workspace_and_only_launch_kernels(stand_in, monkeypatch):
    mosaic = oracle.sample_mosaic(scene(2, (33, 49))).astype(np.float32)
    device_mosaic, tile_sizes, run_cells = stand_in.send(mosaic), [], models.Model.cells
    out = malus.demosaic(device_mosaic, FOUR, "learned")
    whole = stand_in.fetch(out)
    bytes_per_pixel = models.find_model("learned", oracle.SONY).load_on_gpu(0).bytes_per_pixel
    assert bytes_per_pixel >= 4 * (64 + 16) / 4  # A block's widest layer, and its input.

    def record_tile(model, tile):
        tile_sizes.append(tile.size)
        return run_cells(model, tile)

    monkeypatch.setattr(models.Model, "cells", record_tile)
    monkeypatch.setattr(network, "GPU_WORKSPACE_BYTES", 45**2 * bytes_per_pixel)
    host_cuda.calls.clear()
    malus.demosaic(device_mosaic, FOUR, "learned", out)
    assert set(host_cuda.calls) == {"launch"}
    assert len(tile_sizes) == 6 and max(tile_sizes) <= 45**2
    np.testing.assert_equal(stand_in.fetch(out), whole)


def test_a_5_megapixel_frame_is_one_tile_for_learned(gpu):
    context = network.Place(gpu.send(np.ones((2, 2))), "mosaic")
    sides = [
        network._choose_tile_side(context, models.find_model(name, oracle.SONY), (2048, 2448))
        for name in ("learned", "forknet")
    ]
    assert sides[0] == 2448 > sides[1]


@pytest.mark.parametrize("method", models.SHIPPED)
def test_a_captured_call_replays_on_new_frames(gpu, method):
    first, second = (oracle.sample_mosaic(scene(k, (11, 14))).astype(np.float32) for k in (3, 4))
    with sys.modules["cupy"].cuda.Stream(non_blocking=True) as stream:
        mosaic = gpu.send(first)
        out = malus.demosaic(mosaic, FOUR, method)
        stream.begin_capture()
        malus.demosaic(mosaic, FOUR, method, out)
        graph = stream.end_capture()
        mosaic.set(second, stream)
        graph.launch(stream)
        np.testing.assert_equal(gpu.fetch(out), gpu(malus.demosaic, second, FOUR, method))
