"""The training loop, the same for a stack of runs and for a single one, and the trained module that it returns."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mitrain.data.learner import Trained
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.batches import DRAWS_AT_ONCE, NO_ROW, batch_rows
from mitrain.learners.descent import Plan, Seeds, Snapshot
from mitrain.learners.networks.dense import Dense
from mitrain.learners.networks.engines import Gradients, RunDropout, Separate, Vmapped
from mitrain.learners.networks.loading import Reader
from mitrain.learners.networks.optimizers import moved_to, optimizer_for, take_step
from mitrain.learners.networks.route import BatchLoader, Route
from mitrain.learners.networks.selection import route_for
from mitrain.learners.networks.settings import Settings
from mitrain.learners.networks.trajectory import Engine, TorchPathTracker
from mitrain.nn.backbone import Split
from mitrain.nn.modules import (
    copy_of,
    first_difference,
    for_training,
    fresh,
    placed,
    trainable,
    unregistered_state,
    untrained,
)
from mitrain.nn.tensors import call, close, ends_in_probabilities, moved, seeded
from mitrain.nn.tokens import per_sequence, unpadded
from mitrain.randomness import own_globals
from mitrain.rows import View, as_array, blocks, copied, row_count, take


@dataclass(frozen=True, eq=False)
class TrainedModule:
    """What a loss function receives from a torch learner. It scores `eval_batch_size` rows at a time."""

    _trained: nn.Module
    _reader: Reader
    classifies: bool
    eval_batch_size: int
    _split: Split | None = None
    _together: Callable[["TrainedModule", View], Tensor | None] | None = None
    only_reads = takes_views = True

    @cached_property
    def module(self) -> nn.Module:
        """The user's module, in evaluation mode."""
        return self._trained if self._split is None else self._split.whole(self._trained)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedModule, (self.module, self._reader, self.classifies, self.eval_batch_size)

    def __call__(self, inputs: Any) -> Tensor:
        """The module's outputs, on the CPU."""
        with self._scoring():
            if self._together and isinstance(inputs, View) and (found := self._together(self, inputs)) is not None:
                return found
            batches = self._reader.input_blocks(inputs, self.eval_batch_size, self._device)
            parts = [self._logits(batch).cpu() for batch in batches]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(
                "The outputs' shape differs from batch to batch, so they do not form one tensor. Make collate pad to a "
                "fixed length, or call the network on one row at a time."
            )
        return torch.cat(parts)

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Class numbers if the targets were classes, else the outputs."""
        if not self.classifies:
            return self._outputs(inputs).double().numpy()
        outputs = self._class_logits(inputs)
        axis = -1 if self._reader.criterion == "next_token" else 1
        return np.asarray((outputs > 0).long().numpy() if outputs.ndim == 1 else as_array(outputs).argmax(axis))

    def predict_proba(self, inputs: Any) -> NDArray[np.float64]:
        """The softmax of the outputs. A single output is the logit of class 1."""
        logits = self._class_logits(inputs).double()
        logits = torch.stack([torch.zeros_like(logits), logits], dim=1) if logits.ndim == 1 else logits
        return logits.softmax(-1 if self._reader.criterion == "next_token" else 1).numpy()

    def sequence_losses(self, sample: Any) -> Floats:
        """For a causal language model, each sequence's mean of −ln p(token | those before it)."""
        reader = replace(self._reader, criterion="next_token")
        with self._scoring():
            batches = (moved(reader.batch(block), self._device) for block in blocks(sample, self.eval_batch_size))
            if reader.collate is not None:
                # How a row is padded depends on the other rows, and its loss must not.
                batches = ((inputs, unpadded(labels, inputs)) for inputs, labels in batches)
            return np.concatenate([per_sequence(self._logits(copied(inputs)), labels) for inputs, labels in batches])

    def _class_logits(self, inputs: Any) -> Tensor:
        outputs = self._outputs(inputs)
        first = np.arange(min(len(outputs), 2))
        if 0 <= outputs.min() <= outputs.max() <= 1 and ends_in_probabilities(self, take(inputs, first)):
            return outputs.double().logit(1e-15) if outputs.ndim == 1 else outputs.double().log()
        return outputs

    def _outputs(self, inputs: Any) -> Tensor:
        if self._reader.relabels:
            raise InputError(
                "collate changes the labels, so predictions cannot be compared with the labels in the data. Encode or "
                "scale them there, and let collate only stack them. A loss of your own can call the network itself."
            )
        outputs = self(inputs)
        return outputs.squeeze(1) if outputs.ndim == 2 else outputs

    def _logits(self, inputs: Any) -> Tensor:
        return call(self._trained, inputs if self._split is None else self._split.features(inputs))

    @cached_property
    def _device(self) -> torch.device:
        return next(weight for weight in self._trained.parameters() if weight.requires_grad).device

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        """Disable gradients, and seed the global generators so that a random `collate` treats every run alike."""
        with torch.no_grad(), nullcontext() if self._reader.collate is None else own_globals(0):
            yield


