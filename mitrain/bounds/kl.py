"""The Bernoulli divergence and its inversion."""

import math
from collections.abc import Callable

from mitrain.arguments import nonnegative, unit_interval


def binary_kl(q: float, p: float) -> float:
    """kl(q‖p) between Bernoulli laws, in nats."""
    unit_interval(q=q, p=p)
    return _excess(q, p, p - q) + _excess(1 - q, 1 - p, q - p)


def _excess(a: float, b: float, difference: float) -> float:
    """a ln(a/b) + b − a. The two terms of kl in this form are each at least 0, so they cannot cancel near q = p."""
    if a == 0:
        return difference
    if b == 0:
        return math.inf
    x = difference / a
    if abs(x) < 1e-2:
        return a * sum((-x) ** power / power for power in range(2, 11))
    return difference - a * (math.log(b) - math.log(a))


def kl_inverse(q: float, budget: float) -> float:
    """The largest p with kl(q‖p) ≤ budget, rounded up."""
    unit_interval(q=q)
    nonnegative(budget=budget)
    return largest_within(lambda p: binary_kl(q, p), q, budget)


def largest_within(divergence: Callable[[float], float], start: float, budget: float) -> float:
    """Return the largest x in [start, 1] with divergence(x) ≤ budget, rounded up. The divergence rises from 0 there."""
    low, high = float(start), 1.0 if budget else float(start)
    while low < (middle := (low + high) / 2) < high:
        # The margin exceeds the rounding error of the divergence, so the upper end never stops short of the root.
        low, high = (low, middle) if divergence(middle) > budget * (1 + 1e-10) else (middle, high)
    return high
