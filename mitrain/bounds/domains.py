"""The values that each argument of a theorem may take. Outside them its formula bounds nothing."""

from collections.abc import Callable

from mitrain.arguments import count, failure_probability, nonnegative, positive, unit_interval
from mitrain.errors import InputError


def _logarithm_of_chance(**values: float) -> None:
    for name, value in values.items():
        if not value <= 0:
            raise InputError(f"{name} is {value}, but it must be the logarithm of a number in [0, 1]. Check its sign.")


def _share_left_out(*, held_out: float) -> None:
    if not 0 < held_out < 1:
        raise InputError(f"held_out is {held_out}, but it is the share of examples left out, strictly between 0 and 1.")


_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("annealed", "cmi", "complexity", "information", "kl", "lautum", "nats"), nonnegative),
    **dict.fromkeys(("distance", "epsilon", "norm", "scale", "second_moment", "variance"), nonnegative),
    **dict.fromkeys(("beta", "gamma", "noise_multiplier", "noise_std", "precision", "rate", "sigma", "std"), positive),
    **dict.fromkeys(("batch_size", "dimension", "draws", "levels", "n", "size", "steps"), count),
    **dict.fromkeys(("error", "estimate", "reference_moment", "risk", "teacher_risk", "train_risk"), unit_interval),
    **dict.fromkeys(("log_probability", "log_z"), _logarithm_of_chance),
    "delta": failure_probability,
    "held_out": _share_left_out,
}


def check(**arguments: float) -> None:
    """Refuse an argument that lies outside the domain of its name."""
    for name, value in arguments.items():
        _CHECKS[name](**{name: value})
