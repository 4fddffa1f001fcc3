"""Opens the source of a config."""

from collections.abc import Sequence
from pathlib import Path

from malus.acquisition.files import FileSettings, FileSource
from malus.acquisition.source import Source
from malus.errors import FileError
from malus.pipeline.config import Config, SettingError
from malus.pipeline.replay import Replay, ReplaySource
from malus.pipeline.setup import Setup
from malus.storage import hdf5, recording
from malus.storage.inputs import ReadOptions
from malus.storage.listing import expand, visible


def open_source(config: Config) -> tuple[Source, Setup]:
    settings = config.source
    if settings is None:
        raise SettingError(("source",), "a live run needs a `source` section")
    if isinstance(settings, FileSettings):
        settings = config.as_calibrated(settings)
        if paths := find_recordings(settings.path):
            if len(paths) > 1:
                raise SettingError(("source", "path"), "a live run replays one recording at a time")
            replay = Replay(paths[0], config, settings)
            return ReplaySource(replay, settings), replay.setup
    source = settings.open()
    options = source.inputs.options if isinstance(source, FileSource) else ReadOptions()
    return source, Setup(config.processing, config.outputs, source.info, options)


def find_recordings(inputs: Sequence[str | Path]) -> list[Path]:
    """The recordings among files, folders and patterns: all of the inputs, or none.

    A folder that has recordings gives those, since maps made from them may lie beside them.
    """
    found, others = list[Path](), list[Path]()
    for path in expand(inputs):
        inside = visible(path.glob("*"))
        if kept := [file for file in inside if _is_hdf5(file) and _is_recording(file)]:
            found += kept
        else:
            (found if _is_hdf5(path) else others).append(path)
    if found and others:
        raise FileError(
            f"{others[0]}: is not a recording, but {found[0]} is. Give only files that are alike."
        )
    return found


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in hdf5.ENDINGS and path.is_file()


def _is_recording(path: Path) -> bool:
    """Other HDF5 files may share the folder. A damaged one is never passed over."""
    return hdf5.format_of(path) == recording.FORMAT
