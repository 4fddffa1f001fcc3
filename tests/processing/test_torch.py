import numpy as np
import pytest

import malus
from tests.support import oracle
from tests.support.backends import activate

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        activate("gpu", monkeypatch)
    return request.param


def test_tensors_in_tensors_out(device):
    M = oracle.random_mueller(np.random.default_rng(0), (9, 20)).astype(np.float32)
    tensor = torch.from_numpy(M).to(device)
    maps, turned = malus.decompose(tensor), malus.rotate(tensor, 20)
    assert all(t.device.type == device for t in (*maps.values(), turned))
    np.testing.assert_equal({n: t.cpu().numpy() for n, t in maps.items()}, malus.decompose(M))
    address = turned.data_ptr()
    assert malus.flip(tensor, "up-down", out=turned).data_ptr() == address
    np.testing.assert_array_equal(turned.cpu(), malus.flip(M, "up-down"))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "bfloat16"])
def test_any_dtype_and_strides(device, dtype):
    mosaic = np.random.default_rng(1).integers(1, 200, (20, 12))
    tensor = torch.from_numpy(mosaic).to(device, getattr(torch, dtype)).T
    np.testing.assert_array_equal(
        malus.demosaic(tensor)["dolp"].cpu(), malus.demosaic(mosaic.T)["dolp"]
    )


def test_gradients_are_refused():
    with pytest.raises(malus.MalusError, match="detach"):
        malus.demosaic(torch.ones(8, 8, requires_grad=True))
