import signal
import subprocess

import numpy as np
import pytest

import malus
from tests.support import oracle
from tests.support.backends import activate
from tests.support.networks import needs_runtime, scene, write_scenes
from tests.support.running import MALUS

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = needs_runtime

from malus.learn import forknet, patches, training  # noqa: E402
from malus.learn.export import load_parameters  # noqa: E402
from malus.learn.optimiser import Soap  # noqa: E402
from malus.learn.patches import Patches  # noqa: E402
from malus.learn.training import NETWORKS, Plan, Training  # noqa: E402
from malus.processing.models import SHIPPED, Model, model_path  # noqa: E402

FOUR = ("i0", "i45", "i90", "i135")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(training, "_BATCH", 2)


def advanced(run, step):
    while run.step < step:
        run.advance()
    return run


def in_torch(name, path, mosaic, layout=oracle.SONY):
    load_parameters(network := NETWORKS[name](layout), name, path)
    wide = torch.from_numpy(np.pad(mosaic, 12, "reflect")).float()
    return network.images(wide[None, None])[0, :, 12:-12, 12:-12].detach().numpy()


def test_the_published_network_has_the_paper_s_size():
    assert sum(p.numel() for p in forknet.PublishedForkNet(oracle.SONY).parameters()) == 87_987


def test_the_angle_s_loss_wraps():
    def at(*degrees):
        twice = 2 * torch.tensor(degrees).deg2rad().view(1, 1, 1, -1)
        return twice.cos(), twice.sin()

    predicted = torch.cat(at(179.0, 45.0, 100.0), 1)
    errors, *_ = forknet.ForkNet(oracle.SONY).compare_angles(predicted, *at(1.0, 134.0, 10.5))
    np.testing.assert_allclose(errors.rad2deg().flatten(), [-2, -89, 89.5], atol=1e-3)


def test_the_optimiser_beats_adam_on_an_ill_conditioned_fit():
    random = torch.Generator().manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(12, 12, generator=random))[0] * torch.logspace(-2, 0, 12)
    truth, (ours, theirs) = torch.randn(3, 12, generator=random), torch.zeros(2, 3, 12)
    soap, adam = Soap([ours.requires_grad_()]), torch.optim.Adam([theirs.requires_grad_()])
    for step in range(1, 601):
        x = mixing @ torch.randn(12, 16, generator=random)
        for weight in (ours, theirs):
            ((weight - truth) @ x).abs().mean().backward()
        adam.param_groups[0]["lr"] = rate = 0.05 * (1 - step / 601)
        soap.step(step, rate)
        adam.step()
        adam.zero_grad()
    assert (ours - truth).norm() < (theirs - truth).norm() / 3


def test_patches_are_physical_scenes_and_repeat():
    """Crossed pairs sum alike only if turning and mirroring permute the images rightly."""
    truth = np.array(list(scene(0).values()), np.float32)
    batch = Patches([truth], 40, 7, 300).batch(3, 60)
    np.testing.assert_array_equal(batch, Patches([truth], 40, 7, 300).batch(3, 60))
    excess = batch[:, 0] + batch[:, 2] - batch[:, 1] - batch[:, 3]
    assert np.median(abs(excess.mean((1, 2)))) < 1e-3 and batch.min() >= 0


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("layout", [oracle.SONY, ((0, 90), (45, 135))])
def test_the_shipped_graphs_are_today_s_networks(name, layout):
    mosaic = oracle.sample_mosaic(scene(9), layout)
    mosaic[:30, :30], mosaic[-30:, -30:] = 0, 0.5
    cells = Model(model_path(name, layout)).cells(np.pad(mosaic, 12, "reflect").astype(np.float32))
    found = cells.transpose(0, 3, 1, 4, 2).reshape(4, 120, 136)[:, 12:-12, 12:-12]
    assert np.abs(found - in_torch(name, model_path(name, layout), mosaic, layout)).max() < 1e-4


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_few_steps_learn_and_export(scenes, tmp_path, monkeypatch, name, device):
    gpu = activate("gpu", monkeypatch) if device == "cuda" else None
    monkeypatch.setattr(training, "_WARM_UP_STEPS", 5)
    monkeypatch.setattr(training, "_VALIDATIONS", 2)
    path, said = tmp_path / "mine.onnx", []
    run = Training(scenes, path, Plan(name, 70), said.append, device)
    run._validate()
    advanced(run, 70).finish()
    before, after = (float(line.split(" S0 ")[1].split()[0]) for line in (said[1], said[-1]))
    assert after > before + 0.5 and list(tmp_path.iterdir()) == [path]
    mosaic = oracle.sample_mosaic(scene(8))
    found = np.array(list(malus.demosaic(mosaic, FOUR, Model(path)).values()))
    assert np.abs(found - in_torch(name, path, mosaic)).max() < 1e-4
    if name not in SHIPPED:
        with pytest.raises(malus.MalusError, match="can't measure AoP"):
            malus.demosaic(mosaic, method=path)
        return
    gpu, corner = gpu or activate("cuda-on-host", monkeypatch), mosaic[:15, :22].copy()
    on_gpu = np.array(list(gpu(malus.demosaic, corner, FOUR, Model(path)).values()))
    assert np.abs(on_gpu - list(malus.demosaic(corner, FOUR, path).values())).max() < 3e-6


