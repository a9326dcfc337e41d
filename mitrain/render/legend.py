"""Finds where a document first uses each symbol, so that it can be explained there."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from string import ascii_letters

from mitrain.catalog.symbols import IN_ANY_FORMULA
from mitrain.document import Document, Statement

Meanings = list[tuple[str, str]]


@dataclass
class Legend:
    """A reader's way through a document: it remembers what has been explained so far."""

    terms: Mapping[str, str]
    explained: set[tuple[str, str]] = field(default_factory=set)

    def new_in(self, *parts: object, terms: Mapping[str, str] | None = None) -> Meanings:
        """Return the symbols of these texts, tables or charts that were not yet explained, and those that they need."""
        found, terms = [], terms or self.terms
        for symbol in _used(" ".join(_texts(parts)), terms):
            if (meaning := (symbol, terms[symbol])) not in self.explained:
                self.explained.add(meaning)
                found += [meaning, *self.new_in(terms[symbol])]
        return found

    def new_in_theorem(self, theorem: Statement) -> Meanings:
        own = self.new_in(theorem.formula, terms={**IN_ANY_FORMULA, **self.terms, **theorem.symbols})
        return own + self.new_in(theorem.title, theorem.assumes)

    def branch(self) -> Legend:
        """Return a copy for a collapsible section, so that symbols explained there are explained again later."""
        return Legend(self.terms, set(self.explained))


def glossary(document: Document) -> Meanings:
    """For media that show the sentences and the tables, and no formulas."""
    tables = [table for table in document.tables if table.rows and not table.detail]
    return Legend(document.terms).new_in(document.verdict, document.facts, document.conclusion, tables)


def _used(text: str, terms: Mapping[str, str]) -> list[str]:
    """The longest match wins, so that e-CMI is not taken for CMI. A word may open a sentence, or be plural."""
    symbols, patterns = sorted(terms, key=len, reverse=True), []
    for symbol in symbols:
        body = f"(?i:{symbol[0]}){symbol[1:]}s?" if re.fullmatch("[a-z-]{3,}", symbol) else re.escape(symbol)
        # Greek letters are multiplied without a space, and a Latin letter after an apostrophe is grammar.
        before = r"(?<![A-Za-z'])" if symbol[0] in ascii_letters else ""
        after = r"(?![A-Za-z\u0302])" if symbol[-1] in ascii_letters else ""
        patterns.append(f"{before}({body}){after}")
    return [symbols[found.lastindex - 1] for found in re.finditer("|".join(patterns), text) if found.lastindex]


def _texts(part: object) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _texts(item)
    elif is_dataclass(part) and part.__module__ == Document.__module__:
        yield from _texts([getattr(part, each.name) for each in fields(part) if each.name != "topic"])
