"""Training and test values of scorers, with jackknife intervals. docs/intervals.md explains them."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mitrain.analysis.population import held_out
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import binomial_limits, mean_of, student_quantile
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.render.report_data import Score
from mitrain.runs.outputs import ERRORS, scored, scorers
from mitrain.runs.runs import Runs

_ROW_BLOCKS, _RUN_BLOCKS = 20, 10
# Beyond so many entries, further predictions of the same rows cost time and narrow nothing.
_ENTRIES = 10_000
_SHARES = re.compile(r"(balanced_|top_k_)?accuracy|roc_auc|average_precision|f1|precision|recall|jaccard")


def measure_scores(runs: Runs, findings: Findings, scoring: Any) -> dict[str, Score]:
    outputs = dict(runs.outputs)
    if not outputs:
        if scorers(scoring):
            raise InputError(Notice("no_outputs"))
        return {}
    classes, names = outputs.pop("classes"), outputs.pop("names").tolist()
    if scoring is None:
        scoring = [name for name in names if name != "score" and name[0] != "?"]
        findings.notes += [Notice("own_scorer", name=name.lstrip("?")) for name in names if name not in scoring]
        scoring = scoring if names else ["roc_auc" if "decision_function" in outputs else "balanced_accuracy"]
    outputs["run"] = np.repeat(np.arange(len(outputs["size"])), outputs.pop("size"))
    outputs["sample"] = outputs["sample"][outputs["run"]]
    if runs.index is None:
        outputs["example"] = outputs["example"] + outputs["sample"].astype(int) * (outputs["example"].max() + 1)
    rng = np.random.default_rng(0)
    outputs["block"] = rng.permutation(outputs["example"].max() + 1)[outputs["example"]] % _ROW_BLOCKS
    outputs["sample"] = outputs["sample"] % _RUN_BLOCKS
    most = _ENTRIES if runs.index is None else max(_ENTRIES, 3 * len(runs.index))
    kept = [rng.permutation(np.flatnonzero(outputs["member"] == side))[:most] for side in (True, False)]
    sides = [{key: values[own] for key, values in outputs.items()} for own in kept]
    # The examples of the rarest class, on each side.
    truths = [side["truth"][np.unique(side["example"], return_index=True)[1]] for side in sides]
    fewest = [np.unique(truth, return_counts=True)[1].min() if len(classes) else 0 for truth in truths]
    found, level, factor = {}, findings.confidence, _factor(runs) if runs.index is None or findings.table_size else 0
    # The loss may have asked for the RMSE, whatever the scorers are.
    for name, scorer in (scorers(scoring) | scorers("rmse" if "rmse" in names else None)).items():
        given = scoring.get(name, name) if isinstance(scoring, Mapping) else name
        sign, kind = -1 if given in ERRORS else 1, ERRORS.get(given, given) if isinstance(given, str) else ""
        values = [_replicates(name, scorer, side, classes) for side in sides]
        shown = (_shaped(jackknife(values[k], factor, level), kind, fewest[k], level) for k in (0, 1))
        train, test = (x if sign > 0 else replace(x, value=-x.value, low=-x.high, high=-x.low) for x in shown)
        found[name] = Score(train, test, sign > 0, sign * values[1], factor)
    return found


def _factor(runs: Runs) -> float:
    """As for a loss, what two rows do to each other's predictions can double the variance. One model is fixed."""
    if (record := runs.designs[runs.lead]).count == 1:
        return 1
    return 2 if (entries := held_out(record)) is None else 1 + min(1, entries.instability / (1 - entries.share))


def _replicates(name: str, scorer: Any, side: Mapping[str, Any], classes: Any) -> Floats:
    """Return the score of all entries, then without each block of rows, then without each block of runs."""
    masks = [slice(None), *(side["block"] != block for block in range(_ROW_BLOCKS))]
    masks += [side["sample"] != block for block in np.unique(side["sample"]) if np.ptp(side["sample"])]
    values = np.full(len(masks), math.nan)
    is_auc = repr(scorer) == repr(scorers("roc_auc")["roc_auc"])
    with warnings.catch_warnings(action="ignore"):
        for place, mask in enumerate(masks):
            own = {key: column[mask] for key, column in side.items()}
            if len(own["truth"]) and (len(classes) < 2 or (own["truth"] != own["truth"].flat[0]).any()):
                auc = _auc_within_runs(own, classes[-1]) if is_auc and "decision_function" in own else None
                values[place] = scored(name, scorer, own, classes) if auc is None else auc
    return values


def _auc_within_runs(side: Mapping[str, Any], positive: Any) -> float | None:
    """Count only pairs of rows that one model scored, since different models score on different scales."""
    levels, codes = np.unique(side["decision_function"], return_inverse=True)
    own, starts = side["truth"] == positive, side["run"] * len(levels)
    others = np.sort((starts + codes)[~own])
    first, below, through, last = (
        np.searchsorted(others, (starts + x)[own]).sum() for x in (0, codes, codes + 1, len(levels))
    )
    return float((below + through - 2 * first) / (2 * (last - first))) if last > first else None


def jackknife(replicates: Floats, factor: float, confidence: float) -> Estimate:
    """Return the first replicate with an interval. `factor` scales the variance from row to row, and 0 omits it."""
    value, parts = replicates[0], np.split(replicates[1:], [_ROW_BLOCKS])
    if not np.isfinite(replicates).all():
        return Estimate(value, -math.inf, math.inf, "estimate", method="jackknife")
    rows, runs = (
        student_quantile(len(x) - 1, confidence) ** 2 * (len(x) - 1) * x.var() if len(x) else 0 for x in parts
    )
    margin = math.sqrt(max(factor * rows, bool(factor) * rows + runs))
    # Like a mean, the score needs more room on the side of its pseudo-values' long tail.
    pseudo = mean_of((_ROW_BLOCKS - 1) * (parts[0].mean() - parts[0]), confidence=confidence)
    skew = math.sqrt(factor) * (pseudo.low + pseudo.high)
    return Estimate(value, value - margin + min(skew, 0), value + margin + max(skew, 0), "estimate", method="jackknife")


def _shaped(found: Estimate, kind: str, fewest: int, confidence: float) -> Estimate:
    """Stretch an interval away from the score's best value. `fewest` counts the examples of the rarest class."""
    value, margin = found.value, min(found.high - found.value, found.value - found.low)
    if fewest and 0 <= value <= 1 and 0 <= margin < math.inf and not kind.startswith("neg_"):
        # The exact limits of a share with this variance. Where nothing varied, each rare example is one trial.
        variance = (margin / student_quantile(_ROW_BLOCKS - 1, confidence)) ** 2
        trials = value * (1 - value) / variance if variance > 1e-20 and 0 < value < 1 else fewest
        low, high = binomial_limits(value * trials, (1 - value) * trials, (1 - confidence) / 2)
        found = replace(found, low=min(float(low), found.low), high=max(float(high), found.high))
    elif kind.startswith(("neg_", "r2", "d2_", "explained_")) and value < (best := float(not kind.startswith("neg_"))):
        stretch = math.exp(min(margin / (best - value), 700))
        beyond = value - margin - found.low if margin < math.inf else 0
        found = replace(found, low=best - (best - value) * stretch - beyond, high=best - (best - value) / stretch)
    return found.within(0, 1) if _SHARES.match(kind) else found