def test_a_resumed_run_ends_as_an_unbroken_one(scenes, tmp_path):
    def start(name, seed=1):
        return Training(scenes, tmp_path / name, Plan("learned", 14, seed), print, "cpu")

    def weights(run):
        return torch.cat([p.flatten() for p in advanced(run, 14)._network.parameters()])

    advanced(start("a.onnx"), 11).save()
    assert (resumed := start("a.onnx")).step == 11
    assert torch.equal(weights(resumed), unbroken := weights(start("b.onnx")))
    assert not torch.equal(weights(start("c.onnx", seed=2)), unbroken)
    with pytest.raises(malus.MalusError, match=r"a\.onnx\.checkpoint: .*other scenes or options"):
        start("a.onnx", seed=2)
    (tmp_path / "a.onnx.checkpoint").write_bytes(b"PK\3\4")
    with pytest.raises(malus.MalusError, match=r"a\.onnx\.checkpoint: is cut short"):
        start("a.onnx")


def test_mistakes(scenes, tmp_path):
    (taken := tmp_path / "taken.onnx").write_text("mine")
    for folder, output, start, cause in (
        (scenes, taken, None, "exists already"),
        (scenes, tmp_path / "a.pt", None, r"end in \.onnx"),
        (scenes / "scene0", tmp_path / "a.onnx", None, "has one scene"),
        (scenes, tmp_path / "a.onnx", "forknet", "holds the network 'forknet'"),
    ):
        with pytest.raises(malus.MalusError, match=cause):
            Training(folder, output, Plan("learned", 1, start=start), print, "cpu")
    assert list(tmp_path.iterdir()) == [taken]


def test_the_command_fine_tunes_and_goes_on_after_a_stop(scenes, tmp_path):
    arguments = [*MALUS, "train", scenes, "-o", "mine.onnx", "--from", "learned", "--steps", "40"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if line.startswith("step 4:"))
        first.send_signal(signal.SIGINT)
        assert "Repeat the command" in first.stderr.read() and first.wait() == 1
    second = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert second.returncode == 0 and "Going on from step" in second.stderr, second.stderr
    mosaic = oracle.sample_mosaic(scene(8))
    tuned, shipped, plain = (
        malus.demosaic(mosaic, "s0", method)["s0"]
        for method in (tmp_path / "mine.onnx", "learned", "difference")
    )
    assert np.std(tuned - shipped) < np.std(plain - shipped) / 2


@pytest.mark.parametrize("shape", [(80, 80), (150, 97), (90, 700), (301, 300)])
def test_copies_of_a_scene_have_no_empty_corner(shape):
    copies = patches._copies(np.ones((4, *shape), np.float32), 64)
    assert all(min(copy.shape[1:]) >= 64 and abs(copy - 1).max() < 1e-4 for copy in copies)
    assert shape != (301, 300) or len(copies) == 10
