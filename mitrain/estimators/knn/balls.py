"""KSG's term for each draw, from the counts in the ball that reaches its k-th neighbour."""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import numpy as np
from scipy.special import digamma
from threadpoolctl import ThreadpoolController

from mitrain.estimate import Floats
from mitrain.estimators.knn.kdtree import Indices, KDTree, shared_radii
from mitrain.estimators.knn.plane import Line, Plane

# Searches in a plane that repay starting a thread: some milliseconds' worth.
WORTH_A_THREAD = 20_000
_LENT, _LENDING = ContextVar("threads", default=0), threading.Lock()


def in_parts(work: Callable[[slice], None], count: int, *, cost: int) -> None:
    """Call `work` on slices that cover `count` items, each of which costs about `cost` searches."""
    parts = min(count, count * cost // WORTH_A_THREAD)
    if parts < 2 or (parts := min(parts, allowed_threads())) < 2:
        work(slice(None))
        return
    with ThreadPoolExecutor(parts) as pool:
        list(pool.map(work, [slice(part * count // parts, (part + 1) * count // parts) for part in range(parts)]))


def allowed_threads() -> int:
    """As many as numpy may use, so that OMP_NUM_THREADS, threadpoolctl and joblib's workers limit both."""
    return _LENT.get() or min((int(library.num_threads) for library in _blas().lib_controllers), default=1)


@contextmanager
def threads_for_searches() -> Iterator[None]:
    """Keep numpy to one thread, and let searches have the others. numpy's would spin idly after each small product."""
    with ExitStack() as stack:
        with _LENDING:  # A call from another thread then finds one thread, and has no limit to put back.
            if (count := allowed_threads()) > 1:
                stack.enter_context(_blas().limit(limits=1))
                stack.callback(_LENT.reset, _LENT.set(count))
        yield


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class Balls:
    """Around each queried draw of each example, the max-norm ball that reaches its k-th neighbour.

    Attributes:
        radii: Shape (examples, queries).
        counts: The draws strictly within each radius, the centre included, when distance is measured in (x, given), in
            (y, given) and, if there is one, in the condition alone. Shape (2 or 3, examples, queries).
    """

    def __init__(self, k: int, queries: Indices, *, size: int, examples: int, conditional: bool) -> None:
        self.k, self.queries, self.size = k, queries, size
        self.radii = np.empty((examples, len(queries)))
        self.counts = np.empty((2 + conditional, examples, len(queries)), np.int32)

    @property
    def terms(self) -> Floats:
        """ψ(k) + ψ(n_given) − ψ(n_x,given) − ψ(n_y,given).

        Kraskov, Stögbauer and Grassberger (2004), first form; with a condition, Frenzel and Pompe (2007).
        """
        x, y, *given = digamma(np.arange(self.counts.max() + 1.0)).take(self.counts)
        return np.asarray(digamma(self.k) + (given[0] if given else digamma(self.size)) - x - y)


def space(rows: Floats) -> Line | KDTree:
    """The structure that answers neighbour queries among these rows."""
    return KDTree(rows) if rows.shape[1] > 1 else Line(rows[:, 0])


def find_balls(x: Floats, ys: Floats, given: Floats, *searches: tuple[int, Indices]) -> list[Balls]:
    """The balls of each search, which is a k and the rows to query. The searches share their sorting and their trees.

    The arrays are x (N, p), ys (n, N, d) and given (N, c), where c may be 0. No two distances may tie.
    """
    size, examples = len(x), len(ys)
    found = [Balls(*search, size=size, examples=examples, conditional=bool(given.size)) for search in searches]
    # Ordering all N runs for one query costs about as much as N/1000 searches in a tree.
    if not given.size and x.shape[1] > 1 and examples > 1 + size / 1000:
        _search_shared(x, ys, found)
        return found
    first, condition = (space(np.hstack([x, given])), [space(given)]) if given.size else (space(x), [])

    def search(some: slice) -> None:
        for index in range(examples)[some]:
            second = space(np.hstack([ys[index], given]) if given.size else ys[index])
            if isinstance(first, Line) and isinstance(second, Line):
                joint: Plane | KDTree = Plane(first, second, found[0].k)
            else:
                joint = KDTree(np.hstack([x, ys[index], given]))
            sides, cost = [first, second, *condition], int(examples == 1) * (x.shape[1] + ys.shape[2])
            for balls in found:
                in_parts(functools.partial(_fill, balls, index, joint, sides), len(balls.queries), cost=cost)

    in_parts(search, examples, cost=size)
    return found


def _fill(balls: Balls, index: int, joint: Plane | KDTree, sides: list[Line | KDTree], some: slice) -> None:
    queries = balls.queries[some]
    balls.radii[index, some] = radii = joint.radii(queries, balls.k)
    for place, side in enumerate(sides):
        balls.counts[place, index, some] = side.counts(queries, radii)


def _search_shared(x: Floats, ys: Floats, found: list[Balls]) -> None:
    w, z = x.T.copy(), ys.transpose(1, 0, 2).copy()

    def fill(balls: Balls, some: slice) -> None:
        balls.radii[:, some], balls.counts[0, :, some] = shared_radii(w, z, balls.k, balls.queries[some])

    for balls in found:
        in_parts(functools.partial(fill, balls), len(balls.queries), cost=len(ys))
    for index, second in enumerate(map(space, ys)):
        for balls in found:
            balls.counts[1, index] = second.counts(balls.queries, balls.radii[index])
