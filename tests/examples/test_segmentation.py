import re
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import malus
from tests.support import oracle
from tests.support.running import serving

torch = pytest.importorskip("torch")
FOLDER = Path(__file__).parents[2] / "examples" / "segmentation"
SCRIPTS = ("tissue", "unet", "train", "stage", "live")


@pytest.fixture
def app(monkeypatch):
    """The scripts as modules, and `run` to call one as its command would."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script.__file__, *map(str, arguments)])
        script.main()

    monkeypatch.syspath_prepend(FOLDER)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield SimpleNamespace(run=run, **{name: import_module(name) for name in SCRIPTS})
    torch.set_num_threads(threads)
    for name in SCRIPTS:
        del sys.modules[name]


def test_only_polar_aware_samples_look_like_the_turned_specimen(app):
    def turning():
        return malus.Augment("mueller", rotate=1, flip_left_right=0, flip_up_down=0, seed=0)

    M, labels = (torch.from_numpy(array[None]) for array in app.tissue.specimen(0))
    angle = turning()(M[0])["angle"]
    turned, classes = (torch.from_numpy(array[None]) for array in app.tissue.specimen(0, angle))
    errors = []
    for prepare in (app.train.polar_aware, app.train.spatial_only):
        x, target = prepare(M.float(), labels, turning())
        assert (target == classes)[target != -100].float().mean() > 0.95
        errors.append((x - app.unet.normalized(turned)).abs().amax(1)[classes == 2].median())
    assert errors[0] < 0.003 < 0.03 < errors[1]


def test_scores(app):
    truth, found = torch.tensor([0, 1, 1, 2, 3, 3]), torch.tensor([1, 1, 0, 2, 3, 0])
    expected = np.mean([1 / 2, 1, 2 / 3]), np.mean([1 / 3, 1, 1 / 2])
    assert app.train.dice_and_iou(found, truth) == pytest.approx(expected)


def test_the_experiment_runs(app, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(app.train, "TEST", range(100, 101))
    app.run(app.train, tmp_path / "model.pt", "--steps", 1)
    rows = re.findall(
        r"^\| (\S+) \|(?: [01]\.\d+ \+- 0\.\d+ \|){6}$", capsys.readouterr().out, re.M
    )
    assert rows == ["none", "noise", "spatial-only", "polar-aware"]
    app.unet.UNet().load_state_dict(torch.load(tmp_path / "model.pt"))


def test_a_model_learns_and_says_live_what_it_says_offline(app, tmp_path, capsys):
    training = app.train.dataset(app.train.TRAINING, (0,))
    model = app.train.train(*training, app.train.polar_aware, seed=0, steps=60)
    assert app.train.dice_and_iou(model.segment(training[0]), training[1])[0] > 0.8
    torch.save(model.state_dict(), tmp_path / "model.pt")
    app.run(app.stage, tmp_path)
    with np.load(tmp_path / "stage.npz") as file:
        arrays = dict(file)
    arrays["B"][-1, 1, 2, 22:25, 22:25] = 65535  # A glint.
    np.savez(tmp_path / "stage.npz", **arrays)
    with serving("run", tmp_path / "stage.yaml") as (_, endpoint):
        app.run(app.live, tmp_path / "model.pt", endpoint)
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith("frame 6:") and lines[-1].endswith("9 pixels not measured")
    assert len(lines) > 1
    for line in lines[:-1]:
        frame, *said = map(float, re.findall(r"[\d.]+", line))
        B = oracle.stack(arrays["B"][int(frame)])
        M = oracle.image(np.linalg.inv(arrays["A"]) @ B @ np.linalg.inv(arrays["W"]))
        [classes] = model.segment(torch.from_numpy(M[None]).float()).numpy()
        percent = 100 * (classes == 3).sum() / (classes > 0).sum()
        assert said == pytest.approx([percent, *np.argwhere(classes == 3).mean(0)], abs=0.3)
