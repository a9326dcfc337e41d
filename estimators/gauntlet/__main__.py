"""Audit learners that were written to break the audit, and count the headlines that are silently too small.

    python estimators/gauntlet                        # every set, 100 seeds each
    python estimators/gauntlet tuned --match rare     # some families of one set
    python estimators/gauntlet ordinary               # how often sound audits get a warning
    python estimators/gauntlet tuned --truths         # check the true gaps by plain simulation

Audits have default settings, and each seed draws a new table. Each set gets a line, and so does each family
whose headline was ever too small. The exit status is 1 if a standard is missed.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections import Counter

import numpy as np
from family import CAUSES, Family, Tables

import mitrain

SETS = ("tuned", "held_out", "tables", "weights", "ordinary", "known_limits")
MOST_SILENT, MOST_ALARMED = 0.05, 0.1
COLUMNS = {
    "audits": "Audits",
    "holds": "Headline holds",
    "withdrawn": "None given",
    "warned": "Too small, warned",
    "silent": "Too small, silent",
    "any below": "Some bound too small",
    "alarmed": "Warned at all",
}


def families_of(name: str) -> list[Family]:
    return list(importlib.import_module(name).families())


def audited(family: Family, seed: int) -> mitrain.Report:
    data = family.data.at(seed) if isinstance(family.data, Tables) else family.data
    return mitrain.audit(family.learner, data, n=family.n, loss=family.loss, seed=seed, n_jobs=1)


def causes(report: mitrain.Report) -> set[str]:
    """Notes and caveats do not count, since sound audits have them too."""
    return {cause for cause, codes in CAUSES.items() if any(warning.code in codes for warning in report.warnings)}


def outcome(family: Family, report: mitrain.Report) -> str:
    if report.headline is None:
        return "withdrawn"
    if report.bounds[report.headline].high >= family.gap:
        return "holds"
    return "warned" if causes(report) & set(family.causes) else "silent"


def tally(family: Family, seeds: range) -> Counter[str]:
    """Counts the outcomes, and the audits that warned or had any bound below the gap."""
    counts = Counter[str]()
    for report in (audited(family, seed) for seed in seeds):
        bounds = (bound for bound in report.bounds.values() if bound.on == "expected_gap")
        counts.update(["audits"] if math.isnan(family.gap) else ["audits", outcome(family, report)])
        counts["alarmed"] += bool(causes(report))
        counts["any below"] += any(bound.high < family.gap for bound in bounds)
    return counts


def run_set(name: str, families: list[Family], seeds: range) -> bool:
    """Prints the set's lines, and returns whether it misses a standard."""
    found = {family.name: tally(family, seeds) for family in families}
    whole = sum(found.values(), Counter[str]())
    lines = {f"**`{name}`, {len(families)} families**": whole}
    lines |= {title: counts for title, counts in found.items() if counts["warned"] or counts["silent"]}
    for title, counts in lines.items():
        print(f"| {title} | {' | '.join(str(counts[key]) for key in COLUMNS)} |", flush=True)
    if name == "ordinary":
        return whole["alarmed"] > MOST_ALARMED * whole["audits"]
    fault = "any below" if name == "weights" else "silent"
    return name != "known_limits" and any(counts[fault] > MOST_SILENT * len(seeds) for counts in found.values())


def simulated_gap(family: Family, repeats: int, seed: int = 0) -> tuple[float, float]:
    """The mean gap and its standard error, by a loop that shares no code with an audit."""
    rng, gaps, population = np.random.default_rng(seed), [], family.population or family.data
    loss, n = family.loss.name_or_function, family.n or family.data.rows * 9 // 10
    for repeat in range(repeats):
        if callable(population):
            train, test = population(n, rng), population(1000, rng)
        else:
            table = rng.permutation(population.at(repeat))
            train, test = table[:n], table[n:][:1000]
        result = family.learner(train, rng)
        hypothesis = result.hypothesis if isinstance(result, mitrain.Trained) else result
        held_out, trained = (
            np.clip(loss(hypothesis, part), *family.loss.clip or (None, np.inf)) for part in (test, train)
        )
        gaps.append(np.mean(held_out) - np.mean(trained))
    return float(np.mean(gaps)), float(np.std(gaps) / math.sqrt(repeats))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)}; default: all")
    parser.add_argument("--match", default="", help="only families whose name contains this")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--truths", type=int, nargs="?", const=5000, metavar="REPEATS")
    options = parser.parse_args(argv)
    if unknown := set(options.sets) - set(SETS):
        parser.error(f"there is no set {', '.join(sorted(unknown))}. Choose from {', '.join(SETS)}.")
    missed, seeds = 0, range(options.first_seed, options.first_seed + options.seeds)
    if not options.truths:
        print(f"| Set or family | {' | '.join(COLUMNS.values())} |\n|" + "---|" * (1 + len(COLUMNS)))
    for name in options.sets or SETS:
        families = [family for family in families_of(name) if options.match.lower() in family.name.lower()]
        if options.truths:
            for family in (family for family in families if not math.isnan(family.gap)):
                gap, error = simulated_gap(family, options.truths)
                print(f"{family.name}: stated {family.gap:.4g}, simulated {gap:.4g} ± {error:.2g}", flush=True)
        else:
            missed += run_set(name, families, seeds)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
