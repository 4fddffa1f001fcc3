"""A pipeline on a GPU: what it downloads, and what a subscriber in another process gets.

The fixture `gpu` runs each test with the host stand-in and, under `pytest.mark.gpu`, on a card.
"""

import sys
from contextlib import ExitStack, suppress
from itertools import islice

import numpy as np
import pytest

import malus
from malus.errors import StreamTimeoutError
from malus.pipeline.config import load_config
from malus.pipeline.live import Pipeline
from tests.stream.support import wait_until
from tests.stream.test_device import downloads, gpu  # noqa: F401
from tests.support.running import no_overruns, simulated_frames, write_config  # noqa: F401

DOFP = {"type": "simulated_dofp", "width": 64, "height": 48, "fps": 100, "bits": 12}
SUBSCRIBER_SCRIPT = """
import sys, itertools, numpy, malus
with malus.Subscriber(sys.argv[1], timeout=60, every_frame=True, device="cuda") as frames:
    held = list(itertools.islice(frames, 20))
    print(frames.transport)
maps = {name: [frame[name].get() for frame in held] for name in held[0]}
numpy.savez(sys.argv[2], frame_id=[frame.frame_id for frame in held], **maps)
"""
pytestmark = [
    pytest.mark.usefixtures("no_overruns"),
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA IPC is used on Linux only"),
]


def test_gpu_subscriber_gets_the_maps_and_nothing_is_downloaded(gpu, downloads, tmp_path):  # noqa: F811
    stream = {"wait_for_subscribers": 1}
    config = load_config(write_config(tmp_path, source=DOFP, device="cuda", stream=stream))
    path = tmp_path / "received.npz"
    with (
        Pipeline(config) as pipeline,
        gpu.start_process(SUBSCRIBER_SCRIPT, pipeline.publisher.endpoint, path) as process,
    ):
        assert (process.stdout.read(), process.wait()) == ("cuda\n", 0)
        assert not downloads
        with malus.Subscriber(pipeline.publisher.endpoint, timeout=20) as frames:
            min_signal = next(frames).settings["min_signal"]
    mosaics = simulated_frames(config)
    with np.load(path) as received:
        for index, frame_id in enumerate(received["frame_id"]):
            levels = {"dark": 32, "saturation": 4095, "min_signal": min_signal}
            for name, expected in malus.demosaic(mosaics[frame_id % 8], **levels).items():
                np.testing.assert_array_equal(received[name][index], expected)


def test_recordings_download_only_their_stored_maps(gpu, downloads, tmp_path):  # noqa: F811
    with Pipeline(load_config(write_config(tmp_path, source=DOFP, device="cuda"))) as pipeline:

        def record_frames(maps):
            path = pipeline.start_recording(maps=maps)
            published_count = pipeline.statistics().published
            wait_until(lambda: pipeline.statistics().published > published_count + 10)
            assert pipeline.stop_recording().error is None
            return path

        record_frames([])
        pipeline.capture("specimen", average=2)
        with malus.Subscriber(pipeline.publisher.endpoint, "raw", 20) as frames:
            next(frames)
        assert not downloads
        path = record_frames(["dolp"])
    stored, recomputed = malus.open_recording(path), malus.open_recording(path, average=1)
    assert downloads == {"dolp": len(stored._replay.stored.mapped)}
    for stored_frame, recomputed_frame in islice(zip(stored, recomputed, strict=True), 10):
        np.testing.assert_array_equal(stored_frame["dolp"], recomputed_frame["dolp"])


@pytest.mark.parametrize("gpu", ["cuda-on-host"], indirect=True)
def test_run_survives_a_full_card_while_frames_are_held(gpu, tmp_path, monkeypatch, caplog):  # noqa: F811
    def refuse_allocation(nbytes):
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")

    def hold_frames_until_no_buffer_is_free():
        for subscriber in subscribers * 3:
            with suppress(StreamTimeoutError):
                held.append(next(subscriber))
        return "wait for the buffers" in caplog.text or pipeline.wait(0)

    config, held = load_config(write_config(tmp_path, source=DOFP, device="cuda")), []
    with Pipeline(config) as pipeline, ExitStack() as stack:
        monkeypatch.setattr(gpu.cupy.cuda.runtime, "malloc", refuse_allocation)
        subscribers = [
            stack.enter_context(malus.Subscriber(pipeline.publisher.endpoint, timeout=0.05))
            for _ in range(gpu.allocation_count)
        ]
        wait_until(hold_frames_until_no_buffer_is_free, 60)
        held.clear()
        published_count = pipeline.statistics().published
        stack.close()
        wait_until(lambda: pipeline.statistics().published > published_count + 20, 60)
        assert not pipeline.wait(0)
    assert caplog.text.count("wait for the buffers") == 1
