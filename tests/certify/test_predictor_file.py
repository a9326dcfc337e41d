import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from mitrain.certify import GaussianPosterior, LearntPrior, load_predictor, pac_bayes
from mitrain.errors import InputError

X = np.array([[(row * prime) % 101 - 50 for prime in (7, 31, 59)] for row in range(100)]) / 32
DATA = X, (X[:, 0] > 0).astype(int)
FORMAT_1 = Path(__file__).with_name("predictor_format_1.npz")


def make(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), activation(), nn.Linear(4, 2))


def rewritten(path, **changes):
    with np.load(FORMAT_1) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {name: change(arrays[name]) for name, change in changes.items()})
    return path


@pytest.mark.parametrize("prior", ["data-free", "private", LearntPrior(steps=30)])
def test_a_loaded_predictor_predicts_and_recomputes_the_same(prior, tmp_path):
    predictor = pac_bayes(make, DATA, prior=prior, posterior=GaussianPosterior(steps=30), draws=1000, seed=3)
    loaded = load_predictor(predictor.save(tmp_path / "predictor.npz"), make)
    assert loaded.to_dict() == loaded.recompute(DATA).to_dict() == predictor.to_dict()
    assert np.array_equal(loaded.predict(X, seed=0), predictor.predict(X, seed=0))
    assert json.loads(loaded.save(tmp_path / "report.json").read_text()) == predictor.to_dict()
    assert "error rate is at most" in loaded.save(tmp_path / "report.html").read_text(encoding="utf-8")


def test_format_1_still_opens_and_recomputes():
    predictor = load_predictor(FORMAT_1, make)
    saved = json.loads(FORMAT_1.with_suffix(".json").read_text())
    assert {name: predictor.to_dict()[name] for name in saved} == pytest.approx(saved)
    again = predictor.recompute(DATA, seed=1)
    assert again.warnings == ()
    assert again.sampled_error != predictor.certificate.sampled_error
    assert again.risk_bound == pytest.approx(predictor.risk_bound, abs=0.02)


def test_recomputing_notices_other_data():
    predictor = load_predictor(FORMAT_1, make)
    with pytest.raises(InputError, match="same order"):
        predictor.recompute((X[::-1], DATA[1][::-1]))
    negated = predictor.recompute((-X, DATA[1]))
    assert negated.warnings[0].code == "other_rows_certified"
    assert negated.sampled_error > 0.9
    with pytest.raises(InputError, match="same preprocessing"):
        predictor.predict(X[:, :2])


def test_the_kl_comes_from_the_weights_and_a_claimed_error_is_measured_again(tmp_path):
    def claim_no_errors(header):
        header = json.loads(str(header))
        header["certificate"]["sampled_error"] = 0.0
        return json.dumps(header)

    original = load_predictor(FORMAT_1, make).certificate
    edited = load_predictor(rewritten(tmp_path / "a.npz", header=claim_no_errors), make)
    assert edited.recompute(DATA).sampled_error == pytest.approx(original.sampled_error, abs=0.01)
    narrowed = load_predictor(rewritten(tmp_path / "b.npz", log_spread=lambda values: values - 3), make)
    assert narrowed.certificate.kl > original.kl + 50


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make(nn.ReLU), "another function"),
        (lambda: nn.Linear(3, 2), "do not fit"),
        (lambda: nn.Sequential(make()[0].requires_grad_(False), *make()[1:]), "trainable parameters differ"),
    ],
)
def test_another_architecture_is_refused(other, message):
    with pytest.raises(InputError, match=message):
        load_predictor(FORMAT_1, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": lambda text: str(text).replace('"format": 1', '"format": 3')}, "Upgrade mitrain"),
        ({"header": lambda text: "[]"}, "damaged"),
        ({"header": lambda text: str(text).replace('"delta": 0.05', '"delta": 1.2')}, "damaged"),
        ({"header": lambda text: str(text).replace('"draws": ', '"draws": 999999')}, "number of draws"),
        ({"shift": lambda values: values.astype(object)}, "damaged"),
        ({"shift": lambda values: values[1:]}, "damaged"),
        ({"log_spread": lambda values: values * np.nan}, "damaged"),
        ({"levels": lambda values: values + 0.001}, "damaged"),
        ({"rows": lambda values: np.tile(values, 2)}, "damaged"),
    ],
)
def test_a_damaged_pickled_or_later_file_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_predictor(rewritten(tmp_path / "edited.npz", **changes), make)


def test_missing_and_truncated_files_and_unknown_suffixes_are_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        load_predictor(tmp_path / "cut.npz", make)
    (tmp_path / "cut.npz").write_bytes(FORMAT_1.read_bytes()[:900])
    with pytest.raises(InputError, match="damaged"):
        load_predictor(tmp_path / "cut.npz", make)
    with pytest.raises(InputError, match=r"\.npz"):
        load_predictor(FORMAT_1, make).save(tmp_path / "predictor.pt")


@pytest.mark.parametrize("value", [10**12, 10**400, -1, None, "text", []], ids=range(6))
def test_a_predictor_with_any_setting_changed_is_read_or_refused(tmp_path, value):
    with np.load(FORMAT_1) as file:
        header = json.loads(str(file["header"]))
    for name in header["certificate"]:
        edited = json.dumps(header | {"certificate": header["certificate"] | {name: value}})
        with suppress(InputError):
            load_predictor(rewritten(tmp_path / "edited.npz", header=lambda _, text=edited: text), make)


def test_a_released_file_with_a_warning_opens_with_its_text(tmp_path):
    def with_warning(header):
        fields = json.loads(str(header))
        fields["certificate"]["warnings"] = ["An old warning."]
        return np.array(json.dumps(fields))

    found = load_predictor(rewritten(tmp_path / "warned.npz", header=with_warning), make).to_dict()
    assert (found["warnings"], found["warning_codes"]) == (["An old warning."], ["text"])
