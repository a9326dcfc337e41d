"""What a learner is, what it may say about its output, and how that output is read.

A learner `fit(sample, rng)` returns a hypothesis or a `Trained`, or yields `(step, hypothesis)` checkpoints. It may
have a default `loss`, an `eval_batch_size`, and `facts(n)`: a JSON-ready dict of what holds for every run.
"""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.data.posterior import Posterior
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.rows import as_array, is_torch, refuse_masked


@dataclass(frozen=True, eq=False)
class Trained:
    """A hypothesis together with what its learner knows about it.

    Attributes:
        hypothesis: What a loss function receives. Numbers are W itself unless `weights` says otherwise.
        weights: W as numbers. It must hold all that prediction uses.
        predict: `predict(X)`, for named losses, where the hypothesis has no such method.
        key: Equal for equal outputs and different for different ones: numbers, text, bytes, arrays or tuples of them.
        before_noise: f(S), where W = f(S) + N(0, noise_std² I).
        updates: One row per step, where W_t = W_{t−1} + updates[t] + N(0, noise_std[t]² I) and W_0 ignores the data.
        noise_std: The deviation of that noise, one number or one per step. It must not depend on the data.
        path: The `NoisyGradient` through which alone the sample reached this hypothesis.
        posterior: The law, given the sample, that the hypothesis was drawn from: the chances of a fixed list of
            hypotheses, or for W a frozen `scipy.stats.norm` or `scipy.stats.multivariate_normal`.
        leak: Names a part of the predictor that depends on the data but is missing from W, such as a fitted scaler.
            Bounds on parameters are then unavailable.
        records: Further arrays to keep from each run, by name.
    """

    hypothesis: Any
    _: KW_ONLY
    weights: ArrayLike | None = None
    predict: Callable[[Any], Any] | None = None
    key: Hashable | ArrayLike | None = None
    before_noise: ArrayLike | None = None
    updates: ArrayLike | None = None
    noise_std: ArrayLike | None = None
    path: Any = None
    posterior: Any = None
    leak: str | None = None
    records: Mapping[str, ArrayLike] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path is not None and not hasattr(self.path, "_records"):
            raise InputError(f"path is a {type(self.path).__name__}, but it must be the loop's mitrain.NoisyGradient.")
        if self.posterior is not None:
            object.__setattr__(self, "posterior", Posterior.of(self.posterior))
        if self.before_noise is not None and self.updates is not None:
            raise InputError("Trained got both before_noise and updates. Pass only the one that noise_std describes.")
        if (self.before_noise is None and self.updates is None) != (self.noise_std is None):
            raise InputError(
                "Trained needs noise_std together with before_noise or updates. Pass the noise's deviation and what "
                "it was added to, or neither."
            )
        if self.noise_std is None:
            return
        std = np.asarray(self.noise_std, dtype=float)
        if not np.all((std > 0) & np.isfinite(std)):
            raise InputError(f"noise_std is {self.noise_std}, but it must be finite and above 0. Omit it for no noise.")
        if std.ndim and (self.updates is None or std.shape != np.shape(self.updates)[:1]):
            raise InputError(f"noise_std has shape {std.shape}. Give one number, or with updates one number per step.")


@runtime_checkable
class BatchedFit(Protocol):
    """A learner that trains many runs at once. A run's result must not depend on which others share its batch."""

    @property
    def one_process(self) -> bool:
        """Whether more worker processes would only compete, as on one GPU."""
        return False

    def runs_per_batch(self, sample: Any, /) -> int:
        """The most runs, on samples like this one, that `fit_many` should get."""

    def fit_many(
        self, samples: Sequence[Any], rngs: Sequence[np.random.Generator], /
    ) -> Iterable[tuple[int, float | None, Any]]:
        """Yield `(position in samples, step, hypothesis)`, each of which is scored before the next is asked for.

        Runs may interleave, but one run's steps rise. The step is None where there are no checkpoints.
        """


def checkpoints(result: Any) -> Iterator[tuple[Any, Any]]:
    """A learner's result as `(step, hypothesis)` pairs; the step is None if it simply returned."""
    if not isinstance(result, Iterator):
        yield None, result
        return
    for item in result:
        if not isinstance(item, tuple) or len(item) != 2 or item[0] is None:
            raise InputError(f"The learner yielded a {type(item).__name__}. A checkpoint is a pair (step, hypothesis).")
        yield item


class DivergenceError(ArithmeticError):
    """A run's output is not finite."""


@dataclass(frozen=True)
class Output:
    """A learner's result with its W and its key worked out."""

    trained: Trained
    weights: Floats | None
    key: int | None

    @classmethod
    def bare(cls, model: Any) -> Output:
        """A model whose W and key are not needed."""
        return cls(Trained(model), None, None)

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
    return int.from_bytes(hashlib.sha256(_serialized(key)).digest()[:8], "little", signed=True)


def _serialized(key: Any) -> bytes:
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, numbers.Rational):
        return f"q{int(key.numerator):x}/{int(key.denominator):x}".encode()
    if isinstance(key, float):
        return "q{:x}/{:x}".format(*key.as_integer_ratio()).encode() if np.isfinite(key) else repr(key).encode()
    if key is None or isinstance(key, str | bytes):
        return repr(key).encode()
    if isinstance(key, tuple | list | set | frozenset):
        parts = [hashlib.sha256(_serialized(part)).digest() for part in key]
        return b"t" + b"".join(parts if isinstance(key, tuple | list) else sorted(parts))
    if isinstance(key, np.ndarray) or is_torch(key, "Tensor") or hasattr(key, "iloc"):
        array = as_array(key)
        if array.dtype.kind not in "biuf":
            return _serialized(array.tolist())
        # Adding zero turns −0.0 into 0.0.
        return f"a{array.dtype.str}{array.shape}".encode() + np.asarray(array + array.dtype.type(0)).tobytes()
    raise InputError(
        f"Trained got a key of type {type(key).__name__}, which cannot be compared across processes. Build the key "
        "from numbers, text, bytes, arrays and tuples."
    )


class Paired(list[Any]):
    """Training samples. `ghosts` has, by position, functions that give some of them a ghost for each row."""

    ghosts: Mapping[int, Callable[[], Any]]
