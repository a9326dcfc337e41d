"""Measuring one trained classifier on its training data."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mitrain.arguments import check_counts, check_sizes, whole
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.margins.all_layer import Ball, Norm, Search, check_norm
from mitrain.margins.layers import HookedModel, Layers, as_labels, example_norms, margin_of
from mitrain.margins.measures import Measures
from mitrain.margins.spectral import SpectralProduct, Weights, distance_factor
from mitrain.nn.modules import takes_indices, uses_batch_statistics
from mitrain.nn.tensors import as_logits, as_tensor, evaluating

_QUANTILE_OF_CORRECT = 0.1
_RELATIVE_RADIUS = 0.01
_JACOBIAN_ENTRIES = 2**25
_LARGEST_BATCH = 512


def measure(
    model: nn.Module,
    inputs: Tensor | ArrayLike,
    labels: Tensor | ArrayLike,
    *,
    layers: Layers | None = None,
    quantile: float | None = None,
    radius: float | None = None,
    norm: Norm = "l2",
    search_steps: int = 6,
    batch_size: int | None = None,
    reference: nn.Module | None = None,
) -> Measures:
    """Margins, hidden-layer norms and Jacobian norms of a classifier, and the complexity measures made from them.

    The model is measured in eval mode, on its own device. Its modes, hooks, buffers and gradients are left as found.

    Args:
        model: Maps a batch to logits: one column per class, or a single logit for class 1 of two.
        inputs, labels: The training examples along the first axis, and their class indices.
        layers: Modules of the model, or their names. By default its normalization layers, else its blocks.
        quantile: Which quantile of all the margins serves as γ; 0 is the least margin. By default the one that
            leaves out the misclassified examples and the lowest tenth of the rest.
        radius, norm: The ball of inputs for the robust all-layer margin, in the `l2` or `linf` norm. By default the
            radius is a hundredth of the inputs' median norm. 0 skips that search.
        search_steps: Steps of the search for the all-layer margins, which is most of the cost. 0 skips it.
        batch_size: Examples at a time. By default up to 512, fewer where their Jacobians would pass 2²⁵ numbers.
        reference: The same architecture with weights that ignore the data, such as a copy made before training.
            Bartlett et al.'s full measure counts the distance from these, or by default from zero.
    """
    check_sizes(zero=True, quantile=quantile, radius=radius)
    if quantile is not None and quantile > 1:
        raise InputError(f"quantile is {quantile!r}, but it is a fraction from 0 to 1, such as 0.1.")
    check_norm(norm)
    check_counts(batch_size=batch_size)
    search_steps = whole("search_steps", search_steps, least=0)
    network = HookedModel(model, layers)
    data = _Inputs(as_tensor(inputs, "inputs").detach(), model)
    full_precision = torch.autocast(data.device.type, enabled=False)
    with _evaluating(network), torch.inference_mode(False), torch.enable_grad(), full_precision:
        example = data.rows(0, 1)
        network.threshold = 0.5 if network.ends_in_sigmoid(example) else 0.0
        first = network.run(example)
        targets = as_labels(labels, first.rows, data.count)
        if not data.continuous and (radius or not first.widths):
            raise InputError(
                "inputs holds integer indices, around which there is no ball and by which nothing is differentiable. "
                "Leave radius out and name hidden layers, or measure the model after its embedding."
            )
        entries = max(first.rows.shape[1], 2) * (sum(first.widths) + data.values[0].numel())
        size = batch_size or int(np.clip(_JACOBIAN_ENTRIES // entries, 1, _LARGEST_BATCH))
        typical = float(data.norms(norm, size).median())
        radius = _RELATIVE_RADIUS * typical if radius is None else float(radius)
        search = Search(network, first.widths, search_steps, Ball(radius, norm) if radius and search_steps else None)

        spectral = SpectralProduct(network.model, example)
        factor = distance_factor(spectral.weights, None if reference is None else _weights_of(reference, example))
        input_norm = float(data.norms("l2", size).double().square().mean().sqrt()) if data.continuous else 1.0
        starts = range(0, data.count, size)
        batches = [search.measure(data.rows(at, size), targets[at : at + size], first=at) for at in starts]

    arrays = {name: torch.cat([batch[name] for batch in batches]).double().numpy(force=True) for name in batches[0]}
    _check_alone(as_logits(first.rows.detach()), targets[:1], arrays["margin"])
    return Measures(
        layers=network.names_of(first.layers) or ("input",),
        quantile=_default_quantile(arrays["margin"]) if quantile is None else float(quantile),
        radius=radius if search.ball else 0.0,
        norm=norm,
        search_steps=search_steps,
        spectral_product=spectral.product,
        operator_norms=tuple(spectral.factors),
        distance_factor=factor,
        input_norm=input_norm,
        _uncounted=tuple(sorted(spectral.uncounted)),
        _probabilities=bool(network.threshold) or _are_probabilities(first.rows[0].detach(), arrays["margin"], targets),
        **arrays,
    )


def _weights_of(reference: nn.Module, example: Tensor) -> list[Weights]:
    if not isinstance(reference, nn.Module):
        raise InputError(
            f"reference is a {type(reference).__name__}, but it must be a module like the model. "
            "Keep copy.deepcopy(model) before training, or load a state_dict into a new module."
        )
    network = HookedModel(reference, None)
    with _evaluating(network):
        try:
            return SpectralProduct(network.model, example).weights
        except RuntimeError as error:
            raise InputError(
                f"reference fails on the model's inputs: {error}. Give it the model's architecture, dtype and device."
            ) from error


def _check_alone(logits: Tensor, label: Tensor, margins: Floats) -> None:
    """`logits` are the first example's alone, and `margins` were measured in batches."""
    rounding = 8 * torch.finfo(logits.dtype).eps * abs(float(logits[0, label]))
    size = max(abs(margins[0]), np.median(np.abs(margins)))
    if abs(float(margin_of(logits, label)) - margins[0]) > 0.01 * size + rounding:
        raise InputError(
            "In eval mode, the model's output for an example depends on chance or on the rest of its batch, so no "
            "example has a margin of its own. Remove the noise or the batch statistics."
        )


