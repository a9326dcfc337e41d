import dataclasses
import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from sklearn.metrics import mutual_info_score, roc_auc_score

import mitrain
from mitrain.analysis.rows import memorized_rows
from mitrain.data.losses import LossFacts
from mitrain.designs.resample import ResampleRuns
from mitrain.designs.supersample import SupersampleRuns
from mitrain.errors import InputError
from mitrain.estimators.supersample.terms import Terms
from mitrain.runs.runs import Runs, Setup

LN2 = math.log(2)


def record(masks, losses, limits=(0, 1), deterministic=None, **parts):
    setup = Setup(
        learner="", data="", population="table", n=masks.shape[2], loss=LossFacts(name="", range=limits), seed=0
    )
    design = SupersampleRuns(n=setup.n, masks=masks.astype(np.uint8), losses=losses.astype(float), **parts)
    return Runs(setup=setup, designs={"supersample": design}, deterministic=deterministic)


def analysis(*arrays, method="corrected", **options):
    report = mitrain.analyze(record(*arrays, **options), estimator=method)
    return dataclasses.replace(report, bounds={k: b for k, b in report.bounds.items() if b.design == "supersample"})


def channel(trained, held_out, shape=(5, 30, 250), seed=0):
    rng = np.random.default_rng(seed)
    masks = rng.integers(2, size=shape)
    return masks, rng.random((*shape, 2)) < np.where(masks[..., None] == np.arange(2), trained, held_out)


def ends(result):
    return np.array([result.low, result.value, result.high])


def test_an_interpolating_channel_has_the_closed_forms():
    found = analysis(*channel(0, 0.1))
    gap = found.designs["supersample"].gap
    assert gap.low <= 0.1 <= gap.high
    assert found.bounds["interpolating"].value == pytest.approx(gap.value)
    for name in ("e_cmi_root", "ld_mi_root"):
        assert found.bounds[name].low <= math.sqrt(0.2 * LN2) <= found.bounds[name].high
    assert found.bounds["second_moment"].value == pytest.approx(gap.value * math.sqrt(2 * LN2))
    assert found.bounds["e_cmi_kl"].value == pytest.approx(2 * (1 - 2**-0.1), rel=0.05)


def test_enumeration_gives_the_exact_ladder_of_a_majority_vote():
    # Each pair holds a 0 and a 1, so the mask is the sample; the learner predicts its majority.
    masks = np.array(list(itertools.product((0, 1), repeat=5)))[None]
    votes = (masks.sum(axis=2) > 2).astype(int)
    predictions = np.broadcast_to(votes[..., None, None], (1, 32, 5, 2))
    found = analysis(
        masks, predictions != np.arange(2), deterministic=True, predictions=predictions, keys=votes, exhaustive=True
    )
    agreement = binom.sf(1, 4, 0.5)
    each = LN2 - binom.entropy(1, agreement)
    assert found.designs["supersample"].gap.value == pytest.approx(2 * agreement - 1)
    for name, value in {"cmi": LN2, "f_cmi": each, "e_cmi": each, "ld_mi": each, "single_loss": each}.items():
        assert found.information[name].kind == "exact"
        assert ends(found.information[name]) == pytest.approx(value)
    assert ends(found.bounds["cmi_root"]) == pytest.approx(math.sqrt(2 * LN2 / 5))
    assert ends(found.bounds["cmi_linear"]) == pytest.approx(2 * (1 - agreement) + 3 * LN2 / 5)
    assert found.bounds["cmi_linear"].status == "vacuous"
    assert found.runs_to_halve == {}


def test_another_range_rescales_every_bound():
    masks, losses = channel(0, 0.2, (3, 12, 60))
    parts = {"predictions": losses.astype(int), "keys": masks[:, :, 0]}
    unit, wide = analysis(masks, losses, **parts), analysis(masks, 4 * losses - 1, limits=(-1, 3), **parts)
    for name, bound in unit.bounds.items():
        assert bound.status == wide.bounds[name].status == "ok"
        assert ends(wide.bounds[name]) == pytest.approx(4 * ends(bound) - (bound.on == "expected_risk"))


def test_the_published_protocol_is_the_mean_of_plug_in_roots():
    masks, losses = channel(0.1, 0.2, (2, 30, 20))
    found = analysis(masks, losses, predictions=losses.astype(int), method="plug-in")
    counts = [mutual_info_score(masks[k, :, i], losses[k, :, i] @ [1, 2]) for k in range(2) for i in range(20)]
    assert found.bounds["f_cmi_mean_root"].value == pytest.approx(np.sqrt(2 * np.array(counts)).mean())


