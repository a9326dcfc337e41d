"""What follows from the law that a learner states for W given its sample, and tests that its draws follow that law."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import bdtrc, chdtr, chdtrc, logsumexp

from mitrain.data.posterior import NO_CHANCE
from mitrain.designs.resample import ResampleRuns
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.gibbs import FEWEST_RUNS, finite_law, gaussian_law, share_of, varying_gaussian_law
from mitrain.notices import Notice

# The chance that a test below refutes a sampler that is right.
_FALSE_ALARM = 1e-6
_NOT_FOLLOWED = Notice("posterior_not_followed")
# Chains that mix well still miss these two marks by chance, in up to this share of the runs.
LARGEST_R_HAT, FEWEST_EFFECTIVE_DRAWS, _TOLERATED_SHARE = 1.05, 100, 0.05


def from_posteriors(record: ResampleRuns, *, grouped: bool, confidence: float) -> dict[str, Estimate] | Notice:
    """Return the estimates by name, none if no law was stated, or why the stated laws cannot be used."""
    records, n = record.records, record.n
    # A built-in sampler knows its first example's term, and its runs have no checks.
    checks = records.get("posterior_checks")
    if len(record.train) < FEWEST_RUNS or (checks is None and not {"first_energy", "first_share"} & records.keys()):
        return {}
    checked = np.zeros(0, int) if checks is None else np.flatnonzero(np.isfinite(checks[:, 0]))
    same_law, same_draw, additive = np.ones((3, 0)) if checks is None else checks[checked].T
    first = records.get("first_energy", records.get("first_share"))
    if first is None:
        return Notice("posterior_size_varies")
    # With groups the records describe a first row, where an example is a whole group.
    first = first if additive.all() and np.isfinite(first).all() and not grouped else None
    if (logs := records.get("log_posterior")) is not None:
        if checks is not None and (fault := _finite_fault(logs, record.keys, checked, same_draw, same_law.all())):
            return fault
        found = finite_law(logs, first, n=n, confidence=confidence)
        if checks is not None and np.ptp((logs <= math.log(NO_CHANCE)).astype(int), axis=0).any():
            del found["lautum"]  # A hypothesis that only some samples rule out makes it infinite.
    elif checks is None:
        assert record.before_noise is not None and record.noise_std is not None
        std = float(record.noise_std.flat[0])
        found = gaussian_law(record.before_noise, first, noise_std=std, n=n, confidence=confidence)
    else:
        means, scales = records["posterior_mean"], records.get("posterior_scale")
        if scales is None or record.weights is None or record.weights.shape != means.shape:
            return Notice("posterior_needs_weights")
        squares = np.square(noise := _whitened(record.weights - means, scales)).sum()
        if not min(chdtr(means.size, squares), chdtrc(means.size, squares)) > _FALSE_ALARM or _lacks_a_direction(noise):
            return _NOT_FOLLOWED
        if (white := as_output_noise(record)) and white.before_noise is not None:
            first = None if first is None else _whitened(first, scales[:1])
            found = gaussian_law(white.before_noise, first, noise_std=1.0, n=n, confidence=confidence)
        else:
            found = {"global": varying_gaussian_law(means, scales, confidence=confidence)}
    if not same_law.all():
        # The laws then give what W reveals of the sample and of the sampler's other randomness together.
        found = {"global": replace(found["global"], low=0.0, kind="upper")}
    return {"individual": share_of(found["global"], n)} | found


def mixing_warnings(record: ResampleRuns | None) -> list[Notice]:
    """Warn if MALA's chains have not mixed."""
    if record is None:
        return [Notice("mixing_unchecked")]
    r_hat, size = record.records["r_hat"], record.records["effective_size"]
    unmixed = ~((r_hat <= LARGEST_R_HAT) & (size >= FEWEST_EFFECTIVE_DRAWS))
    marks = {"r_hat": r_hat.max(), "largest": LARGEST_R_HAT, "size": size.min(), "fewest": FEWEST_EFFECTIVE_DRAWS}
    warning = Notice("unmixed", unmixed=unmixed.sum(), runs=len(unmixed), **marks)
    return [warning] if unmixed.mean() > _TOLERATED_SHARE else []


