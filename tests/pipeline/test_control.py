import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import malus
from malus.errors import DeviceError, InputError, StreamError
from malus.kernels import cpu, launch
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from malus.stream.keys import make_keys
from malus.stream.link import Link
from malus.stream.subscriber import Subscriber
from tests.support import oracle
from tests.support.running import no_overruns, streaming, write_config  # noqa: F401

DOFP = {"type": "simulated_dofp", "width": 96, "height": 96, "fps": 30, "bits": 16, "noise": False}
MUELLER = DOFP | {"type": "simulated_mueller", "width": 48, "height": 48}


@contextmanager
def controlled(folder, source=DOFP, **sections):
    with streaming(folder, source=source, **sections) as (pipeline, frames):
        yield malus.Control(pipeline.publisher.endpoint), frames
        pipeline.wait(0)


def until(frames, **settings):
    """The frames up to the first with these settings."""
    seen = [next(frames)]
    while not settings.items() <= {**seen[-1].header, **seen[-1].settings}.items():
        seen.append(next(frames))
    return seen


def test_each_header_has_the_exposure_and_gain_of_its_own_frame(tmp_path):
    with controlled(tmp_path, DOFP | {"fps": 200}) as (control, frames):
        seen = [next(frames)]
        for change in ({"exposure_us": 1000}, {"gain_db": 6}, {"exposure_us": 300, "gain_db": 20}):
            control.adjust(**change)
            seen += until(frames, **change)
    assert len({(frame.exposure_us, frame.gain_db) for frame in seen}) == 4
    light = [f["s0"].mean() / (f.exposure_us * 10 ** (f.gain_db / 20)) for f in seen]
    assert light == pytest.approx([light[0]] * len(seen), rel=1e-3)


def test_a_camera_takes_an_exposure_and_refuses_a_gain_beyond_its_range(camera_rig, tmp_path):
    camera_rig.show(np.full((32, 32), 100, np.uint16))
    with controlled(tmp_path, camera_rig.config(exposure_us=2000)) as (control, frames):
        control.adjust(exposure_us=4000)
        with pytest.raises(DeviceError, match="99"):
            control.adjust(gain_db=99)
        assert until(frames, exposure_us=4000)[-1].gain_db == 0


def test_a_pipeline_without_a_transform_can_turn_and_flip(backend, tmp_path):
    with controlled(tmp_path, device=backend.device) as (control, frames):
        plain = next(frames)
        assert (plain.settings["rotate"], plain.settings["flip"]) == (0, "none")
        control.set_transform(rotate=90)
        turned = until(frames, rotate=90)[-1]
        control.set_transform(flip="left-right")
        both = until(frames, flip="left-right")[-1]
        control.set_transform(rotate=0, flip="none")
        back = until(frames, rotate=0, flip="none")[-1]
    assert both.settings["rotate"] == 90
    for frame, move, aop in (
        (turned, np.rot90, plain["aop"] + 90),
        (both, lambda image: np.rot90(np.fliplr(image)), 90 - plain["aop"]),
    ):
        assert np.allclose(frame["s0"], move(plain["s0"]), rtol=1e-5)
        assert oracle.wrapped(frame["aop"] - move(aop))[frame["dolp"] > 0.01].max() < 0.01
    assert all(back[name].tobytes() == plain[name].tobytes() for name in plain)


def test_outputs_change_while_running(backend, tmp_path):
    with controlled(tmp_path, MUELLER, outputs="intensity", device=backend.device) as (
        control,
        frames,
    ):
        with Subscriber(control.endpoint, "intensity", timeout=20) as naming:
            control.set_outputs(["mueller", "depolarization"])
            with pytest.raises(StreamError, match="no longer computes intensity"):
                list(naming)
        assert control.describe()["planes"]["mueller"].shape == (4, 4, 48, 48)
        seen = until(frames, outputs="mueller,depolarization")
    assert [frame.sequence for frame in seen] == list(range(len(seen)))
    assert all(",".join(frame) == frame.settings["outputs"] for frame in seen)
    assert np.allclose(seen[-1]["mueller"][0, 0], seen[0]["intensity"])
    expected = oracle.decompose(seen[-1]["mueller"].astype(float))["depolarization"]
    assert np.allclose(seen[-1]["depolarization"], expected, atol=1e-4)


@pytest.mark.parametrize("source", [DOFP, MUELLER], ids=["dofp", "mueller"])
def test_no_change_compiles_on_the_compute_thread(source, tmp_path, monkeypatch):
    compilers, code = set(), cpu._Code
    monkeypatch.setattr(
        cpu, "_Code", lambda *given: compilers.add(threading.current_thread().name) or code(*given)
    )
    launch._compile.cache_clear()
    with controlled(tmp_path, source, processing={"average": 2}) as (control, frames):
        *_, first, second = control.describe()["description"]["computable"]
        for change in ({"rotate": 10}, {"rotate": 180}, {"flip": 45}, {"rotate": 11}):
            control.set_transform(**change)
            until(frames, **change)
        control.set_outputs([first, second])
        until(frames, outputs=f"{first},{second}")
        control.set_transform(rotate=0, flip="none")
        until(frames, flip="none")
    assert compilers == {"MainThread", "malus-control"}


