"""The two engines that give the gradients of any module: for one run at a time, or for many through vmap."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mitrain.learners.networks.criteria import Objective, TrainingLoss
from mitrain.nn.modules import copy_of, trainable, untrained
from mitrain.nn.tensors import call, cut
from mitrain.rows import copied

# How many trailing axes share one mask entry.
SPATIAL_AXES = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}


def drops(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    return func in SPATIAL_AXES and bool(kwargs["training"]) and 0 < kwargs["p"] < 1


class RunDropout(TorchFunctionMode):
    """Replaces torch's dropout while it is entered.

    Attributes:
        index: Picks the current run, and under per-example gradients the example, out of all the masks.
        examples: The batch size under per-example gradients, else None.
    """

    def __init__(self, rngs: Sequence[np.random.Generator]) -> None:
        self.rngs = rngs
        self.index: tuple[Tensor | int, ...] = (0,)
        self.examples: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not drops(func, kwargs):
            return func(*args, **kwargs)
        inputs, rate = args[0], kwargs["p"]
        spatial = SPATIAL_AXES[func]
        if func is functional.dropout2d:
            spatial = min(spatial, max(inputs.ndim - 2, 0))
        shape = (*inputs.shape[: inputs.ndim - spatial], *[1] * spatial)
        shape = shape if self.examples is None else (self.examples, *shape)
        keep = np.stack([rng.random(shape, dtype=np.float32) >= rate for rng in self.rngs])
        scale = torch.from_numpy(keep).to(inputs.device)[self.index].to(inputs.dtype) / (1 - rate)
        return inputs.mul_(scale) if kwargs["inplace"] else inputs * scale


# None stands for a weight that the loss did not use. Optimizers leave such a weight alone.
Gradients = Sequence[Tensor | None]


class Separate:
    """One run, on its module. Any module works.

    Attributes:
        leaves: The tensors that an optimizer updates.
        weights: The same memory, with runs along the first axis.
        loss: The latest training loss, for optimizers that search along a line.
    """

    def __init__(self, module: nn.Module, goal: TrainingLoss, dropout: RunDropout | None) -> None:
        self.module, self.goal, self.dropout = module, goal, dropout
        self.leaves = list(trainable(module).values())
        self.loss: Tensor | None = None

    @property
    def weights(self) -> list[Tensor]:
        # Not cached: a forward pass that assigns to `weight.data` moves the weight to other memory.
        return [leaf.detach()[None] for leaf in self.leaves]

    def gradients(self, inputs: Any, targets: Tensor, counts: Tensor | None = None) -> Gradients:
        """The batch's gradient, shaped like `leaves`. `counts` is one number here, as there is no padding."""
        if counts is None:
            return self._mean(inputs, targets)
        if not counts:
            self.loss = counts
            return [None if at in self.goal.unused else torch.zeros_like(leaf) for at, leaf in enumerate(self.leaves)]
        found = [None if gradient is None else gradient * counts for gradient in self._mean(inputs, targets)]
        self.loss = None if self.loss is None else self.loss * counts
        return found

    def _mean(self, inputs: Any, targets: Tensor) -> Gradients:
        if (clip := self.goal.clip) is None:
            return self._gradients(self.goal.objective, inputs, targets)
        factors = self.goal.factors(targets[None])
        factor = 1.0 if factors is None else float(factors[0])
        means: list[Tensor | None] = [None] * len(self.leaves)
        losses = []
        for row in range(len(targets)):
            own = self._gradients(self.goal.of_example, *cut((inputs, targets), slice(row, row + 1)))
            parts = {at: part.coalesce() if part.is_sparse else part for at, part in enumerate(own) if part is not None}
            norms = [(part.values() if part.is_sparse else part).norm() for part in parts.values()]
            share = factor * clip / len(targets) / (factor * torch.stack(norms).norm()).clamp(min=clip)
            for place, part in parts.items():
                means[place] = part * share if (mean := means[place]) is None else mean.add_(part * share)
            losses.append(self.loss)
        self.loss = factor * torch.stack(losses).mean()  # type: ignore[arg-type]
        return means

    def _gradients(self, objective: Objective, inputs: Any, targets: Tensor) -> Gradients:
        for leaf in self.leaves:
            leaf.grad = None
        with self.dropout or nullcontext():
            # An optimizer that searches along a line evaluates one batch many times.
            loss = objective(self.module, *copied((inputs, targets))).mean()
        # Unlike `autograd.grad`, this runs every kind of hook and of gradient checkpointing.
        loss.backward()  # type: ignore[no-untyped-call]
        self.loss, found = loss.detach(), [leaf.grad for leaf in self.leaves]
        for leaf in self.leaves:
            leaf.grad = None
        return found