# Inputs, targets, and how much each row counts in the mean, where that is not once.
_Step = tuple[Any, Tensor, Tensor | None]
_MOST_OUTPUTS = 2**24


def train(learner: Settings, samples: Sequence[Any], seeds: Sequence[Seeds], plan: Plan) -> Iterator[Snapshot]:
    route = route_for(learner, samples[0], plan)
    for warning in route.warnings:
        warnings.warn(warning, stacklevel=1)
    for first in range(0, len(samples), route.runs):
        chunk = slice(first, first + route.runs)
        training = _Training(learner, route, replace(plan, ghosts=plan.ghosts[chunk]), samples[chunk], seeds[chunk])
        for start, stop in itertools.pairwise([0, *sorted(plan.stops)]):
            for step in range(start, stop):
                training.step(step)
            for snapshot in training.snapshots(stop):
                yield snapshot._replace(run=first + snapshot.run)


class _Training:
    def __init__(
        self, learner: Settings, route: Route, plan: Plan, samples: Sequence[Any], seeds: Sequence[Seeds]
    ) -> None:
        self.learner, self.route, self.plan, self.seeds = learner, route, plan, seeds
        self.views = samples if isinstance(samples[0], View) and route.engine != "separate" and not route.leak else ()
        self.device = device = route.device
        self.feed = BatchLoader(route, samples, [seed.order for seed in seeds])
        self.rows = batch_rows([np.random.default_rng(s.order) for s in seeds], plan.n, plan.batch_size, learner.order)
        self.modules = fresh(route.make, [seed.init for seed in seeds])
        first = for_training(self.modules[0])  # A stack runs the first module's code for all.
        self.untrained = {name: tensor.clone() for name, tensor in untrained(first).items()}
        self.loose = unregistered_state(first)
        self.stack = self._stack(first)
        self.sizes = [weight[0].numel() for weight in self.stack.weights]
        self.optimizer = None
        if (make_optimizer := learner._optimizer()) is not None:
            self.optimizer = moved_to(optimizer_for(make_optimizer, first), first, self.stack.leaves)
        # Unused weights get a zero gradient and so still decay: the path bounds need decay to ignore the data.
        self.steps_unused = bool(plan.noise_stds.any()) and learner._plain_steps()
        self.noise = self._noise()
        self.trace = None
        self.rewritten = torch.zeros(len(seeds), dtype=torch.bool, device=device)
        if plan.noise_stds.any():
            shape = len(seeds), len(plan.step_sizes), plan.kept_entries(sum(self.sizes)) + 1
            self.trace = torch.zeros(shape, dtype=route.reader.dtype, device=device)
        self.follower = TorchPathTracker(learner, plan, seeds, self.feed, self.stack) if plan.ghosts else None

    def step(self, step: int) -> None:
        self.drawn, self.normals = next(self.rows), None if self.trace is None else next(self.noise)
        batch = self._batch(self.drawn)
        if self.route.engine == "separate":
            # Randomness other than dropout comes from the global generators, which scoring a checkpoint must not move.
            seed = (self.seeds[0].dropout + step) % 2**63
            with own_globals(seed % 2**32) if self.route.other_draws else nullcontext(), seeded(seed, self.device):
                self._update(step, batch)
        else:
            self._update(step, batch)
        weights = self.stack.weights
        if self.normals is not None:
            for weight, noise in zip(weights, torch.split(self.normals, self.sizes, dim=1), strict=True):
                weight.add_(noise.view(weight.shape), alpha=float(self.plan.noise_stds[step]))
        if (radius := self.learner.radius) is not None:
            shrink = radius / _squared_norms(weights).sqrt().clamp(min=radius)
            for weight in weights:
                weight.mul_(shrink.view(-1, *[1] * (weight.ndim - 1)))

    def snapshots(self, step: int) -> Iterator[Snapshot]:
        weights = self._flat_weights().cpu()
        flat = weights.to(torch.promote_types(weights.dtype, torch.float32)).numpy()
        trace = None if self.trace is None else self.trace[:, :step].cpu().double().numpy()
        last, rewritten = step == len(self.plan.step_sizes), self.rewritten.tolist()
        dense = isinstance(self.stack, Dense)
        self.outputs: dict[tuple[int, object], Tensor] = {}
        # Before the switch to evaluation, which some modules note in an attribute.
        loose = None if dense else first_difference(self.loose, unregistered_state(self.modules[0]))
        elsewhere = any(weight.device != self.device for weight in self.modules[-1].parameters())
        for run, original in enumerate(self.modules):
            module = (original if last else copy_of(original)).eval()
            if elsewhere:
                placed(module, self.device)
            if self.route.channels_last:
                _lay_out(module, torch.contiguous_format)
            if isinstance(self.stack, Vmapped):
                for name, tensor in untrained(module).items():
                    tensor.copy_(self.stack.untrained[name][run])
            leak = self.route.leak or (None if dense else self._late_leak(module, loose))
            records = {} if trace is None else {"gradients": trace[run], "rewritten": rewritten[run]}
            records |= {} if self.follower is None else self.follower.records(run)
            yield Snapshot(run, step, own := flat[run], partial(self._trained, module, leak, run, own), records)

    def _together(self, run: int, network: TrainedModule, view: View) -> Tensor | None:
        """Return a run's outputs from one pass with all later runs that trained within these rows, or else None."""
        route, stack, key = self.route, self.stack, (view.table, view.rows.tobytes())
        if (run, key) not in self.outputs and not isinstance(stack, Separate):
            scored = np.zeros(row_count(view.data), bool)
            scored[view.rows] = True
            later = [at for at in range(run + 1, len(self.views)) if self.views[at].table is view.table]
            later = [at for at in later if scored[self.views[at].rows].all()]
            if not later and isinstance(stack, Vmapped):
                return None
            alone = network(view[:2])
            runs = [run, *later[: _MOST_OUTPUTS // (len(view) * alone[0].numel())]]
            # The memory is known to hold one training batch for each run.
            size = min(route.eval_batch_size, max(self.plan.batch_size, route.eval_batch_size // len(runs)))
            batches = map(route.features, route.reader.input_blocks(view, size, self.device))
            # Evaluation may do what vmap cannot, although training did not.
            with suppress(Exception), warnings.catch_warnings(action="error"):
                outputs = stack.outputs(network._trained, runs, batches).cpu()
                if close(alone, outputs[0, :2]):
                    self.outputs |= {(at, key): own for at, own in zip(runs, outputs, strict=True)}
        return self.outputs.pop((run, key), None)

    def _batch(self, rows: NDArray[np.int64]) -> _Step:
        if not self.plan.poisson:
            return *self.feed(rows), None
        # The sum over a Poisson batch is divided by its expected size, so that no row's weight depends on the others.
        real, counts = rows != NO_ROW, partial(torch.tensor, dtype=self.route.reader.dtype, device=self.device)
        if self.route.engine != "separate":
            return *self.feed(rows * real), counts(real * rows.shape[1] / self.plan.batch_size)
        size = int(real.sum())
        return *self.feed((rows * real)[:, : max(size, 1)]), counts(size / self.plan.batch_size)

    def _late_leak(self, module: nn.Module, loose: str | None) -> str | None:
        """Name a buffer or attribute that training changed, or return None. The trial step may have missed it."""
        changed = first_difference(self.untrained, untrained(module)) or loose
        if changed is None:
            return None
        return "batch norm's running statistics" if changed.endswith("running_mean") else f"the module's {changed}"

    def _trained(self, module: nn.Module, leak: str | None, run: int, own: object, weights: NDArray[Any]) -> Trained:
        parts = torch.split(torch.from_numpy(weights).to(self.device), self.sizes)
        for weight, values in zip(trainable(module).values(), parts, strict=True):
            weight.detach().copy_(values.view(weight.shape))
        # The stack does not hold the weights with output noise.
        route, together = self.route, partial(self._together, run) if self.views and weights is own else None
        network = TrainedModule(module, route.reader, route.classifies, route.eval_batch_size, route.split, together)
        return Trained(network, weights=weights, leak=leak)

    def _stack(self, module: nn.Module) -> Engine:
        route = self.route
        if route.engine == "dense":
            assert route.reader.criterion is not None
            return Dense(self.modules, route.reader.criterion, route.goal.clip, self.device)
        dropout = RunDropout([np.random.default_rng(seed.dropout) for seed in self.seeds]) if route.dropout else None
        if route.engine == "vmap":
            return Vmapped(self.modules, route.goal, dropout, self.device)
        if route.channels_last:
            _lay_out(module, torch.channels_last)
        return Separate(placed(module, self.device), route.goal, dropout)

    def _update(self, step: int, batch: _Step) -> None:
        lr, decay, stack = float(self.plan.step_sizes[step]), self.learner.weight_decay, self.stack
        if self.optimizer is None and self.trace is None and isinstance(stack, Dense):
            stack.add_gradients(stack.weights, *batch, keep=1 - lr * decay, rate=-lr)
        elif self.optimizer is None:
            for gradient, weight in zip(self._gradients(step, batch), stack.weights, strict=True):
                if gradient is not None:
                    (weight.mul_(1 - lr * decay) if decay else weight).view(gradient.shape).sub_(gradient, alpha=lr)
        else:
            if self.learner.lr is not None:
                for group in self.optimizer.param_groups:
                    group["lr"] = lr
            take_step(self.optimizer, partial(self._fill_gradients, step, batch), closure=self.route.closure)

    def _fill_gradients(self, step: int, batch: _Step) -> Any:
        decay, leaves = self.learner.weight_decay, self.stack.leaves
        for leaf, gradient in zip(leaves, self._gradients(step, batch), strict=True):
            if gradient is None:
                leaf.grad = None
                continue
            total = gradient.to_dense().add(leaf.detach(), alpha=decay) if decay else gradient
            # Fused optimizers need a gradient laid out like its weight.
            alike = total.is_sparse or total.stride() == leaf.stride()
            leaf.grad = total if alike else torch.empty_like(leaf).copy_(total)
        if self.stack.loss is None:
            return None
        return self.stack.loss + (decay / 2 * _squared_norms(self.stack.weights)[0] if decay else 0)

    def _gradients(self, step: int, batch: _Step) -> Gradients:
        # A forward pass can write the data into the weights, as a data-dependent initialization does.
        watched = self.trace is not None and not isinstance(self.stack, Dense)
        before = self._flat_weights() if watched else None
        with torch.enable_grad():
            gradients = self.stack.gradients(*batch)
        if before is not None:
            self.rewritten |= (before != self._flat_weights()).any(dim=1)
        if self.trace is not None:
            pairs = zip(gradients, self.stack.leaves, strict=True)
            filled = [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]
            gradients = filled if self.steps_unused else gradients
            flat = torch.cat([gradient.to_dense().reshape(len(self.seeds), -1) for gradient in filled], dim=1)
            kept = self.trace.shape[2] - 1
            self.trace[:, step, :kept] = flat[:, :kept]
            self.trace[:, step, kept] = _squared_norms([flat[:, kept:]])
            if self.follower is not None:
                self.follower.step(step, self.drawn, flat.detach(), self.normals)
        return gradients

    def _flat_weights(self) -> Tensor:
        return torch.cat([weight.reshape(len(weight), -1) for weight in self.stack.weights], dim=1)

    def _noise(self) -> Iterator[Tensor]:
        generators = [torch.Generator(self.device).manual_seed(seed.step_noise) for seed in self.seeds]
        dimension = sum(self.sizes)
        steps = int(np.clip(4 * DRAWS_AT_ONCE // dimension, 1, 256))
        block = torch.empty(len(generators), steps, dimension, dtype=self.route.reader.dtype, device=self.device)
        while True:
            for draws, generator in zip(block, generators, strict=True):
                draws.normal_(generator=generator)
            yield from block.unbind(1)


def _squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each run's squared norm, summed over tensors that have runs along their first axis."""
    norms = [torch.linalg.vector_norm(tensor.reshape(len(tensor), tensor[0].numel()), dim=1) for tensor in tensors]
    return torch.stack(norms).square().sum(0)


def _lay_out(module: nn.Module, layout: torch.memory_format) -> None:
    for weight in trainable(module).values():
        if weight.ndim == 4:
            weight.data = weight.data.clone(memory_format=layout)
