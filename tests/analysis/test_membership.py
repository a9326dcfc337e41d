import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr, ndtri
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

import mitrain
from mitrain.analysis.membership import measure_membership
from mitrain.estimators.membership import Attack, MembershipTable, Roc
from mitrain.findings import Findings
from mitrain.render import summary

LN2 = math.log(2)
# Runs, examples and runs in a round: a supersample, several rounds of leaving out a tenth, and a single one.
DESIGNS = [(12, 200, 1), (30, 200, 10), (10, 200, 10)]


def cells(rng, runs, size, round_size):
    if round_size == 1:
        member = (rng.integers(2, size=(runs, size // 2, 1)) == np.arange(2)).reshape(runs, size)
    else:
        turns = np.arange(round_size)[:, None]
        member = np.concatenate([rng.permutation(size) % round_size != turns for _ in range(runs // round_size)])
    return MembershipTable(member, np.zeros(runs, int), np.arange(size)[None])


def shifted(shift, shape=(2, 30, 200), seed=0):
    """Runs whose losses tell nothing, and whose scores have each row's own level and scale."""
    rng = np.random.default_rng(seed)
    masks = rng.integers(2, size=shape)
    level, scale = rng.normal(size=(shape[0], 1, shape[2], 2)), rng.uniform(0.1, 0.2, (shape[0], 1, shape[2], 2))
    scores = level + scale * (rng.normal(size=(*shape, 2)) + shift * (masks[..., None] == np.arange(2)))
    return mitrain.Runs.from_arrays(masks, np.zeros(scores.shape), scores=scores)


def test_the_attack_nears_the_best_test_between_normal_laws_and_is_not_hushed_up():
    report = mitrain.analyze(shifted(2.0))
    found = report.to_dict()["membership"]
    best = {"auc": ndtr(2 / math.sqrt(2)), "tpr_at_1_percent": ndtr(2 + ndtri(0.01))}
    for key, most in best.items():
        assert 0.85 * most < found[key]["value"]
        assert found[key]["low"] < most
        assert report.metrics()[key] == found[key]["value"]
    best_guess = LN2 - binom.entropy(1, ndtr(-1))
    assert 0.8 * best_guess < found["fano"]["low"] < best_guess < report.information["score_cmi"].value
    assert "No information was detected" not in report.conclusion
    assert summary.leakage(report) == "high"
    assert "ROC curve" in report._repr_html_()


def test_a_failed_attack_is_no_proof_and_missing_scores_are_named():
    runs = shifted(0.0)
    assert summary.leakage_line(mitrain.analyze(runs)).fields["remark"].code == "no_proof"
    bare = mitrain.analyze(mitrain.Runs.from_arrays(runs.supersample.masks, runs.supersample.losses))
    assert bare.unmeasured["score_cmi"].code == "no_scores"
    assert bare.to_dict()["membership"]["attacked"] == "losses"


@pytest.mark.parametrize("name", ["store-1", "plan-1"])
def test_what_was_stored_before_scores_says_that_it_has_none(name):
    assert "No scores were recorded" in mitrain.load(Path(__file__).parents[1] / "data/formats" / name).details()


@pytest.mark.parametrize("design", DESIGNS)
def test_a_learner_that_ignores_its_data_is_not_accused(design):
    covered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        drawn = cells(rng, *design)
        # All scores of a run move together, as those of a small random model do.
        scores = rng.normal(size=(design[0], 2)) @ rng.normal(size=(2, design[1]))
        auc = Roc(drawn, Attack(drawn, scores, design[2]).on_every_run()).auc(0.95)
        covered += auc.low <= 0.5 <= auc.high
    assert covered >= 18


@pytest.mark.parametrize("design", DESIGNS)
def test_randomized_response_keeps_its_epsilon(design):
    limits = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        drawn = cells(rng, *design)
        answers = drawn.member ^ (rng.random(drawn.member.shape) < 1 / (1 + math.exp(2)))
        roc = Roc(*Attack(drawn, answers * 1.0, design[2]).on_half)
        limits.append(roc.epsilon(drawn.member.mean(), 1e-5, 0.95))
    assert np.mean(np.array(limits) > 2) <= 0.05
    assert np.median(limits) > 1.2


@pytest.mark.parametrize("design", DESIGNS[:2])
def test_a_runs_own_memberships_have_no_part_in_its_attack(design):
    rng = np.random.default_rng(0)
    drawn, scores = cells(rng, *design), rng.normal(size=design[:2])
    other = dataclasses.replace(drawn, member=np.concatenate([~drawn.member[:1], drawn.member[1:]]))
    one, two = (Attack(each, scores, design[2]).on_every_run() for each in (drawn, other))
    assert np.array_equal(one[0], two[0])
    assert not np.array_equal(one[-1], two[-1])


def test_the_rates_of_a_known_statistic_are_covered():
    hits = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        drawn = cells(rng, 20, 400, 1)
        statistic = drawn.member + 0.6 * rng.normal(size=(20, 1)) + 0.8 * rng.normal(size=(20, 400))
        roc = Roc(drawn, statistic.astype(np.float32))
        truths = (roc.auc(0.95), ndtr(0.5**0.5)), *((roc.tpr(f, 0.95), ndtr(1 + ndtri(f))) for f in (0.01, 0.001))
        hits.append([found.low <= truth <= found.high for found, truth in truths])
    assert np.mean(hits, axis=0).min() >= 0.9
    assert roc.auc(0.95).value == pytest.approx(roc_auc_score(drawn.member.ravel(), statistic.ravel()), abs=1e-4)


def test_an_estimate_below_the_fano_bound_is_overruled():
    masks = np.random.default_rng(0).integers(2, size=(1, 20, 100))
    runs = mitrain.Runs.from_arrays(masks, masks[..., None] != np.arange(2))
    findings = Findings(confidence=0.95, information={"e_cmi": mitrain.Estimate(0.1, 0.05, 0.2, "estimate")})
    measure_membership(runs, findings)
    assert 0.6 < findings.information["e_cmi"].value < LN2
    assert "withdrawn" in findings.warnings[0] and not findings.information["e_cmi"].feeds_bounds
    assert not mitrain.analyze(runs).warnings


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(1, 2), st.integers(2, 5), st.integers(1, 4), st.sampled_from([0, 1e-40, 1, 1e300]), st.integers(0, 9)
)
def test_any_runs_give_numbers_in_order(pools, count, pairs, scale, seed):
    rng = np.random.default_rng(seed)
    scores = scale * rng.normal(size=(pools, count, pairs, 2)).round()
    runs = mitrain.Runs.from_arrays(rng.integers(2, size=scores.shape[:3]), scores > 0, scores=scores)
    findings = Findings(confidence=0.95)
    measure_membership(runs, findings)
    found = json.loads(json.dumps(findings.sections["membership"].json, allow_nan=False))
    for key in ("auc", "tpr_at_1_percent", "tpr_at_0_1_percent", "information"):
        assert 0 <= found[key]["low"] <= found[key]["value"] <= found[key]["high"] <= 1


def test_all_masks_do_not_give_each_other_away():
    def loss(first, sample):
        return (first * sample) % 2

    options = {"n": 4, "n_supersamples": 1, "n_masks": "all", "n_resamples": 0, "n_jobs": 1}
    auc = mitrain.audit(lambda sample, rng: 1, np.arange(8), loss=loss, **options).sections["membership"].metrics["auc"]
    assert auc.low <= 0.5 <= auc.high


@pytest.mark.parametrize(
    "options", [{"budget": 16}, {"budget": 10, "n": 0.9}, {"budget": 16, "groups": np.arange(400) // 2}]
)
def test_extra_trees_give_their_members_away_though_they_hardly_err(options):
    from sklearn.datasets import load_digits
    from sklearn.ensemble import ExtraTreesClassifier

    images, labels = load_digits(return_X_y=True)
    report = mitrain.audit(ExtraTreesClassifier(15), (images[:400], labels[:400]), n_jobs=1, **options)
    assert report.metrics()["auc"] > 0.9
    assert report.metrics()["epsilon_lower"] > 2
    assert report.rows()["exposure"].median() > 0.7