def test_the_mean_of_roots_gains_when_few_pairs_are_memorized():
    found = analysis(*channel(0, np.arange(250)[:, None] < 25))
    assert 0.1 * math.sqrt(2 * LN2) <= found.bounds["e_cmi_mean_root"].high
    assert found.bounds["e_cmi_mean_root"].value < found.bounds["e_cmi_root"].value / 2


def test_an_unbounded_loss_keeps_its_information_and_the_second_moment():
    rng = np.random.default_rng(0)
    points, masks = rng.standard_normal((8, 1, 20, 2)), rng.integers(2, size=(8, 30, 20))
    means = np.take_along_axis(points, masks[..., None], axis=-1).mean(axis=2, keepdims=True)
    found = analysis(masks, (points - means) ** 2, limits=None, predictions=means + 0 * points)
    gap = found.designs["supersample"].gap
    assert gap.low <= 2 / 20 <= gap.high
    assert [name for name, bound in found.bounds.items() if bound.status != "unavailable"] == ["second_moment"]
    assert found.bounds["second_moment"].value >= gap.value
    assert found.bounds["e_cmi_root"].reason.code == "no_loss_range"
    assert found.information["e_cmi"].warnings[0].code == "rounded_loss"
    assert found.information["f_cmi"].kind == "lower"


def test_a_gap_that_lives_in_the_tail_of_a_continuous_loss_is_bounded():
    # Bins by quantile would put the rare large losses with the ordinary ones, and miss most of the gap.
    masks, spikes = channel(0, 0.1)
    losses = np.where(spikes, 1.0, np.random.default_rng(1).random(spikes.shape) / 100)
    found = analysis(masks, losses, predictions=losses)
    assert found.information["e_cmi"].value > 0.04
    assert found.bounds["e_cmi_root"].low > 0.1
    assert found.bounds["f_cmi_root"].status == "unavailable"


@pytest.mark.parametrize("method", ["corrected", "plug-in"])
def test_predictions_that_do_not_settle_the_loss_give_no_f_cmi_bound(method):
    # The class is always right, and only the confidence, which was not recorded, shows the mask.
    masks, unsure = channel(0.1, 0.6, (2, 30, 20))
    found = analysis(masks, unsure / 5, predictions=np.zeros(unsure.shape, dtype=int), method=method)
    assert found.bounds["e_cmi_root"].status == "ok"
    for name in ("f_cmi_root", "f_cmi_mean_root"):
        assert found.bounds[name].status == "unavailable"
        assert found.bounds[name].reason.code == "prediction_incomplete"


def test_information_that_rounding_loses_is_flagged_and_the_gap_still_bounded():
    masks, held_out = channel(0, 1, (2, 30, 50))
    losses = np.random.default_rng(1).random((2, 30, 50, 1)) / 2 + 1e-4 * held_out
    losses[0, 0, 0] = held_out[0, 0, 0]
    losses[0, 1:20, 0] += np.arange(19)[:, None] / 100 * held_out[0, 1:20, 0]
    found = analysis(masks, losses)
    for name in ("e_cmi", "ld_mi", "single_loss"):
        # The held-out loss is always the larger, so the first two are ln 2 before rounding.
        assert found.information[f"{name}_rounded"].high < LN2 / 2
        assert (found.information[name].kind, found.information[name].high) == ("lower", LN2)
        assert found.information[name].warnings[0].code == "rounded_loss"
    assert found.bounds["second_moment"].value >= found.designs["supersample"].gap.value
    assert (found.bounds["e_cmi_root"].uses, found.bounds["e_cmi_root"].status) == (("e_cmi_rounded",), "ok")


@pytest.mark.parametrize("exact", [False, True])
def test_memorized_examples_that_no_supersample_held_are_allowed_for(exact):
    # If 5% of examples are memorized, then 5 supersamples of 6 pairs hold none with a chance of 4.6%.
    share, rng = 0.05, np.random.default_rng(0)
    masks = (
        np.tile(list(itertools.product((0, 1), repeat=6)), (5, 1, 1)) if exact else rng.integers(2, size=(5, 900, 6))
    )
    losses = np.zeros((*masks.shape, 2))
    found = analysis(masks, losses, deterministic=True, predictions=losses, keys=0 * masks[..., 0])
    pairs = 1 - (1 - share) ** 2
    assert found.designs["supersample"].gap.high >= share
    assert found.information["ld_mi"].high >= share * LN2
    assert found.information["cmi"].high >= 6 * pairs * LN2
    assert min(found.information[name].high for name in ("e_cmi", "f_cmi")) >= pairs * LN2
    assert found.bounds["e_cmi_mean_root"].high >= pairs * math.sqrt(2 * LN2)
    assert [name for name, bound in found.bounds.items() if not share <= bound.high < math.inf] == []


