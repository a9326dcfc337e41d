"""A classifier's layers and logits: a forward pass that reads and shifts the layers' outputs, and the margin."""

import difflib
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from mitrain.errors import InputError
from mitrain.margins.normalization import preserved_buffers
from mitrain.nn.tensors import as_logits, as_tensor, without_cudnn

Layers = Sequence[str | nn.Module] | nn.ModuleList

_NORMALIZATIONS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def example_norms(values: Tensor, order: float = 2) -> Tensor:
    """One norm per example, in at least float32. Token indices have none, and count as 1."""
    if not values.is_floating_point():
        return torch.ones(len(values), device=values.device)
    rows = values.reshape(len(values), -1).to(torch.promote_types(values.dtype, torch.float32))
    lengths: Tensor = torch.linalg.vector_norm(rows, order, dim=1)
    return lengths


def _as_rows(output: Any, count: int) -> Tensor:
    """The model's output with one row per example."""
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}, but margins need a tensor of logits. "
            "Wrap the model in a module whose forward returns the logits alone."
        )
    # A model that ends in squeeze() drops the batch axis of a single example.
    shape = (1, *output.shape) if count == 1 and output.ndim < 2 else tuple(output.shape)
    if shape[:1] != (count,) or sum(size > 1 for size in shape[1:]) > 1 or not output.is_floating_point():
        raise InputError(
            f"The model returned {output.dtype} of shape {tuple(output.shape)} for {count} examples, but margins need "
            "one row of logits per example. Return floats of shape (examples, classes), or one logit for two classes."
        )
    return output.reshape(count, -1)


def as_labels(labels: Any, rows: Tensor, count: int) -> Tensor:
    """`count` class indices that fit a model whose output looks like `rows`."""
    given, classes = as_tensor(labels, "labels"), max(rows.shape[1], 2)
    if given.shape not in ((count,), (count, 1)):
        raise InputError(
            f"labels has shape {tuple(given.shape)}, but there are {count} inputs. "
            "Pass one class index per input (for one-hot labels, their argmax)."
        )
    indices = given.long()
    misfits = (indices != given) | (indices < 0) | (indices >= classes)
    if misfits.any():
        raise InputError(
            f"labels holds {given[misfits][0].item()}, but the model tells {classes} classes apart. "
            f"Number the classes from 0 to {classes - 1}, in the order of its logits."
        )
    # A copy, since autograd cannot keep a tensor that was made in inference mode.
    return indices.reshape(count).to(rows.device, copy=True)


