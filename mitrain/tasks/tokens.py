"""A causal language model's loss. As in transformers, labels line up with the inputs and −100 marks what is skipped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.tasks.rows import blocks, labelled
from mitrain.tasks.tensors import as_tensor, call, evaluating, moved

IGNORED = -100
# A bare module comes with no memory budget, and 1,024 tokens over GPT-2's vocabulary are 200 MB of logits.
_SEQUENCES_AT_ONCE = 4


def own_labels(inputs: Any) -> Tensor:
    """The labels of sequences that come without any: their tokens, less the padding and the token that follows it."""
    fields = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    tokens = fields.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim != 2:
        raise InputError(
            "'next_token' needs a row of token numbers for each example: as one matrix, or as the field input_ids of "
            "a tokenizer's output."
        )
    return unpadded(tokens.long(), fields)


def unpadded(labels: Tensor, inputs: Any) -> Tensor:
    """Skips the padding, and a first token that would be predicted from it."""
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
        losses: Floats = hypothesis.sequence_losses(sample)
        return losses
    if not isinstance(hypothesis, nn.Module):
        raise InputError(
            f"'next_token' scores a language model, but the learner returned a {type(hypothesis).__name__}. Return "
            "the torch module."
        )
    data, found = labelled(sample), []
    ragged = any(isinstance(column, list) for column in _columns(data))
    with evaluating(hypothesis):
        for block in blocks(data, 1 if ragged else _SEQUENCES_AT_ONCE):
            parts = [_tensors(part) for part in (block if isinstance(block, tuple) else (block,))]
            inputs, *labels = moved(parts, next(hypothesis.parameters()).device)
            found.append(per_sequence(call(hypothesis, inputs), labels[0].long() if labels else own_labels(inputs)))
    return torch.cat(list(map(torch.from_numpy, found))).numpy()


def _columns(data: Any) -> list[Any]:
    inputs = data[0] if isinstance(data, tuple) else data
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def _tensors(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {name: as_tensor(column, f"The field {name!r}") for name, column in part.items()}
    return as_tensor(part, "A part of the data")
