import io
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from malus.acquisition.devices.prompt import PromptSettings
from malus.errors import DeviceError


def prompt(cancel=None, **changes):
    channels = {"p": "the polarizer", "q": "the {plate}"}
    return PromptSettings(channels=channels, settle_ms=0, **changes).open(cancel)


@pytest.fixture
def keyboard(monkeypatch):
    pytest.importorskip("tty", reason="needs pseudo-terminals")
    master, slave = os.openpty()
    with os.fdopen(slave) as terminal, os.fdopen(master, "wb", buffering=0) as keys:
        monkeypatch.setattr(sys, "stdin", terminal)
        yield keys


def test_asks_and_waits_for_an_enter_that_comes_after_the_question(keyboard, capsys):
    keyboard.write(b"\n\n")
    time.sleep(0.05)
    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        answered = pool.submit(lambda: (prompt().set({"p": 45, "q": 22.5}), time.monotonic())[1])
        # On a busy machine the first Enter may still come before the question.
        while wait([answered], 0.2).not_done:
            keyboard.write(b"\n")
    assert answered.result() - start >= 0.2
    asked = "Set the polarizer to 45 and the {plate} to 22.5, then press Enter.\n"
    assert capsys.readouterr() == ("", asked)


def test_gives_up_after_its_time_out_a_cancel_or_the_end_of_input(keyboard):
    with pytest.raises(DeviceError, match=r"no Enter within `timeout_s`, 0\.05 s"):
        prompt(timeout_s=0.05).set({"p": 0})
    threading.Timer(0.05, (cancel := threading.Event()).set).start()
    with pytest.raises(DeviceError, match="stopped"):
        prompt(cancel).set({"p": 0})
    keyboard.write(b"\x04")
    with pytest.raises(DeviceError, match="input has ended"):
        prompt().set({"p": 0})


def test_a_pipe_cannot_stand_in_for_a_person(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n" * 9))
    with pytest.raises(DeviceError, match="at a terminal"):
        prompt()
