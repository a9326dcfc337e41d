"""Turns the arguments of `audit_erm` into a class, a learner and a source of examples."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mitrain.analysis.erm.fitting import ExactERM, FunctionERM, Learner, Pool
from mitrain.arguments import whole
from mitrain.bounds.vc import ANY_BOUNDED_LOSS, CONVEX_SQUARED_LOSS, check_bernstein, label_noise_bernstein
from mitrain.data.adapters import Estimator, as_fit, describe
from mitrain.data.sources import Sampler, Table, as_source
from mitrain.errors import InputError
from mitrain.learners.vc import FiniteClass, Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from mitrain.learners.vc.hypothesis_class import ERM, HypothesisClass, Synthetic, as_labels, as_pair, as_points
from mitrain.notices import Notice
from mitrain.rows import evenly_spaced

FLOAT_BITS = 64
_HALFSPACES = {
    "LinearDiscriminantAnalysis",
    "LinearSVC",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PassiveAggressiveClassifier",
    "Perceptron",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "SGDClassifier",
}
_TREES = {"DecisionTreeClassifier", "ExtraTreeClassifier"}
# Each shifts and stretches every feature, which maps halfspaces to halfspaces and trees to trees.
_SCALERS = {"MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler"}
# A deeper tree can memorize any sample that an audit can afford.
_DEEPEST = 20
# A solver that may take more iterations than this is not trusted to finish on random labels.
_MOST_ITERATIONS = 10**5


class Capacity(NamedTuple):
    """A class that holds every output: at least its VC dimension, and the length of a prefix code for a member."""

    name: str
    dimension: int
    bits: float


def is_classifier(fit: Any) -> bool:
    return isinstance(fit, Estimator) and fit.loss == "zero_one"


def capacity(fit: Any, inputs: Any) -> Capacity | None:
    """None for a model that is not listed here, such as a subclass, which may predict in any way."""
    if not is_classifier(fit) or len(np.shape(inputs)) != 2:
        return None
    steps = [step for _, step in fit.estimator.steps] if _name(fit.estimator) == "Pipeline" else [fit.estimator]
    *scalers, model = steps
    if not all(_name(scaler) in _SCALERS and not getattr(scaler, "clip", False) for scaler in scalers):
        return None
    features = np.shape(inputs)[1]
    scaling = 2 * features * len(scalers) * FLOAT_BITS
    if _name(model) in _HALFSPACES or (_name(model) in ("SVC", "NuSVC") and model.kernel == "linear"):
        return Capacity(f"halfspaces in {features} features", features + 1, scaling + (features + 1) * FLOAT_BITS)
    if _name(model) not in _TREES:
        return None
    leaves = min(model.max_leaf_nodes or 2**_DEEPEST, 2 ** min(model.max_depth or _DEEPEST, _DEEPEST))
    if leaves == 2**_DEEPEST:
        return None
    # A bit for each node's kind, a class for each leaf, and for each split a feature, a threshold and the side of NaN.
    bits = (2 * leaves - 1) + leaves + (leaves - 1) * (math.log2(features) + FLOAT_BITS + 1)
    return Capacity(f"trees of up to {leaves:,} leaves", tree_dimension(leaves, features), scaling + bits)


def tree_dimension(leaves: int, features: int) -> int:
    """At least the VC dimension: m points are shattered only if trees can label them in 2^m ways.

    There are at most 4^splits shapes, 2^leaves classes for the leaves, and 2 × features × m ways for each split.
    """
    splits, size = leaves - 1, leaves
    while (labellings := leaves + splits * (2 + math.log2(2 * features * (size + 1)))) >= size + 1:
        size = math.floor(labellings)
    return size


def _name(estimator: Any) -> str | None:
    return type(estimator).__name__ if type(estimator).__module__.startswith("sklearn.") else None


DEFAULT_N = 100
PROBE_POINTS = 1000
# Synthetic data are drawn into memory, and every fit returns a number or two for each feature or interval.
MOST_SYNTHETIC_WIDTH, MOST_SYNTHETIC_CELLS = 20_000, 10**8
ON_A_LINE: dict[str, HypothesisClass] = {"thresholds": Thresholds(), "intervals": Intervals()}
IN_ANY_FEATURES: dict[str, Any] = {"stumps": Stumps, "rectangles": Rectangles, "halfspaces": Halfspaces}


@dataclass(frozen=True)
class Examples:
    source: Table | Sampler
    binary: bool

    @property
    def available(self) -> float:
        return self.source.size if isinstance(self.source, Table) else math.inf

    @property
    def synthetic(self) -> Synthetic | None:
        function = getattr(self.source, "function", None)
        return function if isinstance(function, Synthetic) else None

    def draw(self, size: int, rng: np.random.Generator) -> Pool:
        """Fresh examples, or distinct rows of a table."""
        if isinstance(self.source, Table):
            return self._pool(self.source.take(rng.choice(self.source.size, size, replace=False)))
        return self._pool(self.source.draw(size, rng).data)

    def preview(self) -> Pool:
        """A whole table or a fixed draw, so that bad data are refused before any fit."""
        return self._pool((self.source if isinstance(self.source, Table) else self.source.preview(PROBE_POINTS)).data)

    def _pool(self, data: Any) -> Pool:
        inputs, labels = as_pair(data)
        y = as_labels(labels, len(labels), binary=self.binary)
        return Pool(inputs, y.astype(np.int64) if self.binary else y)

    def __str__(self) -> str:
        return f"synthetic, with label noise {self.synthetic.noise:g}" if self.synthetic else str(self.source)


@dataclass(frozen=True)
class Problem:
    """What is audited.

    Attributes:
        hypothesis_class: None for a class that a user's function defines.
        reference: An ERM on the class, which may be the learner itself.
        dimension: None where the members are real-valued, or a user did not state it.
        random_labels: Whether the learner and the reference may be fitted to random labels.
        capacity: What is known of the class of a scikit-learn model.
    """

    hypothesis_class: HypothesisClass | None
    dimension: int | None
    learner: Learner
    reference: Learner
    examples: Examples
    n: int
    random_labels: bool
    capacity: Capacity | None

    @property
    def tie_break(self) -> str | None:
        return self.learner.erm.tie_break if isinstance(self.learner, ExactERM) else None

    @property
    def solvable(self) -> bool:
        """Whether the reference can solve samples of this size whatever their labels."""
        return self.hypothesis_class is None or self.n <= self.hypothesis_class._noisy_limit


def make_problem(
    hypothesis_class: Any, data: Any, *, erm: Any, n: Any, noise: Any, dimension: Any, random_labels: Any
) -> Problem:
    if isinstance(hypothesis_class, ERM):
        if erm is not None:
            raise InputError(Notice("two_erms", hypothesis_class=hypothesis_class))
        hypothesis_class, erm = hypothesis_class.hypothesis_class, hypothesis_class
    if data is not None and noise != 0:
        raise InputError(f"noise is {noise!r}, but it flips only synthetic labels. Leave out either noise or the data.")
    source = None if data is None else as_source(data, None)
    kind = _known_class(hypothesis_class, source)
    own = as_fit(hypothesis_class) if kind is None else None
    if kind is None:
        if source is None:
            raise InputError(Notice("no_synthetic_data", learner=describe(hypothesis_class)))
        dimension = None if dimension is None else whole("dimension", dimension, least=0)
    elif dimension is not None:
        raise InputError(f"dimension is {dimension!r}, but {kind} knows its own. State one only for a function.")
    else:
        if source is None:
            _check_synthetic_size(kind, DEFAULT_N if n is None else whole("n", n))
        dimension, source = kind.dimension if kind._binary else None, source or Sampler(kind.synthetic(noise=noise))

    examples = Examples(source, binary=dimension is not None or is_classifier(own))
    preview = examples.preview()
    known = capacity(own, preview.inputs)
    dimension = known.dimension if known and dimension is None else dimension
    if kind is not None:
        kind._points(preview.inputs)
    n = int(min(DEFAULT_N, max(1, examples.available / 2))) if n is None else whole("n", n)
    if 2 * n > examples.available:
        raise InputError(
            f"n = {n} needs 2n = {2 * n} distinct rows for a supersample, but the data has {examples.available}. "
            "Lower n, or bring more rows."
        )
    if isinstance(erm, str):
        if kind is None:
            raise InputError(f"erm is {erm!r}, but a function breaks its own ties. Leave erm out, or pass a function.")
        erm = kind.erm(erm)

    def as_learner(given: Any) -> Learner:
        if isinstance(given, ERM) and given.hypothesis_class == kind:
            return ExactERM(given)
        return FunctionERM(as_fit(given), kind, examples.binary, evenly_spaced(preview.inputs, PROBE_POINTS))

    learner = reference = as_learner(hypothesis_class if kind is None else kind.erm())
    if erm is not None and not (kind and isinstance(erm, ERM) and erm == kind.erm()):
        learner = as_learner(erm)
    if kind is not None and isinstance(learner, ExactERM) and examples.synthetic and examples.synthetic.noise:
        kind._check_noisy_size(n)
    if random_labels is None:
        random_labels = not (may_never_finish(learner) or may_never_finish(reference))
    elif not isinstance(random_labels, bool | np.bool_):
        raise InputError(f"random_labels is {random_labels!r}, but it must be True, False or None.")
    return Problem(kind, dimension, learner, reference, examples, n, bool(random_labels), known)


def known_facts(problem: Problem, *, bernstein: Any, exact: Any) -> dict[str, Any]:
    """Return the fields of `ERMFacts` that follow from the problem and from what the user states."""
    kind, size, synthetic = problem.hypothesis_class, problem.capacity, problem.examples.synthetic
    own_reference, rule = problem.learner is problem.reference, problem.tie_break
    log_outputs, bits, continuous = None, math.ceil(size.bits) if size and own_reference else 0, False
    if kind is not None and rule is not None:
        bits = 0 if rule == "leaky" else FLOAT_BITS * len(kind._target)
        log_outputs = None if kind.erm(rule).hides_sample else kind._log_outputs(2 * problem.n, rule)
        continuous = rule != "random" and kind._is_continuous(rule)
    constants, origin, beyond_class = _bernstein(bernstein, kind, problem.examples)
    return {
        "name": size.name if size else str(kind or f"the outputs of {problem.reference}"),
        "dimension": problem.dimension,
        "dimension_derived": kind is not None or (size is not None and size.dimension == problem.dimension),
        "random_labels": problem.random_labels,
        "members": len(kind.predictions) if isinstance(kind, FiniteClass) else None,
        "own_class": kind is None,
        "own_reference": own_reference,
        "solvable": problem.solvable,
        "heuristic": _is_heuristic(exact, problem.reference),
        "tie_break": rule,
        "log_outputs": log_outputs,
        "output_bits": bits,
        "infinite_information": bool(continuous and synthetic and synthetic.hypothesis_class._infinite),
        "bernstein": constants,
        "bernstein_origin": origin,
        "bernstein_beyond_class": beyond_class,
    }


def may_never_finish(learner: Learner) -> bool:
    """Whether this is an estimator without a known limit on its iterations, such as a hard-margin SVM."""
    if not (isinstance(learner, FunctionERM) and isinstance(learner.function, Estimator)):
        return False
    settings = learner.function.estimator.get_params()
    parts = [learner.function.estimator, *(part for part in settings.values() if hasattr(part, "fit"))]
    return not all(_name(part) and 0 <= (getattr(part, "max_iter", 0) or 0) <= _MOST_ITERATIONS for part in parts)


def _is_heuristic(exact: Any, reference: Learner) -> bool:
    if exact is None:
        return isinstance(reference, FunctionERM) and isinstance(reference.function, Estimator)
    if not isinstance(exact, bool | np.bool_) or isinstance(reference, ExactERM):
        raise InputError(
            f"exact is {exact!r}, but it says with True or False whether the function that defines your own class "
            "always finds the least training loss. Leave it out for a class of mitrain's."
        )
    return not exact


def _check_synthetic_size(kind: HypothesisClass, n: int) -> None:
    width = max(kind.features, getattr(kind, "k", 1))
    # At width 1 the limit on the masks comes first, and gives better advice.
    if width > max(1, min(MOST_SYNTHETIC_WIDTH, MOST_SYNTHETIC_CELLS / (2 * n))):
        raise InputError(
            f"{kind} at n = {n:,} is too large. On synthetic data the limits are {MOST_SYNTHETIC_WIDTH:,} features or "
            f"intervals, and {MOST_SYNTHETIC_CELLS:,} for their number times 2n. Lower one of them."
        )


def _known_class(given: Any, source: Table | Sampler | None) -> HypothesisClass | None:
    if isinstance(given, type) and issubclass(given, HypothesisClass):
        raise InputError(f"{given.__name__} was passed without its parentheses. Pass an instance: {given.__name__}().")
    if not isinstance(given, str):
        return given if isinstance(given, HypothesisClass) else None
    if given not in (names := [*ON_A_LINE, *IN_ANY_FEATURES]):
        raise InputError(
            f"There is no class called {given!r}. Choose one of {', '.join(names)}, or pass a class from "
            "mitrain.learners.vc, or a function fit(sample, rng)."
        )
    features = 2 if source is None else as_points(Examples(source, binary=True).preview().inputs).shape[1]
    return ON_A_LINE.get(given) or IN_ANY_FEATURES[given](features)


def _bernstein(stated: Any, kind: HypothesisClass | None, examples: Examples) -> tuple[tuple[float, float], str, bool]:
    """Return the constants (B, β), how they are known, and whether they hold outside the class too."""
    if isinstance(stated, str):
        if stated != "convex":
            raise InputError(f"bernstein is {stated!r}. Pass a pair (B, beta), or 'convex' if the class is convex.")
        if kind is not None or examples.binary:
            raise InputError(
                "bernstein='convex' needs a class that holds every average of its members, which no class of "
                "classifiers and no finite class does. Leave it out, or state a pair (B, beta)."
            )
        return CONVEX_SQUARED_LOSS, "from squared loss on a class that is stated to be convex", False
    if stated is not None:
        return check_bernstein(stated), "as stated", False
    synthetic = examples.synthetic
    if synthetic and synthetic.hypothesis_class == kind:
        if examples.binary:
            return label_noise_bernstein(synthetic.noise), "from the label noise", True
        if isinstance(kind, FiniteClass) and math.isfinite(scale := _enumerated_scale(kind, synthetic)):
            return (scale, 1.0), "from the class and the synthetic distribution", False
    return ANY_BOUNDED_LOSS, "which always holds; state bernstein=(B, beta) for a fast rate", True


def _enumerated_scale(kind: FiniteClass, synthetic: Synthetic) -> float:
    """The least B ≥ 1 that goes with β = 1, over every point and both labels. Infinite if two tie for best."""
    rate = synthetic.positive_rate(np.arange(kind.predictions.shape[1], dtype=float)[:, None])
    chances = np.concatenate([1 - rate, rate]) / len(rate)
    losses = np.hstack([kind.predictions**2, (1 - kind.predictions) ** 2])
    excess = losses - losses[np.argmin(losses @ chances)]
    second, first = excess**2 @ chances, np.maximum(excess @ chances, 0)
    with np.errstate(divide="ignore"):
        return float(np.max(second[second > 0] / first[second > 0], initial=1.0))
