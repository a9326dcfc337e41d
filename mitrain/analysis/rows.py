"""What the runs tell of single rows and slices of a table: memorization, exposure, influence and risk."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from mitrain.analysis.membership import Attacked, cells_of
from mitrain.arguments import whole
from mitrain.data.losses import RESIDUAL_LOSSES
from mitrain.designs.design import Memberships
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators import intervals
from mitrain.estimators.leave_out import information_terms, most_information
from mitrain.estimators.population import HeldOut, Part
from mitrain.estimators.supersample.outcomes import Bits, Ints, total_entropy
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

if TYPE_CHECKING:
    import pandas as pd

_CLASS_LOSSES = ("zero_one", "balanced_zero_one", "weighted_zero_one", "brier", "log")
# A difference of two means, and a spread to judge it by.
_FEWEST_RUNS = 4
MOST_SLICES = 1000


def memorized_rows(runs: Runs, *, confidence: float) -> pd.DataFrame:
    """One line for each row, or group, the most memorized first. Those that no run held come last, with NaN."""
    import pandas as pd
    from scipy.stats import false_discovery_control

    seen = memberships_of(runs)
    cells, attack = cells_of(seen), Attacked.of(seen)
    losses, owner = seen.losses.reshape(cells.member.shape), cells.examples[cells.pool]
    counts, high = cells.by_side(1), cells.by_side(losses > _splits(losses.ravel(), owner.ravel())[owner])
    (loss_out, loss_in), (doubted, believed) = cells.means(losses), attack.cells.means(expit(attack.ratios))
    if (probabilities := label_probabilities(runs, seen)) is None:
        least, most = (0, 1) if runs.setup.loss.range == (0, 1) else (np.nanmin(loss_out), np.nanmax(loss_out))
        label_issue = (loss_out - least) / (most - least or 1)
    else:
        label_issue = 1 - cells.means(probabilities.reshape(losses.shape))[0]
    if attack.rows is None:
        places = np.unravel_index(np.arange(cells.n_examples), (len(seen.member), len(owner[0]) // 2, 2))
        columns: dict[str, Any] = dict(zip(("supersample", "pair", "column"), places, strict=True))
    else:
        columns = row_names(runs, attack.rows)
    columns |= _information(high, counts, seen.share, confidence) | {
        "loss_in": loss_in,
        "loss_out": loss_out,
        "runs_in": counts[1].astype(int),
        "runs_out": counts[0].astype(int),
        "p_value": (p_value := _p_value(high, counts, seen.paired)),
        "memorized": false_discovery_control(p_value) <= 1 - confidence,
        "memorization": loss_out - loss_in,
        "exposure": (believed - doubted).clip(0, 1),
        "label_issue": label_issue,
        "measured": counts.all(axis=0),
    }
    order = np.lexsort((np.nan_to_num(loss_in - loss_out), -columns["information"].round(12)))
    ranked = pd.DataFrame(columns).iloc[order].reset_index(drop=True)
    if attack.rows is None or runs.index is None or len(attack.rows) == len(runs.index):
        return ranked
    absent = {"runs_in": 0, "runs_out": 0, "memorized": False, "measured": False}
    undrawn = pd.DataFrame(row_names(runs, np.delete(np.arange(len(runs.index)), attack.rows)) | absent)
    return pd.concat([ranked, undrawn], ignore_index=True)


def memberships_of(runs: Runs) -> Memberships:
    if (seen := runs.memberships()) is None:
        raise InputError(Notice("rows_need_supersample"))
    return seen


def row_names(runs: Runs, rows: Ints) -> dict[str, Any]:
    """With groups, `row` is a group's place in the sorted list of groups, `index` its name, and `rows` its rows."""
    parts = {"index": runs.index, "label": runs.labels}
    names: dict[str, Any] = {"row": rows} | {name: part[rows] for name, part in parts.items() if part is not None}
    if runs.groups is not None:
        order, edges = np.argsort(runs.groups, kind="stable").tolist(), [0, *np.bincount(runs.groups).cumsum()]
        names["rows"] = np.fromiter((order[edges[group] : edges[group + 1]] for group in rows), object)
    return names


