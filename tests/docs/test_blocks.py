"""Every page's blocks run, each page in a process, a folder and on a port of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.docs.pages import PAGES, ROOT, blocks

pytestmark = pytest.mark.skipif(os.name == "nt", reason="a page's processes are ended by signals")

PRODUCER = Path(".cache/gentl")
PORTS = count(10_000 + os.getpid() % 200 * 100)
NEEDS = {
    r"import torch|examples/segmentation|malus train": ("torch", find_spec("torch")),
    r"malus view": ("the extra viewer", find_spec("PySide6")),
    re.escape(PRODUCER.as_posix()): ("scripts/fetch_producer.py", (ROOT / PRODUCER).is_dir()),
}


def lacking(page):
    code = "".join(block.code for block in blocks(page) if not block.marked("not run"))
    return [what for use, (what, there) in NEEDS.items() if not there and re.search(use, code)]


def free_port():
    """Below those that the system hands out, or another test could get it before the page binds."""
    while True:
        port = next(PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def follow(page):
    """Whether all went well, and what was printed."""
    port = free_port()
    # No window opens, and no installed producer looks for real cameras.
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "GENICAM_GENTL64_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    paths = os.pathsep.join(map(str, (Path(__file__).with_name("site"), ROOT)))
    environment |= {"PAGE_PORT": str(port), "PYTHONPATH": paths, "QT_QPA_PLATFORM": "offscreen"}
    with TemporaryDirectory() as folder:
        for part in ("configs", "examples", "scripts", PRODUCER):
            if (ROOT / part).is_dir():
                shutil.copytree(ROOT / part, Path(folder, part))
        with subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.docs.reader", page],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as reader:
            try:
                printed, _ = reader.communicate(timeout=100)
            except subprocess.TimeoutExpired:
                os.killpg(reader.pid, signal.SIGKILL)
                return False, f"{reader.communicate()[0]}\nThat did not end."
    return reader.returncode == 0, printed


@pytest.fixture(scope="module")
def followed(request):
    """The pages whose tests were chosen. Three at a time, as they spend much of it waiting."""
    tests = [item for item in request.session.items if isinstance(item, pytest.Function)]
    pages = [test.callspec.params["page"] for test in tests if "followed" in test.fixturenames]
    with ThreadPoolExecutor(3) as pool:
        yield {page: pool.submit(follow, page) for page in pages if not lacking(page)}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nmalus info absent.h5\n```", "absent.h5: "),
        ("```sh\nmalus run absent.yaml\n```", "absent.yaml: "),
        ("```sh\npip install malus\n```", "only `malus` and `python`"),
        ("<!-- not run: -->\n```python\n1 / 0\n```", "ZeroDivisionError"),
        ("<!-- not run: a camera -->\n```sh\nmalus devices --jsno\n```", "--jsno"),
        ("1. Write\n\n   ```yaml\n   outputs: [dopl]\n   ```", "dopl"),
        ("```bash\nmalus info\n```", "can't be checked"),
    ],
    ids=["command", "pipeline", "program", "no reason", "option", "config", "language"],
)
def test_a_wrong_block_fails(tmp_path, text, complaint):
    (page := tmp_path / "page.md").write_text(text, "utf-8")
    passed, printed = follow(page)
    assert not passed and complaint in printed


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_blocks_run(page, followed):
    if missing := lacking(page):
        pytest.skip(f"this page needs {' and '.join(missing)}")
    passed, printed = followed[page].result()
    assert passed, printed
