"""Chooses a full search, the Gaussian closed form or learnt summaries, and decides when the result is only `lower`.

The density ratio p(x, y)/p(x)p(y) expands in pairs of functions f(x) g(y), which are the canonical variates of all
functions of x against all functions of y (Lancaster 1958). Together the f are sufficient. They are sought within the
dictionary of `features`, and by data processing whatever is found holds at most the information of x.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy
from numpy.polynomial.hermite_e import hermevander
from scipy.special import ndtri

from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, Kind
from mitrain.estimators.columns import Labels, labelled, normal_scores, residuals, standardized
from mitrain.estimators.counting import CONSTANT
from mitrain.estimators.dependence import MOST_COLUMNS, MOST_DRAWS, Features, features, predicts, t_statistics
from mitrain.estimators.knn.coordinates import place, sides_with_detail, without_trend
from mitrain.estimators.knn.search import KsgResult, checked_ksg, plain_ksg
from mitrain.estimators.knn.variables import FEW_VALUES, Variable, canonical_sides, share_values
from mitrain.estimators.normal import closed_form
from mitrain.notices import Notice


def principal(matrix: Floats, count: int) -> Floats:
    """At most `count` principal components of varying columns, uncorrelated and at unit variance."""
    standard = standardized(matrix)
    if min(standard.shape) > 4 * (count + 8):
        # One step of randomized subspace iteration. Any projection is valid, so an approximate one will do.
        sketch = standard @ np.random.default_rng(0).standard_normal((standard.shape[1], count + 8))
        standard = standard @ np.linalg.qr(standard.T @ sketch)[0]
    if standard.shape[1] > len(standard):
        standard = np.linalg.qr(standard.T).R.T
    spread, axes = scipy.linalg.eigh(standard.T @ standard / len(standard))
    leading = np.flatnonzero(spread > 1e-10 * spread[-1])[::-1][:count]
    return np.asarray(standard @ (axes[:, leading] / np.sqrt(spread[leading])))


# Neighbours resolve three columns a side. This is the degree of the polynomials in one, two and three summaries.
DEGREES = (10, 7, 5)
# Fitting a function costs a summary about 1/(2·draws) nats, so this keeps the cost near 0.025.
DRAWS_PER_FUNCTION = 20
# Keeps a blend of nearly equal functions, which is mostly noise, from being scaled up.
RIDGE = 1e-3
# Alternations with normal scores. More change little.
ROUNDS = 3
# A false alarm only turns an estimate into a lower bound.
FALSE_ALARM = 1e-3
# No fitted summary is perfect. A correlation this weak leaves 0.005 nats, which the interval allows for.
TOLERATED = 0.1


def screened_features(own: Features, other: Features, rows: Labels) -> Floats:
    """Return, as columns, the linear features and those that correlate significantly with `other` on `rows`."""
    width, strength = own.width, np.abs(t_statistics(own.on(rows).rich, other.plain[:, rows])).max(axis=1)
    passes = strength > -ndtri(0.5 / (len(own.rich) * len(other.plain)))  # One passes by chance.
    passes[:width] = True
    room = max(len(rows) // DRAWS_PER_FUNCTION, min(width, len(rows) // 4))
    strength[:width] = np.inf if width <= room else strength[:width]
    chosen = np.flatnonzero(passes)
    return own.rich[chosen[np.argsort(-strength[chosen], kind="stable")[:room]]].T.astype(np.float64)


def summarize(own: Floats, other: Floats, most: int, rows: Labels) -> Floats:
    """Up to `most` blends of the functions in `own`, fitted on these rows and evaluated on all.

    Each is the leading canonical variate after polynomials of the earlier ones are regressed out, so none repeats.
    """
    target = _whitened(other[rows])[0]
    # The largest canonical correlation of unrelated variables (Wachter 1980), with room for its own noise.
    by_chance = (math.sqrt(own.shape[1]) + math.sqrt(other.shape[1]) + 2) / math.sqrt(len(rows))
    found, left = own[:, :0], own
    while found.shape[1] < min(most, len(DEGREES)):
        if found.size:
            left = residuals(own, _polynomials(found))
        source, root = _whitened(left[rows])
        blends, correlations, _ = np.linalg.svd(source.T @ target / len(rows), full_matrices=False)
        if found.size and correlations[0] < by_chance:
            break
        blend = blends[:, :1]
        for _ in range(ROUNDS):
            # The most correlated pair can be flat but for its tails, and then noise blurs the order of all other draws.
            # Regressing on normal scores in turn weighs the whole range (Painsky and Tishby 2017).
            answer = target @ (target.T @ normal_scores(source @ blend))
            blend = source.T @ normal_scores(answer) / len(rows)
        found = np.hstack([found, left @ (root @ blend)])
    return found


def sufficient(summaries: Floats, own: Features, other: Features) -> bool:
    """Whether the variable seems to say no more about the other than its summaries do."""
    functions = _centred(np.vstack([other.plain, own.plain]).T.astype(np.float64))
    left = residuals(functions, _polynomials(summaries)).T.astype(np.float32)
    count = len(other.plain)
    tests = (own, left[:count]), (other, left[count:])
    return not any(predicts(side, targets, FALSE_ALARM, TOLERATED) for side, targets in tests)


def _centred(functions: Floats) -> Floats:
    return np.asarray(functions - functions.mean(axis=0))


def _whitened(functions: Floats) -> tuple[Floats, Floats]:
    """The functions, centred and made nearly uncorrelated, and the matrix that does so."""
    centred = _centred(functions)
    spread, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    root = axes / np.sqrt(np.maximum(spread, 0) + RIDGE) @ axes.T
    return centred @ root, root


def _polynomials(summaries: Floats) -> Floats:
    """Centred products of Hermite polynomials in the summaries' normal scores."""
    size, count = summaries.shape
    degree = DEGREES[count - 1]
    while degree > 1 and math.comb(degree + count, count) > size / DRAWS_PER_FUNCTION:
        degree -= 1
    norms = np.sqrt([math.factorial(power) for power in range(degree + 1)])
    single = [(hermevander(column, degree) / norms).T for column in normal_scores(summaries).T]
    powers = [each for each in itertools.product(range(degree + 1), repeat=count) if 0 < sum(each) <= degree]
    basis = np.array([math.prod(table[power] for table, power in zip(single, each, strict=True)) for each in powers]).T
    return _centred(basis)


