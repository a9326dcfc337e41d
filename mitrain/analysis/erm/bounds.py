"""Gives the catalog's theorems their inputs from an ERM audit, and assembles its report."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mitrain.analysis.applying import bounds_from
from mitrain.analysis.erm.consistency import Consistency
from mitrain.analysis.erm.information import ERMFacts, measure_information
from mitrain.analysis.erm.report import DECLARED, ERMReport, Minimality, verdict
from mitrain.analysis.erm.tallying import SIGN_DRAWS
from mitrain.analysis.rows import row_methods
from mitrain.bounds.vc import rademacher_gap
from mitrain.catalog import ENTRIES, QUANTITIES
from mitrain.catalog.theorem import Theorem
from mitrain.checks.bounds import ROUNDING, refuted_by
from mitrain.designs.tallied import TalliedRuns, Tallies
from mitrain.estimate import Bound, Estimate
from mitrain.estimators.intervals import averaged
from mitrain.findings import Findings, Section
from mitrain.notices import Notice, joined
from mitrain.runs.runs import Runs

_IN_CLASS = "outputs in the class"
# The chance that a true VC dimension is taken to be too small.
_FALSE_ALARM = 1e-6
_CONDITIONAL = [entry.key for entry in ENTRIES if entry.key and "conditional_kl" in entry.needs]


def erm_report(runs: Runs, findings: Findings, theorems: Sequence[Theorem]) -> ERMReport:
    setup, record, confidence = runs.setup, runs.designs["supersample"], findings.confidence
    assert isinstance(record, TalliedRuns)
    consistency = Consistency.from_json(record.consistency) if record.consistency else Consistency(0, False, None)
    binary, refuted = setup.loss.name == "zero_one", consistency.counterexample is not None
    facts = ERMFacts(n=record.n, seed=setup.seed or 0, binary=binary, refuted=refuted, **setup.facts["erm"])
    measure_information(facts, record, findings)
    minimality = Minimality.of(facts, record.tallies)
    rademacher = _rademacher(facts, record.tallies, minimality, confidence)
    _provide_inputs(findings, facts, record.tallies, minimality)
    _provide_complexities(findings, facts, rademacher)
    standing, conclusion = verdict(facts, record, findings.information["cmi"])
    contradictions = _provide_cap(findings, facts, record.tallies, standing == "above")
    kl = _provide_conditional_kl(findings, facts, minimality)
    bounds = bounds_from(findings, theorems, design="supersample")
    bounds |= {key: replace(bounds[key], uses=("train", kl)) for key in _CONDITIONAL}
    if not minimality.is_erm:
        conclusion = joined(conclusion, Notice("erm_not_minimal"))
    elif refuted and standing == "within" and not facts.compression:
        conclusion = joined(conclusion, Notice("inconsistent_rule"))
    labels = [(tally.label_mean, tally.label_variance) for tally in record.tallies]
    positive, variance = np.mean(labels, axis=0).tolist()
    notes = {
        "erm_one_supersample": len(record.tallies) == 1 and not record.exact,
        "erm_on_table": setup.population == "table",
        "erm_by_predictions": any(tally.by_predictions for tally in record.tallies),
    }
    doubts = [
        Notice("of_some", names=QUANTITIES[name].symbol, notice=warning)
        for name, found in findings.information.items()
        for warning in found.warnings
    ]
    complexity = rademacher if rademacher and rademacher.feeds_bounds else None
    metrics = {"cap": facts.cap, "rademacher_complexity": complexity}
    setup = replace(setup, baseline=min(positive, 1 - positive) if binary else variance)
    return ERMReport(
        runs=replace(runs, setup=setup, deterministic=facts.is_deterministic(record.tallies)),
        confidence=confidence,
        designs=findings.designs,
        quantities={name: replace(quantity, design="supersample") for name, quantity in QUANTITIES.items()},
        information=findings.information,
        bounds={key: _unless_refuted(bound, findings, facts.delta) for key, bound in bounds.items()},
        sections={"erm": Section(json=None, metrics={name: x for name, x in metrics.items() if x is not None})},
        conclusion=conclusion,
        verdict=standing,
        warnings=(*contradictions, *doubts, *setup.warnings),
        notes=tuple(Notice(code) for code, applies in notes.items() if applies),
        minimality=minimality,
        consistency=consistency,
        rademacher=rademacher,
        _facts=facts,
        **row_methods(runs, confidence),
    )


def _rademacher(facts: ERMFacts, tallies: Tallies, minimality: Minimality, confidence: float) -> Estimate | None:
    found = [tally.rademacher for tally in tallies if tally.rademacher is not None]
    if len(found) < len(tallies):
        return None
    mean = averaged(found, confidence, most=0.5, method="exact fits to random labels")
    loses = facts.own_class and minimality.against == "outputs" and minimality.worse
    if facts.heuristic or loses or any(tally.beaten for tally in tallies):
        return replace(mean, high=0.5, kind="lower", method="heuristic fits to random labels")
    return mean


def _provide_inputs(findings: Findings, facts: ERMFacts, tallies: Tallies, minimality: Minimality) -> None:
    provide, train, outside = findings.provide, findings.designs["supersample"].train, Notice("outside_class")
    provide("sigma", 0.5)
    provide("delta", facts.delta)
    provide("excess", _excess(facts, tallies, minimality, train, findings.confidence))
    provide("in_class", minimality.in_class or outside, _IN_CLASS)
    constants = tuple(facts.bernstein) if minimality.in_class or facts.bernstein_beyond_class else outside
    provide("bernstein", constants, "({:.4g}, {:.4g})-Bernstein".format(*facts.bernstein))
    provide("erm_interpolates", train.value <= 0 or Notice("erm_not_interpolating", train=train.value))
    moments = [tally.reference_moments for tally in tallies if tally.reference_moments is not None]
    for place, name in enumerate(("reference_difference", "reference_moment")):
        if len(moments) < len(tallies):
            provide(name, Notice("no_reference"))
        else:
            provide(name, averaged([each[place] for each in moments], findings.confidence, most=1))
    if findings.information["global"].kind == "lower":
        provide("global", Notice("erm_global_unmeasured"))
    # For a point mass, the KL of PAC-Bayes is the length of a code for the output.
    if facts.members and minimality.in_class:
        provide("code_length", math.log(facts.members), _IN_CLASS, "uniform prior")
    elif facts.output_bits:
        provide("code_length", facts.output_bits * math.log(2), f"{facts.output_bits}-bit output (else KL = ∞)")
    else:
        provide("code_length", Notice("no_code"))


def _excess(facts: ERMFacts, tallies: Tallies, minimality: Minimality, train: Estimate, confidence: float) -> Estimate:
    """Return an upper estimate of R, the output's training loss minus that of the best hypothesis in the class."""
    if facts.heuristic:
        return train
    if minimality.against == "solver" and minimality.worse:
        return averaged([np.maximum(tally.shortfalls, 0).mean() / facts.n for tally in tallies], confidence, most=1)
    unchecked = minimality.against == "outputs" and not facts.own_reference and not facts.tie_break
    return train if minimality.worse or unchecked else Estimate(0, 0, 0, "upper")


