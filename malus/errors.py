"""The errors that a user can cause, and wording that they share."""

import difflib
from collections.abc import Iterable


class MalusError(Exception):
    """A mistake in what Malus was given. The message says what, where, and what to do."""


class InputError(MalusError, ValueError):
    """An array or an argument that can't be used."""


class FileError(MalusError):
    """A file that can't be read or written. The message starts with its path."""


class ConfigError(MalusError):
    """A mistake in a config. The message starts with its path and line."""


class DeviceError(MalusError):
    """A camera, a GPU or another device that is missing or has failed."""


class StreamError(MalusError):
    """An endpoint that can't be used, or a message that can't be read."""


class StreamTimeoutError(StreamError, TimeoutError):
    """Nothing arrived in time."""


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is not a valid `what`, with the nearest valid name and the choices."""
    choices = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices)}"
