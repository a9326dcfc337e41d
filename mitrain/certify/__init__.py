"""Certificates for one trained model. Those that train a torch module load torch at their first use."""

import importlib
from typing import TYPE_CHECKING, Any

from mitrain.certify.certificate import Certificate
from mitrain.certify.fixed_model import ModelCertificate
from mitrain.certify.holdout import hold_out
from mitrain.errors import require

if TYPE_CHECKING:
    from mitrain.certify.compressed.compression import compress, smoothed_log
    from mitrain.certify.compressed.model import CompressedModel, load_compressed
    from mitrain.certify.entropy_sgd import EntropySGD
    from mitrain.certify.stochastic.certification import pac_bayes
    from mitrain.certify.stochastic.posteriors import GaussianPosterior, LaplacePosterior
    from mitrain.certify.stochastic.predictor import CertifiedPredictor, load_predictor
    from mitrain.certify.stochastic.priors import LearntPrior, PrivatePrior

__all__ = [
    "Certificate",
    "CertifiedPredictor",
    "CompressedModel",
    "EntropySGD",
    "GaussianPosterior",
    "LaplacePosterior",
    "LearntPrior",
    "ModelCertificate",
    "PrivatePrior",
    "compress",
    "hold_out",
    "load_compressed",
    "load_predictor",
    "pac_bayes",
    "smoothed_log",
]

_NEED_TORCH = {
    "compressed.compression": ("compress", "smoothed_log"),
    "compressed.model": ("CompressedModel", "load_compressed"),
    "entropy_sgd": ("EntropySGD",),
    "stochastic.certification": ("pac_bayes",),
    "stochastic.posteriors": ("GaussianPosterior", "LaplacePosterior"),
    "stochastic.predictor": ("CertifiedPredictor", "load_predictor"),
    "stochastic.priors": ("LearntPrior", "PrivatePrior"),
}


def __getattr__(name: str) -> Any:
    if name == "teachers":
        return importlib.import_module(f"{__name__}.teachers")
    for module, names in _NEED_TORCH.items():
        if name in names:
            require("torch", extra="torch", needed_for=f"{__name__}.{name}")
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "teachers"]
