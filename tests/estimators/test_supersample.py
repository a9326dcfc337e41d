import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr
from scipy.stats import binom
from sklearn.metrics import mutual_info_score

from mitrain.errors import InputError
from mitrain.estimators import evaluated_cmi, functional_cmi
from mitrain.estimators.supersample.cmi import enumerated_cmi, sampled_cmi
from mitrain.estimators.supersample.corrected import score
from mitrain.estimators.supersample.outcomes import rounded

LN2 = math.log(2)


def channel(seed, trained, held_out, shape=(1, 30, 250)):
    rng = np.random.default_rng(seed)
    masks = rng.integers(2, size=shape)
    return masks, rng.random((*shape, 2)) < np.where(masks[..., None] == np.arange(2), trained, held_out)


def truth(trained, held_out):
    joint = np.outer([trained, 1 - trained], [held_out, 1 - held_out])
    return entr((joint + joint.T) / 2).sum() - entr(joint).sum()


def all_masks(n):
    return np.array(list(itertools.product((0, 1), repeat=n)))[None]


def rms(values):
    return math.sqrt(np.mean(np.square(values)))


def test_the_channel_has_its_worked_value():
    assert truth(0.195, 0.221) == pytest.approx(0.00102590, abs=1e-8)


@pytest.mark.parametrize("size", [2, 3, 4, 7, 30, 64, 65, 500])
def test_a_score_is_unbiased_for_fair_and_for_certain_bits(size):
    ones = np.arange(size + 1)
    scores = score(ones, np.full(size + 1, size))
    assert binom.pmf(ones, size, 0.5) @ scores == pytest.approx(0, abs=1e-5)
    assert scores[[0, -1]] == pytest.approx(size * LN2)


@pytest.mark.parametrize(
    ("trained", "held_out", "share_of_plug_in"),
    [(0.3, 0.3, 1 / 8), (0.195, 0.221, 1 / 8), (0.1, 0.4, 1), (0, 0.1, 1.2)],
)
def test_error_coverage_and_width(trained, held_out, share_of_plug_in):
    draws, true = [channel(seed, trained, held_out) for seed in range(40)], truth(trained, held_out)
    results = [evaluated_cmi(*draw) for draw in draws]
    error = rms([result.value - true for result in results])
    assert error <= share_of_plug_in * rms([evaluated_cmi(*draw, method="plug-in").value - true for draw in draws])
    assert sum(result.low <= true + 1e-12 <= result.high for result in results) >= 35
    assert np.mean([result.high - result.low for result in results]) <= 6 * error
    assert {(result.kind, result.warnings) for result in results} == {("estimate", ())}


def test_plug_in_matches_scikit_learn():
    masks, losses = channel(0, 0.1, 0.4, (2, 30, 6))
    result = evaluated_cmi(masks, losses, method="plug-in")
    expected = [[mutual_info_score(masks[k, :, i], losses[k, :, i] @ [1, 2]) for i in range(6)] for k in range(2)]
    assert result.per_example == pytest.approx(np.array(expected))
    assert result.kind == "upper"


def test_a_memorizer_tells_everything_and_a_constant_nothing():
    assert evaluated_cmi(*channel(0, 0, 1, (5, 30, 250))).value == pytest.approx(LN2, abs=0.002)
    masks, losses = channel(0, 0.3, 0.3)
    constant = evaluated_cmi(masks, np.broadcast_to(losses[:, :1], losses.shape))
    assert constant.low == 0
    assert constant.value < 1e-3
    assert evaluated_cmi(masks, np.zeros_like(losses)).value == 0


def test_information_that_no_mean_shows_is_found():
    masks, losses = channel(0, 0, 1)
    backwards = np.arange(250)[:, None] % 2 == 0
    assert evaluated_cmi(masks, losses ^ backwards).value == pytest.approx(LN2, abs=0.005)


def test_supersamples_that_differ_widen_the_interval():
    rates = np.linspace(0.15, 0.6, 5)
    masks, losses = channel(0, 0.1, rates[:, None, None, None], (5, 30, 250))
    result = evaluated_cmi(masks, losses)
    assert result.high - result.low > 4 * np.std([truth(0.1, rate) for rate in rates]) / math.sqrt(5)
    assert "conditional" in evaluated_cmi(masks[:1], losses[:1]).method
    assert "conditional" not in result.method


