"""Describes an audit's data and settings. It catches changes that the one run which a store trains again may miss."""

import dis
import functools
import hashlib
import inspect
import numbers
import os
import pickle
import platform
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from mitrain.data.adapters import describe
from mitrain.redaction import HIDDEN, shareable
from mitrain.rows import as_array, is_torch
from mitrain.version import __version__

# A path such as "learner.C", and the text that stands for the value there.
Identity = dict[str, str]
ARRAY, CODE = "array ", "code "
_MOST_ITEMS, _MOST_DEPTH = 50, 24
_PACKAGES = sysconfig.get_path("purelib")
# These are libraries wherever they lie, as in a build from source.
_NUMERICAL = ("numpy", "scipy", "pandas", "sklearn", "torch")
# The state of these libraries' objects is no part of what a learner computes.
_UNOPENED = ("logging", "threading", "multiprocessing", "_io", "_thread", "itertools", "rich", "tqdm", "numba")


def flattened(described: Mapping[str, Any]) -> Identity:
    return dict(item for name, value in described.items() for item in _walk(name, value, {}))


def condensed(value: Any) -> str:
    return _hashed(repr(list(_walk("", value, {}))).encode())


def reachable(value: Any, path: str = "") -> dict[str, Any]:
    """The objects that a description of this value meets, by their paths."""
    seen: dict[int, tuple[str, Any]] = {}

    def visit(path: str, value: Any, depth: int) -> None:
        if id(value) not in seen and not isinstance(value, numbers.Number | str | bytes) and depth <= _MOST_DEPTH:
            seen[id(value)] = path, value
            with suppress(Exception):  # What resists description is passed over, and does not end the audit.
                for name, part in ({} if hasattr(type(value), "__array__") else _opened(value)[1]).items():
                    visit(f"{path}.{name}", part, depth + 1)

    visit(path, value, 0)
    return dict(seen.values())


def is_library(thing: Any) -> bool:
    """Whether code comes from Python, mitrain or an installed package, and is so known by its name alone."""
    name = thing.__name__ if isinstance(thing, ModuleType) else str(getattr(thing, "__module__", ""))
    if name.split(".")[0] in (*sys.stdlib_module_names, "mitrain"):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return name != "__main__" and isinstance(file, str) and _is_installed(name, file)


@functools.cache
def _is_installed(module: str, file: str) -> bool:
    """An editable install is the user's own code, and `pip install --target` or a link to a package is not."""
    package, real = module.split(".")[0], os.path.realpath(file)
    if package in _NUMERICAL or file.startswith(_PACKAGES) or re.search("(site|dist)-packages", file + real):
        return True
    folders = [folder.parent for folder in (Path(file), *Path(file).parents) if folder.stem == package]
    return any(package in _installed_in(folder) for folder in folders)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level names among the files that an installer recorded in this folder."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {name for text in records for name in re.findall(r"^(\w+)(?:/|\.py,)", text, re.MULTILINE)}


def _walk(path: str, value: Any, seen: dict[int, tuple[str, Any]], depth: int = 0) -> Iterator[tuple[str, str]]:
    """`seen` keeps each object met so far alive, so that no other can take its id."""
    text, parts = (f"same as {seen[id(value)][0]}", {}) if id(value) in seen else _opened(value)
    if parts and not isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
        seen[id(value)] = path, value
    deeper = parts.items() if depth < _MOST_DEPTH else ()
    inner = [item for name, part in deeper for item in _walk(f"{path}.{name}", part, seen, depth + 1)]
    if len(parts) > _MOST_ITEMS and isinstance(value, list | tuple | Mapping):
        yield path, ARRAY * any(item.startswith(ARRAY) for _, item in inner) + _hashed(repr([text, *inner]).encode())
    else:
        yield path, text if len(text) <= 80 or text.startswith("same as ") else _hashed(text.encode())
        yield from inner


