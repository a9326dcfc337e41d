"""Race whole audits of torch models against the code that their user would otherwise write.

    python -m tasks.benchmarks.reruns                      # one CPU thread, in CPU time
    python -m tasks.benchmarks.reruns --match digits
    python -m tasks.benchmarks.reruns --device cuda        # in wall time, with longer runs and a CNN

On MNIST the rival is torch.func's ensemble recipe: it stacks the runs' weights, trains them under vmap,
and counts their errors. On digits it is a plain loop that scores nothing, timed on a few runs. mitrain also checks
the data, records losses and confidences, and analyses them; on digits it smooths an eighth of the runs too. Each figure
is the least of three timings, taken in turn with the rival's. MNIST is read from the .npz that $MNIST names, in Keras's
layout, or else from OpenML.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_info
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

import mitrain
from mitrain.learners import TorchSGD
from tasks.data.mnist import load_mnist
from tasks.data.mnist_cnn import published_cnn
from tasks.output import print_table

LOOPED_RUNS, SCORED_ROWS = 8, 250
ADAM = partial(torch.optim.Adam, lr=1e-3, fused=True)
SGD, MOMENTUM = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.SGD, lr=0.03, momentum=0.9)


@dataclass(frozen=True)
class Workload:
    name: str
    make_module: Callable[[], nn.Module]
    runs: int
    n: int = 2000
    batch_size: int = 32
    steps: int = 200
    optimizer: Callable[..., torch.optim.Optimizer] = ADAM


def perceptron(*widths: int, between: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers = [part for shape in itertools.pairwise(widths) for part in (nn.Linear(*shape), between())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(*published_cnn()[:-1], nn.Linear(128, 10))


ON_CPU = [
    Workload("MNIST, linear", partial(perceptron, 784, 10), 64),
    Workload("MNIST, 784-256-10, ReLU", partial(perceptron, 784, 256, 10), 16),
    Workload("MNIST, 784-64-64-10, GELU", partial(perceptron, 784, 64, 64, 10, between=nn.GELU), 32),
    Workload("digits, 64-32-10, ReLU", partial(perceptron, 64, 32, 10), 256, n=500, optimizer=SGD),
    Workload("digits, 64-64-10, Tanh", partial(perceptron, 64, 64, 10, between=nn.Tanh), 256, n=400, optimizer=SGD),
]
# Nothing was tuned on these.
ON_CPU += [
    Workload(
        "MNIST, 784-128-10, Sigmoid, batch 64", partial(perceptron, 784, 128, 10, between=nn.Sigmoid), 24, batch_size=64
    ),
    Workload(
        "MNIST, 784-100-10, Tanh, momentum", partial(perceptron, 784, 100, 10, between=nn.Tanh), 32, optimizer=MOMENTUM
    ),
    Workload("digits, 64-24-24-10, ELU, Adam", partial(perceptron, 64, 24, 24, 10, between=nn.ELU), 256, n=600),
]
ON_GPU = [
    replace(work, n=4000, batch_size=128, steps=600)
    for work in (*(replace(work, runs=256) for work in ON_CPU[:2]), Workload("MNIST, CNN", cnn, 64))
]


def recipe(work: Workload, X: Tensor, y: Tensor) -> float:
    """Train and score all runs as one ensemble, and return their error on held-out rows."""
    modules = [work.make_module().to(X.device) for _ in range(work.runs)]
    state, skeleton = stack_module_state(modules), copy.deepcopy(modules[0]).to("meta")
    ensemble = partial(vmap(lambda own, inputs: functional_call(skeleton, own, (inputs,))), state)
    optimizer = work.optimizer(state[0].values())
    trained, held_out = torch.randint(len(y), (2, work.runs, work.n), device=X.device)
    for _ in range(work.steps):
        rows = trained.gather(1, torch.randint(work.n, (work.runs, work.batch_size), device=X.device))
        optimizer.zero_grad()
        (work.runs * nn.functional.cross_entropy(ensemble(X[rows]).flatten(0, 1), y[rows].flatten())).backward()
        optimizer.step()
    skeleton.eval()
    with torch.no_grad():
        blocks = torch.cat([trained, held_out], dim=1).split(SCORED_ROWS, dim=1)
        errors = torch.cat([ensemble(X[rows]).argmax(2) != y[rows] for rows in blocks], dim=1)
    return errors[:, work.n :].float().mean().item()


def plain_loop(work: Workload, X: Tensor, y: Tensor) -> None:
    for _ in range(work.runs):
        module, sample = work.make_module(), torch.randint(len(y), (work.n,))
        optimizer, inputs, targets = work.optimizer(module.parameters()), X[sample], y[sample]
        batches: list[Tensor] = []
        for _ in range(work.steps):
            batches = batches or list(torch.randperm(work.n).split(work.batch_size))
            rows = batches.pop()
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(inputs[rows]), targets[rows]).backward()
            optimizer.step()


def audit(work: Workload, data: tuple[np.ndarray, np.ndarray], device: str) -> None:
    update = SGD.keywords if work.optimizer is SGD else {"optimizer": work.optimizer}
    learner = TorchSGD(work.make_module, steps=work.steps, batch_size=work.batch_size, device=device, **update)
    run = partial(mitrain.audit, learner, data, n=work.n, n_jobs=1)
    if "MNIST" in work.name:
        run(n_supersamples=4, n_masks=work.runs // 4, n_resamples=0)
    else:
        run(n_supersamples=7, n_masks=work.runs // 8, n_resamples=work.runs // 8)


def race(work: Workload, device: str) -> tuple[str | float, ...]:
    if "MNIST" in work.name:
        images, labels = load_mnist()[0]
        data, rival, timed = (images[:, None] / np.float32(255), labels), recipe, work
    else:
        images, labels = load_digits(return_X_y=True)
        data, rival, timed = (np.float32(images / 16), labels), plain_loop, replace(work, runs=LOOPED_RUNS)
    clock = time.process_time if device == "cpu" else time.perf_counter
    tensors = [torch.as_tensor(part, device=device) for part in data]
    sides, seconds = (partial(rival, timed, *tensors), partial(audit, work, data, device)), np.empty((3, 2))
    for repeat, side in np.ndindex(seconds.shape):
        start = clock()
        sides[side]()
        seconds[repeat, side] = clock() - start
    theirs, ours = 1000 * seconds.min(axis=0) / (timed.runs, work.runs)
    return work.name, work.runs, rival.__name__.replace("_", " "), theirs, ours, f"{theirs / ours:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", help="only workloads whose name contains this")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [work for work in (ON_CPU if options.device == "cpu" else ON_GPU) if options.match in work.name]
    columns = ["Model", "Runs", "Rival", "Rival, ms a run", "Whole audit, ms a run", "Speed-up"]
    print_table(columns, (race(work, options.device) for work in chosen))
    kernels = {each["architecture"] for each in threadpool_info() if "architecture" in each}
    print(f"\nTorch {torch.__version__}. OpenBLAS ran its kernels for {', '.join(sorted(kernels)) or 'nothing'}.")


if __name__ == "__main__":
    main()
