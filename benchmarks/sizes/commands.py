"""The command line: a new process from start to end, beside writing as many bytes."""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.report import milliseconds
from benchmarks.sizes.data import DARK, FRAMES, Data

TITLE = "ms a command, with start-up and compilation"
_MALUS = sys.executable, "-m", "malus"
_CHUNK = bytes(1 << 20)


def _run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


def _write(path, nbytes):
    with path.open("wb") as file:
        for start in range(0, nbytes, len(_CHUNK)):
            file.write(_CHUNK[: nbytes - start])
        file.flush()
        os.fsync(file.fileno())


def _command(line: str, ending: str, d: Data):
    """A word that begins with @ is one of the input files."""
    words = [d.file(word[1:]) if word[0] == "@" else word for word in line.split()]
    result = d.folder / f"result.{ending}"
    start = time.perf_counter()
    _run(*_MALUS, *words, "-o", result, cwd=d.folder)
    ours, nbytes = time.perf_counter() - start, result.stat().st_size
    result.unlink()
    start = time.perf_counter()
    _write(result, nbytes)
    written = time.perf_counter() - start
    for path in d.folder.glob("result.*"):
        path.unlink()
    return 1e3 * ours, 1e3 * written


def start_up():
    works = (*_MALUS, "--help"), (sys.executable, "-c", "from malus import Subscriber")
    times = milliseconds(*(partial(_run, *work) for work in works), rounds=3)
    for name, ms in zip(("malus --help", "importing the subscriber"), times, strict=True):
        yield f"start-up: {name}, s", ms / 1e3, "<", 0.3


_MEASURE = "process @B.npy --calibration @calibration.h5 --axes agyx"
_LINES = {
    "demosaic a PNG": "process @mosaic.png",
    "demosaic, learned": "process @mosaic.png --method learned",
    "demosaic, sensor calibration": "process @mosaic.png --sensor @sensor.h5",
    "demosaic, flip and rotate": "process @mosaic.png --flip left-right --rotate 30",
    "colour": "process @colour.png --colour RGGB",
    "measure": _MEASURE,
    "decompose": "process @mueller.npy --kind mueller --axes agyx",
    f"reprocess {FRAMES} frames, bicubic": "process @recording.h5 --method bicubic",
    f"average {FRAMES} frames of Mono12p": f"process @packed.h5 --average {FRAMES}",
}
ROWS = [
    *(
        (f"{name}, to NPZ", "write", partial(_command, line, "npz"))
        for name, line in _LINES.items()
    ),
    *(
        (
            f"export {FRAMES} frames to {name}",
            "write",
            partial(_command, "export @recording.h5", end),
        )
        for name, end in (("OME-TIFF", "ome.tif"), ("MAT", "mat"), ("MP4", "mp4"))
    ),
    (
        "ecm, with its report",
        "write",
        partial(
            _command, f"calibrate ecm @references --unvalidated --dark {DARK} --axes agyx", "h5"
        ),
    ),
]