# Up to this many columns of numbers, the checks on a search hold with a few hundred draws.
NARROW = 6
# Above this many columns a search in the full space is slow, and sees next to nothing.
SEARCHABLE = 16
# With fewer draws than these, in all and for each column, finding no further dependence says too little.
LEAST_DRAWS_TO_VOUCH = 5000
DRAWS_PER_COLUMN = 100
# Each half must hold enough draws to fit a summary and to search it.
LEAST_DRAWS_PER_NEIGHBOUR = 32
# Allowances for dependence that the tests miss. A correlation at their threshold of six standard errors, in half the
# draws, holds 6²/draws nats. Dependence outside the feature dictionary was this share of the value on smooth problems.
UNSEEN_PER_DRAW = 36
UNSEEN_SHARE = 0.1
# Fewer draws than this, or than six for each neighbour, leave no room for a second search.
LEAST_DRAWS = 30
# Past this share of draws with rare labels, those are the likeliest cause of a `lower` result.
MANY_STRAYS = 0.01


def by_neighbours(
    x: Variable, ys: Sequence[Variable], given: Variable, k: int, adapt: bool, confidence: float | None
) -> Estimate:
    """The mean over ys of I(x; y | given), with its terms in `per_example`."""
    if adapt:
        x, given, *ys = (side.without_redundant() for side in (x, given, *ys))
    if adapt and given.width:
        x, *ys = without_trend([x, *ys], given)
        if not (x.width and ys[0].width):
            return replace(CONSTANT, method="the condition determines a variable", per_example=np.zeros(1))
    size, dimensions = len(x), x.numbers.shape[1] + max(y.numbers.shape[1] for y in ys) + given.numbers.shape[1]
    # Above NARROW columns, a full search needs enough draws for a ball to span only a third of each column.
    wide = dimensions > NARROW and size < 3 ** min(dimensions + 1, 40)
    if adapt and wide and given.numbers.size and size > MOST_DRAWS:
        # Such a search takes time N², and its bias, which falls as N^(−1/dimensions), would hardly gain from more.
        rows = np.sort(np.random.default_rng(0).permutation(size)[:MOST_DRAWS])
        fewer = [side.subset(rows) for side in (x, given, *ys)]
        if all(side.width for side in fewer):
            x, given, *ys = fewer
    if given.width or not adapt:
        return _full_search(x, ys, given, k, adapt, confidence, wide=wide)
    # Intervals serve to choose the method, whether or not one was asked for.
    found = _best_method(x, ys, given, k, confidence or 0.95, wide=wide)
    return found if confidence else replace(found, low=-math.inf, high=math.inf)


