import csv

import numpy as np
import pytest
from PySide6.QtWidgets import QFileDialog

import malus
from malus.errors import FileError
from malus.optics.outputs import DOFP, MUELLER
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from malus.storage.maps import MapStyle, write_maps
from malus.viewer import trace
from malus.viewer.shot import Shot
from malus.viewer.trace import Box, Trace, measure
from tests.support.running import write_config
from tests.viewer.support import drag, panel, press, rows, saved, spot, until


@pytest.mark.parametrize("ending", ["npz", "mat", "ome.tif"])
@pytest.mark.parametrize("frames", [None, 4])
def test_each_format_of_maps_opens_at_any_frame(view, tmp_path, ending, frames):
    random, path = np.random.default_rng(1), tmp_path / f"maps.{ending}"
    stack = {
        "intensity": random.random((4, 20, 30), np.float32),
        "mueller": random.random((4, 4, 4, 20, 30), np.float32),
        "eigenvalues": random.random((4, 4, 20, 30), np.float32),
        "admissible": random.random((4, 20, 30)) > 0.5,
    }
    with write_maps(path, dict.fromkeys(stack, MapStyle("", None, "gray")), frames=frames) as out:
        for index in range(frames or 1):
            out.add({name: values[index] for name, values in stack.items()})
    window = view(path)
    assert window.timeline.isVisible() == bool(frames)
    press(window, "End", "Left")
    index = 2 if frames else 0
    until(lambda: window.board.shot.number == index and not window.feed.reading)
    for name, values in stack.items():
        np.testing.assert_array_equal(window.board.shot.maps[name], values[index], strict=True)
    assert rows(window.probe.table)["mueller[2,3]"] == [
        f"{stack['mueller'][index, 2, 3, 10, 15]:.4f}"
    ]


@pytest.mark.parametrize(("kind", "outputs"), [("dofp", DOFP), ("mueller", MUELLER)])
def test_a_recording_computes_whatever_is_chosen(view, tmp_path, kind, outputs):
    source = {"type": f"simulated_{kind}", "width": 64, "height": 48, "fps": 50}
    path = tmp_path / "run.h5"
    with Pipeline(load_config(write_config(tmp_path, source=source)), path) as pipeline:
        until(lambda: pipeline.statistics().published > 5)
    window = view(path)
    assert set(outputs) < set(window.board.views)
    window.timeline.slider.setValue(3)
    press(window, "3" if kind == "dofp" else "4")
    name = "i45" if kind == "dofp" else "mueller_normalized"
    until(lambda: name in window.board.shot.maps and window.board.shot.number == 3)
    np.testing.assert_allclose(window.board.shot.maps[name], malus.open_recording(path)[3][name])
    assert window.timeline.position.text().startswith("frame 3 of")
    assert window.timeline.position.text().endswith(" s")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"raw": np.zeros((4, 4))}, "malus process"),
        ({"s0": np.zeros(4)}, r"has shape \(4,\)"),
        ({"s0": np.zeros((0, 4))}, "has shape"),
        ({"s0": np.zeros((4, 4)), "dolp": np.zeros((4, 5))}, "like the others"),
        ({"mueller": np.zeros((9, 9, 4, 4))}, "4, 4, H, W"),
        ({"s0": np.full((4, 4), "text")}, "integers or floats"),
    ],
)
def test_other_files_are_refused(view, tmp_path, arrays, words):
    with pytest.raises(FileError, match=words):
        view(saved(tmp_path, **arrays))


def test_a_file_that_goes_away_is_reported(view, tmp_path):
    window = view(path := saved(tmp_path, s0=np.ones((3, 8, 8))))
    path.unlink()
    press(window, "Space")
    until(lambda: "maps.npz" in window.banner.text())
    assert not window.commands["Play"].isChecked()


def test_playing_traces_every_frame_into_a_csv(view, tmp_path):
    shape, frames = (5, 80, 120), np.arange(5.0)[:, None, None]
    wobble = np.where(np.arange(120) % 2, 2.0, -2.0)
    aop = np.broadcast_to((178 + frames + wobble) % 180, shape)
    s0 = np.broadcast_to(100 * frames + np.arange(120), shape).copy()
    s0[:, 20, 30:40] = np.nan
    window = view(saved(tmp_path, s0=s0, aop=aop))
    press(window, "N")
    assert window.regions.regions["A"].box == (55, 35, 10, 10)
    until(lambda: rows(window.regions.table))
    shown = panel(window, "aop")
    drag(shown.canvas, spot(shown, 58, 38), spot(shown, 33, 23))
    drag(shown.canvas, spot(shown, 40, 30), spot(shown, 50, 26))
    assert window.regions.regions["A"].box == (30, 20, 20, 6)
    assert window.regions.regions["A"].outlines[0].pos().toTuple() == (30, 20)
    press(window, "Space")
    until(lambda: rows(window.regions.table).get("aop") == ["2.00°", "2.00°", "120"])
    press(window, "Ctrl+E")
    (dialog := window.findChild(QFileDialog)).selectFile(str(tmp_path / "trace"))
    dialog.accept()
    until(lambda: "Saved" in window.banner.text())
    with (tmp_path / "trace.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    assert [(row["frame"], row["output"]) for row in table] == [
        (str(frame), name) for frame in range(5) for name in ("s0", "aop")
    ]
    for frame, (light, angle) in enumerate(zip(table[::2], table[1::2], strict=True)):
        part = s0[frame, 20:26, 30:50]
        assert float(light["mean"]) == pytest.approx(np.nanmean(part), rel=1e-6)
        assert float(light["sd"]) == pytest.approx(np.nanstd(part), rel=1e-6)
        assert (light["pixels"], light["x"], light["height"]) == ("110", "30", "6")
        assert abs((float(angle["mean"]) - 178 - frame + 90) % 180 - 90) < 1e-3
    window.commands["Remove region"].trigger()
    assert not window.regions.isVisible()


def test_circular_retardance_wraps_at_half_a_turn():
    values = np.float32([[175, -177]])
    shot = Shot({"circular_retardance": values}, MUELLER, 0, None)
    mean, sd, _ = measure(shot, Box(0, 0, 2, 1)).statistics["circular_retardance"]
    assert (mean, sd) == pytest.approx((179, 4), abs=0.01)
    shot = Shot({"circular_retardance": -values}, MUELLER, 0, None)
    assert measure(shot, Box(0, 0, 2, 1)).table[0, 0] == pytest.approx(-179, abs=0.01)


def test_a_long_trace_keeps_its_whole_span_in_bounded_memory():
    reading = measure(Shot({"s0": np.ones((1, 1))}, DOFP, 0, None), Box(0, 0, 1, 1))
    long, count = Trace(), 12 * trace.CAPACITY
    for frame in range(count):
        long.add(frame, reading._replace(frame=frame))
    kept = [each.frame for each in long.readings()]
    assert trace.CAPACITY // 2 <= len(kept) <= trace.CAPACITY
    assert np.diff([0, *kept, count]).max() <= 16
