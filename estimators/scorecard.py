"""Grade estimators on problems of known truth: error, coverage, width and time, beside their peers.

    python estimators/scorecard.py                                      # every family
    python estimators/scorecard.py ksg --match Cauchy                   # some cases of one family
    python estimators/scorecard.py ksg discrete --summary               # one row a family, then the cases that miss
    python estimators/scorecard.py ksg --estimator mine.py:estimate     # your estimator, on that family's problems

A family is a file cases/NAME.py with a function `cases()`. The exit status is 1 if a standard is missed.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import math
import runpy
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from grading import Case, Estimator, Grade, run

FAMILIES = sorted(path.stem for path in Path(__file__).parent.glob("cases/[a-z]*.py"))
COLUMNS = ["Case", "Truth", "Kind", "Bias", "RMS error", "Covered", "Above", "Width", "ms", "Peers: RMS error (ms)"]

FAMILY_COLUMNS = ["Family", "Cases", "Meet every standard", "Covered (worst case)", "Above (worst case)", "`lower`"]
MISS_COLUMNS = ["Family", "Case that misses", "Covered", "Above", "Width", "Standard missed"]


def cases_of(family: str) -> list[Case]:
    """The cases of one family."""
    return list(importlib.import_module(f"cases.{family}").cases())


def row(case: Case, own: Grade, peers: dict[str, Grade]) -> list[str]:
    """One line of the table."""
    kinds = [kind if count == own.repeats else f"{kind} {count}" for kind, count in own.kinds.most_common()]
    faults = own.faults(clean=case.clean)
    return [
        case.name + (f" **Missed: {'; '.join(faults)}**" if faults else ""),
        f"{own.truth:.3g}",
        ", ".join(kinds),
        f"{own.bias:+.2g}",
        f"{own.error:.2g}",
        f"{own.covered:.1%}" if own.has_intervals else "",
        f"{own.above:.1%}" if own.has_intervals else "",
        "" if math.isnan(own.width) else f"{own.width:.1f}",
        f"{1000 * own.seconds:.1f}",
        ", ".join(f"{name} {peer.error:.2g} ({1000 * peer.seconds:.1f})" for name, peer in peers.items()),
    ]


def family_row(family: str, graded: list[tuple[Case, Grade]]) -> list[str]:
    """One line of the summary. Every case has the same weight."""
    grades = [own for _, own in graded]
    covered, above = [own.covered for own in grades], [own.above for own in grades]
    return [
        f"`{family}`",
        str(len(grades)),
        str(sum(not own.faults(clean=case.clean) for case, own in graded)),
        f"{fmean(covered):.1%} ({min(covered):.0%})",
        f"{fmean(above):.1%} ({max(above):.0%})",
        f"{fmean(own.kinds['lower'] / own.repeats for own in grades):.0%}",
    ]


def miss_row(family: str, case: Case, own: Grade) -> list[str]:
    """One line of the summary's list of cases that miss a standard."""
    width = "" if math.isnan(own.width) else f"{own.width:.1f}"
    faults = "; ".join(own.faults(clean=case.clean))
    return [f"`{family}`", case.name, f"{own.covered:.0%}", f"{own.above:.0%}", width, faults]


def print_row(cells: list[str]) -> None:
    """Print a row in Markdown."""
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)


def print_table(columns: list[str], rows: Iterable[list[str]] = ()) -> None:
    """Print a table in Markdown, or start one."""
    print()
    for cells in (columns, ["---"] * len(columns), *rows):
        print_row(cells)


def user_estimator(spec: str) -> Estimator:
    """The function that FILE.py:NAME names."""
    path, _, name = spec.rpartition(":")
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{spec!r} names no file. Write it as FILE.py:FUNCTION.")
    function: Estimator | None = runpy.run_path(path).get(name)
    if not callable(function):
        raise argparse.ArgumentTypeError(f"{path} defines no function {name!r}.")
    return function


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; default: all")
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--estimator", type=user_estimator, metavar="FILE.py:FUNCTION", help="grade this instead")
    parser.add_argument("--summary", action="store_true", help="one row a family, then the cases that miss; no peers")
    options = parser.parse_args(argv)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(sorted(unknown))}. Choose from {', '.join(FAMILIES)}.")
    if options.repeats < 2:
        parser.error("--repeats must be at least 2.")
    if options.estimator and len(options.families) != 1:
        parser.error("--estimator needs exactly one family, since each passes different arguments.")
    if options.estimator and options.summary:
        parser.error("--summary has no room for your estimator beside mitrain's. Leave it out.")

    families = options.families or FAMILIES
    grades: dict[str, list[tuple[Case, Grade]]] = {}
    for family in families:
        cases = [case for case in cases_of(family) if options.match.lower() in case.name.lower()]
        if cases and not options.summary:
            if len(families) > 1:
                print(f"\n## {family}")
            print_table(COLUMNS)
        for case in cases:
            if options.estimator:
                case = dataclasses.replace(case, estimator=options.estimator, peers={"mitrain": case.estimator})
            elif options.summary:
                case = dataclasses.replace(case, peers={})
            own, peers = run(case, repeats=options.repeats, seed=options.seed)
            grades.setdefault(family, []).append((case, own))
            if not options.summary:
                print_row(row(case, own, peers))
    if not grades:
        parser.error(f"no case has {options.match!r} in its name.")
    misses = [
        miss_row(family, case, own) for family in grades for case, own in grades[family] if own.faults(clean=case.clean)
    ]
    if options.summary:
        print_table(FAMILY_COLUMNS, (family_row(family, graded) for family, graded in grades.items()))
        if misses:
            print_table(MISS_COLUMNS, misses)
    else:
        total = sum(map(len, grades.values()))
        met = total - len(misses)
        print(f"\n{met} of {total} cases meet every standard, over at least {options.repeats} repeats each.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
