"""Where the command starts. Ctrl-C must not give a traceback even while the rest is imported."""

import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to clean up yet.
    from malus import cli

    try:
        cli.main()
    except KeyboardInterrupt:  # Typer catches those that come once it has built its commands.
        sys.exit(130)


if __name__ == "__main__":
    main()