def _provide_complexities(findings: Findings, facts: ERMFacts, rademacher: Estimate | None) -> None:
    """Add the VC dimension and the Rademacher complexity, or why each is missing."""
    dimension: int | Notice | None = facts.dimension
    if dimension is None:
        dimension = Notice("dimension_unstated" if facts.own_class else "no_dimension")
    elif facts.own_class and rademacher and facts.class_cap is not None:
        # Massart's limit for the cap, with an allowance for the noise of the random signs.
        allowed = math.sqrt(facts.class_cap) + math.sqrt(-math.log(_FALSE_ALARM) / SIGN_DRAWS)
        if rademacher.value > allowed / math.sqrt(2 * facts.n):
            dimension = Notice("dimension_too_small", dimension=dimension)
    findings.provide("dimension", dimension, *([] if facts.dimension_derived else ["the stated VC dimension"]))

    complexity: Estimate | Notice | int | None = rademacher
    if rademacher is None and not facts.binary:
        complexity = dimension
    elif not facts.random_labels:
        complexity = Notice("random_labels_skipped")
    elif rademacher is None:
        complexity = Notice("random_labels_failed") if facts.own_class else Notice("random_labels_too_many", n=facts.n)
    elif rademacher.kind == "lower":
        gap = rademacher_gap(rademacher.value, n=facts.n, delta=facts.delta)
        complexity = Notice("heuristic_rademacher", risk=findings.designs["supersample"].train.value + gap)
    findings.provide("rademacher", complexity, *(["the function is exact on random labels"] if facts.own_class else []))


def _provide_cap(findings: Findings, facts: ERMFacts, tallies: Tallies, above: bool) -> list[Notice]:
    """Let a proven or declared cap stand in for a larger CMI. Return a warning if the runs refute the declared one."""
    cap, premise, warnings = facts.proven_cap, "CMI within the cap", []
    if facts.compression and facts.cap:
        # A scheme has at most (2n)^k outputs on any one supersample, however rare some of them are.
        most = max(tally.outputs for tally in tallies) if facts.is_deterministic(tallies) else 1
        if above or math.log(most) > facts.cap + ROUNDING:
            warnings = [Notice("compression_refuted", size=facts.compression)]
        elif facts.cap < cap:
            cap, premise = facts.cap, DECLARED
    cmi = (findings.information | findings.inputs)["cmi"]
    if cap < math.inf and (cmi.high > cap or not cmi.feeds_bounds):
        usable = cmi if cmi.feeds_bounds else replace(cmi, value=cmi.high, kind="upper")
        findings.provide("cmi", usable.at_most(cap), premise)
    return warnings


def _provide_conditional_kl(findings: Findings, facts: ERMFacts, minimality: Minimality) -> str:
    """Add the KL to a supersample-dependent prior, and return its key. The prior is not chosen by its KL."""
    known = findings.information | findings.inputs
    cmi, cap = known["cmi"], facts.class_cap
    if "prior_kl" in known:
        key, premises = "prior_kl", ["given prior"]
    elif known["uniform_prior_kl"].feeds_bounds:
        key, premises = "uniform_prior_kl", ["uniform prior"]
    elif facts.own_class and not cmi.feeds_bounds and minimality.in_class and isinstance(known["dimension"], int):
        # The proofs see an output only through its labelling of the supersample, and Sauer's lemma counts those.
        key, premises = "dimension", ["uniform prior on labellings", _IN_CLASS]
    else:
        # The output's law over masks is almost exchangeable too, and the mean KL to it is the CMI.
        key, premises = "cmi", ["prior P(W | Z)"]
    findings.provide("conditional_kl", cap if key == "dimension" else known[key], *premises, *findings.premises[key])
    return key


def _unless_refuted(bound: Bound, findings: Findings, delta: float) -> Bound:
    # Where a bound on one model fails, the risk is at most 1.
    if not (refuted := refuted_by(bound, findings.designs, delta if bound.on == "model_risk" else 0)):
        return bound
    (name, measured), assumes = refuted, "; ".join(bound.assumes) or "none stated"
    reason = Notice("erm_bound_refuted", value=bound.value, measured=name, found=measured.value, assumes=assumes)
    return bound.withheld(reason)
