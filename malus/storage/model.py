"""A network's ONNX file, on its own or inside a recording."""

from pathlib import Path

import numpy as np

from malus.errors import FileError
from malus.storage import hdf5
from malus.storage.stored import reading

ENDING, MAX_BYTES = ".onnx", 64 << 20
_FORMAT = "malus model"


def read_model(path: Path) -> bytes:
    if hdf5.outer_file(path) is path:
        with reading(path), path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    else:
        with hdf5.opened(path, _FORMAT, 1) as group:
            content = hdf5.checked(group["onnx"], (1,), "u")[: MAX_BYTES + 1].tobytes()
    if len(content) > MAX_BYTES:
        raise FileError(f"{path}: exceeds the limit for a model, {MAX_BYTES >> 20} MiB.")
    return content


def snapshot_model(path: Path) -> bytes:
    """The file as it is now, for `hdf5.embed`."""
    return hdf5.snapshot_of(_FORMAT, 1, onnx=np.frombuffer(read_model(path), np.uint8))