def margin_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The correct logit less the largest other."""
    own = labels[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -math.inf).max(dim=1).values


@dataclass(frozen=True)
class Pass:
    """One forward pass. The lists run over the hidden layers in the order of their calls.

    Attributes:
        rows: The model's output, one row per example.
        shifts: What was added to each layer's output, flattened. Differentiating by it gives that layer's Jacobian,
            even if the output was overwritten in place afterwards or the weights are frozen.
        norms: The input's norm and then each layer's, if they were asked for.
    """

    rows: Tensor
    layers: list[nn.Module]
    shifts: list[Tensor]
    norms: list[Tensor]

    @property
    def widths(self) -> list[int]:
        return [shift[0].numel() for shift in self.shifts]

    def lead(self, labels: Tensor, rivals: Tensor) -> Tensor:
        """Each example's correct logit less its rival class's."""
        logits = as_logits(self.rows)
        return (logits.gather(1, labels[:, None]) - logits.gather(1, rivals[:, None]))[:, 0]

    def gradients(self, total: Tensor, by: Sequence[Tensor], *, create_graph: bool = False) -> list[Tensor]:
        """The gradients of a sum over the examples, one row per example. What it does not depend on gets zeros."""
        if not total.requires_grad:
            raise InputError(
                "The model's output does not depend differentiably on its layers, so it has no Jacobians. "
                "Remove detach() and no_grad() from its forward, or name layers that come after them."
            )
        try:
            found = torch.autograd.grad(total, by, retain_graph=True, create_graph=create_graph, materialize_grads=True)
        except CheckpointError as error:
            raise InputError(
                "A layer lies inside a gradient checkpoint, whose second forward pass would skip mitrain's hooks. "
                "Turn checkpointing off, or name layers outside it."
            ) from error
        return [gradient.reshape(len(gradient), -1) for gradient in found]


class HookedModel:
    """A model with its layers chosen: those named, else its normalization layers, else its blocks."""

    def __init__(self, model: nn.Module, layers: Layers | None) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise InputError(
                f"model is a {type(model).__name__}, whose layers cannot be hooked. "
                "Pass the torch.nn.Module itself, before any scripting or tracing."
            )
        # Code that torch.compile has already built would skip hooks added later.
        self.model = model = getattr(model, "_orig_mod", model)
        self.names = {module: name for name, module in model.named_modules()}
        found = [module for module in self.names if isinstance(module, _NORMALIZATIONS)]
        self._named, self._blocks = layers is not None, layers is None and not found
        chosen = self._look_up(layers) if layers is not None else found or _blocks(model)
        self._layers = list(dict.fromkeys(chosen))
        # The output at which a model with one output changes its class.
        self.threshold = 0.0

    def _look_up(self, layers: Layers) -> list[nn.Module]:
        if isinstance(layers, str) or not isinstance(layers, Sequence | nn.ModuleList | nn.Sequential) or not layers:
            raise InputError(
                f"layers is {layers!r}, but it must be a list of the model's modules or their names. "
                "Leave it out to use the normalization layers, else the blocks."
            )
        by_name = dict(self.model.named_modules(remove_duplicate=False))
        for layer in layers:
            if not isinstance(layer, str | nn.Module) or (layer not in by_name and layer not in self.names):
                near = difflib.get_close_matches(str(layer), [name for name in by_name if name], n=5, cutoff=0)
                raise InputError(
                    f"layers holds {layer!r}, which is not a module of this model. "
                    f"Use names from model.named_modules(), such as {near}."
                )
        return [by_name[layer] if isinstance(layer, str) else layer for layer in layers]

    def run(self, inputs: Tensor, *, perturbation: Sequence[Tensor] | None = None, norms: bool = False) -> Pass:
        """Run the model. With a perturbation d, hidden layer i outputs h_i = f_i(h_{i−1}) + d_i ‖h_{i−1}‖."""
        count, norms = len(inputs), norms or perturbation is not None
        called: list[nn.Module] = []
        shifts: list[Tensor] = []
        lengths = [example_norms(inputs)] if norms else []
        latest = inputs

        def tap(module: nn.Module, _arguments: Any, output: Any) -> Any:
            nonlocal latest
            if perturbation is not None and len(shifts) == len(perturbation):
                return None
            hidden = self._checked(module, output[0] if type(output) is tuple else output, count)
            if perturbation is None:
                shift = hidden.new_zeros(()).expand(hidden.shape).requires_grad_()
            else:
                shift = (perturbation[len(shifts)] * lengths[-1][:, None]).view(hidden.shape).to(hidden.dtype)
            latest = hidden + shift
            called.append(module)
            shifts.append(shift)
            if norms:
                lengths.append(example_norms(latest))
                # The norm's gradient needs this value, which an in-place activation is about to overwrite.
                latest = latest.clone()
            return (latest, *output[1:]) if type(output) is tuple else latest

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(tap))
            hooks.enter_context(without_cudnn(any(isinstance(module, nn.RNNBase) for module in self.names)))
            rows = _as_rows(self.model(inputs.clone()), count)
        if perturbation is None:
            if self._named and (idle := [self.names[layer] for layer in self._layers if layer not in called]):
                raise InputError(
                    f"layers holds {idle}, which the model's forward never calls. "
                    "Name modules that run; for a ModuleList, name its members."
                )
            # The last block may still be followed by a log-softmax or a temperature.
            if called and latest.numel() == rows.numel() and (self._blocks or latest.data_ptr() == rows.data_ptr()):
                called, shifts, lengths = called[:-1], shifts[:-1], lengths[:-1]
            if not (called or self._named or self._blocks):
                # The only normalization is of the output, or never runs.
                self._layers, self._blocks = list(dict.fromkeys(_blocks(self.model))), True
                with preserved_buffers(self.names):
                    return self.run(inputs, norms=norms)
        return Pass(rows - self.threshold if self.threshold else rows, called, shifts, lengths)

    def ends_in_sigmoid(self, inputs: Tensor) -> bool:
        """Whether the model's one output is a sigmoid's, but for changes of shape."""
        output = self.model(inputs.detach().requires_grad_(inputs.is_floating_point()).clone())
        node = _as_rows(output, len(inputs)).grad_fn
        while node is not None and node.name().startswith(("View", "Reshape", "Squeeze", "Unsqueeze", "Select")):
            node = node.next_functions[0][0]
        return output.numel() == len(inputs) and node is not None and node.name().startswith("Sigmoid")

    def _checked(self, module: nn.Module, hidden: Any, count: int) -> Tensor:
        if isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.shape[:1] == (count,):
            return hidden
        found = f"{hidden.dtype} of shape {tuple(hidden.shape)}" if isinstance(hidden, Tensor) else type(hidden)
        raise InputError(
            f"Layer {self.names[module]!r} returned {found} for {count} examples, but per-example norms need floats "
            "with the examples along the first axis. Pass layers=[...] without it, or build it with batch_first=True."
        )

    def names_of(self, called: list[nn.Module]) -> tuple[str, ...]:
        """The layers' names. Those of a layer that is called several times are numbered."""
        return tuple(
            self.names[layer] + (f" (call {called[:place].count(layer) + 1})" if called.count(layer) > 1 else "")
            for place, layer in enumerate(called)
        )


def _blocks(model: nn.Module) -> list[nn.Module]:
    """Return each block's last module. A block is a weighted part and, in a Sequential, weightless ones after it."""
    ends = _block_ends(model)
    weighted = list(filter(_has_weights, model.children()))
    # A wrapper around one network has that network's blocks.
    return (_blocks(weighted[0]) if len(ends) == len(weighted) == 1 else []) or ends


def _block_ends(parent: nn.Module) -> list[nn.Module]:
    ends: list[nn.Module] = []
    for part in parent if isinstance(parent, nn.Sequential) else parent.children():
        if _has_weights(part):
            ends += _block_ends(part) if isinstance(part, _CONTAINERS) else [part]
        elif ends and isinstance(parent, nn.Sequential):
            ends[-1] = part
    return ends


def _has_weights(module: nn.Module) -> bool:
    return not isinstance(module, nn.PReLU) and next(module.parameters(), None) is not None
