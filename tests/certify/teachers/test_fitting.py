import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr
from sklearn.datasets import load_breast_cancer

from mitrain.certify.teachers import QuantizedNetwork, QuantizedPrior, certify_network, fit_teacher, load_network
from mitrain.certify.teachers.fitting import POWER, loss_and_gradient
from mitrain.certify.teachers.network import Rescaling
from mitrain.errors import InputError

FIXTURE = Path(__file__).with_name("network_format_1.json")


def rings(size, seed):
    x = np.random.default_rng(seed).normal(size=(size, 2))
    return x * [1000, 0.01] + [0, 7], np.digitize(np.hypot(*x.T), [0.9, 1.5])


@pytest.fixture(scope="module")
def fitted():
    return fit_teacher(rings(5000, 0), hidden=(12,), steps=1500, restarts=1, tried=4)


def test_certificate_holds_and_is_useful_on_badly_scaled_features(fitted):
    assert fitted.network.error(rings(50_000, 1)) < fitted.risk_bound < 0.35
    assert set(fitted.network.parameters) <= set(range(-8, 8))
    assert fitted.nats == pytest.approx(fitted.network.bits * math.log(2))
    q, p = fitted.train_error, fitted.risk_bound
    assert rel_entr([q, 1 - q], [p, 1 - p]).sum() == pytest.approx((fitted.nats + math.log(4 / 0.05)) / 5000)


def test_a_real_table():
    assert fit_teacher(load_breast_cancer(return_X_y=True), hidden=(), steps=600, restarts=1).train_error < 0.04


def test_random_labels_are_vacuous():
    rng = np.random.default_rng(0)
    result = fit_teacher((rng.normal(size=(100, 10)), rng.integers(2, size=100)), steps=500, restarts=1)
    assert result.train_error < 0.1
    assert result.vacuous
    assert "vacuous" in str(result)


def test_a_bound_above_the_constant_predictors_error_is_vacuous():
    rng = np.random.default_rng(0)
    always_zero = QuantizedNetwork(QuantizedPrior(inputs=2, hidden=()), [0, 0, 0, 0])
    result = certify_network(always_zero, (rng.normal(size=(5000, 2)), rng.random(5000) < 0.02))
    assert result.risk_bound < 0.05
    assert result.vacuous


def test_oversampled_rows_count_once(fitted):
    x, y = rings(100, 0)
    assert not fitted.warnings
    copied = certify_network(fitted.network, (x.repeat(10, axis=0), y.repeat(10)))
    assert copied.risk_bound == certify_network(fitted.network, (x, y)).risk_bound
    assert copied.warnings[0].code == "copies_counted_once"


def test_saved_network_gives_the_same_certificate(fitted, tmp_path):
    network = load_network(fitted.save(tmp_path / "teacher.json"))
    assert certify_network(network, rings(5000, 0), tried=4).to_dict() == fitted.to_dict()