def label_probabilities(runs: Runs, seen: Memberships) -> NDArray[Any] | None:
    """The probability that each run gave to each example's label, if its scores tell."""
    scores, loss, elsewhere = seen.scores, runs.setup.loss.name, runs.setup.external
    if scores is None or loss in RESIDUAL_LOSSES:
        return None
    # With a custom loss the scores may be residuals: assume so if they are external or never positive.
    if loss not in _CLASS_LOSSES and (elsewhere or scores.max() <= 0):
        return None
    return scores if elsewhere and 0 <= scores.min() <= scores.max() <= 1 else np.asarray(expit(scores))


def _p_value(high: Floats, counts: Floats, fair: bool) -> Floats:
    """Hoeffding's bounds on the chance of so many high losses among the held-out runs, if membership did not matter.

    `fair` means that memberships are fair coins. Otherwise the number of held-out runs is taken as fixed.
    """
    runs, usual = counts.sum(axis=0), high.sum(axis=0) / counts.sum(axis=0)
    rate = np.maximum(high[0] / np.maximum(counts[0], 1), usual)
    if fair:
        exponent = 2 * (counts[0] * (rate - usual)) ** 2 / np.maximum(runs * usual * (1 - usual), 1e-12)
    else:
        exponent = counts[0] * intervals.binary_kl(rate, usual).clip(0)
    return np.asarray(np.exp(-exponent))


def _splits(losses: Floats, owner: Ints) -> Floats:
    """For each row, the loss that parts its runs into low and high with the least variance within (Otsu 1979).

    The split never looks at the masks, and it loses nothing of a loss with two values.
    """
    order = np.lexsort((losses, owner))
    ordered, owner, runs = losses[order], owner[order], np.bincount(owner)
    first = np.cumsum(runs) - runs
    centred = ordered - (np.bincount(owner, ordered) / runs)[owner]
    # Each row is scaled to 1, so that the rounding errors of one do not swamp the running sums of the next.
    centred /= np.maximum(np.maximum.reduceat(np.abs(centred), first), np.finfo(float).tiny)[owner]
    sums = np.cumsum(centred)
    sums -= (sums - centred)[first][owner]
    below = np.arange(1, len(owner) + 1) - first[owner]
    explained = sums**2 / np.maximum(below * (runs[owner] - below), 1)
    best = explained == np.maximum.reduceat(explained, first)[owner]
    return np.asarray(np.minimum.reduceat(np.where(best, ordered, np.inf), first))


def _information(high: Floats, counts: Floats, share: float, confidence: float) -> dict[str, Floats]:
    """The information between a membership and a high loss, less its bias to second order.

    Its interval has the least and the greatest value within the Clopper–Pearson limits of the two rates of high losses.
    """
    chances, rates = np.array([1 - share, share]), high / np.maximum(counts, 1)

    def at(*rates: Floats) -> Floats:
        given = chances @ total_entropy(np.array(rates), 1.0)
        return np.asarray(total_entropy((chances @ rates).clip(0, 1), 1.0) - given).clip(0, most_information(share))

    variances, spread = rates * (1 - rates), np.maximum((chances @ rates) * (1 - chances @ rates), 1e-12)
    bias = chances @ ((variances > 0) * (1 - chances[:, None] * variances / spread) / np.maximum(2 * counts, 1))
    least, most = intervals.binomial_limits(high, counts - high, (1 - confidence) / 2)
    corners = np.sort([at(least[0], most[1]), at(most[0], least[1])], axis=0)
    low = np.where(most.min(axis=0) < least.max(axis=0), corners[0], 0)
    value = np.where(counts.all(axis=0), at(*rates) - bias, 0).clip(low, corners[1])
    return {"information": value, "low": low, "high": corners[1]}


