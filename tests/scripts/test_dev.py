"""scripts/dev.py in a copy of the checkout, with executables that record their arguments."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the fake executables are shell scripts")

FAKE_UV = """
if [ "$1" = --version ]; then echo "uv {version} (x86_64)"; exit; fi
echo "{name} $*" >> "$CALL_LOG"
mkdir -p "$UV_PROJECT_ENVIRONMENT/bin"
cp "$FAKE_PYTHON" "$UV_PROJECT_ENVIRONMENT/bin/python"
exit {status}
"""
FAKE_PIP = """
import os, shutil, sys
target = next(word.removeprefix("--target=") for word in sys.argv if word.startswith("--target="))
with open(os.environ["CALL_LOG"], "a") as log:
    print("pip", sys.argv[1], sys.argv[-1], file=log)
os.makedirs(f"{target}/bin")
shutil.copy(os.environ["PIP_UV"], f"{target}/bin/uv")
"""
SYNC = "sync --inexact --no-default-groups"


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@dataclass
class Checkout:
    directory: Path
    variables: dict[str, str]

    def write_uv(self, path="bin/uv", name="uv", version="0.14.1", status=0):
        body = FAKE_UV.format(name=name, version=version, status=status)
        return write_executable(self.directory / path, body)

    def write_module(self, path, code=""):
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / path).write_text(code)

    def run_script(self, *arguments, **variables):
        # -S hides this environment's packages, so that a test chooses what is importable.
        command = [sys.executable, "-S", self.directory / "scripts/dev.py", *arguments]
        return subprocess.run(
            command, env=self.variables | variables, cwd="/", capture_output=True, text=True
        )

    def read_calls(self):
        return Path(self.variables["CALL_LOG"]).read_text().splitlines()


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("cp", "mkdir"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    (tmp_path / "calls").touch()
    python = write_executable(tmp_path / "python", 'echo "python $*" >> "$CALL_LOG"; exit 7')
    variables = {
        "PATH": tmp_path / "bin",
        "PYTHONPATH": tmp_path / "site",
        "CALL_LOG": tmp_path / "calls",
        "FAKE_PYTHON": python,
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    return Checkout(tmp_path, {name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    ("arguments", "variables", "options", "command"),
    [
        ("demo mueller", {"DISPLAY": ":0"}, " --extra=viewer", "malus demo mueller"),
        ("demo --headless", {"DISPLAY": ":0"}, "", "malus demo --headless"),
        ("test -k x", {}, " --group=test", "pytest --numprocesses=2 --dist=loadfile -k x"),
        ("bench dofp", {}, " --group=bench", "benchmarks dofp"),
    ],
)
def test_command_syncs_then_returns_program_status(
    checkout, arguments, variables, options, command
):
    checkout.write_uv()
    assert checkout.run_script(*arguments.split(), **variables).returncode == 7
    assert checkout.read_calls() == [f"uv {SYNC}{options}", f"python -m {command}"]


def test_install_accepts_extras_and_groups_in_malus_venv(checkout):
    checkout.write_uv()
    assert checkout.run_script("install", "lint", "train", MALUS_VENV="other").returncode == 0
    assert checkout.read_calls() == [f"uv {SYNC} --group=lint --extra=train"]
    assert (checkout.directory / "other/bin/python").is_file()


def test_sync_skips_compilation_if_python_writes_bytecode(checkout):
    checkout.write_uv()
    assert checkout.run_script("install", PYTHONDONTWRITEBYTECODE="").returncode == 0
    assert checkout.read_calls() == [f"uv {SYNC} --no-compile-bytecode"]


def test_unknown_extra_error_lists_valid_names(checkout):
    checkout.write_uv()
    result = checkout.run_script("install", "veiwer")
    assert result.returncode == 1
    assert "'veiwer'" in result.stderr and "viewer, " in result.stderr
    assert checkout.read_calls() == []


def test_failed_sync_does_not_start_program(checkout):
    checkout.write_uv(status=3)
    assert checkout.run_script("test").returncode == 3
    assert checkout.read_calls() == [f"uv {SYNC} --group=test"]


@pytest.mark.parametrize("has_outdated_uv", [False, True])
def test_missing_or_outdated_uv_is_installed_once(checkout, has_outdated_uv):
    if has_outdated_uv:
        checkout.write_uv(version="0.9.30")
    checkout.write_module("site/pip.py", FAKE_PIP)
    pip_uv = checkout.write_uv("wheel/uv", name="installed-uv")
    for _ in range(2):
        assert checkout.run_script("install", PIP_UV=str(pip_uv)).returncode == 0
    assert checkout.read_calls() == ["pip install uv>=0.14", *2 * [f"installed-uv {SYNC}"]]


def test_program_replaces_script_process(checkout):
    """A signal's status then reaches the caller, and the program receives each signal once."""
    checkout.write_module("malus.py", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert checkout.run_script("demo", MALUS_VENV="none").returncode == -signal.SIGTERM


GPU_MODULES = (
    "PIL cbor2 cmap cupy cv2 genicam h5py harvesters imagecodecs jinja2 llvmlite matplotlib numpy "
    "pydantic pytest pytest_timeout rich scipy serial threadpoolctl tifffile typer yaml zmq"
)


@pytest.fixture
def gpu_host(checkout):
    checkout.write_uv()
    write_executable(checkout.directory / "bin/nvidia-smi", "echo 'CUDA Version: 12.8'")
    for name in GPU_MODULES.split():
        checkout.write_module(f"site/{name}.py")
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['PYTHONPATH']]))"
    checkout.write_module("benchmarks/__init__.py")
    checkout.write_module("benchmarks/gpu.py", code)
    return checkout


def test_gpu_installs_nothing_if_python_has_dependencies(gpu_host):
    arguments, python_path = json.loads(gpu_host.run_script("gpu", "stream").stdout)
    assert arguments == ["stream"]
    assert python_path == f"{gpu_host.directory}:{gpu_host.directory / 'site'}"
    assert gpu_host.read_calls() == []


@pytest.mark.parametrize("missing_module", ["cupy", "zmq"])
def test_gpu_syncs_environment_if_dependency_is_missing(gpu_host, missing_module):
    (gpu_host.directory / f"site/{missing_module}.py").unlink()
    result = gpu_host.run_script("gpu", "stream")
    assert ("lacks zmq" in result.stderr) == (missing_module == "zmq")
    assert gpu_host.read_calls() == [
        f"uv {SYNC} --group=test --extra=cuda12",
        "python -m benchmarks.gpu stream",
    ]


def test_gpu_installs_nothing_if_malus_venv_is_none(gpu_host):
    (gpu_host.directory / "site/zmq.py").unlink()
    assert gpu_host.run_script("gpu", MALUS_VENV="none").returncode == 0
    assert gpu_host.read_calls() == []


def test_gpu_check_uses_real_import_names():
    missing = runpy.run_path(str(ROOT / "scripts/dev.py"))["find_missing_gpu_modules"]()
    assert missing == ([] if "cupy" in packages_distributions() else ["cupy"])


def test_python_version_file_matches_requires_python():
    major, minor = map(int, (ROOT / ".python-version").read_text().split("."))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["requires-python"] == f">={major}.{minor},<{major}.{minor + 1}"
