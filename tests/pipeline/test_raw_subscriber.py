"""Maps computed from raw frames by a subscriber equal those that the pipeline publishes."""

import random
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

import malus
from malus.errors import InputError, MalusError, StreamError
from malus.optics.mosaic import SONY
from malus.pipeline import live, raw_offer, raw_subscriber
from malus.pipeline.config import load_config
from malus.pipeline.darks import record_dark
from malus.pipeline.live import Pipeline
from malus.pipeline.processor import Processor
from malus.processing.sensor import ideal_angles
from malus.stream.raw import compute_checksum
from tests.acquisition.polarimeter.test_designs import attach
from tests.stream.support import CountingProxy, python, to_host
from tests.stream.test_bad_messages import with_odd_value
from tests.support import oracle
from tests.support.controllers import ElliptecBus, connect  # noqa: F401
from tests.support.polarimeters import shipped
from tests.support.running import (
    no_overruns,  # noqa: F401
    read_past_change,
    simulated_frames,
    streaming,
    write_config,
)

DOFP = {"type": "simulated_dofp", "width": 64, "height": 48, "fps": 40, "bits": 12}
MUELLER = {"type": "simulated_mueller", "width": 24, "height": 20, "fps": 40, "bits": 16}
AUDITED_SUBSCRIBER_SCRIPT = """
import sys, malus
def read_frame(endpoint):
    with malus.RawSubscriber(endpoint, timeout=20) as frames:
        return next(frames)
read_frame(sys.argv[1])  # Loads what any run needs.
events = []
sys.addaudithook(lambda event, arguments: events.append((event, str(arguments[:1]))))
print(read_frame(sys.argv[2]).calibrated)
print([e for e in events if e[0] in ("open", "import") and "/proc/" not in e[1]])
"""
pytestmark = pytest.mark.usefixtures("no_overruns")


@contextmanager
def start_pipeline(directory, subscriber_count=0, **sections):
    stream = {"wait_for_subscribers": subscriber_count} | sections.pop("stream", {})
    with Pipeline(load_config(write_config(directory, stream=stream, **sections))) as pipeline:
        yield pipeline
        pipeline.wait(0)


@contextmanager
def subscribe_both_ways(directory, subscriber_device="cpu", **sections):
    """Yield the pipeline, and pairs of a published frame and the one computed from raw data."""
    with (
        start_pipeline(directory, 2, **sections) as pipeline,
        malus.RawSubscriber(
            pipeline.publisher.endpoint, None, 30, every_frame=True, device=subscriber_device
        ) as computed,
        malus.Subscriber(pipeline.publisher.endpoint, None, 30, every_frame=True) as published,
    ):
        yield pipeline, pair_frames(published, computed)


def pair_frames(published_frames, computed_frames):
    published = None
    for computed in computed_frames:
        while published is None or published.sequence < computed.sequence:
            published = next(published_frames)
        if published.sequence == computed.sequence:
            assert list(computed) == list(published)
            assert computed.header["arrays"] == published.header["arrays"]
            for name, expected in published.items():
                array = to_host(computed[name])
                assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
                assert array.tobytes() == expected.tobytes(), (name, published.settings)
            yield published


def apply_changes(pipeline, frames, changes):
    """Make each change, and return the frames up to the fourth one after the last."""
    seen = [next(frames)]
    for change in changes:
        change(malus.Control(pipeline.publisher.endpoint))
        seen += read_past_change(frames)
    return seen


def save_sensor(path, shape):
    generator = np.random.default_rng(0)
    offset, gain, diattenuation, angle = generator.normal(0, 0.02, (4, *shape))
    gain[3, 5] = np.nan
    maps = 30 + 50 * offset, 1 + gain, 0.9 + diattenuation, ideal_angles(SONY, shape) + 50 * angle
    malus.SensorCalibration(*maps, metadata={"validated": True}).save(path)


def save_mosaics(directory, dtype, frame_count=12, shape=(20, 36)):
    generator = np.random.default_rng(0)
    mosaics = generator.integers(0, 256, (frame_count, *shape)).astype(dtype)
    for index, mosaic in enumerate(mosaics):
        np.save(directory / f"frame{index}.npy", mosaic)
    return mosaics, {"type": "files", "path": "frame*.npy"}


