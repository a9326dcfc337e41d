"""The cost of measuring a network, beside a per-example autograd loop, and of a regularized training step."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mitrain.margins import AllLayerMarginLoss, JacobianLoss, jacobian_penalty, measure
from tasks.benchmarks.margin_loop import looped
from tasks.margins.networks import Objective, cnn, layer_norm, mlp, plain
from tasks.output import print_table

EXAMPLES, BATCH = 2000, 128
# The loop's time is proportional to its examples, so it is timed on these and scaled.
LOOPED = 200
WORK = {
    "margins and norms of all layers": {"search_steps": 0, "radius": 0},
    "with the all-layer margin": {"search_steps": 6, "radius": 0},
    "with the robust one too": {"search_steps": 6, "radius": 0.28},
}


def timed(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """Each call's median CPU time. The calls take turns, so that a busy spell of the machine slows them alike.

    The least time would favour the shortest call, which fits into a quiet moment most easily.
    """
    times = np.empty((repeats, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        start = time.process_time()
        calls[index]()
        times[repeat, index] = time.process_time() - start
    return np.median(times, axis=0).tolist()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measuring() -> None:
    model, inputs = mlp(6, 256, inputs=784), torch.randn(10 * EXAMPLES, 784)
    labels = torch.cat([model(batch).argmax(dim=1) for batch in inputs.split(BATCH)])
    before, growth = peak_megabytes(), []
    for count in EXAMPLES, len(inputs):
        measure(model, inputs[:count], labels[:count], search_steps=1)
        growth.append(f"{peak_megabytes() - before:.0f} MB for {count:,} examples")
    print(f"Peak memory grows by {', and by '.join(growth)}.")

    inputs, labels = inputs[:EXAMPLES], labels[:EXAMPLES]
    rows = []
    for name, options in WORK.items():
        call = partial(measure, model, inputs, labels, **options)
        loop = partial(looped, model, inputs[:LOOPED], labels[:LOOPED], **options)
        found = call().rows()
        np.testing.assert_allclose(found[:LOOPED], loop(), rtol=0.02, atol=1e-6)
        slow, fast = timed([loop, call], repeats=5)
        slow *= EXAMPLES / LOOPED
        rows.append([name, f"{slow:.1f} s", f"{fast:.2f} s", f"{slow / fast:.0f}×"])
    print_table(["What is computed", "Loop", "`measure`", "Speed-up"], rows)


def added(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return plain(model, inputs, labels) + jacobian_penalty(model, inputs, labels)


def step_times(model: nn.Module, inputs: Tensor) -> list[float]:
    labels, optimizer = torch.randint(10, (len(inputs),)), torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(objective: Objective) -> None:
        optimizer.zero_grad()
        objective(model, inputs, labels).backward()
        optimizer.step()

    return timed([partial(step, each) for each in (plain, JacobianLoss(), added, AllLayerMarginLoss())], repeats=40)


def stepping() -> None:
    kinds = {
        "none": (None, None),
        "BatchNorm": (nn.BatchNorm1d, nn.BatchNorm2d),
        "LayerNorm": (nn.LayerNorm, layer_norm),
    }
    cases = [(f"MLP, {name}", mlp(6, 256, inputs=784, norm=norm), (784,)) for name, (norm, _) in kinds.items()]
    cases += [(f"CNN, {name}", cnn(32, norm), (1, 14, 14)) for name, (_, norm) in kinds.items()]
    rows = []
    for name, model, shape in cases:
        base, *others = step_times(model, torch.randn(BATCH, *shape))
        rows.append([name, f"{1000 * base:.1f} ms", *(f"{each / base:.1f}×" for each in others)])
    print_table(["Network, norm", "Plain step", "`JacobianLoss`", "`jacobian_penalty`", "`AllLayerMarginLoss`"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    measuring()
    stepping()
