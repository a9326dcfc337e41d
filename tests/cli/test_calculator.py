import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from mitrain import bounds
from mitrain.cli.calculator import bound, least_n

COMMAND = get_command(bound)
NOISE = "output-noise --dimension 100 --norm 1 --noise-std 0.1"
PAC = "--train-risk 0.1 --kl 5"


@pytest.fixture
def run(capsys):
    def invoke(line):
        COMMAND.main(line.split(), standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in line else printed

    return invoke


def test_every_theorem_has_a_command():
    assert set(COMMAND.commands) == {name.replace("_", "-") for name in bounds.__all__} | {"output-noise"}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (f"{NOISE} --n 1e4", 0.0416277),
        (f"{NOISE} --n 10000 --sigma 1", 0.0832555),
        (f"pac-bayes-kl {PAC} --n 1000", 0.153110),
        (f"catoni {PAC} --n 1000 --rate 400", 0.142144),
        ("cmi-kl --train-risk 0.1 --information 0.02", 0.240767),
        ("vc-gap --dimension 3 --n 1000", 0.240828),
        ("bernstein-expected --cmi 7.601402 --n 1000 --bernstein 1.25,1", 0.274139),
        ("psi-gap --psi 0.125 --kl 5 --n 1000 --beta 0.25", 0.0632329),
        ("individual-sample --information 0.02,0.08", 0.15),
        ("sgld-by-example --step-sizes 3,4 --noise-stds 1 --examples 0,0 --n 10 --clip 1", 0.25),
    ],
)
def test_worked_values(run, line, value):
    result = run(f"{line} --json")
    assert (result["format"], result["status"], result["value"]) == (1, "ok", pytest.approx(value, rel=1e-5))
    assert f"≤ {value:.4g}"[:-1] in run(line)


def test_help_says_which_information_a_theorem_takes():
    def meaning(name):
        return next(option.help for option in COMMAND.commands[name].params if option.name == "information")

    assert "whole sample" in meaning("xu-raginsky")
    assert "never ld-MI" in meaning("cmi-kl")


def test_solving_for_n_matches_the_closed_form(run):
    n = math.ceil(50 * math.log(2) / (2 * 0.05**2))
    assert run(f"{NOISE} --target 0.05 --json")["arguments"]["n"] == n
    assert f"n = {n:,} reaches" in run(f"{NOISE} --target 0.05")


@given(st.floats(0, 1e4), st.floats(0.11, 0.99))
def test_the_n_found_reaches_the_target_and_one_less_does_not(kl, target):
    def bound_at(n):
        return bounds.pac_bayes_kl(0.1, kl=kl, n=n, delta=0.05)

    n = least_n(bound_at, target)
    assert bound_at(n) <= target
    assert n == 1 or bound_at(n - 1) > target


@pytest.mark.parametrize(
    "line",
    [
        f"{NOISE} --n 10",
        "mcallester --train-risk 0.1 --kl 1e4 --n 100",
        "xu-raginsky --information inf --n 100",
        "compression-cmi --size 50 --n 100",
        "psi-expected-gap --psi 0.125 --kl inf --n 10",
    ],
)
def test_vacuous_results_are_called_vacuous(run, line):
    assert run(f"{line} --json")["status"] == "vacuous"
    assert "This is vacuous" in run(line)


def test_a_sample_size_is_printed_in_full(run):
    n = math.ceil((100_000 * math.log(16) + math.log(20)) / 0.01)
    assert f"n = {n:,}" in run("teacher-sample-size --size 1e5 --levels 16 --risk 0.01")


def test_an_unbounded_loss_has_no_trivial_bound(run):
    assert run("gaussian-mean-bound --n 10 --std 10 --json")["status"] == "ok"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (NOISE, "n_or_target"),
        (f"{NOISE} --n 5 --target 0.1", "n_or_target"),
        (f"{NOISE} --n 10,000", "not_one_number"),
        (f"{NOISE} --n 2.5", "not_whole"),
        (f"{NOISE} --target nan", "not_a_size"),
        (f"pac-bayes-kl {PAC} --target 0.05", "target_out_of_reach"),
        (f"pac-bayes-kl {PAC} --target 0.5 --delta 95", "out_of_domain"),
        ("psi-gap --psi -1 --kl 5 --n 10 --beta 1", "psi_not_convex"),
        ("private-cmi --epsilon 1e200 --n 10", "overflow"),
    ],
)
def test_bad_input_is_refused(run, line, code, refused):
    with refused(code):
        run(line)
