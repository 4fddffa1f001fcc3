import numpy as np
import pytest

from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from tests.support.calibrating import run
from tests.support.running import write_config
from tests.viewer.support import choose, is_striped_red, panel, patch, press, rows, saved, until


def test_panels_show_the_picture_and_the_chosen_colour(view, tmp_path):
    def planes(*values):
        return np.multiply.outer(values, np.ones((20, 30))).astype(np.float32)

    maps = {"s0": planes(10, 20, 30), "dolp": planes(0.1, 0.2, 0.3), "aop": planes(10, 20, 30)}
    maps |= {"rgb": planes(1, 0.5, 0.25), "saturated": planes(0, 0, 1) > 0}
    window = view(saved(tmp_path, **maps))
    assert window.feed.frames == 1
    assert window.board.keys == ["rgb", "s0", "dolp", "aop"]
    assert (patch(window, "rgb", 2, 2, 8, 8) == (255, 128, 64)).all()
    assert rows(window.probe.table)["dolp[B]"] == ["0.3000"]
    assert panel(window, "dolp").note.text() == "green"
    assert not is_striped_red(patch(window, "dolp", 2, 2, 8, 8))
    press(window, "7")
    assert is_striped_red(patch(window, "dolp", 2, 2, 8, 8))
    assert panel(window, "dolp").note.text() == "blue"
    assert set(panel(window, "s0").look.values) == {30}


@pytest.mark.parametrize("name", ["maps.npz", "maps.mat", "maps.ome.tif"])
def test_one_colour_frame_is_told_from_three_mono_ones(view, tmp_path, name):
    mosaic = np.full((32, 48), 50, np.uint8)
    np.save(tmp_path / "one.npy", mosaic)
    np.savez(tmp_path / "three.npz", mosaic=[mosaic] * 3)
    for given, colour, frames, planes in ("one.npy", "RGGB", 1, (3,)), ("three.npz", "mono", 3, ()):
        out = tmp_path / f"{colour}-{name}"
        run("process", tmp_path / given, "--colour", colour, "--outputs", "s0,dolp", "-o", out)
        window = view(out)
        assert (window.feed.frames, window.board.shot.maps["s0"].shape[:-2]) == (frames, planes)


def test_a_colour_stream_and_its_recording_compute_what_is_chosen(view, tmp_path):
    def check(window):
        assert window.commands["Red"].isVisible()
        red, green, blue = np.median(patch(window, "rgb", 15, 15, 20, 20), (0, 1))
        assert red > 1.4 * max(green, blue)
        choose(window, "s0", "S1")
        until(lambda: "s1" in window.board.shot.maps)
        assert window.board.shot.maps["s1"].shape == (3, 160, 192)
        assert np.ptp(patch(window, "s1", 2, 2, 90, 60)) > 100

    source = {"type": "simulated_dofp", "width": 192, "height": 160, "fps": 20, "colour": "GBRG"}
    config, path = load_config(write_config(tmp_path, source=source)), tmp_path / "run.h5"
    with Pipeline(config, path) as pipeline:
        check(window := view(pipeline.publisher.endpoint))
        window.close()
    check(view(path))
