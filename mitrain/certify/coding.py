"""An arithmetic code for whole numbers, and its file. It uses integers only, so every machine decodes alike.

A number is spelt as binary decisions: its bit length in unary, its remaining digits, and its sign. Within a group, the
odds of a decision are those seen so far (Krichevsky and Trofimov 1981), so no table is stored. Saved files depend on
every detail here.

Four of a file's bytes follow from the others, so the files of one length have a Kraft sum of at most 2^(−32) for each
kind and format. All files below 1 GB therefore sum to less than ½, and need no end marker.
"""

import os
from abc import ABC, abstractmethod
from binascii import crc_hqx
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from mitrain.errors import InputError
from mitrain.render.result import SUFFIXES, Result, check_destination, write_whole

_BYTES = 8
_TOP_BYTE = 8 * (_BYTES - 1)
_ALL_ONES = (1 << 8 * _BYTES) - 1
# More binary digits than the largest float has, so only a corrupt file reaches this limit.
_MOST_DIGITS = 1100
Kind = Literal["compressed module", "quantized network"]
FORMAT = 1
# No UTF-8 text starts with either, so a code is never taken for a report.
_MARKS: dict[Kind, int] = {"compressed module": 0xF5, "quantized network": 0xF6}

# Twice the count of each answer, plus 1. A key of 0 or more is a bit length, and one below 0 the digit after the first.
_Odds = defaultdict[int, list[int]]


def _even_odds() -> _Odds:
    return defaultdict(lambda: [1, 1])


class _Interval(ABC):
    """The arithmetic coder's current interval, without the leading bytes that both ends share."""

    def __init__(self) -> None:
        self.low, self.high = 0, _ALL_ONES

    def middle(self, odds: list[int]) -> int:
        return self.low + (self.high - self.low) * odds[0] // (odds[0] + odds[1])

    def narrow(self, bit: bool, middle: int, odds: list[int]) -> None:
        self.low, self.high = (middle + 1, self.high) if bit else (self.low, middle)
        odds[bit] += 2
        while (byte := self.low >> _TOP_BYTE) == self.high >> _TOP_BYTE:
            self.low, self.high = self.low << 8 & _ALL_ONES, self.high << 8 & _ALL_ONES | 255
            self.settled(byte)

    @abstractmethod
    def settled(self, byte: int) -> None: ...


class Writer(_Interval):
    def __init__(self) -> None:
        super().__init__()
        self._written = bytearray()

    def counts(self, *numbers: int) -> None:
        """Write unrelated non-negative integers, at a cost of about twice the bit length of each."""
        for number in numbers:
            self._magnitude(number, _even_odds())

    def group(self, numbers: Iterable[int]) -> None:
        """Write signed integers adaptively, at about their entropy. The reader must know how many there are."""
        odds = _even_odds()
        for number in numbers:
            self._magnitude(abs(number), odds)
            if number:
                self._put(number < 0, [1, 1])

    def digits(self, number: int, count: int) -> None:
        """The last `count` binary digits, at one bit each."""
        for place in reversed(range(count)):
            self._put(bool(number >> place & 1), [1, 1])

    def finish(self) -> bytes:
        """Return the code. One last byte is enough to fix a point in the interval, as the reader pads with zeros."""
        return bytes([*self._written, *([self.high >> _TOP_BYTE] if self.low else [])])

    def settled(self, byte: int) -> None:
        self._written.append(byte)

    def _magnitude(self, number: int, odds: _Odds) -> None:
        length = number.bit_length()
        for shorter in range(length + 1):
            self._put(shorter < length, odds[shorter])
        if length > 1:
            self._put(bool(number >> length - 2 & 1), odds[-length])
            self.digits(number, length - 2)

    def _put(self, bit: bool, odds: list[int]) -> None:
        self.narrow(bit, self.middle(odds), odds)


class BitReader(_Interval):
    """Each method undoes the writer's of the same name."""

    def __init__(self, code: bytes) -> None:
        super().__init__()
        self._rest, self._window = iter(code + bytes(_BYTES)), 0
        for _ in range(_BYTES):
            self.settled(0)

    def counts(self, count: int) -> list[int]:
        return [self._magnitude(_even_odds()) for _ in range(count)]

    def group(self, count: int) -> list[int]:
        odds = _even_odds()
        magnitudes = (self._magnitude(odds) for _ in range(count))
        return [-size if size and self._get([1, 1]) else size for size in magnitudes]

    def digits(self, count: int) -> int:
        return sum(self._get([1, 1]) << place for place in reversed(range(count)))

    def settled(self, byte: int) -> None:
        if (following := next(self._rest, None)) is None:
            raise InputError("The code ends before the numbers that it announces. Load a file that save wrote.")
        self._window = self._window << 8 & _ALL_ONES | following

    def _magnitude(self, odds: _Odds) -> int:
        length = 0
        while self._get(odds[length]):
            if (length := length + 1) > _MOST_DIGITS:
                raise InputError("The code holds a number that mitrain never writes. Load a file that save wrote.")
        if length < 2:
            return length
        return (2 + self._get(odds[-length])) << length - 2 | self.digits(length - 2)

    def _get(self, odds: list[int]) -> bool:
        bit = self._window > (middle := self.middle(odds))
        self.narrow(bit, middle, odds)
        return bit


def seal(kind: Kind, writer: Writer) -> bytes:
    content = bytes([_MARKS[kind], FORMAT]) + writer.finish()
    return content + _checksum(content)


def unseal(kind: Kind, file: bytes) -> BitReader:
    if (found := kind_of(file)) != kind:
        raise InputError(f"The file holds {f'a {found}' if found else 'no code'}, but a {kind} is needed.")
    if len(file) < 4 or file[-2:] != _checksum(file[:-2]):
        raise InputError("The file is damaged or cut short: its checksum is wrong. Copy it again, as binary.")
    if file[1] != FORMAT:
        raise InputError(f"The file has format {file[1]}, from a later release. Upgrade mitrain.")
    return BitReader(file[2:-2])


def kind_of(file: bytes) -> Kind | None:
    return next((kind for kind, mark in _MARKS.items() if file[:1] == bytes([mark])), None)


def save_code(file: bytes, report: Result, path: str | os.PathLike[str], *, rows: bool) -> Path:
    """Write the report if the path has a report's suffix, and the coded model otherwise. Return the path."""
    if (suffix := Path(path).suffix.lower()) in SUFFIXES:
        return Result.save(report, path, rows=rows)
    target = check_destination(path, (suffix,))
    write_whole(target, file)
    return target


def _checksum(content: bytes) -> bytes:
    # Little-endian, since a CRC that is appended the other way round would still pass with zeros after it.
    return crc_hqx(content, 0xFFFF).to_bytes(2, "little")
