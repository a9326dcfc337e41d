"""The ε of DP-SGD, by Opacus's accountants."""

import logging
import warnings
from contextlib import suppress
from functools import lru_cache

import numpy as np

from mitrain.document import Table, rounded_up
from mitrain.errors import MissingExtraError, require
from mitrain.estimate import Floats
from mitrain.findings import Findings, Section
from mitrain.notices import Notice

# An accountant's time grows with the number of noise levels, so a schedule is rounded down to this many.
MOST_LEVELS = 16
# Past this ε the numerical accountant's grid grows large, and no tighter figure would mean anything.
LARGEST_REFINED = 30.0
# The numerical accountant's error as a share of ε. It is added, so the result stays an upper bound.
REFINEMENT_ERROR = 0.002


def add_privacy(multipliers: Floats, rate: float, delta: float, findings: Findings) -> None:
    """`multipliers` has each step's noise on the summed gradient, in clipping norms."""
    try:
        epsilon = dp_sgd_epsilon(multipliers, rate=rate, delta=delta)
    except MissingExtraError as error:
        findings.notes.append(Notice("dp_unaccounted", error=error))
        return
    least, steps = float(multipliers.min()), len(multipliers)
    note = "For adding or removing one training example, with the sampling rate and the divisor held fixed; by Opacus."
    columns = ["ε", "δ", "Least noise multiplier", "Sampling rate", "Steps"]
    findings.sections["privacy"] = Section(
        json={"epsilon": epsilon, "delta": delta, "noise_multiplier": least, "sampling_rate": rate, "steps": steps},
        metrics={"privacy.epsilon": epsilon},
        finding=f"The settings are DP-SGD, with ε = {rounded_up(epsilon):g} at δ = {delta:.2g}.",
        tables=[Table("Differential privacy", columns, [[rounded_up(epsilon), delta, least, rate, steps]], [note])],
    )


def dp_sgd_epsilon(multipliers: Floats, *, rate: float, delta: float) -> float:
    """The smaller of two upper bounds: by Rényi divergences, and by composing the privacy loss numerically."""
    levels = np.unique(multipliers)
    if len(levels) > MOST_LEVELS:
        levels = np.quantile(multipliers, np.arange(MOST_LEVELS) / MOST_LEVELS, method="lower")
    levels, counts = np.unique(levels[np.searchsorted(levels, multipliers, side="right") - 1], return_counts=True)
    return _epsilon(tuple((float(z), rate, int(count)) for z, count in zip(levels, counts, strict=True)), delta)


@lru_cache
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float) -> float:
    # Importing Opacus configures the root logger, after which the user's own basicConfig would do nothing.
    handlers = list(logging.root.handlers)
    accountants = require("opacus.accountants", extra="privacy", needed_for="Their ε")
    logging.root.handlers = handlers
    renyi, numerical = accountants.RDPAccountant(), accountants.PRVAccountant()
    renyi.history = numerical.history = list(history)
    with warnings.catch_warnings():
        # Opacus warns where more orders would tighten a bound, and of ln 0 under full batches.
        warnings.simplefilter("ignore")
        epsilon = renyi.get_epsilon(delta)
        if 0 < epsilon <= LARGEST_REFINED:
            # The numerical accountant gives up where rounding would swamp δ.
            with suppress(ValueError, RuntimeError):
                epsilon = min(epsilon, numerical.get_epsilon(delta, eps_error=REFINEMENT_ERROR * max(epsilon, 5)))
    return max(float(epsilon), 0.0)
