"""A camera's named features: converted by their types, checked, and read back."""

import difflib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from malus.acquisition.genicam.library import FAILURES, genapi, reason
from malus.errors import DeviceError, unknown

Value = str | bool | int | float

ROUNDING = 0.05
"""How far a camera may round a real number before it counts as not having taken it."""

_BOOL, _FLOAT = TypeAdapter(bool), TypeAdapter(FiniteFloat)


class Features:
    def __init__(self, node_map: Any) -> None:
        self._map = node_map

    def node(self, name: str) -> Any:
        """The feature's GenApi node, or None if the camera lacks it or it is unavailable now."""
        node = self._map.get_node(name) if self._map.has_node(name) else None
        return node if node is not None and genapi.is_available(node) else None

    def first(self, *names: str) -> str | None:
        """The first of a feature's alternative names that this camera has."""
        return next((name for name in names if self.node(name) is not None), None)

    def writable(self, name: str) -> bool:
        node = self.node(name)
        return node is not None and bool(genapi.is_writable(node))

    def get(self, name: str) -> Any:
        """The value in the camera, not in GenApi's cache; None if there is none to read."""
        node = self.node(name)
        if node is None or not genapi.is_readable(node):
            return None
        return node.get_value(False, True)

    def choices(self, name: str) -> tuple[str, ...]:
        node = self.node(name)
        return tuple(node.symbolics) if isinstance(node, genapi.IEnumeration) else ()

    def each(self, selector: str) -> Iterator[str | None]:
        """Select each choice in turn, then the first again. Yields once if there is no choice."""
        if not self.writable(selector):
            yield None
            return
        original = self.get(selector)
        for choice in self.choices(selector):
            self.set(selector, choice)
            yield choice
        self.set(selector, original)

    def prefer(self, name: str, *choices: str) -> str | None:
        """Set the first of `choices` that the camera offers, if any, and return it."""
        choice = next((choice for choice in choices if choice in self.choices(name)), None)
        if choice:
            self.set(name, choice)
        return choice

    def set(self, name: str, given: Value, slack: float = 0) -> None:
        """Set a feature and read it back. A real number may come back `slack` further off."""
        node = self.node(name)
        if node is None:
            raise DeviceError(self._missing(name))
        try:
            value = _convert(name, node, given)
            if self.get(name) == value:
                return
            if not self.writable(name):
                raise DeviceError(f"{name} is {self.get(name)} and can't be changed to {given} now")
            _check(name, node, value)
            node.value = value
            actual = self.get(name)
        except FAILURES as error:
            raise DeviceError(f"{name} can't be set to {given}: {reason(error)}") from error
        if actual is None or actual == value:
            return
        if not isinstance(value, float) or abs(actual - value) > ROUNDING * abs(value) + slack:
            raise DeviceError(f"{name} was set to {given} but reads back as {actual}")

    def _missing(self, name: str) -> str:
        if self._map.has_node(name):
            return f"{name} is not available with the camera's other settings"
        names = [each.node.name for each in self._map.nodes if each.node.is_feature()]
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        return f"the camera has no feature {name!r}.{hint}"


def _convert(name: str, node: Any, given: Value) -> Value:
    """To a plain Python value: the nodes refuse NumPy's."""
    if isinstance(node, genapi.IEnumeration | genapi.IString):
        return str(given)
    convert: Callable[[str], Value]
    if isinstance(node, genapi.IBoolean):
        kind, convert = "true or false", _BOOL.validate_python
    elif isinstance(node, genapi.IInteger):
        kind, convert = "a whole number", _integer
    elif isinstance(node, genapi.IFloat):
        kind, convert = "a number", _FLOAT.validate_python
    else:
        raise DeviceError(f"{name} is a command, category or register, not a setting")
    try:
        return convert(str(given))
    except ValueError:
        raise DeviceError(f"{name} must be {kind}, not {given!r}") from None


def _integer(text: str) -> int:
    return int(text, 16 if text.lower().startswith("0x") else 10)


def _check(name: str, node: Any, value: Any) -> None:
    if isinstance(node, genapi.IEnumeration) and value not in node.symbolics:
        raise DeviceError(unknown(name, value, node.symbolics))
    if isinstance(node, genapi.IInteger | genapi.IFloat) and not node.min <= value <= node.max:
        raise DeviceError(
            f"{name} must be from {node.min:.10g} to {node.max:.10g}, not {value:.10g}"
        )
    if isinstance(node, genapi.IInteger) and (excess := (value - node.min) % node.inc):
        raise DeviceError(f"{name} goes in steps of {node.inc}: use {value - excess}, not {value}")
