import dataclasses
import importlib
import math
from pathlib import Path

import pytest
from scipy.stats import binom

from mitrain.estimate import Estimate

FOLDER = Path(__file__).parents[2] / "estimators"
FAMILIES = sorted(path.stem for path in FOLDER.glob("cases/[a-z]*.py"))


@pytest.fixture
def scorecard(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("scorecard")


@pytest.mark.slow
def test_quick_cases_meet_the_standards(scorecard):
    quick = [case for family in FAMILIES for case in scorecard.cases_of(family) if case.quick]
    assert len(quick) >= 5
    grades = {case.name: (case, scorecard.run(dataclasses.replace(case, peers={}))[0]) for case in quick}
    assert {name: own.faults(clean=case.clean) for name, (case, own) in grades.items()} == {name: [] for name in grades}


def check_slice(scorecard, cases, repeats):
    """The cases' repeats together, against counts that a coverage of 90% passes 999 times in 1,000."""
    grades = [scorecard.run(dataclasses.replace(case, peers={}, effort=1), repeats=repeats)[0] for case in cases]
    count = repeats * len(grades)
    assert round(sum(own.above for own in grades) * repeats) <= binom.isf(0.001, count, 0.07)
    assert round(sum(1 - own.covered for own in grades) * repeats) <= binom.isf(0.001, count, 0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_slice_of_each_family_covers_the_truth(scorecard, family):
    # Cheap cases come early in a family. Its first may be the large one that shows its speed.
    check_slice(scorecard, scorecard.cases_of(family)[1:4], repeats=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_all_cases_of_each_family_cover_the_truth(scorecard, family):
    check_slice(scorecard, scorecard.cases_of(family), repeats=2)


@pytest.mark.parametrize(
    ("shift", "half", "kind", "warnings", "faults"),
    [
        (0, 2, "estimate", (), []),
        (0, 4, "estimate", (), ["wider"]),
        (0, 1, "estimate", (), ["coverage", "truth"]),
        (50, 2, "estimate", (), ["coverage", "a"]),
        (50, 2, "estimate", ("Rough.",), ["coverage"]),
        (50, 2, "upper", (), []),
        (-50, 2, "upper", (), ["coverage", "truth"]),
        (-50, 2, "lower", (), []),
        (50, 2, "lower", (), ["coverage"]),
        (math.nan, 2, "estimate", (), ["coverage", "truth"]),
    ],
)
def test_grading_catches_each_fault(scorecard, shift, half, kind, warnings, faults):
    case = scorecard.Case(
        name="normal error",
        draw=lambda rng: ((1 + 0.01 * (shift + rng.standard_normal()),), 1.0),
        estimator=lambda value: Estimate(value, value - 0.01 * half, value + 0.01 * half, kind, warnings),
    )
    own, _ = scorecard.run(case)
    assert [fault.split()[0] for fault in own.faults()] == faults
    assert ("not a plain estimate" in own.faults(clean=True)) == (kind != "estimate" or bool(warnings))


def test_a_user_grades_their_own_estimator(scorecard, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from mitrain.estimate import Estimate\n"
        "def number(x, y): return 0.25\n"
        "def interval(x, y): return Estimate(0.25, 0.2, 0.3, 'estimate')\n"
    )
    arguments = ["gaussian", "--match", "3 × 3, ρ = 0,", "--repeats", "5", "--estimator"]
    assert scorecard.main([*arguments, f"{tmp_path}/mine.py:interval"]) == 1
    assert "| +0.25 | 0.25 | 0.0% |" in capsys.readouterr().out
    assert scorecard.main([*arguments, f"{tmp_path}/mine.py:number"]) == 0
    assert "| no interval | +0.25 | 0.25 |  |" in capsys.readouterr().out


def test_the_summary_averages_over_cases_and_lists_those_that_miss(scorecard, monkeypatch, capsys):
    def case(name, result):
        return scorecard.Case(name=name, draw=lambda rng: ((), 1.0), estimator=lambda: result)

    cases = [
        case("near", Estimate(1.1, 0.9, 1.3, "estimate")),
        case("low", Estimate(0.9, 0.85, 0.95, "estimate")),
        case("limit", Estimate(0.5, 0.4, float("inf"), "lower")),
    ]
    monkeypatch.setattr(scorecard, "cases_of", lambda family: cases)
    assert scorecard.main(["ksg", "--summary", "--repeats", "2"]) == 1
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `ksg`")]
    assert len(rows) == 2
    assert rows[0] == "| `ksg` | 3 | 2 | 66.7% (0%) | 33.3% (100%) | 33% |"
    assert rows[1].startswith("| `ksg` | low | 0% | 100% | 1.0 |")
