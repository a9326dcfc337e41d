"""A folder that keeps each run as it finishes, and the files that plans share. docs/long-audits.md gives the format."""

import errno
import io
import json
import os
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout
from numpy.typing import NDArray

from mitrain.data.losses import LossFacts
from mitrain.designs.design import Arrays, Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.errors import InputError, StoreError, listed
from mitrain.files import UNFINISHED, read_npz, write_atomically
from mitrain.notices import Notice
from mitrain.redaction import without_secrets
from mitrain.runs.collecting import Header, collect_finished
from mitrain.runs.identity import CODE, Identity
from mitrain.runs.migrations import FORMAT, digest, digests, migrated
from mitrain.runs.runs import Runs, Setup

EXAMPLES = "examples.npz"


class DamagedFileError(StoreError):
    """A file is not what its name says."""


@contextmanager
def writable(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(Notice("cannot_write", directory=directory, cause=error.strerror or error)) from error


def write_arrays(path: Path, arrays: Arrays, *, durable: bool = False) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_atomically(path, buffer.getvalue(), durable=durable)


def read_arrays(path: Path) -> Arrays:
    try:
        return read_npz(path)
    except InputError as error:
        raise DamagedFileError(str(error)) from error


def write_manifest(path: Path, setup: Setup, layout: Layout, **more: Any) -> None:
    notices = {name: [notice.stored() for notice in getattr(setup, name)] for name in ("notes", "warnings")}
    manifest = {"format": FORMAT, "layout": layout.to_dict(), "setup": asdict(setup) | notices} | more
    write_atomically(path, json.dumps(manifest, indent=1, default=_plain).encode())


def write_examples(directory: Path, header: Header) -> None:
    named = {"index": header.index, "labels": header.labels, "groups": header.groups}
    known = {name: array for name, array in named.items() if array is not None}
    write_arrays(directory / EXAMPLES, known, durable=True)


def read_manifest(path: Path) -> tuple[Setup, Layout, dict[str, Any]]:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise StoreError(
                f"{path.parent} has format {manifest['format']}, and this mitrain reads formats up to {FORMAT}. "
                "Upgrade mitrain to open it."
            )
        manifest = migrated(manifest, path.parent)
        setup, loss = manifest["setup"], manifest["setup"]["loss"]
        limits, psi = loss["range"] and tuple(loss["range"]), loss["psi"] and tuple(map(tuple, loss["psi"]))
        facts = LossFacts(**loss | {"range": limits, "psi": psi})
        notices = {name: tuple(map(Notice.restored, setup[name])) for name in ("notes", "warnings")}
        return Setup(**setup | notices | {"loss": facts}), Layout.from_dict(manifest["layout"]), manifest
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"{path} is damaged or was not written by mitrain ({error!r}). Restore it from a copy, or use a new folder."
        ) from error


def read_header(directory: Path, setup: Setup) -> Header:
    try:
        return Header(setup, **read_arrays(directory / EXAMPLES))
    except (DamagedFileError, FileNotFoundError):
        return Header(setup).warning(Notice("examples_file_missing", file=EXAMPLES))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise StoreError(
        f"The learner's facts hold a {type(value).__name__}, which JSON cannot store. Use numbers and text."
    )


MANIFEST = "store.json"
_LOCK = "writer.lock"
_LEASE_SECONDS = 20.0
_RUNS = "runs"


class Store:
    """A store as its manifest describes it. `function` is the public one that writes it, and `identity` has digests."""

    def __init__(self, directory: Path) -> None:
        self.setup, self.layout, manifest = read_manifest(directory / MANIFEST)
        self.function, self.token, self.identity = (manifest[key] for key in ("function", "token", "identity"))
        self.directory, self.damaged = directory, list[Run]()

    @classmethod
    def opened(cls, directory: Path) -> Self | None:
        """Return the store in this folder, if it has one."""
        return cls(directory) if (directory / MANIFEST).exists() else None

    def present(self, runs: Iterable[Run]) -> list[Run]:
        """Those of `runs` that have a file which is not known to be damaged."""
        names = {path.stem for path in (self.directory / _RUNS).glob("*.npz")}
        return [run for run in runs if str(run) in names and run not in self.damaged]

    def read(self, runs: Iterable[Run], *, to_redo: bool = True) -> dict[Run, Outcome]:
        """Those of `runs` that are stored whole."""
        outcomes, known = {}, len(self.damaged)
        for run in self.present(runs):
            try:
                outcomes[run] = self._piece(run)
            except DamagedFileError:
                self.damaged.append(run)
        if to_redo and (names := [f"{run}.npz" for run in self.damaged[known:]]):
            warnings.warn(Notice("damaged_retrained", directory=self.directory, names=listed(names)), stacklevel=2)
        return outcomes

    def write(self, run: Run, outcome: Outcome) -> None:
        arrays = {f"{place}.{name}": array for place, arrays in enumerate(outcome) for name, array in arrays.items()}
        with writable(self.directory):
            write_arrays(self.directory / _RUNS / f"{run}.npz", arrays | {"seal": self._seal(run, arrays)})

    def expect(self, layout: Layout) -> None:
        """Remember how many runs were asked for, unless an earlier call asked for all of these and more."""
        asked, known = set(layout.runs()), set(self.layout.runs())
        if not asked <= known or (asked == known and not set(layout.probes()) <= set(self.layout.probes())):
            self.layout = layout
            self.save_manifest()

    def kept_warnings(self, found: Sequence[Notice]) -> list[Notice]:
        """Save the warnings that arose in training, and return them with those of earlier calls.

        A resumed audit may train nothing, and would then miss them.
        """
        known = {warning.code for warning in self.setup.warnings}
        if new := [warning for warning in found if warning.code not in known]:
            self.setup = replace(self.setup, warnings=(*self.setup.warnings, *new))
            self.save_manifest()
        return [warning for warning in self.setup.warnings if warning.code == "first_fit_kept"]

    def forget_volatile(self, before: Identity, after: Identity) -> None:
        """Stop comparing what training itself changes, such as a counter, a log or a cache."""
        changed = {digest(path, self.token) for path, text in before.items() if after.get(path) != text}
        kept = {path: text for path, text in self.identity.items() if path not in changed}
        if kept != self.identity:
            self.identity = kept
            self.save_manifest()

    def refusal(self, different: str) -> StoreError:
        return StoreError(
            f"{self.directory} holds runs of another audit, which cannot be mixed with this one's. What differs: "
            f"{different}. Restore that, or use a new folder."
        )

    def save_manifest(self) -> None:
        own = {"function": self.function, "token": self.token, "identity": self.identity}
        with writable(self.directory):
            write_manifest(self.directory / MANIFEST, self.setup, self.layout, **own)

    def _piece(self, run: Run) -> Outcome:
        arrays = read_arrays(self.directory / _RUNS / f"{run}.npz")
        if str(arrays.pop("seal", "")) != self._seal(run, arrays).item():
            raise DamagedFileError(f"{run}.npz belongs to another run or store.")
        outcome: dict[int, Arrays] = {}
        for key, array in arrays.items():
            place, name = key.split(".", 1)
            outcome.setdefault(int(place), {})[name] = array
        return [outcome[place] for place in sorted(outcome)]

    def _seal(self, run: Run, arrays: Arrays) -> NDArray[np.str_]:
        return np.array(f"{self.token} {run} {len(arrays)}")


