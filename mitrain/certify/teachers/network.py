"""One quantized network: its predictions, its code, its saved form and its certificate."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mitrain.certify.certificate import BaseCertificate
from mitrain.certify.coding import BitReader, Writer, kind_of, save_code, seal, unseal
from mitrain.certify.teachers.prior import Integers, QuantizedPrior, check_prior, feature_rows, finite, labelled_rows
from mitrain.checks.data import certified_rows
from mitrain.document import Cell, Document, Mark
from mitrain.errors import InputError
from mitrain.estimate import Floats

FORMAT = 1
Method = Literal["coded_model", "guess_and_check", "gibbs_draw"]


@dataclass(frozen=True)
class Rescaling:
    """Feature j becomes (x/2^exponents[j] − offsets[j])/2^shrink."""

    exponents: Sequence[int]
    offsets: Sequence[int]
    shrink: int

    def __post_init__(self) -> None:
        if any(type(number) is not int for number in (*self.exponents, *self.offsets, self.shrink)):
            raise InputError("A rescaling must hold integers only, or its code length would not cover it.")
        powers = (*self.exponents, self.shrink)
        if any(abs(power) > 2**12 for power in powers) or any(abs(offset) >> 1023 for offset in self.offsets):
            raise InputError("A rescaling must stay within the range of floats.")

    def apply(self, features: Floats) -> Floats:
        shifted = np.ldexp(features, np.negative(self.exponents)) - np.array(self.offsets, dtype=float)
        return np.asarray(np.ldexp(shifted, -self.shrink))

    @property
    def bits(self) -> int:
        common = median_low(self.exponents)
        lists = _sparse_bits([exponent - common for exponent in self.exponents]) + _sparse_bits(self.offsets)
        return lists + _signed_bits(common) + _signed_bits(self.shrink)

    def to_dict(self) -> dict[str, Any]:
        return {"exponents": list(self.exponents), "offsets": list(self.offsets), "shrink": self.shrink}


def fit_rescaling(features: Floats) -> Rescaling:
    """Return a rescaling to row norms near 2. Only unusual features get their own exponent or offset, to save bits."""
    spans = np.ptp(features, axis=0)
    spans = np.where(spans > 0, spans, np.abs(features[0]))
    exponents = np.frexp(spans)[1] - 3
    common = median_low(exponents[spans > 0].tolist() or [0])
    exponents = np.where((spans > 0) & (np.abs(exponents - common) > 1), exponents, common)
    scaled = np.ldexp(features, -exponents)
    means, deviations = scaled.mean(axis=0), scaled.std(axis=0)
    offsets = np.where(np.abs(means) > 2 * deviations, means.round(), 0)
    length = np.sqrt(np.sum(deviations**2 + (means - offsets) ** 2))
    shrink = round(np.log2(length / 2)) if length else 0
    return Rescaling(tuple(exponents.tolist()), tuple(map(int, offsets)), shrink)


def integer_bits(number: int) -> int:
    """The length of Elias's gamma code for a positive integer."""
    return 2 * number.bit_length() - 1


def _signed_bits(number: int) -> int:
    return integer_bits(2 * abs(number) + (number <= 0))


def _sparse_bits(numbers: Sequence[int]) -> int:
    """Return the bits needed to code the number of non-zeros, then the index gap and the value of each."""
    places = np.flatnonzero([number != 0 for number in numbers])
    gaps = sum(map(integer_bits, np.diff(places, prepend=-1).tolist()))
    return integer_bits(len(places) + 1) + gaps + sum(_signed_bits(number) for number in numbers if number)


@dataclass(frozen=True, eq=False)
class QuantizedNetwork:
    """A classifier whose every parameter is an integer on its prior's grid.

    Attributes:
        prior: Its shape and grid.
        parameters: Layer after layer, each as rows of one value a neuron: a row for each input, biases, scales.
        rescaling: What `fit_teacher` does to the features first. It is part of the code.
    """

    prior: QuantizedPrior
    parameters: Integers = field(repr=False)
    rescaling: Rescaling | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        check_prior(self.prior)
        values, grid = finite("parameters", self.parameters), self.prior.grid
        if values.shape != (self.prior.size,) or not np.isin(values, grid).all():
            raise InputError(
                f"parameters, of shape {values.shape}, do not fit the prior. Give {self.prior.size} integers from "
                f"{grid[0]} to {grid[-1]}."
            )
        if self.rescaling and {len(self.rescaling.exponents), len(self.rescaling.offsets)} != {self.prior.inputs}:
            raise InputError(f"The rescaling must have an exponent and an offset for all {self.prior.inputs} inputs.")
        object.__setattr__(self, "parameters", values.astype(np.int64))
        self.parameters.flags.writeable = False

    def predict(self, features: ArrayLike) -> Integers:
        """The class of each row."""
        rows = feature_rows(features, self.prior.inputs)
        rows = self.rescaling.apply(rows) if self.rescaling else rows
        return self.prior._predict(self.parameters, rows)

    def error(self, data: tuple[Any, Any]) -> float:
        """The fraction of (X, y) that is misclassified. A class that the network lacks is always a mistake."""
        features, labels = labelled_rows(data, self.prior.inputs)
        return float(np.mean(self.predict(features) != labels))

    @property
    def bits(self) -> float:
        """The length of its saved code or, if that is less, of the shape, the rescaling and log₂ Q a parameter.

        Each of the two codes has a Kraft sum of at most ½, so the choice between them is free.
        """
        prior = self.prior
        shape = (prior.inputs, len(prior.hidden) + 1, *prior.hidden, prior.classes, prior.levels)
        rescaling = 1 + (self.rescaling.bits if self.rescaling else 0)
        plain = sum(map(integer_bits, shape)) + rescaling + prior.size * math.log2(prior.levels)
        return min(plain, 8.0 * len(self._code))

    @cached_property
    def _code(self) -> bytes:
        prior, rescaling, writer = self.prior, self.rescaling, Writer()
        writer.counts(prior.inputs, prior.classes, prior.levels, len(prior.hidden), int(bool(rescaling)), *prior.hidden)
        if rescaling:
            common = median_low(rescaling.exponents)
            writer.group([common, rescaling.shrink])
            writer.group(exponent - common for exponent in rescaling.exponents)
            writer.group(rescaling.offsets)
        for group in prior._groups:
            writer.group(self.parameters[group].tolist())
        return seal("quantized network", writer)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""
        return {
            "format": FORMAT,
            "prior": asdict(self.prior) | {"hidden": list(self.prior.hidden)},
            "rescaling": self.rescaling.to_dict() if self.rescaling else None,
            "parameters": self.parameters.tolist(),
        }