def _full_search(
    x: Variable, ys: Sequence[Variable], given: Variable, k: int, adapt: bool, confidence: float | None, *, wide: bool
) -> Estimate:
    """Estimate the mean over ys of I(x; y | given). If `wide`, there are too many dimensions to check the bias."""
    size, placed = len(x), place(x, ys, given, adapt=adapt, whiten=adapt and not wide)
    result = plain_ksg(*placed, k) if wide and not given.width else checked_ksg(*placed, k, adapt=adapt)
    found = result.estimate(size, confidence)
    detail = 2 if wide and given.numbers.size else sides_with_detail(*placed, result.ball)
    if wide:
        found = as_lower(found, _too_wide(x, ys, given))
    elif size < (least := max(LEAST_DRAWS, 6 * k)):
        found = as_lower(found, Notice("too_few_for_k", size=size, k=k, least=least))
    elif not result.resolved and (result.strays > MANY_STRAYS or result.k < k):
        found = as_lower(found, Notice("rare_labels"))
    elif detail or not result.resolved:
        found = as_lower(found, Notice("unresolved_detail", size=size))
    elif not given.width and any(share_values(x, y) for y in ys):
        found = as_lower(found, Notice("shared_values"))
    elif not (adapt or all(side.normal for side in (x, *ys, given))):
        found = replace(found, warnings=(Notice("not_normal_unadapted"),))
    if detail == 2:
        warning = Notice("unresolved_condition", size=size)
        low = -math.inf if confidence is None else min(found.low, 0)
        found = replace(found, kind="estimate", low=low, high=math.inf, warnings=(warning,))
    return found


def as_lower(estimate: Estimate, warning: Notice) -> Estimate:
    return replace(estimate, kind="lower", high=math.inf, warnings=(warning, *estimate.warnings))


def _too_wide(x: Variable, ys: Sequence[Variable], given: Variable) -> Notice:
    return Notice("too_many_dimensions", size=len(x), dimensions=x.width + max(y.width for y in ys) + given.width)


def _best_method(
    x: Variable, ys: Sequence[Variable], nothing: Variable, k: int, confidence: float, *, wide: bool
) -> Estimate:
    """Return the first result that passes its method's own checks, or else the largest lower estimate."""
    size, single, columns = len(x), len(ys) == 1, x.width + max(y.width for y in ys)
    found = []
    if not wide or (single and columns <= SEARCHABLE):
        found.append(_full_search(x, ys, nothing, k, True, confidence, wide=wide))
    if not wide and (found[0].kind == "estimate" or not single or columns == 2):
        return found[0]
    reason = found[0].warnings[0] if found else _too_wide(x, ys, nothing)
    testable = single and _testable(x, ys[0])
    if wide and (linear := _linear(x, ys, confidence, testable=testable)):
        found.append(linear)
    if not (found and found[-1].kind == "estimate"):
        if single and size >= LEAST_DRAWS_PER_NEIGHBOUR * k:
            found.append(_summarized(x, ys[0], nothing, k, confidence, wide=wide, testable=testable))
        elif wide:
            # Summaries cannot be learnt, so search the leading principal components.
            first, *rest = (Variable(principal(_one_hot(side), 3 if side is x else 2)) for side in (x, *ys))
            projected = _full_search(first, rest, nothing, k, True, confidence, wide=False)
            found.append(replace(projected, kind="lower", method=f"KSG on projections, k = {k}"))
    last = found[-1]
    if last.kind == "estimate" and all(other.low <= last.value for other in found):
        caveat = Notice("dependence_not_ruled_out", size=size, columns=columns)
        high = last.high + UNSEEN_SHARE * max(last.value, 0) + UNSEEN_PER_DRAW / min(size, MOST_DRAWS)
        return replace(last, high=high, warnings=(caveat,))
    return as_lower(replace(max(found, key=float), warnings=()), reason)


