"""Learners of known I(W;Zi) in many dimensions, for its Gaussian form and its evaluated form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from grading import Case, Problem
from scipy import fft, special, stats

from mitrain.estimate import Estimate, Floats
from mitrain.estimators import ksg_per_sample
from mitrain.estimators.channel import Directions, freedom, within_seeds
from mitrain.estimators.evaluated import Counts, evaluated
from mitrain.estimators.profile import by_row, mean_of_roots

RUNS = 200
Rates = Callable[[Floats, Counts], Floats]


def gaussian_form(outputs: Floats, crossed: Floats | None, n: int, noise_std: float) -> Estimate:
    return freedom(outputs, noise_std=noise_std, confidence=0.95, crossed=crossed).gaussian_form(n)


def in_sample(outputs: Floats, crossed: Floats | None, n: int, noise_std: float) -> float:
    """The same formula on the sample covariance's eigenvalues."""
    values = np.linalg.svd(outputs - outputs.mean(axis=0), compute_uv=False)[: len(outputs) - 1] ** 2
    return float(-np.log1p(-values / (values + (len(outputs) - 1) * noise_std**2) / n).sum() / 2)


def mean(variances: Floats, n: int, noise_std: float, rng: np.random.Generator, runs: int = RUNS) -> Problem:
    """The mean of n Gaussian examples. The cosine transform turns it away from the coordinate axes."""
    outputs = fft.dct(rng.standard_normal((runs, len(variances))) * np.sqrt(variances / n), norm="ortho")
    shares = variances / (variances + n * noise_std**2)
    return (outputs, None, n, noise_std), float(-np.log1p(-shares / n).sum() / 2)