def influences(runs: Runs, row: int, *, confidence: float) -> pd.DataFrame:
    """Return, for each other row, how much training on it improves the held-out prediction of `row`."""
    import pandas as pd

    seen = memberships_of(runs)
    if seen.rows is None:
        raise InputError("Influence is between the rows of a table, and these runs have none. Audit a table.")
    size = int(seen.rows.max()) + 1 if runs.index is None else len(runs.index)
    row, probabilities = whole("row", row, least=0, most=size - 1), label_probabilities(runs, seen)
    # Sums over the runs that held out the row, of terms that are centred within each pool.
    runs_in, runs_out, spread, joint, squares, freedom = np.zeros((6, size))
    for pool, place in zip(*np.nonzero(seen.rows == row), strict=True):
        held_out, others = ~seen.member[pool, :, place], seen.rows[pool]
        if (count := np.count_nonzero(held_out)) < 2:
            continue
        fared = -seen.losses[pool, :, place] if probabilities is None else probabilities[pool, :, place]
        centred, member = fared[held_out] - fared[held_out].mean(dtype=float), seen.member[pool, held_out]
        inside = np.count_nonzero(member, axis=0)
        runs_in[others] += inside
        runs_out[others] += count - inside
        spread[others] += inside * (count - inside) / count
        joint[others] += centred @ member
        squares[others] += centred @ centred
        freedom[others] += count - 1
    rows = np.flatnonzero((spread > 0) & (freedom >= _FEWEST_RUNS - 1))
    if not len(rows):
        raise InputError(
            f"Too few runs held out row {row} to compare them: it takes {_FEWEST_RUNS}. Pass a larger budget, or a "
            "larger n if the row was never drawn."
        )
    influence = joint[rows] / spread[rows]
    # Use the total variance, not the within-group one, which can be zero by chance when errors are rare.
    error = np.sqrt(squares[rows] / freedom[rows] / spread[rows])
    margin = error * intervals.student_quantile(freedom[rows], 1 - (1 - confidence) / len(rows))
    least, most = (0, 1) if probabilities is not None else runs.setup.loss.range or (0, math.inf)
    # A few runs that all agree do not show that the other row changes nothing.
    unseen = intervals.unseen_share(np.minimum(runs_in, runs_out)[rows], confidence)
    margin = np.where(error > 0, margin, unseen * (most - least))
    columns = row_names(runs, rows) | {
        "influence": influence,
        "low": np.maximum(influence - margin, least - most),
        "high": np.minimum(influence + margin, most - least),
        "runs_in": runs_in[rows].astype(int),
        "runs_out": runs_out[rows].astype(int),
    }
    order = np.argsort(-influence * np.sqrt(spread[rows]), kind="stable")
    return pd.DataFrame({name: column[order] for name, column in columns.items()})


def by_slice(runs: Runs, labels: Any, *, confidence: float) -> pd.DataFrame:
    if (seen := runs.memberships()) is None or seen.rows is None or runs.index is None:
        raise InputError(Notice("slices_need_table"))
    limits, cells, attacked = runs.setup.loss.range, cells_of(seen), Attacked.of(seen)
    entries, drawn = HeldOut.of(seen.member, seen.losses, seen.rows), np.unique(seen.rows)
    risk, train = cells.means(seen.losses.reshape(cells.member.shape))
    parts: dict[Part, Floats] = {"test": risk, "train": train, "gap": risk - train}
    information = partial(information_terms, rounds=seen.rounds, share=seen.share)
    pairs = zip(seen.member, seen.losses, strict=True)
    terms = np.array([information(member, x, ends=limits or (x.min(0), x.max(0)))[0] for member, x in pairs])
    totals, pools = (np.bincount(cells.examples.ravel(), x.ravel()) for x in (np.nan_to_num(terms), np.isfinite(terms)))

    def figures(rows: Bits) -> dict[str, Any]:
        own, chosen = entries.only(np.flatnonzero(rows[entries.row])), rows[drawn]
        found: dict[str, Any] = {"measured": int(np.isfinite(risk - train)[chosen].sum())}
        for column, (part, means) in zip(("risk", "train", "gap"), parts.items(), strict=True):
            values = means[chosen & np.isfinite(means)]
            found[column] = own.interval(part, values.mean() if len(values) else math.nan, limits, confidence)
        known = chosen & (pools > 0)
        found["information"] = _mean_information(totals[known] / pools[known], most_information(seen.share), confidence)
        return found | attacked.within(rows, confidence)

    return slice_table(runs, figures, labels)


