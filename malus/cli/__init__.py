"""The `malus` command. Each command imports what it needs, so that `--help` is quick."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer

from malus import __version__
from malus.cli import calibrate, control, describe, learn, live, process, recordings, view
from malus.cli.terminal import on_stop
from malus.errors import MalusError

app = typer.Typer(
    help="Live, calibrated polarimetry: from camera frames to Stokes and Mueller maps.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (live.demo, live.run, process.process, describe.devices, describe.info):
    app.command()(command)
app.command()(view.view)
app.command()(control.keys)
app.command()(recordings.capture)
app.command()(recordings.export)
app.command()(learn.train)
app.command()(learn.evaluate)
app.add_typer(calibrate.app, name="calibrate")
app.add_typer(control.app, name="control")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"malus {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # This handler follows sys.stderr, which a status line takes over to keep messages above it.
    logging.basicConfig(format="%(message)s", handlers=filter(None, [logging.lastResort]))
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe takes only one code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    # All unwind as Ctrl-C does, so that devices are left safe and no partial file stays.
    on_stop(signal.default_int_handler)
    try:
        app(prog_name="malus")
    except MalusError as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
