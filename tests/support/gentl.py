"""A camera for tests: real harvesters on the TLSimu producer, with content and faults injected.

Import the `camera_rig` fixture into a conftest. The camera must be opened in the same process:

    camera_rig.show(mosaic, "PolarizeMono12p")      # values (H, W), packed by the rig
    config = {"source": camera_rig.config(exposure_us=500)}
    camera_rig.faults += ["good", "incomplete", "short", "missing"]
    camera_rig.unplug(); camera_rig.plug_in()

Closing or adjusting a camera takes up to 0.5 s, which TLSimu spends waiting for its own thread.
"""

import ctypes
import struct
from collections import deque
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import genicam
import numpy as np
import pytest
from genicam.gentl import BUFFER_INFO_CMD_LIST, GC_ERROR_LIST, STREAM_INFO_CMD_LIST

from malus.acquisition.genicam.settings import CameraSettings
from tests.support.gentl_description import (
    CHUNK_ID,
    FIRST_REGISTER,
    REGISTER_BLOCK,
    Feature,
    describe,
)

VIKY = Path(genicam.__file__).with_name("viky.cti")
CACHE = Path(__file__).parents[2] / ".cache" / "gentl"
SERIAL = "SN_InterfaceA_0"
NOT_AVAILABLE = object()
"""As a value in `buffer_info` or `stream_info`: the producer doesn't know."""

_FLAGS = ("IS_INCOMPLETE", "CONTAINS_CHUNKDATA", "DEFINES_PAYLOADSIZE")
_Access = CFUNCTYPE(c_int, c_int, c_uint64, c_void_p)
_Info = CFUNCTYPE(c_int, c_int, POINTER(c_int64))
_Queued = CFUNCTYPE(None, c_void_p)
_Paint = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)


class _Hooks(ctypes.Structure):
    _fields_ = (
        ("access_register", _Access),
        ("buffer_info", _Info),
        ("stream_info", _Info),
        ("queued", _Queued),
        ("paint", _Paint),
        ("description_url", ctypes.c_char_p),
        ("unplugged", c_int),
        ("event_error", c_int),
        ("chunk_id", c_uint64),
        ("chunk_offset", c_int64),
        ("chunk_length", c_size_t),
        ("flushed", c_uint64),
    )


def pack(values, format_name):
    """The bytes (H, row bytes) that a camera sends for these values, built bit by bit."""
    values = np.asarray(values).astype("<u2")
    if format_name.endswith("Packed"):  # GigE Vision: upper bits, both remainders, upper bits.
        spare = int(format_name[-8:-6]) - 8
        first, second = values[:, 0::2], values[:, 1::2]
        shared = first % 2**spare + 16 * (second % 2**spare)
        triples = np.stack([first >> spare, shared, second >> spare], axis=-1)
        return triples.astype(np.uint8).reshape(len(values), -1)
    if format_name.endswith("p"):  # PFNC: one stream of bits, the least significant first.
        bits = (values[..., None] >> np.arange(int(format_name[-3:-1]), dtype=np.uint16)) & 1
        return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little")
    return values.astype(np.uint8) if format_name.endswith("8") else values.view(np.uint8)


def usual_features():
    return {
        "OffsetX": Feature(0),
        "OffsetY": Feature(0),
        "ExposureTime": Feature(5000.0, limits=(20, 10**7), unit="us"),
        "Gain": Feature(0.0, limits=(0, 48), unit="dB"),
        "BlackLevel": Feature(0.0, limits=(0, 100)),
        "AcquisitionFrameRate": Feature(75.0, limits=(1, 200)),
        "AcquisitionFrameRateEnable": Feature(False),
        "TriggerSource": Feature("Software", ("Software", "Line0")),
    }


