"""Installs a device class as a user would: through a distribution's entry point."""

from typing import ClassVar

import pytest


class Stage:
    """Remembers what it is told, and passes each state to the option `on_set`."""

    opened: ClassVar[list] = []

    def __init__(self, channels, on_set=lambda state: None, degrees=None):
        self.channels, self.on_set, self.degrees = channels, on_set, degrees
        self.state, self.schedule, self.closed = {}, None, False
        self.opened.append(self)

    def set(self, state):
        self.on_set(state)
        self.state |= state

    def run(self, schedule):
        self.schedule = schedule

    def temperature_c(self):
        return self.degrees

    def close(self):
        self.closed = True


@pytest.fixture
def stages(tmp_path, monkeypatch):
    """The instances of the plugin `stage`."""
    folder = tmp_path / "site" / "lab_stage-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-stage\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[malus.devices]\nstage = {__name__}:Stage\n")
    monkeypatch.syspath_prepend(folder.parent)
    Stage.opened.clear()
    return Stage.opened
