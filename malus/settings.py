"""The base of every section of a config. Each section is defined beside the code it sets up."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from malus.errors import unknown


class Settings(BaseModel):
    """A section of a config. YAML scalars arrive as text, and pydantic converts them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Comes before other checks, since a misspelt key also shows as a missing one."""
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {"key": key, "problem": unknown("key", key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "{problem}", context)
        return given


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    if re.search(r"[\x00-\x1f\x85\u2028\u2029]", text := str(path)):  # From "D:\new\table.png".
        raise ValueError(
            f"{text!r:.60} has a control character. "
            "Write a Windows path without quotes, or in single ones"
        )
    if not (PureWindowsPath(text).anchor or os.path.lexists(folder / path)):
        path = Path(text.replace("\\", "/"))  # The config may have come from Windows.
    return folder / os.path.expanduser(path)  # noqa: PTH111 (Path's raises for ~unknown)


ConfigPath = Annotated[Path, AfterValidator(_beside_config)]
"""A path that, if relative, starts at the config's folder."""
