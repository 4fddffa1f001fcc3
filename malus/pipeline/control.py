"""What a `malus.Control` can ask of a running pipeline."""

import ctypes
import sys
import threading
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, PositiveFloat, ValidationError, validate_call

from malus.errors import DeviceError, InputError, StreamError
from malus.optics.outputs import Output
from malus.pipeline.recorder import RecordingSummary
from malus.pipeline.taps import Taps
from malus.stream.desk import Commands
from malus.stream.wire import Header, Plane

if TYPE_CHECKING:
    from malus.pipeline.live import Pipeline

_START_S = 60.0
_checked = validate_call(config=ConfigDict(strict=True, allow_inf_nan=False))


def planes_of(outputs: Mapping[str, Output], size: tuple[int, ...]) -> dict[str, Plane]:
    return {
        name: Plane((*o.planes, *size), o.dtype, o.unit, o.limits, o.colormap)
        for name, o in outputs.items()
    }


def _plain(summary: RecordingSummary) -> dict[str, Any]:
    """With a path that doesn't depend on where the pipeline was started."""
    return asdict(summary) | {"path": str(Path(summary.path).absolute())}


def _return_freed_memory() -> None:
    """glibc keeps what a thread has freed: at 5 MP, over 100 MB for a capture or new kernel."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Controls:
    """The signatures are all that a request can say: none of them takes a path."""

    def __init__(self, pipeline: "Pipeline", taps: Taps) -> None:
        self._pipeline, self._taps = pipeline, taps
        self.ready = threading.Event()
        """Requests wait for this, since the endpoint opens before the pipeline runs."""
        available = {
            "statistics": True,
            "adjust": hasattr(pipeline.source, "adjust"),
            "set_outputs": True,
            "set_transform": pipeline.processor.movable,
            "start_recording": True,
            "stop_recording": True,
            "capture": True,
        }
        self.commands: Commands = {
            name: partial(self._run, name)
            for name, is_available in available.items()
            if is_available and pipeline.config.stream.control
        }
        self.description = {
            "controls": list(self.commands),
            "computable": pipeline.processor.computable,
        }

    def _run(self, command: str, arguments: Header) -> Any:
        if not all(isinstance(name, str) and name != "self" for name in arguments):
            raise InputError(f"{command}: the arguments must be a map of their names")
        if not self.ready.wait(_START_S):
            raise StreamError("the pipeline has not started")
        try:
            return getattr(self, command)(**arguments)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{command}: {first['loc'][0]}: {first['msg']}") from None
        finally:
            if command != "statistics":
                _return_freed_memory()

    @_checked
    def statistics(self) -> dict[str, Any]:
        under_way, now = self._pipeline.storing is not None, self._pipeline.statistics()
        recording = now.recording and _plain(now.recording) | {"under_way": under_way}
        return asdict(now) | {"recording": recording}

    @_checked
    def adjust(
        self, exposure_us: PositiveFloat | None = None, gain_db: float | None = None
    ) -> None:
        source: Any = self._pipeline.source
        if exposure_us is None and gain_db is None:
            raise InputError("give an exposure, a gain or both")
        if exposure_us and getattr(self._pipeline.config.source, "exposure_us", None) == "auto":
            raise InputError("the config has `exposure_us: auto`, which would undo the change")
        if not source.adjust(exposure_us=exposure_us, gain_db=gain_db):
            raise DeviceError(f"{source.info.name} is disconnected. Try again once it is back.")

    @_checked
    def set_outputs(self, outputs: list[str]) -> None:
        processor, publisher = self._pipeline.processor, self._pipeline.publisher
        self._taps.set_outputs(
            outputs, lambda chosen: publisher.set_planes(planes_of(chosen, processor.size))
        )

    @_checked
    def set_transform(self, rotate: float | None = None, flip: float | str | None = None) -> None:
        if rotate is None and flip is None:
            raise InputError("give an angle, a flip or both")
        self._pipeline.processor.set_transform(rotate, flip)

    @_checked
    def start_recording(self, maps: list[str] | None = None) -> str:
        return str(self._pipeline.start_recording(None, maps or ()).absolute())

    @_checked
    def stop_recording(self) -> dict[str, Any]:
        return _plain(self._pipeline.stop_recording())

    @_checked
    def capture(
        self,
        name: str,
        average: int = 1,
        meta: dict[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> dict[str, Any]:
        return _plain(self._pipeline.capture(name, average, meta, timeout_s))
