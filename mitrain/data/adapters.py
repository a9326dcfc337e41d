"""Turns whatever was passed as a learner, and its fit_params, into a function `fit(sample, rng)`."""

import inspect
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.data.learner import BatchedFit, Trained
from mitrain.data.predictions import ClassScores
from mitrain.data.sources import Examples, Source, Table, refuse_lazy_frames
from mitrain.data.tasks import comes_from, ranks
from mitrain.errors import InputError, listed
from mitrain.notices import Notice
from mitrain.redaction import shareable
from mitrain.rows import copied, indexable, is_torch, nested_items, refuse_masked, row_count, storable, take

# Fit parameters of mitrain's own: the rows that a pairwise estimator got, and the keyword for a ranker's queries.
_POSITIONS, _QUERIES = "mitrain_positions", "mitrain_queries"
_OTHER_THREADS = ("nthread", "nthreads", "num_thread", "num_threads")
# Names for a seed besides random_state. All but the first two are LightGBM's, for its separate streams.
_OTHER_SEEDS = (
    *("seed", "random_seed", "bagging_seed", "bagging_fraction_seed", "feature_fraction_seed", "extra_seed"),
    *("data_seed", "data_random_seed", "drop_seed", "objective_seed"),
)
_LINEAR_MODULES = ("sklearn.linear_model.", "sklearn.svm.", "sklearn.discriminant_analysis")