@pytest.mark.parametrize(
    ("source", "processing"),
    [
        (DOFP, {"min_signal": 900, "saturation": 2500, "fill": -1, "dark": 40.5}),
        (DOFP, {"method": "superpixel", "layout": [[0, 45], [135, 90]], "average": 3}),
        (DOFP, {"transform": {"rotate": 25, "expand": True, "interpolation": "bicubic"}}),
        (DOFP | {"colour": "GRBG"}, {"white": [3000, 3500, 2500], "average": 2}),
        (MUELLER, {"binning": 2, "average": 2, "cloude_filter": True, "tolerance": 0.1}),
        (MUELLER | {"calibrated": False}, {"transform": {"flip": 30}, "fill": "identity"}),
    ],
    ids=["thresholds", "superpixel average", "expand", "colour", "binning", "nominal mueller"],
)
def test_processing_settings_are_reproduced(tmp_path, source, processing):
    with subscribe_both_ways(tmp_path, source=source, processing=processing) as (_, frames):
        seen = list(islice(frames, 4))
    assert seen[0].sequence == 0
    assert any(np.nanstd(array) > 0 for array in seen[-1].values())


def test_live_changes_are_reproduced_with_a_packed_camera_and_a_dark(camera_rig, tmp_path):
    generator = np.random.default_rng(0)
    camera_rig.show(generator.integers(0, 9, (32, 32), np.uint16), "PolarizeMono12p")
    source = camera_rig.config(exposure_us=2000, region={"x": 1, "y": 3})
    record_dark(load_config(write_config(tmp_path, source=source)), tmp_path / "dark.h5", 3)
    camera_rig.show(generator.integers(0, 4096, (32, 32), np.uint16), "PolarizeMono12p")
    changes = [
        lambda control: control.adjust(exposure_us=4000),
        lambda control: control.set_transform(rotate=17.3, flip=12.5),
        lambda control: control.adjust(exposure_us=2000),
        lambda control: control.set_outputs(["s1", "aop"]),
        lambda control: control.set_transform(rotate=90, flip="none"),
    ]
    sections = {"source": source, "processing": {"dark": "dark.h5", "average": 2}}
    with subscribe_both_ways(tmp_path, **sections) as (pipeline, frames):
        (tmp_path / "dark.h5").unlink()
        seen = apply_changes(pipeline, frames, changes)
        with pytest.raises(StreamError, match="cannot pick from packed"):
            malus.Subscriber(pipeline.publisher.endpoint, "raw", 20, step=2)
    assert {(f.dark_applied, f.exposure_us) for f in seen} == {(True, 2000), (False, 4000)}
    assert {f.settings["rotate"] for f in seen} == {0, 17.3, 90}
    assert list(seen[-1]) == ["s1", "aop"]


def test_sensor_calibration_is_reproduced(tmp_path):
    save_sensor(tmp_path / "sensor.h5", (48, 64))
    sections = {"source": DOFP, "processing": {"sensor": "sensor.h5"}}
    with subscribe_both_ways(tmp_path, **sections) as (pipeline, frames):
        (tmp_path / "sensor.h5").unlink()
        seen = apply_changes(pipeline, frames, [lambda control: control.adjust(gain_db=2)])
    assert seen[-1].calibrated and np.isnan(seen[-1]["s0"][3, 5])


def test_sensor_offsets_and_a_dark_file_are_reproduced_for_files(tmp_path):
    _, source = save_mosaics(tmp_path, np.uint8)
    save_sensor(tmp_path / "sensor.h5", (20, 36))
    np.save(tmp_path / "dark.npy", np.random.default_rng(1).integers(0, 9, (20, 36)).astype(">u2"))
    for dark in ({}, {"dark": "dark.npy"}):
        sections = {"source": source, "processing": {"sensor": "sensor.h5", **dark}}
        with subscribe_both_ways(tmp_path, **sections) as (_, frames):
            assert [frame.dark_applied for frame in frames] == [True] * 12