def _testable(x: Variable, y: Variable) -> bool:
    """Whether tests for further dependence would see all columns and levels, with enough draws to count."""
    return (
        len(x) >= max(LEAST_DRAWS_TO_VOUCH, DRAWS_PER_COLUMN * (x.width + y.width))
        and all(_one_hot(side).shape[1] <= MOST_COLUMNS and side.labels.max(initial=0) < FEW_VALUES for side in (x, y))
        and not share_values(x, y)
    )


def _linear(x: Variable, ys: Sequence[Variable], confidence: float, *, testable: bool) -> Estimate | None:
    """The closed form, on normal scores if need be, provided that it is at most the information."""
    if any(side.labels.size or not side.smooth.all() for side in (x, *ys)):
        return None
    normal = all(side.normal for side in (x, *ys))
    first, *rest = (side.numbers if normal else normal_scores(side.numbers) for side in (x, *ys))
    terms = []
    for second in rest:
        try:
            terms.append(closed_form(first, second, confidence, FALSE_ALARM if testable else None))
        except InputError:
            return None
        if not math.isfinite(terms[-1].low):
            return None
    values = np.array([term.value for term in terms])
    method = terms[0].method + ("" if normal else " on normal scores")
    if testable:
        return replace(terms[0], per_example=values, method=method)
    low = np.mean([term.low for term in terms])
    return Estimate(values.mean(), float(low), math.inf, "lower", per_example=values, method=method)


def _summarized(
    x: Variable, y: Variable, nothing: Variable, k: int, confidence: float, *, wide: bool, testable: bool
) -> Estimate:
    """Each half of the draws is searched through summaries that were learnt on the other half."""
    rows = np.random.default_rng(0).permutation(len(x))[:MOST_DRAWS]
    halves = np.array_split(np.arange(len(rows)), 2)
    matrices = [_one_hot(side)[rows] for side in (x, y)]
    matrices = [principal(m, MOST_COLUMNS) if m.shape[1] > MOST_COLUMNS else m for m in matrices]
    dictionaries = [features(matrix) for matrix in matrices]
    results, cost, complete = [], 0.0, testable
    for fitted, held_out in (halves, halves[::-1]):
        functions = [screened_features(dictionaries[i], dictionaries[1 - i], fitted) for i in (0, 1)]
        sides, tested = [], [dictionary.on(held_out) for dictionary in dictionaries]
        for i, side in enumerate((x, y)):
            if side.width == 1:
                sides.append(side.subset(rows[held_out]))
                continue
            # In a narrow space as many summaries as columns would only repeat the search that has just failed.
            summaries = summarize(functions[i], functions[1 - i], matrices[i].shape[1] - (not wide), fitted)
            complete = complete and sufficient(summaries[held_out], tested[i], tested[1 - i])
            # By Wilks's theorem each fitted weight costs 1/(2·draws) nats on new draws. The halves are averaged.
            cost += functions[i].shape[1] * summaries.shape[1] / (2 * len(fitted)) / 2
            sides.append(Variable(summaries[held_out]))
        if not (sides[0].width and sides[1].width):
            return Estimate(0, 0, math.inf, "lower", per_example=np.zeros(1), method="constant summaries")
        first, second = canonical_sides(*sides)
        placed = place(first, [second], nothing.subset(held_out), adapt=True, whiten=True)
        results.append(checked_ksg(*placed, k, adapt=True))
    a, b = results
    bias, most_bias = (a.bias + b.bias) / 2 + cost, (a.most_bias + b.most_bias) / 2 + cost
    both = KsgResult((a.values + b.values) / 2, math.hypot(a.error, b.error) / 2, a.k, bias, most_bias)
    kind: Kind = "estimate" if complete and both.resolved else "lower"
    return replace(both.estimate(len(rows), confidence), kind=kind, method=f"KSG on learnt summaries, k = {a.k}")


def _one_hot(side: Variable) -> Floats:
    """The numbers, and an indicator for each of the most frequent levels of each label."""
    columns = [side.numbers]
    for codes in (labelled(column[:, None]) for column in side.labels.T):
        frequent = np.argsort(-np.bincount(codes), kind="stable")[: min(codes.max(), FEW_VALUES - 1)]
        columns.append(codes[:, None] == frequent)
    return np.hstack(columns)
