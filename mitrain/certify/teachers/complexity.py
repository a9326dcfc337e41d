"""How the size C(ε) of the smallest teacher with excess risk ε grows, and what follows (Dziugaite and Roy 2025)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import fdtri

from mitrain.arguments import check_confidence, whole
from mitrain.bounds.teachers import teacher_oracle
from mitrain.certify.teachers.fitting import DistinctRows, train
from mitrain.certify.teachers.network import QuantizedNetwork
from mitrain.certify.teachers.prior import QuantizedPrior, check_type, finite, generator, labelled_rows
from mitrain.document import Curve, Curves, Document, Table
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, finite_or_none
from mitrain.estimators.intervals import binomial_limits, student_quantile
from mitrain.notices import Notice
from mitrain.render.result import Result

GrowthLaw = Literal["power", "polylog", "exponential"]
SHAPES: dict[GrowthLaw, str] = {"power": "ε^(−p)", "polylog": "polylog(1/ε)", "exponential": "exp(poly(1/ε))"}
MIN_POINTS = 3
# The k of the rate n^(−1/(p + k)), by whether the Bayes error is zero.
_RATE_OFFSET = {True: 1, False: 2}
# Training uses the capacity of different sizes unequally well, which biases the slope without adding scatter.
# On problems of known p, this bias changed the estimate of p by up to about this factor.
TRAINING_BIAS = 1.25


@dataclass(frozen=True)
class ComputeSplit:
    """A model size m and a number of rows n, with the oracle bound there. `extrapolated`: m exceeds every teacher."""

    size: int
    n: int
    risk_bound: float
    extrapolated: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Growth(Result):
    """A law fitted to teachers' sizes and excess risks. Trained teachers give only upper estimates of C.

    Attributes:
        family: `power`, unless another law fits significantly better.
        p: The exponent of the power law, whichever family was chosen. Its interval is Student's, widened by a factor
            of 1.25 each way for imperfect training. Too few rows or a wrong Bayes error can move p further.
        misfits: Each family's root-mean-square residual in ln ε.
        intercept, slope: The chosen family's line: ln ε against ln m, ln ln(1/ε) against ln m, or ln ε against ln ln m.
    """

    family: GrowthLaw
    p: Estimate
    misfits: Mapping[GrowthLaw, float]
    intercept: float
    slope: float
    sizes: tuple[float, ...]
    bayes_error: float
    levels: int

    @property
    def rate(self) -> float:
        """The a for which a Gibbs draw's excess risk is O(n^(−a)), up to logarithms."""
        p = {"power": self.p.value, "polylog": 0, "exponential": math.inf}[self.family]
        return 1 / (p + _RATE_OFFSET[self.bayes_error == 0])

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What limits the use of this fit."""
        if self.family != "power" or self.p.high <= 3 * self.p.low:
            return ()
        return (Notice("rough_growth"),)

    def excess_risk(self, size: float) -> float:
        """The fitted excess risk of the best teacher with `size` parameters."""
        if not 2 <= size < math.inf:
            raise InputError(f"size is {size}, but it must be a number of parameters of at least 2.")
        return math.exp(min(0.0, _log_excess(self.family, self.intercept, self.slope, np.array([size], float))[0]))

    def compute_optimal(self, budget: float, *, delta: float = 0.05) -> ComputeSplit:
        """The m and n with m·n ≤ budget at which the oracle bound, on the fitted law, is least. It is a forecast."""
        if not min(self.sizes) <= budget <= 1e30:
            raise InputError(
                f"budget is {budget}, but it counts parameters × rows and must lie between the smallest teacher's "
                f"size, {min(self.sizes):g}, and 1e30."
            )

        def split(size: int) -> ComputeSplit:
            risk, n = min(1.0, self.bayes_error + self.excess_risk(size)), int(budget // size)
            bound = teacher_oracle(risk, size=size, levels=self.levels, n=n, delta=delta, rate=None)
            return ComputeSplit(size, n, bound, size > max(self.sizes))

        low = min(self.sizes)
        # Past m = n the bound is at least ½.
        high = max(low, math.sqrt(budget))
        for _ in range(3):
            best = min((split(int(m)) for m in np.geomspace(low, high, 25).clip(low, high)), key=lambda s: s.risk_bound)
            step = (high / low) ** (1 / 24)
            low, high = max(low, best.size / step), min(high, best.size * step)
        return best

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""
        lists = {"sizes": list(self.sizes), "warnings": list(self.warnings)}
        return {"format": 1, **asdict(self), **lists, "p": self.p.to_dict(), "rate": self.rate}

    def _document(self) -> Document:
        law = f"ε^(−{self.p.value:.3g})" if self.family == "power" else SHAPES[self.family]
        rate = "a power of 1/ln n" if self.family == "exponential" else f"n^(−{self.rate:.3g})"
        splits = [self.compute_optimal(max(self.sizes) ** 2 * factor) for factor in (1e1, 1e3, 1e5)]
        rows = [(float(s.size * s.n), s.size, s.n, s.risk_bound, "yes" if s.extrapolated else "no") for s in splits]
        return Document(
            title="Data complexity",
            conclusion=f"From size {min(self.sizes):,.0f} to {max(self.sizes):,.0f}, these teachers fit a C(ε) of "
            f"order {law}. If that law goes on, a Gibbs draw's excess risk is at most of order {rate}.",
            facts=[("p of the power law", self.p), ("Bayes error, as given", self.bayes_error)],
            tables=[
                Table("Laws", ("C(ε)", "misfit in ln ε"), [(SHAPES[f], misfit) for f, misfit in self.misfits.items()]),
                Table("Compute-optimal splits", ("m·n", "size m", "rows n", "forecast bound", "extrapolated"), rows),
            ],
            warnings=self.warnings,
            notes=[Notice("teachers_no_bound"), Notice("growth_interval", factor=TRAINING_BIAS)],
        )


def fit_growth(
    sizes: ArrayLike, excess_risks: ArrayLike, *, bayes_error: float = 0.0, levels: int = 16, confidence: float = 0.95
) -> Growth:
    """Fit C(ε) to teachers with `sizes` parameters on `levels` values, whose risks exceed `bayes_error` as given."""
    _check_bayes_error(bayes_error)
    levels = whole("levels", levels, least=2)
    m, excess = _checked_curve("sizes", sizes, excess_risks)
    intercept, slope, margin = _regress(np.log(m), np.log(excess), confidence)
    if slope > -1e-9:
        raise InputError("The excess risk does not fall as the teachers grow, so no law fits. Use more rows or steps.")
    lines: dict[GrowthLaw, tuple[float, float]] = {
        "power": (intercept, slope),
        "polylog": _regress(np.log(m), np.log(-np.log(excess)), confidence)[:2],
        "exponential": _regress(np.log(np.log(m)), np.log(excess), confidence)[:2],
    }
    misfits = {
        family: math.sqrt(np.mean((_log_excess(family, *line, m) - np.log(excess)) ** 2))
        for family, line in lines.items()
    }
    # Over a few octaves the three laws look alike, so the power law yields only to a clearly better one.
    family = min(misfits, key=misfits.__getitem__)
    if misfits["power"] ** 2 <= fdtri(len(m) - 2, len(m) - 2, confidence) * misfits[family] ** 2:
        family = "power"
    low = -1 / (slope - margin) / TRAINING_BIAS
    high = -1 / (slope + margin) * TRAINING_BIAS if slope + margin < 0 else math.inf
    return Growth(
        family=family,
        p=Estimate(-1 / slope, low, high, "estimate", method="least squares of ln ε on ln m, widened for training"),
        misfits=misfits,
        intercept=lines[family][0],
        slope=lines[family][1],
        sizes=tuple(m.tolist()),
        bayes_error=float(bayes_error),
        levels=levels,
    )


def _check_bayes_error(bayes_error: float) -> None:
    if not 0 <= bayes_error < 1:
        raise InputError(f"bayes_error is {bayes_error}, but it must be the least possible error, in [0, 1).")


def _checked_curve(name: str, sizes: ArrayLike, excess_risks: ArrayLike) -> tuple[Floats, Floats]:
    x, excess = finite(name, sizes), finite("excess_risks", excess_risks)
    if x.ndim != 1 or x.shape != excess.shape or len(np.unique(x)) < MIN_POINTS or x.min() < 2:
        raise InputError(
            f"{name} has shape {x.shape} and excess_risks {excess.shape}. Give two lists of one length, with "
            f"{MIN_POINTS} or more different values of {name}, each at least 2."
        )
    if not ((excess > 0) & (excess < 1)).all():
        raise InputError(
            f"excess_risks run from {excess.min():g} to {excess.max():g}, but each must lie strictly between 0 and 1. "
            "Give fractions, and leave out points that reach the Bayes error."
        )
    return x, excess


def _regress(x: Floats, y: Floats, confidence: float) -> tuple[float, float, float]:
    """The least-squares intercept and slope, and the half-width of Student's interval for the slope."""
    check_confidence(confidence)
    slope, intercept = np.polyfit(x, y, 1)
    variance = np.sum((y - intercept - slope * x) ** 2) / (len(x) - 2) / np.sum((x - x.mean()) ** 2)
    return float(intercept), float(slope), float(student_quantile(len(x) - 2, confidence) * math.sqrt(variance))


