"""Write the raw frames of a new specimen on a turning stage, and a config that streams them."""

import argparse
from pathlib import Path

import numpy as np
import tissue

SPECIMEN, ANGLES = 1000, range(-45, 46, 15)
CONFIG = """\
source: {type: files, path: stage.npz, fps: 5}
outputs: [mueller]
stream: {wait_for_subscribers: 1}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for stage.npz and stage.yaml")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    B = [tissue.photograph(tissue.specimen(SPECIMEN, angle)[0], random) for angle in ANGLES]
    np.savez(folder / "stage.npz", B=B, A=tissue.A, W=tissue.W)
    (folder / "stage.yaml").write_text(CONFIG, encoding="utf-8")


if __name__ == "__main__":
    main()
