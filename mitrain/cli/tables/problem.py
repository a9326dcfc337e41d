"""Turns a typed table and a model's name into the arguments of an audit."""

from __future__ import annotations

import ast
import pkgutil
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mitrain.cli.options import Roles
from mitrain.cli.tables.cells import column_named
from mitrain.cli.tables.columns import MISSING_WORDS, MOST_CATEGORIES, TypedTable, one_spelling
from mitrain.data.adapters import Estimator
from mitrain.data.copies import copied_rows, relatives
from mitrain.data.learner import Trained
from mitrain.data.losses import RESIDUAL_LOSSES, Loss
from mitrain.data.named_losses import MOST_NUMBERED_CLASSES
from mitrain.data.sources import Table
from mitrain.errors import InputError, listed
from mitrain.notices import Notice

# A short name's classifier and regressor, under sklearn.
MODELS = {
    "linear": ("linear_model.LogisticRegression", "linear_model.LinearRegression"),
    "logistic": ("linear_model.LogisticRegression", None),
    "ridge": ("linear_model.RidgeClassifier", "linear_model.Ridge"),
    "lasso": (None, "linear_model.Lasso"),
    "sgd": ("linear_model.SGDClassifier", "linear_model.SGDRegressor"),
    "svm": ("svm.SVC", "svm.SVR"),
    "knn": ("neighbors.KNeighborsClassifier", "neighbors.KNeighborsRegressor"),
    "naive-bayes": ("naive_bayes.GaussianNB", None),
    "tree": ("tree.DecisionTreeClassifier", "tree.DecisionTreeRegressor"),
    "random-forest": ("ensemble.RandomForestClassifier", "ensemble.RandomForestRegressor"),
    "extra-trees": ("ensemble.ExtraTreesClassifier", "ensemble.ExtraTreesRegressor"),
    "gradient-boosting": ("ensemble.HistGradientBoostingClassifier", "ensemble.HistGradientBoostingRegressor"),
    "mlp": ("neural_network.MLPClassifier", "neural_network.MLPRegressor"),
    "dummy": ("dummy.DummyClassifier", "dummy.DummyRegressor"),
}
_ALIASES = {"logistic-regression": "logistic", "linear-regression": "linear", "decision-tree": "tree"}
# Words kept from a column of free text: few enough for models that need a dense table.
MOST_WORDS = 500
_FEWEST_IDS, _DISTINCT_SHARE = 20, 0.9


def model_classes(name: str) -> tuple[Any, Any]:
    """The classifier and the regressor that a name stands for; None for the one that it cannot be."""
    short = name.strip().lower().replace("_", "-")
    if paths := MODELS.get(_ALIASES.get(short, short)):
        classifier, regressor = (path and pkgutil.resolve_name(f"sklearn.{path}") for path in paths)
        return classifier, regressor
    try:
        kind = pkgutil.resolve_name(name) if "." in name or ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(Notice("model_not_imported", name=name, error=error)) from error
    if not (isinstance(kind, type) and hasattr(kind, "fit") and hasattr(kind, "get_params")):
        raise InputError(Notice("not_an_estimator", name=name, choices=", ".join(MODELS)))
    mixins = {base.__name__ for base in kind.__mro__}
    return None if "RegressorMixin" in mixins else kind, None if "ClassifierMixin" in mixins else kind


