"""Training that ends on whole numbers with a short code.

None of its choices needs paying for: the coded-model bound holds for all codes at once, however one was found.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import check_size
from mitrain.bounds.kl import kl_inverse
from mitrain.errors import InputError, RunError

Float32s = NDArray[np.float32]
MOST_NUMBERS = 10_000_000
# The first suits a few thousand rows, and the second tens of thousands, whose batches are noisier.
PRICES = (1.75, 3.5)
# Shares of the steps. The price rises until the first, rounding starts at the second, and by the third the
# gradient is taken at whole numbers.
_FULL_PRICE, _ROUNDING, _SETTLED = 0.3, 0.6, 0.8
_ROUNDS = 20
_STEPS_BETWEEN_PRICINGS = 10
_TEMPERATURE_RATE, _LARGEST_LOG_TEMPERATURE = 0.01, 8
# Roughly the cost of the file's header and checksum, plus ln(1/δ).
_FIXED_NATS = 60


class BatchGradient(NamedTuple):
    """One batch: the gradient of a smooth criterion, its value, and on request the certified loss scaled to [0, 1]."""

    gradient: Float32s
    criterion: float
    loss: Callable[[], float]


@dataclass(frozen=True, kw_only=True)
class RoundingProblem:
    """The setup of `descend`: real parameters that are trained and gradually rounded to integers.

    Attributes:
        start, rates: Where each begins, and Adam's step for it.
        low, high: Their limits, for all or for each.
        is_scale: Marks those that set the size of others. They are rounded first, and have no price.
        is_last: Marks the scales that stay free to the end instead, to make up for the rounding of all else.
        groups: Runs of the others that are coded together.
        log_temperature: Is learnt as one more coordinate, for a criterion that wants one, and is then dropped.
    """

    start: NDArray[Any]
    rates: NDArray[Any]
    low: Any
    high: Any
    is_scale: NDArray[np.bool_]
    is_last: NDArray[np.bool_] | bool = False
    groups: Sequence[slice]
    log_temperature: float = 0.0


def check_prices(prices: Any) -> tuple[float, ...]:
    if not isinstance(prices, tuple | list) or not prices:
        raise InputError(f"prices is {prices!r}, but it must hold one or more numbers, such as {PRICES}.")
    for price in prices:
        check_size("A price", price, zero=True)
    return tuple(map(float, prices))


def descend(
    search: RoundingProblem,
    slope: Callable[[Float32s], BatchGradient],
    *,
    n: int,
    price: float,
    steps: int,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Adam on criterion + price × code length, with numbers rounded and frozen a few at a time.

    Those still free make up for each rounding. At a price of 1, the two terms trade as they do in the bound on `n`
    rows; higher prices often end lower, since noisy steps keep numbers away from zero.
    """
    state = np.append(search.start, search.log_temperature).astype(np.float32)
    numbers, rates = state[:-1], np.append(search.rates, _TEMPERATURE_RATE).astype(np.float32)
    mean, square, tariff = np.zeros_like(state), np.zeros_like(state), _CodeLengthPenalty(search, n)
    rounds = {int(steps * (_ROUNDING + (1 - _ROUNDING) * done / _ROUNDS)): done / _ROUNDS for done in range(_ROUNDS)}
    for step in range(steps):
        if step in rounds:
            chosen = _next_to_round(numbers, search.is_scale, rounds[step], sparse=price > 0)
            chosen = chosen[~np.broadcast_to(search.is_last, numbers.shape)[chosen]]
            numbers[chosen], rates[chosen] = numbers[chosen].round(), 0
        progress, point = step / steps, state.copy()
        if price:
            point[:-1] += _rounding_error(numbers, progress, rng) * ~search.is_scale
        found = slope(point)
        if not np.isfinite(gradient := found.gradient).all():
            raise RunError(f"Training diverged at step {step}. Check that the outputs stay finite, or rescale X.")
        if price:
            if step % _STEPS_BETWEEN_PRICINGS == 0:
                tariff.update(numbers, found, price, progress)
            gradient[:-1] += tariff.gradient(numbers)
        mean += 0.1 * (gradient - mean)
        square += max(0.01, 1 / (step + 1)) * (gradient**2 - square)
        decay = 0.1 + 0.45 * (1 + math.cos(math.pi * min(1, step / (0.7 * steps))))
        state -= decay * rates * mean / (np.sqrt(square) + 1e-12)
        np.clip(numbers, search.low, search.high, out=numbers)
        state[-1] = min(state[-1], _LARGEST_LOG_TEMPERATURE)
    return numbers.round().astype(np.int64)


