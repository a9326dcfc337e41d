"""Data-dependent complexity measures of one trained torch classifier, and training that improves them."""

from mitrain.errors import require

require("torch", extra="torch", needed_for="mitrain.margins")

from mitrain.margins.measurement import Measures, measure  # noqa: E402
from mitrain.margins.objectives import AllLayerMarginLoss, JacobianLoss, RobustMarginLoss, jacobian_penalty  # noqa: E402

__all__ = ["AllLayerMarginLoss", "JacobianLoss", "Measures", "RobustMarginLoss", "jacobian_penalty", "measure"]
