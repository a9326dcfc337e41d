"""`mitrain bound`: one subcommand for each theorem, with the Python function's arguments as its options."""

import inspect
import json
import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import typer

from mitrain.arguments import check_size
from mitrain.catalog import SECTIONS
from mitrain.catalog.theorem import Entry, Subject
from mitrain.errors import InputError
from mitrain.estimate import finite_or_none
from mitrain.notices import Notice

LARGEST_N = 10**15
DEFAULT_DELTA = 0.05
METAVARS = {"int": "COUNT", "float": "NUMBER"}
HELP = {
    "n": "Training examples.",
    "delta": "Failure probability δ.",
    "train_risk": "Training loss Lh.",
    "kl": "KL divergence from the prior, in nats.",
    "sigma": "The loss's tail constant σ; half the range of a bounded loss.",
    "noise_std": "The noise's standard deviation s.",
    "norm": "The enforced norm B.",
    "clip": "The enforced gradient norm G.",
    "rate": "The rate λ, fixed in advance.",
    "scale": "The sub-gamma scale c.",
    "dimension": "The dimension d.",
    "excess": "R, the training loss less that of the best hypothesis; 0 is safe for an ERM.",
    "bernstein": "The Bernstein constants B,β.",
    "psi": "Coefficients of ψ(λ) = aλ² + bλ³ + …, as a,b,… A loss in [0, 1] has 0.125.",
}


def least_n(bound_at: Callable[[int], float], target: float) -> int:
    """The n at which a falling bound first reaches the target. The bound has been evaluated at the n returned."""

    def reaches(n: int) -> bool:
        try:
            return bound_at(n) <= target
        except InputError:
            return False

    # An argument that is wrong whatever n is raises here, where `reaches` would swallow it.
    limit = bound_at(LARGEST_N)
    low, high = 0, 1
    while not reaches(high):
        if high == LARGEST_N:
            raise InputError(Notice("target_out_of_reach", most=LARGEST_N, target=target, limit=limit))
        low, high = high, min(2 * high, LARGEST_N)
    return bisect_left(range(high), True, low + 1, key=reaches)


def calculate(entry: Entry, subject: Subject, arguments: dict[str, Any], target: float | None) -> dict[str, Any]:
    """The result as `--json` prints it."""
    callables = {"psi": _polynomial(arguments["psi"])} if "psi" in arguments else {}

    def evaluate(**changes: int) -> float:
        try:
            return entry.function(**arguments | callables | changes)
        except OverflowError as error:
            raise InputError(Notice("overflow")) from error

    if target is not None:
        arguments = arguments | {"n": least_n(lambda n: evaluate(n=n), target)}
    value, trivial = evaluate(), subject.trivial(arguments)
    return {
        "format": 1,
        "theorem": entry.command,
        "quantity": subject.name,
        "value": value if isinstance(value, int) else finite_or_none(value),
        "status": "ok" if value < trivial else "vacuous",
        "trivial": finite_or_none(trivial),
        "target": target,
        "arguments": json.loads(json.dumps(arguments), parse_constant=lambda _: None),
        "statement": entry.statement,
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _polynomial(coefficients: list[float]) -> Callable[[float], float]:
    if not all(0 <= coefficient < math.inf for coefficient in coefficients):
        raise InputError(Notice("psi_not_convex", coefficients=str(coefficients)))
    return lambda rate: sum(coefficient * rate**power for power, coefficient in enumerate(coefficients, 2))


def _parse(name: str, text: str, kind: str) -> Any:
    try:
        if kind not in METAVARS:
            return [float(part) for part in text.split(",")]
        number = float(text)
    except ValueError:
        code = "not_one_number" if kind in METAVARS else "not_numbers"
        raise InputError(Notice(code, flag=_flag(name), text=text)) from None
    return int(number) if kind == "int" and number.is_integer() else number


def _sentences(result: dict[str, Any], subject: Subject) -> str:
    arguments = result["arguments"]
    number = result["value"]
    value = "∞" if number is None else f"{number:,}" if isinstance(number, int) else f"{number:.6g}"
    line = f"{subject.name} {subject.relation} {value} {subject.unit}".rstrip()
    if "delta" in arguments and subject.relation != "=":
        line += f" with probability 1 − {arguments['delta']:g}"
    lines = [line] if result["target"] is None else [f"n = {arguments['n']:,} reaches the target: {line}"]
    if result["status"] == "vacuous" and result["trivial"] is None:
        lines.append("This is vacuous: an infinite bound says nothing.")
    elif result["status"] == "vacuous":
        loss = f" for a loss whose range is 2σ = {2 * arguments['sigma']:g}" if "sigma" in arguments else ""
        lines.append(f"This is vacuous: {result['trivial']:.6g} holds without any theorem{loss}.")
    return "\n".join([*lines, "", result["statement"]])


def _command(entry: Entry, subject: Subject) -> Callable[..., None]:
    parameters = inspect.signature(entry.function, eval_str=True).parameters
    kinds = {name: inspect.formatannotation(x.annotation).removesuffix(" | None") for name, x in parameters.items()}
    solvable = "n" in parameters and subject.solvable

    def command(*, as_json: bool, target: float | None = None, **texts: str | None) -> None:
        if solvable and (texts["n"] is None) == (target is None):
            raise InputError(Notice("n_or_target"))
        if target is not None:
            check_size("--target", target)
        arguments = {name: _parse(name, text, kinds[name]) for name, text in texts.items() if text is not None}
        result = calculate(entry, subject, arguments, target)
        typer.echo(json.dumps(result, indent=2, allow_nan=False) if as_json else _sentences(result, subject))

    options = {}
    for name, parameter in parameters.items():
        fallback = DEFAULT_DELTA if name == "delta" else None if name == "n" and solvable else ...
        default = fallback if parameter.default is parameter.empty else parameter.default
        text = default if default in (None, ...) else str(default).strip("()")
        meaning = f"{entry.information}, in nats." if name == "information" else HELP.get(name)
        options[name] = typer.Option(text, _flag(name), metavar=METAVARS.get(kinds[name], "A,B,…"), help=meaning)
    if solvable:
        options["target"] = typer.Option(None, metavar="NUMBER", help="Find the n that reaches this bound.")
    options["as_json"] = typer.Option(False, "--json", help="Print JSON.")
    command.__annotations__ = dict.fromkeys(options, str) | {"target": float, "as_json": bool}
    signature = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in options.items()]
    command.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    return command


_ABOUT = "Evaluate a theorem, or find the n at which it reaches a target."
bound = typer.Typer(help=_ABOUT, no_args_is_help=True, add_completion=False)
for _section, _entries in SECTIONS.items():
    for _entry in _entries:
        if _entry.subject is not None:
            _register = bound.command(_entry.command, help=_entry.statement, rich_help_panel=_section)
            _register(_command(_entry, _entry.subject))