def _are_probabilities(first_output: Tensor, margins: Floats, labels: Tensor) -> bool:
    if len(first_output) > 1:
        return bool(first_output.min() >= 0 and (first_output.sum() - 1).abs() < 1e-5)
    outputs = margins * (2 * labels.cpu().numpy() - 1)
    return bool(outputs.min() >= 0 and outputs.max() <= 1)


class _Inputs:
    """The caller's inputs, handed out a batch at a time on the model's device and in its precision."""

    def __init__(self, values: Tensor, model: nn.Module) -> None:
        if values.ndim < 1 or values.numel() == 0:
            raise InputError(f"inputs has shape {tuple(values.shape)}. Pass at least one example, one to a row.")
        state = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
        self._like = state[0] if state else values
        if self._like.dtype not in (torch.float32, torch.float64):
            raise InputError(f"The model computes in {self._like.dtype}, too coarse for margins. Pass model.float().")
        if not all(t.isfinite().all() for t in model.parameters()):
            raise InputError("The model's weights hold NaN or infinity, so training diverged. Measure a checkpoint.")
        self.values, self.count, self.device = values, len(values), self._like.device
        self.continuous = values.is_floating_point() or not takes_indices(model)

    def rows(self, start: int, size: int) -> Tensor:
        dtype = self._like.dtype if self.continuous else self.values.dtype
        return self.values[start : start + size].to(self.device, dtype, copy=True)

    def norms(self, norm: Norm, size: int) -> Tensor:
        """Return each input's norm, or a single zero for token indices. Raise `InputError` on NaN or infinity."""
        if not self.continuous:
            return torch.zeros(1)
        batches = (self.rows(start, size) for start in range(0, self.count, size))
        norms = torch.cat([example_norms(rows, 2 if norm == "l2" else np.inf) for rows in batches])
        if not norms.isfinite().all():
            raise InputError(
                f"inputs holds NaN or infinity, first in example {int((~norms.isfinite()).nonzero()[0])}. "
                "Pass the inputs as the model saw them in training, after any imputation."
            )
        return norms


@contextmanager
def _evaluating(network: HookedModel) -> Iterator[None]:
    with evaluating(network.model), torch.enable_grad():
        if coupled := [name for module, name in network.names.items() if uses_batch_statistics(module)]:
            raise InputError(
                f"{coupled} normalize by the batch even in eval mode, so no example has a margin of its own. "
                "Train with track_running_stats=True."
            )
        yield


def _default_quantile(margins: Floats) -> float:
    count, wrong = len(margins), int((margins <= 0).sum())
    if not 0 < wrong < count:
        return _QUANTILE_OF_CORRECT
    return (wrong + _QUANTILE_OF_CORRECT * (count - wrong - 1)) / (count - 1)
