"""Reads a YAML file into settings, and knows the line of every key for its messages."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from malus.errors import ConfigError, unknown

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000
"""Like `MAX_BYTES`, it counts every use of an alias."""

_EXPONENT = re.compile(r"[-+]?[0-9]{1,6}(\.[0-9]*)?[eE]\+?0?[0-9]")
_LOOK_ALIKES = {
    r"^([\u2018-\u201e])": "is a curly quote. Write ' or \"",
    r"(?:^|[\s,])([\u2010-\u2015\u2212])\d+(?:$|[.,\s]\d)": "is not a minus sign. Write -",
    r"(?:^ *|:)([\xa0\u2000-\u200b\u202f\u3000])": "is not a plain space. Type one in its place",
    r"^ *[a-z_]+(\uff1a)": "is not a plain colon. Write :",
}

Key = Sequence[str | int]
Model = TypeVar("Model", bound=BaseModel)


class Document:
    """`values` holds every scalar as text: YAML 1.1 would read `Off` as false and `030` as 24."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[tuple[str | int, ...], int] = {(): 1}
        self._characters = 0
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from error
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path}: is over {MAX_BYTES >> 10} KiB, too large for a config")
        try:
            self._check_extent(content)
            root = yaml.compose(content, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            raise ConfigError(_syntax_message(path, error)) from error
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            raise ConfigError(f"{path}:{line}: is not plain text. Save it as UTF-8") from error
        if isinstance(root, yaml.ScalarNode):
            self._check_typing(root)
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path}:1: a config holds sections such as `source:` and `outputs:`")
        self.values: dict[str, Any] = self._read(root, ())

    def parse(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.values, context={"folder": self.path.parent})
        except ValidationError as error:
            if not sum(map(self._write_out, error.errors())):
                raise self.error(*explain(error)) from error
        return self.parse(model)

    def error(self, key: Key, problem: str) -> ConfigError:
        """An error at the line of `key`, or of as much of it as the file has."""
        found = self._find(key)
        name = ".".join(map(str, found))
        return ConfigError(f"{self.path}:{self._lines[found]}: {name}{': ' * bool(name)}{problem}")

    def _write_out(self, error: ErrorDetails) -> bool:
        """Put 1000 for 1e3. Only the model knows that it is a count, and not a serial number."""
        if error["type"] != "int_parsing" or not _EXPONENT.fullmatch(text := error["input"]):
            return False
        with suppress(LookupError, TypeError, ValueError):  # It may be part of a value, or merged.
            *outer, last = self._find(error["loc"])
            section = reduce(getitem, outer, cast(Any, self.values))
            if section[last] == text and float(text).is_integer():
                section[last] = str(int(float(text)))
                return True
        return False

    def _find(self, key: Key) -> tuple[str | int, ...]:
        found: tuple[str | int, ...] = ()
        for part in key:  # Pydantic puts the names of a union's members between the keys.
            if (*found, part) in self._lines:
                found = (*found, part)
        return found

    def _check_extent(self, content: bytes) -> None:
        """Refuse deep or long input before it is composed, which recurses."""
        depth = 0
        for number, event in enumerate(yaml.parse(content, yaml.BaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_limits(depth, number // 3, getattr(event.start_mark, "line", 0) + 1)

    def _check_limits(self, depth: int, values: int, line: int) -> None:
        if depth > MAX_DEPTH or values > MAX_VALUES or self._characters > MAX_BYTES:
            raise ConfigError(
                f"{self.path}:{line}: a config may nest {MAX_DEPTH} deep and hold "
                f"{MAX_VALUES:,} values and {MAX_BYTES >> 10} KiB, counting every use of an alias"
            )

    def _read(self, node: yaml.Node, key: tuple[str | int, ...]) -> Any:
        self._lines.setdefault(key, node.start_mark.line + 1)
        self._characters += len(node.value)
        self._check_limits(len(key), len(self._lines), self._lines[key])
        if isinstance(node, yaml.ScalarNode):
            self._check_typing(node)
            empty = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
            return None if empty else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*key, index)) for index, item in enumerate(node.value)]
        values, merged = {}, {}
        for name, value in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"{self.path}:{line}: a key must be a plain word")
            self._characters += len(name.value)
            self._check_typing(name)
            if first := self._lines.get(inner := (*key, name.value)):
                raise ConfigError(
                    f"{self.path}:{line}: {name.value} was already set in line {first}"
                )
            if getattr(node, "flow_style", False) and value.value == "" and value.style is None:
                raise ConfigError(  # YAML makes such a key of `{x:100}` and of `{angle: 22,5}`.
                    f"{self.path}:{line}: {name.value!r:.60} has no value. Put a space after each "
                    "colon, and write decimals with a point"
                )
            self._lines[inner] = line
            read = self._read(value, inner)
            sections = read if isinstance(read, list) else [read]
            if name.value == "<<" and all(isinstance(section, dict) for section in sections):
                merged = {k: v for section in reversed(sections) for k, v in section.items()}
            elif read is not None:  # An empty key keeps its default.
                values[name.value] = read
        return merged | values

    def _check_typing(self, node: yaml.ScalarNode) -> None:
        if node.style is None and (problem := _look_alike(node.value)):
            raise ConfigError(f"{self.path}:{node.start_mark.line + 1}: {problem}")


