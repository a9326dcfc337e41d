"""Refuses an audit that would not fit in memory, before it has spent its runs."""

from collections.abc import Mapping

from mitrain.data.free_memory import free
from mitrain.designs.design import Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.errors import InputError

_BYTES_PER_ARRAY = 200
# The analysis's working memory for each number that a run keeps, by name. tasks/benchmarks/memory.py checks it.
_WORKING_BYTES = {"test_losses": 20, "weights": 20, "updates": 20, "losses": 18, "paired_losses": 66}
# The estimators on W also hold several matrices of runs × directions.
_WORKING_BYTES_PER_DIRECTION = 140


def check_memory(layout: Layout, outcomes: Mapping[Run, Outcome]) -> int:
    """Returns the bytes that are left to spare."""
    held = sum(array.nbytes for outcome in outcomes.values() for arrays in outcome for array in arrays.values())
    if (peak := needed(layout, outcomes)) > (room := free() + held):
        raise InputError(
            f"Recording and analysing these {layout.count:,} runs needs about {peak / 1e9:,.3g} GB of memory, and "
            f"{room / 1e9:,.3g} GB is free. Lower n, or ask for fewer runs, checkpoints or records."
        )
    return room - peak


def needed(layout: Layout, outcomes: Mapping[Run, Outcome]) -> int:
    """The peak in bytes, by the runs so far or else by the least that any run records.

    The runs are held twice while they are stacked, and then once beside the working memory of one estimator at a time.
    """
    loose = stacked = working = 0
    for design in layout:
        own = [outcome for run, outcome in outcomes.items() if run.design == design.name]
        if not own:
            least = design.count * (design.bytes_per_example * design.n + _BYTES_PER_ARRAY)
            loose, stacked = loose + least, stacked + least
            continue
        # Where masks share their examples, only the first of them keeps the rows.
        outcome = max(own, key=len)
        kept = [(name, x) for arrays in outcome for name, x in arrays.items() if name != "rows" or "mask" not in arrays]
        loose += (design.count + len(design.probes())) * sum(array.nbytes + _BYTES_PER_ARRAY for _, array in kept)
        stacked += design.count * sum(8 * array.size if name == "losses" else array.nbytes for name, array in kept)
        for name, array in outcome[-1].items():
            each = array.size * _WORKING_BYTES.get("paired_losses" if name == "losses" and array.ndim > 1 else name, 0)
            each += _WORKING_BYTES_PER_DIRECTION * min(design.count, array.size) if name == "weights" else 0
            working = max(working, design.count * each)
    return stacked + max(loose, working)
