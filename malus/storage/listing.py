"""Folders and patterns as lists of files, in the order that people count in."""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from malus.errors import FileError
from malus.storage.stored import reading

# A folder gives the first of these groups that it has, so that results and previews saved beside
# the raw frames are left out. JPEGs are listed only so that they are refused for what they are.
_GROUPS = ({".png", ".tif", ".tiff", ".bmp", ".npy"}, {".npz", ".mat"}, {".jpg", ".jpeg"})
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
"""Hidden where they were made, but not once they are copied."""
_NUMBER = re.compile(r"(-?[0-9]+)")


def list_files(inputs: Iterable[str | Path]) -> list[Path]:
    """Expand folders and glob patterns in natural order, skipping hidden files."""
    return [file for path in expand(inputs) for file in _files_in(path)]


def expand(inputs: Iterable[str | Path]) -> list[Path]:
    """Expand glob patterns, which Windows shells leave alone, into files and folders."""
    paths = [Path(path) for path in inputs]
    paths = [path for path in paths if path.name.lower() not in _LITTER] or paths
    if _expanded_by_shell(paths):
        paths = _natural(paths)
    return [match for path in paths for match in _matches(path)]


def visible(paths: Iterable[Path]) -> list[Path]:
    """Those that aren't hidden, in natural order."""
    return _natural([path for path in paths if not _hidden(path)])


def _matches(path: Path) -> list[Path]:
    if os.path.lexists(path):
        return [path]
    with reading(path):
        # Brackets in the names of real folders are not part of the pattern.
        root = next((parent for parent in path.parents if parent.is_dir()), None)
        pattern = str(path.relative_to(root)) if root else ""
        if not root or not re.search(r"[*?[]", pattern):
            raise FileError(f"{path}: there is no such file or folder.")
        matches = visible(root.glob(pattern))
    if not matches:
        raise FileError(f"{path}: no file matches this pattern.")
    return matches


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    with reading(path):
        files = [file for file in visible(path.iterdir()) if not file.is_dir()]
    for endings in _GROUPS:
        if group := [file for file in files if file.suffix.lower() in endings]:
            return group
    raise FileError(
        f"{path}: has no PNG, TIFF, BMP, NPY, NPZ or MAT file. Subfolders are not searched."
    )


def _hidden(path: Path) -> bool:
    attributes = getattr(path.lstat(), "st_file_attributes", 0)
    if path.name.startswith(".") or path.name.lower() in _LITTER:
        return True
    return bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)


def _natural(paths: list[Path]) -> list[Path]:
    """A hyphen is a minus sign where another name has the same number without one."""
    split = {path: _NUMBER.split(str(path).casefold()) for path in paths}
    signed = {
        (i, parts[i - 1])
        for parts in split.values()
        for i in range(1, len(parts), 2)
        if not parts[i].startswith("-")
    }

    def key(path: Path) -> tuple[list[Any], str]:
        parts: list[Any] = list(split[path])
        for i in range(1, len(parts), 2):
            parts[i] = int(parts[i]) if (i, parts[i - 1]) in signed else abs(int(parts[i]))
        return parts, str(path)

    return sorted(paths, key=key)


def _expanded_by_shell(paths: list[Path]) -> bool:
    """Nobody types `img1 img10 img2`. Depending on the locale, a shell ignores punctuation."""
    numbered = len({_NUMBER.sub("0", str(path)) for path in paths}) == 1
    names = [str(path) for path in paths]
    letters = [re.sub(r"[\W_]", "", name) for name in names]
    return len(paths) > 2 and numbered and (names == sorted(names) or letters == sorted(letters))
