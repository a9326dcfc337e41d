import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from scipy.stats import binom, binomtest
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor
from typer.testing import CliRunner

import mitrain
from mitrain.analysis.membership import Attacked
from mitrain.checks.shift import shift_p_value
from mitrain.cli.app import app
from mitrain.data.sources import Table
from mitrain.estimators.membership import MembershipTable, Roc, best_attack


def drawn(seed, size=200):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(size, 3))
    return X, (rng.random(size) < expit(2 * X[:, 0])).astype(int)


TRAIN, TEST = drawn(0), drawn(1)
MODEL = KNeighborsClassifier(3).fit(*TRAIN)


def test_the_error_and_its_limits_are_the_binomial_ones():
    report = mitrain.audit_model(MODEL, TRAIN, TEST)
    found, errors = report.metrics(), int((MODEL.predict(TEST[0]) != TEST[1]).sum())
    assert (found["test_low"], found["test_high"]) == pytest.approx(tuple(binomtest(errors, 200).proportion_ci()))
    assert found["gap"] == pytest.approx(MODEL.score(*TRAIN) - MODEL.score(*TEST))
    assert binom.cdf(errors, 200, found["risk_bound"]) == pytest.approx(0.05)
    assert report.information["model_score_cmi"].kind == "lower"
    rows = report.rows()
    assert found["auc"] == pytest.approx(roc_auc_score(rows["member"], rows["exposure"]), abs=0.005)
    ones, line = rows[rows["label"] == 1], report.by().iloc[1]
    assert line["attack_auc"] == pytest.approx(roc_auc_score(ones["member"], ones["exposure"]), abs=0.005)
    assert line["risk"] == pytest.approx(ones["loss"][~ones["member"]].mean())


def test_a_bounded_loss_gets_the_hold_out_certificate_and_an_unbounded_one_none():
    found = mitrain.audit_model(MODEL, TRAIN, TEST, loss="brier").metrics()
    assert found["risk_bound"] == pytest.approx(mitrain.certify.hold_out(MODEL, TEST, loss="brier").risk_bound)
    assert "risk_bound" not in mitrain.audit_model(Ridge().fit(*TRAIN), TRAIN, TEST).metrics()


@pytest.mark.parametrize("columns", [slice(None), 1])
def test_saved_probabilities_give_what_the_model_does(columns):
    saved = [(MODEL.predict_proba(X)[:, columns], np.array(["no", "yes"])[y]) for X, y in (TRAIN, TEST)]
    own = mitrain.audit_model(MODEL, TRAIN, TEST).metrics()
    assert mitrain.audit_model(None, *saved).metrics() == pytest.approx(own, abs=0.005)


def test_references_cost_their_budget_and_strengthen_the_attack():
    sizes = []

    def fit(sample, rng):
        sizes.append(len(sample[1]))
        return KNeighborsClassifier(3).fit(*sample)

    report = mitrain.audit_model(MODEL, TRAIN, TEST, budget=4, learner=fit, n_jobs=1)
    assert sizes == [200] * 4
    assert report.metrics()["auc"] > mitrain.audit_model(MODEL, TRAIN, TEST).metrics()["auc"]


@pytest.mark.parametrize("container", [pd.DataFrame, sparse.csr_matrix])
def test_a_regressor_that_interpolates_is_found_out(container):
    train, test = ((container(X), X[:, 0] + y) for X, y in (TRAIN, TEST))
    report = mitrain.audit_model(DecisionTreeRegressor().fit(*train), train, test, budget=2, n_jobs=1)
    assert report.metrics()["auc"] > 0.98


def test_a_model_that_ignores_its_data_is_not_accused(monkeypatch):
    monkeypatch.setattr("mitrain.analysis.model_auditing.shift_p_value", lambda *_: 1.0)
    covered = 0
    for seed in range(40):
        saved = [(expit(X[:, 0]), y) for X, y in (drawn(2 * seed, 150), drawn(2 * seed + 1, 50))]
        found = mitrain.audit_model(None, *saved).metrics()
        covered += found["auc_low"] <= 0.5 <= found["auc_high"]
    assert covered >= 36


