"""The owner's token: how a client proves that it runs as the publisher's user.

The publisher writes a random token to a file that only its user can read. The file is named after
the address that the publisher has bound, and a client reads the file of the address that it
connects to. A server can therefore neither make a client read another file, nor obtain the token
of another server.
"""

import logging
import os
import secrets
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from malus.stream import endpoints

if sys.platform != "win32":
    import fcntl

log = logging.getLogger(__name__)

_TOKEN_LENGTH = 64
_SHARED_TEMPORARY_DIRECTORY = Path("/tmp")
"""Not TMPDIR, which can differ between two programs of one user."""


class OwnerToken:
    """The token of the publisher that has bound `endpoint`, and the file that holds it.

    If no token directory is writable, this logs a warning, and control takes a key.
    """

    def __init__(self, endpoint: str) -> None:
        self._token = secrets.token_hex(_TOKEN_LENGTH // 2).encode()
        self._file: BinaryIO | None = None
        problems = []
        for directory in list_token_directories():
            try:
                _create_private_directory(directory)
                _remove_stale_files(directory)
                path = directory / _format_file_name(*endpoints.split(endpoint))
                self._file = _create_locked_file(path, self._token)
            except OSError as error:
                problems.append(f"{directory}: {error.strerror or error}")
            else:
                return
        log.warning(
            "Control needs a key (stream.keys), as the owner's token could not be written (%s).",
            "; ".join(problems),
        )

    def matches(self, token: object) -> bool:
        """Return whether `token`, a field of a request, is this token."""
        return isinstance(token, str) and secrets.compare_digest(token.encode(), self._token)

    def close(self) -> None:
        """Delete the file. Call this while the address is still bound."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()
                Path(file.name).unlink()


def read_owner_token(endpoint: str) -> str | None:
    """Return the token of this user's publisher at `endpoint`, or None if there is none."""
    host, port = endpoints.split(endpoint)
    if not endpoints.is_loopback(host):
        return None
    wildcard_hosts = ["[::]"] if host.startswith("[") else ["0.0.0.0", "[::]"]
    candidates: list[tuple[int, bytes]] = []
    for directory in list_token_directories():
        for bound_host in (host, *wildcard_hosts):
            with suppress(OSError):
                _require_private_directory(directory)
                with (directory / _format_file_name(bound_host, port)).open("rb") as file:
                    candidates.append(
                        (os.fstat(file.fileno()).st_mtime_ns, file.read(_TOKEN_LENGTH))
                    )
    # Any but the newest was left by a publisher that crashed.
    return max(candidates)[1].decode(errors="replace") if candidates else None


def list_token_directories() -> list[Path]:
    """Return the directories for token files, in order of preference."""
    directories = []
    with suppress(RuntimeError):  # The user has no home directory.
        directories.append(Path.home() / ".malus-control")
    if sys.platform != "win32":
        directories.append(_SHARED_TEMPORARY_DIRECTORY / f"malus-control-{os.geteuid()}")
    return directories


def _get_file_prefix() -> str:
    # Linux hosts often share home directories. macOS changes its host name with the network.
    return f"{socket.gethostname()}@" if sys.platform == "linux" else ""


def _format_file_name(host: str, port: int) -> str:
    return f"{_get_file_prefix()}{host.strip('[]').replace(':', '_')}-{port}.token"


def _create_private_directory(directory: Path) -> None:
    # Under `sudo`, HOME can be another user's, who could not use a directory that root created.
    if sys.platform != "win32":
        owner_id = directory.parent.stat().st_uid
        if owner_id != os.geteuid() and directory.parent != _SHARED_TEMPORARY_DIRECTORY:
            raise PermissionError(f"the home directory belongs to user {owner_id}")
    directory.mkdir(mode=0o700, exist_ok=True)  # Python applies this mode as an ACL on Windows.
    _require_private_directory(directory)


def _require_private_directory(directory: Path) -> None:
    if sys.platform != "win32":
        status = directory.lstat()
        if (
            not stat.S_ISDIR(status.st_mode)
            or status.st_uid != os.geteuid()
            or status.st_mode & 0o77
        ):
            raise PermissionError(f"expected a directory of user {os.geteuid()} with mode 700")


def _create_locked_file(path: Path, content: bytes) -> BinaryIO:
    """The file is locked while it is open, and has content only once it is locked."""
    path.unlink(missing_ok=True)
    file = open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    try:
        if sys.platform != "win32":
            with suppress(OSError):  # Without locks, `_remove_stale_files` removes nothing.
                fcntl.flock(file, fcntl.LOCK_EX)
        file.write(content)
    except BaseException:
        file.close()
        path.unlink(missing_ok=True)
        raise
    return file


def _remove_stale_files(directory: Path) -> None:
    """Delete the files of this host's publishers that crashed."""
    for path in directory.glob(f"{_get_file_prefix()}*.token"):
        with suppress(OSError):
            if sys.platform == "win32":
                path.unlink()  # Fails while its publisher has it open.
            else:
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if file.read(1) and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        path.unlink()
