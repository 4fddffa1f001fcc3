"""The soak's processes: each answers calls, as lines of JSON, and can say what it is using."""

import ctypes
import gc
import json
import os
import select
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_S = 120
"""For what takes a moment on an idle machine. Nothing else depends on speed."""


class Child:
    """`python -m module`, which calls `serve`. What it prints goes to `log`."""

    def __init__(self, module, log, **arguments):
        self._log, self._lock = log, threading.Lock()
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                bufsize=0,
                cwd=ROOT,
                process_group=0,  # Ctrl-C is for the driver, which ends the others.
            )

    def call(self, method, *arguments):
        with self._lock:
            try:
                self.process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
                answered = select.select([self.process.stdout], [], [], PATIENCE_S)[0]
                assert answered, f"{self._log.stem} hangs in {method}"
                return json.loads(self.process.stdout.readline())
            except (OSError, ValueError):
                status, last = self.process.wait(), self._log.read_text()[-2000:]
                raise AssertionError(f"{self._log.stem} ended with {status}:\n{last}") from None

    def kill(self):
        with self.process:
            self.process.kill()


def serve(kind):
    """Make a `kind`, and call its methods until the driver hangs up."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A producer prints to stdout.
    served = kind(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(served, method)(*arguments)), file=answers, flush=True)
    os._exit(0)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 10),)


_mallinfo = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo2", ctypes.CDLL(None)))


def usage():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [fields[0].split("-") for fields in maps if "memfd:" in " ".join(fields)]
    handles = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    sizes = _mallinfo().sizes
    return {
        "resident MB": int(status["RssAnon"].split()[0]) * 1024 / 1e6,
        # Unlike resident memory, this leaves out what is free but was not given back.
        "allocated MB": (sizes[4] + sizes[7]) / 1e6,
        "objects": sys.getallocatedblocks(),
        "shared MB": sum(int(end, 16) - int(start, 16) for start, end in ranges) / 1e6,
        "shared handles": sum("memfd:" in handle for handle in handles),
        "other handles": sum("memfd:" not in handle for handle in handles),
        "threads": int(status["Threads"]),
    }
