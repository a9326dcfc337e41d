"""Quantized networks: certified draws from a uniform prior, trained teachers, and the complexity of a dataset."""

from mitrain.certify.teachers.complexity import curve_evidence, data_complexity, fit_growth
from mitrain.certify.teachers.fitting import certify_network, fit_teacher
from mitrain.certify.teachers.network import NetworkCertificate, QuantizedNetwork, load_network
from mitrain.certify.teachers.prior import QuantizedPrior
from mitrain.certify.teachers.sampling import anneal, gibbs_draw, guess_and_check

__all__ = [
    "NetworkCertificate",
    "QuantizedNetwork",
    "QuantizedPrior",
    "anneal",
    "certify_network",
    "curve_evidence",
    "data_complexity",
    "fit_growth",
    "fit_teacher",
    "gibbs_draw",
    "guess_and_check",
    "load_network",
]