@pytest.mark.parametrize("shifted", [(TEST[0] + [0, 1, 0], TEST[1]), (TEST[0], 1 - TEST[1])], ids=["X", "y given X"])
def test_leakage_is_withheld_if_the_test_rows_differ_in_law(shifted):
    report = mitrain.audit_model(MODEL, TRAIN, shifted)
    assert report.unmeasured["model_score_cmi"].code == "shifted_rows"
    assert "auc" not in report.metrics()
    assert report.rows()["exposure"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "options", "code"),
    [
        ((MODEL, TRAIN, TRAIN), {}, "test_rows_trained_on"),
        ((MODEL, TRAIN, drawn(1, 5)), {}, "model_needs_rows"),
        ((MODEL, TRAIN, (TEST[0][:, :2], TEST[1])), {}, "train_unlike_test"),
        ((MODEL, TRAIN, TEST), {"groups": (range(200), range(199, 399))}, "model_groups_unfit"),
        ((MODEL.predict, TRAIN, TEST), {"budget": 2}, "references_need_learner"),
        ((None, TRAIN, TEST), {}, "columns_are_not_classes"),
    ],
)
def test_refusals_name_their_cause(arguments, options, code):
    with pytest.raises(mitrain.InputError) as refusal:
        mitrain.audit_model(*arguments, **options)
    assert refusal.value.args[0].code == code


def test_an_audit_of_a_fitted_model_says_that_it_retrains_clones():
    for learner, fitted in ((MODEL, True), (KNeighborsClassifier(3), False)):
        notes = mitrain.audit(learner, TRAIN, budget=4, n_jobs=1).notes
        assert ("retrains_clones" in [note.code for note in notes]) == fitted


def test_the_command_reads_saved_predictions_and_gates(tmp_path):
    files = [str(tmp_path / name) for name in ("train.csv", "test.csv")]
    for file, (X, y) in zip(files, (TRAIN, TEST), strict=True):
        pd.DataFrame({"y": y, "p": MODEL.predict_proba(X)[:, 1]}).to_csv(file, index=False)
    saving = ["--out", str(tmp_path / "a.html"), "--name-rows", "--json", "--fail-above", "auc=0.5"]
    result = CliRunner().invoke(app, ["audit-model", *files, "--target", "y", "--prediction", "p", *saving])
    assert result.exit_code == 3
    assert json.loads(result.stdout)["designs"]["model"]["test"]["value"] == pytest.approx(1 - MODEL.score(*TEST))


@pytest.mark.parametrize("grouping", [[], ["--groups", "site"]])
def test_the_command_names_the_lines_of_grouped_rows(tmp_path, grouping):
    files = [str(tmp_path / name) for name in ("train.csv", "test.csv", "rows.csv")]
    for file, (X, y) in zip(files, (repeated(TRAIN, 2), repeated(TEST, 2)), strict=False):
        pd.DataFrame({"y": y, "p": expit(X[:, 0]), "site": X[:, 1]}).to_csv(file, index=False)
    options = ["--target", "y", "--prediction", "p", "--scoring", "f1", "--rows", files[2], *grouping]
    assert "Test f1" in CliRunner().invoke(app, ["audit-model", *files[:2], *options]).stdout
    assert set(pd.read_csv(files[2])["line"]) == set(range(2, 402, 2))


def test_an_audit_has_the_attack_by_class_and_names_the_exposed_one():
    X, y = np.arange(300.0)[:, None], (np.random.default_rng(0).random(300) < 0.1).astype(int)

    class Remembering:
        """It is sure of the rare class's training rows, and otherwise ignores its data."""

        def __init__(self, sample, rng):
            self.chances = rng.uniform(0.1, 0.4, 300)
            self.chances[sample[0][sample[1] == 1, 0].astype(int)] = 0.9

        def predict_proba(self, X):
            return np.c_[1 - self.chances, self.chances][X[:, 0].astype(int)]

    options = {"n_supersamples": 2, "n_masks": 8, "n_resamples": 0, "n": 100, "loss": "brier", "n_jobs": 1}
    report = mitrain.audit(lambda sample, rng: Remembering(sample, rng), (X, y), **options)
    common, rare = report.by().to_dict("records")
    assert common["attack_auc_low"] < 0.5 < common["attack_auc_high"]
    assert rare["attack_auc"] > 0.95
    assert report.to_dict()["membership"]["exposed_class"] == "1"


