"""The types that describe a theorem, a quantity and a method of measuring it."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self

from mitrain.catalog.bibliography import SOURCES
from mitrain.errors import InputError
from mitrain.estimate import Target

# Begins the reference of a bound that none of its sources states.
DERIVED = "Derived for mitrain, building on "


@dataclass(frozen=True)
class Theorem:
    """A bound of your own, for `theorems=`. It gets an interval, a status, a place in charts and exports.

    Attributes:
        key: Its name in `report.bounds`.
        function: Takes the numbers that `uses` names, in that order, and must not fall as any estimate rises.
        uses: Keys of `report.information`, a `Quantity`'s included; `train`, the training loss; `n`; or `sigma`, the
            loss's sub-Gaussian constant. The bound is unavailable if one is unmeasured, infinite or only a lower limit.
        on: What it bounds: `expected_gap` or `expected_risk`.
        title, formula, assumes, reference: What reports show of it.
    """

    key: str
    function: Callable[..., float]
    _: KW_ONLY
    uses: Sequence[str]
    on: Literal["expected_gap", "expected_risk"] = "expected_gap"
    title: str = ""
    formula: str = ""
    assumes: Sequence[str] = ()
    reference: str = ""

    def __post_init__(self) -> None:
        for name in ("uses", "assumes"):
            texts = getattr(self, name)
            object.__setattr__(self, name, (texts,) if isinstance(texts, str) else tuple(texts))
        if not (isinstance(self.key, str) and self.key and callable(self.function) and self.uses):
            raise InputError(
                f"Theorem got {self.key!r}, {reprlib.repr(self.function)} and uses={list(self.uses)}. It takes a name, "
                "a function and what that is computed from: Theorem('mine', lambda e_cmi: ..., uses=['e_cmi'])."
            )
        if self.on not in ("expected_gap", "expected_risk"):
            raise InputError(f"on is {self.on!r}, but a theorem bounds the 'expected_gap' or the 'expected_risk'.")


@dataclass(frozen=True)
class Subject:
    """What a function's result is. `trivial` gives, from its arguments, the bound that holds without it, if any."""

    name: str
    trivial: Callable[[Mapping[str, Any]], float] = lambda _: math.inf
    unit: str = ""
    relation: str = "≤"
    solvable: bool = True


def _loss_range(arguments: Mapping[str, Any]) -> float:
    return float(2 * arguments.get("sigma", 0.5) - arguments.get("train_risk", 0.0))


GAP = Subject("gap", _loss_range)
EXPECTED_GAP = Subject("expected gap", _loss_range)
RISK = Subject("risk", lambda _: 1.0)
EXPECTED_RISK = Subject("expected risk", lambda _: 1.0)
CMI = Subject("CMI", lambda arguments: arguments["n"] * math.log(2), unit="nats", solvable=False)


def value_of(name: str, unit: str = "") -> Subject:
    return Subject(name, unit=unit, relation="=", solvable=False)


@dataclass(frozen=True)
class Entry:
    """One theorem. With a `subject` its function is a command of the calculator; with a `key` it is in reports.

    Attributes:
        function: The formula. Its docstring is the statement that the calculator and the docs show.
        sources: Keys of the bibliography.
        derived: Whether no source states it. mitrain then derived it, and the sources give only steps of the proof.
        information: What kind of information the function takes. A smaller kind would bound nothing.
        inputs: For each parameter, a key of `QUANTITIES` or `INPUTS`; `key/n` divides it by n. A report lists the
            theorem if the analysis gave every input, either as a number or as the reason why there is none.
        requires: Further keys that must be available, such as conditions that the analysis checks.
        uses: What reports say that it is computed from; by default the measured quantities among its inputs.
        design: The design that it belongs to, where none of its inputs is a quantity that says so.
        unit_loss: Whether the function is for a loss in [0, 1], so that reports rescale `train_risk` and the result.
        applied: What reports call in place of the function.
        floor: Which part of the bound is always raised to the measured gap, where the theorem makes the gap a better
            lower estimate than the input itself: its `value`, or its whole `interval`.
    """

    function: Callable[..., float]
    title: str
    sources: tuple[str, ...]
    subject: Subject | None = None
    _: KW_ONLY
    derived: bool = False
    information: str = ""
    key: str | None = None
    on: Target = "expected_gap"
    formula: str = ""
    assumes: tuple[str, ...] = ()
    inputs: Mapping[str, str] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    design: str | None = None
    unit_loss: bool = False
    applied: Callable[..., float] | None = None
    floor: Literal["value", "interval"] | None = None

    def in_reports(self, key: str, formula: str, inputs: Mapping[str, str], **fields: Any) -> Self:
        """The same theorem, as one that joins reports under this key."""
        return replace(self, key=key, formula=formula, inputs=inputs, **fields)

    def in_certificates(self, formula: str, *assumes: str) -> Self:
        return replace(self, formula=formula, assumes=(*self.assumes, *assumes))

    @property
    def needs(self) -> list[str]:
        """The keys of all its conditions and inputs."""
        return [*self.requires, *(name.removesuffix("/n") for name in self.inputs.values())]

    @property
    def command(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def statement(self) -> str:
        return "\n\n".join(" ".join(part.split()) for part in (inspect.getdoc(self.function) or "").split("\n\n"))

    @property
    def reference(self) -> str:
        cited = "; ".join(SOURCES[source].cited for source in self.sources)
        return DERIVED + cited if self.derived else cited


@dataclass(frozen=True)
class Method:
    """One way to measure a quantity. Every bound that takes its result inherits what it `assumes`."""

    description: str
    assumes: tuple[str, ...] = ()


@dataclass(frozen=True)
class QuantityEntry:
    """One kind of information.

    Attributes:
        between: What it is the information between.
        design: The design whose runs measure it.
        methods: The keys of the methods that may measure it.
        total: Whether it is of the whole sample, not of one example.
        rung: Whether it stands in the ladder of its design, in which each quantity is in theory at least the next.
        pooled: Whether it is of losses pooled over examples. A bound from it nearly restates the measured gap.
        modelled: Whether it rests on a model of W. A bound from it is never the headline.
        remedy: The code of the advice to give where it is infinite, or only known from below.
    """

    symbol: str
    between: str
    design: str
    methods: tuple[str, ...]
    _: KW_ONLY
    total: bool = False
    rung: bool = True
    pooled: bool = False
    modelled: bool = False
    remedy: str | None = None

    @property
    def per_example(self) -> str:
        return f"{self.symbol}/n" if self.total else self.symbol