def best_beta(loss: float, nats: float, n: int) -> float:
    """The β at which Catoni's bound touches kl⁻¹(loss, nats/n). There a nat is worth 1/(nβ) of training loss."""
    low = min(max(loss, 0.1 / n), 0.99)
    high = min(kl_inverse(low, nats / n), 0.999)
    return math.log(high * (1 - low) / (low * (1 - high)))


def _rounding_error(numbers: Float32s, progress: float, rng: np.random.Generator) -> Float32s:
    """Return simulated rounding: noise, later the true error. Without it, numbers shrink while their scale grows."""
    if progress < _ROUNDING:
        return np.asarray((rng.random(len(numbers), np.float32) - 0.5) * np.minimum(2 * abs(numbers), 1))
    return (numbers.round() - numbers) * min(1, (progress - _ROUNDING) / (_SETTLED - _ROUNDING))


def _next_to_round(numbers: Float32s, is_scale: NDArray[np.bool_], done: float, *, sparse: bool) -> NDArray[np.intp]:
    """Return the indices to round: all scales, and the numbers nearest to integers. Later rounds add fewer."""
    distance, share = np.where(is_scale, -1, np.abs(numbers - numbers.round())), 1 - (1 - done) ** 2
    # Rank zeros and non-zeros separately, or the zeros would fill every round and delay all the others.
    strata = [numbers.round() == 0, numbers.round() != 0] if sparse else [np.ones_like(is_scale)]
    nearest = (
        places[np.argsort(distance[places])[: int(len(places) * share)]] for places in map(np.flatnonzero, strata)
    )
    return np.concatenate([np.flatnonzero(is_scale), *nearest])


class _CodeLengthPenalty:
    """The code-length penalty's gradient. A group is modelled as zeros plus geometrically distributed magnitudes."""

    def __init__(self, search: RoundingProblem, n: int) -> None:
        self._groups, self._n = search.groups, n
        self._first, self._further = np.zeros((2, len(search.start)), np.float32)
        self._loss = self._criterion = 0.0
        self._batches = 0

    def update(self, numbers: Float32s, batch: BatchGradient, price: float, progress: float) -> None:
        self._batches += 1
        weight = max(0.1, 2 / (self._batches + 1))
        self._loss += weight * (batch.loss() - self._loss)
        self._criterion += weight * (batch.criterion - self._criterion)
        nats: float = _FIXED_NATS
        for group in self._groups:
            sizes = np.abs(numbers[group].round())
            used, total = np.count_nonzero(sizes), float(sizes.sum())
            density, ratio = (used + 0.5) / (len(sizes) + 1), (total - used + 0.5) / (total + 1)
            first, further = math.log(2 * (1 - density) / (density * (1 - ratio))), -math.log(ratio)
            nats += -len(sizes) * math.log1p(-density) + used * first + (total - used) * further
            self._first[group], self._further[group] = max(first, 0), further
        # At a short code, the bound's gradient would stop the code from growing, so β has a floor that decays.
        beta = max(best_beta(self._loss, nats, self._n), 0.5 * (1 - progress), 1 / self._n)
        # Numbers still non-zero when rounding begins are worth keeping, so the price falls to half.
        charged = price * np.interp(progress, [0, _FULL_PRICE, _ROUNDING, _SETTLED], [0, 1, 1, 0.5])
        # The criterion is taken to move in proportion to the loss, unless that is too small to matter in the bound.
        per_nat = charged / (self._n * beta) * abs(self._criterion) / max(self._loss, 0.1 * nats / self._n)
        self._first *= per_nat
        self._further *= per_nat

    def gradient(self, numbers: Float32s) -> Float32s:
        return np.asarray(np.sign(numbers) * np.where(np.abs(numbers) < 1, self._first, self._further))