@contextmanager
def writing(
    path: str | os.PathLike[str], header: Header, layout: Layout, identity: Identity, function: str = "audit"
) -> Iterator[Store]:
    """Create or resume a store as its only writer."""
    directory = Path(path).expanduser()
    _refuse_other_files(directory)
    _matching(directory, header, identity, function)
    with writable(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = _locked(directory)
        except Timeout:
            raise StoreError(Notice("store_in_use", directory=directory)) from None
    try:
        yield _prepared(directory, header, layout, identity, function)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Finished runs are saved in {directory}. Repeat the same call to go on.")
        raise
    finally:
        lock.release()


def _locked(directory: Path) -> BaseFileLock:
    """Take a lock that ends with this process: the system's own, or else a lease that a thread keeps renewing."""
    lock: BaseFileLock = FileLock(directory / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        # Only by watching a lease for its whole length can one tell that a writer on another machine has died.
        lock = SoftFileLease(directory / f"{_LOCK}.lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lock


def read_store(directory: Path) -> Runs:
    store = Store(directory)
    outcomes = store.read(store.layout.in_training_order(), to_redo=False)
    damage = [Notice("damaged_runs", names=listed(store.damaged))] if store.damaged else []
    return collect_finished(read_header(directory, store.setup).warning(*damage), store.layout, outcomes)


def _prepared(directory: Path, header: Header, layout: Layout, identity: Identity, function: str) -> Store:
    if store := _matching(directory, header, identity, function):
        now = header.setup.versions
        if changed := [name for name, was in store.setup.versions.items() if now.get(name, was) != was]:
            warnings.warn(Notice("other_versions", directory=directory, libraries=", ".join(changed)), stacklevel=2)
        # The name on file may show a secret that only the learner itself gives away as one.
        renewed = {name: getattr(header.setup, name) for name in ("learner", "facts", "arguments")}
        store.setup = replace(store.setup, **renewed)
    with writable(directory):
        if store is None:
            token = uuid.uuid4().hex
            own = {"function": function, "token": token, "identity": digests(identity, token)}
            write_manifest(directory / MANIFEST, header.setup, layout, **own)
        (directory / _RUNS).mkdir(exist_ok=True)
        write_examples(directory, header)
        if drafts := sorted((directory / _RUNS).glob(f"*{UNFINISHED}")):
            names = listed([draft.name.split(".")[0] for draft in drafts])
            warnings.warn(Notice("half_written", directory=directory, names=names), stacklevel=2)
        for draft in drafts:
            draft.unlink()
    return store or Store(directory)


def _matching(directory: Path, header: Header, identity: Identity, function: str) -> Store | None:
    """Refuse a store with other settings. A path on one side only is a later release's, or shows in its parent."""
    if (store := Store.opened(directory)) is None:
        return None
    if store.function != function:
        raise store.refusal(f"it was written by {store.function}, and this is {function}")
    # Bytecode differs between Python's minor versions.
    if len({setup.versions.get("python", "").rpartition(".")[0] for setup in (store.setup, header.setup)}) > 1:
        identity = {path: text for path, text in identity.items() if not text.startswith(CODE)}
    current = zip(identity, digests(identity, store.token).items(), strict=True)
    changed = [path for path, (key, value) in current if store.identity.get(key, value) != value]
    if {"n", "seed", "n_masks='all'"} & set(changed):
        changed = [path for path in changed if path != "random streams"]
    if changed:
        raise store.refusal(listed([without_secrets(path) for path in changed], most=6))
    return store


def _refuse_other_files(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise StoreError(f"{directory} is a file, but a store is a folder. Name a new or empty folder.")
    own = {path for pattern in (f"{MANIFEST}*{UNFINISHED}", f"{_LOCK}*") for path in directory.glob(pattern)}
    names = {path.name for path in set(directory.glob("*")) - own} - {".DS_Store"}
    if names and MANIFEST not in names:
        raise StoreError(
            f"{directory} holds other files ({listed(sorted(names), most=3)}) and no {MANIFEST}, so it was left alone. "
            "Name a new or empty folder."
        )
