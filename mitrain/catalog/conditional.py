"""Information about which examples were trained on, given a supersample or a table, and the theorems on it."""

import math
from functools import partial
from typing import Any

from mitrain import bounds
from mitrain.catalog.theorem import CMI, EXPECTED_GAP, EXPECTED_RISK, Entry, Method, QuantityEntry, Subject

METHODS = {
    "counts": Method("counts of outcomes against memberships, over the runs"),
    "outputs": Method("the entropy of the outputs on one supersample"),
    "attack": Method("a lower limit from the success of a membership attack"),
}
_paired = partial(QuantityEntry, design="supersample", methods=("counts", "attack"))
_left_out = partial(QuantityEntry, design="leave_out", methods=("counts", "attack"))
_pooled = partial(_paired, pooled=True)
_of_scores = partial(QuantityEntry, between="one score and its membership", methods=("attack",), rung=False)
QUANTITIES = {
    "cmi": _paired("CMI", "model and all memberships", methods=("outputs", "attack"), total=True, remedy="use_e_cmi"),
    "f_cmi": _paired("f-CMI", "predictions and one membership", remedy="continuous_predictions"),
    "e_cmi": _paired("e-CMI", "losses and one membership"),
    "ld_mi": _pooled("ld-MI", "loss difference and one membership"),
    "single_loss": _pooled("Single-loss MI", "one loss and its membership", rung=False),
    "e_cmi_rounded": _paired("e-CMI, rounded", "rounded losses and one membership", rung=False),
    "ld_mi_rounded": _pooled("ld-MI, rounded", "rounded loss difference and one membership", rung=False),
    "single_loss_rounded": _pooled("Single-loss MI, rounded", "one rounded loss and its membership", rung=False),
    "leave_out_cmi": _left_out("Leave-out CMI", "one loss and its membership"),
    "leave_out_cmi_rounded": _left_out("Leave-out CMI, rounded", "one rounded loss and its membership"),
    "score_cmi": _of_scores("Score CMI", design="supersample"),
    "leave_out_score_cmi": _of_scores("Leave-out score CMI", design="leave_out"),
    "model_score_cmi": _of_scores("Model's score CMI", design="model", methods=("counts", "attack")),
}
INPUTS = {
    "e_cmi_mean_root": "the mean over pairs of √(2 e-CMI_i)",
    "f_cmi_mean_root": "the mean over pairs of √(2 f-CMI_i)",
    "second_moment": "the mean square of a pair's loss difference",
    "interpolates": "that every training loss was the least possible",
    "erm_interpolates": "that the ERM's training loss was always 0",
    "held_out": "the share of the table that a run holds out",
    "leave_out_variance": "the variance of an example's loss across runs",
}

_PAIRS = "the two members of each pair are exchangeable"
_BOUNDED = (_PAIRS, "the loss lies in [a, b]")
_PREDICTED = (*_BOUNDED, "the loss is a function of the recorded prediction and the label")
_ANY_RUNG = "Per example: CMI/n, f-CMI, e-CMI or ld-MI"
_TRAIN = {"train_risk": "train"}
_ROOT_OF_MOMENT = Subject("expected gap", lambda arguments: math.sqrt(arguments["second_moment"]))
_RESCALED = ", with the loss rescaled to [0, 1]"

_bounded = partial(Entry, assumes=_BOUNDED, unit_loss=True)
_on_risk = partial(_bounded, on="expected_risk")


def _as_it_is(mean_root: float) -> float:
    return mean_root


def _root(key: str, title: str, source: str, quantity: str, **more: Any) -> Entry:
    """√(2J), with a quantity per example as J."""
    measured = QUANTITIES[quantity]
    formula = f"|gap| ≤ (b − a) √(2 {measured.per_example})"
    inputs = {"information": f"{quantity}/n" if measured.total else quantity}
    return _bounded(bounds.cmi_root, title, (source,)).in_reports(key, formula, inputs, **more)


def _mean_root(key: str, title: str, source: str, quantity: str, **more: Any) -> Entry:
    """The mean over pairs of √(2J), which the analysis measures under the same key."""
    formula = f"|gap| ≤ (b − a) mean_i √(2 {QUANTITIES[quantity].symbol}_i)"
    entry = _bounded(_as_it_is, title, (source,), floor="interval")
    return entry.in_reports(key, formula, {"mean_root": key}, requires=(quantity,), **more)


