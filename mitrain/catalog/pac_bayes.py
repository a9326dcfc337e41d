"""Theorems on one model or one posterior: VC classes, PAC-Bayes, and those that certificates state."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mitrain import bounds
from mitrain.catalog.theorem import CMI, EXPECTED_GAP, GAP, RISK, Entry, Method, QuantityEntry, Subject, value_of

METHODS = {"prior": Method("the mean of −ln prior(output)")}
_to_prior = partial(QuantityEntry, between="model and a prior", design="supersample", total=True, rung=False)
QUANTITIES = {
    "uniform_prior_kl": _to_prior("KL, uniform prior", methods=("prior",)),
    "prior_kl": _to_prior("KL, given prior", methods=("prior",)),
}
INPUTS = {
    "delta": "the failure probability of a bound on one model",
    "in_class": "that every output was a member of the class",
    "dimension": "the VC dimension",
    "rademacher": "the empirical Rademacher complexity of the loss class",
    "code_length": "the length in nats of a code for the output",
    "conditional_kl": "the KL divergence from the output to a prior that sees the supersample",
    "bernstein": "the Bernstein constants (B, β)",
    "excess": "the training loss less that of the best member of the class",
    "reference_difference": "the mean squared difference between the output's loss and a reference predictor's",
    "reference_moment": "the mean squared loss of the reference predictors",
}

UNIT_LOSS = ("i.i.d. examples", "loss in [0, 1]")
_OF_MODEL = {"train_risk": "train", "n": "n", "delta": "delta"}
_REFERENCES = {"second_moment": "reference_difference", "reference_moment": "reference_moment"}
_REFERENCE_TERM = " + min over ν of νϑ(ν)V′ + 2 ln(2|G|/δ) / νn"
_CODED = ("train", "code_length")


def _on_model(gap: Callable[..., float], title: str, *sources: str, **more: Any) -> Entry:
    """A bound on one model's gap, which reports add to its training loss."""

    def risk(train_risk: float, **others: Any) -> float:
        return train_risk + gap(**others)

    return partial(Entry, gap, title, sources, subject=GAP, on="model_risk", assumes=UNIT_LOSS, applied=risk)(**more)


_ON_CLASSES = (
    Entry(bounds.vc_cmi, "CMI of a consistent ERM", ("steinke2020", "grunwald2021"), CMI),
    Entry(bounds.bernstein_expected, "Fast rate, in expectation", ("grunwald2021",), EXPECTED_GAP).in_reports(
        "bernstein_expected",
        "gap ≤ min(1, 2β) E[R] + 4 pow(CMI / nη)",
        {"bernstein": "bernstein", "cmi": "cmi", "excess": "excess", "n": "n"},
        assumes=UNIT_LOSS,
    ),
    _on_model(bounds.vc_gap, "VC", "mohri2018", requires=("in_class",), uses=("train", "dimension")).in_reports(
        "vc", "L ≤ Lh + √(2d ln(en/d) / n) + √(ln(1/δ) / 2n)", _OF_MODEL | {"dimension": "dimension"}
    ),
    _on_model(bounds.rademacher_gap, "Rademacher", "mohri2018", uses=("train", "rademacher")).in_reports(
        "rademacher", "L ≤ Lh + 2R̂ + 3√(ln(2/δ) / 2n)", _OF_MODEL | {"complexity": "rademacher"}, requires=("in_class",)
    ),
    _on_model(bounds.unexpected_bernstein, "Un-expected Bernstein", "mhammedi2019", uses=_CODED).in_reports(
        "unexpected_bernstein",
        "L ≤ Lh + min over η in G of ηϑ(η)V + (KL + ln(|G|/δ)) / ηn",
        _OF_MODEL | {"kl": "code_length"},
        # A loss in [0, 1] is at least its square, so the training loss serves as V.
        applied=lambda train_risk, **others: train_risk + bounds.unexpected_bernstein(train_risk, **others),
    ),
    _on_model(bounds.unexpected_bernstein, "Un-expected Bernstein, with references", "mhammedi2019").in_reports(
        "unexpected_bernstein_reference",
        "L ≤ Lh + min over η of ηϑ(η)V + 2(KL + ln(2|G|/δ)) / ηn" + _REFERENCE_TERM,
        _OF_MODEL | {"kl": "code_length"} | _REFERENCES,
        subject=None,
        derived=True,
        uses=_CODED,
    ),
    _on_model(bounds.conditional_bernstein, "Conditional Bernstein, with references", derived=True).in_reports(
        "conditional_bernstein",
        "L ≤ Lh + min over η of ηC(η)V + 2(K + ln(2|G|/δ)) / ηn" + _REFERENCE_TERM,
        _OF_MODEL | {"kl": "conditional_kl"} | _REFERENCES,
        sources=("grunwald2021", "mhammedi2019"),
    ),
    _on_model(bounds.conditional_pac_bayes, "Conditional PAC-Bayes", "hellstrom2020").in_reports(
        "conditional_pac_bayes",
        "L ≤ Lh + √(2(K + ln(2√n/δ)) / (n − 1)) + √(ln(4/δ) / 2n)",
        _OF_MODEL | {"kl": "conditional_kl"},
    ),
    _on_model(bounds.bernstein_probable, "Fast rate, 1 − δ", "grunwald2021").in_reports(
        "bernstein_probable",
        "L ≤ Lh + min(1, 2β)R + 8 pow((K + llog) / nη) + η/(4√n) + 24 ln(1/δ) / (η√n)",
        _OF_MODEL | {"bernstein": "bernstein", "kl": "conditional_kl", "excess": "excess"},
    ),
)

