import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy
from matplotlib.figure import Figure
from scipy import stats

import mitrain
from mitrain import InputError, Quantity, Theorem, figures
from mitrain.analysis.quantity import _first_order_share
from mitrain.designs import Supersample

LOSS = mitrain.Loss("squared", clip=4)
TABLE = np.random.default_rng(0).normal(size=(60, 1))
SMALL = {"n": 10, "loss": LOSS, "n_supersamples": 4, "n_masks": 4, "n_resamples": 8, "n_jobs": 1}
MEAN_LOSS = Quantity("mine", lambda runs: runs.losses.mean(axis=1))
DOUBLE = Theorem("double", lambda x: 2 * x, uses=["mine"])


def mean(z, rng):
    return z.mean(axis=0)


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[2] / "docs/how-to/quantity.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)).replace("=0,", "=0, n_jobs=1,"), names)
    return names


@pytest.fixture(scope="module")
def runs():
    return mitrain.rerun(mean, TABLE, **SMALL)


def test_individually_conditional_information_is_that_of_a_binary_gaussian_channel(page):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    distance = math.sqrt(2 / 9) * nodes[:, None]
    truth = math.log(2) - weights @ np.logaddexp(0, -(distance**2) / 2 - distance * nodes) @ weights / (2 * math.pi)
    found = page["of_mean"].information["icimi"]
    assert truth / 2 < found.low < truth < found.high < 2 * truth
    assert page["of_mean"].bounds["icimi_root"].high == pytest.approx(math.sqrt(2 * found.high))


def test_class_wise_information_is_that_of_an_erasure_channel(page):
    for y, share in enumerate((0.7, 0.3)):
        found, truth = page["by_class"].information[f"class_{y}"], (1 - share) * math.log(2) / share
        assert 0.75 * truth < found.low < truth < found.high < 1.25 * truth


def test_a_mean_over_runs_gets_students_interval_and_a_table_widens_it(runs):
    own = [Quantity("mine", lambda r: r.weights.mean(), "resample")]
    rerun, wide = (
        mitrain.analyze(runs, quantities=own, intervals=x).information["mine"] for x in ("rerun", "population")
    )
    low, high = stats.ttest_1samp(runs.resample.weights[:, 0], 0).confidence_interval()
    assert wide.low < rerun.low <= low + 1e-9 and high - 1e-9 <= rerun.high < wide.high
    # Only the end on the side of the skew moves.
    assert min(low - rerun.low, rerun.high - high) == pytest.approx(0, abs=1e-9)


def test_it_reaches_theorems_tables_and_figures(runs, tmp_path):
    report = mitrain.analyze(runs, quantities=[MEAN_LOSS], theorems=[DOUBLE])
    found, bound = report.information["mine"], report.bounds["double"]
    assert found.value == pytest.approx(runs.supersample.losses.mean())
    assert (bound.design, bound.high) == ("supersample", 2 * found.high)
    assert report.metrics()["mine_high"] == report.to_dict()["information"]["mine"]["high"] == found.high
    assert report.to_frame().set_index("name").loc["mine", "value"] == found.value
    assert any(row[0] == "mine" for table in report._document().tables for row in table.rows)
    one, other = Figure().subplots(2)
    assert sum(bar.get_height() for bar in figures.per_example(report, bounds=["double"], ax=one).patches) == 80
    assert [x.get_text() for x in figures.ladder(report, bounds=["double"], ax=other).get_yticklabels()] == ["mine"]