def test_per_pixel_mueller_calibration_of_several_pieces_is_reproduced(tmp_path):
    A, W = oracle.polarimeter(np.random.default_rng(2), size=(120, 130))
    malus.Calibration(A, W, noise=0.05, metadata={"validated": True}).save(tmp_path / "cal.h5")
    source = MUELLER | {"height": 120, "width": 130, "fps": 10}
    sections = {"processing": {"calibration": "cal.h5"}, "outputs": "mueller,admissible"}
    with subscribe_both_ways(tmp_path, source=source, **sections) as (_, frames):
        assert next(frames).settings["tolerance"] == pytest.approx(0.15)
    assert A.nbytes > 2**20


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i4", "f4", "f8"])
def test_replay_of_any_type_is_reproduced_to_its_last_frame(tmp_path, dtype):
    _, source = save_mosaics(tmp_path, dtype, 90)
    with subscribe_both_ways(tmp_path, source=source) as (_, frames):
        assert [frame.sequence for frame in frames] == list(range(90))


@pytest.mark.parametrize("design", ["polarizer", "rotating_pairs", "dofp_bare"])
def test_polarimeter_designs_are_reproduced(camera_rig, connect, tmp_path, design):  # noqa: F811
    """A turning polarizer, paired states, and an analyser that measures three rows of M."""
    config, generator = shipped(design), np.random.default_rng(0)
    if design == "polarizer":
        mount = {"type": "elliptec", "channels": {"axis": {"address": 0}}}
        config["source"]["devices"] = {"mount": mount}
    bus = connect(ElliptecBus)
    source = attach(config, camera_rig, lambda: generator.integers(0, 9999, (16, 24)), bus)
    with subscribe_both_ways(tmp_path, source=source) as (_, frames):
        assert any(np.isfinite(array).any() for array in next(frames).values())


def test_mueller_files_are_reproduced(tmp_path):
    matrices = np.eye(4)[..., None, None] + np.random.default_rng(0).normal(0, 0.1, (4, 4, 6, 7))
    np.save(tmp_path / "M.npy", matrices.astype(np.float32))
    source = {"type": "files", "path": "M.npy", "kind": "mueller"}
    with subscribe_both_ways(tmp_path, source=source) as (_, frames):
        assert len(list(frames)) == 1


