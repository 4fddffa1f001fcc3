"""`malus calibrate` inside the test's process, and configs for it."""

from typer.testing import CliRunner

from malus.cli import app
from tests.support.running import write_config

MUELLER = {"type": "simulated_mueller", "width": 64, "height": 48, "fps": 400, "calibrated": False}
DOFP = {"type": "simulated_dofp", "width": 96, "height": 64, "fps": 400, "bits": 12}
DOFP["imperfect"] = True


def run(*arguments, keys=""):
    """What the command printed. Its errors are raised."""
    result = CliRunner().invoke(app, [*map(str, arguments)], input=keys, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def calibrate(what, folder, source, *flags, keys="", **sections):
    """At the instrument, into the folder's cal.h5."""
    config = write_config(folder, source=source, **sections)
    out = [] if what == "check" else ["-o", folder / "cal.h5"]
    return run("calibrate", what, config, *out, *flags, keys=keys)
