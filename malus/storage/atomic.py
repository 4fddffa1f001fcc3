"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from malus.errors import FileError, MalusError


@contextmanager
def atomic_write(
    path: str | Path, overwrite: bool = False, scratch: Path | None = None
) -> Iterator[Path]:
    """Yield an empty, hidden file with the same ending, which becomes `path` if the block succeeds.

    The destination is checked on entry, so that a mistake shows before the work is done.
    `scratch` is a folder for the hidden file, on the same disk.
    """
    path = Path(path)
    temporary = (scratch or path.parent) / f".malus-{secrets.token_hex(8)}{path.suffix}"
    try:
        check_destination(path, overwrite)
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            # Otherwise a power cut can leave the new name on data that never reached the disk.
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            check_destination(path, overwrite)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except MalusError:
        raise
    except OSError as error:
        raise FileError(f"{path}: can't be written: {error.strerror or error}") from error


def check_destination(path: Path, overwrite: bool) -> None:
    # os.path, since Path's own tests raise for a name that is too long or out of reach.
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise FileError(f"{path}: there is no folder {path.parent}. Create it first.")
    exists = os.path.exists(path)  # noqa: PTH110
    if exists and not path.is_file():
        raise FileError(f"{path}: is a folder or a device. Give the name of a file.")
    if exists and not overwrite:
        raise FileError(f"{path}: exists already. Choose another name, or pass --overwrite.")