def test_a_slices_auc_counts_only_its_own_scores_in_every_pool():
    rng = np.random.default_rng(0)
    cells = MembershipTable(rng.random((8, 30)) < 0.5, np.arange(2).repeat(4), np.array([range(30), range(10, 40)]))
    ratios, chosen = (rng.normal(size=(8, 30)) + cells.member).astype(np.float32), rng.random(40) < 0.4
    own = chosen[cells.examples][cells.pool]
    found = Attacked(cells, ratios, (cells, ratios), np.arange(40)).within(chosen, 0.95)["attack_auc"]
    assert found.value == pytest.approx(roc_auc_score(cells.member[own], ratios[own]), abs=0.002)


def roc_of(member, guesses):
    rows = np.arange(len(member))
    return Roc(MembershipTable(member[:, None], rows, rows[:, None]), guesses[:, None].astype(np.float32))


def test_epsilon_has_the_p_value_of_steinke_nasr_and_jagielski():
    member = np.arange(1000) < 500
    guesses = member ^ (np.arange(1000) % 10 == 0)
    epsilon = roc_of(member, guesses).epsilon(0.5, 1e-4, 0.95)
    law = binom(500, expit(epsilon))
    alpha = max((law.cdf(449) - law.cdf(449 - i)) / i for i in range(1, 451))
    # The level is shared between guessing members and guessing the others.
    assert 0.95 * 0.025 < law.sf(449) + 2 * 1000 * 1e-4 * alpha <= 0.025 * 1.001


def test_what_delta_reveals_is_not_taken_for_epsilon():
    """Each membership is shown with chance δ, and otherwise nothing is: that is (0, δ)-DP."""
    overstated = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        member = rng.random(2000) < 0.5
        guesses = (2.0 * member - 1) * (rng.random(2000) < 0.02)
        overstated += roc_of(member, guesses).epsilon(0.5, 0.02, 0.95) > 0
    assert overstated <= math.ceil(0.05 * 40)


def repeated(rows, times=5):
    return tuple(np.repeat(part, times, axis=0) for part in rows)


def errors_of(report):
    return {key: value for key, value in report.metrics().items() if key.startswith(("test", "gap", "risk_bound"))}


@pytest.mark.parametrize("budget", [0, 2])
def test_copies_count_once_and_a_copy_of_a_training_row_is_no_test_row(budget):
    train, test = repeated(TRAIN, 2), repeated([np.r_[a, b[:50]] for a, b in zip(TEST, TRAIN, strict=True)])
    report = mitrain.audit_model(MODEL, train, test, budget=budget, n_jobs=1)
    assert errors_of(report) == pytest.approx(errors_of(mitrain.audit_model(MODEL, TRAIN, TEST)))
    assert "model_copies" in [warning.code for warning in report.warnings]
    assert "duplicate_rows" in mitrain.audit_model(MODEL, train, test, groups=False).doubts


@pytest.mark.parametrize("saved", [False, True])
def test_a_class_that_was_oversampled_before_the_split_is_refused(saved):
    """Nearly all of that class would leave the test rows, and take this model's errors along."""
    X, y = drawn(2, 600)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(600), 1 + 3 * y))
    train, test = ((expit(X[part, 0] - 2) if saved else X[part], y[part]) for part in np.array_split(rows, 2))
    with pytest.raises(mitrain.InputError) as refusal:
        mitrain.audit_model(None if saved else lambda X: 1 * (X[:, 0] > 2), train, test)
    assert refusal.value.args[0].code == "copies_unlike_others"


@pytest.mark.filterwarnings("error")
def test_a_rate_of_false_positives_above_one_finds_every_member():
    member, rows = np.array([[False], [True]]), np.arange(2)
    assert Roc(MembershipTable(member, rows, rows[:, None]), np.float32([[1], [-1]])).tpr_at(9) == 1


def test_a_few_copies_count_once_beside_many_training_rows():
    train, test = drawn(2, 5000), drawn(1, 20)
    found, plain = (mitrain.audit_model(MODEL, train, rows) for rows in (repeated(test, 2), test))
    assert errors_of(found) == pytest.approx(errors_of(plain))