def missing_noise(record: ResampleRuns) -> Notice | None:
    """Say so if W varies clearly less than its stated `noise_std` implies."""
    clean = record.before_noise if record.updates is None else record.updates.sum(axis=1)
    if record.noise_std is None or record.weights is None or clean is None or clean.shape != record.weights.shape:
        return None
    steps = 1 if record.updates is None else record.updates.shape[1]
    noise = (record.weights - clean) / np.linalg.norm(np.broadcast_to(record.noise_std, steps))
    freedom, spread = clean.size - clean.shape[1], noise.var(axis=0).sum() * len(noise)
    if chdtr(freedom, spread) < _FALSE_ALARM:
        return Notice("less_noise_than_stated", ratio=math.sqrt(spread / freedom))
    # A number that is the same for every sample needs no noise.
    return Notice("noise_lacks_a_direction") if _lacks_a_direction(noise[:, np.ptp(clean, axis=0) > 0]) else None


def _lacks_a_direction(noise: Floats) -> bool:
    """Whether (runs, d) numbers that should be independent standard normals vary too little in some direction."""
    freedom, width = len(noise) - 1, noise.shape[1]
    if not (short := min(freedom, width)):
        return False
    noise = noise - noise.mean(axis=0)
    # Limits on the least singular value: Davidson and Szarek (2001), and Edelman (1988) for a nearly square matrix.
    tail = math.sqrt(max(freedom, width)) - math.sqrt(short) - math.sqrt(-2 * math.log(_FALSE_ALARM))
    collinear = np.linalg.svd(noise, compute_uv=False)[short - 1] < max(tail, _FALSE_ALARM / math.sqrt(short))
    return bool(collinear or width * chdtr(freedom, np.square(noise).sum(axis=0).min()) < _FALSE_ALARM)


def as_output_noise(record: ResampleRuns) -> ResampleRuns | None:
    """Restate Gaussian posteriors of one covariance as their means plus noise, in coordinates where that is N(0, I)."""
    if (scales := record.records.get("posterior_scale")) is None:
        return None
    if not np.allclose(scales, scales[0], rtol=1e-9, atol=1e-12 * np.abs(scales).min(where=scales != 0, initial=1)):
        return None
    means, crossed = _whitened(record.records["posterior_mean"], scales[:1]), record.crossed
    crossed = None if crossed is None else _whitened(crossed, scales[:1])
    return replace(record, before_noise=means, noise_std=np.ones(()), crossed=crossed)


def _whitened(vectors: Floats, scales: Floats) -> Floats:
    blocks = vectors.reshape(-1, *scales.shape[1:3], 1)
    return np.asarray(np.linalg.inv(scales) @ blocks).reshape(vectors.shape)


def _finite_fault(
    logs: Floats, keys: NDArray[Any] | None, checked: NDArray[np.intp], same_draw: Floats, same_law: Any
) -> Notice | None:
    """Test that the outputs are draws from these laws, over one list of hypotheses whose order is not known."""
    if keys is None:
        return Notice("posterior_needs_key")
    outputs, drawn = np.unique(keys, return_inverse=True)
    if len(outputs) > logs.shape[1]:
        return _NOT_FOLLOWED
    # The best matching of outputs to hypotheses is at least as likely as the true one. Chernoff's bound limits the
    # chance that the true one is so unlikely.
    totals = np.zeros((len(outputs), logs.shape[1]))
    np.add.at(totals, drawn, logs)
    best = totals[scipy.optimize.linear_sum_assignment(totals, maximize=True)].sum()
    tail = min(rate * best + logsumexp((1 - rate) * logs, axis=1).sum() for rate in (0.05, 0.1, 0.2, 0.4, 0.8))
    # A sampler that is greedier than its law repeats its draw too often. No tail exceeds the binomial (Hoeffding 1956).
    repeats = min(1.0, np.exp(2 * logs[checked]).sum(axis=1).mean())
    greedy = same_law and bdtrc(same_draw.sum() - 1, len(checked), repeats) < _FALSE_ALARM
    return _NOT_FOLLOWED if greedy or tail < math.log(_FALSE_ALARM) else None
