"""From a module factory and data to a certified predictor."""

from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mitrain.arguments import check_counts, whole
from mitrain.certify.certificate import Certificate, theorem_delta
from mitrain.certify.examples import LabelledTensors, as_examples, check_classes
from mitrain.certify.stochastic.network import GaussianModule
from mitrain.certify.stochastic.posteriors import GaussianPosterior, LaplacePosterior
from mitrain.certify.stochastic.predictor import MOST_DRAWS, CertifiedPredictor, complexity, measure
from mitrain.certify.stochastic.priors import Family, LearntPrior, PrivatePrior, with_cached_features
from mitrain.checks.data import certified_rows
from mitrain.errors import InputError
from mitrain.nn.modules import Factory, certifiable
from mitrain.nn.tensors import all_seeded, seeded
from mitrain.notices import Notice

_PRIORS = {"data-free": None, "learnt": LearntPrior(), "private": PrivatePrior()}
_POSTERIORS = {"gaussian": GaussianPosterior(), "laplace": LaplacePosterior()}
_MOST_TRIED = 10**100
# With two classes and few features, a random module is right by luck about one time in four.
_MODULES_PROBED = 6


def pac_bayes(
    make_module: Factory,
    data: tuple[Any, Any],
    *,
    delta: float = 0.05,
    prior: Literal["data-free", "learnt", "private"] | LearntPrior | PrivatePrior = "data-free",
    posterior: Literal["gaussian", "laplace"] | GaussianPosterior | LaplacePosterior = "gaussian",
    draws: int | None = None,
    tried: int = 1,
    seed: int = 0,
) -> CertifiedPredictor:
    """Train a stochastic classifier, and certify that its error rate is at most `risk_bound` with probability 1 − δ.

    Args:
        make_module: Builds a new torch module, which maps a batch of rows to logits. Parameters that require
            gradients get noise; frozen ones and buffers belong to the prior. Work runs on the module's device. The
            module may be pretrained, but not on these rows.
        data: (X, y): independent rows, and class numbers from 0. Preprocessing must not be fitted to these rows.
        delta: The total failure probability.
        prior: Centred on the new module, learnt on a part of the rows that is then not counted, or moved privately.
        posterior: Gaussian by minimizing the bound, or Laplace around a mode.
        draws: The least number of Monte Carlo draws. By default 200,000, or down to 20,000 where draws are costly.
        tried: If you run several settings or seeds on these rows and keep the best, the length of their list, which
            must be fixed in advance. The certificate then holds for all of them at once.
        seed: Fixes the initialization, the split, training and the draws. Global generators are left as they were.
    """
    if not isinstance(delta, Real) or not 1e-100 <= delta < 1:
        raise InputError(f"delta is {delta!r}, but a failure probability lies between 1e-100 and 1, such as 0.05.")
    delta, tried, seed = float(delta), whole("tried", tried), whole("seed", seed, least=0)
    check_counts(draws=draws)
    if tried > _MOST_TRIED or (draws or 0) > MOST_DRAWS:
        raise InputError(f"draws can be at most {MOST_DRAWS:,} and tried at most {_MOST_TRIED:.0e}. Lower them.")
    prior_name, chosen_prior = _choose("prior", prior, _PRIORS)
    posterior_name, chosen_posterior = _choose("posterior", posterior, _POSTERIORS)
    with torch.inference_mode(False), torch.enable_grad():
        given = as_examples(data)
        kept, repeats = certified_rows(given.table, given.labels)
        examples = given.subset(torch.from_numpy(kept))
        building, splitting, learning, fitting = np.random.default_rng(seed).spawn(4)
        with all_seeded(building):
            network, spare = _two_networks(make_module, examples)
        with all_seeded(learning):
            _check_rebuilds(spare, network)
            counted = examples
            if learnt := isinstance(chosen_prior, LearntPrior):
                own, counted = chosen_prior._split(examples, splitting)
                chosen_prior._fit(network, own, learning)
            # Only the state goes over to the spare module, so nothing else that training stored can reach the prior.
            network = spare.holding(network.module.state_dict())
            family, cached = with_cached_features(Family.around(network), counted)
            if isinstance(chosen_prior, PrivatePrior):
                family = chosen_prior._moved(family, cached, learning)
        share, pretrained = theorem_delta(delta, tried), _predicts_untrained(make_module, network.blank, counted)
        with seeded(fitting):
            fitted = chosen_posterior._fit(family, cached, delta=share, trained=learnt or pretrained)
            rows = min(max(len(counted), 10_000), 50_000)
            best = min(
                (family.centre_alone(), fitted),
                key=lambda each: family.rough_bound(each, cached, kl=family.kl(each), delta=share, rows=rows),
            )
        measured = measure(family, best, cached, int(draws or _default_draws(family.network)), seed, learnt=learnt)
    family, positions = replace(family, network=network), counted.index.numpy().copy()
    positions.flags.writeable = False
    warnings = [Notice("pretrained_module")] if pretrained else []
    if network.mixes_rows():
        warnings.append(Notice("output_depends_on_batch"))
    certificate = Certificate(
        delta=delta,
        tried=tried,
        prior=prior_name,
        posterior=posterior_name,
        rows=positions,
        n_prior=len(examples) - len(counted),
        seed=seed,
        warnings=(*warnings, *repeats),
        **measured,
        **complexity(family, best),
    )
    if certificate.vacuous and _are_probabilities(network.fingerprint(family.moments(best)[0])):
        certificate = replace(certificate, warnings=(*certificate.warnings, Notice("output_is_probability")))
    return CertifiedPredictor(certificate, family, best, given.digest())


