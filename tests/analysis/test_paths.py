import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats
from torch import nn

import mitrain
from mitrain.analysis import privacy
from mitrain.bounds.information import clipped_steps
from mitrain.findings import Findings
from mitrain.learners import SGLD, NoisyGD, TorchSGD, TorchSGLD
from mitrain.learners.batches import NO_ROW, batch_rows
from mitrain.learners.descent import PathSummary
from mitrain.subsampling import sampled_divergence

MEASURED = {"negrea", "haghifam", "trajectory_cmi_root", "trajectory_cmi_kl"}
ALL = MEASURED | {"clipped_steps"}
DISAGREES = mitrain.Loss(lambda w, z: w[0] * z < 0, range=(0, 1))
# W adds up its examples, so the law of every step is known.
SUMMING = NoisyGD(lambda w, z: -z, 0, steps=4, lr=1, step_noise=1, clip=1, vectorized=True)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)), RNG.integers(3, size=40)


def signs(size, rng):
    return rng.choice([-1.0, 1.0], size)


def audited(learner, data=signs, **options):
    defaults = {"n": 8, "loss": DISAGREES, "n_supersamples": 2, "n_masks": 2, "n_resamples": 0, "n_jobs": 1}
    return mitrain.audit(learner, data, **defaults | options)


def available(report):
    return {key for key in ALL if report.bounds[key].status != "unavailable"}


def summary(report):
    return PathSummary(*report.runs.supersample.records["path"].mean(axis=(0, 1)))


def divergence(shift, rate):
    def term(x):
        mixed = (1 - rate) * stats.norm.pdf(x) + rate * stats.norm.pdf(x - shift)
        return special.rel_entr(mixed, stats.norm.pdf(x))

    return integrate.quad(term, -12, 12 + shift, epsabs=1e-13)[0]


def bit_information(reach, rate=1.0):
    """Of a sign that shifts a standard normal by ±reach, with the chance `rate`."""
    x = np.linspace(-12 - reach, 12 + reach, 2001)
    up, down = ((1 - rate) * stats.norm.pdf(x) + rate * stats.norm.pdf(x - side * reach) for side in (1, -1))
    return np.trapezoid(special.rel_entr(up, (up + down) / 2), x)


@pytest.fixture(autouse=True)
def no_accountant(monkeypatch, request):
    if "epsilon" not in request.node.name:
        monkeypatch.setitem(sys.modules, "opacus.accountants", None)


def test_the_cap_has_its_worked_value():
    assert clipped_steps(steps=200, noise_multiplier=24) == pytest.approx(0.294628, abs=1e-6)
    report = audited(replace(SUMMING, steps=200, lr=0.5, clip=2, step_noise=0.03), n=800, n_supersamples=1)
    assert report.bounds["clipped_steps"].value == pytest.approx(0.294628, abs=1e-6)


@pytest.mark.parametrize(("shift", "rate"), [(0.05, 0.5), (1, 0.04), (3, 0.001), (8, 0.9)])
def test_a_sampled_step_has_the_divergence_of_its_mixture(shift, rate):
    assert sampled_divergence(shift, rate) == pytest.approx(divergence(shift, rate), rel=1e-6)


@given(st.floats(1e-3, 1e4), st.floats(1e-6, 0.999))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_sampling_divides_the_divergence_by_between_the_rate_and_its_square(shift, rate):
    ratio = sampled_divergence(shift, rate) / (shift**2 / 2)
    assert rate**2 * (1 - 1e-3) <= ratio <= rate * (1 + 1e-9)


@pytest.mark.parametrize("sizes", [{"n_supersamples": 30}, {"n_supersamples": 0, "n_resamples": 10}])
def test_full_batches_give_the_information_of_a_gaussian_channel(sizes):
    """Half the pairs differ, and four steps then shift their sum by ±2 × lr/n deviations."""
    n = 100
    # Wide rows, of which one entry counts, keep the neighbour estimators out of it.
    learner = replace(SUMMING, gradient=lambda w, z: -z[..., 0], lr=0.4 * n)
    loss = mitrain.Loss(lambda w, z: w[0] * z[:, 0] < 0, range=(0, 1))
    report = audited(learner, lambda size, rng: signs((size, 11), rng), n=n, loss=loss, **sizes)
    found, bounds = report.information["trajectory_cmi"], report.bounds
    assert found.low < bit_information(0.8) / 2 < found.high
    assert bounds["negrea"].value == pytest.approx(math.sqrt(4 * 0.4**2 / 2 * n / (n - 1) / 2), rel=0.01)
    assert bounds["trajectory_cmi_root"].low < bounds["haghifam"].value < math.sqrt(2 * 4 * 0.8**2 / 8 / 2)
    assert {bounds[key].design for key in ALL} == set(report.designs)


