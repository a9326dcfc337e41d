"""Describes an audit well enough to tell whether stored runs belong to it."""

from __future__ import annotations

import functools
import hashlib
import inspect
import numbers
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mitrain.tasks.rows import Lazy, as_array, blocks, is_torch
from mitrain.tasks.sources import Source, Table

# A path such as "learner.C", and the text that stands for the value there.
Identity = dict[str, str]

ARRAY = "array "

_MOST_ITEMS = 50
_MOST_DEPTH = 24
_PREVIEW_ROWS = 64
# Paths that an identity has only where they are set, and what their absence means.
_UNSET = {"record": "none", "fit_params": "none", "function": "'audit'", "augmentation": "none"}
_UNSET |= {f"{owner}.{name}": "None" for owner in ("learner", "learner.learner") for name in ("transform", "collate")}


def described_data(source: Source) -> dict[str, Any]:
    table = source if isinstance(source, Table) else source.preview(_PREVIEW_ROWS)
    return {
        "data": f"{'table' if table is source else 'function'} {condensed(table.data)}",
        "groups": table.groups and condensed((table.groups.order, table.groups.sizes)),
    } | ({"augmentation": condensed(table.reading.live)} if table.reading.augments else {})


def flattened(described: Mapping[str, Any]) -> Identity:
    identity: Identity = {}
    for name, value in described.items():
        seen: dict[int, tuple[str, Any]] = {}
        identity.update(_walk(name, value, seen))
        # Outside the walk, so that no hash of an older store takes them in.
        modules = ((path, part) for path, part in seen.values() if is_torch(part, "nn", "Module"))
        identity |= {f"{path}.settings": condensed(list(map(_settings, part.modules()))) for path, part in modules}
    return identity


def reachable(value: Any, path: str = "") -> dict[str, Any]:
    """The objects that a description of this value meets, by their paths."""
    seen: dict[int, tuple[str, Any]] = {}

    def visit(path: str, value: Any, depth: int) -> None:
        if id(value) in seen or isinstance(value, numbers.Number | str | bytes) or depth > _MOST_DEPTH:
            return
        seen[id(value)] = path, value
        with suppress(Exception):  # What resists description is passed over, and does not end the audit.
            for name, part in ({} if hasattr(type(value), "__array__") else _opened(value)[1]).items():
                visit(f"{path}.{name}", part, depth + 1)

    visit(path, value, 0)
    return dict(seen.values())


def differences(stored: Identity, current: Identity) -> list[str]:
    """What differs, in words. A path on one side only is a setting of a later release, or shows in its parent."""
    stored, current = _UNSET | stored, _UNSET | current
    changed = [path for path in stored if current.get(path, stored[path]) != stored[path]]
    if "function" in changed:
        changed = ["function"]
    if {"n", "seed", "n_masks='all'"} & set(changed):
        changed = [path for path in changed if path != "random streams"]
    return [
        f"{path} (changed)"
        if "#" in stored[path] + current[path]
        else f"{path} (was {stored[path]}, now {current[path]})"
        for path in changed
    ]


def _walk(path: str, value: Any, seen: dict[int, tuple[str, Any]], depth: int = 0) -> Iterator[tuple[str, str]]:
    """`seen` keeps each object met so far alive, so that no other can take its id."""
    if id(value) in seen:
        yield path, f"same as {seen[id(value)][0]}"
        return
    text, parts = _opened(value)
    # Whether equal tuples are one object is up to the compiler.
    if parts and not isinstance(value, tuple):
        seen[id(value)] = path, value
    deeper = parts.items() if depth < _MOST_DEPTH else ()
    inner = (item for name, part in deeper for item in _walk(f"{path}.{name}", part, seen, depth + 1))
    if len(parts) > _MOST_ITEMS and isinstance(value, list | tuple | Mapping):
        items = list(inner)
        holds_arrays = any(item.startswith(ARRAY) for _, item in items)
        yield path, ARRAY * holds_arrays + _hashed(repr([text, *items]).encode())
    else:
        yield path, text if len(text) <= 80 else _hashed(text.encode())
        yield from inner


