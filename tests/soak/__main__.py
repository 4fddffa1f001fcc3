import argparse
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.soak.driver import Soak

parser = argparse.ArgumentParser("python scripts/dev.py soak")
parser.add_argument("minutes", type=float, nargs="?", default=20)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the folder is removed.
with tempfile.TemporaryDirectory(prefix="malus-soak-") as folder:
    soak, report = Soak(Path(folder), arguments.seed), partial(print, file=sys.stderr)
    print(soak.run(60 * arguments.minutes, report))
