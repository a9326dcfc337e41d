"""A module as a short code, and back.

Each tensor is (1 + keep/2) × its start + its unit × 2^(level/4) × a change. The changes are the coded numbers
themselves, or products of low-rank factors made of them, or either of these in a random subspace. The file holds:

- the seed, the rank, the subspace's size, two flags, and the shape of a row;
- a digest of the start, which tells one factory's weights from another's;
- the layout's groups of numbers;
- two coarse sums of the outputs on fixed rows, which tell one function of those weights from another.
"""

from __future__ import annotations

import copy
import math
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from mitrain.certify.coding import Writer, save_code, seal, unseal
from mitrain.certify.examples import check_row, checked_output_shape, checked_risk, unit_of
from mitrain.certify.fixed_model import EvaluationSet, ModelCertificate
from mitrain.certify.quantization import MOST_NUMBERS, RoundingProblem
from mitrain.data.losses import Loss
from mitrain.document import Document
from mitrain.errors import InputError
from mitrain.nn.modules import Factory, certifiable, check_precision, trainable
from mitrain.nn.predictor import Predictor
from mitrain.nn.tensors import all_seeded, seeded
from mitrain.render.result import Result

# In steps of the grid, as Adam takes them.
_RATE, _LEVEL_RATE = 0.1, 0.2
# Initial levels: the grid step is twice a random tensor's root mean square, and 1/16 of a pretrained one's.
_LEVEL_FOR_RANDOM, _LEVEL_FOR_TRAINED = 4, -16
_LARGEST_LEVEL, _LARGEST_KEEP = 120, 2
_DIGEST_BITS, _SUM_BITS, _SUMS = 16, 8, 2
# These sums differ by about 1 between functions. A tolerance of one step absorbs floating-point error.
_SUM_STEP = 1 / 64


