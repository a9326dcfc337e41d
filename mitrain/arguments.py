"""Checks on users' arguments. A theorem used outside its domain gives a number that bounds nothing."""

import math
import reprlib
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from mitrain.errors import InputError
from mitrain.notices import Notice


def whole(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or math.inf):
        span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise InputError(Notice("not_whole", argument=name, value=repr(value), span=span))
    return int(value)


def check_counts(least: int = 1, /, **settings: object) -> None:
    """Check that each setting is a whole number ≥ `least`. None means unset, and is skipped."""
    for name, value in settings.items():
        if value is not None:
            whole(name, value, least)


def check_size(name: str, value: object, *, zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        raise InputError(Notice("not_a_size", argument=name, value=repr(value), span="at least" if zero else "above"))


def check_sizes(*, zero: bool = False, **settings: object) -> None:
    for name, value in settings.items():
        if value is not None:
            check_size(name, value, zero=zero)


def check_functions(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None and not callable(value):
            raise InputError(f"{name} is {reprlib.repr(value)}, but it must be a function.")


def check_confidence(confidence: float) -> None:
    if isinstance(confidence, bool) or not isinstance(confidence, float | np.floating) or not 0 < confidence < 1:
        raise InputError(Notice("bad_confidence", value=repr(confidence)))


def count(**values: float) -> None:
    """In a formula a count may be written as a float, such as 1e6."""
    for name, value in values.items():
        whole(name, int(value) if abs(value) < math.inf and value == int(value) else value)


def _check(holds: Callable[[float], bool], rule: str, /, **values: float) -> None:
    for name, value in values.items():
        if not holds(value):
            raise InputError(Notice("out_of_domain", name=name, value=value, rule=rule))


# Infinity is nonnegative: infinite information gives an infinite bound.
nonnegative = partial(_check, lambda x: x >= 0, "it must be at least 0")
positive = partial(_check, lambda x: 0 < x < math.inf, "it must be finite and above 0")
unit_interval = partial(_check, lambda x: 0 <= x <= 1, "it must lie in [0, 1]. Rescale a loss with another range first")
failure_probability = partial(_check, lambda x: 0 < x < 1, "a failure probability lies strictly between 0 and 1")
