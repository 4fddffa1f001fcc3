import numpy as np
import pytest

from malus.acquisition import files
from malus.acquisition.files import FileSettings
from malus.errors import FileError

INTO = np.empty((4, 6), np.uint16)


@pytest.fixture
def folder(tmp_path):
    for number in (1, 2, 4095):
        np.save(tmp_path / f"frame{number}.npy", np.full((4, 6), number, np.uint16))
    return tmp_path


class Clock:
    """Like the real one, it oversleeps."""

    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 0.002


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(files, "time", Clock())
    return files.time


def values(source, count):
    return [source.read(INTO, 1) and int(INTO[0, 0]) for _ in range(count)]


def test_every_frame_comes_once(folder):
    source = FileSettings(path=folder).open()
    assert (source.info.shape, source.info.dtype, source.info.live) == ((4, 6), np.uint16, False)
    captures = [source.read(INTO, 0) for _ in range(3)]
    assert [(c.frame_id, c.saturation) for c in captures] == [(0, 65535), (1, 65535), (2, 4095)]
    for _ in range(2):
        with pytest.raises(EOFError):
            source.read(INTO, 0)
    assert not source.lost
    source.close()


def test_paths_start_at_the_config(folder):
    config = {"type": "files", "path": ["frame2.npy", "*.npy"], "fps": "1e3", "loop": "on"}
    source = FileSettings.model_validate(config, context={"folder": folder}).open()
    assert values(source, 6) == [2, 1, 2, 4095, 2, 1]
    assert source.read(INTO, 1).frame_id == 6


def test_a_loop_keeps_as_many_frames_as_fit_the_budget(folder, monkeypatch):
    monkeypatch.setattr(files, "CACHE_BYTES", 2 * INTO.nbytes)
    source = FileSettings(path=folder, loop=True).open()
    assert values(source, 3) == [1, 2, 4095]
    for path in folder.iterdir():
        np.save(path, np.full((4, 6), 9, np.uint16))
    assert values(source, 3) == [1, 2, 9]


def test_the_rate_does_not_drift(folder, clock):
    source = FileSettings(path=folder, loop=True, fps=50).open()
    clock.now = 200
    values(source, 501)
    assert clock.now == pytest.approx(210, abs=0.003)


def test_a_timeout_loses_no_frame(folder, clock):
    source = FileSettings(path=folder, fps=0.4).open()
    assert values(source, 7) == [1, None, None, 2, None, None, 4095]


def test_a_long_hold_up_is_not_followed_by_a_race(folder, clock):
    source = FileSettings(path=folder, loop=True, fps=10).open()
    values(source, 1)
    clock.now = 200
    values(source, 11)
    assert clock.now == pytest.approx(201, abs=0.003)


def test_a_frame_with_another_dark_is_refused(tmp_path):
    for number, level in enumerate([5, 5, 6]):
        np.savez(tmp_path / f"{number}.npz", mosaic=np.ones_like(INTO), dark=np.full((4, 6), level))
    source = FileSettings(path=tmp_path).open()
    assert values(source, 2) == [1, 1]
    with pytest.raises(FileError, match=r"2\.npz.*another dark.*0\.npz"):
        source.read(INTO, 0)
