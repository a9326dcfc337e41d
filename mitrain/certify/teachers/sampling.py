"""Draws from the Gibbs posterior: exactly by rejection, or by annealing. Guess and check is rejection at β = ∞."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mitrain.arguments import failure_probability, positive, whole
from mitrain.bounds.teachers import gibbs_draw_bound, guess_and_check_bound, safe_log_z
from mitrain.certify.teachers.network import NetworkCertificate, QuantizedNetwork, counted_rows
from mitrain.certify.teachers.prior import BLOCK, Integers, QuantizedPrior, check_prior, generator, labelled_rows
from mitrain.document import Document, rounded_up
from mitrain.errors import InputError
from mitrain.estimate import finite_or_none
from mitrain.estimators.intervals import binomial_limits
from mitrain.notices import Notice
from mitrain.render.result import Result

# For β = ∞, β rises until one mistake costs this many nats. Chains that still make mistakes are then dropped.
LAST_NATS = 6


def guess_and_check(
    prior: QuantizedPrior,
    data: tuple[Any, Any],
    *,
    delta: float = 0.05,
    tried: int = 1,
    successes: int = 10,
    max_guesses: int = 10_000_000,
    seed: int = 0,
) -> NetworkCertificate:
    """Draw from the prior until a network fits every row of (X, y), and certify that network.

    Guessing goes on until `successes` networks have fitted or `max_guesses` are spent. The counts give an exact lower
    confidence limit on the interpolation probability, which takes half of δ. To keep the best of k calls that were
    listed in advance, or the first of them that succeeds, pass `tried=k` to each.
    """
    draw = partial(gibbs_draw, prior, data, beta=math.inf)
    return draw(delta=delta, tried=tried, successes=successes, max_guesses=max_guesses, seed=seed)


def gibbs_draw(
    prior: QuantizedPrior,
    data: tuple[Any, Any],
    *,
    beta: float,
    rate: float | None = None,
    delta: float = 0.05,
    tried: int = 1,
    successes: int = 10,
    max_guesses: int = 10_000_000,
    seed: int = 0,
) -> NetworkCertificate:
    """One exact draw with probability ∝ exp(−β · training error), and its certificate.

    A guess is accepted with probability exp(−β · training error), so the acceptance rate is Z. `rate` is Catoni's λ,
    by default β; fix both before seeing the data. The other arguments are as in `guess_and_check`, which is β = ∞.
    """
    beta, rate = float(beta), float(beta if rate is None else rate)
    if beta != math.inf:
        positive(beta=beta, rate=rate)
    check_prior(prior)
    failure_probability(delta=delta)
    tried, successes, limit = whole("tried", tried), whole("successes", successes), whole("max_guesses", max_guesses)
    counted, described = counted_rows(*labelled_rows(data, prior.inputs, prior.classes))
    network, accepted, guesses = _rejection_sample(prior, counted, beta, successes, limit, generator(seed))
    error, n, share = network.error(counted), described["n"], float(delta) / (2 * tried)
    # Clopper and Pearson's limit is exact under this stopping rule too: a run that stops sooner ranks as more extreme.
    log_z = math.log(binomial_limits(accepted, guesses - accepted, share)[0])
    details: dict[str, float] = {"guesses": guesses, "accepted": accepted}
    if beta == math.inf:
        bound = guess_and_check_bound(log_z, n=n, delta=share)
    else:
        bound = gibbs_draw_bound(error, log_z=log_z, beta=beta, rate=rate, n=n, delta=share)
        details |= {"beta": beta, "rate": rate}
    return NetworkCertificate(
        network=network,
        method="guess_and_check" if beta == math.inf else "gibbs_draw",
        risk_bound=bound,
        train_error=error,
        nats=-log_z,
        tried=tried,
        delta_split=dict.fromkeys(("bound", "acceptance rate"), float(delta) / 2),
        details=details,
        **described,
    )


def _rejection_sample(
    prior: QuantizedPrior, data: tuple[Any, Any], beta: float, successes: int, limit: int, rng: np.random.Generator
) -> tuple[QuantizedNetwork, int, int]:
    """The first accepted network, the number accepted, and the guesses that this took."""
    n = len(data[1])
    # Most guesses fail within a few rows, unless the rows are sorted by class.
    order = rng.permutation(n)
    features, labels = data[0][order], data[1][order]
    found: list[Integers] = []
    guesses = 0
    while len(found) < successes and guesses < limit:
        batch = min(max(256, guesses), max(1, BLOCK // prior.size), limit - guesses)
        candidates = prior._draw(batch, rng)
        # Accept if an Exp(1) draw exceeds β·Lh, which has probability exp(−β·Lh). Drawing first allows early rejection.
        allowance = rng.exponential(size=batch) * (n / beta)
        alive, start = np.arange(batch), 0
        while start < n and len(alive):
            rows = slice(start, 2 * start + 4)
            allowance[alive] -= prior._mistakes(candidates[alive], features[rows], labels[rows])
            alive, start = alive[allowance[alive] >= 0], rows.stop
        alive = alive[: successes - len(found)]
        found.extend(candidates[alive].astype(np.int64))
        guesses += int(alive[-1]) + 1 if len(found) == successes else batch
    if not found:
        remedy = "gibbs_draw if the labels are noisy" if beta == math.inf else "a smaller beta"
        raise InputError(
            f"None of {limit:,} guesses was accepted on these {n:,} rows. Raise max_guesses, or use fewer rows or "
            f"{remedy}, and pass the number of settings that you might try as tried. anneal estimates the "
            "acceptance rate, and fit_teacher trains a network instead."
        )
    return QuantizedNetwork(prior, found[0]), len(found), guesses


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Annealing(Result):
    """An estimate of Z = E_π exp(−β · training error), which at β = ∞ is the interpolation probability.

    Attributes:
        log_z: The logarithm of an unbiased estimate; −∞ if β = ∞ and no chain fitted the sample.
        log_z_low: At most ln Z, with probability 1 − δ/2.
        exact_draw_bound: The risk bound, at total failure probability δ and λ = β, that one exact draw would have.
        networks: Approximate draws. `exact_draw_bound` does not hold for them; `certify_network` gives one that does.
    """

    beta: float
    n: int
    delta: float
    log_z: float
    log_z_low: float
    exact_draw_bound: float
    networks: tuple[QuantizedNetwork, ...]

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, without the networks. What is infinite is null."""
        names = ("beta", "delta", "log_z", "log_z_low", "exact_draw_bound")
        return {"format": 1, "n": self.n, **{name: finite_or_none(getattr(self, name)) for name in names}}

    def _document(self) -> Document:
        vacuous = ", which is vacuous" if self.exact_draw_bound >= 1 else ""
        return Document(
            title="Annealed estimate of Z",
            conclusion=f"Except with probability {self.delta:.6g}, one exact draw would have an error of at most "
            f"{rounded_up(self.exact_draw_bound, 4):g}{vacuous}.",
            facts=[("β", self.beta), ("Rows", self.n), ("ln Z", self.log_z), ("ln Z, safe side", self.log_z_low)],
            warnings=[] if self.networks else [Notice("no_chain_fitted")],
            notes=[Notice("chains_not_exact")],
        )


