"""Changes and queries a running pipeline: the client's half of the `control` request."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from typing import Any

from malus.errors import InputError, StreamError, StreamTimeoutError
from malus.stream import endpoints, wire
from malus.stream.keys import read_key
from malus.stream.link import Link
from malus.stream.owner import read_owner_token
from malus.stream.subscriber import DEFAULT_ENDPOINT, describe


class Control:
    """Each call connects, waits until it is carried out, and hangs up. Any thread may call.

    key: a file from `malus keys`, which all but the pipeline's own user on its machine need.
    timeout: the seconds of silence after which a call gives up. A pipeline that is still
        working on a request says so twice a second.
    """

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, key: str | Path | None = None, timeout: float = 5.0
    ) -> None:
        endpoints.split(endpoint)
        if not timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout}")
        self.endpoint, self.timeout = endpoint, timeout
        self._key = None if key is None else read_key(Path(key).expanduser())

    def describe(self) -> dict[str, Any]:
        """`run`, `planes` (the outputs now), `description` and the stream's other addresses.

        In `description`, `controls` lists the methods of this class that the pipeline has, and
        `computable` the outputs that `set_outputs` takes.
        """
        return describe(self.endpoint, self.timeout)

    def statistics(self) -> dict[str, Any]:
        """`acquired`, `published`, `dropped`, `fps`, `latency_ms`, `subscribers`, `recording`."""
        return dict(self._call("statistics"))

    def adjust(self, *, exposure_us: float | None = None, gain_db: float | None = None) -> None:
        """Change the camera's settings. Each frame's header has the values that it really took."""
        self._call("adjust", exposure_us=exposure_us, gain_db=gain_db)

    def set_outputs(self, outputs: Iterable[str]) -> None:
        """Compute these maps, for every subscriber, in place of the present ones."""
        self._call("set_outputs", outputs=_names(outputs))

    def set_transform(
        self, *, rotate: float | None = None, flip: str | float | None = None
    ) -> None:
        """Set the angle, the flip ("none", "left-right", "up-down" or an axis in degrees) or both.

        Values are absolute, and what isn't given stays. The flip comes before the turn.
        """
        self._call("set_transform", rotate=rotate, flip=flip)

    def start_recording(self, maps: Iterable[str] = ()) -> str:
        """Record raw frames, and these maps. Returns the path that the pipeline chose."""
        return str(self._call("start_recording", maps=_names(maps)))

    def stop_recording(self) -> dict[str, Any]:
        """Finish the file, and return its summary."""
        return dict(self._call("stop_recording"))

    def capture(
        self,
        name: str,
        average: int = 1,
        meta: Mapping[str, str | float | bool] = MappingProxyType({}),
        timeout_s: float | None = None,
    ) -> dict[str, Any]:
        """Save the next `average` frames and their averaged maps, and return the file's summary."""
        return dict(
            self._call("capture", name=name, average=average, meta=dict(meta), timeout_s=timeout_s)
        )

    def _call(self, command: str, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        request: wire.Header = {"command": command, "arguments": given}
        # This also waits for a pipeline that is starting, whose token file may not exist yet.
        address = self._find_address()
        # A connection of its own, so that a request that was given up is never delivered later.
        with closing(Link(address, self._key)) as link:
            if self._key is None and (token := read_owner_token(link.connected_endpoint)):
                request["token"] = token
            if len(wire.encode("control", request)[1]) > wire.MAX_REQUEST_BYTES:
                raise InputError(f"a request may hold at most {wire.MAX_REQUEST_BYTES} bytes")
            link.send("control", request)
            advice = "Start a pipeline there, with `malus run` or `malus demo`."
            while message := link.receive(self.timeout):
                kind, header, _ = message
                if kind == "done":
                    return header.get("result")
                if kind == "failed":
                    error = wire.FAILURES.get(wire.get(header, "cause", str), StreamError)
                    raise error(wire.get_text(header, "message"))
                advice = f"It had begun {command}, which may or may not have taken effect."
        raise StreamTimeoutError(f"no answer from {self.endpoint} in {self.timeout:g} s. {advice}")

    def _find_address(self) -> str:
        stream = self.describe()
        if not stream["control"]:
            raise StreamError(f"{self.endpoint}: {wire.CONTROL_DISABLED}")
        if self._key is None:
            # The token must be that of the very address that the socket connects to.
            return endpoints.resolve_loopback(self.endpoint)
        if (address := stream["control_endpoint"]) is None:
            raise StreamError(f"{self.endpoint} takes no keys. Set stream.keys in its config.")
        return str(address)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
