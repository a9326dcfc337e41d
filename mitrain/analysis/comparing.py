"""Several audits on the same samples, masks and seeds: of different learners, or of one along a setting."""

import copy
import dataclasses
import hashlib
import inspect
import itertools
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mitrain.analysis.applying import ROUNDED
from mitrain.analysis.auditing import analysis_options, analyze, audit
from mitrain.analysis.population import choice_margins, entries_of, population_risks, with_table_error
from mitrain.analysis.scoring import jackknife
from mitrain.arguments import whole
from mitrain.comparison import Comparison, Difference, Sweep
from mitrain.data.adapters import Estimator, as_fit, keywords
from mitrain.data.learner import Trained, checkpoints
from mitrain.designs.design import Record
from mitrain.designs.leave_out import LeaveOutRuns
from mitrain.document import numbered
from mitrain.errors import InputError, listed
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import mean_of
from mitrain.estimators.population import widened
from mitrain.learners.descent import Descent, NoiseLevels, passed_on
from mitrain.learners.output_noise import OutputNoise
from mitrain.notices import Notice, joined
from mitrain.render.summary import PLAIN, notations, short_names
from mitrain.report import TEST_LOSS, Report, criterion, ranked
from mitrain.rerunning import default_loss, rerun, stated_by
from mitrain.runs.identity import learner_name

MOST_LEARNERS, MOST_VALUES, _MOST_NAMED = 50, 1000, 2
_LOSSES = ("losses", "train", "test", "test_losses")


def compare(learners: Mapping[str, Any] | Sequence[Any], data: Any, **options: Any) -> Comparison:
    """Audit several learners on the same training sets, and say which does best on new data.

    Pairing the runs cancels the luck that the learners share, so a difference is known better than either side.

    Args:
        learners: By name, or in a list.
        options: Passed to `audit`. A `budget` is for each learner, and a `store` gets one folder for each.
    """
    named = _named(learners)
    _check_options("compare", options)
    fits = [as_fit(learner, keywords(options.get("fit_params"))) for learner in named.values()]
    if options.get("loss") is None and len(losses := {default_loss(fit, data).facts().name for fit in fits}) > 1:
        raise InputError(Notice("different_losses", losses=listed(sorted(losses))))
    reports = {name: audit(learner, data, **_own(options, _folder(name))) for name, learner in named.items()}
    if len({report.runs.setup.grouped for report in reports.values()}) > 1:
        raise InputError("This store was begun without grouping copies. Pass groups=False, or a new folder.")
    # How much each learner's own gap may be understated, which the paired losses do not show.
    choices, differences = dict.fromkeys(reports, 0.0), []
    for name, report in reports.items():
        if report.intervals == "population" and report.runs.index is not None:
            choices[name] = choice_margins(entries_of(report.runs), report.confidence).get(report.gap_design, 0.0)
    for first, second in itertools.combinations(reports, 2):
        found = _difference(first, second, reports)
        least, most = reports[first].runs.setup.loss.range or (0, math.inf)
        gap = widened(found.gap, choices[first], choices[second]).within(2 * (least - most), 2 * (most - least))
        differences.append(replace(found, gap=gap))
    return Comparison(reports=reports, differences=tuple(differences), conclusion=_conclusion(reports)[0])


def _check_options(function: str, options: Mapping[str, Any]) -> None:
    try:
        inspect.signature(audit).bind(None, None, **options)
    except TypeError as error:
        raise InputError(f"{function} passes its options to audit, which {error}. See help(mitrain.audit).") from None


def _named(learners: Any) -> dict[str, Any]:
    if isinstance(learners, list | tuple):
        names = [learner_name(learner) for learner in learners]
        learners = dict(zip(numbered(names), learners, strict=True))
    named = {str(name): learner for name, learner in learners.items()} if isinstance(learners, Mapping) else {}
    if not 2 <= len(named) <= MOST_LEARNERS or len(named) != len(learners):
        raise InputError(
            f"compare needs 2 to {MOST_LEARNERS} learners with different names, as in {{'forest': a, 'boosting': b}}."
        )
    return named