def test_the_mean_of_roots_pays_for_bits_that_never_changed():
    masks, _ = channel(0, 0, (1, 30, 100))
    masks[..., :10] = 1
    # These ten pairs are memorized, which their one bit cannot show.
    losses = (masks[..., None] != np.arange(2)) & (np.arange(100)[:, None] < 10)
    assert analysis(masks, losses).bounds["e_cmi_mean_root"].high >= 0.1 * math.sqrt(2 * LN2)


def test_two_supersamples_that_plainly_differ_get_students_interval():
    values = np.array([[0.0], [1.0]]) + np.random.default_rng(0).normal(scale=0.01, size=(2, 100))
    mean = Terms(values, None).estimate(0.95)
    assert mean.high - mean.value == pytest.approx(math.tan(0.475 * math.pi) / 2, rel=0.01)


def test_conditions_that_fail_say_what_to_do():
    masks, losses = channel(0.1, 0.2, (2, 10, 30))
    found = analysis(masks, losses, keys=np.arange(20).reshape(2, 10))
    assert found.bounds["interpolating"].reason.code == "not_interpolating"
    assert "hardly repeat" in found.bounds["cmi_root"].reason
    assert "n_masks" in analysis(masks[:, :2], losses[:, :2]).bounds["e_cmi_root"].reason
    leaky = dataclasses.replace(record(masks, losses, keys=masks[:, :, 0]), leak="a scaler")
    assert "cmi" in mitrain.analyze(leaky, confidence=0.95).unmeasured
    left_out = mitrain.analyze(
        Runs(setup=leaky.setup, designs={"resample": ResampleRuns(n=4, train=np.zeros(3), test=np.ones(3))})
    )
    assert all(
        bound.reason.code == "design_left_out" for bound in left_out.bounds.values() if bound.design == "supersample"
    )


def test_no_information_is_detected_in_a_learner_that_ignores_its_data():
    report = mitrain.analyze(Runs.from_arrays(*channel(0.3, 0.3)))
    assert "no information was detected" in report.conclusion.lower()
    assert math.sqrt(2 * report.information["e_cmi"].high) < 0.12
    assert not report.rows()["memorized"].any()


def test_stacked_arrays_are_refused():
    masks, losses = channel(0.05, 0.2)
    with pytest.raises(InputError, match="whatever the mask"):
        mitrain.analyze(Runs.from_arrays(masks, np.where(masks[..., None] == 1, losses[..., ::-1], losses)))


def test_the_promised_runs_halve_the_interval():
    def widths(supersamples):
        found = [analysis(*channel(0.1, 0.3, (supersamples, 3, 50), seed)) for seed in range(30)]
        return np.mean([np.ptp(ends(each.designs["supersample"].gap)) for each in found]), found[0]

    before, found = widths(5)
    after, _ = widths(5 + found.runs_to_halve["supersample"] // 3)
    assert after / before == pytest.approx(0.5, abs=0.08)
    assert analysis(*channel(0.1, 0.3, (1, 10, 20))).notes[0].code == "one_supersample"


@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 8)),
    rates=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    continuous=st.booleans(),
    method=st.sampled_from(["corrected", "plug-in"]),
)
def test_any_runs_give_ordered_bounds_above_what_was_measured(seed, shape, rates, continuous, method):
    masks, losses = channel(*rates, shape, seed)
    losses = losses * (np.random.default_rng(seed).random(losses.shape) if continuous else 1)
    runs = record(masks, losses, predictions=losses, keys=masks[:, :, 0])
    found = mitrain.analyze(runs, confidence=0.95, estimator=method)
    risks = found.designs["supersample"]
    for name, bound in found.bounds.items():
        json.dumps(bound.to_dict(), allow_nan=False)
        assert bound.low <= bound.value <= bound.high, name
        if method == "corrected":
            assert bound.value >= (risks.test if bound.on == "expected_risk" else risks.gap).value - 1e-6, name
    rows = memorized_rows(runs, confidence=0.95)
    assert ((rows["low"] <= rows["information"]) & (rows["information"] <= rows["high"])).all()


def test_rows_pool_their_supersamples_and_keep_their_names():
    rng = np.random.default_rng(0)
    rows = np.array([[[0, 1], [2, 3]], [[4, 2], [1, 0]]])
    masks = rng.integers(2, size=(2, 30, 2))
    held_out = masks[..., None] != np.arange(2)
    runs = record(masks, held_out & (rows[:, None] == 2), rows=rows)
    table = memorized_rows(
        dataclasses.replace(runs, index=np.array(list("abcdef")), labels=np.arange(6) * 10), confidence=0.95
    )
    top = table.iloc[0]
    assert (top["row"], top["index"], top["label"], top["loss_in"], top["loss_out"]) == (2, "c", 20, 0, 1)
    assert top["information"] == pytest.approx(LN2)
    assert top["runs_in"] == np.sum(masks[0, :, 1] == 0) + np.sum(masks[1, :, 0] == 1)
    assert top["runs_in"] + top["runs_out"] == 60
    assert table["memorized"].tolist() == [True] + [False] * 5