def _choose(argument: str, given: Any, defaults: dict[str, Any]) -> tuple[str, Any]:
    """Return the kind's name and its settings, given either."""
    if isinstance(given, str) and given in defaults:
        return given, defaults[given]
    kinds = {name: type(default) for name, default in defaults.items() if default}
    for name, kind in kinds.items():
        if isinstance(given, kind):
            return name, given
    options = [*map(repr, defaults), *(f"{kind.__name__}(...)" for kind in kinds.values())]
    raise InputError(f"{argument} is {given!r}, but it must be one of {', '.join(options)}.")


def _two_networks(make_module: Factory, examples: LabelledTensors) -> tuple[GaussianModule, GaussianModule]:
    first, second = certifiable(make_module), certifiable(make_module)
    if {id(part) for part in first.parameters()} & {id(part) for part in second.parameters()}:
        raise InputError(
            "make_module returns the same parameters at every call, but it must build new ones. If that module was "
            "trained on these rows, it cannot serve as a prior: build a fresh one, and pass prior='learnt'. If it "
            "never saw them, return copy.deepcopy of it."
        )
    blank = torch.zeros_like(examples.table[:1])
    network, spare = GaussianModule(first, blank), GaussianModule(second, blank)
    check_classes(examples.labels, network.classes)
    return network, spare


def _check_rebuilds(spare: GaussianModule, network: GaussianModule) -> None:
    with suppress(RuntimeError):
        if spare.holding(network.state).matches(network.weights(), network.fingerprint(network.weights())):
            return
    raise InputError(
        "Two modules from make_module compute different functions even with the same state_dict, so the predictor "
        "could not be loaded again. Keep every random tensor in a parameter or a buffer."
    )


def _predicts_untrained(make_module: Factory, blank: Tensor, counted: LabelledTensors) -> bool:
    """Return whether untrained modules predict well. Throwaway modules are used, so no data reaches the prior."""
    some = counted.subset(torch.arange(0, len(counted), max(1, len(counted) // 2000)))
    # Logits that are NaN predict nothing. Training then says what went wrong.
    with all_seeded(np.random.default_rng(0)), suppress(InputError):
        errors = (GaussianModule(certifiable(make_module), blank).fixed_error(some) for _ in range(_MODULES_PROBED))
        return all(error < 0.6 * some.constant_error() for error in errors)
    return False


def _are_probabilities(logits: Tensor) -> bool:
    return logits.shape[1] == 2 and not (logits[:, 0].any() or (logits < 0).any() or (logits > 1).any())


def _default_draws(network: GaussianModule) -> int:
    return int(np.clip(2 * 10**9 // max(1, network.drawn_per_row), 20_000, 200_000)) if network.vectorized else 20_000
