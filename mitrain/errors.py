"""The exceptions that mitrain raises on purpose. Each message says what came in, why it is wrong and what to do."""

import importlib
from collections.abc import Sequence
from types import ModuleType


class MitrainError(Exception):
    """Base class of every refusal."""

    @property
    def code(self) -> str | None:
        """The stable code of the message, if it is a `Notice`."""
        return getattr(self.args[0], "code", None) if self.args else None


class InputError(MitrainError, ValueError):
    """An argument, array or file cannot be used as given."""


class RunError(MitrainError, RuntimeError):
    """A learner raised or diverged. Dropping the run would change the algorithm under audit, so the audit stops."""


class StoreError(MitrainError):
    """A store cannot be opened, resumed or written."""


class MissingExtraError(MitrainError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, *, extra: str, needed_for: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{needed_for} needs {module}, which is not installed. Install mitrain's '{extra}' extra: "
            f'in its source folder, run pip install ".[{extra}]"'
        ) from error


def listed(things: Sequence[object], most: int = 12) -> str:
    more = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + more
