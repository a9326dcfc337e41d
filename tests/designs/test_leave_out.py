import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import entr
from scipy.stats import binom
from sklearn.datasets import load_iris
from sklearn.model_selection import RepeatedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import mitrain
from mitrain.estimators.leave_out import safe_share

TABLE = np.random.default_rng(0).normal(size=100)


def mean(sample, rng):
    return sample.mean()


def remember(sample, rng):
    return set(sample.tolist())


FORGOTTEN = mitrain.Loss(lambda kept, sample: 1.0 - np.isin(sample, list(kept)), range=(0, 1))


def test_the_gap_of_a_mean_is_that_of_sampling_without_replacement():
    report = mitrain.audit(mean, TABLE, n=0.9, loss="squared")
    exact = 2 * TABLE.var(ddof=1) / 90
    assert list(report.designs) == ["leave_out"] and report.runs.setup.n == 90
    reruns = mitrain.analyze(report.runs, intervals="rerun").risks.gap
    assert report.risks.gap.low < reruns.low < exact < reruns.high < 2 * exact
    assert report.headline == "leave_out_second_moment" and report.bounds[report.headline].value > exact
    assert report.information["leave_out_cmi"].kind == "lower"
    assert report.bounds["leave_out_root"].status == "unavailable"


def test_a_round_holds_out_every_example_once():
    masks = mitrain.rerun(mean, TABLE, n=80, loss="squared", budget=23).leave_out.masks
    assert masks.shape == (20, 100)
    assert (masks.reshape(4, 5, 100).sum(axis=1) == 4).all() and (masks.sum(axis=1) == 80).all()


@pytest.mark.parametrize("budget", [10, 40])
def test_a_memorizer_reveals_the_whole_entropy_of_its_mask(budget):
    report = mitrain.audit(remember, np.arange(100), n=0.9, loss=FORGOTTEN, budget=budget)
    assert report.information["leave_out_cmi"].value == pytest.approx(entr(0.1) + entr(0.9))
    assert (report.risks.gap.value, report.bounds["leave_out_kl"].value) == pytest.approx((1, 1))


def test_the_test_loss_agrees_with_repeated_cross_validation():
    X, y = load_iris(return_X_y=True)
    X = X[:, :2] + 1e-3 * np.random.default_rng(0).normal(size=(150, 2))
    model = KNeighborsClassifier(1)
    folds = 1 - cross_val_score(model, X, y, cv=RepeatedKFold(n_splits=5, n_repeats=20, random_state=0)).mean()
    test = mitrain.audit(model, (X, y), n=0.8, budget=40, intervals="rerun").risks.test
    assert test.low < folds < test.high < test.low + 0.05


def test_groups_are_held_out_whole():
    groups = np.arange(100) // 4
    report = mitrain.audit(remember, groups, groups=groups, n=0.8, loss=FORGOTTEN, budget=10)
    assert report.runs.leave_out.masks.shape == (10, 25) and report.risks.gap.value == 1


def test_stores_and_plans_give_the_same_runs(tmp_path):
    options = {"n": 0.9, "loss": mitrain.Loss("squared", clip=4), "budget": 12}
    trained = mitrain.audit(mean, TABLE, store=tmp_path / "store", record={"z": lambda w, z: z}, **options)
    np.testing.assert_array_equal(trained.runs.leave_out.records["z"][3], TABLE)
    assert mitrain.load(tmp_path / "store").to_dict() == trained.to_dict()
    for path in mitrain.plan(TABLE, tmp_path / "plan", **options):
        job = json.loads(path.read_text())
        losses = (TABLE[job["evaluate"]] - TABLE[job["train"]].mean()) ** 2
        (tmp_path / "plan" / "results" / path.name).write_text(json.dumps({"losses": losses.tolist()}))
    np.testing.assert_allclose(mitrain.load(tmp_path / "plan").runs.leave_out.losses, trained.runs.leave_out.losses)
    (tmp_path / "store" / "runs" / "leave_out-7.npz").unlink()
    assert mitrain.load(tmp_path / "store").runs.leave_out.count == 7


@pytest.mark.parametrize(
    ("n", "options", "design", "size"),
    [
        (0.5, {}, "supersample", 49),
        (50, {}, "leave_out", 50),
        (0.999, {}, "leave_out", 98),
        (90, {"n_supersamples": 0}, "resample", 90),
    ],
)
def test_n_chooses_the_design(n, options, design, size):
    runs = mitrain.rerun(mean, TABLE[:99], n=n, loss="squared", budget=10, **options)
    assert (list(runs.designs), runs.setup.n) == ([design], size)


@pytest.mark.parametrize(("n", "message"), [(100, "n=0.9"), (1.0, "share below 1"), (np.nan, "share below 1")])
def test_an_n_that_leaves_nothing_out_is_refused(n, message):
    with pytest.raises(mitrain.InputError, match=message):
        mitrain.audit(mean, TABLE, n=n, loss="squared")


def test_a_sweep_may_cross_from_one_design_to_the_other():
    result = mitrain.sweep(mean, TABLE, over="n", values=[0.2, 0.9], loss="squared", budget=10)
    assert set(result.to_frame()["design"].dropna()) >= {"supersample", "leave_out"}
    assert [row[0] for row in result._document().summary[0].rows] == ["0.2", "0.9"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 260),
    st.sampled_from([10, 0.9]),
    st.sampled_from([{}, {"n_supersamples": 0}, {"n_supersamples": 3}, {"n_masks": 7}, {"n_resamples": 6}]),
    st.booleans(),
)
def test_a_budget_is_kept_and_mostly_spent_or_the_least_is_named(budget, n, sizes, stateful):
    calls, scratch = [], np.zeros(1)

    def fit(sample, rng):
        calls.append(1)
        # An array that training changes makes the audit spend a run on a check.
        scratch[0] += stateful
        return sample.mean()

    try:
        mitrain.rerun(fit, TABLE, n=n, loss="squared", budget=budget, n_jobs=1, **sizes)
    except mitrain.InputError as error:
        least = int(str(error).split("budget=")[1].split()[0].rstrip(",."))
        assert len(calls) <= budget < least
        for refused in range(budget, least - stateful):
            with pytest.raises(mitrain.InputError):
                mitrain.rerun(mean, TABLE, n=n, loss="squared", budget=refused, **sizes)
        mitrain.rerun(mean, TABLE, n=n, loss="squared", budget=least, **sizes)
    else:
        assert 0.7 * budget - 1 <= len(calls) <= budget


@pytest.mark.parametrize("rounds", [4, 9, 10, 30])
@pytest.mark.parametrize("folds", [2, 3, 10])
def test_the_corrected_information_is_never_too_small_on_average(rounds, folds):
    rates = np.geomspace(1e-3, 0.5, 30)
    rates = np.concatenate([[0, 1], rates, 1 - rates])[:, None]

    def information(outside, inside):
        entropy = [entr(p) + entr(1 - p) for p in (outside, inside, inside + (outside - inside) / folds)]
        return entropy[2] - entropy[1] - (entropy[0] - entropy[1]) / folds

    def plug_in(count):
        outs, ins = np.arange(count + 1), np.arange(count * (folds - 1) + 1)
        values = information(outs[:, None] / count, ins / ins[-1])
        return binom.pmf(outs, count, rates) @ values @ binom.pmf(ins, ins[-1], rates).T

    corrected = plug_in(rounds) - safe_share(rounds) * (rounds - 1) * (plug_in(rounds - 1) - plug_in(rounds))
    assert (corrected >= information(rates, rates.T) - 1e-12).all()