def _log_excess(family: GrowthLaw, intercept: float, slope: float, sizes: Floats) -> Floats:
    line = intercept + slope * np.log(np.log(sizes) if family == "exponential" else sizes)
    return np.asarray(-np.exp(np.minimum(line, 100)) if family == "polylog" else line)


@dataclass(frozen=True, kw_only=True, repr=False)
class CurveEvidence(Result):
    """What a learning curve says against each growth of C(ε).

    Attributes:
        rate: The a of the fitted curve n^(−a).
        against_p_below: The curve is evidence against C = O(ε^(−p)) for every smaller p, and, unless this is 0,
            against polylog(1/ε). It uses the fast end of the rate's interval, and is infinite for a flat curve.
    """

    rate: Estimate
    against_p_below: float
    zero_bayes_error: bool

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON. `against_p_below` is null when the curve is evidence against every power."""
        return {
            "format": 1,
            "rate": self.rate.to_dict(),
            "against_p_below": finite_or_none(self.against_p_below),
            "zero_bayes_error": self.zero_bayes_error,
        }

    def _document(self) -> Document:
        powers = "every p" if self.against_p_below == math.inf else f"p below {self.against_p_below:.3g}"
        return Document(
            title="Evidence from a learning curve",
            conclusion=f"The curve is evidence against C(ε) = polylog(1/ε), and against C(ε) = O(ε^(−p)) for {powers}."
            if self.against_p_below
            else "The curve may be as fast as the best guaranteed rate, so it is evidence against no growth of C(ε).",
            facts=[
                ("Fitted a in n^(−a)", self.rate),
                ("Guaranteed a", f"1/(p + {_RATE_OFFSET[self.zero_bayes_error]})"),
            ],
            notes=[Notice("curve_assumptions")],
        )


def curve_evidence(
    n: ArrayLike, excess_risks: ArrayLike, *, zero_bayes_error: bool = False, confidence: float = 0.95
) -> CurveEvidence:
    """Say which growths of C(ε) would guarantee a faster curve than the excess risks measured at sample sizes `n`.

    C = O(ε^(−p)) guarantees n^(−1/(p + 2)), or n^(−1/(p + 1)) if the Bayes error is known to be zero.
    """
    sizes, excess = _checked_curve("n", n, excess_risks)
    _, slope, margin = _regress(np.log(sizes), np.log(excess), confidence)
    rate = Estimate(-slope, -slope - margin, -slope + margin, "estimate", method="least squares of ln ε on ln n")
    # Rounding is kept from turning a curve exactly at a rate into evidence against it.
    p = max(0.0, round(1 / rate.high - _RATE_OFFSET[bool(zero_bayes_error)], 9)) if rate.high > 1e-9 else math.inf
    return CurveEvidence(rate=rate, against_p_below=p, zero_bayes_error=bool(zero_bayes_error))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DataComplexity(Result):
    """Quantized teachers from small to large, and the law that their errors follow.

    Attributes:
        test_errors: Errors on the held-out rows, with Clopper-Pearson intervals.
        growth: The fitted law; None, with a warning, when the errors do not fall over three sizes.
    """

    teachers: tuple[QuantizedNetwork, ...]
    train_errors: tuple[float, ...]
    test_errors: tuple[Estimate, ...]
    bayes_error: float
    growth: Growth | None
    warnings: tuple[Notice, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each teacher's weights, biases and scales."""
        return tuple(teacher.prior.size for teacher in self.teachers)

    def size_for(self, excess_risk: float) -> int | None:
        """An upper estimate of C(ε): the smallest teacher that reached this excess risk, or None if none did."""
        pairs = zip(self.sizes, self.test_errors, strict=True)
        return next((size for size, error in pairs if error.value <= self.bayes_error + excess_risk), None)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, without the teachers' parameters."""
        return {
            "format": 1,
            "hidden": [list(teacher.prior.hidden) for teacher in self.teachers],
            "sizes": list(self.sizes),
            "train_errors": list(self.train_errors),
            "test_errors": [error.to_dict() for error in self.test_errors],
            "bayes_error": self.bayes_error,
            "growth": self.growth.to_dict() if self.growth else None,
            "warnings": list(self.warnings),
        }

    def _document(self) -> Document:
        shapes = ["-".join(map(str, teacher.prior.widths)) for teacher in self.teachers]
        rows = list(zip(shapes, self.sizes, self.train_errors, self.test_errors, strict=True))
        table = Table("Teachers", ("shape", "size m", "training error", "held-out error"), rows)
        curves = [Curve("held-out", self.sizes, self.test_errors), Curve("training", self.sizes, self.train_errors)]
        law = Document(title="Data complexity", conclusion="No growth could be fitted to these teachers.")
        if self.growth:
            law = self.growth._document()
            fitted = [self.bayes_error + self.growth.excess_risk(size) for size in self.sizes]
            curves.append(Curve("fitted law", self.sizes, fitted, baseline=True))
        log_y = min(self.train_errors) > 0 and min(error.value for error in self.test_errors) > 0
        chart = Curves(title="Teachers", x_axis="size m", y_axis="error", curves=curves, log_x=True, log_y=log_y)
        return replace(law, tables=[table, *law.tables], warnings=(*self.warnings, *law.warnings), charts=[chart])