def anneal(
    prior: QuantizedPrior,
    data: tuple[Any, Any],
    *,
    beta: float = math.inf,
    delta: float = 0.05,
    chains: int = 128,
    steps: int = 2000,
    seed: int = 0,
) -> Annealing:
    """Cool `chains` networks from the prior to the Gibbs posterior by sequential Monte Carlo (Del Moral et al. 2006).

    Each step raises β, reweights, and proposes a new value for one parameter of every chain. The schedule is fixed in
    advance, which keeps the estimate of Z unbiased: poor mixing loosens the bound and cannot break it.
    """
    if beta != math.inf:
        positive(beta=beta)
    check_prior(prior)
    failure_probability(delta=delta)
    chains, steps, rng = whole("chains", chains), whole("steps", steps), generator(seed)
    features, labels = labelled_rows(data, prior.inputs, prior.classes)
    n, grid, everyone = len(labels), prior.grid, np.arange(chains)
    schedule = np.expm1(np.linspace(0, math.log1p(min(beta, LAST_NATS * n)), steps + 1))
    schedule[-1] = beta

    parameters = prior._draw(chains, rng)
    errors = prior._mistakes(parameters, features, labels)
    log_z, log_weights = 0.0, np.zeros(chains)
    for step in range(1, steps + 1):
        log_weights[errors > 0] -= (schedule[step] - schedule[step - 1]) / n * errors[errors > 0]
        if (largest := log_weights.max()) == -math.inf:
            log_z, parameters = -math.inf, parameters[:0]
            break
        weights = np.exp(log_weights - largest)
        if step == steps or weights.sum() ** 2 < chains / 2 * (weights @ weights):
            log_z += float(largest) + math.log(weights.mean())
            parents = rng.choice(chains, size=chains, p=weights / weights.sum())
            parameters, errors, log_weights = parameters[parents], errors[parents], np.zeros(chains)
        proposals, places = parameters.copy(), rng.integers(prior.size, size=chains)
        shifts = rng.integers(1, prior.levels, size=chains)
        proposals[everyone, places] = grid[(parameters[everyone, places] - grid[0] + shifts) % prior.levels]
        proposed = prior._mistakes(proposals, features, labels)
        moves = proposed - errors <= rng.exponential(size=chains) * (n / schedule[step])
        parameters[moves], errors[moves] = proposals[moves], proposed[moves]

    low = safe_log_z(log_z, delta=delta / 2)
    if beta == math.inf:
        bound = guess_and_check_bound(low, n=n, delta=delta / 2)
    else:
        # At λ = β the draw's training error drops out of the bound.
        bound = gibbs_draw_bound(0.0, log_z=low, beta=beta, rate=beta, n=n, delta=delta / 2)
    networks = tuple(QuantizedNetwork(prior, row) for row in parameters.astype(np.int64))
    return Annealing(beta=beta, n=n, delta=delta, log_z=log_z, log_z_low=low, exact_draw_bound=bound, networks=networks)