def built(kind: Any, settings: Sequence[str]) -> Any:
    """An estimator from `name=value` settings. A value is a Python literal or a bare word, and is never run."""
    values = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        try:
            values[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            if not equals or not text.replace("-", "_").isidentifier():
                raise InputError(Notice("bad_param", setting=setting)) from None
            values[name] = {"true": True, "false": False, "none": None}.get(text.lower(), text)
    try:
        return kind(**values)
    except TypeError as error:
        raise InputError(Notice("unknown_param", model=kind.__name__, error=error)) from error


class TableLearner:
    """A model behind the preparation of its columns, all of which is fitted on each run's own rows.

    The columns are numbers, then categories, then free text. The steps and their names are part of a store's identity.
    """

    # The command also finds the copies that differ by an id, and warns before any training.
    warns_of_copies = True

    def __init__(self, model: Any, *, n_numbers: int, n_texts: int, n_free: int = 0, classify: bool) -> None:
        numbers = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler())
        texts = OneHotEncoder(handle_unknown="ignore", max_categories=MOST_CATEGORIES, sparse_output=False)
        columns = make_column_transformer((numbers, slice(0, n_numbers)), (texts, slice(n_numbers, None)))
        prepare = numbers if not n_texts else texts if not n_numbers else columns
        if n_free:
            end = n_numbers + n_texts
            # An empty cell counts as a word, so that a sample of empty cells still has a vocabulary.
            words = TfidfVectorizer(max_features=MOST_WORDS, token_pattern=r"\w+|^\W*$")
            free = [(words, at) for at in range(end, end + n_free)]
            prepare = make_column_transformer((prepare, list(range(end))), *free, sparse_threshold=0)
        self.fit = Estimator(Pipeline([("prepare", prepare), ("model", clone(model))]))
        self.loss = "zero_one" if classify else "squared"
        self._name = " ".join(repr(model).split())
        self.say((), ())

    def say(self, notes: Sequence[Notice], warnings: Sequence[Notice]) -> None:
        self._notes, self._warnings = tuple(notes), tuple(warnings)

    @property
    def notes(self) -> tuple[Notice, ...]:
        return (*self._notes, *self.fit.notes)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        return self._warnings

    def __call__(self, sample: tuple[Any, Any], rng: np.random.Generator) -> Trained:
        return self.fit(sample, rng)

    def __repr__(self) -> str:
        return self._name


class TableProblem(NamedTuple):
    """`members` names each row's group, and `places` leads from a row back to the file."""

    learner: TableLearner
    data: tuple[NDArray[Any], NDArray[Any]]
    groups: Any
    members: NDArray[Any] | None
    places: dict[str, NDArray[Any]]


def make_problem(table: TypedTable, roles: Roles, loss: str | None, model: str, *settings: str) -> TableProblem:
    frame, ungrouped = table.frame, roles.ungrouped
    target = column_named(roles.target, frame.columns)
    groups, ids = (name and column_named(name, frame.columns) for name in (roles.groups, roles.ids))
    if target == groups:
        raise InputError(Notice("target_is_groups", target=target))
    for name, role in ((target, "target"), (groups, "group column")):
        if name:
            table.refuse_missing(name, role)
    members, respelt = one_spelling(frame[groups].to_numpy(object)) if groups else (None, {})
    features = [name for name in table.kinds if name not in (target, groups, ids)]
    if not features:
        raise InputError(f"The table has no column to predict {target!r} from. Check --drop and --sep.")
    classifier, regressor = model_classes(model)
    implied = loss and ("regression" if Loss(loss).name_or_function in RESIDUAL_LOSSES else "classification")
    classify = _classifies(table, target, roles.task or implied, can=(classifier is not None, regressor is not None))
    labels = _labels(frame[target], classify)
    numbers = [name for name in features if table.kinds[name] in ("number", "date")]
    texts, free = ([name for name in features if table.kinds[name] == kind] for kind in ("text", "free text"))
    # Numbering the categories tells a run nothing but their alphabetical order, and keeps the table one array.
    codes = [pd.factorize(frame[name], sort=True)[0] for name in texts]
    inputs = np.column_stack([frame[numbers].to_numpy(float), *codes])
    if free:
        inputs = np.column_stack([inputs, frame[free].fillna("").to_numpy(object)])
    estimator = built(classifier if classify else regressor, settings)
    learner = TableLearner(estimator, n_numbers=len(numbers), n_texts=len(texts), n_free=len(free), classify=classify)
    aim = f"classification into {len(np.unique(labels))} classes" if classify else "regression"
    doubts = [*table.warnings, *(Notice("free_text", name=name, most=MOST_WORDS) for name in free)]
    doubts += [Notice("groups_merged", name=groups, labels=listed([*map(repr, respelt)]))] if respelt else []
    keys = [name for name in features if _is_id(name, frame[name].to_numpy(), table.kinds[name])]
    doubts += [Notice("id_columns", names=listed(keys))] if keys else []
    doubts += _odd_classes(labels, target) if classify else []
    # Copies of a row may each have a running number of their own.
    compared = Table(frame[[name for name in (*features, target) if name not in keys]], members)
    # A row without an id is on its own.
    same_id = pd.factorize(np.where(frame[ids].isna(), np.arange(len(frame)), frame[ids]))[0] if ids else None
    found = None if groups or ungrouped else relatives(compared, same_id)
    doubts += copied_rows(compared) if groups or ungrouped else ()
    learner.say(_what_was_read(table, features, f"The target {target!r} makes this {aim}."), doubts)
    names = frame[ids] if ids else table.row_names
    places = {} if table.place == "position" else {"line": frame.index.to_numpy()}
    places |= {} if names is None else {"id": names.fillna("").to_numpy(str)}
    places |= {} if members is None else {"group": members.astype(str)}
    if found:
        # A group that was found goes by the position of its first row.
        return TableProblem(learner, (inputs, labels), found, found.firsts, places | {"group": np.arange(len(frame))})
    return TableProblem(learner, (inputs, labels), places.get("group", False), members, places)


