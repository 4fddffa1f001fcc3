"""Serial devices that speak their protocols on pseudo-terminals. Import `connect` into a conftest.

Each entry of `faults` replaces one answer: bytes are sent as they are, and the command is ignored.
"""

import os
import re
import select
import threading
import time
from collections import deque

import pytest


class Controller:
    command = rb"([^\r]*)\r"

    def __init__(self):
        tty = pytest.importorskip("tty", reason="needs pseudo-terminals")
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port = os.ttyname(self._slave)
        self.heard, self.faults = [], deque()
        self.silent = self.dribble = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def unplug(self):
        if not self._stopping.is_set():
            self._stopping.set()
            self._thread.join()
            os.close(self._master)
            os.close(self._slave)

    def _serve(self):
        received = b""
        while not self._stopping.is_set():
            if select.select([self._master], [], [], 0.01)[0]:
                received += os.read(self._master, 4096)
            while match := re.match(self.command, received):
                received = received[match.end() :]
                self.heard.append(command := match[1].decode())
                if not self.silent:
                    self._send(self.faults.popleft() if self.faults else self.answer(command))

    def _send(self, answer):
        for piece in [bytes([byte]) for byte in answer] if self.dribble else [answer]:
            os.write(self._master, piece)
            time.sleep(0.003 * self.dribble)


class ElliptecBus(Controller):
    """ELL14 mounts at addresses 0 and 1."""

    command = rb"([0-9A-F](?:in|ho\d|ma[0-9A-F]{8}))"
    PULSES = 143_360

    def __init__(self):
        self.pulses = {"0": 777, "1": 777}
        self.short_by = deque()
        """Pulses by which the coming moves miss."""
        self.preamble = b""
        super().__init__()

    def degrees(self, address):
        return 360 * self.pulses[address] / self.PULSES

    def answer(self, command):
        address, verb = command[0], command[1:3]
        if address not in self.pulses:
            return b""
        if verb == "in":
            return f"{address}IN0E1140050920201501016800023000\r\n".encode()
        target = int(command[3:], 16) if verb == "ma" else 0
        if target >= self.PULSES:
            return f"{address}GS0C\r\n".encode()
        self.pulses[address] = target - (self.short_by.popleft() if self.short_by else 0)
        return self.preamble + f"{address}PO{self.pulses[address] % 2**32:08X}\r\n".encode()


class Lcc25(Controller):
    """Echoes each command and then prompts. It starts out modulating, with its output off."""

    def __init__(self):
        self.values = {"volt1": 0.0, "enable": 0, "mode": 0, "extern": 1}
        super().__init__()

    @property
    def volts(self):
        steady = (self.values["enable"], self.values["mode"], self.values["extern"]) == (1, 1, 0)
        return self.values["volt1"] if steady else 0

    def answer(self, command):
        name, _, value = command.partition("=")
        error = ""
        if name not in self.values:
            error = "Command error CMD_NOT_DEFINED\r"
        elif not 0 <= float(value) <= 25:
            error = "Command error CMD_ARG_INVALID\r"
        else:
            self.values[name] = float(value)
        return f"{command}\r{error}> ".encode()


class Microcontroller(Controller):
    """The firmware that configs/polarimeter_dofp_retarder.yaml describes."""

    command = rb"([^\n]*)\n"

    def __init__(self):
        self.outputs, self.table, self.running = [0, 0, 0], {}, None
        super().__init__()

    def answer(self, command):
        match command.split():
            case ["SET", channel, value]:
                self.outputs[int(channel)] = int(value)
            case ["STATE", index, *values]:
                self.table[int(index)] = [int(value) for value in values]
            case ["RUN", *numbers]:
                self.running = [int(number) for number in numbers]
            case ["STOP"]:
                self.outputs, self.running = [0, 0, 0], None
            case ["TEMP?"]:
                return b"23.5\r\n"
            case _:
                return b"ERR\r\n"
        return b"OK\r\n"


@pytest.fixture
def connect():
    made = []

    def make(kind):
        made.append(kind())
        return made[-1]

    yield make
    for controller in made:
        controller.unplug()