def _opened(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """A value's own text, and its parts by name."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, numbers.Number | str | bytes | range | slice | Enum | os.PathLike):
        return repr(value), {}
    if hasattr(type(value), "iloc"):
        columns = [as_array(column) for _, column in value.items()] if value.ndim == 2 else [as_array(value)]
        return condensed((list(map(str, getattr(value, "columns", ()))), as_array(value.index), columns)), {}
    if hasattr(type(value), "__array__"):
        return ARRAY + _hashed(_content(value)), {}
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
    if isinstance(value, ModuleType | np.ufunc) or inspect.isbuiltin(value):
        return str(value.__name__), {}
    return _function(value) if isinstance(value, FunctionType) else _object(value)


def _content(value: Any) -> bytes:
    narrow = is_torch(value, "Tensor") and value.is_floating_point() and value.itemsize < 4
    array = as_array(value.float() if narrow else value)
    items = array.reshape(-1).tolist() if array.dtype.kind == "O" else []
    plain = set(map(type, items)) <= {str, int, float, bool, type(None)}
    body = (repr(items) if plain else condensed(items)).encode() if array.dtype.kind == "O" else array.tobytes()
    mask = np.ma.getmaskarray(value).tobytes() if np.ma.is_masked(value) else b""
    return f"{array.dtype}{array.shape}".encode() + body + mask


def _function(function: FunctionType) -> tuple[str, Mapping[str, Any]]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            closure[name] = cell.cell_contents
    if is_library(function):
        return function.__qualname__, closure
    parts = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__} | closure
    codes = list(nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    for name in (name for name in names if name in function.__globals__):
        parts[name] = used = function.__globals__[name]
        if isinstance(used, ModuleType) and not is_library(used):
            parts |= {f"{name}.{inner}": vars(used)[inner] for inner in names if inner in vars(used)}
    constants = [[item for item in code.co_consts if not isinstance(item, CodeType)] for code in codes]
    return CODE + condensed(([(code.co_code, code.co_names) for code in codes], constants)), parts


def _object(value: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(value, type):
        return value.__name__, {
            name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            for base in reversed(value.__mro__)
            for name, member in ({} if is_library(base) else vars(base)).items()
            if isinstance(member, FunctionType | property | staticmethod | classmethod) or not name.startswith("_")
        }
    kind = type(value)
    if is_torch(value, "nn", "Module"):
        return " ".join(repr(value).split()), {"class": kind, "state": dict(value.state_dict())}
    if kind.__module__.split(".")[0] in _UNOPENED and is_library(kind):
        return kind.__name__, {}
    state = dict(getattr(value, "__dict__", {}))
    state |= {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
    if not is_library(kind):
        return kind.__name__, {"class": kind, "state": state}
    public = {name: part for name, part in state.items() if not name.startswith("_") or name == "__wrapped__"}
    public.pop("deprecation_warnings", None)  # A tokenizer notes here that it has padded something.
    if kind.__name__.endswith("Namespace"):
        return kind.__name__, {"state": public}
    # A date, a pattern or a scorer has no public attributes, but shows what it is.
    return kind.__name__ if public or " at 0x" in repr(value) else repr(value), public


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _hashed(content: bytes) -> str:
    return f"#{hashlib.sha256(content).hexdigest()[:32]}"


def learner_name(learner: Any) -> str:
    """A name for reports. It shows no text that objects of the user's own classes hold, since any may be a secret."""
    name = describe(learner)
    objects = (part for part in reachable(learner).values() if not is_library(type(part)))
    own = [vars(part) for part in objects if hasattr(part, "__dict__")]
    holders = [part for part in reachable(own).values() if isinstance(part, dict | list | tuple)]
    items = (item for part in holders for item in (part.values() if isinstance(part, dict) else part))
    shown = {item for item in items if isinstance(item, str) and item and item in name}
    for text in sorted(shown, key=len, reverse=True):
        # A word that is followed by ( or = names a class or a setting.
        name = re.sub(rf"""(?<!\w)(['"]?){re.escape(text)}\1(?![\w(=])""", HIDDEN, name)
    return shareable(name)


# The ending of the path of a model's state, and that of the state of an estimator that is yet to be fitted.
FIT, UNFITTED = "'s fit", ", unfitted"


def model_states(described: Mapping[str, Any]) -> Identity:
    """Return a hash of each reachable model's pickle, by path. A booster's trees show only in its pickle."""
    states = {}
    for name, value in described.items():
        for path, part in reachable(value, name).items():
            with suppress(Exception):
                if hasattr(type(part), "predict"):
                    states[path + FIT] = ARRAY + hashlib.sha256(pickle.dumps(part)).hexdigest()
                    if hasattr(type(part), "get_params") and not is_fitted(part):
                        states[path + FIT] += UNFITTED
    return states


def is_fitted(part: Any) -> bool:
    if type(part).__name__ in ("FrozenEstimator", "Booster"):
        return True
    if not hasattr(type(part), "get_params"):
        return False
    from sklearn.base import clone

    with suppress(Exception):
        if hasattr(part, "is_fitted"):  # CatBoost's
            return bool(part.is_fitted())
        return any(name.endswith("_") or name == "_Booster" for name in vars(part).keys() - vars(clone(part)).keys())
    return False


def library_versions(*code: Any) -> dict[str, str]:
    """The versions of the numerical libraries, and of every installed package that `code` uses directly."""
    names: set[str] = {name for name in ("numpy", "scipy", "sklearn", "torch") if name in sys.modules}
    for part in reachable(code).values():
        kinds = (part if isinstance(part, type) else type(part)).__mro__
        names |= {str(kind.__module__) for kind in kinds}
        if isinstance(part, ModuleType):
            names.add(part.__name__)
        elif isinstance(part, FunctionType) and is_library(part):
            names.add(str(part.__module__))
        elif isinstance(part, FunctionType):
            steps = (step for inner in nested(part.__code__) for step in dis.get_instructions(inner))
            names |= {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    versions = {"mitrain": __version__, "python": platform.python_version()}
    for name in sorted({name.split(".")[0] for name in names} - {*sys.stdlib_module_names, "mitrain", "__main__"}):
        with suppress(metadata.PackageNotFoundError, ValueError):
            versions[name] = str(getattr(sys.modules.get(name), "__version__", None) or metadata.version(name))
    return versions
