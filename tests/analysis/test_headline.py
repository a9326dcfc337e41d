import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import mitrain
from mitrain.analysis.applying import bounds_from
from mitrain.analysis.headline import choose
from mitrain.checks.bounds import heavy_index
from mitrain.data.sources import Table
from mitrain.designs.design import Run
from mitrain.designs.supersample import Supersample
from mitrain.estimate import Estimate, Risks
from mitrain.findings import Findings
from mitrain.learners.vc import FiniteClass

OWN = mitrain.Loss(lambda hypothesis, sample: hypothesis(sample), range=(0, 1))


def collapsing(when):
    def fit(sample, rng):
        return (lambda rows: ~np.isin(rows, sample)) if when(sample) else (lambda rows: np.zeros(len(rows)))

    return fit


def shuffled(size):
    return np.random.default_rng(0).permutation(size)


def audit(learner, data, **options):
    return mitrain.audit(learner, data, **{"loss": OWN, "n_jobs": 1} | options)


def pools(size, n, count, **options):
    design, table = Supersample(n=n, **{"seed": 0} | options), Table(np.arange(size))
    return [design.pool(Run("supersample", k, 0), table).positions for k in range(count)]


@given(n=st.integers(1, 6), spare=st.integers(0, 40), seed=st.integers(0, 1000))
def test_supersamples_cover_a_table_as_soon_as_they_can(n, spare, seed):
    size = 2 * n + spare
    drawn = pools(size, n, 2 * (turns := math.ceil(size / (2 * n))), seed=seed)
    assert all(len(np.unique(pool)) == 2 * n for pool in drawn)
    assert len(np.unique(drawn[:turns])) == len(np.unique(drawn[turns:])) == size


def test_each_covering_supersample_is_uniform_and_format_1_is_as_it_was():
    last = np.array([pools(5, 1, 3, seed=seed)[2][0] for seed in range(1000)])
    counts = np.unique(last @ [5, 1], return_counts=True)[1]
    assert len(counts) == 20 and 25 < counts.min() <= counts.max() < 78
    old, new = pools(100, 5, 10, covering=False), pools(100, 5, 10)
    assert np.array_equal(old[0], new[0])
    for k, pool in enumerate(old):
        rng = np.random.default_rng(np.random.SeedSequence(0, spawn_key=(0, 1, k)))
        assert np.array_equal(pool, rng.choice(100, size=(5, 2), replace=False))


@pytest.mark.parametrize(
    ("data", "share"),
    [(shuffled(600), 1 - 0.05 ** (1 / 180)), (lambda size, rng: rng.random(size), 1 - 0.05 ** (1 / 40))],
)
def test_the_headline_allows_for_what_no_run_met(data, share):
    report = audit(collapsing(lambda sample: False), data, n=300)
    best = report.bounds[report.headline]
    assert (best.value, best.raised) == (0, True)
    assert best.high == pytest.approx(share)
    assert f"at most {math.ceil(share * 1e4) / 1e4}" in report.conclusion and "raised" in report.conclusion
    assert report.warnings == ()
    assert "rare_events" in [note.code for note in report.notes]


@pytest.mark.parametrize("budget", [8, 20, 40])
@pytest.mark.parametrize("data", [shuffled(200), lambda size, rng: rng.random(size)])
def test_the_headline_allows_for_every_failure_that_a_small_budget_can_miss(data, budget):
    report = audit(collapsing(lambda sample: False), data, budget=budget, n=20 if callable(data) else None)
    runs = sum(record.count for record in report.runs.beside(report.runs.lead).designs.values())
    assert (1 - report.bounds[report.headline].high) ** runs <= 0.05 + 1e-9


def test_an_event_that_only_the_resamples_met_raises_the_headline_and_is_named():
    table = shuffled(3000)
    held = np.unique(table[np.array(pools(3000, 50, 5))])
    unheld = np.setdiff1d(table, held)[:30]
    report = audit(collapsing(lambda sample: np.isin(unheld, sample).any()), table, n=50, n_masks=8, intervals="rerun")
    assert report.designs["supersample"].gap.value == 0
    assert report.bounds[report.headline].high == report.designs["resample"].gap.high > 1 - 0.99**50
    assert report.warnings[0].code == "designs_disagree"


def test_a_bound_that_needs_no_raising_is_left_alone():
    report = audit(lambda sample, rng: lambda rows: ~np.isin(rows, sample) & (rows < 20), shuffled(100), n_masks=8)
    best = report.bounds[report.headline]
    assert (best.raised, best.caveats, report.warnings) == (False, (), ())
    assert "restates" in report.bounds["ld_mi_root"].to_dict()["caveats"][0]


def test_the_tail_index_of_a_pareto_law():
    rng = np.random.default_rng(0)
    assert heavy_index(1 + rng.pareto(1.2, 100_000)) == pytest.approx(1.2, rel=0.15)
    assert heavy_index(1 + rng.pareto(3, 100_000)) is None
    assert sum(heavy_index(rng.normal(size=300) ** 2) is not None for _ in range(200)) <= 4


