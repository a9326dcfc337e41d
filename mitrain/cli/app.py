"""The `mitrain` command."""

import inspect
import io
import sys
import warnings
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_type_hints

from typer import Exit, Option, Typer

from mitrain.cli.calculator import bound
from mitrain.cli.commands import audit, audit_model, compare, explore, mi, plan, report, run, vc
from mitrain.cli.demo import demo
from mitrain.cli.output import NO_PYTHON, interface, refuse_overwriting
from mitrain.document import printable
from mitrain.errors import MitrainError
from mitrain.notices import Interface, message_of
from mitrain.version import __version__

# Any report may advise more runs, whichever command shows it.
_SIZE_FLAGS = ("n", "budget", "supersamples", "masks", "resamples", "jobs")

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"mitrain {__version__}")
        raise Exit


@app.callback()
def _front(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Measure what a learning algorithm reveals about its training data, and bound its generalization gap."""


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Return the function as a command: with its groups of options spread out, and its inputs safe from its outputs."""
    hints = get_type_hints(function, include_extras=True)
    groups = {name: kind for name, kind in hints.items() if isinstance(kind, type) and is_dataclass(kind)}
    options = []
    for name, parameter in inspect.signature(function).parameters.items():
        group = groups.get(name)
        kinds = get_type_hints(group, include_extras=True) if group else hints
        spread = inspect.signature(group).parameters.values() if group else [parameter]
        options += [option.replace(annotation=kinds[option.name], kind=option.KEYWORD_ONLY) for option in spread]

    def command(**arguments: Any) -> None:
        refuse_overwriting(arguments)
        if context := arguments.get("context"):
            context.obj = dict(arguments)
        interface.set(Interface(NO_PYTHON, {*_SIZE_FLAGS, *(name.replace("_", "-") for name in arguments)}))
        made = {name: kind(**{f.name: arguments.pop(f.name) for f in fields(kind)}) for name, kind in groups.items()}
        try:
            function(**arguments, **made)
        except KeyboardInterrupt as interrupt:
            # Typer ends silently on Ctrl-C, which would hide the note on how to go on.
            _say("Interrupted.", *getattr(interrupt, "__notes__", ()))
            raise

    command.__doc__, command.__annotations__ = function.__doc__, {option.name: option.annotation for option in options}
    command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    return command


def _say(*texts: str) -> None:
    for line in "\n".join(texts).splitlines():
        print(printable(line), file=sys.stderr)


for _function in (demo, audit, audit_model, compare, run, report, plan, vc, mi, explore):
    app.command(_function.__name__.replace("_", "-"))(_command(_function))
app.add_typer(bound, name="bound")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows is cp1252, which has no ≤.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {interface.get().word(message_of(message))}")
    try:
        app()
    except MitrainError as error:
        _say(f"Error: {interface.get().word(message_of(error))}")
        sys.exit(1)
    except MemoryError:
        _say("Error: The memory ran out. Use fewer rows, columns or runs, or a machine with more memory.")
        sys.exit(1)
