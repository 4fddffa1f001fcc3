import os
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import zmq

from tests.support.backends import NO_GPU, backend  # noqa: F401
from tests.support.gentl import camera_rig  # noqa: F401

NO_DATA = "no real data: set MALUS_DATA to its directory"


@pytest.fixture(scope="session")
def data():
    """Other people's measurements, which can't be part of this repository."""
    configured = os.environ.get("MALUS_DATA")
    directory = Path(configured or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        if configured:
            pytest.fail(f"MALUS_DATA={configured} is not a directory")
        pytest.skip(NO_DATA)
    return directory


@pytest.fixture(scope="session", autouse=True)
def _pyzmq_collector():
    """pyzmq starts one lasting thread at its first zero-copy send, which is no leak of ours."""
    zmq.Frame(b"x", copy=False)


@pytest.fixture(autouse=True)
def no_leaked_threads():
    before = set(threading.enumerate())

    def leaked():
        new = set(threading.enumerate()) - before
        return [t.name for t in new if not t.name.startswith(("malus-kernel", "pytest_timeout"))]

    yield
    deadline = time.monotonic() + 2
    while leaked() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not leaked()


def _fail_unexpected_skip(report):
    """With MALUS_NO_SKIPS set, only a missing GPU or missing real data may skip a test."""
    if report.skipped and os.environ.get("MALUS_NO_SKIPS"):
        reason = report.longrepr[2]
        if NO_GPU not in reason and NO_DATA not in reason:
            report.outcome = "failed"
            report.longrepr = f"skipped although MALUS_NO_SKIPS is set: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Covers a module that is skipped on import, as by `pytest.importorskip`."""
    return _fail_unexpected_skip((yield))


def pytest_terminal_summary(terminalreporter):
    """Say why tests were skipped, once for each reason."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} x {reason}")
