"""python -m benchmarks sizes [WORD...] [HxW...] prints Markdown tables of Malus / its yardstick.

Words keep the rows whose interface (function, cli, live or start-up) and feature have them all.
Sizes replace the usual columns: `sizes live rotate 1024x1224`.
"""

import compileall
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import malus
from benchmarks.report import show
from benchmarks.sizes import commands, functions, streams
from benchmarks.sizes.data import Data, NotApplicableError

SIZES = "64x64", "67x101", "388x516", "2047x2447", "2048x2448", "3000x4096"
INTERFACES = {"function": functions, "cli": commands, "live": streams}


def _cell(work, data):
    try:
        return " / ".join(f"{float(f'{ms:.2g}'):,g}" for ms in work(data))
    except NotApplicableError:
        return ""


def main(arguments):
    sizes = [word for word in arguments if re.fullmatch(r"\d+x\d+", word)]
    words = [word.lower() for word in arguments if word not in sizes]
    sizes = sizes or SIZES

    def wanted(label):
        return all(word in label.lower() for word in words)

    rows = [
        (interface, *row)
        for interface, module in INTERFACES.items()
        for row in module.ROWS
        if wanted(f"{interface} {row[0]}")
    ]
    if not rows and not wanted("start-up"):
        sys.exit(f"no row has {' and '.join(words)}.\n\n{__doc__}")
    # As pip does when it installs, or each command might compile Malus's sources anew.
    compileall.compile_dir(Path(malus.__file__).parent, quiet=1)
    status = show(commands.start_up()) if wanted("start-up") else 0
    tables = defaultdict(dict)
    for size in sizes if rows else ():
        print(f"timing {size}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            data = Data(tuple(map(int, size.split("x"))), Path(folder))
            for interface, name, beside, work in rows:
                tables[interface].setdefault(name, [name, beside]).append(_cell(work, data))
    for interface, table in tables.items():
        head = [f"{interface}: {INTERFACES[interface].TITLE}", "beside", *sizes]
        print("\n| " + " | ".join(head) + " |\n" + "|---" * len(head) + "|")
        for cells in table.values():
            print("| " + " | ".join(cells) + " |")
    return status


if __name__ == "__main__":
    np.seterr(all="ignore")
    sys.exit(main(sys.argv[1:]))