@pytest.mark.parametrize("count", [1, 2, 30])
def test_a_row_tells_the_same_however_its_runs_fall_into_supersamples(count):
    rng = np.random.default_rng(0)
    rows = np.array([rng.permutation(20).reshape(10, 2) for _ in range(60 // count)])
    masks = rng.integers(2, size=(len(rows), count, 10))
    memorized = (masks[..., None] != np.arange(2)) & (rows[:, None] < 2)
    # Rows differ in scale by up to 10^38, and the noise cannot hide the two that are memorized.
    losses = (memorized + rng.random(memorized.shape) / 4) * 100.0 ** -(rows[:, None] * 7 % 20)
    table = memorized_rows(record(masks, losses, limits=None, rows=rows), confidence=0.95)
    assert set(table["row"][:2]) == set(table["row"][table["memorized"]]) == {0, 1}
    assert table["information"][:2].tolist() == pytest.approx([LN2, LN2])


def test_row_intervals_cover_and_information_has_little_bias():
    table = memorized_rows(record(*channel(0.2, 0.6, (1, 60, 500))), confidence=0.95)
    true = binom.entropy(1, 0.4) - (binom.entropy(1, 0.2) + binom.entropy(1, 0.6)) / 2
    assert np.mean((table["low"] <= true) & (true <= table["high"])) >= 0.95
    assert table["information"].mean() == pytest.approx(true, abs=0.005)
    assert list(table.columns[:3]) == ["supersample", "pair", "column"]


@pytest.mark.parametrize("loss", ["zero_one", "brier"])
def test_a_forest_memorizes_the_flipped_labels(loss):
    from sklearn.datasets import make_blobs
    from sklearn.ensemble import ExtraTreesClassifier

    points, labels = make_blobs(200, centers=[[0, 0], [6, 6]], random_state=0)
    flipped = np.arange(200) < 10
    report = mitrain.audit(
        ExtraTreesClassifier(5),
        (points, labels ^ flipped),
        loss=loss,
        n_supersamples=2,
        n_masks=30,
        n_resamples=0,
        n_jobs=1,
    )
    rows = report.rows()
    assert roc_auc_score(flipped[rows["row"]], rows["information"]) >= 0.98
    assert rows["memorized"][flipped[rows["row"]]].all()


def test_the_gap_of_runs_that_hardly_differ_allows_for_rare_ones():
    quiet = analysis(*channel(0, 0, (5, 30, 50)))
    assert quiet.designs["supersample"].gap.high > 0
    once = analysis(*channel(0, np.arange(150).reshape(5, 30, 1, 1) == 7, (5, 30, 50)))
    # The exact binomial limit for 1 event in 150 is 0.0366, and a symmetric interval would end at 0.024.
    assert once.designs["supersample"].gap.high > 0.035


def test_two_supersamples_cover_the_risk_of_a_learner_whose_pairs_move_together():
    def covers(rng):
        points, masks = rng.standard_normal((2, 1, 30, 2)), rng.integers(2, size=(2, 30, 30))
        # Every example's loss rises with the sum of the sample, whose mean is 0.
        sums = np.take_along_axis(points, masks[..., None], axis=-1).sum(axis=2, keepdims=True)
        draws = (sums + points)[..., 0].transpose(0, 2, 1)
        risk = Terms.of_mean(draws).estimate(0.95)
        return risk.low <= 0 <= risk.high

    assert sum(covers(np.random.default_rng(seed)) for seed in range(300)) >= 0.9 * 300


def test_the_means_of_roots_keep_the_ladders_order():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        masks, predictions = rng.integers(2, size=(2, 30, 100)), rng.integers(10, size=(2, 30, 100, 2))
        bounds = analysis(masks, predictions != 0, predictions=predictions).bounds
        assert (ends(bounds["f_cmi_mean_root"]) >= ends(bounds["e_cmi_mean_root"])).all()


def test_a_coin_that_repeats_itself_by_chance_is_not_charged_its_entropy():
    rng = np.random.default_rng(0)
    masks, coins = rng.integers(2, size=(5, 30, 20)), rng.integers(2, size=(5, 30))
    losses = rng.integers(2, size=(5, 1, 20, 2)) != coins[..., None, None]
    cmi = analysis(masks, losses, keys=coins, deterministic=True).information["cmi"]
    assert (cmi.low, cmi.kind) == (0, "upper")
