"""What the losses, predictions and outputs reveal of membership: e-CMI and its relatives."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mitrain.analysis.applying import ROUNDED, left_out
from mitrain.designs.supersample import SupersampleRuns
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import missed_pairs, missed_when_pooled
from mitrain.estimators.supersample import cmi, outcomes, pooled
from mitrain.estimators.supersample.information import FEWEST_MASKS, Method, at_least, mean_of_roots, roots_of_counts
from mitrain.estimators.supersample.outcomes import Bits, Outcomes
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

_RUNGS = ("e_cmi", "f_cmi", "cmi")
_BELOW_CMI = ("ld_mi", "single_loss", "e_cmi", "f_cmi")
_INPUTS = ("ld_mi", "single_loss", "second_moment", "interpolates", "e_cmi_mean_root", "f_cmi_mean_root")


def measure_supersample(runs: Runs, findings: Findings) -> None:
    if (design := runs.supersample) is None:
        for name in (*_RUNGS, *_INPUTS):
            findings.provide(name, left_out("supersample"))
        return
    bits, losses = pooled.by_pair(design.masks, design.losses)
    if runs.setup.seed is None:
        # Only arrays that came from outside can be stacked wrongly.
        pooled.check_column_order(bits, losses)
    exhaustive, limits = pooled.are_all_masks(bits), findings.limits
    _pooled(findings, bits, losses, limits, exact=exhaustive and runs.deterministic is True)
    roots = _rungs(findings, runs, design, bits, losses, exhaustive)
    for name in ("e_cmi", "f_cmi"):
        findings.provide(f"{name}_mean_root", roots.get(name, Notice("not_measured")))
    _set_apart_rounded(findings)
    if len(bits) == 1 and (findings.table_size is None or (exhaustive and runs.deterministic)):
        findings.notes.append(Notice("one_supersample"))


def _rungs(
    findings: Findings, runs: Runs, design: SupersampleRuns, bits: Bits, losses: Floats, exhaustive: bool
) -> dict[str, Estimate]:
    """Adds e-CMI, f-CMI and CMI. Returns, for the first two, the mean over pairs of √(2 I_i)."""
    method, confidence, roots = cast(Method, findings.estimator), findings.confidence, dict[str, Estimate]()
    exact = exhaustive and runs.deterministic is True
    _, n, masks = bits.shape

    def add(name: str, estimate: Estimate, seen: Outcomes) -> None:
        findings.record(name, estimate, "counts")
        if estimate.kind == "lower":
            return
        if method == "plug-in" or exhaustive:
            roots[name] = roots_of_counts(estimate, confidence=confidence)
        else:
            own = mean_of_roots(bits, seen, estimate, confidence=confidence)
            # The ladder holds pair by pair, so for the means of roots too.
            roots[name] = at_least(own, roots.get("e_cmi", own))

    if masks < FEWEST_MASKS and not exhaustive:
        findings.unmeasured |= dict.fromkeys(_RUNGS, Notice("too_few_masks", masks=masks, least=FEWEST_MASKS))
        return roots

    continuous = not exact and outcomes.is_continuous(losses)
    seen = outcomes.outcomes_of(outcomes.rounded(losses) if continuous else losses)
    e_cmi = cmi.loss_information(bits, losses, seen, method, exact, confidence)
    add("e_cmi", pooled.of_rounded(e_cmi) if continuous else e_cmi, seen)

    predictions = None if design.predictions is None else outcomes.by_column(design.predictions)
    if predictions is None:
        findings.unmeasured["f_cmi"] = Notice("no_predictions")
    elif not outcomes.predictions_determine_losses(predictions, losses):
        findings.unmeasured["f_cmi"] = Notice("prediction_incomplete")
    else:
        seen, lossy = cmi.prediction_outcomes(predictions, exact=exact, losses=losses)
        f_cmi = cmi.information(bits, seen, method, exact, confidence)
        if method == "corrected" and not exact:
            below = e_cmi if e_cmi.kind == "estimate" else replace(findings.information["ld_mi"], low=0)
            f_cmi = at_least(f_cmi, below)
        add("f_cmi", cmi.of_bins(f_cmi, "predictions") if lossy else f_cmi, seen)

    if design.keys is None or runs.leak is not None:
        findings.unmeasured["cmi"] = Notice("no_keys")
        return roots
    if exact:
        whole = cmi.enumerated_cmi(design.keys, confidence=confidence)
    else:
        # Where outputs often repeat, two repeated runs could match although the seed alone decides them.
        by_chance = float(np.mean(design.keys[:, 1:] == design.keys[:, :-1])) ** 2 > 1 - confidence
        deterministic = runs.deterministic is True and not by_chance
        whole = cmi.sampled_cmi(design.keys, n=n, deterministic=deterministic, confidence=confidence)
        rungs = [findings.information[name] for name in _BELOW_CMI if name in findings.information]
        whole = _above_rungs(whole, rungs, n)
    most = n * math.log(2)
    high = min(max(whole.high, most * missed_pairs(bits.shape, confidence)), max(most, whole.value))
    findings.record("cmi", replace(whole, high=high), "outputs")
    return roots


def _pooled(findings: Findings, bits: Bits, losses: Floats, limits: tuple[float, float] | None, *, exact: bool) -> None:
    train, test = pooled.train_and_test(bits, losses)
    gaps, options = test - train, dict[str, Any](confidence=findings.confidence, exact=exact)
    findings.record("ld_mi", pooled.loss_difference_information(gaps, **options), "counts")
    findings.record("single_loss", pooled.single_loss_information(train, test, **options), "counts")
    moment, (least, most) = pooled.difference_second_moment(gaps, **options), limits or (0, 0)
    missed = missed_when_pooled(gaps.shape, float((gaps != 0).mean()), **options)
    moment = replace(moment, high=moment.high or missed * (most - least) * (most - least))
    findings.provide("second_moment", moment, design="supersample")
    largest = float(train.max())
    findings.provide("interpolates", largest <= least or Notice("not_interpolating", least=least, largest=largest))


def _above_rungs(whole: Estimate, rungs: list[Estimate], n: int) -> Estimate:
    """CMI is at least n times each per-example information."""
    low = max(whole.low, *(n * rung.low for rung in rungs))
    value = max(whole.value, low, *(n * rung.value for rung in rungs if rung.kind != "upper"))
    return replace(whole, value=value, low=low, high=max(whole.high, value))


def _set_apart_rounded(findings: Findings) -> None:
    """Move rounded-loss estimates to their own keys, and keep them as lower estimates for the exact loss."""
    for name, found in list(findings.information.items()):
        rounding = tuple(warning for warning in found.warnings if warning.code == "rounded_loss")
        if name in _BELOW_CMI and rounding:
            others = tuple(warning for warning in found.warnings if warning not in rounding)
            findings.record(name + ROUNDED, replace(found, warnings=others), "counts")
            value = found.low if found.kind == "upper" else found.value
            lower = Estimate(value, found.low, math.log(2), "lower", rounding, method=found.method)
            findings.record(name, lower, "counts")
