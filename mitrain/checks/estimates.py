"""Checks on the estimates of I(W;Zi) and I(W;S), against what else the resampled runs show of W."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from mitrain.designs.resample import ResampleRuns
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators import ksg
from mitrain.estimators.covariance import principal_axes, span_of
from mitrain.findings import Findings
from mitrain.notices import Notice

# With fewer runs, no test could reject the Gaussian.
FEWEST_RUNS = 20
# Fewer coincidences than this may be chance.
_FEWEST_MATCHES = 3
# A column counts as continuous if this share of its values differ. Leaning must show in this share of such columns,
# or of their variance.
_DISTINCT, _LEANING_COLUMNS = 0.95, 0.1
_MOST_COLUMNS, _TESTED_AXES = 1000, 3
# Jarque and Bera's statistic passes 30 by chance about once in a thousand. Many runs would reject any real learner, so
# the negentropy that it stands for must also be that of a skewness of 0.8.
_MOST_STATISTIC, _MOST_NEGENTROPY = 30, 0.05
_FALSE_ALARM = 1e-5
# A term from nearest neighbours has a standard error of about 1/√runs or less, so this many of those are no chance.
_TERM_SPREAD = 5


def copies_an_example(record: ResampleRuns) -> bool:
    """Whether W holds training values as they are, as a maximum or a median does.

    The joint law then has a part on a diagonal, whose infinite information KSG would report as small. Chance matches
    among discrete values are told apart by being as common with another run's examples.
    """
    weights, examples = record.weights, record.examples
    if weights is None or examples is None:
        return False
    values = examples.reshape(len(examples), -1)
    own, other = (
        sum(int((rows == column[:, None]).any(axis=1).sum()) for column in weights.T)
        for rows in (values, np.roll(values, 1, axis=0))
    )
    return own >= _FEWEST_MATCHES and other <= own / 2 and len(np.unique(weights, axis=0)) > len(weights) / 10


def unchanged_by_half_resample(record: ResampleRuns) -> bool:
    """Whether replacing half of the sample often left W exactly as it was, though replacing all of it never did.

    That is so for any function of a maximum or of an exemplar, whatever noise is added: the crossed runs share a seed.
    """
    outputs = record.weights if record.before_noise is None else record.before_noise
    if record.crossed is None or outputs is None:
        return False
    columns = slice(None, None, 1 + outputs.shape[1] // _MOST_COLUMNS)
    crossed, ordered = record.crossed[..., columns], np.sort(outputs[:, columns], axis=0)
    ties = np.zeros((2, crossed.shape[2]))
    for first, second in itertools.combinations(np.ndindex(crossed.shape[:2]), 2):
        ties[int(first[0] == second[0] or first[1] == second[1])] += crossed[first] == crossed[second]
    repeats = np.mean(ordered[1:] == ordered[:-1], axis=0)
    continuous = repeats <= 1 - _DISTINCT
    leaning = (ties[1] >= _FEWEST_MATCHES) & (ties[0] <= ties[1] / 10) & continuous
    weights = np.ones(len(leaning)), crossed.var(axis=(0, 1))
    return bool(leaning.any() and any(each @ leaning >= _LEANING_COLUMNS * (each @ continuous) for each in weights))


def depends_on_order(record: ResampleRuns, terms: Floats | None) -> bool:
    """Whether some places in the sample count for more than others, as the last do after one pass.

    Either one of the `terms` I(W;Zi) stands out, or Friedman's test finds that the training losses differ by place.
    Each run's losses are standardized for that, not ranked.
    """
    if terms is not None and terms.max() - np.median(terms) > _TERM_SPREAD / np.sqrt(record.count):
        return True
    if record.train_losses is None:
        return False
    losses = record.train_losses[np.ptp(record.train_losses, axis=1) > 0].astype(float)
    if not len(losses):
        return False
    losses -= losses.mean(axis=1, keepdims=True)
    losses /= np.linalg.norm(losses, axis=1, keepdims=True)
    runs, n = losses.shape
    return bool(chdtrc(n - 1, (n - 1) * np.square(losses.sum(axis=0)).sum() / runs) < _FALSE_ALARM)


class NormalityTest:
    """The skewness and kurtosis of two thirds of the runs, along the leading principal axes of the other third."""

    def __init__(self, outputs: Floats) -> None:
        signal, third = outputs - outputs[0], len(outputs) // 3
        self._unit = max(float(signal.max()), -float(signal.min())) or 1.0
        signal /= self._unit
        points = span_of(signal, np.ones(signal.shape[1])).points
        held_out = points[third:] @ principal_axes(points[:third] - points[:third].mean(axis=0))[1][:, :_TESTED_AXES]
        held_out = held_out[:, held_out.std(axis=0) > 0]
        self._runs, self._variances = len(held_out), held_out.var(axis=0)
        standard = (held_out - held_out.mean(axis=0)) / np.sqrt(self._variances)
        self._skewness, self._kurtosis = np.mean(standard**3, axis=0), np.mean(standard**4, axis=0) - 3

    def rejects_gaussian(self, noise_std: float) -> bool:
        """For the outputs plus Gaussian noise, which dilutes their cumulants."""
        share = self._variances / (self._variances + (noise_std / self._unit) ** 2)
        negentropy = share**3 * self._skewness**2 / 12 + share**4 * self._kurtosis**2 / 48
        return bool(np.any(negentropy > max(_MOST_NEGENTROPY, _MOST_STATISTIC / (2 * self._runs))))


# An example's own term stands out at this many nats, which neighbours resolve from a few hundred runs.
_CLEAR_TERM = 0.1
# A sufficient statistic ties with the regression below, so only a very clear excess counts against it.
_SURE = 0.999


def checked_for_exemplars(found: Estimate, record: ResampleRuns, least: float) -> Estimate:
    """Return `found`, or a lower estimate if W depends on single examples more finely than KSG can resolve."""
    terms = found.per_example
    in_one_place = terms is not None and terms.max() > max(terms.sum() / 2, _CLEAR_TERM)
    if not found.feeds_bounds or not (least > found.high or (unchanged_by_half_resample(record) and not in_one_place)):
        return found
    warning = Notice("weights_follow_examples")
    value, low = max(found.value, least), max(found.low, least)
    return replace(found, value=value, low=low, high=math.inf, kind="lower", warnings=(*found.warnings, warning))


def beyond_statistic(
    found: Estimate, single: Estimate | None, record: ResampleRuns, findings: Findings
) -> Estimate | None:
    """Warn and return a lower estimate of I(W;S) if that clearly exceeds `found`, which is I(W; statistic)."""
    assert record.weights is not None and record.statistics is not None
    least = 0.0 if single is None else record.n * single.low
    if record.examples is not None and (half := record.count // 2) >= FEWEST_RUNS:
        # One half of the runs fits W to plain summaries of the sample, and the other measures what the fit shares.
        examples = record.examples
        ranked = np.quantile(examples, [0, 0.5, 1], axis=1)
        summaries = np.hstack([record.statistics, examples.mean(axis=1), examples.var(axis=1), *ranked])
        summaries = (summaries - summaries[:half].mean(axis=0)) / (summaries.std(axis=0) + np.finfo(float).tiny)
        fit = np.linalg.lstsq(summaries[:half], record.weights[:half] - record.weights[:half].mean(axis=0))[0]
        with suppress(InputError):
            least = max(least, ksg(record.weights[half:], summaries[half:] @ fit, confidence=_SURE).low)
    if least <= found.high:
        return None
    findings.warnings.append(Notice("statistic_insufficient", explained=found.high, least=least))
    return Estimate(least, least, math.inf, "lower", method="beyond the stated statistic")
