"""Adds Gaussian noise to any learner's parameters."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from mitrain.arguments import check_size, check_sizes
from mitrain.data.adapters import as_fit, classes_record, describe, predicts_from_coefficients
from mitrain.data.learner import BatchedFit, Trained, checkpoints, finite, flat_numbers
from mitrain.data.weights import is_perceptron, learns, shaped, steps_of
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.descent import Descent, passed_on


class OutputNoise:
    """W = f(S) + N(0, noise_std² I), with f(S) recorded so that I(W;S) can be bounded.

    Args:
        learner: A scikit-learn linear model or multilayer perceptron, a pipeline that ends in one, or a function
            `fit(sample, rng)` whose hypothesis is a number, an array or a tuple of these.
        noise_std: The deviation of the noise on every parameter.
        max_norm: If given, f(S) is first projected onto the ball of this radius.
    """

    loss = passed_on("loss")
    notes: tuple[str, ...] = passed_on("notes", ())
    warnings: tuple[str, ...] = passed_on("warnings", ())

    def __init__(self, learner: Any, noise_std: float, *, max_norm: float | None = None) -> None:
        check_size("noise_std", noise_std)
        check_sizes(max_norm=max_norm)
        self.learner, self.noise_std, self.max_norm = as_fit(learner), noise_std, max_norm

    def facts(self, n: int) -> dict[str, Any]:
        by_epochs = isinstance(self.learner, Descent) and self.learner.epochs is not None
        radius = self.max_norm and float(self.max_norm)
        return {"output_noise": float(self.noise_std), "max_norm": radius, "by_epochs": by_epochs}

    def __call__(self, sample: Any, rng: np.random.Generator) -> Trained | Iterator[tuple[Any, Trained]]:
        # The noise has its own stream, so that every noise level sees the same training.
        noise_rng = rng.spawn(1)[0]
        if isinstance(self.learner, BatchedFit):
            results: Iterator[tuple[Any, Any]] = (found[1:] for found in self.learner.fit_many([sample], [rng]))
        else:
            results = checkpoints(self.learner(sample, rng))
        noisy = [(step, self.perturbed(result, noise_rng)) for step, result in results]
        return noisy[0][1] if noisy and noisy[0][0] is None else iter(noisy)

    def perturbed(self, result: Any, rng: np.random.Generator) -> Trained:
        """A noisy copy of one result of the wrapped learner."""
        trained = result if isinstance(result, Trained) else Trained(result)
        if trained.leak and type(trained.hypothesis).__name__ == "DummyClassifier":
            return trained
        if trained.predict is not None:
            raise InputError(
                "The learner's predict function holds its parameters before the noise, so OutputNoise cannot change "
                "them. Add the noise in the learner, and return Trained(..., before_noise=, noise_std=)."
            )
        if flat_numbers(trained.hypothesis) is not None:
            clean, noisy = self._noisy(trained.hypothesis, rng)
            hypothesis = shaped(trained.hypothesis, noisy)
            return Trained(hypothesis, weights=noisy, before_noise=clean, noise_std=self.noise_std, leak=trained.leak)
        model = copy.deepcopy(trained.hypothesis)
        *transformers, last = steps_of(model)
        names = _parameter_names(last)
        parameters = [getattr(last, name) for name in names]
        clean, noisy = self._noisy(parameters, rng)
        for name, value in zip(names, shaped(parameters, noisy), strict=True):
            setattr(last, name, value)
        fitted = next((f"the fitted {type(step).__name__}" for step in transformers if learns(step)), None)
        leak, records = trained.leak or fitted, classes_record(last)
        return Trained(model, weights=noisy, before_noise=clean, noise_std=self.noise_std, leak=leak, records=records)

    def _noisy(self, parameters: Any, rng: np.random.Generator) -> tuple[Floats, Floats]:
        clean = finite(np.asarray(flat_numbers(parameters)), "parameters")
        if self.max_norm is not None:
            clean = clean * (self.max_norm / max(float(np.linalg.norm(clean)), self.max_norm))
        return clean, clean + rng.normal(scale=self.noise_std, size=clean.size)

    def __repr__(self) -> str:
        ball = "" if self.max_norm is None else f", max_norm={self.max_norm:g}"
        return f"OutputNoise({describe(self.learner)}, noise_std={self.noise_std:g}{ball})"


def _parameter_names(model: Any) -> tuple[str, ...]:
    if hasattr(model, "__dict__") and predicts_from_coefficients(model):
        return ("coef_", "intercept_") if getattr(model, "fit_intercept", True) else ("coef_",)
    if is_perceptron(model):
        return ("coefs_", "intercepts_")
    raise InputError(
        f"OutputNoise cannot hide a {type(model).__name__}: it predicts from more than a vector of weights, such as "
        "support vectors or tree splits. Use a linear model (LinearSVC is one), a multilayer perceptron, or a function "
        "that returns its parameters; or audit it without noise, through the supersample bounds."
    )
