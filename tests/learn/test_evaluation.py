import cv2
import numpy as np
import pytest
import tifffile

import malus
from malus.learn.evaluation import evaluate
from malus.learn.scenes import find_scenes, read_scene
from malus.processing.models import model_path
from tests.support import oracle
from tests.support.networks import needs_runtime, scene, scores, write_scenes
from tests.support.running import assert_refused, command


@needs_runtime
def test_the_command_scores_every_method(tmp_path):
    result = command("evaluate", write_scenes(tmp_path, 2), "--model", model_path("learned"))
    rows = [line.rsplit(maxsplit=4) for line in result.stdout.splitlines()[1:]]
    table = {name: [float(number) for number in numbers] for name, *numbers in rows}
    assert len(table) == 8 and all(row[3] > 0 for row in table.values()), result.stderr
    assert table[str(model_path("learned"))][:3] == table["learned"][:3]
    for method in ("bilinear", "bicubic", "difference", "ratio"):
        each = [
            scores(oracle.demosaic(oracle.sample_mosaic(s), method), s) for s in map(scene, (0, 1))
        ]
        np.testing.assert_allclose(table[method][:3], np.mean(each, 0), atol=0.011)
    assert_refused(command("evaluate", tmp_path / "none"), "none")


def test_the_known_scores_of_the_filters(data):
    known = {
        "bilinear": (43.06, 32.57, 7.09),
        "bicubic": (44.20, 33.18, 6.58),
        "difference": (46.05, 35.05, 5.34),
    }
    found = evaluate(find_scenes(data / "scenes" / "test"), {name: name for name in known}, list)
    for name, expected in known.items():
        np.testing.assert_allclose(found[name].scores, expected, atol=0.011)


def test_scenes_as_people_save_them(tmp_path):
    images = scene(0, (81, 83))
    for name in ("rgb", "tiff"):
        (tmp_path / name).mkdir()
    for angle, image in images.items():
        words = (image * 65535).round().astype(np.uint16)
        cv2.imwrite(str(tmp_path / "rgb" / f"{angle}.png"), np.dstack([0 * words, words, ~words]))
        tifffile.imwrite(tmp_path / "tiff" / f"{angle}.TIF", words, byteorder=">")
    np.savez(tmp_path / "maps.npz", **{f"i{angle}": image for angle, image in images.items()})
    (tmp_path / "notes.txt").write_text("three scenes")
    paths = find_scenes(tmp_path)
    assert len(paths) == 3
    for path in paths:
        np.testing.assert_allclose(read_scene(path), list(images.values()), atol=1e-5)
    assert evaluate(paths[:1], {"cells": "superpixel"}, list)["cells"].scores.s0_db > 25


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "scene0: has no images named 90"),
        (lambda path: path.write_bytes(b""), r"90\.png: .*empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), r"90\.png: is cut short"),
        (lambda path: cv2.imwrite(str(path), np.ones((90, 90), np.uint16)), "differ in size"),
        (lambda path: path.write_bytes(cv2.imencode(".jpg", np.ones((96, 112), "u1"))[1]), "JPEG"),
    ],
)
def test_bad_scenes_are_named(tmp_path, spoil, cause):
    spoil(write_scenes(tmp_path, 1) / "scene0" / "90.png")
    with pytest.raises(malus.MalusError, match=cause):
        read_scene(tmp_path / "scene0")
