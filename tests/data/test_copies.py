import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mitrain
from mitrain.cli.commands import FileFormat, Roles, read_problems
from mitrain.data.copies import relatives
from mitrain.data.sources import Table


def one_hot(codes, levels):
    return np.eye(levels)[codes].reshape(len(codes), -1)


def symptoms(rng, rows):
    ill = rng.integers(2, size=rows)
    return ill[:, None] ^ (rng.random((rows, 15)) < 0.04), ill


def blanks(rng, rows):
    return rng.normal(size=(rows, 4)) * (rng.random((rows, 1)) < 0.7), rng.integers(2, size=rows)


def shops(rng, rows):
    shop = rng.integers(40, size=rows)
    return rng.normal(size=(40, 3))[shop], rng.random(rows) < 0.3


NATURAL = {
    "categories": lambda rng, rows: (x := rng.integers(4, size=(rows, 5)), x[:, 0] > x[:, 1]),
    "skewed": lambda rng, rows: (x := rng.zipf(2, size=(rows, 3)), x.sum(1) % 2),
    "one-hot": lambda rng, rows: (one_hot(x := rng.integers(12, size=(rows, 3)), 12), x.sum(1) % 2),
    "sparse one-hot": lambda rng, rows: sparse.csr_matrix(one_hot(rng.integers(3, size=(rows, 6)), 3)),
    "wide one-hot": lambda rng, rows: (one_hot(rng.integers(900, size=(rows, 1)), 900), rng.random(rows) < 0.5),
    "two wide blocks": lambda rng, rows: sparse.csr_matrix(one_hot(rng.integers(300, size=(rows, 2)), 300)),
    "records": lambda rng, rows: [{"a": f"k{a}", "b": int(b)} for a, b in rng.integers(9, size=(rows, 2))],
    "rounded": lambda rng, rows: (rng.normal(size=(rows, 1)) + 0.2 * rng.normal(size=(rows, 3))).round(1),
    "products": lambda rng, rows: np.c_[(x := rng.integers(15, size=(rows, 2))), x**2, x.prod(1)],
    "symptoms": symptoms,
    "blanks": blanks,
    "shops": shops,
}
DISTINCT = {
    "floats": lambda rng, rows: rng.normal(size=(rows, 3)),
    "integers": lambda rng, rows: rng.integers(100, size=(rows, 6)),
    "bits": lambda rng, rows: rng.integers(2, size=(rows, 40)),
    "wide one-hot": lambda rng, rows: one_hot(rng.integers(300, size=(rows, 4)), 300),
    "wide": lambda rng, rows: rng.random((rows, 600)) < 0.05,
}
CONTAINERS = {
    "series": lambda x, y: (pd.Series([f"note {row}" for row in x]), y),
    "strings": lambda x, y: (np.array([f"note {row}" for row in x]), y),
    "dict": lambda x, y: {"x": x, "y": y},
    "nested": lambda x, y: ({"a": x[:, 0], "b": list(x[:, 1])}, y),
    "pairs": lambda x, y: list(zip(x, y, strict=True)),
    "ragged": lambda x, y: [row[: 1 + label] for row, label in zip(x, y, strict=True)],
    "series of arrays": lambda x, y: (pd.Series(list(x)), y),
}
RNG = np.random.default_rng(0)
X, Y, ORIGINAL = RNG.normal(size=(40, 3)), RNG.integers(2, size=40), RNG.permutation(200) % 40
COPIED = X[ORIGINAL], Y[ORIGINAL]


def firsts(originals):
    return [list(originals).index(each) for each in originals]


def memorize(sample, rng):
    return sample[0][:, 0]


def audit(data=COPIED, **options):
    unseen = mitrain.Loss(lambda seen, sample: 1.0 - np.isin(sample[0][:, 0], seen), range=(0, 1))
    return mitrain.audit(memorize, data, loss=unseen, budget=8, n_jobs=1, **options)


