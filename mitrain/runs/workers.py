"""What a worker process needs to give the results of the process that started it."""

import io
import os
import pickle
import random
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import lru_cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import psutil
from numpy.typing import NDArray

from mitrain.notices import Notice
from mitrain.rows import is_torch
from mitrain.runs.identity import Identity, flattened, is_library, reachable

# A pickle as an array, which joblib memory-maps instead of copying it into every task.
Packed = NDArray[np.uint8]
_SECONDS_BETWEEN_LOOKS = 0.5
# torch's settings, each an attribute or a getter and its setter, with the value that a fresh process has.
# Setting one may change those below it.
_TORCH_SETTINGS = {
    "get_default_dtype set_default_dtype": "torch.float32",
    "get_default_device set_default_device": "cpu",
    "get_deterministic_debug_mode set_deterministic_debug_mode": "0",
    "is_grad_enabled set_grad_enabled": "True",
    "get_float32_matmul_precision set_float32_matmul_precision": "highest",
    **{f"backends.{name}": "True" for name in ("cudnn.enabled", "cudnn.allow_tf32", "mkldnn.enabled")},
    **{f"backends.{name}": "False" for name in ("cudnn.benchmark", "cudnn.deterministic", "mkldnn.deterministic")},
    **{f"backends.{part}fp32_precision": "none" for part in ("", "cudnn.", "cuda.matmul.")},
    **{f"backends.mkldnn.{part}.fp32_precision": "none" for part in ("matmul", "conv", "rnn")},
    **{f"backends.cudnn.{part}.fp32_precision": "tf32" for part in ("conv", "rnn")},
    **{
        f"backends.cuda.{kernel}_sdp_enabled backends.cuda.enable_{kernel}_sdp": "True"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# Every run seeds these, and a copy would escape that. Bound methods and scipy's distributions refer to them.
_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_GENERATORS = np.random.Generator | np.random.RandomState | np.random.BitGenerator | np.random.SeedSequence
_CACHED = type(lru_cache(abs))


class ProcessSettings:
    """This process's settings that change what a learner does. Only `local` workers get its folder and environment."""

    def __init__(self, *, local: bool) -> None:
        self.errors: Any = np.geterr()
        self.sklearn = _changed_configuration(sklearn) if (sklearn := sys.modules.get("sklearn")) else None
        torch = _torch_settings() if sys.modules.get("torch") else {}
        self.torch = torch if any(str(value) != _TORCH_SETTINGS[name] for name, value in torch.items()) else None
        self.folder = os.getcwd() if local else None
        self.environment = dict(os.environ) if local else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Workers are kept from one audit to the next, so all is put back afterwards."""
        with np.errstate(**self.errors), ExitStack() as stack:
            if self.folder is not None:
                stack.callback(_set_environment, dict(os.environ))
                _set_environment(self.environment)
                stack.enter_context(chdir(self.folder))
            if self.sklearn is not None:
                stack.enter_context(resolve_name("sklearn.config_context")(**self.sklearn))
            if self.torch is not None:
                stack.callback(_set_torch, _torch_settings())
                _set_torch(self.torch)
            yield


def _torch_settings(names: Iterable[str] = _TORCH_SETTINGS) -> dict[str, Any]:
    found = {}
    for name in names:
        # An older torch lacks some. A newer one refuses to tell its older settings once `fp32_precision` is set.
        with suppress(AttributeError, RuntimeError):
            value = resolve_name(f"torch:{name.split()[0]}")
            found[name] = value() if callable(value) else value
    return found


def _set_torch(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        # A setting that is left alone goes on inheriting from the more general one.
        if _torch_settings([name]) == {name: value}:
            continue
        if " " in name:
            resolve_name(f"torch:{name.split()[1]}")(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(resolve_name(f"torch:{owner}"), attribute, value)


def _changed_configuration(sklearn: ModuleType) -> dict[str, Any] | None:
    """Return scikit-learn's configuration, or None if it equals the defaults, which a new thread has."""
    with ThreadPoolExecutor(1) as fresh:
        own: dict[str, Any] = sklearn.get_config()
        return None if own == fresh.submit(sklearn.get_config).result() else own


def _set_environment(wanted: Mapping[str, str]) -> None:
    """Leave alone only the variables through which joblib limits each worker's threads."""
    for name in os.environ.keys() - wanted.keys():
        if not name.endswith("_THREADS"):
            del os.environ[name]
    os.environ.update({name: text for name, text in wanted.items() if not name.endswith("_THREADS")})


def end_with(parent: int) -> None:
    """Start each worker with this. A parent that is killed cannot stop its workers itself."""

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class OwnGenerators:
    """The generators that users' code holds in a worker. Other workers hold copies, which would give the same draws."""

    def __init__(self, code: Mapping[str, Any], sent: list[Any]) -> None:
        self._code, self._searches = code, 0
        self._first_states: dict[int, tuple[str, Any, bytes]] = {}
        self._search(sent)

    def used(self) -> str | None:
        """The path of one that has been drawn from."""
        # The first runs may create a generator, or import a module that has one.
        if self._searches == 1:
            self._search()
        return next((path for path, own, first in self._first_states.values() if _state(own) != first), None)

    def _search(self, sent: Iterable[Any] = ()) -> None:
        self._searches += 1
        found = [item for name, value in self._code.items() for item in reachable(value, name).items()]
        found += [(f"{own.__name__}.{name}", value) for own in _own_modules() for name, value in vars(own).items()]
        found += [(f"a generator that the learner or the data holds ({at + 1})", own) for at, own in enumerate(sent)]
        for path, value in found:
            if _is_own_generator(value):
                self._first_states.setdefault(id(value), (path, value, _state(value)))


def _is_own_generator(value: Any) -> bool:
    if id(value) in _Pickler.generators or isinstance(value, random.SystemRandom):
        return False
    return isinstance(value, _GENERATORS | random.Random) or is_torch(value, "Generator")


def _state(generator: Any) -> bytes:
    if is_torch(generator, "Generator"):
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def _own_modules() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get("__name__") == name
        if str(vars(module).get("__file__")).endswith(".py") and not is_library(module)
    ]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    generators: ClassVar = {id(resolve_name(name)): name for name in _GLOBAL_GENERATORS}

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.own_generators: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_own_generator(value):
            self.own_generators.append(value)
        if name := self.generators.get(id(value)):
            return resolve_name, (name,)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, _CACHED) and not is_library(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        # A ufunc may not know its module. Pickle takes the first that holds it, which can be the user's script.
        if isinstance(value, np.ufunc):
            own = value.__name__
            for name, module in list(sys.modules.items()):
                if type(module) is ModuleType and vars(module).get(own) is value and is_library(module):
                    return resolve_name, (f"{name}:{own}",)
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def pickled(value: Any, code: Mapping[str, Any], *, may_import: bool) -> Packed:
    """A pickle of the value, the generators in it, and what a worker must find of `code` in modules that it imports.

    Pickle `value` with the user's modules by value, since a worker may lack them or hold a stale version.
    """

    def dumped(expected: Identity) -> Packed:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump((value, pickler.own_generators, expected))  # The list is full when its turn comes.
        return np.frombuffer(buffer.getvalue(), dtype=np.uint8)

    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for module in _own_modules() if module.__name__ not in registered]
    try:
        with ExitStack() as stack:
            for module in own:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return dumped({})
    except Exception as error:
        if not may_import:
            raise
        by_name = dumped(flattened(code))
        warnings.warn(Notice("modules_imported_by_workers", error=error), stacklevel=1)
        return by_name
