"""A and W from other programs: JSON, NumPy and MATLAB files, and the lab's folders."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError, unknown
from malus.storage import lab
from malus.storage.cod import read_cod
from malus.storage.containers import open_arrays
from malus.storage.frames import arrange
from malus.storage.listing import visible
from malus.storage.options import ReadOptions
from malus.storage.stored import StoredArray, reading

Matrices = tuple[NDArray[Any], NDArray[Any]]

MAX_JSON_BYTES = 2**20
_MOST_POLARIZED = 1.2  # A measured state can come out a little above 1.


def read_matrices(path: str | Path, options: ReadOptions) -> Matrices:
    """Read A, of shape (na, 4[, H, W]), and W, of shape (4, ng[, H, W])."""
    path = Path(path)
    if not path.exists():
        raise FileError(f"{path}: there is no such file or folder.")
    if path.is_dir():
        found = lab.find(path, "A", options.wavelength) or json_in(path, options.wavelength)
        if not found:
            raise FileError(
                f"{path}: has no files such as 550_A.cod and 550_W.cod, nor just one JSON file "
                "of A and W. Name the file, or compute them with `malus calibrate ecm`."
            )
        path = found
    match path.suffix.lower():
        case ".cod":
            return _from_cod(path, options)
        case ".json":
            return _from_json(path)
        case ".npz" | ".mat":
            return from_arrays(path, open_arrays(path), options)
    raise FileError(f"{path}: {unknown('ending', path.suffix, ('.json', '.npz', '.mat', '.cod'))}")


def json_in(folder: Path, wavelength: int | None) -> Path | None:
    """The folder's only JSON file of A and W, leaving out any named for another wavelength."""
    found = []
    for file in visible(folder.glob("*.[jJ][sS][oO][nN]")):
        named = [int(n) for n in re.findall(r"(?<![0-9])[3-9][0-9]{2}(?![0-9])", file.stem)]
        if not (wavelength and named) or wavelength in named:
            with suppress(FileError):
                _from_json(file)
                found.append(file)
    return found[0] if len(found) == 1 else None


def from_arrays(path: Path, arrays: list[StoredArray], options: ReadOptions) -> Matrices:
    by_name = {array.variable: array for array in arrays}
    if not {"A", "W"} <= by_name.keys():
        names = ", ".join(map(str, by_name)) or "no arrays"
        raise FileError(f"{path}: holds {names}. A calibration needs arrays named A and W.")
    return _checked(path, _matrix(by_name["A"], 1, options), _matrix(by_name["W"], 0, options))


def _matrix(stored: StoredArray, stokes_axis: int, options: ReadOptions) -> NDArray[Any]:
    if len(stored.shape) not in (3, 4):
        return stored.read()
    ends = [stored.shape[:2], stored.shape[2:]] if len(stored.shape) == 4 else []
    # `--axes` describes the measurements, and could transpose a matrix here.
    full, linear = ([end for end in ends if end[stokes_axis] == n] for n in (4, 3))
    choices = full or linear or [(4, 4)]
    frames = arrange(stored, choices, order=options.order)
    return frames.read(0) if len(frames) == 1 else stored.read()


def _from_cod(path: Path, options: ReadOptions) -> Matrices:
    wavelength, role = lab.parse_name(path)
    a, w = lab.beside(path, "A"), lab.beside(path, "W")
    if role not in ("a", "w") or not a or not w:
        raise FileError(f"{path}: a calibration is a pair such as 550_A.cod and 550_W.cod.")
    if options.wavelength not in (None, wavelength):
        raise FileError(
            f"{path}: is for {wavelength} nm. Give the one for {options.wavelength} nm."
        )
    return _checked(path, read_cod(a, options.size), read_cod(w, options.size))


def _from_json(path: Path) -> Matrices:
    with reading(path), path.open("rb") as file:
        if len(text := file.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
            raise FileError(f"{path}: is over the limit of 1 MiB for JSON. Save A and W as .npz.")
        try:
            content = json.loads(text)
        except ValueError as error:
            raise FileError(f"{path}: is not valid JSON: {error}. Correct it there.") from error
    try:
        a, w = (np.array(content[name], float) for name in "AW")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FileError(f'{path}: needs "A" and "W", each a list of rows of numbers.') from error
    if not (np.isfinite(a).all() and np.isfinite(w).all()):
        raise FileError(f"{path}: A or W has an entry that is null or not finite. Correct it.")
    return _checked(path, a, w)


def _checked(path: Path, a: NDArray[Any], w: NDArray[Any]) -> Matrices:
    if not ({a.ndim, w.ndim} <= {2, 4} and a.shape[1] in (3, 4) and w.shape[0] == 4):
        raise FileError(
            f"{path}: A is {a.shape} and W is {w.shape}. A needs a row of 4 for each analyser "
            "state, or of 3 if it is linear, and W a column of 4 for each generator state."
        )
    for name, lines, vectors in (("A", "row", a.swapaxes(0, 1)), ("W", "column", w)):
        if vectors.ndim == 4:
            vectors = vectors[..., vectors.shape[2] // 2, vectors.shape[3] // 2]
        if vectors.shape == (4, 4) and _are_stokes(vectors.T) and not _are_stokes(vectors):
            raise FileError(
                f"{path}: {name} looks transposed. Each of its {lines}s has to be one state's "
                "Stokes vector, which starts with the intensity."
            )
    return a, w


def _are_stokes(columns: NDArray[Any]) -> bool:
    return bool((np.linalg.norm(columns[1:], axis=0) < _MOST_POLARIZED * columns[0]).all())
