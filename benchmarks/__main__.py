"""Run benchmarks by name: python -m benchmarks [NAMES]. Fails if a target is missed.

Whatever follows the name `sizes` chooses its rows and columns. On a processor with AVX-512, each
benchmark runs a second time with the code for AVX2.
"""

import os
import subprocess
import sys

from malus.kernels.cpu import host
from malus.pipeline.descriptions import of_installation

ON_THE_CPU = (
    "dofp",
    "colour",
    "networks",
    "mueller",
    "rotation_error",
    "augment",
    "angles",
    "ecm",
    "startup",
    "transport",
    "live",
    "viewer",
    "sizes",
)

for key, value in of_installation().items():
    print(f"{key}: {value}")
environments = {"": dict(os.environ)}
if host().lanes == 16:
    environments[", limited to AVX2"] = os.environ | {"MALUS_MAX_ISA": "avx2"}
status = 0
names = sys.argv[1:] or [*ON_THE_CPU]
while names:
    name, words = names.pop(0), []
    if name == "sizes":
        names, words = [], names
    for suffix, environment in environments.items():
        if suffix and name not in ON_THE_CPU:
            continue
        print(f"\n== {name}{suffix}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}", *words]
        status |= subprocess.call(command, env=environment)
sys.exit(bool(status))
