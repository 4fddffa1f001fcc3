"""The checks that a calibration has had, kept beside it so that the file itself never changes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, TypeAdapter, ValidationError

from malus.errors import FileError
from malus.storage.atomic import atomic_write

MAX_ENTRIES, MAX_BYTES = 1000, 8 << 20


class Entry(BaseModel):
    calibration: str
    """Its hash, since another may take its place."""
    date: AwareDatetime
    passed: bool
    readings: list[str] = []


_ENTRIES = TypeAdapter(list[Entry])


def history_of(calibration: Path) -> Path:
    return calibration.with_suffix(".checks.json")


def add_entry(calibration: Path, entry: Entry) -> None:
    path = history_of(calibration)
    entries = [*_read(path), entry][-MAX_ENTRIES:]
    with atomic_write(path, overwrite=True) as temporary:
        temporary.write_bytes(_ENTRIES.dump_json(entries, indent=1))


def last_check(
    calibration: Path, get_hash: Callable[[], str], metadata: Mapping[str, Any]
) -> Entry | None:
    """The one measured last, of the validation and all later checks.

    `get_hash` is called only if there are later checks. The validation's entry has no hash.
    """
    entries = [entry for entry in _read(history_of(calibration)) if entry.calibration == get_hash()]
    if "checked" in metadata:
        try:
            entries.insert(0, Entry(calibration="", date=metadata["checked"], passed=True))
        except ValidationError as error:
            raise FileError(f"{calibration}: its `checked` is not a date with a zone.") from error
    return max(reversed(entries), key=lambda entry: entry.date, default=None)


def _read(path: Path) -> list[Entry]:
    if not path.is_file():
        return []
    try:
        with path.open("rb") as file:
            return _ENTRIES.validate_json(file.read(MAX_BYTES))
    except (OSError, ValidationError) as error:
        raise FileError(
            f"{path}: is not a readable list of checks. Delete it, and check again."
        ) from error
