"""How many runs to train together."""

from __future__ import annotations

from torch import nn

from mitrain.learners.descent import Plan
from mitrain.learners.networks.modules import trainable, untrained
from mitrain.learners.networks.settings import Settings

# On a CPU, batching saves only Python's overhead, and loses once a step's tensors outgrow the cache.
CACHE_BYTES = {"dense": 2**23, "vmap": 2**24}
FEWEST_WORTH_BATCHING = 4
MOST_RUNS = 1024
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Vmap turns convolutions into grouped ones, which a CPU runs more slowly for all but the smallest.
CONVOLUTION_PENALTY = 8


def runs_at_once(learner: Settings, plan: Plan, module: nn.Module, engine: str, activations: int, data: int) -> int:
    """0 if not even one fits the budget."""
    weights = sum(weight.nbytes for weight in trainable(module).values())
    per_example = plan.batch_size * weights if learner.clip is not None and engine == "vmap" else 0
    step = activations + 2 * weights + per_example
    dimension = sum(weight.numel() for weight in trainable(module).values())
    trace = 8 * len(plan.step_sizes) * (plan.kept_entries(dimension) + 1) if plan.noise_stds.any() else 0
    held = 6 * weights + 2 * sum(tensor.nbytes for tensor in untrained(module).values()) + data + 16 * plan.n + trace
    runs = int(min(learner.memory_budget // (2 * step + held), MOST_RUNS))
    if learner.one_process:
        return runs
    convolves = any(isinstance(layer, CONVOLUTIONS) for layer in module.modules())
    cached = CACHE_BYTES[engine] // (step * (CONVOLUTION_PENALTY if convolves else 1))
    return min(runs, cached if cached >= FEWEST_WORTH_BATCHING else 1)
