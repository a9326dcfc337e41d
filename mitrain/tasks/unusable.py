"""Refuses numbers that would give wrong figures without raising any error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mitrain.errors import InputError
from mitrain.tasks.rows import storable

# The analysis takes sixth powers of losses, which must stay within the range of a float.
LARGEST_LOSS = 1e40


def refuse_masked(data: Any, what: str) -> None:
    """For what scikit-learn, torch or mitrain itself will read: all see the values under a mask."""
    if isinstance(data, tuple | Mapping):
        for part in data.values() if isinstance(data, Mapping) else data:
            refuse_masked(part, what)
    elif isinstance(data, np.ma.MaskedArray) and (count := np.count_nonzero(data.mask)):
        raise InputError(
            f"The {what} have {count:,} masked values, which would be read as the numbers under the mask. Drop those "
            "rows or fill them in; for features, pass array.filled(numpy.nan) and impute inside the learner."
        )


def refuse_extreme(values: Any, what: str, *, power: int = 1) -> None:
    """For values whose `power` is about as large as the losses."""
    array = storable(values)
    largest = max(float(array.max()), -float(array.min())) if array.dtype.kind == "f" and array.size else 0.0
    if largest and not 1 / (limit := LARGEST_LOSS ** (1 / power)) <= largest <= limit:
        raise InputError(
            f"The {what} reach {largest:.3g}, too {'large' if largest > 1 else 'small'} for the powers of the losses "
            f"that the intervals need. Rescale them so that the largest lies between {1 / limit:.0e} and {limit:.0e}."
        )
