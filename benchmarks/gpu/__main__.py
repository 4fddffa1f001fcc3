"""Run the GPU tests and timings: python -m benchmarks.gpu [STEP...].

Each step is a process of its own with a timeout, so a failure costs only that step. The exit status
is 1 if a step failed or a target was missed.
"""

import contextlib
import os
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from benchmarks.report import show
from malus.errors import DeviceError
from malus.kernels.cpu import thread_count
from malus.kernels.cuda import gpu_name

ROOT = Path(__file__).resolve().parents[2]
TIMEOUTS_S = {
    "tests": 300,
    "kernels": 90,
    "functions": 90,
    "networks": 90,
    "augment": 90,
    "stream": 150,
}
_MAX_TEST_PROCESSES = 12


def build_command(step: str) -> list[str]:
    if step != "tests":
        return [sys.executable, "-m", "benchmarks.gpu", "--measure", step]
    # The other test files import packages that a GPU host need not have.
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if any(word in path.read_bytes() for word in (b"backend", b"mark.gpu"))
    ]
    options = ["-q", "--tb=short", "--continue-on-collection-errors"]
    if find_spec("xdist"):
        options.append(f"--numprocesses={min(thread_count(), _MAX_TEST_PROCESSES)}")
    return [sys.executable, "-m", "pytest", "-m", "gpu", *options, *files]


def run_step(step: str) -> str:
    """Return the step's result for the summary."""
    print(f"\n== {step}", flush=True)
    # Every test process would otherwise start a BLAS thread for each core.
    environment = os.environ | ({"OPENBLAS_NUM_THREADS": "1"} if step == "tests" else {})
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = subprocess.call(
            build_command(step), cwd=ROOT, env=environment, timeout=TIMEOUTS_S[step]
        )
        return f"FAILED or missed a target (exit status {status})" if status else "ok"
    return f"FAILED: not finished in {TIMEOUTS_S[step]} s"


def run_steps(steps: list[str]) -> int:
    if unknown := [step for step in steps if step not in TIMEOUTS_S]:
        sys.exit(f"unknown step {unknown[0]!r}. Choose from: {', '.join(TIMEOUTS_S)}")
    try:
        print(f"{gpu_name()}, {thread_count()} cores, Python {sys.version.split()[0]}")
    except DeviceError as error:
        sys.exit(str(error))
    results = []
    for step in steps:
        start = time.monotonic()
        results.append((step, run_step(step), time.monotonic() - start))
    print("\n== summary")
    for step, result, duration_s in results:
        print(f"{step:10} {duration_s:4.0f} s  {result}")
    return int(any(result != "ok" for _, result, _ in results))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        sys.exit(show(import_module(f"benchmarks.gpu.{sys.argv[2]}").measure_rows()))
    sys.exit(run_steps(sys.argv[1:] or list(TIMEOUTS_S)))
