"""Chooses the engine and the number of runs at once, by trying the module. No timing enters, so the choice repeats."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mitrain.data.free_memory import free
from mitrain.errors import InputError
from mitrain.learners.descent import Plan
from mitrain.learners.networks.criteria import NAMED, Objective, TrainingLoss, training_loss
from mitrain.learners.networks.dense import is_perceptron
from mitrain.learners.networks.engines import RunDropout, Separate, Vmapped, drops
from mitrain.learners.networks.loading import Batch, Reader, collation_of, item_of, joined, label_of
from mitrain.learners.networks.optimizers import is_elementwise, needs_closure, optimizer_for
from mitrain.learners.networks.route import MOST_SCORED_ROWS, BatchLoader, Route
from mitrain.learners.networks.settings import Settings, Unstated
from mitrain.nn import modules, tensors
from mitrain.nn.backbone import PROBED_ROWS, ROWS_PER_PASS, Split, split_frozen
from mitrain.nn.modules import copy_of, first_difference, trainable, unregistered_state, untrained
from mitrain.nn.tensors import has_rows_first, leaves, mapped
from mitrain.notices import Notice
from mitrain.randomness import own_globals
from mitrain.rows import copied, is_dataset

# On a CPU, batching saves only Python's overhead, and stops gaining once a step's tensors outgrow the cache.
CACHE_BYTES = {"dense": 2**25, "vmap": 2**24}
FEWEST_WORTH_BATCHING = 4
MOST_RUNS = 1024
_NEEDS = {
    "dense": "linear layers with elementwise activations between them, a named criterion and a stock optimizer",
    "vmap": "a stock optimizer, and a module without state of its own that gives the same gradients under vmap",
}
# Vmap turns convolutions into grouped ones, which a CPU runs more slowly for all but the smallest.
CONVOLUTION_PENALTY = 8
# How many rows to scan, in what blocks, for a rare class or for rows that a collate function reorders.
_SEARCHED_ROWS, _ROWS_PER_BLOCK = 1024, 32
_NEVER_REACHED = 1e18
# Each learner's routes and splits, valid while `make_module` builds modules with the signature that comes first.
_KNOWN: WeakKeyDictionary[Settings, tuple[dict[str, Any], dict[Any, Route], dict[str, Split | None]]]
_KNOWN = WeakKeyDictionary()


def budget_of(learner: Settings) -> float:
    """The stated budget, or up to half of the device's free memory: a power of 2, so that the choice repeats."""
    ask = getattr(torch.get_device_module(device := torch.device(learner.device)), "mem_get_info", None)
    if not isinstance(most := learner.memory_budget, Unstated):
        return most
    return float(2 ** (int(ask(device)[0] if ask else min(free(), 2 * most)).bit_length() - 2))


