"""All that decides a frame's maps, and how a recording keeps it."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_json

from malus import __version__
from malus.acquisition.source import SourceInfo
from malus.errors import FileError
from malus.optics.mosaic import VERSION_1_DEFAULT_METHOD
from malus.pipeline.config import Config, ProcessingSettings
from malus.pipeline.drift import InUse
from malus.pipeline.processor import Pose, Processor
from malus.storage import hdf5
from malus.storage.inputs import ReadOptions, read_dark, read_matrices
from malus.storage.model import snapshot_model
from malus.storage.recording import ArraySpec, Header, StoredRecording

_ARRAYS = ("shape", "dtype", "matrices", "dark")
"""What a `SourceInfo` holds that a recording has as datasets."""


@dataclass(frozen=True)
class Setup:
    processing: ProcessingSettings
    outputs: list[str] | None
    info: SourceInfo
    options: ReadOptions
    recording: Path | None = None
    """Where the frames come from, if they are replayed."""

    def processor(self, upload: Callable[[Any], Any]) -> Processor:
        return Processor(
            self.processing, self.outputs, self.info, self.options, upload, bool(self.recording)
        )

    def averaging(self, frames: int) -> "Setup":
        return replace(self, processing=self.processing.model_copy(update={"average": frames}))

    def with_foreign_files_read(self) -> "Setup":
        """A and W or a dark from another program, as if they had come with the source."""
        settings, info = self.processing, self.info
        if _is_foreign(path := settings.calibration):
            assert path is not None
            info = replace(info, matrices=read_matrices(path, self.options), calibrated=True)
            settings = settings.model_copy(update={"calibration": None})
        if isinstance(dark := settings.dark, Path) and _is_foreign(dark):
            info = replace(info, dark=read_dark(dark, self.options))
            settings = settings.model_copy(update={"dark": None})
        return replace(self, processing=settings, info=info)


class Snapshot:
    """A setup with its files as they are now. They may have changed when a recording starts.

    The arrays of `loaded`, which are immutable and may be large, are serialized from memory for
    the first header, so that a run that records nothing never copies them.
    """

    def __init__(self, setup: Setup, config: Config, loaded: InUse | None = None) -> None:
        self._loaded, self._omitted = loaded, dict[str, Mapping[str, Any]]()
        self._given = config.model_dump(include={"source", "processing", "device"})
        setup = setup.with_foreign_files_read()
        self._info, self._files = setup.info, dict[str, bytes]()
        self._processing = self._embed(setup.processing.model_dump(), "")

    def header(self, processor: Processor, maps: Iterable[str], **specimen: Any) -> Header:
        """`specimen` is the name, meta and average of a capture."""
        info, processing = self._info, dict(self._processing)
        processing["average"] = specimen.pop("average", processing["average"])
        described = {f.name: getattr(info, f.name) for f in fields(info) if f.name not in _ARRAYS}
        attributes = {
            "software": f"malus {__version__}",
            "config": self._given,
            "instrument": described | {"details": dict(info.details)},
            "processing": processing,
            "pose": processor.pose._asdict(),
            "output_names": list(processor.outputs),
            **specimen,
        }
        arrays = dict(zip("AW", info.matrices or (), strict=False)) | {"dark": info.dark}
        outputs = {name: processor.outputs[name] for name in maps}
        return Header(
            ArraySpec(info.shape, info.dtype.name),
            {k: v if isinstance(v, str) else to_json(v).decode() for k, v in attributes.items()},
            self._complete_files,
            {name: array for name, array in arrays.items() if array is not None},
            {
                n: ArraySpec((*o.planes, *processor.size), o.dtype, o.unit)
                for n, o in outputs.items()
            },
        )

    @cached_property
    def _complete_files(self) -> dict[str, bytes]:
        return self._files | {
            name: hdf5.complete_snapshot(self._files[name], datasets)
            for name, datasets in self._omitted.items()
        }

    def _embed(self, value: Any, key: str) -> Any:
        """Every file that any setting names is taken in, and named from the recording."""
        if isinstance(value, dict):
            return {name: self._embed(inner, f"{key}{name}.") for name, inner in value.items()}
        if isinstance(value, Path):
            name, take = ("onnx", snapshot_model) if key == "method." else ("h5", hdf5.snapshot)
            if self._loaded and value == self._loaded.path:
                self._omitted[key + name] = datasets = self._loaded.calibration.datasets
                self._files[key + name] = hdf5.snapshot(value, omitted=datasets)
            else:
                self._files[key + name] = take(value)
            return f"{hdf5.EMBEDDED}/{key}{name}"
        return value


def recorded_setup(stored: StoredRecording) -> tuple[Setup, Pose]:
    """A recording's setup and first pose. Its outputs are all that were live at any time."""
    arrays = stored.read_arrays()
    try:
        given, described, outputs = (
            json.loads(stored.attributes[name])
            for name in ("processing", "instrument", "output_names")
        )
        given = {"method": VERSION_1_DEFAULT_METHOD} | given
        processing = ProcessingSettings.model_validate(given, context={"folder": stored.path})
        if any(path.parent != stored.path / hdf5.EMBEDDED for path in _paths_in(processing)):
            raise ValueError("it names a file outside itself")
        types: dict[str, Any] = {
            f.name: f.type for f in fields(SourceInfo) if f.name not in _ARRAYS
        }
        info = SourceInfo(
            shape=stored.raw.shape,
            dtype=np.dtype(stored.raw.dtype),
            matrices=(arrays["A"], arrays.get("W")) if "A" in arrays else None,
            dark=arrays.get("dark"),
            **{key: TypeAdapter(types[key]).validate_python(described[key]) for key in described},
        )
        pose = TypeAdapter(Pose).validate_json(stored.attributes["pose"])
        outputs += [name for names in stored.outputs.values() for name in names]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = " ".join(str(error).split())[:200]
        raise FileError(f"{stored.path}: its settings are damaged ({problem}).") from error
    states = info.shape[:-2] if info.kind == "intensities" else None
    options = ReadOptions().model_copy(update={"size": info.shape[-2:], "states": states})
    return Setup(processing, list(dict.fromkeys(outputs)), info, options, stored.path), pose


def files_of(settings: ProcessingSettings) -> list[Path]:
    """The files on disk that these settings read."""
    files = []
    for path in _paths_in(settings):
        inside = path.rglob("*")
        if path == settings.calibration:  # Its folder may well hold the results too.
            inside = (file for file in inside if file.suffix.lower() in (".cod", ".json"))
        files += [hdf5.outer_file(path), *inside]
    return [file for file in files if file.is_file()]


def _paths_in(settings: ProcessingSettings) -> list[Path]:
    def walk(values: Mapping[str, Any]) -> list[Any]:
        return [x for v in values.values() for x in (walk(v) if isinstance(v, dict) else [v])]

    return [value for value in walk(settings.model_dump()) if isinstance(value, Path)]


def _is_foreign(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() not in hdf5.ENDINGS
