"""Attacks the runs of an audit: what do the scores reveal of which examples were trained on?"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.analysis.trajectory import USUAL_DELTA
from mitrain.catalog import QUANTITIES
from mitrain.data.losses import RESIDUAL_LOSSES, compact
from mitrain.designs.design import Memberships
from mitrain.document import Cell, Curve, Curves, Table
from mitrain.estimate import Estimate
from mitrain.estimators.membership import FEWEST_RUNS, Attack, Bits, Float32s, MembershipTable, Roc
from mitrain.findings import Findings, Section
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

FALSE_POSITIVES = {"tpr_at_1_percent": 0.01, "tpr_at_0_1_percent": 0.001}
# An estimate may equal the Fano bound, and is overruled only beyond doubt.
_BEYOND_DOUBT = 0.9999
# Quantities that bound the information in one example's loss from above. Those of rounded losses do not.
_ABOVE_ONE_LOSS = ("e_cmi", "f_cmi", "leave_out_cmi")
# More runs from among all masks, or more examples in a check, would cost time and change little.
_MOST_ENUMERATED, _MOST_CHECKED = 256, 4096
_ROC_POINTS = 25
# A class is far more exposed at this multiple of the overall AUC's excess over 0.5.
_FAR_MORE, _MOST_CLASSES = 1.5, 100
_LIMITS = (
    "The attacker knows the algorithm and the candidate examples, and was fitted without the memberships it guessed. A "
    "failed attack proves no privacy: one with more to see, such as the weights, may succeed. ε is for replacing one "
    "of the training {unit}, at δ = {delta:g}."
)


def cells_of(seen: Memberships) -> MembershipTable:
    """Return the runs of all pools in turn, with the examples that they drew numbered in the table's order."""
    pools, count, size = seen.member.shape
    examples = np.arange(pools * size) if seen.rows is None else np.unique(seen.rows, return_inverse=True)[1]
    return MembershipTable(seen.member.reshape(-1, size), np.arange(pools).repeat(count), examples.reshape(pools, size))


def _attack(seen: Memberships, values: NDArray[Any]) -> Attack:
    cells, (pools, count, size) = cells_of(seen), values.shape
    values = (values if values.dtype == np.float32 else compact(values)).reshape(-1, size)
    if seen.enumerated:
        # With all 2^n masks, a run's mask can be deduced from the others. Resampling makes them independent.
        drawn = np.random.default_rng(0).integers(count, size=(pools, _MOST_ENUMERATED))
        runs = (drawn + count * np.arange(pools)[:, None]).ravel()
        cells, values = cells.only(runs), values[runs]
    return Attack(cells, values, seen.round_size)


def _attack_on_losses(seen: Memberships) -> Attack:
    if (size := seen.member.shape[2]) <= _MOST_CHECKED:
        return _attack(seen, seen.losses)
    kept = np.random.default_rng(0).choice(size, _MOST_CHECKED, replace=False)
    few = replace(seen, member=seen.member[..., kept], rows=None if seen.rows is None else seen.rows[:, kept])
    return _attack(few, seen.losses[..., kept])


@dataclass(frozen=True)
class Attacked:
    """An attack's log ratios. `half` has those whose memberships had no part in it, and `rows` the examples' places."""

    cells: MembershipTable
    ratios: Float32s
    half: tuple[MembershipTable, Float32s]
    rows: NDArray[np.int64] | None
    calibrated: bool = True

    @classmethod
    def of(cls, seen: Memberships) -> Self:
        attack = _attack(seen, seen.losses if seen.scores is None else seen.scores)
        rows = None if seen.rows is None else np.unique(seen.rows)
        runs = np.median(attack.cells.totals(attack.runs, np.ones_like(attack.cells.member)))
        every = attack.cells, attack.on_every_run()
        return cls(*every, attack.on_half if len(attack.runs) > 1 else every, rows, bool(runs >= FEWEST_RUNS))

    def rates(self, roc: Roc, confidence: float) -> dict[str, Estimate]:
        if not roc.sizes.all():
            return dict.fromkeys(("auc", *FALSE_POSITIVES), Estimate(math.nan, 0, 1, "estimate"))
        rates = {"auc": roc.auc(confidence)} | {key: roc.tpr(fpr, confidence) for key, fpr in FALSE_POSITIVES.items()}
        return rates if self.calibrated else {key: replace(x, high=1.0, kind="lower") for key, x in rates.items()}

    def within(self, chosen: Bits, confidence: float) -> dict[str, Estimate]:
        """Return the rates among the chosen rows of the table alone."""
        cells, own = self.cells, chosen[self.rows][self.cells.examples]
        places = own.any(axis=0) | ~own.any()
        examples = np.unique(np.where(own, cells.examples, -1)[:, places], return_inverse=True)[1]
        part = MembershipTable(cells.member[:, places], cells.pool, examples.reshape(len(own), -1))
        roc = Roc(part, self.ratios[:, places], own[:, places][cells.pool])
        return {f"attack_{name}": rate for name, rate in self.rates(roc, confidence).items()}


def measure_membership(runs: Runs, findings: Findings) -> None:
    if (seen := runs.memberships()) is not None and seen.member[..., 0].size > 1:
        attacked = Attacked.of(seen)
        _hold_against_fano(runs, seen, Roc(*attacked.half), findings)
        report_attack(runs, attacked, seen.share, findings)


