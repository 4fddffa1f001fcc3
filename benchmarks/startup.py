"""Start-up of `malus process` and `malus run` with a 5 MP per-pixel calibration.

Each figure is the median wall time of new processes, with the files in the page cache. `process`
is timed to its exit, with one frame read and written, and `run` until it prints that it is serving.
"""

import compileall
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

import malus
from benchmarks.report import Row, show
from malus.optics.mosaic import SONY
from malus.processing.sensor import ideal_angles

SHAPE = 2048, 2448
TARGET_S = 1.5
REPETITIONS = 5
_MALUS = sys.executable, "-m", "malus"


def write_inputs(directory: Path) -> None:
    """Write a frame and calibrations for a 4x4 polarimeter and for a DoFP camera."""
    noise = np.random.default_rng(0).standard_normal((4, *SHAPE), np.float32)
    states = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], np.float32)
    states[:, 1:] /= 3**0.5
    A = states[..., None, None] + 0.01 * noise
    malus.Calibration(A, A.swapaxes(0, 1)).save(directory / "per_pixel.h5")
    malus.Calibration(states, states.T).save(directory / "uniform.h5")
    B = (500 + 500 * states @ states.T).astype(np.uint16)
    np.save(directory / "B.npy", np.broadcast_to(B[..., None, None], A.shape))
    offset, gain, diattenuation, angle = noise
    malus.SensorCalibration(
        10 + offset, 1 + gain / 100, 0.95 + diattenuation / 100, ideal_angles(SONY, SHAPE) + angle
    ).save(directory / "sensor.h5")
    np.save(directory / "mosaic.npy", (1000 + 30 * offset).astype(np.uint16))


def time_process(directory: Path, source: dict[str, str], processing: dict[str, str]) -> float:
    """Return the seconds that `malus process` takes to write an NPZ file."""
    flags = [f"--{key}={value}" for key, value in (source | processing).items() if key != "path"]
    (directory / "maps.npz").unlink(missing_ok=True)
    start = time.perf_counter()
    command = [*_MALUS, "process", source["path"], *flags, "-o", "maps.npz"]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def time_run(directory: Path, source: dict[str, str], processing: dict[str, str]) -> float:
    """Return the seconds until `malus run` is serving."""
    config = {
        "source": {"type": "files", **source},
        "processing": processing,
        "stream": {"endpoint": "tcp://127.0.0.1:*"},
    }
    (directory / "run.yaml").write_text(yaml.safe_dump(config), "utf-8")
    start = time.perf_counter()
    command = [*_MALUS, "run", "run.yaml", "--headless"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        is_serving = any(line.startswith("serving") for line in process.stdout)
        elapsed_s = time.perf_counter() - start
        process.communicate()
    if process.returncode or not is_serving:
        sys.exit(f"malus run exited with status {process.returncode} for {config}")
    return elapsed_s


def measure_rows(directory: Path) -> Iterator[Row]:
    mueller, mosaic = {"path": "B.npy", "axes": "agyx"}, {"path": "mosaic.npy"}
    cases = [
        ("Mueller, uniform A and W", mueller, {"calibration": "uniform.h5"}, ""),
        ("Mueller, per-pixel A and W", mueller, {"calibration": "per_pixel.h5"}, "<"),
        ("DoFP, no calibration", mosaic, {}, ""),
        ("DoFP, sensor calibration", mosaic, {"sensor": "sensor.h5"}, "<"),
    ]
    for command, time_command in (("process", time_process), ("run", time_run)):
        for name, source, processing, sense in cases:
            times = [time_command(directory, source, processing) for _ in range(REPETITIONS)]
            yield Row(f"malus {command}, 5 MP {name}, s", statistics.median(times), sense, TARGET_S)


if __name__ == "__main__":
    # An installed Malus has bytecode. A checkout may not, if PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(Path(malus.__file__).parent, quiet=1)
    with TemporaryDirectory() as temporary_directory:
        write_inputs(Path(temporary_directory))
        sys.exit(show(measure_rows(Path(temporary_directory))))