def test_runs_that_leak_together_widen_the_interval():
    leaks = np.arange(30)[:, None, None] < 6
    together = evaluated_cmi(*channel(0, 0, np.where(leaks, 1, 0)))
    assert together.high - together.low > 3.5 * LN2 * math.sqrt(0.2 * 0.8 / 30)


def test_all_masks_are_exact_for_a_deterministic_learner():
    masks = all_masks(4)
    # Pair 0 shows its bit, pair 1 shows it when bit 0 is set, and the others show nothing.
    losses = np.zeros((1, 16, 4, 2))
    losses[0, :, 0] = np.eye(2)[1 - masks[0, :, 0]]
    losses[0, :, 1] = np.eye(2)[1 - masks[0, :, 1]] * masks[0, :, :1]
    result = evaluated_cmi(masks, losses, deterministic=True)
    assert result.per_example[0] == pytest.approx([LN2, LN2 / 2, 0, 0])
    assert (result.kind, result.low, result.high) == ("exact", result.value, result.value)
    unsure = evaluated_cmi(masks, losses)
    assert (unsure.kind, unsure.value) == ("upper", result.value)


def test_many_classes():
    rng = np.random.default_rng(0)
    masks = rng.integers(2, size=(5, 30, 250))
    guesses = rng.integers(10, size=(5, 30, 250, 2))
    ignoring = functional_cmi(masks, guesses)
    assert ignoring.low == 0
    assert ignoring.value < functional_cmi(masks, guesses, method="plug-in").value / 8
    # The label, 0, when trained on, and a guess otherwise: the bit is hidden only when the guess is 0 too.
    knowing = functional_cmi(masks, np.where(masks[..., None] == np.arange(2), 0, guesses))
    assert knowing.low <= 0.9 * LN2 <= knowing.high


def test_outcomes_that_never_repeat_count_in_full():
    rng = np.random.default_rng(0)
    masks = rng.integers(2, size=(1, 30, 100))
    hidden = 2 * rng.integers(10**6, size=(1, 30, 100, 2)) + masks[..., None]
    result = functional_cmi(masks, hidden)
    assert (result.kind, result.high) == ("upper", LN2)
    assert result.value > 0.95 * LN2
    sometimes = np.where(rng.random((1, 30, 100, 1)) < 0.3, hidden, rng.integers(2, size=hidden.shape))
    assert functional_cmi(masks, sometimes).high >= 0.3 * LN2


@pytest.mark.parametrize("share", [0.02, 0.06])
def test_a_few_outcomes_that_never_repeat_stay_under_the_upper_end(share):
    def result(rng):
        masks = rng.integers(2, size=(1, 30, 250))
        telling = 2 * rng.integers(1, 10**6, size=(1, 30, 250, 2)) + masks[..., None]
        coins = rng.integers(2, size=telling.shape)
        return functional_cmi(masks, np.where(rng.random((1, 30, 250, 1)) < share, telling, coins))

    results = [result(np.random.default_rng(seed)) for seed in range(20)]
    assert sum(each.high >= share * LN2 for each in results) >= 19
    assert np.median([each.value for each in results]) > share * LN2 / 2


def test_rare_outcomes_that_tell_more_than_common_ones_stay_under_the_upper_end():
    def covers(rng):
        # Each example favours a few of 10 classes, and in 5% of the runs that train on it a few others.
        held_out, other = rng.dirichlet(np.full(10, 0.05), size=(2, 1500, 2))
        trained = 0.95 * held_out + 0.05 * other
        joint = [one[:, 0, :, None] * two[:, 1, None] for one, two in ((trained, held_out), (held_out, trained))]
        true = np.sum(entr(sum(joint) / 2) - sum(map(entr, joint)) / 2) / 1500
        masks = rng.integers(2, size=(1, 30, 1500))
        laws = np.where((masks[..., None] == np.arange(2))[..., None], trained, held_out)
        result = functional_cmi(masks, np.sum(laws.cumsum(axis=-1) < rng.random((1, 30, 1500, 2, 1)), axis=-1))
        return result.low <= true <= result.high

    assert sum(covers(np.random.default_rng(seed)) for seed in range(20)) >= 18