def _mean_information(values: Floats, most: float, confidence: float) -> Estimate:
    if not len(values):
        return Estimate(math.nan, 0, most, "estimate")
    found = intervals.mean_of(values - values.mean() + values.mean().clip(0, most), confidence=confidence)
    # This share of the slice could be of a kind that none of its examples showed.
    return intervals.allowing_for(intervals.unseen_share(len(values), (1 + confidence) / 2), found, (0, most))


def slice_table(runs: Runs, figures: Callable[[Bits], dict[str, Any]], labels: Any) -> pd.DataFrame:
    """A line for each slice, with what `figures` gives for its rows. An estimate takes three columns."""
    import pandas as pd

    codes, names = _codes(runs, labels)
    lines = [{"slice": name, "examples": int(np.sum(codes == code))} for code, name in enumerate(names)]
    for code, line in enumerate(lines):
        for key, x in figures(codes == code).items():
            line |= {key: x.value, f"{key}_low": x.low, f"{key}_high": x.high} if isinstance(x, Estimate) else {key: x}
    return pd.DataFrame(lines)


def _codes(runs: Runs, labels: Any) -> tuple[NDArray[np.intp], list[Any]]:
    """Each example's slice. A missing label is a slice of its own."""
    import pandas as pd

    assert runs.index is not None
    if labels is None and (labels := runs.labels) is None:
        raise InputError("The examples have no class labels to slice by. Pass one label for each row.")
    if isinstance(labels, Mapping):
        labels = [labels.get(name) for name in runs.index.tolist()]
    if isinstance(labels, str) or np.ndim(labels) != 1:
        raise InputError("Slices need one label for each row, in a list, array or Series such as frame['site'].")
    column, index = pd.Series(labels), pd.Index(runs.index)
    # A plain count names the rows by their position only, which a Series of the same table shares.
    named = isinstance(labels, pd.Series) and index.is_unique and index.tolist() != list(range(len(index)))
    if named and len(column) == len(index) and index.isin(column.index).all():
        column = column.loc[index]
    codes, names = pd.factorize(column, use_na_sentinel=False)
    if runs.groups is not None and len(codes) == len(runs.groups) != len(index):
        of_rows, codes = codes, np.zeros(len(index), dtype=np.intp)
        codes[runs.groups] = of_rows
        if len(split := runs.groups[codes[runs.groups] != of_rows]):
            raise InputError(
                f"The group {runs.index[split[0]]!s} has rows in several slices, but a group is scored whole. Slice by "
                "something that all rows of a group share."
            )
    if len(codes) != len(index):
        unit = "groups" if runs.setup.grouped else "rows"
        raise InputError(f"There are {len(codes):,} labels, but the table has {len(index):,} {unit}. Give each one.")
    if len(names) > MOST_SLICES:
        raise InputError(f"The labels make {len(names):,} slices, and the limit is {MOST_SLICES:,}. Bin them first.")
    listing = names.tolist()
    keys = [(0, x) if isinstance(x, int | float) and not math.isnan(x) else (1, str(x)) for x in listing]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return np.argsort(order)[codes], [listing[at] for at in order]


def row_methods(runs: Runs, confidence: float) -> dict[str, Any]:
    """Return the fields through which a `Report` gives its rows, slices and influences."""
    functions: dict[str, Any] = {"_slice": by_slice, "_influences": influences, "_rank_rows": memorized_rows}
    return {name: partial(function, runs, confidence=confidence) for name, function in functions.items()}