@pytest.mark.parametrize("freedom", [2.05, 1000])
def test_heavy_tails_are_named_in_the_conclusion(freedom):
    def draw(size, rng):
        inputs = rng.standard_t(freedom, size=(size, 3))
        return inputs, inputs.sum(axis=1) + rng.normal(size=size)

    def fit(sample, rng):
        weights = np.linalg.lstsq(*sample, rcond=None)[0]
        return lambda inputs: inputs @ weights

    report = audit(fit, draw, n=100, loss="squared", n_resamples=0)
    assert (
        ("heavy-tailed" in report.conclusion)
        == any(text.code == "heavy_tails" for text in report.warnings)
        == (freedom < 3)
    )
    assert (report.bounds["second_moment"].status == "unavailable") == (freedom < 3)


def mean(sample, rng):
    return sample.mean()


def normal(size, rng):
    return rng.normal(size=size)


@pytest.mark.parametrize("sigma", [0.25, 0.5])
def test_a_sub_gaussian_constant_below_the_losses_deviation_is_named(sigma):
    loss = mitrain.Loss(lambda w, sample: sample > w, sub_gaussian=sigma)
    report = audit(mean, normal, n=30, loss=loss, n_masks=4, n_resamples=0)
    assert any(text.code == "sub_gaussian_contradicted" for text in report.warnings) == (sigma < 0.5)


def test_the_conclusion_names_the_clipping():
    report = audit(mean, normal, n=30, loss=mitrain.Loss("squared", clip=1), n_masks=4, n_resamples=0)
    assert f"clipped to [0, 1] (which changed {100 * report.runs.clipped_fraction:.3g}%" in report.conclusion


def test_a_contradiction_at_a_checkpoint_withdraws_the_headline():
    def fit(sample, rng):
        for step, clean in enumerate(np.outer([sample.mean(), 0.0], np.eye(11)[0])):
            yield step, mitrain.Trained(clean + 0.1 * rng.normal(size=11), before_noise=clean, noise_std=0.1)

    loss = mitrain.Loss(lambda w, sample: (sample - w[0]) ** 2, psi=lambda rate: (0.01 * rate) ** 2 / 2)
    report = audit(fit, normal, n=5, loss=loss, n_supersamples=0, n_resamples=90)
    assert report.headline is None
    assert (report.warnings[0].code, report.warnings[0].fields["steps"]) == ("contradiction_at", "0")
    assert "lies below" in report.to_dict()["checkpoints"][0]["warnings"][0]


def test_supersamples_that_all_showed_nothing_are_not_exact():
    def draw(size, rng):
        return np.zeros((size, 1), dtype=int), (rng.random(size) < 0.08).astype(int)

    ones = np.arange(6, 12)
    gap = binom.pmf(ones, 11, 0.08) @ (2 * ones / 11 - 0.16)
    report = mitrain.audit_erm(FiniteClass(np.array([[0], [1]])), draw, n=11, n_supersamples=10, n_jobs=1)
    assert (report.information["cmi"].value, report.information["cmi"].kind) == (0, "estimate")
    assert report.bounds["cmi_root"].high > gap
    report = audit(collapsing(lambda sample: False), normal, n=3, n_masks="all", n_resamples=0)
    assert {report.information[name].kind for name in ("e_cmi", "ld_mi")} == {"estimate"}


def test_two_resamples_do_not_lend_the_headline_their_width():
    def fit(sample, rng):
        return lambda rows: rows > np.median(sample[:9])

    report = audit(fit, shuffled(100), n=50, n_resamples=2)
    assert report.bounds[report.headline].high < report.designs["resample"].gap.high


def with_gap(*ends):
    return Risks(Estimate(0, 0, 0, "exact"), Estimate(*ends, "estimate"), Estimate(*ends, "estimate"))


@pytest.mark.parametrize(("most", "value"), [(0.02, 0.03), (1e-5, math.sqrt(1e-5 / 2))])
def test_an_estimate_that_the_gap_rules_out_gives_way_unless_its_interval_is_ruled_out_too(most, value):
    findings = Findings(
        confidence=0.95,
        designs={"resample": with_gap(0.03, 0.01, 0.05)},
        information={"individual": Estimate(-0.01, -0.04, most, "estimate")},
        inputs={"sigma": 0.5, "individual_roots": Estimate(-0.01, -0.04, most, "estimate")},
        limits=(0, 1),
        sizes={"resample": 100},
    )
    assert bounds_from(findings)["individual_sample"].value == pytest.approx(value)


def test_a_bound_that_inherits_the_headline_is_raised_too():
    masks = np.random.default_rng(0).integers(2, size=(3, 8, 40))
    runs = mitrain.Runs.from_arrays(masks, np.zeros((*masks.shape, 2)), loss="zero_one")
    findings = Findings(confidence=0.95, designs={"supersample": with_gap(0, -1, 1)}, limits=(0, 1))
    bounds, ranked = choose(runs, findings, mitrain.analyze(runs).bounds, ())
    assert {bounds[key].status for key in ranked} == {"vacuous"}