def data_complexity(
    data: tuple[Any, Any],
    *,
    hidden: Iterable[tuple[int, ...]] = ((2,), (4,), (8,), (16,), (32,), (64,)),
    levels: int = 16,
    bayes_error: float = 0.0,
    held_out: float = 0.25,
    steps: int = 4000,
    restarts: int = 3,
    confidence: float = 0.95,
    seed: int = 0,
) -> DataComplexity:
    """Train a quantized teacher for each shape in `hidden`, measure it on held-out rows, and fit the growth of C(ε).

    Args:
        bayes_error: The least error that any classifier can reach. Too small a value makes C seem to grow faster.
        held_out: The fraction of the rows that no teacher trains on.
        levels, steps, restarts: As in `fit_teacher`.
    """
    check_type("hidden", hidden, Iterable, "a list of shapes, such as [(2,), (8,), (32,)]")
    _check_bayes_error(bayes_error)
    check_confidence(confidence)
    features, labels = labelled_rows(data)
    if not 0 < held_out < 1 or not 0 < (kept := round(held_out * len(labels))) < len(labels):
        raise InputError(f"held_out is {held_out}, but it must be a fraction that splits the {len(labels)} rows.")
    inputs, classes, rng = features.shape[1], max(2, labels.max() + 1), generator(seed)
    shapes = dict.fromkeys(QuantizedPrior(inputs=inputs, hidden=h, classes=classes, levels=levels) for h in hidden)
    priors = sorted(shapes, key=lambda prior: prior.size)
    if len({prior.size for prior in priors}) < MIN_POINTS:
        raise InputError(f"hidden must give {MIN_POINTS} or more sizes to fit a law to, such as [(2,), (8,), (32,)].")
    testing, training = np.split(rng.permutation(len(labels)), [kept])
    seen, unseen = (DistinctRows(features[part], labels[part]) for part in (training, testing))
    # Size is counted in parameters here, not in bits, so the code has no price.
    fits = ([train(prior, seen, 0.0, steps, rng) for _ in range(whole("restarts", restarts))] for prior in priors)
    teachers = tuple(min(networks, key=seen.mistakes) for networks in fits)
    train_errors = tuple(seen.mistakes(teacher) / len(training) for teacher in teachers)
    test_errors = tuple(_binomial(unseen.mistakes(teacher), kept, confidence) for teacher in teachers)

    sizes = np.array([prior.size for prior in priors])
    excess = np.array([error.value for error in test_errors]) - bayes_error
    best, warnings = int(excess.argmin()), []
    used = (sizes <= sizes[best]) & (excess > 0) & (excess < 1)
    if sizes[best] < sizes[-1]:
        warnings.append(Notice("larger_teachers_no_better", size=sizes[best]))
    if excess[best] <= 0:
        warnings.append(Notice("bayes_error_reached"))
    elif train_errors[best] - bayes_error < excess[best] / 2:
        warnings.append(Notice("teacher_overfits"))
    try:
        growth = fit_growth(sizes[used], excess[used], bayes_error=bayes_error, levels=levels, confidence=confidence)
    except InputError:
        growth = None
        warnings.append(Notice("excess_risk_flat"))
    return DataComplexity(
        teachers=teachers,
        train_errors=train_errors,
        test_errors=test_errors,
        bayes_error=float(bayes_error),
        growth=growth,
        warnings=tuple(warnings),
    )


def _binomial(count: int, n: int, confidence: float) -> Estimate:
    low, high = map(float, binomial_limits(count, n - count, (1 - confidence) / 2))
    return Estimate(count / n, low, high, "estimate", method="Clopper-Pearson")
