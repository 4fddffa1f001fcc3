import base64
import io
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import malus
from malus.calibration.checks import Check
from malus.calibration.page import ecm_page, sensor_page
from malus.processing.sensor import SensorCalibration
from tests.calibration.bench import BARE, Bench

GOOD = Check("plate", "retardance", 90, 89.25, 2, "degrees", True)
BAD = replace(GOOD, measured=float("nan"), passed=False)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.images = set(), [], {}, {}
        self._section = self.text["head"] = []
        self.feed(html)
        self.verdict = self.text["verdict"][0]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[key] for key in ("src", "href") if key in attributes]
        if tag == "section":
            self._section = self.text[attributes["id"]] = []
        if tag == "img":
            png = base64.b64decode(attributes["src"].split(",")[1])
            self.images[attributes["alt"]] = np.array(Image.open(io.BytesIO(png)).convert("RGB"))

    def handle_data(self, data):
        if data.strip():
            self._section.append(data.strip())


def ideal_sensor(height=8, width=10, bad=(), **keywords):
    angle = np.tile(np.float32([[90, 45], [135, 0]]), (height // 2, width // 2))
    gain = np.ones_like(angle)
    for pixel in bad:
        gain[pixel] = np.nan
    return SensorCalibration(0 * angle, gain, 0 * angle + 0.99, angle, **keywords)


@pytest.fixture(scope="module")
def bench():
    bench = Bench(5, (24, 32), variation=0.0)
    bench.calibration = malus.ecm(*bench.run())
    return bench


@pytest.mark.parametrize(
    ("failure", "checks", "verdict"),
    [
        (None, [GOOD], "Passed"),
        (None, [], "Not validated"),
        (None, [GOOD, BAD], "Failed"),
        ("the lamp flickers", [GOOD], "Failed"),
        ("", [GOOD], "Failed"),
    ],
)
def test_the_verdict(bench, failure, checks, verdict):
    for make, result in ((ecm_page, bench.calibration), (sensor_page, ideal_sensor())):
        html = make(result, failure=failure, checks=checks)
        assert list(Page(html).text)[1:5] == ["verdict", "maps", "states", "validation"]
        assert Page(html).verdict == verdict
        assert checks or "Passed" not in html
        assert Page(make(None, failure=failure, checks=checks)).verdict == "Failed"


def test_the_states_are_the_instruments(bench):
    shown = Page(ecm_page(bench.calibration, failure=None, checks=[])).text["states"]
    angles = np.reshape([float(text[:-1]) for text in shown if text.endswith("°")], (8, 2))
    _, s1, s2, s3 = np.hstack([bench.W[..., 0, 0], bench.A[..., 0, 0].T])
    truth = np.degrees([np.arctan2(s2, s1) / 2 % np.pi, np.arctan(s3 / np.hypot(s1, s2)) / 2])
    np.testing.assert_allclose(angles, truth.T, atol=0.06)


def test_users_text_stays_text_and_nothing_is_fetched():
    text = '</td></title><script>x()</script><img src="http://127.0.0.1/">{{ 7 * 7 }}&amp;'
    check = replace(GOOD, sample=text, quantity=text, unit=text)
    page = Page(sensor_page(ideal_sensor(metadata={text: text}), failure=text, checks=[check]))
    counts = [page.text[part].count(text) for part in ("verdict", "validation", "metadata")]
    assert counts == [1, 3, 2]
    assert "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_one_bad_pixel_in_five_million_shows_in_its_place():
    html = sensor_page(ideal_sensor(2048, 2448, [(1, 2447)]), failure=None, checks=[])
    status = Page(html).images["Pixels"]
    assert np.argwhere((status != status[0, 0]).any(axis=2)).tolist() == [[0, status.shape[1] - 1]]
    assert "bad: 1" in Page(html).text["maps"]
    assert max(status.shape) <= 300


def test_a_refused_fit_a_bare_dofp_camera_and_a_single_detector():
    air, references = Bench(6, (24, 32)).run(snr=200)
    with pytest.raises(malus.CalibrationError) as caught:
        malus.ecm(air + 15, [replace(r, B=r.B + 15) for r in references])
    page = Page(ecm_page(caught.value.calibration, failure=str(caught.value), checks=[]))
    assert page.text["verdict"][:3] == ["Failed", "Why:", str(caught.value)]
    assert len(page.images) == 6

    air, references = Bench(7, (12, 12), analyser="bare").run(BARE)
    page = Page(ecm_page(malus.ecm(air, references), failure=None, checks=[]))
    assert "135.0°" in page.text["states"]

    air, references = Bench(8, (1, 1)).run()
    single = malus.ecm(air[..., 0, 0], [replace(r, B=r.B[..., 0, 0]) for r in references])
    page = Page(ecm_page(single, failure=None, checks=[]))
    assert "maps" not in page.text
    assert "Analyser" in page.text["states"]
