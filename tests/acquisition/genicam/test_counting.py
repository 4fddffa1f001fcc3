import numpy as np
import pytest

from malus.acquisition.genicam.counting import FrameCount


@pytest.mark.parametrize(
    ("ids", "numbers"),
    [
        ([7, 8, 11], [0, 1, 4]),
        ([65534, 65535, 1, 2], [0, 1, 2, 3]),
        ([65535, 0, 1], [0, 1, 2]),
        ([65533, 3], [0, 5]),
        ([65535, 65536, 65538], [0, 1, 3]),
        ([2**32 - 1, 0, 1], [0, 1, 2]),
        ([500, 1, 2], [0, 2, 3]),
        ([2**40, 1], [0, 2]),
        ([0, 0, 0], [0, 1, 2]),
        ([None, None], [0, 1]),
    ],
)
def test_numbers_rise_through_wraps_and_restarts(ids, numbers):
    count = FrameCount()
    assert [count.deliver(camera_id) for camera_id in ids] == numbers
    assert count.lost.total() == numbers[-1] + 1 - len(ids)


def test_each_frame_keeps_its_place_through_random_losses():
    fates = np.random.default_rng(1).choice(
        ["good", "missing", "incomplete", "short"], 150_000, p=[0.9, 0.04, 0.03, 0.03]
    )
    fates[[0, -1]] = "good"
    count = FrameCount()
    for number, fate in enumerate(fates.tolist()):
        if fate == "good":
            assert count.deliver(1 + (60_000 + number) % 65535) == number
        elif fate != "missing":
            count.lose(fate)
    assert count.lost == {f: (fates == f).sum() for f in ("missing", "incomplete", "short")}
