import numpy as np
import pytest

from malus.pipeline import averaged, darks
from malus.pipeline.config import load_config
from tests.support.plugins import stages  # noqa: F401
from tests.support.polarimeters import shipped
from tests.support.running import write_config


def record(camera_rig, folder, frames, settle_ms=0, **settings):
    rng = np.random.default_rng(0)
    camera_rig.show(lambda _: rng.normal(100, 5, (32, 32)).round(), "Mono12")
    stage = {"type": "plugin", "name": "stage", "channels": {"axis": "x"}, "settle_ms": settle_ms}
    ours = {"camera": camera_rig.config(exposure_us=500), "devices": {"stage": stage}}
    config = write_config(folder, source=shipped("polarizer")["source"] | ours | settings)
    return darks.record_dark(load_config(config), folder / "dark.h5", frames)


@pytest.mark.usefixtures("stages")
def test_sliding_does_not_hide_the_noise(camera_rig, tmp_path):
    assert record(camera_rig, tmp_path, 4, sliding=True).noise == pytest.approx(5, rel=0.05)


@pytest.mark.usefixtures("stages")
def test_a_slow_cycle_is_not_taken_for_a_silent_camera(camera_rig, tmp_path, monkeypatch):
    monkeypatch.setattr(averaged, "_SILENCE_S", 0.05)
    assert record(camera_rig, tmp_path, 2, settle_ms=50).mean.mean() == pytest.approx(100, abs=0.5)
