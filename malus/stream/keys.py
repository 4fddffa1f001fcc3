"""CURVE keys, as files.

A pipeline's folder holds `server.secret` and one `NAME.public` for each client that it accepts.
A client holds `NAME.secret`, which also has the server's public key.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import zmq

from malus.errors import FileError, InputError

_SERVER = "server"
_MAX_BYTES = 1024


class Key(NamedTuple):
    public: bytes
    secret: bytes
    server: bytes
    """The public key of the pipeline that this key is for."""


def make_keys(folder: Path, client: str) -> Path:
    """Let one more client in, and return its key file. Makes the server's key if there is none."""
    if not re.fullmatch(r"\w[\w-]{0,63}", client, re.ASCII) or client.lower() == _SERVER:
        raise InputError(f"{client!r} can't name a client. Use letters, digits, - and _")
    path = folder / f"{client}.secret"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for taken in (path, path.with_suffix(".public")):
            if taken.exists():
                raise FileError(f"{taken}: exists already. Choose another name for the client.")
        if not (own := folder / f"{_SERVER}.secret").exists():
            public, secret = zmq.curve_keypair()
            _write(own, _text(Key(public, secret, public)))
        key = Key(*zmq.curve_keypair(), server_key(folder).public)
        _write(path, _text(key))
        _write(path.with_suffix(".public"), key.public)
    except OSError as error:
        raise FileError(f"{folder}: can't write keys: {error.strerror}") from error
    return path


def read_key(path: Path) -> Key:
    try:
        with path.open("rb") as file:
            key = Key(**{k: text.encode() for k, text in json.loads(file.read(_MAX_BYTES)).items()})
        zmq.curve_public(key.server)  # Fails on anything that isn't 32 bytes in Z85.
        if zmq.curve_public(key.secret) == key.public:
            return key
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}. `malus keys` makes keys.") from error
    except (ValueError, TypeError, AttributeError, RecursionError, zmq.ZMQError):
        pass
    raise FileError(f"{path}: is not a .secret file that `malus keys` made.")


def server_key(folder: Path) -> Key:
    return read_key(folder / f"{_SERVER}.secret")


def is_known(folder: Path, public: bytes) -> bool:
    """Looks afresh each time, so that deleting a file shuts its client out at once."""
    try:
        return any(path.read_bytes().strip() == public for path in folder.glob("*.public"))
    except OSError:
        return False


def _text(key: Key) -> bytes:
    return json.dumps({name: z85.decode() for name, z85 in key._asdict().items()}).encode()


def _write(path: Path, content: bytes) -> None:
    # Private from its first moment, and never through a link or over another file.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content + b"\n")
