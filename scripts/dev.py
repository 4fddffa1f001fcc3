"""Run Malus from this checkout. Each command first has uv install what it needs, in .venv.

python scripts/dev.py demo [ARGUMENTS]    malus demo, with the viewer if there is a display
python scripts/dev.py test [ARGUMENTS]    pytest, in two processes
python scripts/dev.py bench [NAMES]       the benchmarks
python scripts/dev.py soak [MINUTES]      the live pipeline under stress, by default for 20
python scripts/dev.py gpu [ARGUMENTS]     the tests and benchmarks that need a GPU
python scripts/dev.py run PROGRAM ...     a program of the dev group, such as mypy or pre-commit
python scripts/dev.py install [NAMES]     install these extras and dependency groups, and exit

MALUS_VENV names another directory for the environment. MALUS_VENV=none installs nothing and uses
the Python that runs this script, as does `gpu` if that Python has CuPy and Malus's dependencies.
"""

# Any Python from 3.11 runs this file, so it imports only the standard library.

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
UV_DIRECTORY = ROOT / ".cache" / "uv"
MIN_UV_VERSION = (0, 14)
MIN_SOURCE_PYTHON_VERSION = (3, 12)
"""The oldest Python that runs Malus from a checkout."""
IMPORT_NAMES = {
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "pyserial": "serial",
    "pyyaml": "yaml",
    "pyzmq": "zmq",
}
"""The dependencies whose import name differs from their distribution name."""


def read_pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def run_or_exit(*command: str | Path, env: dict[str, str] | None = None) -> None:
    """Run `command` in the checkout, and exit with its status if it fails."""
    if status := subprocess.call(command, cwd=ROOT, env=env):
        sys.exit(status)


def find_uv() -> str | None:
    """Return the path of a uv of at least MIN_UV_VERSION, on PATH or in UV_DIRECTORY."""
    for uv in filter(None, (shutil.which("uv"), shutil.which("uv", path=UV_DIRECTORY))):
        output = subprocess.run([uv, "--version"], capture_output=True, text=True).stdout
        if tuple(map(int, re.findall(r"\d+", output)[:2])) >= MIN_UV_VERSION:
            return uv
    return None


def find_or_install_uv() -> str:
    """Return the path of uv. If there is none, pip installs one in UV_DIRECTORY."""
    if uv := find_uv():
        return uv
    requirement = "uv>={}.{}".format(*MIN_UV_VERSION)
    print(f"Installing {requirement} in {UV_DIRECTORY}", file=sys.stderr, flush=True)
    UV_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=UV_DIRECTORY) as directory:
        python: str | Path = sys.executable
        if not find_spec("pip"):
            if subprocess.call([python, "-m", "venv", Path(directory, "venv")]):
                sys.exit(f"{python} has neither pip nor venv. Install either, or {requirement}.")
            python = get_environment_python(Path(directory, "venv"))
        target = Path(directory, "target")
        options = "--quiet", "--only-binary=:all:", "--no-compile", f"--target={target}"
        run_or_exit(python, "-m", "pip", "install", *options, requirement)
        name = "uv.exe" if os.name == "nt" else "uv"
        # The rename is atomic, so an interrupted installation leaves no partial executable.
        return str(next(target.glob(f"[bS]*/{name}")).replace(UV_DIRECTORY / name))


def get_environment_python(directory: Path) -> Path:
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def get_sync_options(names: tuple[str, ...]) -> list[str]:
    """Return the options of `uv sync` that select these extras and dependency groups."""
    pyproject = read_pyproject()
    options = {name: f"--extra={name}" for name in pyproject["project"]["optional-dependencies"]}
    options |= {name: f"--group={name}" for name in pyproject["dependency-groups"]}
    for name in names:
        if name not in options:
            sys.exit(f"{name!r} is no extra or dependency group. Choose from: {', '.join(options)}")
    return [options[name] for name in names]


def is_installation_disabled() -> bool:
    return os.environ.get("MALUS_VENV") == "none"


def use_current_python() -> Path:
    """Return this interpreter, and make the checkout importable in its subprocesses."""
    if sys.version_info < MIN_SOURCE_PYTHON_VERSION:
        sys.exit(
            "MALUS_VENV=none needs Python {}.{} or newer, not {}.{}. Unset MALUS_VENV.".format(
                *MIN_SOURCE_PYTHON_VERSION, *sys.version_info[:2]
            )
        )
    paths = str(ROOT), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return Path(sys.executable)


