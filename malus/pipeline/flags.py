"""Joins command-line flags to settings, so that the same models check both."""

from typing import Any

from pydantic import ValidationError

from malus.errors import InputError
from malus.pipeline.document import Model, explain


def merge(settings: dict[str, Any], flags: dict[str, Any]) -> set[str]:
    """Put the flags that were given into the settings, and return their names."""
    names = set()
    for name, value in flags.items():
        if isinstance(value, dict):
            section = settings.get(name) or {}
            if inner := merge(section, value):
                settings[name] = section
                names |= inner
        elif value is not None:
            settings[name] = value
            names.add(name)
    return names


def validate(model: type[Model], values: dict[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        key, problem = explain(error)
        names = [part for part in key if isinstance(part, str)]
        flag = {"endpoint": "bind"}.get(names[-1], names[-1]).replace("_", "-") if names else ""
        raise InputError(f"--{flag}: {problem}" if flag else problem) from error
