"""Count how many of the 40 tasks of Czyż et al. (2023) `ksg` gets right.

python estimators/bmi_accuracy.py [SEED ...]     # one draw of each task, counted as in that paper's figures
"""

import sys
import zlib

import numpy as np
from cases.bmi import cases
from scorecard import print_row, print_table

from mitrain.estimators import ksg


def main(seeds: list[int]) -> None:
    print_table(["Seed", "Accurate", "Of those, only `lower`", "Inaccurate, and not `lower`", "Covered"])
    for seed in seeds:
        accurate = lower = silent = covered = 0
        for case in cases():
            arguments, truth = case.draw(np.random.default_rng([seed, zlib.crc32(case.name.encode())]))
            found = ksg(*arguments)
            near = abs(found.value - truth) <= max(0.05, 0.2 * truth)
            accurate, lower = accurate + near, lower + (near and found.kind == "lower")
            silent += not near and found.kind != "lower"
            covered += found.low <= truth <= found.high
        print_row([str(count) for count in (seed, accurate, lower, silent, covered)])


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0])
