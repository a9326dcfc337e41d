"""The law that a sampler drew its hypothesis from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.rows import as_array

# Stands for a chance of 0, whose logarithm would be infinite.
NO_CHANCE = 1e-300


class Posterior(NamedTuple):
    """A finite or Gaussian law.

    Attributes:
        centre: The logarithms of the chances, or the Gaussian's mean.
        scale: None for a finite law. Otherwise the Cholesky factors of the covariance's diagonal blocks, shaped
            (d, 1, 1) for independent coordinates and (1, d, d) for others.
        first: The first example's term, if `centre` is known to be a sum with one term for each example.
    """

    centre: Floats
    scale: Floats | None = None
    first: Floats | None = None

    @classmethod
    def of(cls, stated: Any) -> Posterior:
        """Read chances, or a frozen `norm` or `multivariate_normal` of scipy.stats."""
        if isinstance(stated, Posterior):
            return stated
        if type(stated).__name__ == "multivariate_normal_frozen":
            try:
                return cls(np.array(stated.mean, dtype=float), np.linalg.cholesky(stated.cov)[None])
            except np.linalg.LinAlgError:
                raise InputError("The posterior's covariance is singular. Every direction of W needs noise.") from None
        if getattr(getattr(stated, "dist", None), "name", None) == "norm":
            mean, std = np.broadcast_arrays(stated.mean(), stated.std())
            if np.isfinite(mean + std).all():
                return cls(mean.astype(float).reshape(-1), std.astype(float).reshape(-1, 1, 1))
        chances = np.zeros(0) if isinstance(stated, tuple) and any(map(np.ndim, stated)) else as_array(stated)
        flat = chances.dtype.kind in "biuf" and chances.ndim == 1
        if not (flat and (chances >= 0).all() and abs(chances.sum() - 1) < 1e-4):
            raise InputError(
                "posterior must be a flat array of chances that add up to 1, or a Gaussian with a deviation above 0: "
                "scipy.stats.norm(mean, std) or scipy.stats.multivariate_normal(mean, cov)."
            )
        return cls(np.log(np.maximum(chances.astype(float) / chances.sum(dtype=float), NO_CHANCE)))

    def records(self) -> dict[str, Floats]:
        """The arrays that a run keeps. An unknown first term is NaN."""
        first = np.full_like(self.centre, np.nan) if self.first is None else self.first
        if self.scale is None:
            return {"log_posterior": self.centre, "first_energy": -first}
        return {"posterior_mean": self.centre, "posterior_scale": self.scale, "first_share": first}

    def agrees(self, other: Posterior) -> bool:
        """Whether two laws are equal but for rounding."""
        if self.scale is None or other.scale is None:
            return np.allclose(softmax(self.centre), softmax(other.centre), rtol=1e-3, atol=1e-6)
        near = 1e-4 * np.abs(self.scale).max()
        return np.allclose(self.centre, other.centre, 1e-6, near) and np.allclose(self.scale, other.scale, 0, near)
