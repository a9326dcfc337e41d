"""A stochastic predictor with its certificate, and its file: plain arrays and one JSON header, with no pickle.

It holds `header`, `rows`, `blank`, `fingerprint`, `units`, `levels`, `shift`, `log_spread`, `direction` for a
private prior, and the module's state at the prior's centre under `state/`. `priors.py` says what they mean.
The principal axes of a posterior that has some are under `axes/`. Format 1 never had any.
"""

import copy
import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from mitrain.arguments import whole
from mitrain.certify.certificate import Certificate
from mitrain.certify.examples import LabelledTensors, as_examples, check_classes
from mitrain.certify.stochastic.network import Axes, GaussianModule
from mitrain.certify.stochastic.priors import LEVELS, Family, Posterior, with_cached_features
from mitrain.document import Document
from mitrain.errors import InputError
from mitrain.files import read_npz
from mitrain.nn.modules import Factory, certifiable
from mitrain.nn.predictor import as_table
from mitrain.nn.tensors import seeded
from mitrain.notices import Notice
from mitrain.render.result import SUFFIXES, Result, check_destination, write_whole
from mitrain.rows import as_array

FORMAT = 2
_CONTENT = "mitrain certified predictor"
# The KL and the bound are left out: loading derives them from the weights.
_SETTINGS = ("delta", "tried", "prior", "posterior", "n_prior", "seed")
_RECORDED = (*_SETTINGS, "sampled_error", "draws", "hold_out_error", "constant_error", "warnings")
MOST_DRAWS = 10**8
# Keeps the Monte Carlo draws apart from every other use of the same seed.
_MONTE_CARLO_STREAM = 1
# Rounding an orthogonal matrix to float32 moves the entries of UᵀU by less.
_ROUNDING = 1e-6