def test_saved_predictions_count_copies_once_but_not_ties_by_chance():
    train, test = ((expit(X[:, 0]), y) for X, y in (TRAIN, TEST))
    found, plain = (mitrain.audit_model(None, train, rows) for rows in (repeated(test), test))
    assert errors_of(found) == pytest.approx(errors_of(plain))
    rng = np.random.default_rng(0)
    leaves = expit(rng.normal(size=300) * 6)
    tied = [(chances, 1 * (rng.random(500) < chances)) for chances in rng.choice(leaves, (2, 500))]
    assert mitrain.audit_model(None, *tied).runs.groups is None
    with pytest.raises(mitrain.InputError) as refusal:
        mitrain.audit_model(None, train, tuple(np.r_[a[:40], b] for a, b in zip(train, test, strict=True)))
    assert refusal.value.args[0].code == "test_rows_trained_on"
    floored = [(np.maximum(chances, 0.2), y) for chances, y in (train, repeated(test))]
    with pytest.raises(mitrain.InputError) as refusal:
        mitrain.audit_model(None, *floored)
    assert refusal.value.args[0].code == "saved_copies_among_ties"


def test_a_group_is_one_example():
    sites = np.arange(200) % 40
    report = mitrain.audit_model(MODEL, TRAIN, TEST, groups=(sites + 40, sites), budget=2, n_jobs=1)
    means = np.bincount(sites, MODEL.predict(TEST[0]) != TEST[1]) / 5
    assert report.metrics()["risk_bound"] == pytest.approx(mitrain.bounds.hold_out(means.mean(), n=40, delta=0.05))
    assert set(report.rows().query("member")["index"]) == set(range(40, 80))
    assert report.by(np.arange(400) < 200)["examples"].tolist() == [40, 40]


def test_scorers_have_scikit_learns_values():
    saved = [(MODEL.predict_proba(X), y) for X, y in (TRAIN, TEST)]
    for arguments in ((MODEL, TRAIN, TEST), (None, *saved)):
        found = mitrain.audit_model(*arguments, scoring=["roc_auc", "f1", "neg_brier_score"]).metrics()
        assert -found["test_neg_brier_score"] == pytest.approx(np.mean((saved[1][0][:, 1] - TEST[1]) ** 2))
        assert found["test_roc_auc"] == pytest.approx(roc_auc_score(TEST[1], saved[1][0][:, 1]))
        assert found["train_f1"] == pytest.approx(f1_score(TRAIN[1], MODEL.predict(TRAIN[0])))


@pytest.mark.parametrize("container", [list, pd.DataFrame, HashingVectorizer().transform])
@pytest.mark.parametrize("shifted", [False, True])
def test_a_change_of_topic_in_free_text_is_a_shift(container, shifted):
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghij"), (60, 5))])
    topics = [words[:40], words[20:] if shifted else words[:40]]
    texts = [" ".join([rng.choice(words), *rng.choice(topic, 6)]) for topic in topics for _ in range(100)]
    assert (shift_p_value(Table(container(texts)), np.arange(200) < 100) < 0.01) == shifted


def test_a_module_on_datasets_too_large_to_hold(monkeypatch):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, 1)
    sets = [torch.utils.data.StackDataset(X, X[:, 0] + y) for X, y in (TRAIN, TEST, (TEST[0] + 1, TEST[1]))]
    held = mitrain.audit_model(module, *sets[:2]).metrics()
    monkeypatch.setattr("mitrain.data.datasets.free", lambda: 0)
    assert mitrain.audit_model(module, *sets[:2]).metrics()["test"] == pytest.approx(held["test"])
    copied = torch.utils.data.ConcatDataset([sets[1]] * 2)
    assert mitrain.audit_model(module, sets[0], copied).metrics()["test_high"] == pytest.approx(held["test_high"])
    assert mitrain.audit_model(module, sets[0], sets[2]).unmeasured["model_score_cmi"].code == "shifted_rows"


def test_the_choice_of_an_attack_sees_only_the_known_memberships():
    rng = np.random.default_rng(0)
    member, known = np.arange(400) % 2 == 0, np.arange(400) < 200
    attacks = rng.normal(size=(3, 400)) + member * np.array([0 * known, known, 3 * ~known])
    assert np.allclose(best_attack(attacks, member, known), attacks[1, ~known])
    assert np.allclose(best_attack(attacks[::2], member, known), attacks[0, ~known])