class Rig:
    def __init__(self, shim, folder):
        self.producer = shim
        self.features = {}
        self.values = {}
        """What the camera is set to now."""
        self.faults = deque()
        """One for each coming frame: good, incomplete, short, missing, or its `buffer_info`."""
        self.buffer_info, self.stream_info = {}, {}
        """Answers that replace TLSimu's, by GenTL's names, such as XPADDING."""
        self.chunk = None
        """A function that gives each frame's (counter value, line status)."""
        self.padding = 0
        self._description = folder / "camera.xml"
        self._taken_with, self._this_frame, self._cameras = {}, {}, []
        self._hooks = hooks = _Hooks.in_dll(ctypes.CDLL(str(shim)), "rig")
        hooks.access_register = _Access(self._access_register)
        hooks.buffer_info = _Info(self._buffer_info)
        hooks.stream_info = _Info(self._stream_info)
        hooks.queued = _Queued(self._queued)
        hooks.paint = _Paint(self._paint)
        hooks.description_url = f"file://{self._description}".encode()
        self.fit(**usual_features())
        self.show(np.arange(16 * 24).reshape(16, 24) % 251)

    @property
    def flushed(self):
        """How many frames were still waiting in the producer when acquisition was stopped."""
        return self._hooks.flushed

    def fit(self, **features):
        """Give the camera features, or take them away with None, before it is opened."""
        self.features = {n: f for n, f in (self.features | features).items() if f is not None}
        self._description.write_text(describe(self.features))
        self._power_up()

    def show(self, scene, format_name="Mono8", others=()):
        """Have the camera offer `format_name`, and `others`, and send `scene` in it.

        A scene is an array of raw values, or a function of the camera's settings that gives one.
        """
        names = dict.fromkeys([format_name, *others])
        codes = {name: 0x81000000 + number for number, name in enumerate(names)}
        if "PixelFormat" not in self.features or self.features["PixelFormat"].codes != codes:
            self.fit(PixelFormat=Feature(format_name, codes))
        still = None if callable(scene) else pack(scene, format_name)
        self._rows = lambda values: pack(scene(values), format_name) if still is None else still
        self.shape = np.shape(scene(self.values) if callable(scene) else scene)

    def config(self, **settings):
        """The `source` section of a config for this camera, with the size of the scene."""
        region = {"height": self.shape[0], "width": self.shape[1]} | settings.pop("region", {})
        ours = {"type": "camera", "producer": str(self.producer), "serial": SERIAL}
        return ours | {"region": region} | settings

    def open(self, mosaic=True, **settings):
        """The camera is closed after the test."""
        self._cameras.append(CameraSettings(**self.config(**settings)).open(mosaic=mosaic))
        return self._cameras[-1]

    def unplug(self, silently=False):
        """Most producers just fall silent. The camera forgets its settings."""
        self._hooks.unplugged = 1
        self.stall()
        if not silently:
            self._hooks.event_error = GC_ERROR_LIST.GC_ERR_IO
        self._power_up()

    def describe_at(self, url):
        """Have the camera say that its description lies somewhere else."""
        self._hooks.description_url = url.encode()

    def stall(self):
        self._hooks.event_error = GC_ERROR_LIST.GC_ERR_TIMEOUT

    def plug_in(self):
        self._hooks.unplugged = self._hooks.event_error = 0

    def close(self):
        for camera in self._cameras:
            camera.close()
        ctypes.memset(ctypes.addressof(self._hooks), 0, ctypes.sizeof(self._hooks))

    def _power_up(self):
        for name, feature in self.features.items():
            count = len(self.features[feature.selector].choices) if feature.selector else None
            self.values[name] = [feature.value] * count if count else feature.value

    def _access_register(self, write, address, memory):
        number, offset = divmod(address - FIRST_REGISTER, REGISTER_BLOCK)
        name, feature = list(self.features.items())[number]
        holder, key = (self.values[name], offset // 8) if feature.selector else (self.values, name)
        kind = ctypes.c_double if isinstance(feature.value, float) else c_int64
        register = kind.from_address(memory)
        if write:
            names = {code: choice for choice, code in feature.codes.items()}
            value = type(feature.value)(names.get(register.value, register.value))
            holder[key] = feature.takes(value) if feature.takes else value
        else:
            register.value = feature.codes.get(holder[key], holder[key])
        return 0

    def _queued(self, buffer):
        # The slowest camera possible: a frame has the settings from when its buffer was queued.
        self._taken_with[buffer] = dict(self.values)

    def _payload(self, values):
        rows = self._rows(values)
        padded = np.pad(rows, ((0, 0), (0, self.padding)), constant_values=0xEE)
        return b"\xee" * self.buffer_info.get("IMAGEOFFSET", 0) + padded.tobytes()

    def _paint(self, buffer, memory, size):
        fault = self.faults.popleft() if self.faults else "good"
        payload = self._payload(self._taken_with[buffer])
        self._this_frame = {
            "PIXELFORMAT": self.features["PixelFormat"].codes[self.values["PixelFormat"]],
            "XPADDING": self.padding,
            "IS_INCOMPLETE": fault == "incomplete",
            "SIZE_FILLED": len(payload) - (self.padding + 1) * (fault == "short"),
        }
        self._hooks.chunk_length = 0
        if self.chunk and self.values.get("ChunkModeActive") and (chunk := self.chunk()):
            self._hooks.chunk_id, self._hooks.chunk_offset = CHUNK_ID, len(payload)
            self._hooks.chunk_length = 16
            payload += struct.pack("<qq", *chunk)
        self._this_frame["CONTAINS_CHUNKDATA"] = self._hooks.chunk_length > 0
        self._this_frame |= self.buffer_info | (fault if isinstance(fault, dict) else {})
        ctypes.memmove(memory, payload, min(size, len(payload)))
        return fault != "missing"

    def _buffer_info(self, command, value):
        name = BUFFER_INFO_CMD_LIST(command).name.removeprefix("BUFFER_INFO_")
        return _answer(name, self._this_frame, value)

    def _stream_info(self, command, value):
        name = STREAM_INFO_CMD_LIST(command).name.removeprefix("STREAM_INFO_")
        # Room for 16 bits a pixel, an offset and chunks.
        size = self.shape[0] * (2 * self.shape[1] + self.padding) + 1024
        ours = {"DEFINES_PAYLOADSIZE": True, "PAYLOAD_SIZE": size}
        return _answer(name, ours | self.stream_info, value)


def _answer(name, answers, value):
    if name not in answers:
        return 0
    if answers[name] is NOT_AVAILABLE:
        return GC_ERROR_LIST.GC_ERR_NOT_AVAILABLE
    value[0] = answers[name]
    return 1 if name in _FLAGS else 8


def cached(name):
    """A file that scripts/fetch_producer.py makes. Skips the test without it."""
    if not (CACHE / name).is_file():
        pytest.skip("no simulated GenTL producer: run scripts/fetch_producer.py")
    return CACHE / name


@pytest.fixture
def camera_rig(tmp_path):
    rig = Rig(cached("shim.cti"), tmp_path)
    yield rig
    rig.close()


def read(camera, timeout_s=5):
    """The next frame and its Capture."""
    frame = np.empty(camera.info.shape, camera.info.dtype)
    capture = camera.read(frame, timeout_s)
    assert capture is not None, f"no frame; lost {camera.lost}"
    return frame, capture