def report_attack(runs: Runs, attacked: Attacked, share: float, findings: Findings) -> None:
    """Add the section `membership`, and the information that the attack shows."""
    roc, confidence, record = Roc(attacked.cells, attacked.ratios), findings.confidence, runs.designs[runs.lead]
    fano, rates = roc.fano(confidence), attacked.rates(roc, confidence)
    if not attacked.calibrated:
        findings.notes.append(Notice("uncalibrated_attack", runs=FEWEST_RUNS))
    information, scored = roc.information(fano, confidence), record.scores is not None
    epsilon = Roc(*attacked.half).epsilon(share, USUAL_DELTA, confidence)
    exposed = _exposed_class(runs, attacked, rates["auc"].value, confidence)
    detected = rates["auc"].low > 0.5 or information.low > 0 or epsilon > 0 or exposed is not None
    if key := record.score_quantity:
        findings.record(key, information if scored else Notice("no_scores"), "attack")
    unit = "groups" if runs.setup.grouped else "examples"
    shown = "losses" if not scored else "residuals" if runs.setup.loss.name in RESIDUAL_LOSSES else "confidences"
    false = np.geomspace(min(1 / roc.sizes[0], 0.001), 1, _ROC_POINTS)
    curve = {"fpr": false.tolist(), "tpr": roc.tpr_at(false).tolist()}
    json: dict[str, Any] = {name: x.to_dict() for name, x in dict(rates, information=information, fano=fano).items()}
    json |= {"epsilon_lower": epsilon, "delta": USUAL_DELTA, "attacked": "scores" if scored else "losses"}
    findings.sections["membership"] = Section(
        json=json | {"detected": detected, "roc": curve, "exposed_class": exposed},
        metrics={**rates, "epsilon_lower": epsilon},
        tables=[_table(rates, fano, epsilon, shown, unit)],
        charts=[_chart(curve, shown, unit)],
    )


def _exposed_class(runs: Runs, attacked: Attacked, overall: float, confidence: float) -> str | None:
    """Return the label of the class within which the attack is clearly, and far, better than overall."""
    if runs.labels is None or attacked.rows is None or runs.setup.loss.name in RESIDUAL_LOSSES:
        return None
    names, usual = np.unique(runs.labels), max(overall, 0.5)
    tried, far = names if 1 < len(names) <= _MOST_CLASSES else (), 0.5 + _FAR_MORE * (usual - 0.5)
    found = {str(x): attacked.within(runs.labels == x, 1 - (1 - confidence) / len(names))["attack_auc"] for x in tried}
    clear = {x: auc.value for x, auc in found.items() if auc.low > usual and auc.value > far}
    return max(clear, key=clear.__getitem__, default=None)


def _hold_against_fano(runs: Runs, seen: Memberships, on_scores: Roc, findings: Findings) -> None:
    """Demote to a lower estimate, with a warning, any information below the attack's Fano lower bound."""
    own = ((name, found) for name, found in findings.information.items() if QUANTITIES[name].design == runs.lead)
    known = {name: estimate for name, estimate in own if estimate.feeds_bounds}
    floors = {"cmi": runs.setup.n * on_scores.fano(_BEYOND_DOUBT).low} if "cmi" in known else {}
    if names := [name for name in _ABOVE_ONE_LOSS if name in known]:
        on_losses = on_scores if seen.scores is None else Roc(*_attack_on_losses(seen).on_half)
        floors |= dict.fromkeys(names, on_losses.fano(_BEYOND_DOUBT).low)
    for name, floor in floors.items():
        if (estimate := known[name]).high < floor:
            findings.record(name, replace(estimate, value=floor, low=floor, high=math.inf, kind="lower"), "attack")
            findings.warnings.append(
                Notice("refuted_by_attack", symbol=QUANTITIES[name].symbol, high=estimate.high, floor=floor)
            )


def _table(rates: dict[str, Estimate], fano: Estimate, epsilon: float, shown: str, unit: str) -> Table:
    rows: list[list[Cell]] = [["The attack's AUC", rates["auc"], 0.5]]
    rows += [[f"True positives at {100 * x:g}% false positives", rates[key], x] for key, x in FALSE_POSITIVES.items()]
    rows += [["Information by Fano's inequality, nats ≥", fano.low, 0.0], ["ε ≥", epsilon, 0.0]]
    notes = [_LIMITS.format(unit=unit, delta=USUAL_DELTA)]
    return Table(f"Membership attack on the {shown}", ["Quantity", "Value", "By guessing"], rows, notes)


def _chart(curve: dict[str, list[float]], shown: str, unit: str) -> Curves:
    false = curve["fpr"]
    return Curves(
        title="The membership attack's ROC curve",
        x_axis="False-positive rate",
        y_axis="True-positive rate",
        curves=[
            Curve(f"Attack on the {shown}", false, [rate or None for rate in curve["tpr"]]),
            Curve("Guessing", false, false, baseline=True),
        ],
        log_x=True,
        log_y=True,
        caption=f"The left end matters most: it shows the share of training {unit} that can be named with confidence.",
    )
