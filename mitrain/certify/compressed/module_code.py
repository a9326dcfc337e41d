"""A module as a code, and back. Format 1 holds, in this order:

- the seed, the rank, the subspace's size, two flags, and the shape of a row;
- a digest of the start, which tells one factory's weights from another's;
- the layout's groups of numbers;
- two coarse sums of the outputs on fixed rows, which tell one function of those weights from another.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mitrain.certify.coding.arithmetic import Writer
from mitrain.certify.coding.code_file import seal, unseal
from mitrain.certify.compressed.layout import Layout
from mitrain.certify.compressed.predictor import Predictor
from mitrain.certify.network import ModuleFactory, all_seeded, build
from mitrain.certify.spot_checks import spot_rows
from mitrain.errors import InputError
from mitrain.tasks.tensors import indices_checked, seeded

_DIGEST_BITS, _SUM_BITS, _SUMS = 16, 8, 2
# A sum has a spread of about 1 between functions. Read to within one of these steps, it allows for any rounding.
_SUM_STEP = 1 / 64


class MismatchError(InputError):
    """The factory does not rebuild the module that was coded."""


@dataclass(frozen=True)
class Start:
    """A factory's module under a seed. `weights` stay as they were built, while the predictor's change."""

    predictor: Predictor
    seed: int
    weights: list[Tensor]
    digest: int

    @classmethod
    def build(cls, make_module: ModuleFactory, seed: int, blank: Tensor, *, classifies: bool) -> Start:
        with torch.inference_mode(False), all_seeded(np.random.default_rng(seed)):
            module = build(make_module).eval()
            predictor = Predictor(module, blank, classifies=classifies)
            _ = predictor.output_shape
            weights = [weight.detach().clone() for weight in trainable(module)]
        kinds = {(weight.dtype, weight.device) for weight in weights}
        if len(kinds) != 1 or weights[0].dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"The module's trainable parameters are {sorted(map(str, kinds)) or 'missing'}, but it needs some, "
                "all float32 or all float64, on one device."
            )
        return cls(predictor, seed, weights, _digest(module))

    def layout(self, rank: int, subspace: int) -> Layout:
        return Layout(self.weights, rank=rank, subspace=subspace, seed=self.seed)

    def hold(self, layout: Layout, numbers: NDArray[np.int64]) -> None:
        assign(trainable(self.predictor.module), layout.weights(torch.from_numpy(numbers)))


def encode(start: Start, layout: Layout, numbers: NDArray[np.int64]) -> bytes:
    writer, blank = Writer(), start.predictor.blank
    flags = start.predictor.classifies + 2 * (not blank.is_floating_point())
    writer.counts(start.seed, layout.rank, layout.subspace, flags, blank.ndim - 2, *blank.shape[1:])
    writer.digits(start.digest, _DIGEST_BITS)
    for group in layout.groups:
        writer.group(numbers[group].tolist())
    start.hold(layout, numbers)
    for total in _spot_sums(start.predictor):
        writer.digits(round(total), _SUM_BITS)
    return seal("compressed module", writer)


def decode(file: bytes, make_module: ModuleFactory) -> Predictor:
    reader = unseal("compressed module", file)
    seed, rank, subspace, flags, further = reader.counts(5)
    blank = torch.zeros(1, *reader.counts(further + 1), dtype=torch.int64 if flags & 2 else torch.float32)
    start = Start.build(make_module, seed, blank, classifies=bool(flags & 1))
    if reader.digits(_DIGEST_BITS) != start.digest:
        raise MismatchError("Under the saved seed, make_module builds other shapes or other weights than were coded.")
    layout = start.layout(rank, subspace)
    numbers = [number for group in layout.groups for number in reader.group(group.stop - group.start)]
    start.hold(layout, np.array(numbers))
    for total in _spot_sums(start.predictor):
        if abs(math.remainder(reader.digits(_SUM_BITS) - total, 2**_SUM_BITS)) > 1:
            raise MismatchError("With the decoded weights, the module computes another function than was coded.")
    return start.predictor


def trainable(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


@torch.no_grad()
def assign(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


def _digest(module: nn.Module) -> int:
    """Of shapes and signs only, since the last digits of a random start vary between machines."""
    digest = 0
    for weight in module.parameters():
        signs = np.packbits((weight > 0).numpy(force=True).ravel()).tobytes()
        digest = zlib.crc32(repr((tuple(weight.shape), weight.requires_grad)).encode() + signs, digest)
    return digest % (1 << _DIGEST_BITS)


@torch.no_grad()
def _spot_sums(predictor: Predictor) -> list[float]:
    """In steps. Each row's output is scaled to length 1, or less if it is small, and its size enters as a logarithm."""
    rows = spot_rows(predictor.blank, indices=not predictor.blank.is_floating_point())
    outputs = np.zeros((len(rows), math.prod(predictor.output_shape)))
    with seeded(0), indices_checked(predictor.device):
        for row, output in zip(rows, outputs, strict=True):
            # A module may reject a row that is outside its domain.
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                output[:] = predictor.outputs(row[None], whole=True).nan_to_num(0, 0, 0).ravel().numpy(force=True)
    lengths = np.linalg.norm(outputs, axis=1)
    lengths = np.maximum(lengths, max(float(np.median(lengths)), 1e-3 * lengths.max(), 1e-30))
    signs = (np.random.PCG64(0).random_raw((_SUMS, outputs.size)) & 1) * 2.0 - 1
    sums = signs @ (outputs / lengths[:, None]).ravel() / math.sqrt(len(rows)) + np.log(lengths).mean()
    return [float(total) / _SUM_STEP for total in sums]
