"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996), with its R-hat and effective sample size.

Both follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). Draws are shaped (..., chains, steps).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import ndtri

from mitrain.arguments import check_counts, check_functions, check_sizes
from mitrain.data.learner import Trained
from mitrain.errors import InputError, require
from mitrain.estimate import Floats
from mitrain.learners import batches
from mitrain.learners.batches import Batched, Gradient, Parts, Rngs
from mitrain.rows import row_count


def mixing(draws: Floats) -> tuple[Floats, Floats]:
    """R-hat and the effective sample size. Chains that never moved get infinity and 0."""
    half = draws.shape[-1] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)
    bulk = _normal_scores(split)
    folded = _normal_scores(np.abs(split - np.median(split, axis=(-2, -1), keepdims=True)))
    stuck = np.ptp(split, axis=-1).max(axis=-1) == 0
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.sqrt(np.fmax(np.divide(*_variances(bulk)), np.divide(*_variances(folded))))
        size = _effective_size(bulk)
    return np.where(stuck, np.inf, r_hat), np.where(stuck, 0.0, size)


def _normal_scores(draws: Floats) -> Floats:
    flat = draws.reshape(*draws.shape[:-2], -1)
    scores: Floats = ndtri((scipy.stats.rankdata(flat, axis=-1) - 3 / 8) / (flat.shape[-1] + 1 / 4))
    return scores.reshape(draws.shape)


def _variances(draws: Floats) -> tuple[Floats, Floats]:
    """Return the pooled variance, which counts that between chains too, and the mean variance within a chain."""
    within = draws.var(axis=-1, ddof=1).mean(axis=-1)
    return within * (1 - 1 / draws.shape[-1]) + draws.mean(axis=-1).var(axis=-1, ddof=1), within


def _effective_size(draws: Floats) -> Floats:
    chains, steps = draws.shape[-2:]
    power = np.abs(np.fft.rfft(draws - draws.mean(axis=-1, keepdims=True), 2 * steps)) ** 2
    covariances = np.fft.irfft(power.mean(axis=-2))[..., : steps - steps % 2] / (steps - 1)
    overall, within = _variances(draws)
    correlations = 1 - (within[..., None] - covariances) / overall[..., None]
    # Geyer's initial monotone sequence: sums of neighbouring lags are positive and falling until noise takes over.
    pairs = np.minimum.accumulate(correlations[..., ::2] + correlations[..., 1::2], axis=-1).clip(min=0)
    return np.asarray(chains * steps / np.maximum(2 * pairs.sum(axis=-1) - 1, 1 / np.log10(chains * steps)))


# The optimal rate in high dimension (Roberts and Rosenthal 1998).
TARGET_ACCEPTANCE = 0.574
# Where the warm-up's windows end, as fractions of it. The first is burn-in; the others estimate the coordinate scales.
WINDOW_ENDS = (0.15, 0.3, 0.5, 0.75)
NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class Chains:
    """MALA's chains on one sample.

    Attributes:
        draws: (chains, steps, dimension), after the warm-up.
        r_hat, effective_size: One value for each weight.
        acceptance: Each chain's mean acceptance probability.
    """

    draws: Floats
    r_hat: Floats
    effective_size: Floats
    acceptance: Floats


