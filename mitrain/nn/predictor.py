"""A torch module as a fixed function of rows, as certificates and losses call it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from mitrain.errors import InputError
from mitrain.nn.modules import takes_indices
from mitrain.nn.tensors import as_logits, as_tensor, indices_checked, logits_of, top_class, without_cudnn
from mitrain.nn.tokens import per_sequence
from mitrain.rows import as_array

_MOST_ROWS_AT_ONCE = 256
# 64 MB in float32. A language model gives the vocabulary's size for every token.
_OUTPUTS_AT_ONCE = 2**24


def probe_rows(blank: Tensor, *, indices: bool) -> Tensor:
    """Four rows of zeros and ones, then rows of either sign and of several sizes, unless the module looks up indices.

    Zeros and ones alone would not tell x from relu(x), √x or a clamp. Saved predictors depend on these rows.
    """
    places = torch.arange(4 * blank.numel()).view(4, *blank.shape[1:])
    binary = places**2 % 7 % 2
    if indices:
        return binary.to(blank.dtype)
    sizes = torch.tensor([0.25, 1, 4, 64], dtype=torch.float64).view(4, *[1] * (blank.ndim - 1))
    positive = (places * 7 % 11 + 1) * sizes / 8
    return torch.cat([binary, positive, positive * (-1) ** places, -positive])


class FixedModule:
    """A module in the precision and on the device of its own weights, whatever autocast its caller has set.

    Attributes:
        blank: A row of zeros. It settles shapes and lazy layers without a look at the data.
        indices: Whether rows of whole numbers stay whole, as an embedding needs them.
    """

    def __init__(self, module: nn.Module, blank: Tensor, *, indices: bool) -> None:
        self.module, self.blank, self.indices = module, blank, indices
        floats = [weight for weight in (*module.parameters(), *module.buffers()) if weight.is_floating_point()]
        floats.append(blank if blank.is_floating_point() else torch.ones(0))
        like = next((weight for weight in floats if weight.requires_grad), floats[0])
        self.dtype, self.device = like.dtype, like.device
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())

    def inputs(self, rows: Tensor) -> Tensor:
        """Return a copy, since a module may work in place on what it is given."""
        as_indices = self.indices and not rows.is_floating_point()
        return rows.to(self.device, torch.int64 if as_indices else self.dtype, copy=True)

    def run(self, rows: Tensor, forward: Callable[[Tensor], Any] | None = None) -> Tensor:
        """Return the outputs for one batch: the module's, or those of a function that stands in for it."""
        with torch.autocast(self.device.type, enabled=False), without_cudnn(self._recurrent):
            return logits_of((forward or self.module)(self.inputs(rows)))

    def probe(self, forward: Callable[[Tensor], Tensor], width: int) -> Tensor:
        """Return flat outputs on fixed rows, one a call, which tell this function from another of the same shapes."""
        rows = probe_rows(self.blank, indices=self.indices)
        outputs = torch.full((len(rows), width), torch.nan, dtype=torch.float64)
        with torch.no_grad(), indices_checked(self.device):
            for output, row in zip(outputs, rows, strict=True):
                # A module may reject a row that is outside its domain, as one_hot does a negative one.
                with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                    output[:] = forward(row[None]).ravel()
        return outputs

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's output. Computing it also initializes lazy layers, without using any data."""
        try:
            with torch.no_grad():
                output = self.run(torch.cat([self.blank] * 2))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"The module failed on {self.inputs(self.blank).dtype} rows of shape {tuple(self.blank.shape[1:])}: "
                f"{error}\nReshape X to fit it."
            ) from error
        if output.shape[:1] != (2,):
            raise InputError(f"The module returned shape {tuple(output.shape)} for 2 rows. It must keep rows first.")
        return tuple(output.shape[1:])


class Predictor(FixedModule):
    """`predictor(X)` gives the module's outputs, `predict` its classes or amounts, and `predict_proba` its softmax."""

    def __init__(self, module: nn.Module, blank: Tensor, *, classifies: bool) -> None:
        """The dtype of `blank` is integer only if the module takes indices."""
        super().__init__(module, blank, indices=not blank.is_floating_point())
        self.classifies = classifies
        # The head on cached features, where a frozen backbone allows that.
        self.shortcut: Callable[[Tensor], Tensor] | None = None

    def outputs(self, rows: Tensor) -> Tensor:
        return self.run(rows, self.shortcut)

    def __call__(self, features: ArrayLike | Tensor) -> Tensor:
        return torch.cat(list(self._blocks(features)))

    def predict(self, features: ArrayLike | Tensor) -> NDArray[Any]:
        if self.classifies:
            return torch.cat([top_class(as_logits(block)) for block in self._blocks(features)]).numpy(force=True)
        return as_array(self(features).squeeze(1))

    def predict_proba(self, features: ArrayLike | Tensor) -> NDArray[np.float64]:
        return as_logits(self(features)).double().softmax(-1).numpy(force=True)

    def sequence_losses(self, sample: tuple[Any, Any]) -> NDArray[np.float64]:
        """For the loss `next_token`."""
        logits = self(sample[0])
        return per_sequence(logits, as_tensor(sample[1], "y").to(logits.device, torch.int64))

    @property
    def _rows_at_once(self) -> int:
        return int(np.clip(_OUTPUTS_AT_ONCE // np.prod(self.output_shape), 1, _MOST_ROWS_AT_ONCE))

    def _blocks(self, features: ArrayLike | Tensor) -> Iterator[Tensor]:
        table = as_table(features)
        if self.blank.is_floating_point() and table.shape[1:] != self.blank.shape[1:]:
            raise InputError(
                f"The rows of X have shape {tuple(table.shape[1:])}, but the model was trained on rows of shape "
                f"{tuple(self.blank.shape[1:])}. Apply the same preprocessing."
            )
        for rows in torch.split(table, self._rows_at_once):
            with torch.no_grad():
                outputs = self.outputs(rows)
            yield outputs[:, None] if outputs.ndim == 1 else outputs


def blank_for(module: nn.Module, table: Tensor) -> Tensor:
    indices = takes_indices(module) and not table.is_floating_point()
    return torch.zeros((1, *table.shape[1:]), dtype=torch.int64 if indices else torch.float32)


def as_table(features: Any) -> Tensor:
    if isinstance(features, Mapping):
        raise InputError(
            "X holds named fields, but a certificate takes one array. Of a tokenizer's output pass input_ids, and let "
            "the module derive its mask from the padding."
        )
    array = rectangular(features)
    if array.dtype.kind not in "biuf":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"X holds values that are not numbers ({error}). Encode them first.") from error
    if array.ndim < 2 or array.size == 0:
        raise InputError(f"X has shape {array.shape}, but it must hold one or more rows, as in (rows, features).")
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise InputError(f"Row {finite.argmin()} of X holds NaN or infinity. Replace such values by a fixed rule.")
    return as_tensor(array, "X")


def rectangular(values: Any) -> NDArray[Any]:
    try:
        return as_array(values)
    except ValueError as error:
        raise InputError(f"The rows do not form an array ({error}). Give every row the same shape.") from error
