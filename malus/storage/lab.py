"""The HORAO lab's folders: `raw_data/550nm/550_Intensite.cod`, `calibration/550nm/550_A.cod`."""

import re
from pathlib import Path

from malus.errors import FileError
from malus.storage.listing import visible

INTENSITY_ROLES = ("intensite", "b0", "p0", "p90", "l30")

_NAME = re.compile(r"([0-9]+)_([a-z0-9]+)(_.*)?\.cod", re.IGNORECASE)


def parse_name(path: Path) -> tuple[int | None, str]:
    """The wavelength in nm and the lower-case role in a name such as `550_Intensite_PDDN.cod`."""
    match = _NAME.fullmatch(path.name)
    return (int(match[1]), match[2].lower()) if match else (None, "")


def beside(path: Path, role: str) -> Path | None:
    """The file of the same folder and wavelength that has this role."""
    wavelength, _ = parse_name(path)
    name = f"{wavelength}_{role}.cod".lower()
    return next((file for file in path.parent.iterdir() if file.name.lower() == name), None)


def find(folder: Path, role: str, wavelength: int | None) -> Path | None:
    """The file with this role in a measurement's or a calibration's folder, if it is one."""
    branch = "calibration" if role == "A" else "raw_data"
    for pattern in ("*", "*nm/*", f"{branch}/*nm/*"):
        named = re.compile(rf"[0-9]+_{role}\.cod", re.IGNORECASE).fullmatch
        if files := visible(file for file in folder.glob(pattern) if named(file.name)):
            break
    else:
        return None
    chosen = [file for file in files if wavelength in (None, parse_name(file)[0])]
    if len(chosen) != 1:
        raise FileError(
            f"{folder}: has {', '.join(file.name for file in files)}"
            + (f", but not one for {wavelength} nm" if wavelength else "")
            + ". Choose with --wavelength."
        )
    return chosen[0]


def calibration_of(scan: Path) -> Path | None:
    """The `_A.cod` beside a scan, or in the `calibration` folder of its measurement."""
    folder = scan.absolute().parent
    twin = folder.parent.parent / "calibration" / folder.name
    if found := beside(scan, "A"):
        return found
    if folder.parent.name.lower() == "raw_data" and twin.is_dir():
        return beside(twin / scan.name, "A")
    return None