def test_poisson_batches_give_the_information_of_a_mixture():
    learner = replace(SUMMING, steps=1, order="poisson", batch_size=30, lr=60)
    report = audited(learner, n=100, n_supersamples=100)
    found, bounds = report.information["trajectory_cmi"], report.bounds
    assert found.low < bit_information(2, 0.3) / 2 < found.high < 1.2 * found.value
    assert bounds["haghifam"].value == bounds["trajectory_cmi_root"].value
    assert bounds["clipped_steps"].value == pytest.approx(math.sqrt(divergence(2, 0.3) / 2))
    assert 1 <= bounds["negrea"].value / bounds["clipped_steps"].value < 1.02


@pytest.mark.parametrize(("order", "batch_size"), [("shuffle", 3), ("fixed", 1), ("replacement", 6)])
def test_gradients_of_the_largest_norm_meet_the_cap(order, batch_size):
    report = audited(replace(SUMMING, order=order, batch_size=batch_size, steps=5), n_supersamples=60)
    cap = 2 * report.bounds["clipped_steps"].value ** 2
    assert summary(report).gradient_norm == pytest.approx(cap, rel=0.05 if order == "replacement" else 1e-9)


def test_one_step_comes_near_the_gap_even_on_a_table_of_two_rows():
    """The gap is Φ(η/s) − ½ on fresh examples, and twice that where the held-out row is always the other sign."""
    learner, gap = replace(SUMMING, steps=1, lr=0.1), stats.norm.cdf(0.1) - 0.5
    for data, truth in ((signs, gap), (np.array([-1.0, 1.0]), 2 * gap)):
        bounds = audited(learner, data, n=1).bounds
        assert all(truth < bounds[key].value < 1.26 * truth for key in ("negrea", "clipped_steps"))
    assert truth < bounds["haghifam"].value < 1.26 * truth


def test_the_leave_out_design_takes_its_ghosts_from_the_held_out_rows():
    """Of three orthogonal examples two are trained on, so a ghost is never the example itself."""
    learner = replace(SUMMING, init=np.zeros(3), steps=1)
    loss = mitrain.Loss(lambda w, z: z @ w < 0, range=(0, 1))
    bounds = audited(learner, np.eye(3), n=2, loss=loss).bounds
    assert bounds["haghifam"].design == "leave_out"
    assert bounds["haghifam"].value == pytest.approx(math.sqrt(2 * (2 / 4) / 8))
    assert bounds["clipped_steps"].value == pytest.approx(2 * 1 / (2 * 2))


def test_pairs_that_happened_to_reveal_nothing_leave_room_for_rare_ones():
    report = audited(replace(SUMMING, clip=None), lambda size, rng: np.zeros(size))
    assert report.information["trajectory_cmi"].value == 0
    assert all(report.bounds[key].high > 0.2 for key in MEASURED)


def test_a_checkpoint_has_the_bounds_of_a_shorter_run():
    first = audited(replace(SUMMING, checkpoints=[2])).checkpoints[0]
    shorter = audited(replace(SUMMING, steps=2))
    assert [first.bounds[key].value for key in ALL] == pytest.approx([shorter.bounds[key].value for key in ALL])


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_function_that_returns_the_mean_is_called_row_by_row(vectorized):
    rows = SGLD(lambda w, z: w - z, 0, steps=3, lr=0.5, temperature=0.1, batch_size=3, vectorized=vectorized)
    mean = replace(rows, gradient=lambda w, z: (w - z).mean(axis=-1))
    assert summary(audited(mean)) == pytest.approx(summary(audited(rows)))