class Estimator:
    """A scikit-learn estimator, cloned and reseeded for each run."""

    def __init__(self, estimator: Any) -> None:
        from sklearn import clone, get_config

        try:
            self.estimator = clone(estimator)
        except RuntimeError as error:
            raise InputError(
                f"{error}. Every run needs a clone. CatBoost allows one if its lists, such as cat_features, are given "
                "as tuples. Otherwise build the model in a function fit(sample, rng)."
            ) from error
        self._routing: bool = get_config()["enable_metadata_routing"]
        parameters = self.estimator.get_params(deep=True)
        self._seeded = sorted(name for name in parameters if name.split("__")[-1] == "random_state")
        self._fixed = [name for name in self._seeded if parameters[name] is not None]
        # Threads and seeds are cleared so that a store's identity ignores them. CatBoost cannot clone a None seed.
        threads = [name for name in parameters if name.split("__")[-1] == "n_jobs" and parameters[name]]
        owners = {name: parameters.get(name.rpartition("__")[0], self.estimator) for name in self._fixed}
        seeds = {name: 0 if comes_from(owner, "catboost") else None for name, owner in owners.items()}
        self.estimator.set_params(**dict.fromkeys(threads) | seeds)
        for part, name in (other_seeds := _other_seeds(self.estimator)):
            if part.get_params(deep=False).get(name) is not None:
                self._fixed.append(f"{name} of {type(part).__name__}")
            part.set_params(**{name: 0})
        self._has_other_seeds = bool(other_seeds)
        self._one_thread: dict[str, Any] = dict.fromkeys(threads, 1)
        # skorch trains a module instance in place, and a clone copies it with its weights.
        nets = [net.get_params(deep=False) for net in _estimators(estimator) if getattr(net, "initialized_", 0) is True]
        given = [value for own in nets for name, value in own.items() if name.split("__")[0] == "module"]
        self._trained_module = any(is_torch(value, "nn", "Module") for value in given)
        self._adjusted = any(_settings(part, ()) for part in _estimators(self.estimator))

    @property
    def loss(self) -> str | None:
        from sklearn.base import is_classifier, is_regressor

        if ranks(self.estimator):
            return "ranking"
        if not hasattr(self.estimator, "__sklearn_tags__"):
            return None
        return "zero_one" if is_classifier(self.estimator) else "squared" if is_regressor(self.estimator) else None

    @property
    def notes(self) -> tuple[Notice, ...]:
        return (Notice("seed_overridden", names=", ".join(self._fixed)),) if self._fixed else ()

    @property
    def warnings(self) -> tuple[Notice, ...]:
        return (Notice("net_already_fitted"),) if self._trained_module else ()

    def _asks_for(self, name: str) -> bool:
        """Whether some part has requested this by scikit-learn's metadata routing, as a group splitter does."""
        from sklearn import config_context
        from sklearn.utils.metadata_routing import get_routing_for_object

        with config_context(enable_metadata_routing=True), suppress(NotImplementedError):
            return bool(get_routing_for_object(self.estimator).consumes("fit", [name]))
        return False

    def told_of(self, source: Source, groups: Any, params: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the fit parameters with those that a precomputed kernel, a ranker or a group splitter needs."""
        from sklearn.utils import get_tags
        from sklearn.utils.metadata_routing import get_routing_for_object

        refuse_masked(params, "fit_params")
        with suppress(AttributeError):  # Estimators outside scikit-learn may have no tags.
            if get_tags(self.estimator).input_tags.pairwise:
                matrix = source.data[0] if isinstance(source, Table) and isinstance(source.data, tuple) else None
                if len(shape := list(getattr(matrix, "shape", ()))) != 2 or shape[0] != shape[1]:
                    raise InputError(
                        "This estimator takes a precomputed kernel or distances. Pass (K, y), where K is the square "
                        "matrix between all rows of a table."
                    )
                params = {**params, _POSITIONS: np.arange(shape[0])}
        prefix, last = _final(self.estimator)
        if ranks(last):
            names = [prefix + name for name in ("qid", "group_id", "group")]
            given = [storable(params[name]) for name in names[:2] if name in params]
            if groups is None or not all(_same_partition(queries, storable(groups)) for queries in given):
                raise InputError(Notice("ranking_needs_queries"))
            keyword = names[1 if comes_from(last, "catboost") else 2]
            return {name: value for name, value in params.items() if name not in names} | {_QUERIES: keyword}
        if groups is None:
            return params
        # Routing, once on, refuses every parameter that was not requested. A search takes groups without it.
        routed = self._asks_for("groups") and (self._routing or all(map(self._asks_for, params.keys() - {_POSITIONS})))
        if not routed and get_routing_for_object(getattr(last, "cv", None)).consumes("split", ["groups"]):
            return {f"{prefix}groups": storable(groups), **params}
        return {"groups": storable(groups), **params} if self._asks_for("groups") else params

    def __call__(self, sample: Any, rng: np.random.Generator, /, **params: Any) -> Trained:
        from sklearn import clone, config_context, dummy

        inputs, *labels = sample if isinstance(sample, tuple) else (sample,)
        if len(labels) > 1 or isinstance(sample, dict):
            raise InputError(
                f"The data is a {type(sample).__name__} of {len(sample)} parts, but a scikit-learn estimator takes "
                "(X, y). Pass weights as fit_params={'sample_weight': weights}, or write a function fit(sample, rng)."
            )
        model = clone(self.estimator)
        if settings := self._one_thread | {name: int(rng.integers(2**31)) for name in self._seeded}:
            model.set_params(**settings)
        for part, name in _other_seeds(model) if self._has_other_seeds else ():
            part.set_params(**{name: int(rng.integers(2**31))})
        for part in _estimators(model) if self._adjusted else ():
            if settings := _settings(part, labels):
                part.set_params(**settings)
        if (positions := params.pop(_POSITIONS, None)) is not None:
            inputs = _columns(inputs, positions)
        if "group" in params and "qid" in getattr(inputs, "columns", ()) and comes_from(model, "xgboost"):
            inputs = inputs.assign(qid=np.repeat(np.arange(len(params["group"])), params.pop("group")))
        routed = self._routing or (bool(params) and all(map(self._asks_for, params)))
        with config_context(enable_metadata_routing=routed):
            try:
                _fit(model, inputs, labels, params)
            except Exception as error:
                on_classes = isinstance(error, ValueError) and "class" in str(error)
                if not labels or not (on_classes or "only one unique value" in str(error)):
                    raise
                # Many classifiers refuse a sample that happens to hold one class, which has one sensible prediction.
                if ((targets := storable(labels[0])) == targets[0]).all():
                    leak = "the class of a sample that held only one"
                    return Trained(dummy.DummyClassifier().fit(inputs, *labels), leak=leak)
                if (targets == targets[0]).all(axis=0).any():
                    model = _SomeConstant(model, inputs, targets, params)
                elif "Invalid classes" in str(error):
                    model = _Renumbered(model, inputs, targets, params)
                else:
                    raise
        if positions is not None:
            from sklearn import pipeline, preprocessing

            picker = preprocessing.FunctionTransformer(partial(_columns, positions=positions))
            on_all_columns = pipeline.make_pipeline(picker, model)
            return Trained(on_all_columns, leak="the training rows, whose columns of the matrix it reads")
        if not predicts_from_coefficients(model):
            return Trained(model)
        return Trained(model, weights=[model.coef_, model.intercept_], records=classes_record(model))

    def __repr__(self) -> str:
        return " ".join(repr(self.estimator).split())


class _Renumbered:
    """XGBoost takes only the labels 0, 1, 2, …, which a sample that lacks a rare class does not have."""

    def __init__(self, model: Any, inputs: Any, targets: NDArray[Any], params: dict[str, Any]) -> None:
        self.model, self.classes_ = model, np.unique(targets)
        sets = {name: own for name, own in params.items() if name.endswith("eval_set") and own}
        inputs, codes = self._coded(inputs, targets)
        _fit(model, inputs, [codes], params | {name: [self._coded(*x) for x in own] for name, own in sets.items()})

    def _coded(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        kept = np.flatnonzero(np.isin(labels := storable(labels), self.classes_))
        return take(inputs, kept), np.searchsorted(self.classes_, labels[kept])

    def predict(self, inputs: Any) -> NDArray[Any]:
        return np.asarray(self.classes_[self.model.predict(inputs)])

    def predict_proba(self, inputs: Any) -> Any:
        return self.model.predict_proba(inputs)


class _SomeConstant:
    """A model of the labels that vary in its sample. The others, such as a tag that it lacks, keep their one value."""

    def __init__(self, model: Any, inputs: Any, targets: NDArray[Any], params: dict[str, Any]) -> None:
        self.model, self.first_row, self.varies = model, targets[0], (targets != targets[0]).any(axis=0)
        self.classes_ = [np.unique(targets)] * targets.shape[1]
        if np.ndim(order := getattr(model, "order", "")):
            model.order = [int(self.varies[:tag].sum()) for tag in order if self.varies[tag]]
        _fit(model, inputs, [targets[:, self.varies]], params)

    def predict(self, inputs: Any) -> NDArray[Any]:
        found = np.tile(self.first_row, (row_count(inputs), 1))
        found[:, self.varies] = storable(self.model.predict(inputs)).reshape(len(found), -1)
        return found

    def predict_proba(self, inputs: Any) -> list[NDArray[Any]]:
        rows, classes = row_count(inputs), self.classes_[0]
        own = ClassScores.of_method(self.model, "predict_proba", inputs, np.zeros((rows, self.varies.sum())))
        found = np.tile(self.first_row[:, None] == classes, (rows, 1, 1)).astype(float)
        found[:, self.varies] = (own.table @ (own.classes[:, None] == classes)).reshape(rows, -1, len(classes))
        return list(found.swapaxes(0, 1))


def _same_partition(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=False)))


def _fit(model: Any, inputs: Any, labels: list[Any], params: dict[str, Any]) -> None:
    """Fit the model. If that fails, retry without the `class_weight` entries for classes that the sample lacks."""
    try:
        model.fit(*copied([inputs, *labels]), **copied(params, objects=False))
    except (KeyError, ValueError):
        weighted = [part for part in _estimators(model) if isinstance(getattr(part, "class_weight", None), dict)]
        present = set(storable(labels[0]).ravel().tolist()) if labels and weighted else set()
        if not (absent := {label for part in weighted for label in part.class_weight} - present):
            raise
        for part in weighted:
            part.set_params(class_weight={key: cost for key, cost in part.class_weight.items() if key in present})
        _fit(model, inputs, labels, params)
        warnings.warn(Notice("absent_class_weight", classes=listed(sorted(map(repr, absent)))), stacklevel=1)


def _estimators(value: Any) -> Iterator[Any]:
    """An estimator and all those in it that a run may train. `get_params` leaves out the candidates of a search."""
    for part in nested_items(value):
        if hasattr(type(part), "get_params") and hasattr(part, "fit") and type(part).__name__ != "FrozenEstimator":
            yield part
            yield from _estimators(part.get_params(deep=False))


def _other_seeds(model: Any) -> list[tuple[Any, str]]:
    """Each part of a model with the name of a seed of its own, other than the random_states that `get_params` lists."""
    listed_parts = {id(part) for part in (model, *model.get_params(deep=True).values())}
    found = []
    for part in _estimators(model):
        own = part.get_params(deep=False)
        names = [name for name in _OTHER_SEEDS if isinstance(own.get(name), Integral)]
        if "random_state" in own:
            # Left without a seed, scikit-learn draws from the global generator, but a booster uses a constant.
            constant = own["random_state"] is not None or not type(part).__module__.startswith("sklearn.")
            if constant and id(part) not in listed_parts:
                names.append("random_state")
        elif comes_from(part, "catboost"):
            names = ["random_seed"]
        found += [(part, name) for name in names]
    return found


def _final(estimator: Any, prefix: str = "") -> tuple[str, Any]:
    """Return the prefix of the fit parameters of a pipeline's last step, and that step."""
    if not hasattr(estimator, "named_steps"):
        return prefix, estimator
    name, step = estimator.steps[-1]
    return _final(step, f"{prefix}{name}__")


def _settings(part: Any, labels: Iterable[Any]) -> dict[str, Any]:
    """Return parameter overrides: one thread, since runs are parallel, and workarounds for CatBoost and XGBoost."""
    own = part.get_params(deep=False)
    settings: dict[str, Any] = {name: 1 for name in _OTHER_THREADS if name in own}
    if "n_jobs" in own and (own["n_jobs"] or not type(part).__module__.startswith("sklearn.")):
        settings["n_jobs"] = 1
    if comes_from(part, "catboost"):
        settings |= {"thread_count": 1, "allow_writing_files": False}
    # Left with two classes, XGBoost's softprob fails or predicts a matrix. Its softmax trains the same trees.
    multiclass = comes_from(part, "xgboost") and str(own.get("objective")).startswith("multi:")
    if multiclass and any(len(np.unique(storable(each))) <= 2 for each in labels):
        settings |= {"objective": "multi:softmax", "num_class": 2}
    return settings


def _columns(matrix: Any, positions: NDArray[np.int64]) -> Any:
    return (matrix.to_numpy() if hasattr(matrix, "iloc") else matrix)[:, positions]


def predicts_from_coefficients(model: Any) -> bool:
    """Whether `coef_` and `intercept_`, with the list of classes, are all that a fitted model predicts from."""
    linear = type(model).__module__.startswith(_LINEAR_MODULES) and hasattr(model, "intercept_")
    return linear and isinstance(vars(model).get("coef_"), np.ndarray)


def classes_record(model: Any) -> dict[str, Any]:
    """Return a record of the model's classes. They are not in W, so they leak unless all runs saw the same ones."""
    return {"classes": storable(model.classes_)} if hasattr(model, "classes_") else {}


def as_fit(learner: Any, keywords: Iterable[str] = ()) -> Any:
    if is_torch(learner, "nn", "Module"):
        raise InputError(
            f"The learner is a {type(learner).__name__} module, which does not say how to train it. Pass "
            "mitrain.learners.TorchSGD(make_module, steps=..., batch_size=..., lr=...), where make_module builds a "
            "new one."
        )
    if isinstance(learner, type):
        raise InputError(f"The learner is the class {learner.__name__}. Pass an instance: {learner.__name__}().")
    if hasattr(learner, "fit") and hasattr(learner, "get_params"):
        return Estimator(learner)
    if isinstance(learner, BatchedFit):
        return learner
    if not callable(learner):
        raise InputError(
            f"The learner is a {type(learner).__name__}, which cannot be trained. Pass a scikit-learn estimator, one "
            "of mitrain.learners, or a function fit(sample, rng)."
        )
    check_call(learner, "learner", "fit(sample, rng)", keywords)
    return learner


def check_call(function: Any, role: str, form: str, keywords: Iterable[str] = ()) -> None:
    """Refuse a function that cannot be called in the form that `form` shows."""
    try:
        names = list(inspect.signature(function).bind(*form.split(","), **dict.fromkeys(keywords)).arguments)
    except ValueError:
        return  # Some built-in functions have no signature to check.
    except TypeError as error:
        raise InputError(f"The {role} cannot be called as {form}: {error}. Give it those arguments.") from None
    if (role, names[1:]) in (("learner", ["y"]), ("loss", ["y_pred"])):
        raise InputError(
            f"The {role} takes ({', '.join(names)}), but it is called as {form}, where sample is (X, y). Unpack it "
            "there."
        )


def describe(fit: Any) -> str:
    """A name for reports that is the same in every process."""
    if inspect.isroutine(fit):
        return str(fit.__name__)
    if hasattr(fit, "func"):
        return describe(fit.func)
    # An estimator's own repr is worth keeping, without the objects inside it that print as addresses.
    text = re.sub(r"(?<=[=( ])<[^<>]* at 0x\w+>", "...", " ".join(repr(fit).split()))
    return type(fit).__name__ if " at 0x" in text else shareable(text)


@dataclass(frozen=True)
class FitParams:
    per_row: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, params: Mapping[str, Any], fit: Any, source: Source, groups: Any) -> Self:
        """Return the validated parameters. As in scikit-learn, a value as long as the table is split by row."""
        refuse_lazy_frames(params)
        if isinstance(fit, Estimator):
            params = fit.told_of(source, groups, params)
        if params and isinstance(fit, BatchedFit):
            raise InputError(f"{describe(fit)} takes no fit_params. Put what it needs into the data.")
        rows = source.n_rows if isinstance(source, Table) else None
        # CatBoost's Pool has a shape, but no rows to pick.
        arrays = {name for name, own in params.items() if getattr(own, "shape", ()) and hasattr(own, "__getitem__")}
        lengths = {name: row_count(own) for name, own in params.items() if name in arrays or isinstance(own, list)}
        for name, length in lengths.items():
            if length != rows and name.endswith(("sample_weight", "groups")):
                data = "a sampling function has no rows to match" if rows is None else f"the table has {rows:,} rows"
                raise InputError(f"{name} has {length:,} values, but {data}. Pass a table, and one value for each row.")
        per_row = {name: indexable(params[name]) for name, length in lengths.items() if length == rows}
        return cls(per_row, {name: value for name, value in params.items() if name not in per_row})

    def of(self, training: Examples) -> dict[str, Any]:
        fixed: dict[str, Any] = copied(dict(self.fixed), objects=False)
        if (keyword := fixed.pop(_QUERIES, None)) and (groups := training.table.groups):
            # A query that was drawn twice is two queries.
            sizes = groups.sizes[training.positions]
            fixed[keyword] = np.repeat(np.arange(len(sizes)), sizes) if keyword.endswith("group_id") else sizes
        return fixed | {name: take(values, training.rows) for name, values in self.per_row.items()}


def keywords(fit_params: Any) -> Mapping[str, Any]:
    params = {} if fit_params is None else fit_params
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InputError(f"fit_params is {reprlib.repr(params)}. Pass a dict such as {{'sample_weight': weights}}.")
    return params
