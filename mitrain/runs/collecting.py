"""Puts single runs' outcomes together into `Runs`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.data.sources import Table
from mitrain.designs.design import Arrays, Design, Outcome, Record, Run, stacked
from mitrain.designs.layout import Layout
from mitrain.errors import StoreError, listed
from mitrain.notices import Notice
from mitrain.runs.outputs import OUTPUTS
from mitrain.runs.recording import OF_EXAMPLES, OF_RUN
from mitrain.runs.runs import Runs, Setup

_BEFORE_NOISE = ("before_noise", "updates")
_UNEXPLAINED = "something that prediction uses (equal outputs had unequal losses)"


@dataclass(frozen=True)
class Header:
    """All of `Runs` that is known before any training. `index` has an entry per example of a table."""

    setup: Setup
    index: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None

    @classmethod
    def of(cls, setup: Setup, table: Table) -> Self:
        return cls(setup, table.index, table.labels, None if table.groups is None else table.groups.codes)

    def warning(self, *texts: Notice) -> Self:
        return replace(self, setup=replace(self.setup, warnings=(*self.setup.warnings, *texts)))


def collect(header: Header, layout: Layout, outcomes: Mapping[Run, Outcome]) -> Runs:
    """The record of every run of `layout`, with one more record for each checkpoint."""
    runs = layout.runs()
    said = Counter(str(text) for run in runs for text in outcomes[run][-1].get("warnings", ()))
    notes = [Notice("learner_warned", count=count, runs=len(runs), text=text) for text, count in said.most_common(3)]
    header = header.warning(*notes, *_ragged(layout, outcomes))
    runs += [run for run in (*layout.repeats(), *layout.probes()) if run in outcomes]
    last = {run: outcomes[run][-1] for run in runs}
    final = _runs(header, layout, last, last)
    if not all("step" in outcomes[run][0] for run in runs):
        return final
    # A run that stopped early keeps its last hypothesis, which is what stopping there means.
    start, end = (max(float(outcomes[run][side]["step"]) for run in runs) for side in (0, -1))
    steps = [float(arrays["step"]) for arrays in max((outcomes[run] for run in runs), key=len)]
    earlier = []
    for step in (step for step in steps if start <= step < end):
        found = {run: next(arrays for arrays in reversed(outcomes[run]) if arrays["step"] <= step) for run in runs}
        earlier.append(replace(_runs(header, layout, found, last), step=step))
    final = replace(final, step=end)
    return replace(final, checkpoints=(*earlier, final))


def collect_finished(header: Header, layout: Layout, outcomes: Mapping[Run, Outcome]) -> Runs:
    """The record of the longest complete prefix of runs. Taking every finished run would favour those that end fast."""
    part = layout.prefix(outcomes)
    missing = [run for run in layout.runs() if run not in outcomes]
    if not part.count:
        raise StoreError(f"Too few runs have finished for a report. Missing: {listed(missing)}. Train those first.")
    if missing:
        counts = {"finished": layout.count - len(missing), "count": layout.count, "used": part.count}
        header = header.warning(Notice("unfinished", **counts, missing=listed(missing)))
    return collect(header, part, outcomes)


def _runs(header: Header, layout: Layout, found: Mapping[Run, Arrays], last: Mapping[Run, Arrays]) -> Runs:
    """`found` has each run's arrays at one checkpoint, and `last` at its final one."""
    records = {design.name: _record(design, found, last) for design in layout}
    originals = [arrays for run, arrays in found.items() if not run.repeat]
    with_output = [found[run] for design in layout if design.keeps_output for run in design.runs()]
    twins = [(arrays, found[run._replace(repeat=False)]) for run, arrays in found.items() if run.repeat]
    clipped = [arrays["clipped"] for arrays in originals if "clipped" in arrays]
    available = None if header.index is None else len(header.index)
    scored = (pair for record in records.values() for pair in record.scored_alike(available))
    unexplained = any(not np.allclose(losses, losses[_first_alike(keys)], atol=0) for keys, losses in scored)
    return Runs(
        designs=records,
        **vars(header),
        deterministic=_alike(twins, ("key", "weights", "losses", "predictions", "train", "test")),
        deterministic_before_noise=_alike(twins, _BEFORE_NOISE),
        leak=_leak(originals, with_output) or (_UNEXPLAINED if unexplained else None),
        clipped_fraction=float(np.divide(*np.sum(clipped, axis=0))) if clipped else None,
        outputs=_outputs([found[run] for run in layout.lead.runs()]),
    )


def _outputs(found: Sequence[Arrays]) -> Arrays:
    keys = [key for key in found[0] if key.startswith(OUTPUTS) and all(key in arrays for arrays in found)]
    joined = {key.removeprefix(OUTPUTS): np.concatenate([arrays[key] for arrays in found]) for key in keys}
    return joined | {key: found[-1][OUTPUTS + key] for key in ("classes", "names") if joined}


def _record(design: Design, found: Mapping[Run, Arrays], last: Mapping[Run, Arrays]) -> Record:
    runs = design.runs()
    own = [found[run] for run in runs]

    def laid_out(name: str) -> NDArray[Any] | None:
        array = stacked(own, name)
        return None if array is None else array.reshape(*design.shape, *array.shape[1:])

    records = {name.split(".", 1)[1]: laid_out(name) for name in own[0] if name.startswith((OF_RUN, OF_EXAMPLES))}
    record = design.record(
        own,
        [last[run] for run in runs],
        n=design.n,
        keys=None if _varies(own, "records.classes") else laid_out("key"),
        scores=laid_out("scores"),
        records={name: array for name, array in records.items() if array is not None},
    )
    probes = design.probes()
    return design.probed(record, [found[run] for run in probes]) if probes and set(probes) <= found.keys() else record


def _ragged(layout: Layout, outcomes: Mapping[Run, Outcome]) -> list[Notice]:
    shapes = {
        (design.name, name.removeprefix(OF_EXAMPLES), array.shape)
        for design in layout
        for run in design.runs()
        for name, array in outcomes[run][-1].items()
        if name.startswith(OF_EXAMPLES)
    }
    ragged = sorted({name for (_, name), count in Counter(shape[:2] for shape in shapes).items() if count > 1})
    return [Notice("ragged_record", name=name) for name in ragged]


def _varies(found: Sequence[Arrays], name: str) -> bool:
    return len({str(arrays[name].tolist()) if name in arrays else None for arrays in found}) > 1


def _alike(twins: Sequence[tuple[Arrays, Arrays]], names: Sequence[str]) -> bool | None:
    same = [
        name in second and np.array_equal(first[name], second[name])
        for first, second in twins
        for name in names
        if name in first
    ]
    return all(same) if same else None


def _leak(found: Sequence[Arrays], with_output: Sequence[Arrays]) -> str | None:
    if stated := next((str(arrays["leak"]) for arrays in found if "leak" in arrays), None):
        return stated
    if _varies(found, "records.classes"):
        return "the list of classes, which differs between runs"
    if len({int(arrays["settings"]) for arrays in found if "settings" in arrays}) > 1:
        return "a setting or features that the fit chose from the data"
    if _varies(with_output, "noise_std"):
        return "the noise level, which differs between runs"
    if any(len({np.shape(own.get(name, ())) for own in with_output}) > 1 for name in ("weights", *_BEFORE_NOISE)):
        return "the size of the output, which differs between runs"
    return None


def _first_alike(keys: NDArray[np.int64]) -> NDArray[np.intp]:
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return first[codes]