def _classifies(table: TypedTable, target: str, task: str | None, *, can: tuple[bool, bool]) -> bool:
    column, is_text = table.frame[target], table.kinds[target].endswith("text")
    if task not in (None, "classification", "regression"):
        raise InputError(f"--task is {task!r}, but it must be classification or regression.")
    if column.nunique() < 2:
        raise InputError(f"The target {target!r} has the same value in every row. Choose another --target.")
    whole = is_text or bool((column == column.round()).all())
    if task is not None:
        classify = task == "classification"
    elif whole and not is_text and can[0] != can[1]:
        classify = can[0]
    else:
        classify = is_text or (whole and column.nunique() <= MOST_NUMBERED_CLASSES)
    if is_text and not classify:
        raise InputError(f"Regression needs numbers, but {target!r} holds text like {column.iloc[0]!r}. Check --task.")
    if not can[0 if classify else 1]:
        raise InputError(Notice("wrong_task", target=target, aim="classification" if classify else "regression"))
    return classify


def _labels(column: pd.Series[Any], classify: bool) -> NDArray[Any]:
    if column.dtype.kind != "f":
        return column.to_numpy(dtype=str)
    values = column.to_numpy()
    return values if not classify else values.astype(np.int64 if np.array_equal(values, values.round()) else str)


def _what_was_read(table: TypedTable, features: list[str], aim: str) -> list[Notice]:
    by_kind = pd.Series(features).groupby(np.array([table.kinds[name] for name in features]), sort=False)
    kinds = "; ".join(f"{len(names)} {kind} ({listed(names.tolist(), 8)})" for kind, names in by_kind)
    missing = int(table.frame[features].isna().to_numpy().sum())
    names = "" if table.row_names is None else " The unnamed first column names the rows, and is no feature."
    read = Notice("table_read", rows=len(table.frame), aim=aim, kinds=kinds, missing=missing, names=names)
    return [read, Notice("preprocessing", most=MOST_CATEGORIES)]


def _odd_classes(labels: NDArray[Any], target: str) -> list[Notice]:
    classes, counts = np.unique(labels.astype(str), return_counts=True)
    if np.count_nonzero(counts == 1) > max(len(classes) / 2, 5):
        return [Notice("mostly_single_classes", classes=len(classes), target=target)]
    if odd := [repr(str(name)) for name in classes if name.casefold() in {*MISSING_WORDS, "?"} - {"none"}]:
        return [Notice("odd_classes", labels=listed(odd), target=target)]
    return []


def _is_id(name: str, column: NDArray[Any], kind: str) -> bool:
    values = column[column == column]
    if kind in ("date", "free text") or (kind == "number" and (values % 1).any()):
        return False
    if len(values) < _FEWEST_IDS or len(set(values.tolist())) < _DISTINCT_SHARE * len(values):
        return False
    if kind == "text" or re.search(r"(?i:(^|[\W_])(id|index|key|no|number)$)|[a-z](Id|ID)$", name):
        return True
    return bool(np.ptp(values) < 1.5 * len(values) or (np.diff(values) >= 0).all())