class Parameterization:
    """The numbers are the changes, then a level for each tensor, then a keep for each."""

    def __init__(self, start: Sequence[Tensor], *, rank: int, subspace: int, seed: int) -> None:
        """A `rank` or `subspace` of 0 leaves that step out."""
        self.start, self.rank, self.subspace = start, rank, subspace
        self._units = start[0].new_tensor([unit_of(part.double()) for part in start])
        self._shapes = [self._factors(part) for part in start]
        self._sizes = [math.prod(shape) for shapes in self._shapes for shape in shapes]
        self.changes = subspace or sum(self._sizes)
        ends = accumulate([*([subspace] if subspace else self._sizes), len(start), len(start)], initial=0)
        self.groups = [slice(*pair) for pair in pairwise(ends)]
        # numpy promises a fixed stream only for a generator's raw output.
        raw = np.random.PCG64(seed).random_raw
        self._right = [self._signs(raw(shapes[1])) if len(shapes) == 2 else None for shapes in self._shapes]
        if subspace:
            draws = raw(sum(self._sizes))
            self._sign = self._signs(draws)
            self._source = torch.from_numpy(((draws >> 1) % subspace).astype(np.int32)).to(start[0].device)

    def weights(self, numbers: Tensor) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
        """Return the weights, and a function from a gradient by them to the gradient by the numbers.

        On a small module, autograd would spend longer on this than on the module itself.
        """
        flat, levels, keeps = numbers.to(self._units).tensor_split([self.changes, self.changes + len(self.start)])
        if self.subspace:
            # Each weight follows one number, with a random sign: a projection that costs one pass over the weights.
            flat = flat.index_select(0, self._source) * self._sign
        pieces, powers, root = iter(flat.split_with_sizes(self._sizes)), 2 ** (levels / 4), math.sqrt(self.rank)
        steps, kept = (self._units * powers).unbind(), (1 + keeps / 2).unbind()
        weights, parts = [], []
        for start, signs, step, keep in zip(self.start, self._right, steps, kept, strict=True):
            change, factors = next(pieces), None
            if signs is not None:
                factors = change.view(-1, self.rank), signs + next(pieces).view_as(signs)
                change = factors[0] @ factors[1] / root
            parts.append((start, step, change := change.view(start.shape), factors))
            weights.append(torch.addcmul(keep * start, step, change))

        def backward(slopes: Sequence[Tensor]) -> Tensor:
            by_piece, by_step, by_keep = [], [], []
            for slope, (start, step, change, factors) in zip(slopes, parts, strict=True):
                by_step.append((slope * change).sum())
                by_keep.append((slope * start).sum())
                if factors is None:
                    by_piece.append(slope * step)
                else:
                    by_product = (slope * step).flatten(1) / root
                    by_piece += [by_product @ factors[1].T, factors[0].T @ by_product]
            by_change = torch.cat([piece.reshape(-1) for piece in by_piece])
            if self.subspace:
                by_change = flat.new_zeros(self.subspace).index_add_(0, self._source, by_change * self._sign)
            by_level = torch.stack(by_step) * self._units * (powers * math.log(2)) / 4
            return torch.cat([by_change, by_level, torch.stack(by_keep) / 2]).to(numbers)

        return weights, backward

    def search(self, trained: Sequence[bool]) -> RoundingProblem:
        """Return the setup for `descend`. For the pretrained tensors, marked by `trained`, keep stays at 0."""
        zeros, count = np.zeros(self.changes), len(trained)
        limits = np.repeat([np.inf, _LARGEST_LEVEL, _LARGEST_KEEP], [self.changes, count, count])
        return RoundingProblem(
            start=np.concatenate([zeros, np.where(trained, _LEVEL_FOR_TRAINED, _LEVEL_FOR_RANDOM), np.zeros(count)]),
            rates=np.concatenate([zeros + _RATE, np.full(count, _LEVEL_RATE), np.where(trained, 0, _RATE)]),
            low=-limits,
            high=limits,
            is_scale=np.isfinite(limits),
            is_last=limits == _LARGEST_LEVEL,
            groups=[group for group in self.groups[:-2] if group.stop > group.start],
        )

    def _factors(self, part: Tensor) -> list[tuple[int, ...]]:
        rows = len(part) if part.ndim > 1 else 0
        if 0 < self.rank < rows and self.rank * (rows + part[0].numel()) < part.numel():
            return [(rows, self.rank), (self.rank, part[0].numel())]
        return [tuple(part.shape)]

    def _signs(self, draws: NDArray[np.uint64]) -> Tensor:
        return torch.from_numpy((draws & 1).astype(np.int8) * 2 - 1).to(self._units)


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
    def build(cls, make_module: Factory, seed: int, blank: Tensor, *, classifies: bool) -> Start:
        with torch.inference_mode(False), all_seeded(np.random.default_rng(seed)):
            module = certifiable(make_module).eval()
            predictor = Predictor(module, blank, classifies=classifies)
            checked_output_shape(predictor)
            weights = [weight.detach().clone() for weight in trainable(module).values()]
        check_precision(module)
        return cls(predictor, seed, weights, _digest(module))

    def layout(self, rank: int, subspace: int) -> Parameterization:
        return Parameterization(self.weights, rank=rank, subspace=subspace, seed=self.seed)

    def hold(self, layout: Parameterization, numbers: NDArray[np.int64]) -> None:
        assign(trainable(self.predictor.module).values(), layout.weights(torch.from_numpy(numbers))[0])

    def encode(self, layout: Parameterization, numbers: NDArray[np.int64]) -> bytes:
        writer, blank = Writer(), self.predictor.blank
        flags = self.predictor.classifies + 2 * (not blank.is_floating_point())
        writer.counts(self.seed, layout.rank, layout.subspace, flags, blank.ndim - 2, *blank.shape[1:])
        writer.digits(self.digest, _DIGEST_BITS)
        for group in layout.groups:
            writer.group(numbers[group].tolist())
        self.hold(layout, numbers)
        for total in _output_checksums(self.predictor):
            writer.digits(round(total), _SUM_BITS)
        return seal("compressed module", writer)


def decode(file: bytes, make_module: Factory) -> Predictor:
    reader = unseal("compressed module", file)
    seed, rank, subspace, flags, further = reader.counts(5)
    shape = reader.counts(min(further, 64) + 1)
    check_row(shape)
    if subspace > MOST_NUMBERS:
        raise InputError(f"The subspace has {subspace:,} numbers, and the limit is {MOST_NUMBERS:,}.")
    blank = torch.zeros(1, *shape, dtype=torch.int64 if flags & 2 else torch.float32)
    start = Start.build(make_module, seed, blank, classifies=bool(flags & 1))
    if reader.digits(_DIGEST_BITS) != start.digest:
        raise MismatchError("Under the saved seed, make_module builds other shapes or other weights than were coded.")
    layout = start.layout(rank, subspace)
    numbers = [number for group in layout.groups for number in reader.group(group.stop - group.start)]
    start.hold(layout, np.array(numbers, object).clip(-(2**62), 2**62).astype(np.int64))
    for total in _output_checksums(start.predictor):
        if abs(math.remainder(reader.digits(_SUM_BITS) - total, 2**_SUM_BITS)) > 1:
            raise MismatchError("With the decoded weights, the module computes another function than was coded.")
    return start.predictor


