"""Warnings, notes and reasons as data: a stable code with fields, worded from the templates in messages.toml."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np


class Notice(str):
    """A message that is a `str`, worded for Python. Programs test its `code` and read its `fields`, not its text."""

    code: str
    fields: dict[str, Any]

    def __new__(cls, code: str, /, **fields: Any) -> Notice:
        fields = {name: _plain(value) for name, value in fields.items()}
        notice = super().__new__(cls, Interface().fill(code, fields))
        notice.code, notice.fields = code, fields
        return notice

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.code,), self.fields

    def stored(self) -> str:
        """Return the JSON that a store keeps. It has the text too, in case a later release drops the code."""
        return json.dumps({"code": self.code, "fields": self.fields, "text": self})

    @classmethod
    def restored(cls, stored: str) -> Notice:
        """Return the notice that `stored()` wrote, or any other text as it is."""
        try:
            parts = json.loads(stored)
            stored = parts["text"]
            return cls(parts["code"], **parts["fields"])
        except (ValueError, LookupError, TypeError):
            return cls("text", text=stored)


def _plain(value: Any) -> Any:
    """Fields hold only what JSON can, so that a store or a worker can pass a notice on."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else str(value)


def as_notices(texts: Iterable[str]) -> tuple[Notice, ...]:
    """A user's own learner may bring plain sentences."""
    return tuple(text if isinstance(text, Notice) else Notice("text", text=text) for text in texts)


def joined(*parts: str) -> Notice:
    """Return the non-empty parts as one paragraph, in which an interface can still reword each notice."""
    return Notice("text", text=parts)


@dataclass(frozen=True)
class Interface:
    """How one way of using mitrain words notices. The default is Python's.

    Attributes:
        sections: The sections of messages.toml whose templates take the place of Python's, in order of preference.
        flags: The arguments that the user sets by a flag, such as `masks` for `n_masks`.
    """

    sections: tuple[str, ...] = ()
    flags: Collection[str] = ()

    def word(self, text: str) -> str:
        """Return a notice in this interface's words, and any other text unchanged."""
        return self.fill(text.code, text.fields) if isinstance(text, Notice) else text

    def fill(self, code: str, fields: Mapping[str, Any]) -> str:
        section = next((name for name in self.sections if code in templates()[name]), "python")
        values = {name: self._field(value) for name, value in fields.items()}
        if "argument" in values:
            values["argument"] = _Argument(values["argument"], self.flags)
        template = templates()[section][code]
        arguments = {name: _Argument(name, self.flags) for name in re.findall(r"{arg\.(\w+)", template)}
        phrases = {name: self.fill(name, fields) for name in re.findall(r"{say\.(\w+)", template)}
        return template.format(arg=SimpleNamespace(**arguments), say=SimpleNamespace(**phrases), **values).strip()

    def _field(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return " ".join(filter(None, map(self.word, value)))
        return self.word(value)


@cache
def templates() -> dict[str, dict[str, str]]:
    return tomllib.loads(resources.files("mitrain").joinpath("messages.toml").read_text("utf-8"))


@dataclass(frozen=True)
class _Argument:
    """Formats as `n_masks` or `--masks`, and with a value as `n_masks=30` or `--masks 30`."""

    name: str
    flags: Collection[str]

    def __format__(self, value: str) -> str:
        flag = self.name.removeprefix("n_").replace("_", "-")
        if flag not in self.flags:
            return f"{self.name}={value}" if value else self.name
        return f"--no-{flag}" if value == "False" else f"--{flag} {value}".replace("'", "").rstrip(" .")


def grouped(pairs: Iterable[tuple[str, Notice]]) -> dict[Notice, list[str]]:
    """Return each distinct notice of these (name, notice) pairs, with the names that have it."""
    names: dict[Notice, list[str]] = {}
    for name, notice in pairs:
        names.setdefault(notice, []).append(name)
    return names


def message_of(raised: BaseException | str) -> str:
    """Return the message of an exception or a warning, as a `Notice` if it was raised with one."""
    first, *others = getattr(raised, "args", None) or [raised]
    return first if isinstance(first, Notice) and not others else str(raised)
