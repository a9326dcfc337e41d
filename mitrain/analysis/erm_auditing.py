"""`audit_erm`: sizes the design, and does its runs. A run is a whole supersample, with all of its masks."""

import json
import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal, cast

import numpy as np

from mitrain.analysis.auditing import analysis_options, analyze
from mitrain.analysis.erm.consistency import search
from mitrain.analysis.erm.fitting import ExactERM, Learner
from mitrain.analysis.erm.problem import Problem, known_facts, make_problem
from mitrain.analysis.erm.report import ERMReport
from mitrain.analysis.erm.tallying import Prior, mean_seed_entropy, run_supersample, stream
from mitrain.arguments import failure_probability, whole
from mitrain.catalog.theorem import Theorem
from mitrain.data.adapters import Estimator, check_call
from mitrain.data.losses import LossFacts
from mitrain.data.sources import Table
from mitrain.designs.design import Arrays, Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.designs.tallied import CONSISTENCY, Tallied
from mitrain.errors import InputError
from mitrain.estimators.supersample.information import FEWEST_MASKS
from mitrain.notices import Notice
from mitrain.randomness import seed_globals
from mitrain.runs.collecting import Header, collect
from mitrain.runs.execution import Job, check_n_jobs
from mitrain.runs.identity import Identity, flattened, library_versions
from mitrain.runs.job import described_data, sampling_code
from mitrain.runs.runs import Setup, as_written
from mitrain.runs.session import Session, progress
from mitrain.runs.store import writing

# The most pairs, and the most fits, of an enumeration: for ERMs that solve blocks of masks at once, and for others.
ENUMERATION_LIMITS = {True: (22, 2**26), False: (20, 2**20)}
# Masks × pairs of one supersample, which sets the memory.
MOST_MASK_BITS = 2**27
# Each leaves a record in memory, and a thousand already give narrow intervals.
MOST_SUPERSAMPLES = 10**6
# The run that tests whether the ERM depends on its seed, before any masks are enumerated.
SEEDS = Run("seeds", 0)


def audit_erm(
    hypothesis_class: Any,
    data: Any = None,
    *,
    erm: Any = None,
    n: int | None = None,
    noise: float = 0.0,
    dimension: int | None = None,
    compression: int | None = None,
    exact: bool | None = None,
    random_labels: bool | None = None,
    bernstein: tuple[float, float] | Literal["convex"] | None = None,
    prior: Prior | None = None,
    n_supersamples: int | None = None,
    n_masks: int | Literal["all"] | None = None,
    theorems: Iterable[Theorem] = (),
    delta: float = 0.05,
    confidence: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    store: str | os.PathLike[str] | None = None,
) -> ERMReport:
    """Measure the CMI of an empirical risk minimizer, hold it against its cap, and bound its generalization gap.

    Labels and predictions lie in [0, 1], and the loss is their squared difference: for classifiers, 0-1 loss.

    Args:
        hypothesis_class: "thresholds", "intervals", "stumps", "rectangles" or "halfspaces"; a class from
            `mitrain.learners.vc`; or, for your own class, a scikit-learn estimator or a function `fit(sample, rng)`.
        data: `(X, y)` or a function `draw(size, rng)`. Left out, the class's synthetic data with label `noise`.
        erm: A tie-break's name, "consistent" by default, or your own learner: a scikit-learn estimator, or a function
            that returns the class's parameters, a predictor or a `Trained`.
        n: Examples in each training set: by default 100, or half the rows of a smaller table.
        dimension: The VC dimension of a class that a function defines. Linear classifiers and trees of limited size
            from scikit-learn bring their own.
        compression: Declares that k examples of the sample determine the output. The cap is then k ln 2n, and the
            bounds use it unless the runs refute it.
        exact: Whether the fit that defines your class always finds the least training loss. If not, the Rademacher
            complexity is only known from below. By default functions are exact until refuted, and estimators are not.
        random_labels: Whether to fit random labels too, for the Rademacher complexity and the checks. By default yes,
            except for estimators that may never finish on them, such as `SVC` without `max_iter`.
        bernstein: The constants (B, β), or "convex" for squared loss on a convex class. They are computed for
            synthetic data, and are otherwise (4, 0), which always holds.
        prior: `prior(sample, ghost)` returns a dict from outputs to weights. It must not change when row i of the one
            is swapped with row i of the other, which is checked.
        n_supersamples, n_masks: By default chosen from n and the ERM's kind. "all" enumerates the 2^n masks.
        theorems: Bounds of your own, each a `Theorem`.
        delta: The failure probability of the bounds on one model.
        confidence: The level of the intervals, which cover the noise of the reruns.
        n_jobs: Worker processes; by default all cores, if the audit is long enough to repay starting them.
        store: A folder that keeps each supersample as it finishes. The same call resumes, and `load` reads it.
    """
    arguments = as_written(locals() | {"theorems": theorems or None})
    options = analysis_options(confidence, theorems=theorems)
    failure_probability(delta=delta)
    check_n_jobs(n_jobs)
    if prior is not None:
        check_call(prior, "prior", "prior(sample, ghost)")
    problem = make_problem(
        hypothesis_class, data, erm=erm, n=n, noise=noise, dimension=dimension, random_labels=random_labels
    )
    facts = known_facts(problem, bernstein=bernstein, exact=exact)
    facts |= {"compression": None if compression is None else whole("compression", compression), "delta": float(delta)}
    job = ERMJob(problem, prior, whole("seed", seed, least=0))
    design, header = _design(job, n_supersamples, n_masks), Header(_setup(job, facts, arguments))
    kept = nullcontext() if store is None else writing(store, header, Layout((design,)), job.identity(), "audit_erm")
    with kept as opened, progress() as show:
        session = Session(job, opened, n_jobs, lambda done: show(done, design.count))
        session.confirm(job, dict.fromkeys([*opened.layout.runs(), *design.runs()]) if opened else ())

        def do(*runs: Run) -> list[Outcome]:
            session.pilot(runs)
            session.finish(runs)
            return [session.outcomes[run] for run in runs]

        def sampled(count: int | None, masks: int) -> Tallied:
            """The design for an ERM that turns out to be randomized, and so cannot be enumerated."""
            if n_masks == "all":
                raise InputError(Notice("randomized_erm", learner=str(problem.learner)))
            return _design(job, count, masks)

        rule = problem.tie_break
        if design.exhaustive and (rule == "random" if rule else do(SEEDS)[0][0]["entropy"] > 0):
            design = sampled(n_supersamples, _default_masks(problem))
        if design.exhaustive and any("keys" in outcome[0] for outcome in do(*design.runs())):
            design = sampled(design.n_supersamples, max(design.n_masks, 256))
        if opened:
            opened.expect(Layout((design,)))
        do(*design.runs())
        do(*design.probes())
    return cast(ERMReport, analyze(collect(header, Layout((design,)), session.outcomes), **options))


