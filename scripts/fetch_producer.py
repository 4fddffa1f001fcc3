"""Prepare the simulated GenTL producer that most camera tests need. Needs x86-64 Linux and gcc.

TLSimu comes from the genicam 1.5.0 wheel, and the tests' shim is built round it.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from dev import find_or_install_uv

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".cache" / "gentl"
LIBRARIES = ("TLSimu.cti", "libVirtualFG.so")


def download_libraries() -> None:
    # An environment that uv created has no pip.
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else [find_or_install_uv(), "pip"]
    with tempfile.TemporaryDirectory() as directory:
        # genicam 1.5.0 has no wheel for Python 3.14. Only its native libraries are used.
        wheel = ["--only-binary=:all:", "--python-version=3.11", "genicam==1.5.0"]
        install = ["install", "--quiet", "--no-deps", "--no-compile", f"--target={directory}"]
        subprocess.run([*pip, *install, *wheel], check=True)
        for name in LIBRARIES:
            shutil.copyfile(next(Path(directory).rglob(name)), CACHE / name)


def build_shim() -> None:
    source = ROOT / "tests" / "support" / "gentl_shim.c"
    gcc = ["gcc", "-shared", "-fPIC", "-Wall", "-Werror", str(source), "-o", "shim.cti"]
    # The shim must load TLSimu although it names none of its functions.
    link = ["-L.", "-Wl,--no-as-needed", "-l:TLSimu.cti", "-Wl,-rpath,$ORIGIN", "-ldl"]
    subprocess.run([*gcc, *link], cwd=CACHE, check=True)


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    if not all((CACHE / name).is_file() for name in LIBRARIES):
        download_libraries()
    build_shim()
    print(f"The simulated cameras' producer is {CACHE / 'TLSimu.cti'}")