@pytest.mark.parametrize("is_gpu_at_publisher", [False, True])
@pytest.mark.parametrize(
    "backend", ["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_cpu_and_gpu_reproduce_each_other(backend, tmp_path, is_gpu_at_publisher):
    device, subscriber_device = ("cuda", "cpu") if is_gpu_at_publisher else ("cpu", "cuda")
    sections = {"source": DOFP, "processing": {"average": 2}, "device": device}
    with subscribe_both_ways(tmp_path, subscriber_device, **sections) as (_, frames):
        assert len(list(islice(frames, 5))) == 5


def test_raw_output_is_the_source_frame_and_is_sent_only_when_named(tmp_path):
    with streaming(tmp_path, source=DOFP, processing={"average": 2}) as (pipeline, all_outputs):
        endpoint = pipeline.publisher.endpoint
        with malus.Subscriber(endpoint, ["aop", "raw"], 20, region=(2, 4, 8, 6)) as frames:
            frame = next(frames)
        assert list(next(f for f in all_outputs if f.sequence >= frame.sequence)) == [
            "s0",
            "dolp",
            "aop",
        ]
        assert "raw" not in malus.Control(endpoint).describe()["planes"]
    variations = simulated_frames(pipeline.config)
    expected = np.array([variations[(frame.frame_id - n) % 8][4:10, 2:10] for n in (1, 0)])
    np.testing.assert_array_equal(frame["raw"], expected, strict=True)
    assert frame["aop"].shape == (6, 8)


def test_maps_that_the_pipeline_does_not_publish_can_be_computed(tmp_path):
    mosaics, source = save_mosaics(tmp_path, np.uint16, 3)
    with start_pipeline(tmp_path, 1, source=source, outputs="dolp") as pipeline:
        endpoint = pipeline.publisher.endpoint
        for outputs, message in (("retardance", "unknown output"), ("raw", "names no map")):
            with pytest.raises(InputError, match=message):
                next(malus.RawSubscriber(endpoint, outputs, 20))
        with malus.RawSubscriber(endpoint, ["s1", "raw"], 20, every_frame=True) as frames:
            received = list(frames)
    for frame, mosaic in zip(received, mosaics, strict=True):
        assert [entry["name"] for entry in frame.header["arrays"]] == list(frame) == ["s1", "raw"]
        np.testing.assert_array_equal(frame["raw"], mosaic, strict=True)
        assert frame["s1"].tobytes() == malus.demosaic(mosaic, "s1")["s1"].tobytes()
        assert not frame["s1"].flags.writeable


def test_a_twelfth_of_the_bytes_cross_the_link(tmp_path):
    _, source = save_mosaics(tmp_path, np.uint8, 6, (1024, 1224))
    byte_counts = []
    for subscribe in (malus.RawSubscriber, lambda *a: malus.Subscriber(*a, shared_memory=False)):
        with (
            start_pipeline(tmp_path, 1, source=source) as pipeline,
            CountingProxy(pipeline.publisher.endpoint) as proxy,
            subscribe(proxy.endpoint, None, 30, True) as frames,
        ):
            assert sum(len(frame) for frame in frames) == 6 * 3
        byte_counts.append(proxy.received_bytes)
    assert byte_counts[1] / byte_counts[0] == pytest.approx(12, rel=0.005)


def test_restart_with_other_settings_loads_the_new_setup(tmp_path):
    source, stream, frames, means = DOFP | {"noise": False}, {}, None, []
    for dark in (0, 100):
        sections = {
            "source": source,
            "processing": {"dark": dark, "method": "bilinear"},
            "stream": stream,
        }
        with start_pipeline(tmp_path, **sections) as pipeline:
            stream = {"endpoint": pipeline.publisher.endpoint}
            frames = frames or malus.RawSubscriber(stream["endpoint"], "s0", 20)
            run = malus.Control(stream["endpoint"]).describe()["run"]
            means.append(np.median(next(frame for frame in frames if frame.run == run)["s0"]))
    frames.close()
    assert means[0] - means[1] == pytest.approx(200, abs=1)


def test_maps_that_differ_from_the_publishers_are_never_returned(tmp_path, monkeypatch):
    export_setup = raw_offer._export_setup

    def export_with_wrong_dark(*arguments):
        setup = export_setup(*arguments)
        return setup._replace(settings=setup.settings | {"dark": 10.001})

    monkeypatch.setattr(raw_offer, "_export_setup", export_with_wrong_dark)
    with (
        start_pipeline(tmp_path, source=DOFP, processing={"dark": 10}) as pipeline,
        malus.RawSubscriber(pipeline.publisher.endpoint, timeout=20) as frames,
    ):
        for _ in range(3):
            with pytest.raises(StreamError, match=r"s0.*differ from the publisher's"):
                next(frames)


def test_checksums_come_with_the_first_frame_and_with_each_change(tmp_path):
    with (
        start_pipeline(tmp_path, 1, source=DOFP) as pipeline,
        malus.RawSubscriber(pipeline.publisher.endpoint, None, 20, True) as frames,
    ):
        seen = apply_changes(pipeline, frames, [lambda control: control.set_transform(rotate=5)])
    first_rotated = next(frame.sequence for frame in seen if frame.settings["rotate"])
    assert [frame.sequence for frame in seen if "checksums" in frame.header] == [0, first_rotated]


def test_interrupted_average_does_not_spoil_the_next(tmp_path, monkeypatch):
    with (
        start_pipeline(tmp_path, source=DOFP, processing={"average": 3}) as pipeline,
        malus.RawSubscriber(pipeline.publisher.endpoint, timeout=20) as frames,
    ):
        process = Processor.process

        def interrupt_subscriber(processor, *arguments):
            if processor is not pipeline.processor and processor.pending == 1:
                monkeypatch.undo()
                raise KeyboardInterrupt
            return process(processor, *arguments)

        monkeypatch.setattr(Processor, "process", interrupt_subscriber)
        with pytest.raises(KeyboardInterrupt):
            next(frames)
        assert "checksums" in next(frames).header  # Its maps have passed the check.


def test_checksum_sees_every_bit_but_those_of_a_nan():
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    values[-1] = np.nan
    other_nan, other_value = values.copy(), values.copy()
    other_nan.view(np.uint32)[-1] = 0xFFFFFFFF
    other_value.view(np.uint32)[-2] ^= 1
    assert compute_checksum(other_nan) == compute_checksum(values) != compute_checksum(other_value)


def test_what_cannot_be_reproduced_is_refused(tmp_path, monkeypatch):
    for processing, error, message in (
        ({"method": "learned"}, StreamError, "method is a network"),
        ({"average": 1025}, InputError, r"average=1025 exceeds the 1024 raw frames"),
    ):
        with (
            start_pipeline(tmp_path, source=DOFP, processing=processing) as pipeline,
            pytest.raises(error, match=message),
        ):
            next(malus.RawSubscriber(pipeline.publisher.endpoint, timeout=20))
    monkeypatch.setattr(raw_offer, "__version__", "0.0.1")
    with (
        start_pipeline(tmp_path, source=DOFP) as pipeline,
        pytest.raises(StreamError, match=r"runs Malus 0\.0\.1.*same version"),
    ):
        next(malus.RawSubscriber(pipeline.publisher.endpoint, timeout=20))


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """What a pipeline sends to a raw subscriber."""
    offers, create_offer = [], live.create_raw_offer
    monkeypatch.setattr(
        live, "create_raw_offer", lambda *a: offers.append(create_offer(*a)) or offers[0]
    )
    with start_pipeline(tmp_path, source=DOFP, processing={"dark": 3}):
        return offers[0].setup


@pytest.mark.parametrize(
    "processing",
    [
        {"method": "learned"},
        {"method": "a.onnx"},
        {"sensor": "a.h5"},
        {"calibration": "a"},
        {"dark": "a.h5"},
    ],
    ids=str,
)
def test_setup_that_names_a_file_or_a_network_is_refused(setup, processing):
    settings = setup.settings | {"processing": setup.settings["processing"] | processing}
    with pytest.raises(StreamError, match="names a file or a network"):
        raw_subscriber._MapComputer(None, None).load_setup("run", setup._replace(settings=settings))


def test_replayed_recording_is_reproduced_and_its_setup_holds_no_path(tmp_path, monkeypatch):
    _, source = save_mosaics(tmp_path, np.uint8)
    save_sensor(tmp_path / "sensor.h5", (20, 36))
    processing = {"sensor": "sensor.h5", "average": 2, "transform": {"rotate": 20, "expand": True}}
    config = load_config(write_config(tmp_path, source=source, processing=processing))
    with Pipeline(config, record=tmp_path / "run.h5") as pipeline:
        assert pipeline.wait(30)
    setups, load_setup = [], raw_subscriber._MapComputer.load_setup
    monkeypatch.setattr(
        raw_subscriber._MapComputer, "load_setup", lambda *a: setups.append(a[2]) or load_setup(*a)
    )
    with subscribe_both_ways(tmp_path, source={"type": "files", "path": "run.h5"}) as (_, frames):
        assert len(list(frames)) == 6
    for private_text in (tmp_path.name, ".npy", ".h5"):
        assert private_text not in repr(setups[0].settings)


def test_damaged_setup_raises_only_malus_errors(setup):
    rng, refused_count = random.Random(0), 0
    for _ in range(300):
        damaged = setup._replace(settings=with_odd_value(rng, setup.settings))
        try:
            raw_subscriber._MapComputer(None, None).load_setup("run", damaged)
        except MalusError:
            refused_count += 1
    assert refused_count > 200


def test_calibrated_setup_causes_no_import_and_no_file_read(tmp_path):
    save_sensor(tmp_path / "sensor.h5", (48, 64))
    processing = {"sensor": "sensor.h5", "transform": {"rotate": 10}}
    with (
        start_pipeline(tmp_path, source=DOFP) as plain,
        start_pipeline(tmp_path, source=DOFP, processing=processing) as calibrated,
        python(
            AUDITED_SUBSCRIBER_SCRIPT, plain.publisher.endpoint, calibrated.publisher.endpoint
        ) as process,
    ):
        assert process.stdout.read().splitlines() == ["True", "[]"]
