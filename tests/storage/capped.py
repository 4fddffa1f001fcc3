"""Reads each file of a folder with little memory to spare, and prints how that went as JSON."""

import json
import resource
import sys
import tracemalloc
from contextlib import suppress
from itertools import count
from pathlib import Path

import malus
from malus.pipeline.document import Document
from malus.storage.dark import read_dark_file
from malus.storage.inputs import ReadOptions, open_inputs, read_matrices
from malus.stream import wire

SPARE_BYTES = 256 << 20


def read(path):
    match path.suffix, path.name.split("-")[0]:
        case ".yaml", _:
            Document(path)
        case ".json", _:
            read_matrices(path, ReadOptions())
        case ".cbor", _:
            wire.read_planes(wire.decode([b"frame", path.read_bytes()])[1])
        case ".h5", "dark":
            read_dark_file(path)
        case ".h5", _:
            assert malus.open_recording(path)[0].raw.size
        case _, "mueller":
            open_inputs([path], ReadOptions(kind="mueller"))[0]
        case _:
            for _ in open_inputs([path], ReadOptions(axes="tyx" if "pages" in path.name else None)):
                pass


def measure(path):
    """Function calls stand for time, as a busy machine doesn't change their number."""
    calls, error = count(), None
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        read(path)
    except malus.MalusError as refusal:
        error = str(refusal)
    sys.setprofile(None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"error": error, "bytes": peak, "calls": next(calls)}


if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).iterdir())
    for file in files:  # Decoders load on first use.
        if "small" in file.name:
            with suppress(malus.MalusError):
                read(file)
    malus.open_recording  # noqa: B018
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + SPARE_BYTES,) * 2)
    print(json.dumps({file.name: measure(file) for file in files}))