@pytest.mark.usefixtures("no_overruns")
def test_a_recording_replays_every_change_bit_for_bit(tmp_path):
    with controlled(tmp_path, DOFP | {"noise": True}) as (control, frames):
        assert control.statistics()["recording"] is None
        path = Path(control.start_recording("dolp"))
        seen = [next(frames)]
        for change in ({"rotate": 12.5}, {"flip": "up-down"}, {"flip": 1 / 3}):
            control.set_transform(**change)
            seen += until(frames, **change)
        with pytest.raises(InputError, match="recording stores dolp"):
            control.set_outputs("s1")
        control.set_outputs(["s1", "dolp"])
        control.adjust(exposure_us=900, gain_db=3)
        control.set_transform(rotate=0, flip="none")
        seen += until(frames, flip="none")
        assert control.statistics()["recording"]["under_way"]
        summary = control.stop_recording()
        assert control.statistics()["recording"] == summary | {"under_way": False}
        control.set_outputs("s1")
    recorded = {frame.frame_id: frame for frame in malus.open_recording(path)}
    assert summary == {"path": str(path), "frames": len(recorded), "lost": {}, "error": None}
    assert path.parent == tmp_path / "recordings"
    live = [frame for frame in seen if frame.frame_id >= min(recorded)]
    assert len({frame.settings["flip"] for frame in live}) == 3
    for frame in live:
        for name in frame:
            assert recorded[frame.frame_id][name].tobytes() == frame[name].tobytes()


def test_a_capture_stalls_nothing_and_its_name_is_no_path(tmp_path):
    with controlled(tmp_path) as (control, frames), ThreadPoolExecutor(1) as pool:
        capture, during = pool.submit(control.capture, "../../up", 3, {"stain": "none"}), 0
        while not capture.done():
            during += next(frames).skipped == 0 and control.statistics()["acquired"] > 0
        with pytest.raises(DeviceError, match="of 10000 frames"):
            control.capture("late", 10_000, timeout_s=0.1)
    assert during > 3
    (path,) = tmp_path.rglob("*.h5")
    assert (str(path), path.parent.name) == (capture.result()["path"], "recordings")
    saved = malus.open_recording(path)
    assert (len(saved), saved.name, saved.meta) == (3, "../../up", {"stain": "none"})


def test_bad_requests_change_nothing(tmp_path):
    elsewhere = str(tmp_path / "chosen.h5")
    with controlled(tmp_path) as (control, frames):
        before = next(frames)
        for command, arguments, said in [
            ("start_recording", {"path": elsewhere}, "path"),
            ("capture", {"name": "a", "path": elsewhere}, "path"),
            ("capture", {"name": "a", "average": 0}, "average"),
            ("start_recording", {"maps": ["s1"]}, "s1"),
            ("stop_recording", {}, "nothing is being recorded"),
            ("adjust", {}, "give an exposure"),
            ("adjust", {"exposure_us": -1}, "greater than 0"),
            ("adjust", {"exposure_us": True}, "exposure_us"),
            ("adjust", {"gain_db": float("nan")}, "finite"),
            ("set_outputs", {"outputs": []}, "empty"),
            ("set_outputs", {"outputs": ["dlop"]}, "Did you mean 'dolp'"),
            ("set_outputs", {"outputs": ["retardance"]}, "unknown output"),
            ("set_transform", {"rotate": float("inf")}, "finite"),
            ("set_transform", {"rotate": 5, "flip": "sideways"}, "left-right"),
            ("_run", {}, "no control"),
        ]:
            with pytest.raises(InputError, match=said):
                control._call(command, **arguments)
        with Subscriber(control.endpoint, timeout=20) as newest:
            after = [next(newest), next(newest)][1]
    assert (after.settings, after.exposure_us) == (before.settings, before.exposure_us)
    assert not list(tmp_path.rglob("*.h5"))


def test_the_description_leaves_out_controls_that_cannot_work(tmp_path):
    np.save(tmp_path / "frame.npy", np.ones((20, 36), np.uint8))
    source = {"type": "files", "path": "frame.npy", "loop": True, "fps": 20}
    processing = {"transform": {"rotate": 30, "expand": True}}
    with controlled(tmp_path, source, processing=processing) as (control, _):
        controls = control.describe()["description"]["controls"]
        with pytest.raises(InputError, match="no control 'adjust'"):
            control.adjust(gain_db=1)
    assert {"adjust", "set_transform"}.isdisjoint(controls)
    assert all(hasattr(control, name) for name in controls) and "capture" in controls


def test_control_setting_refuses_the_owner_and_key_holders(tmp_path):
    key = make_keys(tmp_path / "keys", "laptop")
    config = write_config(tmp_path, source=DOFP, stream={"control": False, "keys": "keys"})
    with Pipeline(load_config(config)) as pipeline:
        endpoint = pipeline.publisher.endpoint
        for control in (malus.Control(endpoint), malus.Control(endpoint, key)):
            with pytest.raises(StreamError, match=r"turned off.*stream\.control"):
                control.adjust(exposure_us=100)
        with closing(Link(endpoint)) as link, pytest.raises(StreamError, match="turned off"):
            link.send("control", {"command": "adjust", "arguments": {"exposure_us": 100}})
            link.receive(5)
        stream = control.describe()
        with Subscriber(endpoint, timeout=20) as frames:
            assert next(frames).exposure_us == 5000
    assert (stream["description"]["controls"], stream["control_endpoint"]) == ([], None)