def codes(result):
    return {warning.code for warning in result.warnings}


@pytest.mark.parametrize("family", NATURAL)
@pytest.mark.parametrize("rows", [100, 2000])
def test_independent_rows_that_repeat_are_not_grouped(family, rows):
    for seed in range(3):
        assert relatives(Table(NATURAL[family](np.random.default_rng(seed), rows))) is None


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("rows", [330, 900])
def test_copies_are_grouped_exactly(family, rows):
    originals = np.random.default_rng(0).permutation(rows) % 300
    table = Table(DISTINCT[family](np.random.default_rng(1), 300)[originals])
    assert relatives(table).firsts.tolist() == firsts(originals)


@pytest.mark.parametrize("form", CONTAINERS)
def test_copies_are_found_in_every_container(form):
    assert relatives(Table(CONTAINERS[form](X, Y))) is None
    assert relatives(Table(CONTAINERS[form](*COPIED))).firsts.tolist() == firsts(ORIGINAL)


def test_blank_rows_keep_their_weight_among_copies():
    inputs, labels = blanks(np.random.default_rng(0), 500)
    found = relatives(Table((np.tile(inputs, (2, 1)), np.tile(labels, 2))))
    assert np.array_equal(found.firsts[500:], np.arange(500) + 500 * (inputs[:, 0] == 0))


def test_ids_and_copies_join_in_chains():
    found = relatives(Table(X[[0, 1, 1, 2, *range(3, 30)]]), np.array([0, 0, 1, 1, *range(2, 29)]))
    assert found.firsts.tolist() == [0, 0, 0, 0, *range(4, 31)]


def test_a_memorizer_of_copies_has_its_true_gap_unless_grouping_is_off():
    grouped, apart = audit(), audit(groups=False)
    assert grouped.metrics()["gap"] == 1 and codes(grouped) & {"copies_grouped", "duplicate_rows"} == {"copies_grouped"}
    assert apart.metrics()["gap"] < 0.1 and "duplicate_rows" in codes(apart)


def test_a_stated_n_still_counts_rows():
    assert audit(n=100).runs.setup.n == 20


def test_a_store_goes_on_as_it_was_begun(tmp_path):
    apart, resumed = audit(groups=False, store=tmp_path / "a"), audit(store=tmp_path / "a")
    assert resumed.metrics() == apart.metrics() and "store_begun_ungrouped" in codes(resumed)
    assert audit(store=tmp_path / "b").metrics() == audit(store=tmp_path / "b").metrics()


def test_groups_that_differ_in_case_or_spaces_are_named():
    names = [f"p{each}" for each in ORIGINAL]
    assert "groups_alike" not in codes(audit(groups=names))
    assert "groups_alike" in codes(audit(groups=[names[0].upper() + " ", *names[1:]]))


def test_a_plan_trains_on_all_copies_of_a_row_or_on_none(tmp_path):
    with pytest.warns(UserWarning):
        jobs = mitrain.plan(COPIED, tmp_path, budget=4)
    for job in jobs:
        assert set(np.bincount(ORIGINAL[json.loads(job.read_text())["train"]])) == {0, 5}


@pytest.mark.parametrize("ungrouped", [False, True])
def test_the_command_line_groups_by_an_id_that_repeats_but_not_by_a_blank_one(tmp_path, ungrouped):
    ids = ["" if each < 2 else f"p{each}" for each in ORIGINAL]
    pd.DataFrame({"x": np.sin(np.arange(200)), "id": ids, "y": Y[ORIGINAL]}).to_csv(tmp_path / "t.csv", index=False)
    roles = Roles(target="y", ids="id", ungrouped=ungrouped)
    _, [problem] = read_problems(tmp_path / "t.csv", FileFormat(), roles, [["tree"]], None)
    expected = firsts([name or place for place, name in enumerate(ids)])
    assert problem.groups is False if ungrouped else problem.groups.firsts.tolist() == expected