def test_class_names_are_classes():
    masks, losses = channel(0, 0.1, 0.4, (1, 30, 40))
    names = np.array(["cat", "dog"])[losses.astype(int)]
    assert functional_cmi(masks, names) == functional_cmi(masks, names.astype(object)) == functional_cmi(masks, losses)


@pytest.mark.parametrize("estimator", [evaluated_cmi, functional_cmi])
def test_continuous_values_give_a_lower_estimate(estimator):
    masks, losses = channel(0, 0, 0.5)
    # The whole part tells ln 2 half of the time, and the fraction nothing.
    result = estimator(masks, losses + np.random.default_rng(1).random(losses.shape))
    assert result.kind == "lower"
    assert 0.05 < result.low <= result.value <= LN2 / 2
    assert result.warnings[0].code == "binned"


def test_rounding_keeps_every_mean():
    column = np.random.default_rng(0).lognormal(size=31)
    grid = np.array([column.min(), np.median(column), column.max()])
    means = grid[rounded(np.broadcast_to(column, (1, 20_000, 2, 31)))].mean(axis=(0, 1, 2))
    assert means == pytest.approx(column, abs=4 * np.ptp(column) / 2 / math.sqrt(40_000))


@pytest.mark.parametrize("order", [1, -1])
def test_train_test_stacking_is_refused_and_the_advice_mends_it(order):
    masks, losses = channel(0, 0.05, 0.2)
    stacked = np.where(masks[..., None] == 1, losses[..., ::-1], losses)
    with pytest.raises(InputError, match="whatever the mask"):
        evaluated_cmi(masks, stacked[..., ::order])
    assert np.array_equal(np.where(masks[..., None] == 1, stacked[..., ::-1], stacked), losses)


def test_a_lopsided_channel_that_follows_the_mask_is_accepted():
    masks, _ = channel(0, 0, 0)
    assert evaluated_cmi(masks, np.stack([masks, 0 * masks], axis=-1)).value == pytest.approx(LN2, abs=0.005)


def test_a_bit_that_never_changed_is_named_and_paid_for():
    masks, losses = channel(0, 0.3, 0.3, (1, 30, 10))
    masks[:, :, 3] = 1
    result = evaluated_cmi(masks, losses)
    assert np.isfinite(result.per_example).all()
    assert result.warnings[0].code == "stuck_mask_bits"
    assert result.warnings[0].fields.items() >= {"stuck": 1, "pairs": 10}.items()
    assert result.high >= LN2 / 10
    assert evaluated_cmi(0 * masks, losses).high == LN2


def test_bits_that_stay_the_same_by_chance_draw_no_warning():
    masks, losses = channel(0, 0.3, 0.3, (5, 4, 200))
    assert (masks.all(axis=1)).any()
    assert "stuck_mask_bits" not in [warning.code for warning in evaluated_cmi(masks, losses).warnings]


