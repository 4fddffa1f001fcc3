"""Checks that a recording or a capture holds what it claims."""

import h5py
import numpy as np

import malus
from tests.soak import scene


def check_recording(summary, maps, next_id=None):
    """`next_id` is that of the first frame after it, if the camera was paused for the stop."""
    assert summary["error"] is None, summary
    recording, lost = malus.open_recording(summary["path"]), dict(summary["lost"])
    assert (len(recording), recording.lost) == (summary["frames"], lost), summary
    assert bool(recording.flaws) == bool(lost), recording.flaws
    unstored = lost.pop("maps", 0)
    with h5py.File(summary["path"]) as file:
        ids, (numbers, exposures) = file["frame_id"][:], _check_raws(file)
        steps = file["processed"]
        angles = dict(zip(steps["raw_index"][:], steps["rotate"][:], strict=True))
        places = file["maps/raw_index"][:]
        for row, place in enumerate(places):
            stored = {name: file["maps"][name][row] for name in maps}
            scene.check_maps(stored, [numbers[place]], exposures[place], angles[place])
    assert len(places) + unstored == (len(angles) if maps else 0), f"maps miscounted: {summary}"
    accounted = len(ids) + sum(lost.values())
    if next_id is None:  # Frames may have been lost after its last.
        assert ids[-1] + 1 - ids[0] <= accounted, f"frames miscounted: {ids}, {summary}"
    else:
        assert next_id - ids[0] == accounted, f"frames miscounted: {ids} to {next_id}, {summary}"
    last = recording[-1]
    scene.check_maps(last.maps(), numbers[-1:], exposures[-1], last.rotate)


def check_capture(summary, name, average, first_number):
    recording = malus.open_recording(summary["path"])
    claims = (recording.name, len(recording), summary["frames"], recording.flaws)
    assert claims == (name, average, average, ""), claims
    with h5py.File(summary["path"]) as file:
        numbers, exposures = _check_raws(file)
        stored = {output: file["maps"][output][0] for output in recording.outputs}
    assert numbers[0] >= first_number, f"{name} has a frame from before the request"
    assert len(set(exposures)) == 1, f"{name} mixes the exposures {exposures}"
    scene.check_maps(stored, numbers, exposures[0], recording[-1].rotate)


def _check_raws(file):
    numbers, exposures = file["camera_timestamp_ns"][:], file["exposure_us"][:]
    assert len(file["raw"]) == len(numbers) > 0
    assert (np.diff(numbers) > 0).all(), f"out of order: {numbers}"
    for index, number in enumerate(numbers):
        scene.check_raw(file["raw"][index], number, exposures[index])
    return numbers, exposures
