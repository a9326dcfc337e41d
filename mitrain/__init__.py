"""Information-theoretic generalization audits of learning algorithms."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mitrain.data.learner import Trained
from mitrain.data.losses import Loss
from mitrain.errors import InputError, MitrainError, RunError, StoreError
from mitrain.estimate import Bound, Estimate
from mitrain.notices import Notice
from mitrain.runs.runs import Runs
from mitrain.version import __version__

if TYPE_CHECKING:
    from mitrain.analysis.auditing import analyze as analyze
    from mitrain.analysis.auditing import audit as audit
    from mitrain.analysis.auditing import load as load
    from mitrain.analysis.comparing import compare as compare
    from mitrain.analysis.comparing import sweep as sweep
    from mitrain.analysis.erm_auditing import audit_erm as audit_erm
    from mitrain.analysis.model_auditing import audit_model as audit_model
    from mitrain.analysis.quantity import Quantity as Quantity
    from mitrain.catalog.theorem import Theorem as Theorem
    from mitrain.comparison import Sweep as Sweep
    from mitrain.learners.loop import NoisyGradient as NoisyGradient
    from mitrain.report import Report as Report
    from mitrain.rerunning import rerun as rerun
    from mitrain.runs.plans import plan as plan

# Every worker process imports this package and needs none of these, so they load on first use.
_ON_FIRST_USE = {
    "NoisyGradient": "mitrain.learners.loop",
    "Quantity": "mitrain.analysis.quantity",
    "Report": "mitrain.report",
    "Sweep": "mitrain.comparison",
    "Theorem": "mitrain.catalog.theorem",
    "analyze": "mitrain.analysis.auditing",
    "audit": "mitrain.analysis.auditing",
    "audit_erm": "mitrain.analysis.erm_auditing",
    "audit_model": "mitrain.analysis.model_auditing",
    "compare": "mitrain.analysis.comparing",
    "load": "mitrain.analysis.auditing",
    "plan": "mitrain.runs.plans",
    "rerun": "mitrain.rerunning",
    "sweep": "mitrain.analysis.comparing",
}
__all__ = ["Bound", "Estimate", "Loss", "Notice", "Runs", "Trained", "__version__"]
__all__ += ["InputError", "MitrainError", "RunError", "StoreError"]
__all__ += _ON_FIRST_USE
_SUBPACKAGES = ("bounds", "certify", "designs", "estimators", "figures", "learners", "margins")


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    if name in _SUBPACKAGES:
        return importlib.import_module(f"mitrain.{name}")
    raise AttributeError(f"module 'mitrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