@dataclass(frozen=True, repr=False, eq=False)
class CertifiedPredictor(Result):
    """A classifier that draws new weights from its posterior for every prediction. `pac_bayes` returns one."""

    certificate: Certificate
    _family: Family
    _posterior: Posterior
    _digest: dict[str, str]

    @property
    def risk_bound(self) -> float:
        return self.certificate.risk_bound

    def predict(self, features: ArrayLike | Tensor, *, seed: int | None = None) -> NDArray[np.int64]:
        """A class for each row, each from its own draw. Without a seed, every call draws anew."""
        table, network = self._fitting(as_table(features)), self._family.network
        with seeded(_generator(seed)):
            return network.predict(self._family.sampler(self._posterior), table, torch.arange(len(table))).numpy()

    def error(self, data: tuple[Any, Any], *, passes: int = 10, seed: int | None = 0) -> float:
        """The error rate on (X, y), such as a test set, averaged over `passes` draws for each row."""
        passes, examples = whole("passes", passes), self._examples(data)
        with seeded(_generator(seed)):
            return _sampled_error(self._family, self._posterior, examples, passes * len(examples))[0]

    def sample(self, *, seed: int | None = None) -> nn.Module:
        """An ordinary module that holds one draw. The certificate bounds the mean error of such modules, not each."""
        network, module = self._family.network, self.prior_module()
        means, stds = map(network.parts, self._family.moments(self._posterior))
        with seeded(_generator(seed)), torch.no_grad():
            for place, name in enumerate(network.names):
                drawn = self._posterior.axes.get(place, Axes()).draw(means[place], stds[place])
                module.get_parameter(name).copy_(drawn)
        return module

    def prior_module(self) -> nn.Module:
        """The ordinary module at the prior's centre. For a learnt prior, `hold_out_bound` bounds its error."""
        network = self._family.network
        # Pruning and the older weight_norm cache a tensor, which deepcopy accepts only after a plain no_grad call.
        with seeded(np.random.default_rng(0)), torch.no_grad():
            network.module(network.inputs(network.blank))
        return copy.deepcopy(network.module)

    def recompute(self, data: tuple[Any, Any], *, seed: int | None = None) -> Certificate:
        """Derive the certificate again from the weights and from the (X, y) that `pac_bayes` was given.

        The original seed, which is the default, repeats the draws on the same hardware and version of torch. Another
        seed gives an independent check; the least of several such results is no certificate.
        """
        examples, stored = self._examples(data), self.certificate
        seed, digest = whole("seed", stored.seed if seed is None else seed, least=0), examples.digest()
        if digest["labels"] != self._digest["labels"] or stored.rows.max() >= len(examples):
            raise InputError(
                f"These {len(examples):,} labels are not those that the predictor was certified on. "
                "Pass the same rows in the same order; for other data, use predictor.error((X, y))."
            )
        if digest != self._digest:
            stored = replace(stored, warnings=(*stored.warnings, Notice("other_rows_certified")))
        with seeded(0):
            family, counted = with_cached_features(self._family, examples.subset(torch.tensor(stored.rows)))
        measured = measure(family, self._posterior, counted, stored.draws, seed, learnt=stored.n_prior > 0)
        return replace(stored, **measured, seed=seed)

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
        """Write the predictor to an .npz for `load_predictor`, or its report to .html, .json, .md, .tex or .csv."""
        target = check_destination(path, (".npz", *SUFFIXES))
        if target.suffix.lower() != ".npz":
            return self.certificate.save(target, rows=rows)
        return write_whole(target, self._packed())

    def to_dict(self) -> dict[str, Any]:
        return self.certificate.to_dict()

    def _document(self) -> Document:
        return self.certificate._document()

    def _packed(self) -> bytes:
        family, posterior, network = self._family, self._posterior, self._family.network
        axes = {
            f"axes/{side}/{network.names[place]}": matrix
            for place, each in posterior.axes.items()
            for side, matrix in each._asdict().items()
            if matrix is not None
        }
        header = {
            "content": _CONTENT,
            "format": FORMAT,
            "certificate": {name: getattr(self.certificate, name) for name in _RECORDED},
            "notices": [warning.stored() for warning in self.certificate.warnings],
            "epsilon": family.epsilon,
            "weights": network.names,
            "data": self._digest,
            "axes": len(axes),
        }
        tensors = {
            "blank": network.blank,
            "fingerprint": network.fingerprint(family.moments(posterior)[0]),
            "units": family.units,
            **{name: getattr(posterior, name) for name in ("levels", "shift", "log_spread")},
            **axes,
            **({} if family.direction is None else {"direction": family.direction}),
            **{f"state/{name}": value for name, value in network.state.items()},
        }
        arrays: dict[str, Any] = {name: as_array(value) for name, value in tensors.items()}
        content = io.BytesIO()
        np.savez_compressed(content, header=json.dumps(header, allow_nan=False), rows=self.certificate.rows, **arrays)
        return content.getvalue()

    def _examples(self, data: tuple[Any, Any]) -> LabelledTensors:
        examples = as_examples(data)
        self._fitting(examples.table)
        check_classes(examples.labels, self._family.network.classes)
        return examples

    def _fitting(self, table: Tensor) -> Tensor:
        if table.shape[1:] != (shape := self._family.network.blank.shape[1:]):
            raise InputError(
                f"The rows of X have shape {tuple(table.shape[1:])}, but the predictor was certified on rows of shape "
                f"{tuple(shape)}. Apply the same preprocessing."
            )
        return table


def load_predictor(path: str | os.PathLike[str], make_module: Factory) -> CertifiedPredictor:
    """Open what `CertifiedPredictor.save` wrote. The file holds no code, so `make_module` supplies the architecture.

    The KL is derived from the stored weights, but the sampled error is taken on trust: `recompute` measures it again.
    """
    with _refusing_damage(path):
        arrays = read_npz(Path(path).expanduser())
        header = json.loads(str(arrays.pop("header")))
        if header["content"] != _CONTENT:
            raise KeyError("content")
        if header["format"] > FORMAT:
            raise InputError(f"'{path}' has format {header['format']}, from a later release. Upgrade mitrain.")
    with seeded(np.random.default_rng(0)):
        module = certifiable(make_module)
        with _refusing_damage(path):
            return _restored(module, header, {name: torch.from_numpy(array) for name, array in arrays.items()})


@contextmanager
def _refusing_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror or error}. Check the path.") from error
    except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"'{path}' is damaged or is no predictor. Load an .npz that predictor.save wrote.") from error


