"""Finds what every run would share: models fitted before the audit or kept between runs, and rows of the table."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from mitrain.reruns.fingerprint import ARRAY, Identity, reachable
from mitrain.tasks.adapters import Estimator
from mitrain.tasks.independence import holds_rows
from mitrain.tasks.rows import is_torch
from mitrain.tasks.sources import Source, Table

# Ends the path of a model's state.
FIT = "'s fit"


def seen_before(fit: Any, params: Mapping[str, Any], source: Source) -> tuple[str, ...]:
    """Warnings on what a learner brings to every run. `params` are the fit_params that are not sliced."""
    own = reachable(fit).values()
    estimators = [part.estimator for part in own if isinstance(part, Estimator)]
    given = reachable(estimators, "learner") | reachable(params, "fit_params")
    # A function may use a fitted model only as a pattern for new ones.
    copies = any(isinstance(part, FunctionType) and {"clone", "get_params"} & {*part.__code__.co_names} for part in own)
    found = [
        f"The learner holds a {type(part).__name__} that is already fitted, and is not retrained unless the learner "
        "does so from scratch. If it was fitted on these rows, gaps and bounds are too small."
        for part in (*given.values(), *(() if copies else own))
        if _is_fitted(part)
    ][:1]
    found += [
        f"fit_params names an already fitted model as {name}, which is not retrained. If it was fitted on these rows, "
        "gaps and bounds are too small."
        for name, value in params.items()
        if name.endswith(("init_model", "xgb_model")) and value is not None and not found
    ]
    if isinstance(source, Table) and not source.lazy:
        inputs = source.pair[0] if isinstance(source.pair, tuple) else source.pair
        found += [
            f"{path.replace('learner.0', 'learner', 1)} holds rows of the audited table. Every run sees them, held out "
            "or not, so gaps and bounds are too small. Stop early on a split of the run's own sample, or on rows "
            "outside the table."
            for path, part in given.items()
            if holds_rows(part, inputs)
        ][:1]
    return tuple(found)


def model_states(described: Mapping[str, Any]) -> Identity:
    """A booster keeps its trees out of sight of the walk, but not out of its pickle."""
    states = {}
    for name, value in described.items():
        for path, part in reachable(value, name).items():
            with suppress(Exception):
                if hasattr(type(part), "predict"):
                    states[path + FIT] = ARRAY + hashlib.sha256(pickle.dumps(part)).hexdigest()
    return states


def generator_states(described: Mapping[str, Any]) -> dict[str, bytes]:
    """The global generators are put back after each run, so only a user's own can be seen to move on."""
    states = {}
    for path, part in (item for name, value in described.items() for item in reachable(value, name).items()):
        with suppress(Exception):
            if isinstance(part, np.random.Generator | np.random.RandomState | random.Random):
                states[path] = pickle.dumps(part)
            elif is_torch(part, "Generator"):
                states[path] = part.get_state().numpy().tobytes()
    return states


def _is_fitted(part: Any) -> bool:
    if type(part).__name__ in ("FrozenEstimator", "Booster"):
        return True
    if not hasattr(type(part), "get_params"):
        return False
    from sklearn.base import clone

    with suppress(Exception):
        if hasattr(part, "is_fitted"):  # CatBoost's
            return bool(part.is_fitted())
        return any(name.endswith("_") or name == "_Booster" for name in vars(part).keys() - vars(clone(part)).keys())
    return False