_ON_SUPERSAMPLES = (
    _root("cmi_root", "CMI bound", "steinke2020", "cmi", subject=EXPECTED_GAP, information=_ANY_RUNG),
    _on_risk(bounds.cmi_linear, "CMI bound, linear", ("steinke2020",), EXPECTED_RISK).in_reports(
        "cmi_linear",
        "test ≤ 2 train + 3 CMI/n" + _RESCALED,
        {"information": "cmi/n"} | _TRAIN,
        information="Per example: CMI/n",
    ),
    _root("f_cmi_root", "f-CMI bound", "harutyunyan2021", "f_cmi", assumes=_PREDICTED),
    _mean_root("f_cmi_mean_root", "f-CMI bound, mean of roots", "harutyunyan2021", "f_cmi", assumes=_PREDICTED),
    _root("e_cmi_root", "e-CMI bound", "hellstrom2022", "e_cmi"),
    _mean_root("e_cmi_mean_root", "e-CMI bound, mean of roots", "hellstrom2022", "e_cmi"),
    _on_risk(bounds.cmi_kl, "e-CMI bound, binary kl", ("hellstrom2022",), EXPECTED_RISK).in_reports(
        "e_cmi_kl",
        "kl(train ‖ (train + test)/2) ≤ e-CMI" + _RESCALED,
        {"information": "e_cmi"} | _TRAIN,
        information="Per example: CMI/n, f-CMI or e-CMI, never ld-MI",
    ),
    _root("ld_mi_root", "Loss difference", "wang2023", "ld_mi"),
    _on_risk(bounds.cmi_interpolating, "Interpolating", ("steinke2020", "wang2023"), EXPECTED_RISK).in_reports(
        "interpolating",
        "test ≤ a + (b − a) ld-MI/ln 2",
        {"information": "ld_mi"},
        information=_ANY_RUNG,
        assumes=(*_BOUNDED, "the training loss is always a, as it was in every run"),
        requires=("interpolates",),
    ),
    _on_risk(bounds.cmi_interpolating, "CMI bound, interpolating", ("steinke2020",)).in_reports(
        "cmi_interpolating",
        "test ≤ CMI/(n ln 2)",
        {"information": "cmi/n"},
        assumes=(*_BOUNDED, "zero training loss"),
        requires=("erm_interpolates",),
    ),
    Entry(bounds.cmi_second_moment, "Second moment", ("steinke2020",), _ROOT_OF_MOMENT, derived=True).in_reports(
        "second_moment",
        "|gap| ≤ √(2 E[Δ²] ld-MI), Δ being a pair's loss difference",
        {"information": "ld_mi", "second_moment": "second_moment"},
        information=_ANY_RUNG,
        assumes=(_PAIRS, "E[Δ²] is finite, and the runs saw the tail that makes it up"),
    ),
    _bounded(bounds.cmi_fast_rate, "Fast rate", ("wang2023",), EXPECTED_GAP).in_reports(
        "fast_rate",
        f"gap ≤ C1 train + I(loss; bit)/C2 at the best constants with e^(2 C2) + e^(−2 C2 (C1 + 1)) ≤ 2{_RESCALED}",
        {"information": "single_loss"} | _TRAIN,
        information="Per example: Is of a single loss, or e-CMI, never ld-MI",
    ),
    Entry(bounds.compression_cmi, "CMI of a compression scheme", ("steinke2020",), CMI),
    Entry(bounds.private_cmi, "CMI under differential privacy", ("steinke2020",), CMI),
)


_AT_RANDOM = "each example is held out with chance q, whatever the data, and p = 1 − q"
_INPUTS = {"information": "leave_out_cmi", "held_out": "held_out"}
_entry = partial(Entry, derived=True, information="Per example: between its loss and whether it was held out")
_in_range = partial(_entry, assumes=(_AT_RANDOM, "the loss lies in [a, b]"), unit_loss=True)

_ON_LEAVING_OUT = (
    _in_range(bounds.leave_out_root, "Leave-out", ("rammal2022",), EXPECTED_GAP).in_reports(
        "leave_out_root", "|gap| ≤ (b − a) √(J/(2pq))", _INPUTS
    ),
    _in_range(bounds.leave_out_kl, "Leave-out, binary kl", ("haghifam2022", "hellstrom2022"), EXPECTED_RISK).in_reports(
        "leave_out_kl",
        "q kl(test ‖ m) + p kl(train ‖ m) ≤ J, with m = p train + q test and the loss rescaled to [0, 1]",
        _INPUTS | _TRAIN,
        on="expected_risk",
    ),
    _entry(bounds.leave_out_second_moment, "Leave-out, second moment", ("ordentlich2005",)).in_reports(
        "leave_out_second_moment",
        "|gap| ≤ √(V J (p − q)/ln(p/q))/(pq), V being the variance of an example's loss across runs",
        _INPUTS | {"variance": "leave_out_variance"},
        subject=Subject("expected gap"),
        assumes=(_AT_RANDOM, "V is finite, and the runs saw the tail that makes it up"),
    ),
)

SECTIONS = {"Conditional mutual information": _ON_SUPERSAMPLES, "Leaving out a share": _ON_LEAVING_OUT}