@pytest.mark.parametrize(
    ("changes", "left", "reason"),
    [
        ({"clip": None}, MEASURED, "Set clip"),
        ({"gradient": lambda w, z: -z.mean(axis=1)}, set(), "Return a row for each"),
        ({"gradient": lambda w, z: (z.mean(axis=1, keepdims=True) - z) / 3}, set(), "affect each other"),
        ({"gradient": lambda w, z: -z * (np.arange(z.shape[1]) == 0)}, set(), "affect each other"),
        ({"gradient": lambda w, z: -z * np.random.rand(*z.shape)}, set(), "random"),  # noqa: NPY002
        ({"gradient": lambda w, z: -z.reshape(-1, 8, 1)[: len(w)] * np.ones((len(z), z.shape[1], 1))}, set(), "raised"),
        ({"step_noise": [1, 0, 1, 1]}, set(), "adds no noise"),
    ],
)
def test_bounds_are_withdrawn_where_their_conditions_fail(changes, left, reason):
    report = audited(replace(SUMMING, **changes), lambda size, rng: rng.normal(size=size))
    assert available(report) == left
    assert reason in report.bounds["clipped_steps"].reason
    assert not any(note.code == "dp_unaccounted" for note in report.notes)


def test_groups_are_not_followed():
    report = audited(SUMMING, np.arange(40.0), groups=np.arange(40) // 2)
    assert not available(report) and "group" in report.unmeasured["trajectory_cmi"]


def test_poisson_batches_take_each_row_independently():
    rows = batch_rows(np.random.default_rng(0).spawn(50), 6, 2, "poisson")
    taken = np.concatenate([(next(rows)[..., None] == np.arange(6)).sum(axis=1) for _ in range(300)])
    assert (
        stats.chisquare(
            np.bincount(taken @ 2 ** np.arange(6), minlength=64),
            [len(taken) * 2 ** (6 - pattern.bit_count()) / 3**6 for pattern in range(64)],
        ).pvalue
        > 0.01
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_poisson_sum_is_divided_by_its_expected_size(vectorized):
    learner = NoisyGD(lambda w, z: -z, 0, steps=30, lr=1, order="poisson", batch_size=2, vectorized=vectorized)
    sample, seed = 10.0 ** np.arange(5), np.random.default_rng(1).integers(2**63, size=5)[1]
    rows = batch_rows([np.random.default_rng(seed)], 5, 2, "poisson")
    used = np.concatenate([next(rows)[0] for _ in range(30)])
    assert NO_ROW in used
    found = next(iter(learner.fit_many([sample], [np.random.default_rng(1)])))[2].hypothesis
    assert found == pytest.approx(sample[used[used != NO_ROW]].sum() / 2)


def test_the_older_bounds_allow_for_poisson_batches():
    bounds = audited(replace(SUMMING, order="poisson", batch_size=1), n_resamples=2).bounds
    second_moment = stats.binom(8, 1 / 8).moment(2)
    assert bounds["pensia"].value == pytest.approx(math.sqrt(math.log1p(second_moment) / 8))
    assert {bounds[key].status for key in ("sgld_by_example", "gradient_variance")} == {"unavailable"}


class Wrapped(nn.Module):
    """A perceptron that is not recognized as one."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def perceptron():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 3)).double()


def of_network(learner):
    return audited(learner, (X, Y), loss="zero_one", n=7, n_supersamples=1)


@pytest.mark.parametrize(
    "options", [{"batch_size": 3}, {"clip": 0.5, "order": "poisson", "batch_size": 2, "followed_pairs": 4}]
)
def test_every_torch_engine_follows_alike(options):
    learner = TorchSGLD(perceptron, steps=3, lr=0.5, temperature=0.05, **options)
    by_hand = summary(of_network(learner))
    assert by_hand.exact > 0 and by_hand.separable
    wrapped = replace(learner, make_module=lambda: Wrapped(perceptron()))
    for other in (wrapped, replace(wrapped, chunk_size=1), replace(wrapped, criterion=nn.CrossEntropyLoss())):
        assert summary(of_network(other)) == pytest.approx(by_hand)


def test_one_row_of_another_weight_withdraws_the_bounds_although_it_is_not_followed():
    rare, options = (np.arange(40) == 0).astype(int), {"order": "poisson", "batch_size": 1, "followed_pairs": 1}
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 40.0, 1.0]).double())
    learner = TorchSGD(perceptron, steps=1, lr=0.1, step_noise=1, clip=1, criterion=weighted, **options)
    assert not available(audited(learner, (X, rare), loss="zero_one", n=39))


def test_torch_and_numpy_agree_on_what_the_noise_does_not_enter():
    def start():
        module = nn.Linear(3, 1, bias=False).double()
        nn.init.zeros_(module.weight)
        return module

    options, data = {"steps": 1, "lr": 0.5, "step_noise": 0.2, "clip": 2}, (X, Y * 1.0)
    in_numpy = NoisyGD(lambda w, b: 2 * (b[0] @ w - b[1])[:, None] * b[0], np.zeros(3), **options)
    in_numpy = replace(in_numpy, predict=lambda w, x: x @ w)
    first, second = (summary(audited(each, data, loss="squared")) for each in (in_numpy, TorchSGD(start, **options)))
    assert first[:4] == pytest.approx(second[:4])


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({"make_module": lambda: nn.Sequential(nn.Dropout(), nn.Linear(3, 3))}, {"clipped_steps"}),
        ({"transform": lambda x, generator: (x + x.roll(1, 0)) / 2}, set()),
        ({"criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 5.0]).double())}, set()),
        ({"objective": lambda module, x, y: module(x).mean(0).square().sum(), "clip": None}, set()),
        ({"make_module": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), "clip": None}, set()),
        ({"optimizer": torch.optim.Adam}, set()),
    ],
)
def test_torch_bounds_are_withdrawn_where_their_conditions_fail(changes, left):
    assert (
        available(of_network(replace(TorchSGD(perceptron, steps=2, lr=0.1, step_noise=1, clip=1), **changes))) == left
    )


def test_following_leaves_the_training_alone():
    learner = TorchSGD(lambda: Wrapped(perceptron()), steps=3, lr=0.5, step_noise=0.1, batch_size=3, chunk_size=1)
    few, many = (
        mitrain.rerun(learner, (X, Y), n=7, n_resamples=2, n_supersamples=count, n_masks=2, n_jobs=1).resample
        for count in (0, 1)
    )
    assert few.records["path"].any() and not many.records["path"].any()
    assert np.array_equal(few.weights, many.weights)


def test_epsilon_of_full_batches_is_that_of_one_gaussian_mechanism():
    """Balle and Wang 2018: T steps at the multiplier z are one release that an example shifts by √T/z."""
    pytest.importorskip("opacus")
    shift = 2 / 8

    def excess(epsilon):
        return (
            stats.norm.cdf(shift / 2 - epsilon / shift)
            - math.exp(epsilon) * stats.norm.cdf(-shift / 2 - epsilon / shift)
            - 1e-5
        )

    exact, found = optimize.brentq(excess, 0, 10), audited(SUMMING).to_dict()["privacy"]
    assert exact <= found["epsilon"] < exact + 0.03
    assert (found["noise_multiplier"], found["sampling_rate"], found["steps"], found["delta"]) == (8, 1, 4, 1e-5)
    assert "privacy" not in audited(replace(SUMMING, batch_size=4)).to_dict()


def test_a_schedule_is_accounted_at_less_noise_than_it_has(monkeypatch):
    monkeypatch.setattr(privacy, "_epsilon", lambda history, delta: history)
    schedule = np.linspace(1, 3, 100)
    levels, _, counts = np.transpose(privacy.dp_sgd_epsilon(schedule, rate=0.1, delta=1e-5))
    assert np.all((0.85 * schedule < (used := np.repeat(levels, counts.astype(int)))) & (used <= schedule))


def test_the_privacy_that_is_shown_is_no_better_than_that_accounted(monkeypatch):
    accounted, findings = [], Findings(confidence=0.95)
    monkeypatch.setattr(privacy, "_epsilon", lambda history, delta: accounted.append(delta) or 1.23412)
    privacy.add_privacy(np.ones(3), 0.1, 1e-6, findings)
    section = findings.sections["privacy"]
    assert section.finding.endswith("ε = 1.24 at δ = 1e-06.")
    assert list(section.tables[0].rows[0][:2]) == [1.24, *accounted] == [1.24, 1e-6]


def test_without_the_accountant_the_report_names_its_extra():
    privacy._epsilon.cache_clear()
    assert any(note.code == "dp_unaccounted" and "privacy" in note for note in audited(SUMMING).notes)