_BANERJEE, _CATONI, _ORACLE = ("banerjee2021",), ("catoni2007",), ("dziugaite2025",)
_SEEGER, _GUESSING = ("seeger2002", "maurer2004"), ("buzaglo2024", *_ORACLE)

_BOUNDED = (
    Entry(bounds.mcallester, "McAllester", ("mcallester1999", "maurer2004"), RISK),
    Entry(bounds.pac_bayes_kl, "PAC-Bayes kl", _SEEGER, RISK, on="model_risk").in_reports(
        "pac_bayes_kl",
        "kl(Lh ‖ L) ≤ (KL + ln(2√n/δ)) / n",
        {"train_risk": "train", "kl": "code_length", "n": "n", "delta": "delta"},
        assumes=UNIT_LOSS,
        uses=_CODED,
    ),
    Entry(bounds.pac_bayes_relaxed, "Relaxed kl", ("mcallester2003",), RISK),
    Entry(bounds.catoni, "Catoni", _CATONI, RISK),
    Entry(bounds.catoni_single_draw, "Catoni, for one draw", _CATONI, RISK),
    Entry(bounds.private_prior, "Private prior", ("dziugaite2018", *_BANERJEE), RISK),
    Entry(bounds.hold_out, "Hold-out", ("langford2005",), RISK),
    Entry(bounds.monte_carlo_risk, "Monte Carlo", ("langford2001",), Subject("training loss", lambda _: 1.0)),
    Entry(bounds.occam_kl, "Occam factor", _BANERJEE, value_of("KL", "nats")),
    Entry(bounds.kl_inverse, "Inverse of the binary kl", ("langford2005",), Subject("p", lambda _: 1.0)),
)
_UNBOUNDED = (
    Entry(bounds.annealed_risk, "Annealed risk", ("zhang2006",), value_of("annealed risk")),
    Entry(bounds.annealed_bound, "Information exponential inequality", ("zhang2006",), Subject("annealed risk")),
    Entry(bounds.risk_from_annealed, "Risk from the annealed risk", _CATONI, RISK),
    Entry(bounds.psi_gap, "General ψ", _BANERJEE, Subject("gap")),
    Entry(bounds.psi_expected_gap, "General ψ, in expectation", _BANERJEE, Subject("expected gap")),
    Entry(bounds.sub_gaussian_gap, "Sub-Gaussian", _BANERJEE, GAP),
    Entry(bounds.sub_gamma_gap, "Sub-gamma", _BANERJEE, Subject("gap")),
    Entry(bounds.sub_gamma_expected_gap, "Sub-gamma, in expectation", _BANERJEE, Subject("expected gap")),
)
_LOG_Z = Subject("ln Z", relation="≥", solvable=False)
_TEACHERS = (
    Entry(bounds.guess_and_check_bound, "Guess and check", ("buzaglo2024",), RISK),
    Entry(bounds.teacher_bound, "Narrow teacher", ("buzaglo2024",), RISK),
    Entry(bounds.teacher_sample_size, "Sample size for a teacher", ("buzaglo2024",), value_of("n")),
    Entry(bounds.gibbs_draw_bound, "One Gibbs draw", (*_CATONI, *_ORACLE), RISK),
    Entry(bounds.gibbs_oracle, "Oracle inequality for a distribution", _ORACLE, RISK, derived=True),
    Entry(bounds.teacher_oracle, "Oracle inequality", _ORACLE, RISK, derived=True),
    Entry(bounds.coded_model, "One coded model", ("langford2005",), RISK),
    Entry(bounds.safe_log_z, "Partition function", _ORACLE, _LOG_Z, derived=True),
)
SECTIONS = {
    "VC classes and fast rates": _ON_CLASSES,
    "PAC-Bayes": _BOUNDED,
    "PAC-Bayes for unbounded losses": _UNBOUNDED,
    "Teachers": _TEACHERS,
}

