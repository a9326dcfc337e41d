import math
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from typer.testing import CliRunner

import mitrain
from mitrain.cli.app import app
from mitrain.document import Notation, rounded_up
from mitrain.estimate import Estimate, Interval
from mitrain.findings import Section
from mitrain.notices import Notice
from mitrain.render import summary

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
Y = (X[:, 0] + 0.5 * RNG.normal(size=300) > 0).astype(int)
FEW = {"budget": 8, "n_jobs": 1}


def noisy_means(sample, rng):
    """Has every row of the table: a global, an individual-sample and two conditional bounds."""
    centre = (sample[0] * (2 * sample[1][:, None] - 1)).mean(axis=0)
    noisy = centre + rng.normal(scale=0.1, size=2)
    return mitrain.Trained(noisy, predict=lambda x: (x @ noisy > 0).astype(int), before_noise=centre, noise_std=0.1)


def in_steps(sample, rng):
    yield from ((step, noisy_means(sample, rng)) for step in (1, 2))


def draw(size, rng):
    inputs = rng.normal(size=(size, 2))
    return inputs, (inputs[:, 0] + rng.normal(size=size) > 0).astype(int)


AUDITS = {
    "table": lambda: mitrain.audit(noisy_means, (X, Y), n_jobs=1),
    "everything": lambda: mitrain.audit(
        in_steps, (X, Y), groups=np.arange(300) // 2, scoring=["f1", "recall", "precision", "accuracy"], n_jobs=1
    ),
    "function": lambda: mitrain.audit(noisy_means, draw, n=50, n_jobs=1),
    "regression": lambda: mitrain.audit(DecisionTreeRegressor(max_depth=5), (X, 6e4 * X[:, 0] + 9e4 * Y), **FEW),
    "clipped": lambda: mitrain.audit(Ridge(), (X, X[:, 0] + Y), loss=mitrain.Loss("squared", clip=1), **FEW),
    "memorizer": lambda: mitrain.audit(KNeighborsClassifier(1), (X, np.arange(300) % 2), budget=20, n_jobs=1),
    "model": lambda: mitrain.audit_model(GaussianNB().fit(X[:150], Y[:150]), (X[:150], Y[:150]), (X[150:], Y[150:])),
}


@cache
def audited(name):
    return AUDITS[name]()


def is_short(result):
    text = str(result).partition("\nWarning:")[0]
    assert len(text.splitlines()) <= 25 and len(text.split()) <= 120, text
    return True


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("name", AUDITS)
def test_an_audit_prints_25_lines_and_120_words_at_most(name):
    assert is_short(audited(name))


def test_a_comparison_and_a_sweep_of_many_close_rivals_are_as_short():
    learners = [make_pipeline(StandardScaler(), LogisticRegression(C=c)) for c in (0.5, 1, 2)]
    assert is_short(mitrain.compare(learners, (X, Y), budget=4, n_jobs=1))
    assert is_short(mitrain.sweep(GaussianNB(), (X, Y), over="var_smoothing", values=np.arange(1, 13) / 1e3, **FEW))


def test_the_command_names_the_learner_the_file_and_the_target(tmp_path):
    np.savetxt(tmp_path / "wards.csv", np.column_stack([X, Y]), delimiter=",", header="a,b,cured", comments="")
    line = ["audit", str(tmp_path / "wards.csv"), "--target", "cured", "--model", "naive-bayes", "--budget", "8"]
    text = CliRunner().invoke(app, line, catch_exceptions=False).stdout
    assert is_short(text) and all(name in text.splitlines()[0] for name in ("GaussianNB", "wards.csv", "300", "cured"))


def test_each_bound_stands_beside_its_own_n_and_gap_and_is_rounded_up():
    report = audited("table")
    rows = report._document().summary[0].rows
    assert [row[0] for row in rows][:3] == ["I(W;S)", "I(W;Zi)", "e-CMI"]
    for key, row in (("xu_raginsky", rows[0]), (report.headline, rows[-1])):
        bound = report.bounds[key]
        assert int(row[2]) == report.runs.n_of(bound.design)
        assert float(row[3]) == pytest.approx(100 * report.designs[bound.design].gap.value, abs=0.05)
        assert 100 * bound.high <= float(row[4].split()[0]) <= 110 * bound.high
    withdrawn = replace(report, contradicted=True, headline=None)._document().summary[0].rows
    assert not any(re.search(r"\d", row[4]) for row in withdrawn)