def _opened(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """A value's own text, and its parts by name."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, numbers.Number | str | bytes | range | slice | Enum | os.PathLike):
        return repr(value), {}
    if isinstance(value, Lazy):
        return _opened(_streamed(value))
    if isinstance(value, _Column):
        return ARRAY + _named(value.digest), {}
    if hasattr(type(value), "iloc"):
        columns = [as_array(column) for _, column in value.items()] if value.ndim == 2 else [as_array(value)]
        return condensed((list(map(str, getattr(value, "columns", ()))), as_array(value.index), columns)), {}
    if hasattr(type(value), "__array__"):
        array = _widened(value)
        mask = np.ma.getmaskarray(value).tobytes() if np.ma.is_masked(value) else b""
        return ARRAY + _hashed(f"{array.dtype}{array.shape}".encode() + _content(array) + mask), {}
    if sparse.issparse(value):
        matrix = value.tocsr().sorted_indices()
        return condensed((matrix.shape, matrix.indptr, matrix.indices, matrix.data)), {}
    if isinstance(value, list | tuple | deque):
        return f"{len(value)} items", dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return condensed(sorted(map(condensed, value))), {}
    if isinstance(value, Mapping):
        parts = {key if isinstance(key, str) else _opened(key)[0]: part for key, part in value.items()}
        return f"keys {sorted(parts)}", parts
    if isinstance(value, functools.partial):
        return "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return "method", {"func": value.__func__, "self": value.__self__}
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, ModuleType | np.ufunc) or inspect.isbuiltin(value):
        return str(value.__name__), {}
    return _instance(value)


class _Column:
    """A column of lazy data. If it is an array, it gets the text that it would have in memory."""

    def __init__(self, first: Any, rows: int) -> None:
        array = None if isinstance(first, list) else _widened(first)
        self.digest = hashlib.sha256(b"" if array is None else f"{array.dtype}{(rows, *array.shape[1:])}".encode())

    def add(self, block: Any) -> None:
        self.digest.update(condensed(block).encode() if isinstance(block, list) else _content(_widened(block)))


def _streamed(data: Lazy) -> Any:
    """A dataset may fit in memory on one day and not on the next, and its store must resume on both."""

    def each(function: Callable[..., Any], part: Any, *more: Any) -> Any:
        if isinstance(part, dict):
            return {name: each(function, part[name], *(other[name] for other in more)) for name in part}
        if isinstance(part, tuple):
            return tuple(each(function, *own) for own in zip(part, *more, strict=True))
        return function(part, *more)

    columns = None
    for block in blocks(data, _PREVIEW_ROWS):
        columns = columns or each(lambda first: _Column(first, len(data)), block)
        each(_Column.add, columns, block)
    return columns


def _widened(value: Any) -> NDArray[Any]:
    narrow = is_torch(value, "Tensor") and value.is_floating_point() and value.itemsize < 4
    return as_array(value.float() if narrow else value)


def _content(array: NDArray[Any]) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    items = array.reshape(-1).tolist()
    return (repr(items) if set(map(type, items)) <= {str, int, float, bool, type(None)} else condensed(items)).encode()


def _function(function: FunctionType) -> tuple[str, Mapping[str, Any]]:
    parts: dict[str, Any] = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            parts[name] = cell.cell_contents
    if is_library(function):
        del parts["defaults"], parts["keyword defaults"]
        return function.__qualname__, parts
    codes = list(_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    for name in (name for name in names if name in function.__globals__):
        parts[name] = used = function.__globals__[name]
        if isinstance(used, ModuleType) and not is_library(used):
            parts |= {f"{name}.{inner}": vars(used)[inner] for inner in names if inner in vars(used)}
    constants = [[item for item in code.co_consts if not isinstance(item, CodeType)] for code in codes]
    return f"code {condensed(([(code.co_code, code.co_names) for code in codes], constants))}", parts


def _class(kind: type) -> tuple[str, Mapping[str, Any]]:
    members = {
        name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        for base in reversed(kind.__mro__)
        if not is_library(base)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType | property | staticmethod | classmethod) or not name.startswith("_")
    }
    return kind.__name__, members


def _instance(value: Any) -> tuple[str, Mapping[str, Any]]:
    kind = type(value)
    if is_torch(value, "nn", "Module"):
        return " ".join(repr(value).split()), {"class": kind, "state": dict(value.state_dict())}
    if kind.__module__.startswith("numba."):
        # What it has compiled so far is no part of what it computes.
        function = getattr(getattr(value, "_dispatcher", value), "py_func", None)
        return kind.__name__, {"py_func": function}
    state = dict(getattr(value, "__dict__", {}))
    state |= {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
    if not is_library(kind):
        return kind.__name__, {"class": kind, "state": state}
    if kind.__module__.split(".")[0] in (
        "logging",
        "threading",
        "multiprocessing",
        "_io",
        "_thread",
        "itertools",
        "rich",
        "tqdm",
    ):
        return kind.__name__, {}
    public = {name: part for name, part in state.items() if not name.startswith("_") or name == "__wrapped__"}
    public.pop("deprecation_warnings", None)  # A tokenizer notes here that it has padded something.
    if kind.__name__.endswith("Namespace"):
        return kind.__name__, {"state": public}
    # A date, a pattern or a scorer has no public attributes, but shows what it is.
    return kind.__name__ if public or " at 0x" in repr(value) else repr(value), public


def _settings(layer: Any) -> tuple[Any, ...]:
    """What a layer's repr and state leave out: which weights are trained, and numbers such as an adapter's scale."""
    trained = [weight.requires_grad for weight in layer.parameters()]
    own = {name: part for name, part in vars(layer).items() if not name.startswith("_") and name != "training"}
    plain = {name: part for name, part in own.items() if _is_plain(part)}
    return trained, plain, set(trained) == {False} and layer.training


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, numbers.Number | str | None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def is_library(thing: Any) -> bool:
    """Whether code comes from Python, mitrain or an installed package, and is so known by its name alone."""
    name = thing.__name__ if isinstance(thing, ModuleType) else str(getattr(thing, "__module__", ""))
    if name.split(".")[0] in (*sys.stdlib_module_names, "mitrain"):
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and (file.startswith(sysconfig.get_path("purelib")) or "-packages" in file)


def condensed(value: Any) -> str:
    return _hashed(repr(list(_walk("", value, {}))).encode())


def _hashed(content: bytes) -> str:
    return _named(hashlib.sha256(content))


def _named(digest: Any) -> str:
    return f"#{digest.hexdigest()[:32]}"
