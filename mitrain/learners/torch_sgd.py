"""Learners for any `torch.nn.Module`. Torch is imported when one is built, not before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mitrain.arguments import check_counts, check_functions, check_sizes
from mitrain.data.adapters import check_call
from mitrain.errors import InputError, require
from mitrain.learners.descent import Plan, Schedule, Seeds, Snapshot
from mitrain.learners.networks.settings import Settings
from mitrain.rows import row_count

if TYPE_CHECKING:
    import torch

# Each named criterion, and the loss that an audit then scores by default.
_LOSSES = {"cross_entropy": "zero_one", "squared": "squared", "next_token": "next_token"}


@dataclass(frozen=True, repr=False, eq=False)
class TorchDescent(Settings):
    takes_datasets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require("torch", extra="torch", needed_for=type(self).__name__)
        from mitrain.nn.modules import check_device, check_factory

        check_factory(self.make_module)
        check_device(self.device)
        if self.engine not in ("auto", "dense", "vmap", "separate"):
            raise InputError(f"engine is {self.engine!r}, but it must be 'auto', 'dense', 'vmap' or 'separate'.")
        check_functions(objective=self.objective, transform=self.transform, collate=self.collate)
        if self.transform is not None:
            check_call(self.transform, "transform", "transform(inputs, generator)")
        check_sizes(memory_budget=self.memory_budget)
        check_counts(chunk_size=self.chunk_size, eval_batch_size=self.eval_batch_size)
        if not callable(self.criterion) and self.criterion not in (None, *_LOSSES):
            raise InputError(
                f"criterion is {self.criterion!r}, but it must be one of {', '.join(_LOSSES)}, or a function "
                "criterion(outputs, targets)."
            )
        if isinstance(self.criterion, type):
            raise InputError(f"criterion is the class {self.criterion.__name__}. Call it, and pass the instance.")
        if self.criterion is not None and self.objective is not None:
            raise InputError("Both criterion and objective are given, but objective is the whole loss. Drop one.")
        super().__post_init__()

    @property
    def loss(self) -> str | None:
        """The audit's default loss, where the criterion says which kind of task this is."""
        if isinstance(self.criterion, str):
            return _LOSSES[self.criterion]
        return "zero_one" if "trained_on" in self.conventions else None

    @property
    def conventions(self) -> dict[str, Any]:
        """What the criterion says of outputs and labels, as fields of a `Task`."""
        from mitrain.learners.networks.criteria import conventions_of

        return {} if self.objective else conventions_of(self.criterion)

    @property
    def one_process(self) -> bool:
        return not str(self.device).startswith("cpu")

    def runs_per_batch(self, sample: Any, /) -> int:
        from mitrain.learners.networks.selection import route_for

        return route_for(self, sample, self._plan(row_count(sample)), verify=False).runs

    def _dimension(self) -> int:
        from mitrain.nn.modules import built, trainable

        return sum(weight.numel() for weight in trainable(built(self.make_module, 0)).values())

    def _train(self, samples: Sequence[Any], seeds: Sequence[Seeds], plan: Plan) -> Iterator[Snapshot]:
        from mitrain.learners.networks.training import train

        return train(self, samples, seeds, plan)


@dataclass(frozen=True, repr=False, eq=False)
class TorchSGD(TorchDescent):
    """Trains a fresh module on `(inputs, targets)` or named fields, with optional noise in each step or on the output.

    Attributes:
        make_module: A function without arguments that builds the module. The global generators are seeded for it.
        optimizer: An optimizer class, or a function of the parameters; plain SGD if None. `lr` overrides its rate.
        step_noise: The deviation of the noise added to the weights in each step; a schedule.
        criterion: The training loss: `cross_entropy` (the default for integer targets), `squared` (for others),
            `next_token` (for a causal language model) or `criterion(outputs, targets)`.
        objective: `objective(module, inputs, targets)`, for a training loss that needs the module itself.
        transform: `transform(inputs, generator)` augments a batch's inputs, afresh in each step and never in scoring.
            Both arguments are on `device`.
        collate: Makes a batch from a list of rows, as for a `DataLoader`.
        engine: `dense` (perceptrons, by hand), `vmap` or `separate` (any module, run by run). `auto` takes the fastest
            that agrees with a plain step. One that is named is checked in the same way, and refused if it does not.
        backbone: The names of frozen submodules whose features are computed once for each row. `auto` searches for
            them, and None reuses nothing.
        device: Where to train.
        memory_budget: The bytes that the runs trained together may take, roughly. By default up to half of the
            device's free memory, and on a CPU at most 1 GiB.
        chunk_size: How many runs to train together, in place of the automatic choice; 1 trains them separately.
        eval_batch_size: How many rows to score at once; by default as many as fit `memory_budget`.

    The other settings are `steps` or `epochs`, `lr`, `batch_size`, `order`, `weight_decay`, `clip`, `radius`,
    `output_noise` and `checkpoints`: see docs/learners.md.
    """

    _: KW_ONLY
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    step_noise: Schedule = 0.0

    def __post_init__(self) -> None:
        if self.optimizer is not None and not callable(self.optimizer):
            raise InputError(
                f"optimizer is a {type(self.optimizer).__name__}, but every run needs its own. Pass a class, such as "
                "torch.optim.Adam, or functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        super().__post_init__()

    def _lr(self) -> Schedule:
        if self.lr is None and self.optimizer is not None:
            # An optimizer with no `lr`, such as transformers' Adafactor, gets a placeholder that is never applied.
            rate = self._example_optimizer().param_groups[0].get("lr")
            return 1.0 if rate is None else float(rate)
        return super()._lr()

    def _plain_steps(self) -> bool:
        from mitrain.learners.networks.optimizers import takes_plain_steps

        return self.optimizer is None or takes_plain_steps(self._example_optimizer(), own_rates=self.lr is None)

    def _example_optimizer(self) -> torch.optim.Optimizer:
        from mitrain.learners.networks.optimizers import optimizer_for
        from mitrain.nn.modules import built

        assert self.optimizer is not None
        return optimizer_for(self.optimizer, built(self.make_module, 0))


@dataclass(frozen=True, repr=False, eq=False)
class TorchSGLD(TorchDescent):
    """W ← W − lr × mean gradient + N(0, 2 lr × temperature × I) (Welling and Teh 2011).

    `temperature` is 1/β and may be a schedule; 1/n gives the Bayesian posterior of a log loss. The other settings
    are those of `TorchSGD`, less `optimizer` and `step_noise`.
    """

    _: KW_ONLY
    temperature: Schedule