def sync_environment(*names: str) -> Path:
    """Install Malus with these extras and dependency groups, and return the interpreter."""
    options = get_sync_options(names)
    if is_installation_disabled():
        return use_current_python()
    directory = ROOT / (os.environ.get("MALUS_VENV") or ".venv")
    variables = os.environ | {"UV_PROJECT_ENVIRONMENT": str(directory)}
    variables.pop("VIRTUAL_ENV", None)  # uv would warn that it ignores the active environment.
    # --inexact keeps the packages that other commands installed.
    sync = find_or_install_uv(), "sync", "--inexact", "--no-default-groups"
    if not sys.dont_write_bytecode:  # Python then compiles only the modules that are imported.
        options.append("--no-compile-bytecode")
    run_or_exit(*sync, *options, env=variables)
    return get_environment_python(directory)


def find_missing_gpu_modules() -> list[str]:
    """Return the modules that `gpu` needs and this interpreter lacks."""
    pyproject = read_pyproject()
    requirements = *pyproject["project"]["dependencies"], *pyproject["dependency-groups"]["pytest"]
    distributions = [re.split(r"[^\w-]", requirement)[0] for requirement in requirements]
    modules = [IMPORT_NAMES.get(name, name.replace("-", "_")) for name in distributions]
    optional = "pytest_xdist", "imagecodecs"  # One only saves time, and one only decodes files.
    return [name for name in ("cupy", *modules) if name not in optional and not find_spec(name)]


def select_cuda_extra() -> str:
    """Return the extra for the newest CUDA version that the driver supports."""
    if not (nvidia_smi := shutil.which("nvidia-smi")):
        sys.exit("There is no NVIDIA driver here: nvidia-smi was not found.")
    report = subprocess.run([nvidia_smi], capture_output=True, text=True).stdout
    return "cuda12" if re.search(r"CUDA Version: 12\.", report) else "cuda13"


def select_gpu_python() -> Path:
    """Prefer this interpreter, because GPU hosts often have CuPy and no network."""
    missing_modules = find_missing_gpu_modules()
    is_usable = not missing_modules and sys.version_info >= MIN_SOURCE_PYTHON_VERSION
    if is_usable or is_installation_disabled():
        return use_current_python()
    if missing_modules and "cupy" not in missing_modules:
        print(f"{sys.executable} has CuPy but lacks {', '.join(missing_modules)}", file=sys.stderr)
    return sync_environment("test", select_cuda_extra())


def has_display() -> bool:
    is_configured = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    return is_configured or sys.platform in ("win32", "darwin")


def exec_program(program: str | Path, *arguments: str) -> NoReturn:
    """Replace this process, so that each signal reaches `program` exactly once."""
    os.chdir(ROOT)
    if os.name != "nt":
        os.execv(program, [program, *arguments])
    # Windows has no exec. Its console sends Ctrl-C to the child too.
    process = subprocess.Popen([program, *arguments])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(process.wait())


def main(command: str = "", *arguments: str) -> None:
    match command:
        case "demo":
            extras = ["viewer"] if has_display() and "--headless" not in arguments else []
            exec_program(sync_environment(*extras), "-m", "malus", "demo", *arguments)
        case "test":
            # A file stays in one process, because its tests share compiled kernels.
            options = "--numprocesses=2", "--dist=loadfile"
            exec_program(sync_environment("test"), "-m", "pytest", *options, *arguments)
        case "bench":
            exec_program(sync_environment("bench"), "-m", "benchmarks", *arguments)
        case "soak":
            python = sync_environment("test")
            run_or_exit(python, "scripts/fetch_producer.py")
            exec_program(python, "-m", "tests.soak", *arguments)
        case "gpu":
            exec_program(select_gpu_python(), "-m", "benchmarks.gpu", *arguments)
        case "run" if arguments:
            directory = sync_environment("dev").parent
            if not (program := shutil.which(arguments[0], path=directory)):
                sys.exit(f"{arguments[0]!r} is not a program in {directory}")
            exec_program(program, *arguments[1:])
        case "install":
            sync_environment(*arguments)
        case "-h" | "--help":
            print(__doc__)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