def least_squares(dimension: int, n: int, truth: float, rng: np.random.Generator) -> Problem:
    """A standard Gaussian design. The truth is simulated from W's exact law given an example, to within 0.0025."""

    def fit(samples: Floats) -> Floats:
        inputs = samples[..., 1:].swapaxes(-1, -2)
        return np.asarray(np.linalg.solve(inputs @ samples[..., 1:], inputs @ samples[..., :1])[..., 0])

    halves = rng.standard_normal((2, 4, n // 2, dimension + 1))
    crossed = np.concatenate(np.broadcast_arrays(halves[0][:, None], halves[1][None]), axis=2)
    return (fit(rng.standard_normal((RUNS, n, dimension + 1))), fit(crossed), n, 0.0), truth


def smoothed(outputs: Floats, noise_std: float) -> Estimate:
    return Directions(outputs).at(noise_std, 0.95)[0]


def whole_mean(variances: Floats, runs: int, rng: np.random.Generator) -> Problem:
    return (mean(variances, 1, 1.0, rng, runs)[0][0], 1.0), float(np.log1p(variances).sum() / 2)


def seeded(variances: Floats, seeds: int, rng: np.random.Generator, rare: float = 0.0) -> Problem:
    """Each seed shifts the output and permutes its variances, which a share `rare` of the seeds multiply by 25."""
    stds = [np.sqrt(rng.permutation(variances) * (25 if rng.random() < rare else 1)) for _ in range(seeds)]
    groups = [rng.normal(rng.normal(0, 9, len(std)), std, (2, len(std))) for std in stds]
    return (groups,), float(((1 - rare) * np.log1p(variances) + rare * np.log1p(25 * variances)).sum() / 2)


def given_seed(groups: list[Floats]) -> Estimate:
    return smoothed(within_seeds(groups), 1.0)


def one_pass(decay: float, runs: int, rng: np.random.Generator) -> Problem:
    shares, z = decay ** np.arange(20.0), rng.standard_normal((runs, 20, 1))
    return (shares @ z, z, 0.95), float(np.sqrt(-np.log1p(-(shares**2) / (shares @ shares)) / 2).mean() ** 2)


def weighted(shares: Floats, dimension: int, skewed: bool, rng: np.random.Generator) -> Problem:
    """W = Σ a_i Z_i from 5,000 runs. `skewed` shows W and each Z through exp and sinh, which changes no information."""
    z = rng.standard_normal((5000, len(shares), dimension))
    terms = -dimension / 2 * np.log1p(-(shares**2) / (shares @ shares))
    w = shares @ z / np.linalg.norm(shares)
    return (np.exp(w), np.sinh(z), 0.95) if skewed else (w, z, 0.95), float(np.sqrt(terms).mean() ** 2)


def memorized_rows(rng: np.random.Generator) -> Problem:
    """W is the set of rows that were drawn, and a row's loss shows whether it is in that set."""
    copies = rng.multinomial(50, np.full(100, 0.01), size=RUNS)
    return (1.0 * (copies == 0), copies, None, 0.95), float(-np.log1p(-(0.99**50)))


def roots(w: Floats, z: Floats, confidence: float) -> Estimate:
    return mean_of_roots(w, z, confidence) or ksg_per_sample(w, z, confidence=confidence)


def table(rates: Rates, size: int, n: int, runs: int, rng: np.random.Generator, shared: float = 0.0) -> Problem:
    """Each row errs at a rate set by its difficulty, which is uniform, and by its copies in the sample.

    `shared` is the correlation between the luck of two rows in one run.
    """
    difficulty, every = (np.arange(size) + 0.5) / size, np.arange(n + 1)[:, None]
    rows = rng.integers(size, size=(runs, n))
    copies = np.array([np.bincount(drawn, minlength=size) for drawn in rows])
    laws = stats.binom.pmf(every.T - 1, n - 1, 1 / size), stats.binom.pmf(every.T, n, 1 / size)
    given, marginal = (np.clip(law @ rates(difficulty, every), 0, 1 - 1e-12) for law in laws)
    truth = np.mean(special.rel_entr(given, marginal) + special.rel_entr(1 - given, 1 - marginal))
    luck = shared**0.5 * rng.standard_normal((runs, 1)) + (1 - shared) ** 0.5 * rng.standard_normal((runs, size))
    return (special.ndtr(luck) < rates(difficulty, copies), rows), float(truth)


def probit(centre: float, spread: float, pull: float) -> Rates:
    """A margin that each copy moves by the same amount, as in a linear model."""
    return lambda u, copies: special.ndtr(centre + spread * special.ndtri(u) - pull * copies)


def cases() -> list[Case]:
    rank = np.arange(1.0, 401)
    forms = {
        "Mean, d = 5, n = 50, s = 0.1": partial(mean, np.ones(5), 50, 0.1),
        "Mean, d = 20, n = 50, s = 0.03": partial(mean, np.ones(20), 50, 0.03),
        "Mean, d = 200, n = 100, s = 0.1": partial(mean, np.ones(200), 100, 0.1),
        "Mean, d = 200, n = 100, no noise": partial(mean, np.ones(200), 100, 0.0),
        "Mean, variances 1000/j, d = 400, n = 100, s = 0.3": partial(mean, 1000 / rank, 100, 0.3),
        "Mean, 300 strong directions of 400, n = 100, s = 0.01": partial(
            mean, (rank <= 300).astype(np.float64), 100, 0.01
        ),
        "Least squares, d = 10, n = 50": partial(least_squares, 10, 50, 0.1227),
        "Least squares, d = 20, n = 100": partial(least_squares, 20, 100, 0.117),
    }
    wholes = {
        "Smoothed I(W;S), variances 100/j, d = 400, 150 runs": partial(whole_mean, 100 / rank, 150),
        "Smoothed I(W;S), d = 20, 20 runs": partial(whole_mean, 20 / rank[:20], 20),
    }
    tables: dict[str, tuple[Rates, int]] = {
        "ignores its data": (probit(-1.5, 1.5, 0), 30),
        "memorizes": (lambda u, copies: u**8 * (copies == 0), 30),
        "memorizes coin flips": (lambda u, copies: (copies == 0) * np.full_like(u, 0.5), 30),
        "only a second copy helps": (lambda u, copies: u**5 * (copies < 2), 60),
        "weak margin pull": (probit(-2, 2, 0.3), 200),
        "strong margin pull": (probit(-2, 2, 1), 30),
    }
    # These were written once the estimator was fixed.
    later = {
        "3 draws of each row, 30 runs": partial(table, probit(-1.5, 1.5, 1.5), 1000, 100, 30),
        "memorizes, 8 runs": partial(table, lambda u, copies: u**4 * (copies == 0), 600, 300, 8),
        "errors come together, 30 runs": partial(table, probit(-1.5, 1, 0.7), 600, 300, 30, shared=0.3),
        "copies hurt, 30 runs": partial(table, probit(-2.5, 1, -0.8), 600, 300, 30),
        "each copy has a vote, 40 runs": partial(table, lambda u, c: stats.binom.cdf(2 - c, 4, 1 - u**4), 500, 250, 40),
        "n = 5 times the table, 100 runs": partial(table, probit(1, 1, 0.3), 20, 100, 100),
    }
    seeds = {
        "pairs at 60 seeds, d = 20": partial(seeded, np.full(20, 2.0), 60),
        "pairs at 120 seeds, d = 400": partial(seeded, 5 / rank**0.5, 120),
        "pairs at 120 seeds, one seed in ten differs": partial(seeded, np.full(400, 0.2), 120, rare=0.1),
    }
    # These too were written once the estimator was fixed.
    places = np.arange(1.0, 31)
    profiles = {
        "weights 1/i": partial(weighted, 1 / places, 1, False),
        "weights 1/i², skewed": partial(weighted, places[:15] ** -2, 1, True),
        "momentum's oscillating weights": partial(weighted, 0.85**places * np.sin(0.7 * places), 1, False),
        "the last 5 of 30 are averaged": partial(weighted, 1.0 * (places > 25), 1, False),
        "two levels, d = 2": partial(weighted, np.where(places[:12] > 9, 1, 0.15), 2, False),
    }
    counted = partial(evaluated, confidence=0.95)
    return [
        *(
            Case(name=name, draw=draw, estimator=gaussian_form, peers={"in-sample": in_sample})
            for name, draw in forms.items()
        ),
        *(Case(name=f"Given the seed, {name}", draw=draw, estimator=given_seed) for name, draw in seeds.items()),
        Case(name="Profile: mean of roots, squared, 5,000 runs", draw=partial(one_pass, 0.5, 5000), estimator=roots),
        Case(name="Profile: mean of roots, squared, slow decay", draw=partial(one_pass, 0.8, 1000), estimator=roots),
        *(Case(name=f"Roots, held out: {name}", draw=draw, estimator=roots) for name, draw in profiles.items()),
        Case(name="Profile: rows of a memorizer", draw=memorized_rows, estimator=by_row),
        *(Case(name=name, draw=draw, estimator=smoothed) for name, draw in wholes.items()),
        *(
            Case(name=f"Evaluated, {name}, {runs} runs", draw=partial(table, rates, 600, 300, runs), estimator=counted)
            for name, (rates, runs) in tables.items()
        ),
        *(Case(name=f"Evaluated, held out: {name}", draw=draw, estimator=counted) for name, draw in later.items()),
    ]