_IID = "The rows are independent draws from the population on which the model is used."
_FIXED = "chosen without these rows, or from a list that was fixed in advance and whose length is given by tried=."
_ONE_DRAW = f"The features, the prior, the settings and the seed were {_FIXED}"
_certified = partial(Entry, assumes=(_IID,))
# The theorem of each kind of certificate. Its `function` is the one that computes the certificate.
CERTIFIED = {
    "hold_out": _certified(bounds.coded_model, "Hold-out", ("langford2005",)).in_certificates(
        "L ≤ kl⁻¹(Lh, ln(tried/δ)/n), with the loss scaled to [0, 1]",
        f"The model, its preprocessing and the loss were fitted and {_FIXED}",
    ),
    "compression": _certified(bounds.coded_model, "Compression", ("langford2005", "lotfi2022")).in_certificates(
        "L ≤ kl⁻¹(Lh, (bits × ln 2 + ln(tried/δ))/n), with the loss scaled to [0, 1]",
        f"The module that training starts from, its preprocessing and the loss were {_FIXED}",
    ),
    "pac_bayes": _certified(bounds.pac_bayes_kl, "PAC-Bayes", (*_SEEGER, "langford2001")).in_certificates(
        "L ≤ kl⁻¹(kl⁻¹(sampled error, ln(2/δ')/draws), (KL + costs + ln(2√n/δ))/n)",
        f"The module, its preprocessing, the prior's settings and the seed were {_FIXED}",
        "Every prediction uses a fresh draw of the weights.",
    ),
    "coded_model": _certified(bounds.coded_model, "Coded model", ("langford2005", *_ORACLE)).in_certificates(
        "L ≤ kl⁻¹(Lh, (code length + ln(1/δ))/n)", f"The features were {_FIXED}"
    ),
    "guess_and_check": _certified(bounds.guess_and_check_bound, "Guess and check", _GUESSING).in_certificates(
        "L ≤ (ln(1/π(interpolators)) + ln(1/δ))/n", _ONE_DRAW
    ),
    "gibbs_draw": _certified(bounds.gibbs_draw_bound, "One Gibbs draw", (*_CATONI, *_ORACLE)).in_certificates(
        "L ≤ Φ⁻¹_{λ/n}((1 − β/λ) Lh + (−ln Z + ln(1/δ))/λ)", _ONE_DRAW
    ),
}
