"""Reads what a learner returned."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.tasks.learner import Trained
from mitrain.tasks.rows import as_array, is_torch
from mitrain.tasks.unusable import refuse_masked


class DivergenceError(ArithmeticError):
    """A run's output is not finite."""


@dataclass(frozen=True)
class Output:
    """A learner's result with its W and its key worked out."""

    trained: Trained
    weights: Floats | None
    key: int | None

    @classmethod
    def of(cls, result: Any) -> Output:
        if result is None:
            raise InputError("The learner returned None. It must return its model, its parameters or a Trained.")
        trained = result if isinstance(result, Trained) else Trained(result)
        stated = trained.hypothesis if trained.weights is None else trained.weights
        refuse_masked(stated, "learner's parameters")
        weights = flat_numbers(stated)
        if weights is None and trained.weights is not None:
            raise InputError(f"Trained got weights of type {type(stated).__name__}. They must be numbers or arrays.")
        if weights is not None:
            finite(weights, "parameters")
            if (clean := flat_numbers(trained.before_noise)) is not None and clean.size != weights.size:
                raise InputError(
                    f"W has {weights.size} numbers but before_noise has {clean.size}. Every number in W must get the "
                    "noise."
                )
        if trained.key is not None:
            return cls(trained, weights, digest(trained.key))
        # Where W leaves something out, equal weights need not be equal outputs.
        return cls(trained, weights, None if weights is None or trained.leak else digest(stated))

    @property
    def predict(self) -> Callable[[Any], Any] | None:
        hypothesis = self.trained.hypothesis
        own = hypothesis if callable(hypothesis) and not is_torch(hypothesis, "nn", "Module") else None
        return self.trained.predict or getattr(hypothesis, "predict", own)


def flat_numbers(value: Any) -> Floats | None:
    """A number, an array, or a tuple or list of these as one new vector; None for anything else."""
    if isinstance(value, tuple | list):
        parts = [flat_numbers(part) for part in value]
        numeric = [part for part in parts if part is not None]
        return np.concatenate(numeric) if parts and len(numeric) == len(parts) else None
    if isinstance(value, numbers.Real):
        return np.array([float(value)])
    if isinstance(value, np.ndarray | np.generic) or is_torch(value, "Tensor") or hasattr(value, "iloc"):
        array = as_array(value)
        return array.astype(float).reshape(-1) if array.dtype.kind in "biuf" else None
    return None


def finite(values: NDArray[Any], what: str) -> NDArray[Any]:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DivergenceError(f"its {what} are NaN or infinite")
    return values


def digest(key: Any) -> int:
    """A 64-bit name for a value that is the same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.sha256(_spelled(key)).digest()[:8], "little", signed=True)


def _spelled(key: Any) -> bytes:
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, numbers.Rational):
        return f"q{int(key.numerator):x}/{int(key.denominator):x}".encode()
    if isinstance(key, float):
        return "q{:x}/{:x}".format(*key.as_integer_ratio()).encode() if np.isfinite(key) else repr(key).encode()
    if key is None or isinstance(key, str | bytes):
        return repr(key).encode()
    if isinstance(key, tuple | list | set | frozenset):
        parts = [hashlib.sha256(_spelled(part)).digest() for part in key]
        return b"t" + b"".join(parts if isinstance(key, tuple | list) else sorted(parts))
    if isinstance(key, np.ndarray) or is_torch(key, "Tensor") or hasattr(key, "iloc"):
        array = as_array(key)
        if array.dtype.kind not in "biuf":
            return _spelled(array.tolist())
        # Adding zero turns −0.0 into 0.0.
        return f"a{array.dtype.str}{array.shape}".encode() + np.asarray(array + array.dtype.type(0)).tobytes()
    raise InputError(
        f"Trained got a key of type {type(key).__name__}, which cannot be compared across processes. Build the key "
        "from numbers, text, bytes, arrays and tuples."
    )
