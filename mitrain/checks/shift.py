"""Tests how a model's training rows and test rows relate: whether they have one law, and whether some are copies."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import bdtr

from mitrain.data.copies import columns_of, comparable, parts_of
from mitrain.data.sources import Table
from mitrain.rows import take

# Of each side. Lazy rows are large.
_MOST_ROWS, _MOST_LAZY_ROWS = 2000, 300
_MOST_COLUMNS, _MOST_CATEGORIES, _MOST_CHARACTERS, _COMPONENTS = 1000, 10, 500, 20
_FALSE_ALARM = 1e-3


def shift_p_value(table: Table, member: NDArray[np.bool_]) -> float:
    """Compare each feature by a Kolmogorov–Smirnov test, and all at once by a forest, which is tested on other rows.

    A group's rows are not independent, so one of them stands for it.
    """
    from scipy.stats import ks_2samp, mannwhitneyu, rankdata
    from sklearn.ensemble import ExtraTreesClassifier

    rng, most = np.random.default_rng(0), _MOST_LAZY_ROWS if table.lazy else _MOST_ROWS
    rows = np.concatenate([rng.permutation(np.flatnonzero(side))[:most] for side in (member, ~member)])
    side = member[rows]
    if groups := table.groups:
        rows = groups.order[groups.starts[rows] + rng.integers(groups.sizes[rows])]
    features = [x for part in parts_of(take(table.data, rows)) for x in _features(part)]
    ranks = rankdata(np.nan_to_num(features, nan=np.inf), axis=1).T
    forest = ExtraTreesClassifier(50, min_samples_leaf=3, random_state=0).fit(ranks[::2], side[::2])
    guesses = forest.predict_proba(ranks[1::2])[:, 1]
    joint = mannwhitneyu(guesses[side[1::2]], guesses[~side[1::2]], alternative="greater").pvalue
    single = ks_2samp(ranks[side], ranks[~side], method="asymp").pvalue.min() * len(features)
    return float(min(2 * single, 2 * joint, 1))


def _features(part: Any) -> Iterator[NDArray[Any]]:
    """Yield columns from all over the part. Text gives its place in sorted order, its length and its wording."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    if sparse.issparse(part):
        part = part[:, np.unique(part.nonzero()[1])]
        yield from _components(part)
    step = int(np.prod(getattr(part, "shape", (0,))[1:])) // _MOST_COLUMNS + 1
    part, step = (part[:, ::step], 1) if sparse.issparse(part) else (part, step)
    for column in islice(columns_of(part), 0, None, step):
        try:
            yield column.astype(float)
        except (TypeError, ValueError):
            distinct, codes = np.unique(comparable(column), return_inverse=True)
            yield codes
            if len(distinct) > _MOST_CATEGORIES:
                texts = [str(cell) for cell in distinct[codes]]
                yield np.array([len(text) for text in texts])
                triples = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), lowercase=False)
                yield from _components(triples.fit_transform(text[:_MOST_CHARACTERS] for text in texts))


def _components(matrix: Any) -> NDArray[Any]:
    """Return the rows' coordinates along the leading singular vectors."""
    from sklearn.utils.extmath import randomized_svd

    matrix = sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.data = np.nan_to_num(matrix.data, posinf=0, neginf=0)
    return np.asarray(matrix @ randomized_svd(matrix, _COMPONENTS, random_state=0)[2].T).T


def ties_are_copies(outputs: NDArray[Any], traits: list[NDArray[Any]]) -> bool:
    """Whether rows with equal saved outputs are copies, and not merely rows that the model scores alike.

    Rows that tie by chance differ in a trait, such as the label, as often as rows that nearly tie. Copies never do.
    Each tie is paired with the next nearest output, for McNemar's test.
    """
    order = np.lexsort((np.random.default_rng(0).random(len(outputs)), outputs.max(axis=1), outputs.argmax(axis=1)))

    def changes(values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray((values[order][1:] != values[order][:-1]).reshape(len(order) - 1, -1).any(axis=1))

    ends = np.flatnonzero(np.diff(changes(outputs).astype(int)) == 1)
    pairs = [(differs[ends], differs[ends + 1]) for differs in map(changes, traits)]
    return any(bdtr(np.sum(tied & ~near), np.sum(tied ^ near), 0.5) < _FALSE_ALARM for tied, near in pairs)