def test_masks_that_are_no_coin_flips_draw_a_warning():
    masks, losses = channel(0, 0.3, 0.3)
    assert evaluated_cmi(np.tile(masks, (1, 2, 1)), np.tile(losses, (1, 2, 1, 1))).warnings[0].code == "repeated_masks"
    assert evaluated_cmi(masks | losses[..., 0], losses).warnings[-1].code == "unfair_masks"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda masks, losses: (masks[0], losses[0]), r"masks\[None\]"),
        (lambda masks, losses: (2 * masks - 1, losses), "other than 0 and 1"),
        (lambda masks, losses: (masks, losses[..., 0]), "these masks need"),
        (lambda masks, losses: (masks[:, :3], losses[:, :3]), "at least 4"),
        (lambda masks, losses: (masks, np.where(losses, np.nan, 0)), "must be finite"),
        (lambda masks, losses: (masks, np.where(losses, None, 0)), "must be finite"),
        (lambda masks, losses: (masks, np.where(losses, "a", "b")), "real numbers"),
        (lambda masks, losses: (masks, losses * 1j), "real numbers"),
        (lambda masks, losses: ([[[0, 1], [0]]], losses), "ragged"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        evaluated_cmi(*change(*channel(0, 0.3, 0.3, (1, 10, 5))))


@pytest.mark.parametrize("option", [{"method": "ksg"}, {"confidence": 95}, {"deterministic": "no"}])
def test_bad_options_are_refused(option):
    with pytest.raises(InputError):
        evaluated_cmi(*channel(0, 0.3, 0.3, (1, 10, 5)), **option)


@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(st.integers(1, 3), st.integers(4, 80), st.integers(1, 12)),
    rates=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_results_are_ordered_and_ignore_run_order_scale_and_type(seed, shape, rates):
    masks, losses = channel(seed, *rates, shape)
    kept = masks.copy(), losses.copy()
    result = evaluated_cmi(masks, losses)
    assert 0 <= result.low <= result.value <= result.high <= LN2
    assert result.per_example.mean() == pytest.approx(result.value, abs=1e-9)
    other = evaluated_cmi(masks[:, ::-1].astype(float).tolist(), (7 * losses[:, ::-1] - 3).astype(np.float32))
    assert (other.value, other.low, other.high) == pytest.approx((result.value, result.low, result.high), abs=1e-7)
    assert np.array_equal(masks, kept[0]) and np.array_equal(losses, kept[1])


def test_enumerated_cmi_is_the_entropy_of_the_output():
    count = all_masks(10).sum(axis=2)
    assert enumerated_cmi(count, confidence=0.95).value == pytest.approx(binom.entropy(10, 0.5))
    assert enumerated_cmi(np.arange(1024)[None], confidence=0.95).value == pytest.approx(10 * LN2)


def test_sampled_cmi_brackets_the_entropy():
    keys = np.random.default_rng(0).geometric(0.5, size=(20, 200))
    # At a confidence near 0 the lower end is the entropy estimate itself.
    assert sampled_cmi(keys, n=50, deterministic=True, confidence=1e-9).low == pytest.approx(2 * LN2, abs=0.05)
    result = sampled_cmi(keys, n=50, deterministic=True, confidence=0.95)
    assert result.kind == "upper"
    assert 1.2 < result.low <= 2 * LN2 <= result.value <= result.high < 2
    assert sampled_cmi(keys, n=50, deterministic=False, confidence=0.95).low == 0


def test_rare_outputs_that_spell_out_the_mask_are_paid_for():
    def high(rng):
        keys = np.where(rng.random((5, 30)) < 0.03, rng.integers(1, 2**60, size=(5, 30)), 0)
        return sampled_cmi(keys, n=60, deterministic=True, confidence=0.95).high

    true = entr(0.03) + entr(0.97) + 0.03 * 60 * LN2
    assert sum(high(np.random.default_rng(seed)) >= true for seed in range(100)) >= 93
    assert sampled_cmi(np.arange(30)[None], n=60, deterministic=True, confidence=0.95).kind == "lower"


def test_rare_classes_that_tell_stay_within_the_interval():
    """Each example favours a few of 20 classes, and when trained on it slips to a few others in 3% of the runs."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        held_out, other = rng.dirichlet(np.full(20, 0.05), size=(2, 250, 2))
        trained = 0.97 * held_out + 0.03 * other
        first, second = (a[:, 0, :, None] * b[:, 1, None] for a, b in [(trained, held_out), (held_out, trained)])
        information = np.sum(entr((first + second) / 2) - (entr(first) + entr(second)) / 2) / 250

        masks = rng.integers(2, size=(1, 30, 250))
        laws = np.where((masks[..., None] == np.arange(2))[..., None], trained, held_out)
        found = functional_cmi(masks, rng.multinomial(1, laws).argmax(axis=-1))
        assert information <= found.high < 0.2


@pytest.mark.parametrize("labels", [[0, 1, 2], [-1, 7, 900], [0.5, 1.5, -2.0]])
def test_predictions_determine_losses_unless_one_run_departs(labels):
    from mitrain.estimators.supersample.outcomes import predictions_determine_losses

    rng = np.random.default_rng(0)
    codes = rng.permuted(np.tile(np.arange(6) % 3, (2, 5, 2, 1)), axis=-1)
    predictions, losses = np.array(labels)[codes], np.take_along_axis(rng.random((2, 5, 2, 3)), codes, axis=-1)
    assert predictions_determine_losses(predictions, losses * (1 + 1e-8 * rng.random(losses.shape)))
    for run in range(6):
        changed = losses.copy()
        changed[1, 3, 0, run] += 0.01
        assert not predictions_determine_losses(predictions, changed)
