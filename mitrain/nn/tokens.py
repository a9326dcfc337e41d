"""A language model's loss. As in transformers, a label of −100 is skipped.

A causal model's labels line up with its inputs, so the logits at one place predict the label at the next. An
encoder-decoder's labels are "shifted": they line up with its logits.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.nn.tensors import as_tensor, call, evaluating, moved
from mitrain.rows import blocks, labelled, row_count, take

IGNORED = -100
# A bare module comes with no memory budget, and 1,024 tokens over GPT-2's vocabulary are 200 MB of logits.
_SEQUENCES_AT_ONCE = 4
_ROWS_PROBED = 8


def own_labels(inputs: Any) -> Tensor:
    """The labels of sequences that come without any: their tokens, less the padding and the token that follows it."""
    fields = _fields(inputs)
    tokens = fields.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim != 2:
        raise InputError(
            "'next_token' needs a row of token numbers for each example: as one matrix, or as the field input_ids of "
            "a tokenizer's output."
        )
    return unpadded(tokens.long(), fields)


def unpadded(labels: Tensor, inputs: Any) -> Tensor:
    """Return the labels with `IGNORED` at padding, and at each token that directly follows padding."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if not isinstance(mask, Tensor) or mask.shape != labels.shape or mask.ndim != 2:
        return labels
    real = mask.bool()
    return labels.masked_fill(~(real & real.roll(1, dims=1)), IGNORED)


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """−ln p of each token but the first, given those before it; 0 where it is skipped."""
    if logits.ndim != 3 or logits.shape[:2] != labels.shape:
        raise InputError(
            f"'next_token' needs logits shaped (rows, tokens, vocabulary) and labels shaped (rows, tokens), but got "
            f"{tuple(logits.shape)} and {tuple(labels.shape)}. Use a causal language model and unshifted labels."
        )
    # Shifting the labels spares a copy of the logits, which are the largest tensor of a step.
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    scores = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(scores, following.flatten(), reduction="none").view(labels.shape)[:, :-1]


def token_counts(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != IGNORED).sum(1)


def next_token(logits: Tensor, labels: Tensor) -> Tensor:
    """The training loss: the mean over all tokens of the batch."""
    return token_losses(logits, labels).sum() / token_counts(labels).sum().clamp(min=1)


def per_sequence(logits: Tensor, labels: Tensor) -> Floats:
    """Each sequence's mean over its tokens."""
    losses, counts = token_losses(logits, labels).cpu().double(), token_counts(labels).cpu()
    if not counts.all():
        raise InputError("A sequence has no token to predict after its first, so it has no loss. Drop such rows.")
    return (losses.sum(1) / counts).numpy()


def sequence_losses(hypothesis: Any, sample: Any) -> Floats:
    """`per_sequence` for the network of a torch learner, or for the module that a user's own function returned."""
    if hasattr(hypothesis, "sequence_losses"):
        _refuse_shifted(hypothesis, sample)
        return np.asarray(hypothesis.sequence_losses(sample))
    if not isinstance(hypothesis, nn.Module):
        raise InputError(
            f"'next_token' scores a language model, but the learner returned a {type(hypothesis).__name__}. Return "
            "the torch module."
        )
    batches, found = _batches(sample), []
    shifted = _are_shifted(hypothesis, batches)
    with evaluating(hypothesis):
        for batch in batches:
            inputs, labels = moved(batch, next(hypothesis.parameters()).device)
            if _is_encoder_decoder(hypothesis):
                # From the labels it makes its decoder's inputs, if the data has none.
                inputs = inputs if isinstance(inputs, dict) else {str(hypothesis.main_input_name): inputs}
                inputs = inputs | {"labels": labels.clone()}
            logits = call(hypothesis, inputs)
            if shifted and logits.ndim == 3:
                logits, labels = nn.functional.pad(logits, (0, 0, 0, 1)), nn.functional.pad(labels, (1, 0))
            found.append(per_sequence(logits, labels))
    return np.concatenate(found)


def _batches(sample: Any) -> list[tuple[Any, Tensor]]:
    """A few rows of inputs at a time, with their labels."""
    data, found = labelled(sample), []
    parts = data if isinstance(data, tuple) else (data,)
    ragged = any(isinstance(column, list) for part in parts for column in _fields(part).values())
    for block in blocks(parts, 1 if ragged else _SEQUENCES_AT_ONCE):
        inputs, *labels = map(_tensors, block)
        found.append((inputs, labels[0].long() if labels else own_labels(inputs).clone()))
    return found


def _are_shifted(module: Any, batches: list[tuple[Any, Tensor]]) -> bool:
    """Whether each label belongs to the logits at its own place, by the kind of model or by the tokens that it gets."""
    names = list(_fields(batches[0][0]))
    if "decoder_input_ids" in names:
        return _repeats(batches, "decoder_input_ids", 1) or not _repeats(batches, "decoder_input_ids", 0)
    if _is_encoder_decoder(module) or type(module).__name__.endswith("ForMaskedLM"):
        return True
    if "input_ids" in names and _repeats(batches, "input_ids", 0):
        return False
    return any(_repeats(batches, name, 1) and not _repeats(batches, name, 0) for name in names)


def _repeats(batches: list[tuple[Any, Tensor]], name: str, ahead: int) -> bool:
    """Whether every label that counts is the token of this field so many places ahead, but for a last one, the end."""
    compared = 0
    for inputs, labels in batches:
        tokens = _fields(inputs)[name]
        if tokens.shape != labels.shape or labels.ndim != 2:
            return False
        width = labels.shape[1] - ahead
        counted = (labels[:, :width] != IGNORED) & (labels[:, ahead:] != IGNORED)
        if (tokens[:, ahead:] != labels[:, :width])[counted].any():
            return False
        compared += int(counted.sum())
    return compared > 0


def _refuse_shifted(network: Any, sample: Any) -> None:
    """For mitrain's own learners, which train a causal model. Asking for `network.module` would copy its backbone."""
    module = getattr(network, "_trained", nn.Identity())
    shifted = any(map(_is_encoder_decoder, module.modules()))
    with suppress(InputError):  # Rows such as text become tokens only in the learner's collate function.
        shifted |= _are_shifted(module, _batches(take(sample, np.arange(min(row_count(sample), _ROWS_PROBED)))))
    if shifted:
        raise InputError(
            "These labels line up with the logits, as an encoder-decoder's do, but this learner would shift them again "
            "for 'next_token'. For a causal model, pass labels equal to the input tokens. Train any other model in a "
            "function fit(sample, rng) that returns the module."
        )


def _is_encoder_decoder(module: Any) -> bool:
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def _fields(inputs: Any) -> Mapping[str, Any]:
    return inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}


def _tensors(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {name: as_tensor(column, f"The field {name!r}") for name, column in part.items()}
    return as_tensor(part, "A part of the data")
