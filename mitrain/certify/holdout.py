"""The hold-out certificate of a model that was fixed before these rows were seen."""

from typing import Any

from mitrain.certify.fixed_model import EvaluationSet, ModelCertificate
from mitrain.data.losses import Loss
from mitrain.errors import InputError
from mitrain.notices import Notice
from mitrain.rows import is_torch

# On fewer rows than this, a good model may well make no mistake.
_SUSPICIOUSLY_CLEAN_ROWS = 200


def hold_out(
    model: Any, data: tuple[Any, Any], *, delta: float = 0.05, loss: str | Loss = "zero_one", tried: int = 1
) -> ModelCertificate:
    """Certify a fitted model on rows that it never saw. Where rows can be spared, this is the lowest certificate.

    Args:
        model: Anything with `predict(X)`, such as a scikit-learn pipeline, a function of X, or a torch module. It
            must treat each row alone.
        data: (X, y): independent rows that had no part in fitting, tuning or early stopping.
        delta: The failure probability.
        loss: A name or a `mitrain.Loss`, with finite limits.
        tried: If these rows pick among several models, the length of their list, which must be fixed in advance.
    """
    claim = EvaluationSet(data, loss, delta, tried, model)
    if is_torch(model, "nn", "Module"):
        from mitrain.certify.examples import module_risk

        risk = module_risk(model, claim)
    elif isinstance(claim.loss.name_or_function, str) and not any(
        map(callable, (model, getattr(model, "predict", None), getattr(model, "predict_proba", None)))
    ):
        raise InputError(f"model is a {type(model).__name__}, but it must have predict(X), or be a function of X.")
    else:
        risk = claim.risk(model)
    if risk == claim.range[0] and claim.table.size >= _SUSPICIOUSLY_CLEAN_ROWS:
        return claim.certificate("hold_out", risk, Notice("perfect_model"))
    return claim.certificate("hold_out", risk)