def _restored(module: nn.Module, header: dict[str, Any], tensors: dict[str, Tensor]) -> CertifiedPredictor:
    state = {name.removeprefix("state/"): value for name, value in tensors.items() if name.startswith("state/")}
    fresh = GaussianModule(module, tensors["blank"])
    advice = "Pass the make_module that the predictor was certified with."
    try:
        network = fresh.holding(state)
    except RuntimeError as error:
        raise InputError(f"The saved weights do not fit the module. {advice}\n{error}") from error
    if network.names != header["weights"]:
        raise InputError(f"The module's trainable parameters differ from the saved {header['weights']}. {advice}")
    centre = network.weights()

    def vector(name: str, *sizes: int) -> Tensor:
        value = tensors[name].to(centre)
        if value.ndim != 1 or len(value) not in sizes or not value.isfinite().all():
            raise ValueError(name)
        return value

    direction = None if header["epsilon"] is None else vector("direction", len(centre))
    family = Family(network, centre, vector("units", len(network.sizes)), direction, header["epsilon"])
    levels, axes = vector("levels", 1, len(network.sizes)), _axes(network, tensors, header.get("axes", 0))
    posterior = Posterior(levels, vector("shift", len(centre)), vector("log_spread", len(centre)), axes)
    rows, recorded = tensors["rows"].numpy(), {name: header["certificate"][name] for name in _RECORDED}
    if not set(levels.tolist()) <= set(LEVELS) or not np.array_equal(rows, np.unique(rows.astype(int).clip(0))):
        raise ValueError("levels or rows")
    if not network.matches(family.moments(posterior)[0], tensors["fingerprint"]):
        raise InputError(f"With the saved weights, the module computes another function than was certified. {advice}")
    # Draws are rounded up to whole passes over the rows.
    whole("The file's number of draws", recorded["draws"], most=MOST_DRAWS + len(rows))
    rows.flags.writeable = False
    recorded["warnings"] = tuple(map(Notice.restored, header.get("notices", recorded["warnings"])))
    certificate = Certificate(**recorded, **complexity(family, posterior), rows=rows)
    if not (0 < certificate.delta < 1 and certificate.tried >= 1 and certificate.risk_bound <= 1):
        raise ValueError("certificate")
    digest = {key: header["data"][key] for key in ("features", "labels")}
    return CertifiedPredictor(certificate, family, posterior, digest)


def _axes(network: GaussianModule, tensors: dict[str, Tensor], count: int) -> dict[int, Axes]:
    """Return each tensor's axes. A missing, misshapen or non-orthogonal matrix raises, as the KL would be wrong."""
    keys, parts = [key for key in tensors if key.startswith("axes/")], network.parts(network.weights())
    if len(keys) != count:
        raise ValueError("axes")
    found: dict[int, Axes] = {}
    for key in keys:
        _, side, name = key.split("/", 2)
        matrix = tensors[key].to(parts[place := network.names.index(name)])
        exact = matrix.double().cpu()
        identity = torch.eye(parts[place].flatten(1).shape[Axes._fields.index(side)], dtype=torch.float64)
        if exact.shape != identity.shape or not (exact.T @ exact).allclose(identity, 0, _ROUNDING):
            raise ValueError(key)
        found[place] = found.get(place, Axes())._replace(**{side: matrix})
    return found


def complexity(family: Family, posterior: Posterior) -> dict[str, Any]:
    """The fields of a certificate that follow from the weights alone."""
    occam, choice = float(posterior.log_spread.double().sum()), family.choice_cost(posterior.levels)
    return {"kl": family.kl(posterior), "log_occam_factor": occam, "choice_cost": choice, "epsilon": family.epsilon}


def measure(
    family: Family, posterior: Posterior, counted: LabelledTensors, draws: int, seed: int, *, learnt: bool
) -> dict[str, Any]:
    """The fields of a certificate that need the counted rows."""
    with seeded(np.random.default_rng([seed, _MONTE_CARLO_STREAM])):
        error, made = _sampled_error(family, posterior, counted, draws)
        hold_out = family.network.fixed_error(counted) if learnt else None
    family.network.check_unchanged()
    constant = counted.constant_error()
    return {"sampled_error": error, "draws": made, "hold_out_error": hold_out, "constant_error": constant}


def _sampled_error(family: Family, posterior: Posterior, examples: LabelledTensors, draws: int) -> tuple[float, int]:
    """Return the Monte Carlo error rate and the number of draws: whole passes, or random rows if `draws` < n."""
    order = examples.index if draws >= len(examples) else examples.index[torch.randint(len(examples), (draws,))]
    total, size = len(order) * math.ceil(draws / len(order)), 1024 * family.network.rows_at_once
    sampler, mistakes = family.sampler(posterior), 0
    for start in range(0, total, size):
        index = order[torch.arange(start, min(start + size, total)) % len(order)]
        mistakes += int((family.network.predict(sampler, examples.table, index) != examples.labels[index]).sum())
    return mistakes / total, total


def _generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole("seed", seed, least=0))