def load_network(path: str | os.PathLike[str]) -> QuantizedNetwork:
    """The network in a certificate that was saved as .json, or as its code.

    `certify_network` recomputes a coded-model bound, given the `delta` and `tried` that a .json records.
    """
    try:
        if kind_of(file := Path(path).expanduser().read_bytes()):
            return _decoded(unseal("quantized network", file))
        saved = json.loads(file)["network"]
        if saved["format"] > FORMAT:
            raise InputError(f"its format is {saved['format']}, which needs a later mitrain")
        rescaling = Rescaling(**saved["rescaling"]) if saved["rescaling"] else None
        return QuantizedNetwork(QuantizedPrior(**saved["prior"]), saved["parameters"], rescaling=rescaling)
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        reason = f"it has no {error} entry" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"Cannot load a network from '{path}': {reason}. Give a file written by a NetworkCertificate's save."
        ) from error


def _decoded(reader: BitReader) -> QuantizedNetwork:
    inputs, classes, levels, depth, rescaled = reader.counts(5)
    prior = QuantizedPrior(inputs=inputs, hidden=tuple(reader.counts(depth)), classes=classes, levels=levels)
    rescaling = None
    if rescaled:
        common, shrink = reader.group(2)
        rescaling = Rescaling([common + extra for extra in reader.group(inputs)], reader.group(inputs), shrink)
    parameters = [number for group in prior._groups for number in reader.group(group.stop - group.start)]
    return QuantizedNetwork(prior, np.array(parameters), rescaling=rescaling)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NetworkCertificate(BaseCertificate):
    """With probability 1 − `delta`, the error of `network` on the population is at most `risk_bound`.

    Attributes:
        method: The theorem that gives the bound.
        n, train_error: The rows counted, and the network's error on them.
        constant_error: The error of the best constant predictor on those rows.
        nats: The complexity charged: the code length, or an upper confidence limit on −ln Z.
        tried: The number of calls that the certificate holds for at once.
        delta_split: What each part of the failure probability pays for.
        details: The settings and counts that are particular to the method.
    """

    _KEYS = "method n train_error constant_error nats delta_split details"

    network: QuantizedNetwork
    method: Method
    risk_bound: float
    n: int
    train_error: float
    constant_error: float
    nats: float
    delta_split: Mapping[str, float]
    details: Mapping[str, float]
    delta: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", sum(self.delta_split.values()))

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
        """Write the report to .html, .json, .md, .tex or .csv, or the network's code to any other name."""
        return save_code(self.network._code, self, path, rows=rows)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON. It holds the network, which `load_network` reads back."""
        return super().to_dict() | {"network": self.network.to_dict()}

    @property
    def _trivial(self) -> float:
        return self.constant_error

    def _document(self) -> Document:
        prior = self.network.prior
        facts: list[tuple[str, Cell]] = [
            ("Network", f"{'-'.join(map(str, prior.widths))}: {prior.size:,} parameters on {prior.levels} levels"),
            ("Rows counted", self.n),
            ("Complexity (nats)", self.nats),
            *((f"δ for the {part}", share) for part, share in self.delta_split.items()),
            *((name.replace("_", " ").capitalize(), value) for name, value in self.details.items()),
        ]
        return self._page("this network's error", [Mark("Training error", self.train_error)], facts)


def counted_rows(features: Floats, labels: Integers) -> tuple[tuple[Floats, Integers], dict[str, Any]]:
    """Return the rows that a certificate counts, and those of its fields that describe them."""
    kept, warnings = certified_rows(features, labels)
    constant_error = 1 - float(np.bincount(labels[kept]).max()) / len(kept)
    return (features[kept], labels[kept]), {"n": len(kept), "constant_error": constant_error, "warnings": warnings}
