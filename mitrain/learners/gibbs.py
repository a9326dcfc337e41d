"""Exact draws from the Gibbs posterior, whose density is proportional to prior × exp(−γ × mean training loss)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from mitrain.arguments import check_sizes
from mitrain.data.learner import Output, Trained
from mitrain.data.losses import Loss, Scorer
from mitrain.data.posterior import Posterior
from mitrain.data.sources import Table
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.batches import Batched, Rngs, as_vector, parts_of, shaped_like, short_repr, size_of
from mitrain.rows import row_count

MOST_HYPOTHESES = 100_000
NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True, repr=False, eq=False)
class FiniteGibbs(Batched):
    """The Gibbs posterior on a finite class. An audit takes its information from the known posterior.

    Attributes:
        hypotheses: The class: anything that `loss` accepts.
        loss: As in `audit`, whose default loss it becomes. A function gets its sample as numpy arrays.
        gamma: The inverse temperature.
        prior: A positive weight for each hypothesis; uniform if None.
    """

    hypotheses: Sequence[Any]
    loss: str | Callable[[Any, Any], ArrayLike] | Loss
    _: KW_ONLY
    gamma: float
    prior: ArrayLike | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.hypotheses, "__len__") or not 1 <= len(self.hypotheses) <= MOST_HYPOTHESES:
            raise InputError(f"hypotheses must be a list of 1 to {MOST_HYPOTHESES:,} items. For more, use MALA.")
        object.__setattr__(self, "hypotheses", list(self.hypotheses))
        if not isinstance(self.loss, Loss):
            object.__setattr__(self, "loss", Loss(self.loss))
        check_sizes(zero=True, gamma=self.gamma)
        self._log_prior()

    def __repr__(self) -> str:
        return f"FiniteGibbs({len(self.hypotheses)} hypotheses, gamma={self.gamma})"

    def facts(self, n: int) -> dict[str, Any]:
        return {"gibbs": {"law": "finite", "gamma": float(self.gamma)}}

    def runs_per_batch(self, sample: Any, /) -> int:
        numbers = size_of(sample) + 2 * len(self.hypotheses)
        return int(np.clip(NUMBERS_AT_ONCE // numbers, 1, 1024))

    def fit_many(self, samples: Sequence[Any], rngs: Rngs, /) -> Iterator[tuple[int, None, Trained]]:
        # A loss is per row, so one call on all the samples end to end serves every run.
        joined = shaped_like(samples[0], [np.concatenate(each) for each in zip(*map(parts_of, samples), strict=True)])
        sizes = np.array([row_count(sample) for sample in samples])
        starts = np.cumsum(sizes) - sizes
        assert isinstance(self.loss, Loss)
        scorer = Scorer(self.loss, Table(joined), whole_population=False)
        totals, firsts = np.empty((2, len(samples), len(self.hypotheses)))
        for index, hypothesis in enumerate(self.hypotheses):
            losses = scorer(Output.bare(hypothesis), joined).losses
            totals[:, index], firsts[:, index] = np.add.reduceat(losses, starts), losses[starts]
        rates = self.gamma / sizes[:, None]
        log_posteriors = log_softmax(self._log_prior() - rates * totals, axis=1)
        for run, (rng, log_posterior, first) in enumerate(zip(rngs, log_posteriors, rates * firsts, strict=True)):
            drawn = int(np.argmax(log_posterior + rng.gumbel(size=len(log_posterior))))
            law = Posterior(log_posterior, None, -first)
            yield run, None, Trained(self.hypotheses[drawn], key=drawn, posterior=law)

    def _log_prior(self) -> Floats:
        weights = np.ones(len(self.hypotheses)) if self.prior is None else as_vector("prior", self.prior)
        if len(weights) != len(self.hypotheses) or weights.min() <= 0:
            raise InputError(
                f"prior has {len(weights)} weights, the least being {weights.min()}, but it needs one above 0 for "
                f"each of the {len(self.hypotheses)} hypotheses. Leave out a hypothesis that has none."
            )
        return np.log(weights)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GaussianGibbs:
    """The Gibbs posterior for the loss ‖w − z‖² and the prior N(prior_mean, prior_std² I), which is Gaussian.

    At `gamma` = n/(2v) it is the Bayesian posterior of the mean of data with variance v. The data need not be Gaussian.
    """

    gamma: float
    prior_std: float = 1.0
    prior_mean: ArrayLike = 0.0

    def __post_init__(self) -> None:
        check_sizes(zero=True, gamma=self.gamma)
        check_sizes(prior_std=self.prior_std)
        as_vector("prior_mean", self.prior_mean)

    __repr__ = short_repr

    def __call__(self, sample: Any, rng: np.random.Generator, /) -> Trained:
        points, centre = _points(sample), as_vector("prior_mean", self.prior_mean)
        if len(centre) not in (1, points.shape[1]):
            raise InputError(f"prior_mean has {len(centre)} numbers, but the data has {points.shape[1]} columns.")
        variance = 1 / (self.prior_std**-2 + 2 * self.gamma)
        pull = 2 * self.gamma * variance
        mean, std = (1 - pull) * centre + pull * points.mean(axis=0), math.sqrt(variance)
        law = Posterior(mean, np.full((len(mean), 1, 1), std), pull * points[0] / len(points))
        return Trained(mean + std * rng.standard_normal(len(mean)), before_noise=mean, noise_std=std, posterior=law)

    def facts(self, n: int) -> dict[str, Any]:
        return {"gibbs": {"law": "gaussian", "gamma": float(self.gamma)}}

    @staticmethod
    def loss(weights: Floats, sample: Any) -> Floats:
        """‖w − z‖² for each row: the audit's default loss."""
        return np.asarray(np.square(_points(sample) - weights).sum(axis=1))


def _points(sample: Any) -> Floats:
    if isinstance(sample, tuple):
        raise InputError(f"The data has {len(sample)} parts, but GaussianGibbs estimates the mean of one array.")
    return np.asarray(sample, dtype=float).reshape(len(sample), -1)