@dataclass
class ERMJob(Job):
    """A run's masks come from its name, so that one job can do the runs of any `Tallied` design on its problem."""

    problem: Problem
    prior: Prior | None
    seed: int

    def code(self) -> dict[str, Any]:
        problem = self.problem
        described = {"erm": _code(problem.learner), "class": _code(problem.reference), "prior": self.prior}
        return described | sampling_code(problem.examples.source)

    def identity(self) -> Identity:
        described = {name: getattr(self.problem, name) for name in ("n", "dimension", "random_labels")}
        return flattened(described | {"seed": self.seed} | described_data(self.problem.examples.source) | self.code())

    def _train(self, runs: list[Run]) -> dict[Run, Outcome]:
        return {run: [self._arrays(run)] for run in runs}

    def _arrays(self, run: Run) -> Arrays:
        problem = self.problem
        if run == SEEDS:
            pool = problem.examples.draw(2 * problem.n, rng := stream(self.seed, 4))
            return {"entropy": np.array(mean_seed_entropy(problem.learner, pool, rng))}
        if run == CONSISTENCY:
            seed_globals(int(stream(self.seed, 2).integers(2**32)))
            return {"json": np.array(json.dumps(asdict(search(problem, stream(self.seed, 3)))))}
        tally = run_supersample(problem, Tallied.of_run(run, n=problem.n, seed=self.seed), self.prior, run.sample)
        if self.prior is not None and tally.by_predictions:
            raise InputError(Notice("prior_needs_names"))
        return {name: np.asarray(value) for name, value in vars(tally).items() if value is not None}


def _code(learner: Learner) -> object:
    if isinstance(learner, ExactERM):
        return learner.erm
    return learner.function.estimator if isinstance(learner.function, Estimator) else learner.function


def _setup(job: ERMJob, facts: dict[str, Any], arguments: dict[str, str]) -> Setup:
    problem = job.problem
    return Setup(
        learner=str(problem.learner),
        data=str(problem.examples),
        population="table" if isinstance(problem.examples.source, Table) else "function",
        n=problem.n,
        loss=LossFacts(name="zero_one" if problem.examples.binary else "squared", range=(0, 1)),
        seed=job.seed,
        facts={"erm": facts},
        versions=library_versions(job.code()),
        arguments=arguments,
    )


def _design(job: ERMJob, n_supersamples: Any, n_masks: Any) -> Tallied:
    n, vectorized = job.problem.n, job.problem.learner.vectorized
    count = None if n_supersamples is None else whole("n_supersamples", n_supersamples, most=MOST_SUPERSAMPLES)
    asks_all, (most_pairs, most_fits) = isinstance(n_masks, str) and n_masks == "all", ENUMERATION_LIMITS[vectorized]
    if asks_all and (n > most_pairs or (count or 1) * 2**n > most_fits):
        power = most_fits.bit_length() - 1
        raise InputError(Notice("too_many_fits", count=count or 1, n=n, most_pairs=most_pairs, power=power))
    if exhaustive := asks_all or (n_masks is None and n <= (14 if vectorized else 8)):
        masks = 2**n
    else:
        masks = _default_masks(job.problem) if n_masks is None else whole("n_masks", n_masks, least=FEWEST_MASKS)
    if masks * n > MOST_MASK_BITS:
        raise InputError(
            f"{masks:,} masks of {n:,} bits pass the limit of 2^27 bits for one supersample, which keeps the "
            "audit in memory. Use fewer masks on more supersamples, or a smaller n."
        )
    if count is None:
        count = int(np.clip(2**22 // (masks * n), 10, 1000)) if vectorized else 10
        count = min(count, most_fits // masks) if exhaustive else count
    return Tallied(n=n, seed=job.seed, n_supersamples=count, n_masks=masks, exhaustive=exhaustive)


def _default_masks(problem: Problem) -> int:
    usual = 1000 if problem.learner.vectorized else 500 if problem.tie_break is None else 200
    return max(min(usual, MOST_MASK_BITS // problem.n), FEWEST_MASKS)
