"""Budgets, comparisons, slices and limits on the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mitrain.cli.app import app

TREE = ("audit", "t.csv", "--target", "y", "--model", "tree", "--n", "0.9", "--budget", "10")


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """At site 01 the label is the sign of x, and at site 2 a coin."""
    rng = np.random.default_rng(0)
    easy, size = np.arange(200) % 2 == 0, 1 + rng.random(200)
    y = rng.random(200) < 0.5
    x = np.where(easy, np.where(y, 5, -5) * size, size)
    pd.DataFrame({"x": x, "site": np.where(easy, "01", "2"), "y": np.where(y, "a", "b")}).to_csv(tmp_path / "t.csv")
    monkeypatch.chdir(tmp_path)


def test_a_share_a_budget_and_slices_by_a_column_that_is_no_feature():
    found = json.loads(invoke(*TREE, "--by", "site", "--drop", "site", "--json").stdout)
    assert (found["setup"]["n"], found["setup"]["n_leave_outs"]) == (180, 10)
    easy, hard = found["slices"]
    assert (easy["slice"], easy["risk"], hard["examples"]) == ("01", 0, 100)
    assert hard["gap_low"] < 0.5 < hard["gap_high"]


def test_the_full_tables_come_on_request():
    brief, full = (invoke(*TREE, *more).stdout for more in ((), ("--details",)))
    assert "--details" in brief and "Information, in nats" not in brief and "Information, in nats" in full


@pytest.mark.parametrize(
    ("limit", "status", "code"),
    [("gap=0.9", 0, "gate_passed"), ("gap=0.05", 3, "gate_failed"), ("xu_raginsky=9", 3, "gate_unavailable")],
)
def test_a_limit_sets_the_exit_status_after_saving(tmp_path, limit, status, code):
    done = invoke(*TREE, "--fail-above", limit, "--out", "r.json")
    [gate] = json.loads((tmp_path / "r.json").read_text())["gates"]
    assert (done.exit_code, gate["reason_code"], gate["reason"] in done.stderr) == (status, code, status == 3)


def test_a_limit_is_held_against_the_upper_end():
    gap = json.loads(invoke(*TREE, "--json").stdout)["designs"]["leave_out"]["gap"]
    assert invoke(*TREE, "--fail-above", f"gap={(gap['value'] + gap['high']) / 2}").exit_code == 3


@pytest.mark.parametrize("limit", ["gaps=0.1", "gap", "gap=nan"])
def test_a_bad_limit_is_refused(limit, refused):
    with refused("bad_gate"):
        invoke(*TREE, "--fail-above", limit)


def test_compare_takes_models_with_their_settings(refused):
    models = ("--model", "dummy", "--model", "tree max_depth=2")
    found = json.loads(invoke("compare", "t.csv", "--target", "y", *models, "--budget", "10", "--json").stdout)
    assert found["differences"][0]["test"]["low"] * found["differences"][0]["test"]["high"] > 0
    assert "max_depth=2" in found["reports"]["tree max_depth=2"]["setup"]["learner"]
    with refused("too_few_models"):
        invoke("compare", "t.csv", "--target", "y", "--model", "tree")


def test_slices_that_split_a_group_are_refused_before_training(tmp_path, refused):
    with refused("slice_splits_group"):
        invoke(*TREE, "--groups", "site", "--by", "x", "--store", "runs")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("least", "status"), [(0.3, 0), (0.9999, 3)])
def test_a_low_score_fails_its_gate(least, status):
    assert invoke(*TREE, "--scoring", "roc_auc", "--fail-below", f"test_roc_auc={least}").exit_code == status
