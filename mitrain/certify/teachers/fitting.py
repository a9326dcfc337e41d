"""Teachers: networks trained onto the grid, and certified by their code length."""

import math
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.random import Generator

from mitrain.arguments import failure_probability, whole
from mitrain.bounds.teachers import coded_model
from mitrain.certify.quantization import PRICES, BatchGradient, Float32s, RoundingProblem, check_prices, descend
from mitrain.certify.teachers.network import NetworkCertificate, QuantizedNetwork, counted_rows, fit_rescaling
from mitrain.certify.teachers.prior import Integers, QuantizedPrior, check_type, generator, labelled_rows
from mitrain.estimate import Floats

BATCH = 256
POWER = 0.25
# Both are fractions of the grid's largest value.
LEARNING_RATE = 0.03
SPREAD = 0.25


class DistinctRows:
    """A sample with its repeated rows merged, so that rare rows are met as often as they need."""

    def __init__(self, features: Floats, labels: Integers) -> None:
        table = np.ascontiguousarray(np.column_stack([features, labels]))
        _, first, counts = np.unique(table.view(f"V{table[0].nbytes}").ravel(), return_index=True, return_counts=True)
        self.features, self.labels, self.counts = features[first], labels[first], counts
        self.rescaling = fit_rescaling(features)

    def mistakes(self, network: QuantizedNetwork) -> int:
        return int(self.counts @ (network.predict(self.features) != self.labels))


def train(prior: QuantizedPrior, rows: DistinctRows, price: float, steps: int, rng: Generator) -> QuantizedNetwork:
    """Train a network onto the grid. With a `price` on the code's length, most weights end at zero."""
    low, high = prior.grid[[0, -1]].tolist()
    start, is_scale = rng.normal(scale=SPREAD * high, size=prior.size).clip(low, high), np.zeros(prior.size, dtype=bool)
    for layer, flags in zip(prior._layers(start), prior._layers(is_scale), strict=True):
        layer[-1], flags[-1] = math.ceil(0.7 * high), True
    search = RoundingProblem(
        start=start,
        rates=np.where(is_scale, 0.2, 1) * LEARNING_RATE * high,
        low=low,
        high=high,
        is_scale=is_scale,
        groups=prior._groups[::2],
        log_temperature=-math.log(SPREAD * high * high * prior._gain),
    )
    features, share = rows.rescaling.apply(rows.features).astype(np.float32), np.sqrt(rows.counts)
    cumulative = np.cumsum(share)

    def slope(state: Float32s) -> BatchGradient:
        if len(features) <= 2 * BATCH:
            return loss_and_gradient(prior, state, features, rows.labels, rows.counts)
        batch = np.searchsorted(cumulative, rng.random(BATCH) * cumulative[-1])
        return loss_and_gradient(prior, state, features[batch], rows.labels[batch], share[batch])

    parameters = descend(search, slope, n=int(rows.counts.sum()), price=price, steps=whole("steps", steps), rng=rng)
    return QuantizedNetwork(prior, parameters, rescaling=rows.rescaling)


def loss_and_gradient(
    prior: QuantizedPrior, state: Float32s, features: Float32s, labels: Integers, weights: Floats | Integers
) -> BatchGradient:
    """Return the gradient and value of the weighted mean of (1 − p^POWER)/POWER, where p is the label's probability.

    Unlike cross-entropy this loss is bounded, so a small network gives up on rows that it cannot fit. The last
    coordinate of `state` is a log temperature.
    """
    stack, gradient = prior._layers(state[:-1]), np.empty_like(state)
    values, unscaled = [features], []
    for layer in stack:
        sums = values[-1] @ layer[:-2] + layer[-2]
        unscaled.append(sums if layer is stack[-1] else np.maximum(sums, 0, out=sums))
        values.append(sums * (layer[-1] * prior._gain))
    temperature = math.exp(state[-1])
    logits = values.pop() * temperature
    # Classes run down the first axis, where numpy reduces fastest.
    scores = np.vstack([np.zeros_like(logits.T), logits.T]) if prior.classes == 2 else logits.T.copy()
    # The floor keeps subnormal numbers, which are slow, out of the products below.
    slope = np.exp(np.maximum(scores - scores.max(axis=0), -30))
    slope /= slope.sum(axis=0)
    own = labels, np.arange(len(labels))
    factor = slope[own] ** POWER * (weights / weights.sum()).astype(np.float32)
    slope[own] -= 1
    back = (slope * factor)[-logits.shape[1] :].T
    gradient[-1] = (back * logits).sum()
    back = back * temperature
    slots, ones = prior._layers(gradient[:-1]), np.ones(len(labels), dtype=features.dtype)
    for depth in reversed(range(len(stack))):
        slots[depth][-1] = ones @ (back * unscaled[depth]) * prior._gain
        back = back * (stack[depth][-1] * prior._gain)
        if depth < len(prior.hidden):
            back *= unscaled[depth] > 0
        slots[depth][:-2], slots[depth][-2] = values[depth].T @ back, ones @ back
        if depth:
            back = back @ stack[depth][:-2].T
    criterion = (1 - float(factor.sum())) / POWER
    return BatchGradient(gradient, criterion, lambda: float(np.average(scores.argmax(0) != labels, weights=weights)))


def fit_teacher(
    data: tuple[Any, Any],
    *,
    hidden: tuple[int, ...] = (16,),
    levels: int = 16,
    delta: float = 0.05,
    tried: int = 1,
    steps: int = 4000,
    restarts: int = 3,
    prices: tuple[float, ...] = (0.0, *PRICES),
    seed: int = 0,
) -> NetworkCertificate:
    """Train a network whose weights, biases and scales all lie on `levels` values, and certify it.

    The code holds the shape, so every setting of the training may be tuned on these rows freely.

    Args:
        data: (X, y), with the classes numbered from 0.
        tried: If these rows helped to pick X from a fixed list of feature sets, its length. δ is divided among them.
        steps: Gradient steps in each of the `restarts`, of which the one with the lowest bound is kept.
        prices: The weight of code length against error, which the restarts take in turn. At 0 the network is dense.
    """
    failure_probability(delta=delta)
    whole("tried", tried)
    features, labels = labelled_rows(data)
    prior = QuantizedPrior(inputs=features.shape[1], hidden=hidden, classes=max(2, labels.max() + 1), levels=levels)
    rows, rng = DistinctRows(features, labels), generator(seed)
    turns = islice(cycle(check_prices(prices)), whole("restarts", restarts))
    networks = (train(prior, rows, price, steps, rng) for price in turns)
    certificates = (certify_network(network, (features, labels), delta=delta, tried=tried) for network in networks)
    return min(certificates, key=lambda each: (each.risk_bound, each.train_error))


def certify_network(
    network: QuantizedNetwork, data: tuple[Any, Any], *, delta: float = 0.05, tried: int = 1
) -> NetworkCertificate:
    """The coded-model certificate, which holds however the network was found. `tried` is as in `fit_teacher`."""
    check_type("network", network, QuantizedNetwork, "a QuantizedNetwork, such as certificate.network")
    counted, described = counted_rows(*labelled_rows(data, network.prior.inputs))
    error, nats, tried = network.error(counted), network.bits * math.log(2), whole("tried", tried)
    return NetworkCertificate(
        network=network,
        method="coded_model",
        risk_bound=coded_model(error, nats=nats + math.log(tried), n=described["n"], delta=delta),
        train_error=error,
        nats=nats,
        tried=tried,
        delta_split={"bound": float(delta)},
        details={"bits": network.bits},
        **described,
    )