@torch.no_grad()
def assign(parameters: Iterable[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


def _digest(module: nn.Module) -> int:
    """Return a checksum of the parameters' shapes and signs. Their last digits vary between machines."""
    digest = 0
    for weight in module.parameters():
        signs = np.packbits((weight > 0).numpy(force=True).ravel()).tobytes()
        digest = zlib.crc32(repr((tuple(weight.shape), weight.requires_grad)).encode() + signs, digest)
    return digest % (1 << _DIGEST_BITS)


def _output_checksums(predictor: Predictor) -> list[float]:
    """Return two checksums in `_SUM_STEP` units: signed sums of normalized outputs, plus their mean log norm."""
    with seeded(0):
        outputs = predictor.probe(predictor.run, math.prod(predictor.output_shape)).nan_to_num(0, 0, 0).numpy()
    lengths = np.linalg.norm(outputs, axis=1)
    lengths = np.maximum(lengths, max(float(np.median(lengths)), 1e-3 * lengths.max(), 1e-30))
    signs = (np.random.PCG64(0).random_raw((_SUMS, outputs.size)) & 1) * 2.0 - 1
    sums = signs @ (outputs / lengths[:, None]).ravel() / math.sqrt(len(outputs)) + np.log(lengths).mean()
    return [float(total) / _SUM_STEP for total in sums]


@dataclass(frozen=True, repr=False, eq=False)
class CompressedModel(Result):
    """One deterministic model, decoded from the bytes that `save` writes. Calling it gives the module's outputs."""

    _file: bytes
    _predictor: Predictor
    _certificate: ModelCertificate | None = None

    @property
    def certificate(self) -> ModelCertificate:
        if self._certificate is None:
            raise InputError("A loaded model has no certificate yet. Compute one with model.certify((X, y)).")
        return self._certificate

    @property
    def risk_bound(self) -> float:
        return self.certificate.risk_bound

    @property
    def bits(self) -> int:
        """The length of the saved file."""
        return 8 * len(self._file)

    def __call__(self, features: ArrayLike | Tensor) -> Tensor:
        return self._predictor(features)

    def predict(self, features: ArrayLike | Tensor) -> NDArray[Any]:
        """Classes, or the module's outputs if it was trained on amounts."""
        return self._predictor.predict(features)

    def predict_proba(self, features: ArrayLike | Tensor) -> NDArray[np.float64]:
        return self._predictor.predict_proba(features)

    def module(self) -> nn.Module:
        """An ordinary module with the decoded weights, in eval mode."""
        return copy.deepcopy(self._predictor.module)

    def certify(
        self, data: tuple[Any, Any], *, delta: float = 0.05, loss: str | Loss = "zero_one", tried: int = 1
    ) -> ModelCertificate:
        """The certificate on these rows, which may be those that it was trained on. The options are `compress`'s."""
        claim = EvaluationSet(data, loss, delta, tried)
        return claim.certificate("compression", checked_risk(self._predictor, claim), bits=self.bits)

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
        """Write the report to .html, .json, .md, .tex or .csv, or the code for `load_compressed` to any other name."""
        return save_code(self._file, self, path, rows=rows)

    def to_dict(self) -> dict[str, Any]:
        return self._certificate.to_dict() if self._certificate else {"format": 1, "bits": self.bits}

    def _document(self) -> Document:
        if self._certificate:
            return self._certificate._document()
        return Document(title="Compressed model", conclusion=f"{self.bits:,} bits. certify((X, y)) bounds its risk.")

    def sequence_losses(self, sample: tuple[Any, Any]) -> NDArray[np.float64]:
        """A language model's mean log loss on each row of (tokens, labels), which the loss `next_token` asks for."""
        return self._predictor.sequence_losses(sample)

    @property
    def _rows_at_once(self) -> int:
        return self._predictor._rows_at_once


def load_compressed(path: str | os.PathLike[str], make_module: Factory) -> CompressedModel:
    """Decode what `CompressedModel.save` wrote. `make_module` supplies the architecture and the starting weights."""
    try:
        file = Path(path).expanduser().read_bytes()
        return CompressedModel(file, decode(file, make_module))
    except OSError as error:
        if error.filename != str(Path(path).expanduser()):
            raise
        raise InputError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    except InputError as error:
        advice = " Pass the make_module that it was compressed with." if isinstance(error, MismatchError) else ""
        raise InputError(f"Cannot load '{path}'. {error}{advice}") from error