@dataclass(frozen=True, repr=False, eq=False)
class MALA(Batched):
    """Draws W from the density proportional to N(w; 0, prior_std² I) × exp(−γ × mean energy).

    The chains start from the prior. W is the last state of the first; the others serve to check the mixing.

    Attributes:
        energy: `energy(w, sample)`, one value per row. It is also the audit's default loss.
        gradient: `gradient(w, sample)`, one per row or their mean. If None, `energy` is written in torch, gets tensors
            and is differentiated automatically.
        vectorized: Whether both numpy functions take many chains at once, along a first axis of `w` and of the sample.
        warmup, steps: Steps that adapt each chain's step size and scales, and the steps after them.
        predict: `predict(w, X)`, which named losses need.
    """

    energy: Callable[[Any, Any], Any]
    _: KW_ONLY
    dimension: int
    gamma: float
    gradient: Callable[[Floats, Any], ArrayLike] | None = None
    vectorized: bool = False
    prior_std: float = 1.0
    chains: int = 4
    warmup: int = 400
    steps: int = 400
    predict: Callable[[Floats, Any], Any] | None = None

    def __post_init__(self) -> None:
        check_functions(energy=self.energy, gradient=self.gradient, predict=self.predict)
        check_counts(dimension=self.dimension, chains=self.chains)
        check_counts(0, warmup=self.warmup)
        check_counts(8, steps=self.steps)
        check_sizes(zero=True, gamma=self.gamma)
        check_sizes(prior_std=self.prior_std)
        if self.gradient is None:
            require("torch", extra="torch", needed_for="MALA without a gradient function")
            if self.vectorized:
                raise InputError("vectorized=True needs a gradient function. A torch energy takes one w at a time.")

    def sample(self, sample: Any, rng: np.random.Generator, /) -> Chains:
        """All the chains on one sample, with their diagnostics."""
        return self._run([sample], [rng])[0]

    def loss(self, weights: Floats, sample: Any) -> Floats:
        """The energy of each row, as numpy values."""
        return self._energies(weights[None], batches.stacked([sample]), sample)[0].reshape(-1)

    def facts(self, n: int) -> dict[str, Any]:
        return {"gibbs": {"law": "chains", "gamma": float(self.gamma)}}

    def runs_per_batch(self, sample: Any, /) -> int:
        numbers = batches.size_of(sample) + (self.steps + row_count(sample)) * self.dimension
        return int(np.clip(NUMBERS_AT_ONCE // (self.chains * numbers), 1, 512))

    def fit_many(self, samples: Sequence[Any], rngs: Rngs, /) -> Iterator[tuple[int, None, Trained]]:
        for chunk in batches.chunks_of([row_count(sample) for sample in samples], self.runs_per_batch(samples[0])):
            found = self._run([samples[i] for i in chunk], [rngs[i] for i in chunk])
            for position, chains in zip(chunk, found, strict=True):
                weights = chains.draws[0, -1].copy()
                predict = self.predict and partial(self.predict, weights)
                records = {"r_hat": chains.r_hat.max(), "effective_size": chains.effective_size.min()}
                yield position, None, Trained(weights, predict=predict, records=records)

    def _run(self, samples: Sequence[Any], rngs: Rngs) -> list[Chains]:
        parts = tuple(np.repeat(part, self.chains, axis=0) for part in batches.stacked(samples))
        # Two further normals a step make the exponential variable that decides on acceptance.
        noise = map(np.concatenate, batches.normals(rngs, (self.chains, self.dimension + 2)))
        walk = _Walk(partial(self._potential, parts, samples[0]), self.prior_std * next(noise)[:, 2:], self.prior_std)
        walk.adapt(noise, self.warmup)
        if not np.isfinite(walk.potential).all():
            raise InputError("The energy or its gradient is not finite where a chain starts. Try a smaller prior_std.")
        draws = np.empty((len(walk.position), self.steps, self.dimension))
        acceptance = np.zeros(len(draws))
        for step in range(self.steps):
            acceptance += walk.step(next(noise)) / self.steps
            draws[:, step] = walk.position
        by_run = draws.reshape(len(samples), self.chains, self.steps, self.dimension)
        diagnostics = mixing(np.moveaxis(by_run, 3, 1))
        return list(map(Chains, by_run, *diagnostics, acceptance.reshape(len(samples), -1)))

    def _potential(self, parts: Parts, like: Any, weights: Floats) -> tuple[Floats, Floats]:
        """Return −ln density, up to a constant, and its gradient. Where either is not finite they are ∞ and 0."""
        energies, slopes = self._energies(weights, parts, like)
        if energies.shape != parts[0].shape[:2]:
            raise InputError(
                f"energy returned shape {energies.shape[0 if self.vectorized else 1 :]} for {parts[0].shape[1]} rows. "
                "It must return one value per row."
            )
        if slopes is None:
            assert self.gradient is not None
            slopes = Gradient(self.gradient, like, self.vectorized).mean(weights, parts)
        potential = self.gamma * energies.mean(axis=1) + np.square(weights).sum(axis=1) / (2 * self.prior_std**2)
        force = self.gamma * slopes + weights / self.prior_std**2
        defined = np.isfinite(potential) & np.isfinite(force).all(axis=1)
        return np.where(defined, potential, np.inf), np.where(defined[:, None], force, 0.0)

    def _energies(self, weights: Floats, parts: Parts, like: Any) -> tuple[Floats, Floats | None]:
        """Return each chain's energies per row, and the gradient of their mean (None unless the energy is in torch)."""
        if self.gradient is not None:
            return batches.for_each_run(self.energy, weights, parts, like, self.vectorized), None
        import torch

        tensors = [torch.from_numpy(part.astype(float if part.dtype.kind == "f" else part.dtype)) for part in parts]
        leaf = torch.tensor(weights, requires_grad=True)
        with torch.enable_grad():
            try:
                energies = torch.func.vmap(self.energy)(leaf, batches.shaped_like(like, tensors))
            except RuntimeError as error:
                raise InputError(
                    f"Without a gradient function, energy must be torch code that vmap can run, but: {error}\n"
                    "For an energy in numpy, pass gradient= as well."
                ) from error
            (slopes,) = torch.autograd.grad(energies.sum() / parts[0].shape[1], leaf)
        return energies.detach().numpy(), slopes.numpy()


class _Walk:
    """Independent chains, one per row, each with its own step size and coordinate scales."""

    def __init__(self, evaluate: Callable[[Floats], tuple[Floats, Floats]], start: Floats, spread: float) -> None:
        self.evaluate, self.position = evaluate, start
        self.potential, self.force = evaluate(start)
        self.scales = np.ones_like(start)
        self.stride = np.minimum(spread, 1 / np.linalg.norm(self.force, axis=1).clip(min=1 / spread))

    def step(self, noise: Floats) -> Floats:
        """One proposal for every chain. Returns the probabilities of acceptance."""
        kick, reach = noise[:, 2:], self.stride[:, None] * self.scales
        with np.errstate(all="ignore"):
            momentum = kick - reach * self.force / 2
            proposal = self.position + reach * momentum
            potential, force = self.evaluate(proposal)
            back = momentum - reach * force / 2
            log_ratio = self.potential - potential + (np.square(kick) - np.square(back)).sum(axis=1) / 2
        log_ratio[np.isnan(log_ratio)] = -np.inf
        accepted = log_ratio > -np.square(noise[:, :2]).sum(axis=1) / 2
        self.position = np.where(accepted[:, None], proposal, self.position)
        self.force = np.where(accepted[:, None], force, self.force)
        self.potential = np.where(accepted, potential, self.potential)
        return np.asarray(np.exp(np.minimum(log_ratio, 0)))

    def adapt(self, noise: Iterator[Floats], steps: int) -> None:
        ends = [round(fraction * steps) for fraction in WINDOW_ENDS]
        for window, length in enumerate(np.diff([0, *ends, steps])):
            origin, (total, squares) = self.position, np.zeros((2, *self.position.shape))
            for step in range(length):
                # A chain that starts where the energy is undefined keeps its stride until it finds a way out.
                gain = np.isfinite(self.potential) * 2 / (step + 4) ** 0.7
                self.stride = self.stride * np.exp(gain * (self.step(next(noise)) - TARGET_ACCEPTANCE))
                total += self.position - origin
                squares += np.square(self.position - origin)
            if 0 < window < len(ends) and length >= 20:
                variances = squares / length - np.square(total / length)
                moved = (variances > 0).all(axis=1)
                logs = np.log(variances[moved]) / 2
                self.scales[moved] = np.exp(logs - logs.mean(axis=1, keepdims=True))
