"""Networks of other people's making, which may do what ours don't."""

import json

import numpy as np
import pytest

import malus

onnx = pytest.importorskip("onnx")


def write_model(path, weights, size=("H", "W"), network="mine"):
    """One filter over the cells around each cell."""
    make, real, reach = onnx.helper, onnx.TensorProto.FLOAT, weights.shape[-1] // 2 - 1
    graph = make.make_graph(
        [make.make_node("Conv", ["mosaic", "w"], ["cells"], strides=[2, 2], pads=[reach] * 4)],
        network,
        [make.make_tensor_value_info("mosaic", real, (1, 1, *size))],
        [make.make_tensor_value_info("cells", real, None)],
        [onnx.numpy_helper.from_array(weights.astype(np.float32), "w")],
    )
    model = make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", 18)])
    about = {"version": 1, "network": network, "reach": reach, "layout": [[90, 45], [135, 0]]}
    make.set_model_props(model, {"malus": json.dumps(about)})
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(("channels", "size"), [(4, ("H", "W")), (16, (8, 8)), (16, (64, 64))])
def test_a_graph_of_another_shape_is_refused(tmp_path, channels, size):
    path = write_model(tmp_path / "odd.onnx", np.ones((channels, 1, 6, 6)), size)
    with pytest.raises(malus.MalusError, match=r"odd\.onnx: doesn't turn `mosaic`"):
        malus.demosaic(np.ones((20, 20)), method=path)


@pytest.mark.parametrize("noise", [0, 2])
def test_a_network_finds_no_polarization_in_the_dark(tmp_path, noise):
    """This one spreads the bright half's light 12 pixels into the other."""
    random = np.random.default_rng(0)
    path = write_model(tmp_path / "wide.onnx", random.uniform(0, 2 / 26**2, (16, 1, 26, 26)))
    mosaic = random.normal(0, noise, (32, 64))
    mosaic[:, 32:] += 1000
    wide, plain = (
        malus.demosaic(mosaic, method=method, min_signal=5 * noise)
        for method in (path, "difference")
    )
    assert np.isnan(wide["dolp"][:, :30]).all() and np.isnan(wide["aop"][:, :30]).all()
    assert (wide["s0"][:, 34:38] < 0.9 * plain["s0"][:, 34:38]).all()


def test_only_a_known_network_can_be_trained(tmp_path):
    pytest.importorskip("torch")
    from malus.learn.training import Plan, Training

    with pytest.raises(malus.MalusError, match="unknown network 'mine'"):
        Training(tmp_path, tmp_path / "a.onnx", Plan("mine", 1), print, "cpu")