def _look_alike(text: str) -> str | None:
    """What word processors and web pages put in place of the characters that YAML knows."""
    for pattern, problem in _LOOK_ALIKES.items():
        if found := re.search(pattern, text):
            return f"{found[1]!r} {problem}"
    return None


def _syntax_message(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark or error.context_mark, error.problem or "not YAML"
    if "escape" in problem + (error.context or "") or "hexadecimal" in problem:
        problem += ". Write a Windows path without quotes, or in single ones"
    elif "scanning an alias" in (error.context or ""):
        problem = "a value that starts with * needs quotes, as in '*.png'"
    elif "but found another document" in problem:
        problem = "a config is one document. Remove this `---`"
    elif "'\\t'" in problem:
        problem = "a tab. Write spaces in its place"
    elif "'`'" in problem:
        problem = "a code fence. Remove the lines of ```"
    elif "could not find expected ':'" in problem:
        mark, problem = error.context_mark, "should be `key: value`, with a space after the colon"
    elif "mapping values are not" in problem or "expected <block end>" in problem:
        problem = (
            "is out of step with the line before. Indent a section's keys alike, put a space "
            "after each key's colon, and quote a value that holds `: `"
        )
    last, text = (mark.line + 1, mark.buffer or "") if mark else (1, "")
    for number, line in [*enumerate(text.splitlines()[:last], 1)][-2:]:  # It may show a line late.
        if cause := _look_alike(line.partition("#")[0]):
            return f"{path}:{number}: {cause}"
    return f"{path}:{last}: {problem}"


def explain(error: ValidationError) -> tuple[Key, str]:
    """The key of the first mistake, and what is wrong with it."""
    first: ErrorDetails = error.errors()[0]
    key, context, given = first["loc"], first.get("ctx", {}), first["input"]
    match first["type"]:
        case "unknown_key":
            return (*key, context["key"]), first["msg"]
        case "missing":
            return key, f"needs the key {key[-1]!r}"
        case "union_tag_not_found":
            return key, f"needs the key {context['discriminator']}"
        case "union_tag_invalid":
            return (*key, "type"), unknown("type", context["tag"], _words(context["expected_tags"]))
        case "literal_error":
            return key, unknown("value", given, _words(context["expected"]))
        case "value_error":
            return key, str(context["error"])
        case "model_type" | "model_attributes_type" | "dict_type":
            return key, f"should be a section of `key: value` lines, not {given!r:.60}"
    return key, f"{first['msg'].removeprefix('Input ')}, not {given!r:.60}"


def _words(listing: str) -> list[str]:
    return [word.strip("' ") for word in listing.replace(" or ", ", ").split(",")]