def test_every_entry_point_takes_quantities(runs, tmp_path):
    own, noisy = {"quantities": [MEAN_LOSS]}, mitrain.learners.OutputNoise(mean, noise_std=0.1)
    swept = mitrain.sweep(noisy, TABLE, over="noise_std", values=[0.1], **SMALL, **own)
    compared = mitrain.compare({"a": mean, "b": noisy}, TABLE, store=tmp_path, **SMALL, **own)
    loaded = mitrain.load(next(tmp_path.glob("a-*")), **own)
    assert loaded.information["mine"] == compared.reports["a"].information["mine"]
    assert swept.reports[0].information["mine"] == compared.reports["b"].information["mine"]
    assert np.array_equal(loaded.runs.supersample.examples, runs.supersample.examples)
    assert "mine" in [curve.label for curve in swept._information_chart().curves]


@pytest.mark.parametrize(
    ("quantity", "code"),
    [
        (Quantity("mine", lambda r: math.nan), "measure_failed"),
        (Quantity("mine", lambda r: r.losses[3]), "measure_failed"),
        (Quantity("mine", lambda r: r.losses[:0]), "measure_failed"),
        (Quantity("mine", lambda r: 1, "leave_out"), "design_left_out"),
        (Quantity("mine", lambda r: 1, kind="lower"), "information_from_below"),
    ],
)
def test_a_quantity_that_cannot_feed_a_bound_says_why(runs, quantity, code):
    report = mitrain.analyze(runs, quantities=[quantity], theorems=[DOUBLE])
    assert report.bounds["double"].reason.code == code and report.details()


def test_bad_quantities_are_refused_before_training():
    for own in ([len], [MEAN_LOSS, MEAN_LOSS], *([Quantity(key, len)] for key in ("e_cmi", "gap", "n", "xu_raginsky"))):
        with pytest.raises(InputError):
            mitrain.audit(lambda z, rng: 1 / 0, TABLE, quantities=own)
    for arguments in (("", len), ("a", 3), ("a", len, "bootstrap")):
        with pytest.raises(InputError):
            Quantity(*arguments)


def test_a_supersample_keeps_as_many_weights_and_columns_as_asked():
    table = np.random.default_rng(0).normal(size=(20, 11))
    usual, kept = (
        mitrain.rerun(mean, table, loss=LOSS, designs=[Supersample(n=4, n_masks=2, **asked)], n_jobs=1).supersample
        for asked in ({}, {"keep": 11})
    )
    assert usual.weights is None and usual.examples is None
    assert np.array_equal(kept.examples, table[kept.rows])
    assert np.allclose(kept.weights[2, 1], kept.examples[2, np.arange(4), kept.masks[2, 1]].mean(axis=0))


def test_one_frame_covers_sizes_epochs_and_theorems():
    learner = mitrain.learners.NoisyGD(lambda w, z: w - z, np.zeros(1), epochs=2, batch_size=2, lr=0.1, checkpoints=[1])
    swept = mitrain.sweep(learner, TABLE, over="n", values=[4, 6], **SMALL | {"n": None, "n_resamples": 0})
    frame = swept.to_frame().set_index(["n", "epoch", "quantity", "name"])
    row, early = frame.loc[6, 1, "bound", "e_cmi_root"], swept.reports[1].checkpoints[0].bounds["e_cmi_root"]
    assert (row["value"], row["title"], row["design_n"]) == (early.value, early.title, 6)
    assert frame["step"].isna().all()
    assert figures.checkpoints(swept.reports[0], ax=Figure().add_subplot()).get_xlabel() == "Epoch"


@pytest.mark.parametrize(("power", "share"), [(1, 1), (2, 1 / 50)])
def test_only_the_part_of_a_run_that_sums_over_examples_carries_the_tables_luck(power, share):
    """A mean of 50 standard normals is such a sum. Of its square's variance, 1/50 is."""
    rng = np.random.default_rng(0)
    table, found = scipy.stats.zscore(rng.normal(size=100)), []
    for rows in rng.integers(100, size=(30, 200, 50)):
        values = table[rows].mean(axis=1) ** power
        found.append(_first_order_share(SimpleNamespace(rows=rows, count=200), 100, lambda _, v=values: v))
    assert share - 0.05 <= np.mean(found) <= share + 0.15
