"""harvesters and the GenICam reference implementation, kept from changing the whole process."""

import logging
import warnings
from collections.abc import Callable

from genicam import genapi, gentl

with warnings.catch_warnings():  # Its import changes the filter for all warnings.
    from harvesters import core as harvesters

__all__ = ["FAILURES", "QUIET", "genapi", "gentl", "harvesters", "optional", "reason"]

FAILURES = (gentl.GenericException, genapi.GenericException)
"""The two have no common base, and setting a feature can raise either."""

QUIET = logging.Logger("harvesters", logging.CRITICAL)
"""harvesters' own logger prints a traceback for errors that it then raises."""


def optional[T](ask: Callable[[], T], default: T) -> T:
    """Ask for something that a producer need not know. They differ in the error that says so."""
    try:
        return ask()
    except FAILURES:
        return default


def reason(error: Exception) -> str:
    """The error's message on one line."""
    return " ".join(str(error).split()) or type(error).__name__