def runs_at_once(learner: Settings, plan: Plan, module: nn.Module, engine: str, activations: int, data: int) -> int:
    """Return how many runs to train together, or 0 if not even one fits the memory budget."""
    weights = sum(weight.nbytes for weight in trainable(module).values())
    per_example = plan.batch_size * weights if learner.clip is not None and engine == "vmap" else 0
    step = activations + 2 * weights + per_example
    dimension = sum(weight.numel() for weight in trainable(module).values())
    trace = 8 * len(plan.step_sizes) * (plan.kept_entries(dimension) + 1) if plan.noise_stds.any() else 0
    held = 6 * weights + 2 * sum(tensor.nbytes for tensor in untrained(module).values()) + data + 16 * plan.n + trace
    runs = int(min(budget_of(learner) // (2 * step + held), MOST_RUNS))
    if learner.one_process:
        return runs
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules())
    cached = CACHE_BYTES[engine] // (step * (CONVOLUTION_PENALTY if convolves else 1))
    return min(runs, cached if cached >= FEWEST_WORTH_BATCHING else 1)


def form_of(learner: Settings, sample: Any) -> str:
    reader = Reader(dtype=torch.float32, integer_inputs=True, collate=learner.collate)
    reader = replace(reader, criterion="next_token") if learner.criterion == "next_token" else reader
    batch = reader.of_items([item_of(sample, 0)]) if _itemwise(learner, sample) else reader.batch(sample)

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return type(leaf)
        return leaf.dtype, leaf.ndim if learner.collate else leaf.shape[1:]

    return repr((is_dataset(sample), label_of(item_of(sample, 0))["field"], mapped(described, batch)))


def _itemwise(learner: Settings, sample: Any) -> bool:
    return learner.collate is not None or is_dataset(sample)


class _StepProbe(TorchFunctionMode):
    """Watches one forward and backward pass.

    Attributes:
        activations: The bytes that the forward pass made.
        dropout: Whether it dropped any of them.
        padded: Whether an embedding has a padding row.
        unbatchable: Whether it did something that vmap would get wrong for some data, or share between runs.
        other_draws: Whether it drew from numpy's or Python's global generator.
        recomputes: Whether the backward pass runs layers again, as gradient checkpointing does.
        unused: The positions of the weights that got no gradient.
    """

    def __init__(self, module: nn.Module, objective: Objective, batch: Batch) -> None:
        self.dropout = self.padded = self.unbatchable = self.recomputes = False
        self.activations, batch, draws = 0, copied(batch), tensors.RandomnessWatcher()
        with self:
            loss = objective(module, *batch).mean()
        self.other_draws = draws.outside_torch
        with ExitStack() as hooks:
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(self, "recomputes", True)))
            loss.backward()  # type: ignore[no-untyped-call]
        self.unused = frozenset(place for place, weight in enumerate(trainable(module).values()) if weight.grad is None)
        self.unbatchable |= self.other_draws or self.recomputes
        module.zero_grad()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.dropout |= drops(func, kwargs)
        if func is functional.embedding:
            self.padded |= kwargs["padding_idx"] is not None
            self.unbatchable |= kwargs["scale_grad_by_freq"] or kwargs["sparse"] or kwargs["max_norm"] is not None
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result._base is None:
            self.activations += result.numel() * result.element_size()
        return result


