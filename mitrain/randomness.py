"""Process-wide state that a run must own for its result to depend on its seed alone."""

import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# The global generators belong to the process, so threads take turns with them.
_TURN = threading.RLock()


@contextmanager
def own_globals(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of Python, numpy, and a loaded torch or numba afterwards. `seed` seeds them all."""
    with _TURN, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            stack.enter_context(torch.random.fork_rng(devices=devices))
        for helper, state in _numba_generators():
            stack.callback(helper.rnd_set_state, state, helper.rnd_get_state(state))
        if seed is not None:
            seed_globals(seed)
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """For extra calls of a model. What they warn of, or draw from the global generators, must not reach its record."""
    with own_globals(), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        # torch and numpy share a generator algorithm, and equal seeds would give them the same stream.
        torch.default_generator.manual_seed(seed ^ 0x5BD1E995)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
    for place, (helper, state) in enumerate(_numba_generators()):
        helper.rnd_seed(state, seed ^ (0x1B873593 + place))


def _numba_generators() -> list[tuple[Any, int]]:
    """Compiled code has its own `numpy.random` and `random`. The public way to seed them would need a compilation."""
    helper = sys.modules.get("numba._helperlib")
    getters = [getattr(helper, f"rnd_get_{name}_state_ptr", None) for name in ("np", "py")]
    return [(helper, getter()) for getter in getters if getter]


def unseeded_libraries() -> tuple[bool, bool]:
    """Whether torch, and its CUDA side, are yet to load. A run that loads one has drawn from it unseeded."""
    torch = sys.modules.get("torch")
    return torch is None, torch is None or not torch.cuda.is_initialized()


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep numerical libraries to one thread: workers then share no cores, and sums keep one order everywhere."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(_controller(len(sys.modules)).limit(limits=1))
        yield


@lru_cache(maxsize=1)
def _controller(module_count: int) -> Any:
    """Finding the loaded libraries takes milliseconds, and only an import can change them."""
    return ThreadpoolController()
