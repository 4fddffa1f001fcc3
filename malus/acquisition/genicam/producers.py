"""Loading GenTL producers, and opening and closing their devices.

A producer can serve only one Harvester in a process, and a rescan destroys that Harvester's open
devices. So each producer stays loaded, with its list of devices, while any of them is open.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from malus.acquisition.genicam.library import FAILURES, QUIET, gentl, harvesters, reason
from malus.errors import DeviceError

_LOAD_WITH_ALTERED_SEARCH_PATH = 8  # On Windows: find its DLLs beside it and on PATH.
_ENTRY_POINTS = ("GCInitLib", "GCCloseLib", "TLOpen", "IFOpenDevice", "DSStartAcquisition")

_lock = threading.RLock()
_loaded: dict[Path, Any] = {}


@contextmanager
def scanning() -> Iterator[None]:
    """What `devices` returns is valid only inside this block."""
    with _lock:
        try:
            yield
        finally:
            for path in [path for path, each in _loaded.items() if not each.image_acquirers]:
                with suppress(*FAILURES):
                    _loaded.pop(path).reset()


def devices(path: Path, timeout_s: float) -> list[Any]:
    """The devices of the producer at an absolute `path` that answer within `timeout_s`."""
    if path not in _loaded:
        _check(path)
        keys = harvesters.ParameterKey
        config = {
            keys.LOGGER: QUIET,
            keys.TIMEOUT_PERIOD_ON_MODULE_ENUMERATION: int(timeout_s * 1e3),
        }
        harvester = _loaded[path] = harvesters.Harvester(config=harvesters.ParameterSet(config))
        harvester.add_file(str(path))
        try:
            harvester.update()
        except FAILURES as error:
            raise DeviceError(f"{path}: the GenTL producer failed: {reason(error)}") from error
        if not harvester._systems:  # harvesters only logs this failure.
            raise DeviceError(
                f"{path}: the GenTL producer didn't start. Check that its driver is installed, "
                "and that nothing else in this program uses it."
            )
        # It only logs this one too, and gives up on the interfaces that come after.
        if not (harvester.has_revised_device_info_list or harvester.device_info_list):
            raise DeviceError(
                f"{path}: the GenTL producer failed while it looked for cameras. "
                "Check that its maker's own viewer works."
            )
    return list(_loaded[path].device_info_list)


def _check(path: Path) -> None:
    """genicam crashes the process on a library that is not a producer."""
    if not path.is_file():
        raise DeviceError(f"{path}: no such file. Give the path of a GenTL producer (.cti).")
    try:
        library = ctypes.CDLL(str(path), winmode=_LOAD_WITH_ALTERED_SEARCH_PATH)
    except OSError as error:
        raise DeviceError(
            f"{path}: can't be loaded ({reason(error).removeprefix(f'{path}: ')}). It must be a "
            "GenTL producer for this system, with the rest of its maker's software installed."
        ) from error
    if not all(hasattr(library, name) for name in _ENTRY_POINTS):
        raise DeviceError(f"{path}: this library is not a GenTL producer. Look for a .cti file.")


def acquire(path: Path, device: Any) -> Any:
    """Open one of the `devices` of a producer, as a harvesters ImageAcquirer."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        return _loaded[path].create(device)
    except (AssertionError, IndexError, NotImplementedError, OSError, ValueError) as error:
        # harvesters' own, for a description that it can't fetch or a device with no stream.
        raise DeviceError(f"{path}: can't set the camera up: {reason(error)}") from error
    finally:  # harvesters' handler would destroy the device and swallow Ctrl-C.
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def release(path: Path, acquirer: Any) -> None:
    """Close a device, even if it has been unplugged."""
    with scanning():
        try:
            acquirer.stop()
        except FAILURES:  # The camera didn't answer, and harvesters left the streams running.
            for stream in acquirer.data_streams:
                with suppress(*FAILURES):
                    stream.stop_acquisition(gentl.ACQ_STOP_FLAGS_LIST.ACQ_STOP_FLAGS_KILL)
                with suppress(*FAILURES):
                    stream.flush_buffer_queue(gentl.ACQ_QUEUE_TYPE_LIST.ACQ_QUEUE_ALL_DISCARD)
        # Unlike destroy(), this also cancels a second attempt at exit, which keeps it in memory.
        with suppress(*FAILURES), acquirer:
            _loaded[path].image_acquirers.remove(acquirer)
            # Its own finalizer would keep it, and the camera's node map, until exit.
            acquirer._chunk_adapter._finalizer()