class _RouteFinder:
    """Starts from the route that trains any module one run at a time, and amends it as trials allow."""

    def __init__(self, learner: Settings, sample: Any, plan: Plan) -> None:
        self.learner, self.sample, self.plan, self.device = learner, sample, plan, torch.device(learner.device)

    def find(self, splits: dict[str, Split | None], form: str) -> Route:
        learner = self.learner
        # The route is cached for as long as the learner lives, and so must not refer to it.
        pair = modules.fresh(whole := learner.make_module, (0, 1))
        make = (lambda: copy_of(whole())) if modules.shares_parts(*pair) else whole
        varies = first_difference(*map(unregistered_state, pair)) or first_difference(*map(untrained, pair))
        del pair
        (module,) = self._built(make, 0)
        _check_enforceable(learner, module, self.plan)
        route = self.route = self._plain_route(module, make)
        if route.reader.criterion is not None:
            route.output_shape = _outputs(module, self._batch(range(2))[0]).shape[1:]
        in_order, random, relabels = collation_of(route.reader, self._blocks() if learner.collate else [])
        route.warnings = (Notice("random_collate"),) if random else ()
        if any(isinstance(layer, modules.BatchNorm) and layer.running_mean is None for layer in module.modules()):
            route.leak = "batch norm's statistics of the rows being scored"
        elif learner.collate and in_order and learner.objective is None and self._padding_matters(module):
            route.leak = "the other rows of the batch being scored"
        elif varies:
            route.leak = f"the module's {varies}"
        # An objective may call the module on anything, and an augmented row is never seen twice.
        reusable = not (route.leak or learner.objective or learner.transform or getattr(self.sample, "augments", False))
        names = None if learner.backbone in ("auto", None) else np.atleast_1d(learner.backbone).tolist()
        if reusable and learner.backbone is not None:
            if form not in splits:
                inputs = self._batch(range(PROBED_ROWS))[0]
                most = min(ROWS_PER_PASS, learner.eval_batch_size or ROWS_PER_PASS)
                splits[form] = split_frozen(module, inputs, budget_of(learner) / 2, rows_per_pass=most, names=names)
            if (split := splits[form]) is not None:
                route.split, route.make = split, lambda: split.head(whole())
        if names and route.split is None:
            raise InputError(
                f"The outputs of backbone={learner.backbone!r} cannot be computed once and reused. A backbone must be "
                "frozen, draw nothing at random and see each row unchanged, so objective= and transform= rule it out."
            )
        del module
        if relabels:
            route.reader, route.classifies = replace(route.reader, relabels=True), False
        route = self._fastest()
        if learner.engine in _NEEDS and learner.engine != route.engine:
            raise InputError(f"engine={learner.engine!r} cannot train this module: it needs {_NEEDS[learner.engine]}.")
        return route if in_order else replace(route, eval_batch_size=1)

    def _plain_route(self, module: nn.Module, make: modules.Factory) -> Route:
        learner, weight = self.learner, next(iter(trainable(module).values()))
        itemwise = _itemwise(learner, self.sample)
        reader = Reader(
            dtype=weight.dtype,
            integer_inputs=modules.takes_indices(module),
            criterion=learner.criterion if isinstance(learner.criterion, str) else None,
            collate=learner.collate,
            **label_of(item_of(self.sample, 0)),
        )
        _, targets = reader.of_items(self._items(range(2))) if itemwise else reader.batch(self.sample)
        whole = not targets.is_floating_point()
        criterion = learner.criterion or ("cross_entropy" if whole else "squared")
        name = criterion if isinstance(criterion, str) and learner.objective is None else None
        score = NAMED[criterion] if isinstance(criterion, str) else criterion
        if isinstance(score, nn.Module):
            score = copy.deepcopy(score).to(weight.device)
        one_logit = isinstance(score, nn.BCEWithLogitsLoss) and targets[0].numel() == 1
        goal = TrainingLoss(own, own) if (own := learner.objective) else training_loss(score, targets)
        return Route(
            make=make,
            device=self.device,
            transform=learner.transform,
            room=budget_of(learner) / 4,
            reader=replace(reader, criterion=name),
            itemwise=itemwise,
            goal=replace(goal, clip=learner.clip),
            classifies=(whole or one_logit) if name is None else name != "squared",
        )

    def _fastest(self) -> Route:
        learner, plan, route = self.learner, self.plan, self.route
        module, twin, other = self._built(route.make, 0, 0, 1)
        batch = self._batch(range(plan.batch_size))
        trial = _StepProbe(module, route.goal.objective, batch)
        given = sum(leaf.nbytes for leaf in leaves(batch) if isinstance(leaf, Tensor))
        sizes, (full, rest) = [plan.batch_size], divmod(plan.n, plan.batch_size)
        if rest and learner.order in ("shuffle", "fixed") and len(plan.step_sizes) > full:
            # Training gets to an epoch's short last batch.
            sizes.append(rest)
            route.goal.objective(module, *self._batch(range(rest)))
        untouched = unregistered_state(twin)
        if kept := first_difference(untouched, unregistered_state(module)):
            route.leak = route.leak or f"the module's {kept}"
        rows = int(np.clip(budget_of(learner) * plan.batch_size // (given + trial.activations), 1, MOST_SCORED_ROWS))
        data = given * plan.n // plan.batch_size
        route.goal = replace(route.goal, unused=trial.unused, padded=trial.padded)
        route.holds_features = route.split is not None and not route.itemwise and data <= route.room
        route.eval_batch_size = learner.eval_batch_size or rows
        route.dropout, route.other_draws = trial.dropout and not trial.recomputes, trial.other_draws
        if learner.clip is not None:
            self._check_clipping(twin, batch)
        optimizer = learner._optimizer()
        if optimizer is not None and not is_elementwise(example := optimizer_for(optimizer, twin)):
            route.goal.objective(twin, *batch).mean().backward()  # type: ignore[no-untyped-call]
            return replace(route, closure=needs_closure(example))
        if kept or first_difference(untouched, unregistered_state(other)) or modules.has_hooked_weights(twin):
            return route
        if trial.unbatchable or not has_rows_first(batch, plan.batch_size):
            return route
        named = route.reader.criterion in ("cross_entropy", "squared")
        wanted = learner.engine if learner.engine != "auto" or learner.chunk_size == 1 else "dense"
        dense = wanted == "dense" and named and is_perceptron(twin, batch[0])
        # Poisson batches are padded to one width, which must affect no real row's gradient or random draws.
        by_rows = dense or (learner.clip is not None and route.goal.mass is None and not route.dropout)
        if plan.poisson and (not by_rows or learner.transform or route.itemwise):
            return route
        engine: Literal["dense", "vmap"] = "dense" if dense else "vmap"
        fitting = runs_at_once(learner, plan, twin, engine, given + 2 * trial.activations, data)
        runs = 1 if route.itemwise else learner.chunk_size or max(fitting, 1)
        # Per-example gradients gain from vmap even in a single run, if they fit.
        gains = runs > 1 or (learner.clip is not None and fitting > 0)
        worthwhile = gains if learner.engine == "auto" else learner.engine == "vmap"
        if dense or (worthwhile and all(self._vmap_agrees([twin, other], size) for size in sizes)):
            return replace(route, engine=engine, runs=runs)
        # Users' own code may take views that need the usual layout; torch's layers do not.
        stock = all(type(layer).__module__.startswith("torch.nn.modules.") for layer in module.modules())
        return replace(route, channels_last=stock and named and self.device.type == "cpu")

    def _vmap_agrees(self, pair: Sequence[nn.Module], size: int) -> bool:
        """Whether vmap gives each of two unlike runs the gradients and buffers that a plain step gives it."""
        route, first = self.route, self._batch(range(size))
        # Collated batches may differ in length, and are never stacked.
        batches = first, first if route.itemwise else self._batch(range(-1, -1 - size, -1))

        def masks(*runs: int) -> RunDropout | None:
            return RunDropout([np.random.default_rng(run) for run in runs]) if route.dropout else None

        expected = []
        for run, module in enumerate(pair):
            modules.perturb_weights(module, run)
            plain = Separate(copy_of(module), route.goal, masks(run))
            expected.append([*plain.gradients(*batches[run]), *untrained(plain.module).values()])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                stack = Vmapped(pair, route.goal, masks(0, 1), self.device)
                found = [*stack.gradients(*joined(torch.stack, batches)), *stack.untrained.values()]
        except Exception:
            return False
        return not any(tensor is not None and tensor.is_sparse for tensor in expected[0]) and all(
            tensors.gradients_agree([None if tensor is None else tensor[run] for tensor in found], own, stack.leaves)
            for run, own in enumerate(expected)
        )

    def _check_clipping(self, module: nn.Module, batch: Batch) -> None:
        """Check that a batch's gradient is made up of its examples' as the goal says, where that can be tried."""
        if not has_rows_first(batch, self.plan.batch_size):
            raise InputError(
                "clip needs each example's own gradient, but the collated batch cannot be cut into examples. Make "
                "collate return tensors with the rows along their first axis, or leave clip out."
            )
        if self.plan.batch_size == 1 and not self.plan.poisson:
            return
        batch, module = self._batch(self._varied_rows()), copy_of(module).eval()
        modules.perturb_weights(module, 0)
        goals = [replace(self.route.goal, clip=clip) for clip in (None, _NEVER_REACHED)]
        draws = tensors.RandomnessWatcher()
        try:
            with tensors.without_cudnn(any(isinstance(layer, nn.RNNBase) for layer in module.modules())):
                whole, summed = (Separate(module, goal, None).gradients(*batch) for goal in goals)
        except Exception:
            return
        if not draws.made and not tensors.gradients_agree(summed, whole, list(trainable(module).values())):
            raise InputError(
                "clip takes the loss of each example alone, but this loss is not the plain mean of those, so another "
                "loss would be trained. Pass class weights as criterion=nn.CrossEntropyLoss(weight), and a language "
                "model's loss as criterion='next_token'. Otherwise leave clip out, or return one loss per example that "
                "does not depend on the other rows."
            )

    def _varied_rows(self) -> list[int]:
        """Return the first rows and the first row of several classes, since class weights cancel within one class."""
        rows, reader = list(range(min(PROBED_ROWS, self.plan.n))), self.route.reader
        batches = map(reader.of_items, self._blocks(1)) if self.route.itemwise else [reader.batch(self.sample)]
        parts = [targets for _, targets in batches]
        if any(part.shape[1:].numel() != 1 for part in parts):
            return rows
        targets = torch.cat([part.flatten() for part in parts])
        firsts = np.unique(targets.double().numpy(force=True), return_index=True)[1]
        return [*rows, *firsts[: 2 * PROBED_ROWS].tolist()]

    def _padding_matters(self, module: nn.Module) -> bool:
        """Whether a row's output depends on the rows that it is collated with, as when a module ignores its mask."""
        rows = range(min(PROBED_ROWS, self.plan.n))
        for row, padded in zip(rows, _outputs(module, self._batch(rows, transform=None)[0]), strict=False):
            alone = _outputs(module, self._batch([row], transform=None)[0])[0]
            # Outputs for each token are compared where they overlap, for padding at either end.
            ends = [padded] if alone.ndim < 2 else [padded[: len(alone)], padded[-len(alone) :]]
            if not any(tensors.close(alone, end) for end in ends):
                return True
        return False

    def _built(self, make: modules.Factory, *seeds: int) -> list[nn.Module]:
        return [modules.placed(modules.for_training(module), self.device) for module in modules.fresh(make, seeds)]

    def _blocks(self, size: int = _ROWS_PER_BLOCK) -> Iterator[list[Any]]:
        rows = range(min(self.plan.n, _SEARCHED_ROWS))
        return (self._items(rows[start : start + size]) for start in rows[::size])

    def _items(self, rows: Sequence[int]) -> list[Any]:
        return [item_of(self.sample, row % self.plan.n) for row in rows]

    def _batch(self, rows: Sequence[int], **changes: Any) -> Batch:
        feed = BatchLoader(replace(self.route, holds_features=False, **changes), [self.sample], [0])
        return feed(np.array([rows]) % self.plan.n)


def _outputs(module: nn.Module, inputs: Any) -> Tensor:
    try:
        with tensors.evaluating(module):
            return tensors.call(module, inputs)
    except (RuntimeError, TypeError) as error:
        shapes = mapped(lambda leaf: tuple(getattr(leaf, "shape", ())[1:]), inputs)
        raise InputError(
            f"The module fails on inputs of shape {shapes} a row: {error}. Fit its first layer "
            "and its arguments to the data. A module that needs the labels too goes with objective=."
        ) from error


def _check_enforceable(learner: Settings, module: nn.Module, plan: Plan) -> None:
    if learner.clip is not None and any(map(modules.uses_batch_statistics, module.modules())):
        raise InputError(
            "clip limits each example's gradient, but batch norm mixes the examples of a batch. Use GroupNorm or "
            "LayerNorm in its place, or leave clip out."
        )
    if plan.poisson and getattr(learner.criterion, "reduction", None) == "sum":
        raise InputError("order='poisson' divides by the expected batch size itself. Use the criterion's mean.")
    coarse = [weight.dtype for weight in trainable(module).values() if torch.finfo(weight.dtype).bits < 32]
    if coarse and (plan.noise_stds.any() or learner.radius is not None):
        raise InputError(
            f"The weights are {coarse[0]}, whose rounding can swallow a step's noise and overshoot clip or radius. "
            "Keep the weights in float32."
        )


def route_for(learner: Settings, sample: Any, plan: Plan, *, verify: bool = True) -> Route:
    """Return the cached route, or find one. `verify=False` skips checking that the module is still the same."""
    if verify or learner not in _KNOWN:
        now = modules.signature(modules.built(learner.make_module, 0))
        if isinstance(learner.criterion, nn.Module):
            now["criterion"] = modules.signature(learner.criterion)
        if learner not in _KNOWN or first_difference(_KNOWN[learner][0], now):
            _KNOWN[learner] = copied(now, objects=False), {}, {}  # A shared module may change later.
    _, routes, splits = _KNOWN[learner]
    with own_globals(0), tensors.seeded(0, torch.device(learner.device)), torch.enable_grad():
        form = form_of(learner, sample)
        if (key := (form, plan.n, plan.batch_size)) not in routes:
            routes[key] = _RouteFinder(learner, sample, plan).find(splits, form)
    return routes[key]