def _folder(name: str) -> str:
    """The digest keeps names apart that differ only in case, or in what a path cannot hold."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40].strip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _difference(first: str, second: str, reports: Mapping[str, Report]) -> Difference:
    one, other = reports[first], reports[second]
    limits, confidence = one.runs.setup.loss.range, one.confidence
    paired = _minus(*(each.runs.designs[one.gap_design] for each in (one, other)))
    limits = limits and (limits[0] - limits[1], limits[1] - limits[0])
    deterministic = bool(one.runs.deterministic and other.runs.deterministic)
    risks = beyond = paired.risks(limits=limits, deterministic=deterministic, confidence=confidence)
    (replicates, by_row), (others, others_by_row), information = _information(one), _information(other), None
    if replicates is not None and others is not None and replicates.shape == others.shape:
        information = mean_of(replicates - others, confidence=confidence)
    if one.runs.index is not None:
        size = len(one.runs.index)
        beyond = population_risks(paired, risks, size, limits, confidence, difference=True)
        if one.intervals == "population":
            risks, terms = beyond, np.subtract(by_row, others_by_row)
            if information is not None:
                information = with_table_error(replace(information, per_example=terms), paired, size, confidence)
    scores = {
        name: jackknife(own.replicates - rival.replicates, max(own.factor, rival.factor), confidence)
        for name, own in one.scores.items()
        if (rival := other.scores.get(name)) and own.replicates.shape == rival.replicates.shape
    }
    return Difference(first, second, risks.test, risks.gap, information, beyond.test, scores)


def _minus(one: Record, other: Record) -> Record:
    """The record of the difference in losses. Learners may have been given different numbers of resamples."""
    pairs = {name: (getattr(one, name), getattr(other, name)) for name in _LOSSES if hasattr(one, name)}
    known = {name: (a, b) for name, (a, b) in pairs.items() if a is not None and b is not None}
    return replace(one, **{name: np.subtract(a[: len(b)], b[: len(a)], dtype=float) for name, (a, b) in known.items()})


def _information(report: Report) -> tuple[Floats | None, Floats | float]:
    """Return independent estimates of the information in the losses, and its terms by row or by pair."""
    if isinstance(record := report.runs.designs[report.gap_design], LeaveOutRuns):
        by_row, replicates = record.information_terms(report.runs.setup.loss.range)
        return replicates, np.nan_to_num(by_row)
    found = report.information.get("e_cmi" + ROUNDED) or report.information.get("e_cmi")
    if report.gap_design != "supersample" or found is None or (terms := found.per_example) is None or terms.ndim != 2:
        return None, 0.0
    return terms.mean(axis=1) if len(terms) > 1 else terms[0], terms


def _conclusion(reports: Mapping[str, Report], *, paired: bool = True) -> tuple[str, list[str]]:
    """Say which is best by the first scorer, or else by test loss. Also return it with those that may be as good."""
    best, *others = ranked(reports)
    measure, sign, shown = criterion(reports)
    if not others:
        return "", [best]
    leads, beyond = {}, {}
    for name in others:
        pair = (best, name) if sign > 0 else (name, best)
        found = _difference(*pair, reports) if paired else None
        if found and (measure in found.scores or measure == TEST_LOSS):
            leads[name] = found.scores.get(measure, found.test)
            beyond[name] = found.scores.get(measure, found.test_beyond_table)
        else:
            one, other = shown[pair[0]], shown[pair[1]]
            ends = one.low - other.high, one.high - other.low
            leads[name] = beyond[name] = Estimate(one.value - other.value, *ends, "estimate")
    tied = [name for name in others if not leads[name].low > 0]
    close = [] if tied else [name for name in others if not beyond[name].low > 0]
    rival = (tied or others)[0]
    notation, short = notations(reports[best])[1] if measure == TEST_LOSS else PLAIN, short_names(reports)
    rivals = listed([short[name] for name in tied or close], _MOST_NAMED)
    return joined(
        Notice("best_tied" if tied else "best_clear", best=short[best], measure=measure, tied=rivals),
        Notice("best_lead", rival=short[rival], lead=notation.bracketed(leads[rival])),
        Notice("best_on_table", close=rivals) if close else "",
    ), [best, *tied]


def _swept(over: str, values: Sequence[Any], reports: Sequence[Report]) -> Sweep:
    found = Sweep(over=over, values=tuple(values), reports=tuple(reports))
    named = found._named()
    text, tied = _conclusion(named, paired=over != "n")
    attacks = {name: auc for name in tied if isinstance(auc := named[name]._metrics().get("auc"), Estimate)}
    if len(attacks) == len(tied) > 1:
        least, short = min(tied, key=lambda name: attacks[name].value), short_names(named)
        more = [short[name] for name in tied if attacks[least].high < attacks[name].low]
        code = "leaks_least" if more else "leaks_alike"
        text = joined(text, Notice(code, name=short[least], more=listed(more, _MOST_NAMED)))
    return replace(found, conclusion=text)


def sweep(learner: Any, data: Any, *, over: str, values: Iterable[Any], **options: Any) -> Sweep:
    """Audit a learner at each value of one setting. All audits share their seed, and so their samples and masks.

    Args:
        over: `n`, or a setting of the learner: a field of one of `mitrain.learners`, a scikit-learn parameter, or a
            keyword of a function `fit`. A sweep over the output noise trains each run once.
        values: The values to try.
        options: Passed to `audit`. A `store` gets one folder for each value.
    """
    iterable = isinstance(values, Iterable) and not isinstance(values, str)
    first = itertools.islice(values if iterable else (), MOST_VALUES + 1)
    listed = [value.item() if isinstance(value, np.generic) else value for value in first]
    if not 1 <= len(listed) <= MOST_VALUES:
        raise InputError(f"values is {reprlib.repr(values)}, but it must list 1 to {MOST_VALUES:,} values to try.")
    _check_options("sweep", options)
    if over == "n":
        if options.pop("n", None) is not None:
            raise InputError(Notice("n_swept_and_fixed"))
        if len({isinstance(size, float) for size in listed}) > 1:
            raise InputError("values mixes shares with whole numbers of examples. Give all in one of the two forms.")
        sizes = listed if isinstance(listed[0], float) else [whole("n", size) for size in listed]
        # The largest goes first: if the data is too small for it, nothing has been spent.
        found = {n: audit(learner, data, n=n, **_own(options, f"n={n}")) for n in sorted(set(sizes), reverse=True)}
        return _swept(over, sizes, [found[n] for n in sizes])
    variants = [_with_setting(learner, over, value) for value in listed]
    if isinstance(learner, Descent) and over == "output_noise" and not learner.checkpoints:
        reports = _from_one_training(NoiseLevels(learner, tuple(listed)), variants, data, options)
    elif isinstance(learner, OutputNoise) and over == "noise_std" and not getattr(learner.learner, "checkpoints", ()):
        reports = _from_one_training(_Perturbations(variants), variants, data, options)
    else:
        folders = [f"{over}={x if isinstance(x, int | float) else f'#{place}'}" for place, x in enumerate(listed)]
        reports = [audit(one, data, **_own(options, folder)) for one, folder in zip(variants, folders, strict=True)]
    return _swept(over, listed, reports)


def _own(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """The options of one audit, with a store of its own."""
    return options if options.get("store") is None else options | {"store": Path(options["store"]) / folder}


def _with_setting(learner: Any, name: str, value: Any) -> Any:
    """A changed copy."""
    if isinstance(learner, OutputNoise):
        own: dict[str, Any] = {"noise_std": learner.noise_std, "max_norm": learner.max_norm}
        if name in own:
            return OutputNoise(learner.learner, **own | {name: value})
        return OutputNoise(_with_setting(learner.learner, name, value), **own)
    if isinstance(learner, Estimator):
        return _with_setting(learner.estimator, name, value)
    if hasattr(learner, "get_params"):
        from sklearn.base import clone

        if name in (known := list(learner.get_params())):
            return clone(learner).set_params(**{name: value})
    elif dataclasses.is_dataclass(learner) and not isinstance(learner, type):
        if name in (known := [field.name for field in dataclasses.fields(learner) if field.init]):
            return replace(learner, **{name: value})
    elif name in (known := list(inspect.signature(learner).parameters)[2:] if callable(learner) else []):
        return partial(learner, **{name: value})
    raise InputError(
        f"over is {name!r}, which {learner_name(learner)} does not have. Choose from: {', '.join(['n', *known])}."
    )


def _from_one_training(combined: Any, variants: Sequence[Any], data: Any, options: dict[str, Any]) -> list[Report]:
    """`combined` yields the output of variant k as its checkpoint k."""
    analysis = analysis_options(**{name: options[name] for name in analysis_options() if name in options})
    runs = rerun(combined, data, **{name: value for name, value in options.items() if name not in analysis})
    reports = []
    for record, variant in zip(runs.checkpoints, variants, strict=True):
        facts = stated_by(variant, record.setup.n, [design.n for design in record.designs.values()])
        setup = replace(record.setup, learner=learner_name(variant), facts=facts)
        reports.append(analyze(replace(record, setup=setup, step=None), scoring=options.get("scoring"), **analysis))
    return reports


@dataclass(frozen=True)
class _Perturbations:
    """One learner under several `OutputNoise` wrappers, each of which gets the noise that it would draw alone."""

    variants: Sequence[OutputNoise]

    loss, notes, warnings = map(passed_on, ("loss", "notes", "warnings"))

    @property
    def learner(self) -> OutputNoise:
        return self.variants[0]

    def __call__(self, sample: Any, rng: np.random.Generator) -> Iterator[tuple[int, Trained]]:
        noise_rng = rng.spawn(1)[0]
        *_, (_, result) = checkpoints(self.variants[0].learner(sample, rng))
        for place, variant in enumerate(self.variants):
            yield place, variant.perturbed(result, copy.deepcopy(noise_rng))
