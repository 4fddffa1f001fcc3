import numpy as np

from malus.acquisition.source import Capture, SourceInfo
from malus.pipeline.levels import dark_conditions
from malus.storage.dark import Dark


def conditions(details, **capture):
    info = SourceInfo("camera", (4, 4), np.dtype("u1"), details=details)
    return dark_conditions(info, Capture(0, **capture))


def test_a_dark_depends_on_raw_features_but_not_on_the_saturation_level():
    details = {"GainRaw": 400, "BlackLevel": 2.0}
    dark = Dark(np.zeros((4, 4), "f4"), 1, 2, conditions(details, saturation=255.0))
    assert dark.misfits(conditions(details, saturation=250.0)) == []
    assert dark.misfits(conditions(details | {"GainRaw": 0})) == ["GainRaw was 400, and is 0"]
    assert dark.misfits(conditions(details | {"BlackLevel": 5.0})) == [
        "BlackLevel was 2.0, and is 5.0"
    ]