@pytest.mark.parametrize(
    ("low", "high", "rating"),
    [(0, 0.039, "small"), (0, 0.041, "unclear"), (0.039, 0.5, "unclear"), (0.041, 0.5, "large")],
)
def test_overfitting_is_rated_by_the_whole_interval(low, high, rating):
    report = audited("table")
    runs = replace(report.runs, setup=replace(report.runs.setup, baseline=0.4))
    risks = replace(report.risks, gap=Estimate(low, low, high, "estimate"))
    assert summary.overfitting(replace(report, runs=runs, designs={report.gap_design: risks})) == rating


@pytest.mark.parametrize(
    ("auc", "tpr", "exposed", "rating"),
    [
        ((0.5, 0.59), (0, 0.04), None, "low"),
        ((0.5, 0.59), (0, 0.04), "rare", "unclear"),
        ((0.5, 0.61), (0, 0.04), None, "unclear"),
        ((0.5, 0.55), (0, 0.06), None, "unclear"),
        ((0.5, 0.55), (0.06, 0.1), None, "high"),
        ((0.61, 1), (0, 0.02), None, "high"),
    ],
)
def test_leakage_is_low_only_if_both_intervals_are(auc, tpr, exposed, rating):
    rates = {"auc": Interval(auc[0], *auc), "tpr_at_1_percent": Interval(tpr[0], *tpr)}
    attack = Section(json={"exposed_class": exposed}, metrics=rates)
    assert summary.leakage(replace(audited("table"), sections={"membership": attack})) == rating


def test_a_memorizer_and_a_stable_learner_get_different_words():
    leaky, stable = audited("memorizer"), audited("table")
    assert (summary.overfitting(leaky), summary.leakage(leaky)) == ("large", "high")
    assert (summary.overfitting(stable), summary.leakage(stable)) == ("small", "low")
    doubted = replace(stable, warnings=(Notice("heavy_tails", what="losses", index=1.0),))
    assert summary.overfitting(doubted) == summary.leakage(doubted) == "unclear"


def test_a_gap_that_was_tested_on_trained_rows_is_never_small():
    report = mitrain.audit(DummyClassifier(), (X, Y), n=3000, n_supersamples=0, budget=30, n_jobs=1)
    assert report.risks.gap.high < summary.small_gap(report) and summary.overfitting(report) == "unclear"


@pytest.mark.parametrize(
    ("found", "text"),
    [
        (Interval(0.01982, 0.003628, 0.04093), "0.020 (0.003 to 0.041)"),
        (Interval(676_636_072, 638_096_291, 715_175_853), "677,000,000 (638,000,000 to 716,000,000)"),
        (Interval(-1e-5, -0.02, 0.03), "0.000 (-0.020 to 0.030)"),
        (Interval(0.00762, 0.00654, math.inf), "0.0076 (0.0065 to ∞)"),
        (Interval(0.25, 0.25, 0.25), "0.25"),
        (Interval(math.nan, -math.inf, math.inf), "–"),
    ],
)
def test_digits_follow_the_interval(found, text):
    assert Notation().bracketed(found) == text


@given(st.lists(st.floats(-1e200, 1e200, allow_subnormal=False), min_size=3, max_size=3))
def test_rounding_never_narrows_an_interval_or_lowers_a_limit(numbers):
    low, value, high = sorted(float(f"{x:.12g}") for x in numbers)
    if ends := Notation().parts(Interval(value, low, high))[1]:
        first, last = map(float, ends.strip("()").replace(",", "").split(" to "))
        assert first <= low and high <= last
    assert float(Notation().limit(high).replace(",", "")) == rounded_up(high, 2) >= high


def test_a_pipeline_goes_by_its_last_step():
    voting = VotingClassifier([("a", GaussianNB()), ("b", DecisionTreeClassifier(max_depth=2))])
    for last in (GaussianNB(), voting):
        name = " ".join(repr(make_pipeline(StandardScaler(), last)).split())
        assert summary.short_name(name) in ("GaussianNB()", "VotingClassifier(…)")
    assert summary.short_name("x" * 50) == "x" * 40 + "…"


def test_information_says_whether_it_is_of_the_whole_sample():
    amounts = [row[1] for row in audited("table")._document().summary[0].rows]
    assert amounts[0].endswith(" total") and all(amount.endswith("/row") for amount in amounts[1:])
