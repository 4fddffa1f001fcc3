from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak import driver
from tests.soak.driver import Soak
from tests.support.gentl import cached

pytestmark = pytest.mark.timeout(900)


def test_a_minute_of_everything_at_once(tmp_path):
    cached("shim.cti")
    print(Soak(tmp_path, seed=0).run(50))


def test_the_soak_finds_planted_flaws(tmp_path, monkeypatch):
    cached("shim.cti")
    monkeypatch.setattr(driver, "_TRIES", 1)
    monkeypatch.setattr(driver, "_SETTLING_S", 0)
    found = {"leak": "leak: .*objects.*other handles", "tear": "is torn", "miscount": "miscount"}

    def soak(flaw):
        (folder := tmp_path / flaw).mkdir()
        with pytest.raises(AssertionError, match=found[flaw]):
            Soak(folder, 0, (64, 96), "tests.soak.flawed").run(0)

    with ThreadPoolExecutor(len(found)) as pool:
        list(pool.map(soak, found))