def test_format_1_still_opens():
    network = load_network(FIXTURE)
    x = np.random.default_rng(0).normal(size=(200, 2)) * [1, 8] + [5, 0]
    a, b = 2 * (x[:, 0] - 5), x[:, 1] / 4
    assert np.array_equal(network.predict(x), np.maximum(a + b, 0) + np.maximum(a - b, 0) > 1)
    shape, flag, exponents, offsets, shrink = 5 * 3, 1, 1 + 3 + 3 + 5, 3 + 1 + 7, 3
    assert network.bits == pytest.approx(shape + flag + exponents + offsets + shrink + 12 * math.log2(3))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("-1, 1]", "-1, 9]", "do not fit"), ("[5, 0]", "[5.5, 0]", "integers only"), ('t": 1', 't": 2', "later mitrain")],
)
def test_damaged_files_are_refused(tmp_path, old, new, reason):
    (tmp_path / "bad.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(InputError, match=reason):
        load_network(tmp_path / "bad.json")


def test_code_lengths_obey_krafts_inequality():
    values = itertools.product(range(-3, 4), repeat=5)
    assert sum(2.0 ** -Rescaling(v[:2], v[2:4], v[4]).bits for v in values) <= 1
    total = 0
    for inputs, hidden, classes, levels in itertools.product((1, 2, 3), [(), (1,), (2,), (1, 1)], (2, 3), (3, 4, 5)):
        prior = QuantizedPrior(inputs=inputs, hidden=hidden, classes=classes, levels=levels)
        total += levels**prior.size * 2 ** -QuantizedNetwork(prior, np.zeros(prior.size)).bits
    assert total <= 0.5


@given(st.lists(st.integers(1, 3), max_size=2), st.integers(2, 4))
def test_gradient_matches_finite_differences(hidden, classes):
    prior, rng = QuantizedPrior(inputs=2, hidden=hidden, classes=classes, levels=4), np.random.default_rng(0)
    x, y, weights = rng.normal(size=(9, 2)), rng.integers(classes, size=9), rng.random(9)

    def loss(state):
        values = x
        for depth, layer in enumerate(prior._layers(state[:-1])):
            values = (values @ layer[:-2] + layer[-2]).clip(0 if depth < len(hidden) else -np.inf)
            values = values * layer[-1] * prior._gain
        odds = np.exp(math.exp(state[-1]) * (np.column_stack([0 * values, values]) if classes == 2 else values))
        return np.average((1 - (odds[range(9), y] / odds.sum(axis=1)) ** POWER) / POWER, weights=weights)

    state = rng.normal(size=prior.size + 1)
    expected = [(loss(state + step) - loss(state - step)) / 2e-6 for step in 1e-6 * np.eye(len(state))]
    slope = loss_and_gradient(prior, state, x, y, weights)
    assert slope.gradient == pytest.approx(expected, abs=1e-5)
    assert slope.criterion == pytest.approx(loss(state), abs=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros((3, 2)), {}, "must be a pair"),
        (([[0.0], [math.nan]], [0, 1]), {}, "NaN"),
        (([["a"], ["b"]], [0, 1]), {}, "real numbers"),
        (([[0], [1]], [-1, 1]), {}, "holds -1"),
        (([[0], [1]], ["cat", "dog"]), {}, "holds 'cat'"),
        (([[0], [1]], [0]), {}, "one label for each row"),
        (([[0], [1]], [0, 1]), {"hidden": 8}, "one width for each layer"),
        (([[0], [1]], [0, 1]), {"hidden": (10**4, 10**4)}, "the limit"),
        (([[0], [1]], [0, 1]), {"levels": 2}, "levels is 2"),
        (([[0], [1]], [0, 1]), {"delta": 1}, "delta is 1"),
        (([[0], [1]], [0, 1]), {"tried": 0}, "tried is 0"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(InputError, match=message):
        fit_teacher(data, **options)


def test_a_certificate_is_not_mistaken_for_its_network(fitted):
    with pytest.raises(InputError, match=r"certificate\.network"):
        certify_network(fitted, rings(10, 0))


def test_a_price_makes_a_sparse_teacher_whose_bound_counts_its_file(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 100))
    data = x * np.where(np.arange(100) == 1, 1000, 1) + 50 * (np.arange(100) == 0), x[:, 0] + x[:, 1] > 0
    found = fit_teacher(data, hidden=(4,), steps=400, restarts=2)
    path = found.save(tmp_path / "teacher.code")
    assert found.nats == pytest.approx(8 * path.stat().st_size * math.log(2))
    assert found.network.bits < found.network.prior.size
    assert found.risk_bound < 0.2
    assert certify_network(load_network(path), data).to_dict() == found.to_dict()
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="damaged"):
        load_network(path)


def test_format_1_of_the_code_still_opens():
    assert load_network(FIXTURE.with_suffix(".code")).to_dict() == load_network(FIXTURE).to_dict()
