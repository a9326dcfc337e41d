"""The default audit speaks of a model on nine tenths of a table, and its intervals of the population."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import mitrain
from mitrain.analysis.population import population_risks
from mitrain.cli.options import gates
from mitrain.designs.layout import make_layout
from mitrain.designs.leave_out import LeaveOutRuns
from mitrain.estimators.population import error_of_terms
from mitrain.learners import NoisyGD


def mean(sample, rng):
    return sample.mean()


def coins(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, 3)), rng.integers(2, size=size)


def nearest(sample, rng):
    X, y = sample
    return lambda rows: y[np.square(rows[:, None] - X).sum(axis=2).argmin(axis=1)]


def layout(rows, budget=None):
    sizes = dict.fromkeys(("n", "n_supersamples", "n_masks", "n_resamples"))
    return make_layout(rows, "rows", seed=0, budget=budget, **sizes)


@pytest.mark.parametrize(("rows", "most"), [(10, 40), (19, 40), (569, 40), (9_999, 40), (10_000, 20), (10**6, 20)])
def test_the_default_trains_few_times_on_nine_tenths(rows, most):
    found = layout(rows)
    assert 0.9 * rows <= found.lead.n < rows
    assert found.lead.count <= most
    assert all(2 * found[name].n <= rows for name in ("supersample", "resample"))


@pytest.mark.parametrize("rows", [2, 3, 25, 400, 20_000])
def test_any_budget_is_kept_and_leads_with_the_large_model(rows):
    for budget in [*range(4, 70), 181, 182, 183, 1000]:
        found = layout(rows, budget)
        assert found.count + len(found.repeats()) <= budget
        assert found.lead.n == layout(rows).lead.n


def mean_losses(member, rng):
    z = rng.normal(size=member.shape[1])
    return (z - (member @ z / 90)[:, None]) ** 2


def neighbour_losses(member, rng):
    x, y = rng.random(member.shape[1]), rng.integers(2, size=member.shape[1])
    return 1.0 * (y[np.where(member[:, None], np.abs(x[:, None] - x), 2).argmin(axis=2)] != y)


@pytest.mark.parametrize(
    ("losses", "limits", "test", "gap"), [(mean_losses, None, 1 + 1 / 90, 2 / 90), (neighbour_losses, (0, 1), 0.5, 0.5)]
)
def test_intervals_hold_the_closed_form_over_fresh_tables(losses, limits, test, gap):
    rng, found = np.random.default_rng(0), []
    for _ in range(150):
        member = np.concatenate([rng.permutation(100) % 10 != np.arange(10)[:, None] for _ in range(4)])
        record = LeaveOutRuns(n=90, masks=member.astype(np.uint8), losses=losses(member, rng))
        reruns = record.risks(limits=limits, deterministic=True, confidence=0.95)
        found.append(population_risks(record, reruns, 100, limits, 0.95))
    for part, truth in (("test", test), ("gap", gap)):
        value, low, high = np.array([(x.value, x.low, x.high) for x in (getattr(one, part) for one in found)]).T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.9
        assert np.median(high - low) <= 1.5 * 2 * 1.96 * value.std()


def test_the_error_of_terms_counts_a_row_once_however_many_pairs_hold_it():
    terms = np.array([1.0, 2.0, 6.0])
    alone = np.sqrt(np.sum((terms - 3) ** 2)) / 3
    assert error_of_terms(terms, np.arange(3)) == pytest.approx(alone)
    assert error_of_terms(terms[None], np.arange(6)[None]) == pytest.approx(alone)
    assert error_of_terms(np.tile(terms, (4, 1)), np.tile(np.arange(3), (4, 1))) == pytest.approx(alone)


@pytest.fixture(scope="module")
def default():
    return mitrain.audit(nearest, coins(100), n_jobs=1)


def test_the_default_quotes_only_the_large_model_and_still_measures_information(default):
    assert default.metrics()["n"] == default.runs.n_of(default.bounds[default.headline].design) == 90
    assert default.to_dict()["setup"]["n_by_design"] == {"resample": 50, "supersample": 50, "leave_out": 90}
    assert {"e_cmi", "individual_evaluated", "leave_out_cmi"} <= default.information.keys()
    assert default.limited_by_rows


def test_rerun_intervals_lie_inside_those_for_the_population(default):
    reruns = mitrain.analyze(default.runs, intervals="rerun")
    pairs = [(reruns.information[name], found) for name, found in default.information.items()]
    pairs += [
        (getattr(reruns.designs[d], p), x) for d, risks in default.designs.items() for p, x in vars(risks).items()
    ]
    assert all(wide.low <= own.low and own.high <= wide.high for own, wide in pairs)
    assert reruns.risks.test.high - reruns.risks.test.low < (default.risks.test.high - default.risks.test.low) / 2
    with pytest.raises(mitrain.InputError):
        mitrain.analyze(default.runs, intervals="table")


def test_a_store_begun_on_half_the_table_resumes_there(tmp_path):
    options = {"loss": "squared", "budget": 20, "n_jobs": 1, "store": tmp_path}
    begun = mitrain.audit(mean, np.arange(40.0), n=20, **options)
    assert mitrain.audit(mean, np.arange(40.0), **options).metrics() == begun.metrics()


def test_a_store_gains_the_side_designs_under_a_larger_budget(tmp_path):
    options = {"loss": "squared", "n_jobs": 1, "store": tmp_path}
    assert list(mitrain.audit(mean, np.arange(40.0), budget=10, **options).designs) == ["leave_out"]
    assert "supersample" in mitrain.audit(mean, np.arange(40.0), budget=60, **options).designs


def test_steps_that_depend_on_n_give_each_design_the_bounds_of_its_own_n():
    learner = NoisyGD(lambda w, z: w - z, np.zeros(3), epochs=2, batch_size=10, lr=0.1, step_noise=0.05, clip=1.0)
    both, small, large = (
        mitrain.audit(learner, coins(100)[0], loss=mitrain.Loss("squared", clip=4), n_jobs=1, **sizes)
        for sizes in ({"n_resamples": 8}, {"n": 50, "n_resamples": 8, "n_supersamples": 0}, {"n": 90, "budget": 40})
    )
    assert both.bounds["pensia"].value == pytest.approx(small.bounds["pensia"].value) != np.inf
    assert both.information["trajectory_cmi"].value == pytest.approx(large.information["trajectory_cmi"].value)


def test_no_limit_is_kept_while_a_warning_doubts_the_numbers(default):
    X, y = coins(20)
    order = np.random.default_rng(0).permutation(200) % 20
    copies = mitrain.audit(nearest, (X[order], y[order]), groups=False, budget=10, n_jobs=1)
    assert [gate.reason.code for gate in gates({"": copies}, ["gap=1"]) if not gate.passed] == ["gate_doubts"]
    assert next(gates({"": default}, ["gap=1"])).passed


def test_four_runs_on_a_large_table_find_what_only_calibration_shows():
    """Each row has a level of its own, far larger than the shift that training gives it."""
    level = np.random.default_rng(0).normal(size=20_000)

    def loss(trained, rows):
        return level[rows] - 0.05 * np.isin(rows, trained["rows"])

    report = mitrain.audit(lambda rows, rng: {"rows": rows}, np.arange(20_000), loss=loss, budget=4, n_jobs=1)
    assert report.metrics()["auc_low"] > 0.7


def test_an_attack_without_calibration_claims_no_upper_limit():
    found = mitrain.audit(nearest, coins(400), n=20, budget=8, n_jobs=1).metrics()
    assert found["auc_high"] == found["tpr_at_1_percent_high"] == 1


def test_a_balanced_error_rate_keeps_its_intervals_and_headline_within_one():
    X, _ = coins(200)
    report = mitrain.audit(KNeighborsClassifier(1), (X, np.arange(200) % 50 == 0), loss="balanced_zero_one", budget=20)
    assert max(report.risks.test.high, report.risks.gap.high, report.metrics().get("bound_high", 0)) <= 1


def test_an_influence_on_an_error_rate_stays_within_one(default):
    ends = np.concatenate([default.influence(row)[["low", "high"]].to_numpy() for row in range(10)])
    assert np.abs(ends).max() <= 1 and np.all(ends[:, 0] < ends[:, 1])


def test_the_gap_of_a_choice_is_held_where_every_large_run_makes_the_same_one():
    """The learner returns the best of five columns of unit normal losses, shifted so that no two runs agree."""
    gap = 1.16296 / np.sqrt(90)  # The expected greatest of five standard normals is 1.16296.
    designs = [mitrain.designs.Supersample(n=50, n_supersamples=2, n_masks=10), layout(100).lead]

    def best(sample, rng):
        return {"column": sample.mean(axis=0).argmin(), "shift": sample.mean() / 100}

    def loss(model, rows):
        return rows[:, model["column"]] + model["shift"]

    tables = np.random.default_rng(0).normal(size=(40, 100, 5))
    found = [mitrain.audit(best, table, loss=loss, designs=designs, n_jobs=1).risks.gap for table in tables]
    assert np.mean([one.value < gap / 10 for one in found]) > 0.1  # Too many to give up on.
    assert np.mean([one.low <= gap <= one.high for one in found]) >= 0.9


@pytest.mark.parametrize("sizes", [{"n": 0.9, "budget": 20}, {"budget": 10}])
def test_the_gap_of_a_choice_is_held_without_runs_on_half_the_table(sizes):
    gap = 1 / np.sqrt(90 * np.pi)  # The expected greater of two standard normals is 1/√π.

    def better(sample, rng):
        return {"column": sample.mean(axis=0).argmin(), "shift": sample.mean() / 100}

    def loss(model, rows):
        return rows[:, model["column"]] + model["shift"]

    tables = np.random.default_rng(0).normal(size=(20, 100, 2))
    found = [mitrain.audit(better, table, loss=loss, n_jobs=1, **sizes).risks.gap for table in tables]
    assert np.mean([one.value < gap / 10 for one in found]) > 0.3
    assert np.mean([one.low <= gap <= one.high for one in found]) >= 0.9


def test_the_resample_designs_intervals_reach_the_gap_that_drawn_rows_mask():
    report = mitrain.audit(nearest, coins(400), n=200, n_supersamples=0, n_resamples=30, n_jobs=1)
    risks = report.designs["resample"]
    assert risks.gap.value == pytest.approx(0.5 * np.exp(-0.5), abs=0.03)
    assert min(risks.gap.high, risks.test.high) >= 0.5


def test_a_lucky_table_does_not_hide_what_a_vote_reveals():
    """Of 200 fair coins 113 show 1, which is within chance. One of 100 fair coins tells a vote about 1/(100π) nats."""
    coins = np.random.default_rng(0).permutation(200) < 113
    loss = mitrain.Loss(lambda w, rows: rows != w, range=(0, 1))
    options = {"n": 100, "n_supersamples": 0, "n_resamples": 200, "smoothing": False, "n_jobs": 1}
    report = mitrain.audit(lambda rows, rng: int(rows.sum() > 50), 1 * coins, loss=loss, **options)
    assert report.information["individual"].value < 1 / (100 * np.pi) < report.information["individual"].high


def test_noise_that_is_new_in_every_run_is_not_counted_as_the_tables():
    rng, widths = np.random.default_rng(0), []
    for _ in range(30):
        member = np.concatenate([rng.permutation(200) % 10 != np.arange(10)[:, None] for _ in range(10)])
        record = LeaveOutRuns(n=180, masks=member.astype(np.uint8), losses=rng.normal(size=member.shape))
        gap = population_risks(
            record, record.risks(limits=None, deterministic=False, confidence=0.95), 200, None, 0.95
        ).gap
        widths.append(gap.high - gap.low)
    assert np.median(widths) <= 1.5 * 2 * 1.96 * np.sqrt(1 / 2_000 + 1 / 18_000)


def test_information_from_a_rare_class_is_as_uncertain_as_the_count_of_that_class():
    """Five rows of 200 carry the mean's variance, which makes I(W;S) = ½ ln(1 + 25·variance) at this noise."""
    learner, rows = mitrain.learners.GaussianGibbs(gamma=1250, prior_std=1e3), 1.0 * (np.arange(200) < 5)
    found = mitrain.audit(learner, rows, n=100, n_supersamples=0, n_resamples=200, smoothing=False, n_jobs=1)
    assert found.information["global"].high > np.log1p(25 * 0.05 * 0.95) / 2