class Vmapped:
    """Many runs through one module's code, with their parameters and buffers stacked.

    The interface is `Separate`'s, with runs along the first axis of the batch.
    """

    loss = None

    def __init__(
        self, modules: Sequence[nn.Module], goal: TrainingLoss, dropout: RunDropout | None, device: torch.device
    ) -> None:
        objective = goal.objective if goal.clip is None else goal.of_example
        self.scorer, self.goal, self.dropout = _Scorer(modules[0], objective, goal.padded), goal, dropout
        # A layer that is used twice must be swapped once, and a tensor that two layers share in both of them.
        tensors = trainable(modules[0]) | untrained(modules[0])
        order = {tensor: place for place, tensor in enumerate(tensors.values())}
        self.slots = {
            name: order[tensor]
            for prefix, layer in modules[0].named_modules(prefix="module")
            for members in (layer.named_parameters, layer.named_buffers)
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        }
        self.weights = list(stack([trainable(module) for module in modules], device).values())
        self.leaves = [weight.detach().requires_grad_() for weight in self.weights]
        self.untrained = stack([untrained(module) for module in modules], device)
        self.runs = torch.arange(len(modules), device=device)

    def gradients(self, inputs: Any, targets: Tensor, counts: Tensor | None = None) -> Gradients:
        """Return each run's batch gradient. `counts` (runs, rows) weights the rows, and applies only with clipping."""
        if self.goal.clip is None:
            losses = vmap(self._loss)(self.leaves, self.untrained, (inputs, targets), (self.runs,))
            return torch.autograd.grad(losses.sum(), self.leaves, allow_unused=True)
        means = _clipped_means(self.each(inputs, targets), self.goal.clip, self.goal.factors(targets), counts)
        return [None if place in self.goal.unused else mean for place, mean in enumerate(means)]

    def each(self, inputs: Any, targets: Tensor) -> Sequence[Tensor]:
        """Every example's own gradient, unclipped and shaped (runs, rows, ...)."""
        examples = torch.arange(targets.shape[1], device=targets.device)
        of_run = vmap(grad(partial(self._loss, rows=len(examples))), in_dims=(None, None, 0, (None, 0)))
        of_all = vmap(of_run, in_dims=(0, 0, 0, (0, None)))
        singly = cut((inputs, targets), (slice(None), slice(None), None))
        return list(of_all(self.weights, self.untrained, singly, (self.runs, examples)))

    def outputs(self, module: nn.Module, runs: list[int], batches: Iterable[Any]) -> Tensor:
        """Return some runs' outputs (runs, rows, ...) on the same inputs, through the code of a copy of `module`."""
        scorer = _Scorer(copy_of(module), lambda module, inputs, _: call(module, inputs), padded=False)
        tensors = dict(zip(trainable(module), self.weights, strict=True)) | self.untrained
        state = {f"module.{name}": tensor[runs] for name, tensor in tensors.items()}
        each = vmap(lambda own, inputs: functional_call(scorer, own, (inputs, None, None)), in_dims=(0, None))
        return torch.cat([each(state, batch) for batch in batches], 1)

    def _loss(
        self, weights: list[Tensor], others: dict[str, Tensor], batch: Any, index: Any, rows: int | None = None
    ) -> Tensor:
        tensors = [*weights, *others.values()]
        state = {name: tensors[position] for name, position in self.slots.items()}
        if self.dropout is not None:
            self.dropout.index, self.dropout.examples = index, rows
        loss: Tensor = functional_call(self.scorer, state, (*batch, self.dropout), tie_weights=False)
        return loss.mean()


class _Scorer(nn.Module):
    """Keeps the stacked weights in place for the whole objective, which may call the module more than once."""

    def __init__(self, module: nn.Module, objective: Objective, padded: bool) -> None:
        super().__init__()
        self.module, self.padding = module, _Padding() if padded else None
        self.objective = (objective,)  # In a tuple, an objective that is itself a module does not become a layer.

    def forward(self, inputs: Any, targets: Tensor, dropout: RunDropout | None) -> Tensor:
        with dropout or nullcontext(), self.padding or nullcontext():
            return self.objective[0](self.module, inputs, targets)


class _Padding(TorchFunctionMode):
    """Vmap joins the runs' embedding tables into one, in which `padding_idx` spares only the first run's row."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.embedding or kwargs["padding_idx"] is None:
            return func(*args, **kwargs)
        tokens, table = args
        rows = func(tokens, table, **kwargs | {"padding_idx": None})
        return torch.where((tokens == kwargs["padding_idx"] % len(table))[..., None], rows.detach(), rows)


@torch.no_grad()
def stack(states: Sequence[dict[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.stack([state[name] for state in states]).to(device) for name in states[0]}


def _clipped_means(each: Sequence[Tensor], clip: float, factors: Tensor | None, counts: Tensor | None) -> list[Tensor]:
    """Return each run's mean of the gradients (runs, examples, ...), scaled by `factors` and then clipped."""
    runs, examples = each[0].shape[:2]
    flat = [part.reshape(runs, examples, -1) for part in each]
    norms = torch.stack([torch.linalg.vector_norm(part, dim=2) for part in flat], dim=2).square().sum(2).sqrt()
    scale = 1.0 if factors is None else factors.to(norms)[:, None]
    shares = (scale * clip / examples / (scale * norms).clamp(min=clip) * (1 if counts is None else counts))[:, None]
    return [(shares @ part).reshape(runs, *whole.shape[2:]) for part, whole in zip(flat, each, strict=True)]
