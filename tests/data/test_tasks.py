import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.svm import SVC

import mitrain
from mitrain import Loss
from mitrain.certify import hold_out
from mitrain.data.adapters import Estimator
from mitrain.data.learner import Output
from mitrain.data.losses import Scorer
from mitrain.data.named_losses import by_labels
from mitrain.data.sources import Examples, Table

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
TAGS = (X + RNG.normal(size=X.shape) > 0).astype(int)
CLASSES = (X + RNG.normal(size=X.shape)).argmax(axis=1)
QUERIES = np.arange(60) // 5
FEW = {"n": 0.5, "n_supersamples": 1, "n_masks": 2, "n_resamples": 0, "n_jobs": 1}


def scored(model, data, loss="zero_one", *, learner=None, groups=None, **declared):
    table = Table(data, groups)
    scorer = Scorer(Loss(loss, **declared), table, whole_population=True, learner=learner or model)
    (block,) = Examples(table, np.arange(table.size)).blocks(None)
    return scorer(Output.of(model), block, with_scores=True)


def refusal(function, *arguments, **keywords):
    with pytest.raises(mitrain.InputError) as caught:
        function(*arguments, **keywords)
    notice = caught.value.args[0]
    return notice.fields["text"][0].code if notice.code == "text" else notice.code


def module_of(function):
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.one = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, rows):
            return function(rows * self.one)

    return Module()


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LogisticRegression()),
        ClassifierChain(LogisticRegression()),
        RandomForestClassifier(5, min_samples_leaf=15, random_state=0),
    ],
)
def test_several_labels_match_scikit_learn(model):
    predicted, chances = model.fit(X, TAGS).predict(X), model.predict_proba(X)
    chances = np.array(chances)[..., 1].T if isinstance(chances, list) else chances
    logs = np.log(np.where(TAGS, chances, 1 - chances)).mean(axis=1)
    assert scored(model, (X, TAGS), "accuracy").losses.mean() == pytest.approx(metrics.zero_one_loss(TAGS, predicted))
    assert scored(model, (X, TAGS), "hamming").losses.mean() == pytest.approx(metrics.hamming_loss(TAGS, predicted))
    assert np.allclose(scored(model, (X, TAGS), "log").losses, -logs)
    assert np.allclose(expit(scored(model, (X, TAGS)).scores), np.exp(logs))


@pytest.mark.parametrize(
    "model", [MultiOutputClassifier(LogisticRegression()), ClassifierChain(LogisticRegression(), order=[3, 0, 2, 1])]
)
def test_a_tag_that_the_sample_lacks_is_never_predicted(model):
    tags = np.c_[np.zeros(60, int), TAGS]
    fitted = Estimator(model)((X, tags), np.random.default_rng(0)).hypothesis
    peer = MultiOutputClassifier(LogisticRegression())
    peer = ClassifierChain(LogisticRegression(), order=[2, 1, 0]) if hasattr(model, "order") else peer
    assert np.array_equal(fitted.predict(X), np.c_[tags[:, 0], peer.fit(X, TAGS).predict(X)])
    assert np.allclose(4 * scored(fitted, (X, tags), "log").losses, 3 * scored(peer, (X, TAGS), "log").losses)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_final_softmax_is_not_applied_twice(one_hot):
    found = scored(module_of(lambda x: x.softmax(1)), (X, np.eye(3)[CLASSES] if one_hot else CLASSES), "log", clip=99)
    assert found.losses.mean() == pytest.approx(metrics.log_loss(CLASSES, softmax(X, axis=1)))
    assert np.allclose(expit(found.scores), np.exp(-found.losses), atol=1e-6)


@pytest.mark.parametrize("width", [1, 3])
def test_a_final_sigmoid_is_seen_or_declared(width):
    data, expected = (X[:, :width], TAGS[:, :width]), ((X > 0) != TAGS)[:, :width].mean(axis=1)
    assert np.allclose(scored(module_of(lambda x: x.sigmoid().clamp(1e-7)), data, "hamming").losses, expected)
    by_hand = module_of(lambda x: 1 / (1 + (-3 * x).exp()))
    assert refusal(scored, by_hand, data) == "logits_or_probabilities"
    assert np.allclose(scored(by_hand, data, "hamming", outputs="probabilities").losses, expected)
    assert np.allclose(scored(expit, data, "hamming", outputs="probabilities").losses, expected)
    assert refusal(scored, np.negative, data, outputs="probabilities") == "not_probabilities"


@pytest.mark.parametrize(("length", "axis"), [(5, -1), (5, 1), (4, -1), (4, 1)])
def test_a_tagger_is_scored_on_its_class_axis_without_padding(length, axis):
    rng = np.random.default_rng(1)
    logits, tags = rng.normal(size=(30, length, 4)), rng.integers(4, size=(30, length))
    tags[::2, 2:] = -100
    data, tagger = (np.moveaxis(logits, -1, axis), tags), module_of(lambda x: x)
    declared = {"class_axis": axis} if length == 4 else {}
    expected = np.mean(logits.argmax(-1) != tags, axis=1, where=tags >= 0)
    assert np.allclose(scored(tagger, data, "hamming", **declared).losses, expected)
    assert hold_out(tagger, data, loss=Loss("hamming", **declared)).sample_risk == pytest.approx(expected.mean())
    if declared:
        assert refusal(scored, tagger, data) == "ambiguous_class_axis"


def test_a_modules_single_output_must_be_declared_for_classes_but_not_for_amounts():
    module, data = module_of(lambda x: x[:, :1]), (X, TAGS[:, 0])
    assert refusal(scored, module, data) == "single_output_undeclared"
    assert np.array_equal(scored(module, data, outputs="logits").losses, (X[:, 0] > 0) != TAGS[:, 0])
    assert np.allclose(scored(module, data, "squared").losses, (X[:, 0] - TAGS[:, 0]) ** 2)


def test_a_modules_own_predict_is_kept():
    module = module_of(lambda x: x)
    module.predict = lambda rows: rows.argmin(axis=1)
    assert np.array_equal(scored(module, (X, CLASSES)).losses, X.argmin(axis=1) != CLASSES)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_criterion_tells_its_mark():
    torch = pytest.importorskip("torch")
    criterion = torch.nn.CrossEntropyLoss(ignore_index=0)
    learner = mitrain.learners.TorchSGD(lambda: torch.nn.Linear(3, 3), criterion=criterion, steps=1, lr=0.1)
    found = scored(module_of(lambda x: x), (X, CLASSES), learner=learner)
    assert found.losses.mean() == pytest.approx(np.mean(X.argmax(1) != CLASSES, where=CLASSES > 0))


@pytest.mark.parametrize("loss", ["zero_one", "balanced_zero_one", "brier", "log"])
def test_the_risk_is_that_of_the_labelled_rows(loss):
    labels = np.where(np.arange(60) % 3, -1, CLASSES)
    model = SelfTrainingClassifier(LogisticRegression()).fit(X, labels)
    expected = scored(model, (X[::3], labels[::3]), loss).losses.mean()
    assert scored(model, (X, labels), loss).losses.mean() == pytest.approx(expected)
    if loss != "balanced_zero_one":
        certificate = hold_out(model, (X, labels), loss=loss)
        assert (certificate.n, certificate.sample_risk) == (20, pytest.approx(expected))


def test_unlabelled_rows_widen_the_range_and_need_a_table():
    data, loss = (X, np.where(np.arange(60) % 4, 9, CLASSES)), Loss("zero_one", ignore=9)
    assert Scorer(loss, Table(data), whole_population=True).facts.range == pytest.approx((0, 4))
    drawn, model = Scorer(loss, Table(data), whole_population=False), LogisticRegression().fit(X, CLASSES)
    assert refusal(drawn, Output.of(model), data) == "unlabelled_share_unknown"


@pytest.mark.parametrize("classes", [3, 4])
def test_one_against_one_scores_favour_the_winner(classes):
    labels = np.arange(60) % classes
    rows = X + 9 * labels[:, None]
    model = make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo")).fit(rows, labels)
    assert (scored(model, (rows, (labels + 1) % classes)).scores < 0).all()
    assert (scored(model, (rows, labels)).scores > -np.log(classes - 1)).all()


def test_ranking_is_one_minus_ndcg_with_ties():
    found = scored(lambda rows: rows[:, 0].round(), (X, CLASSES), "ranking", groups=QUERIES).losses
    assert 1 - found.mean() == pytest.approx(metrics.ndcg_score(CLASSES.reshape(-1, 5), X[:, 0].round().reshape(-1, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xgboost.XGBRanker", "lightgbm.LGBMRanker", "catboost.CatBoostRanker"])
def test_a_ranker_gets_its_queries(name):
    library, kind = name.split(".")
    ranker = getattr(pytest.importorskip(library), kind)(n_estimators=2)
    runs = mitrain.rerun(ranker, (X, CLASSES), groups=np.arange(60) % 12, **FEW | {"n_resamples": 2})
    assert runs.setup.loss.name == "ranking"
    assert refusal(mitrain.rerun, ranker, (X, CLASSES), **FEW) == "ranking_needs_queries"


@pytest.mark.parametrize(
    ("model", "peer"),
    [
        (KMeans(3, n_init=1), lambda model: model.inertia_ / 60),
        (GaussianMixture(2), lambda model: -model.score(X)),
        (PCA(2), lambda _: np.linalg.eigvalsh(np.cov(X.T, ddof=0))[0]),
    ],
)
def test_unsupervised_estimators_have_their_own_loss(model, peer):
    assert scored(model.fit(X), X, by_labels(X, Estimator(model))).losses.mean() == pytest.approx(peer(model))


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("model", [LogisticRegression(), AdaBoostClassifier(n_estimators=1)])
def test_a_grouped_search_takes_weights(model, piped):
    search = GridSearchCV(model, {}, cv=GroupKFold(2))
    weights = {"gridsearchcv__" * piped + "sample_weight": 1.0 * TAGS[:, 0]}
    learner = make_pipeline(StandardScaler(), search) if piped else search
    runs = mitrain.rerun(learner, (X, TAGS[:, 0]), groups=QUERIES, fit_params=weights, **FEW)
    # Only class 1 has any weight, so every model predicts it.
    assert runs.supersample.losses.mean() == pytest.approx(1 - TAGS[:, 0].mean())


def test_refusals_name_their_cause():
    class LazyFrame:
        columns = collect = None

    survival = np.zeros(60, [("event", "?"), ("time", "f8")])
    assert refusal(scored, KMeans(3, n_init=1).fit(X), (X, CLASSES)) == "clusters_are_no_labels"
    assert refusal(scored, Ridge(), (X, survival)) == "labels_with_fields"
    assert refusal(scored, Ridge(), pd.DataFrame({"x": X[:, 0], "labels": X[:, 1]}), "mse") == "labels_in_a_column"
    assert refusal(Table, {"train": (X, CLASSES), "test": (X, CLASSES)}) == "dict_of_splits"
    assert refusal(Table, (LazyFrame(), CLASSES)) == "lazy_frame"
    assert refusal(Loss, "log", outputs="scores") == "bad_meaning"


@pytest.mark.parametrize("scoring", [None, {"fit": "r2"}])
def test_the_loss_rmse_gives_the_root_of_the_squared_error(scoring):
    data, model = (X[:, :2], X[:, 2]), Ridge().fit(X[:30, :2], X[:30, 2])
    found = mitrain.audit(Ridge(), data, loss="rmse", scoring=scoring, **FEW).metrics()
    assert found["test_rmse"] ** 2 == pytest.approx(mitrain.audit(Ridge(), data, **FEW).metrics()["test"])
    train, test = ([part[rows] for part in data] for rows in (slice(30), slice(30, None)))
    found = mitrain.audit_model(model, tuple(train), tuple(test), loss="RMSE", scoring=scoring).metrics()
    assert found["test_rmse"] == pytest.approx(metrics.root_mean_squared_error(test[1], model.predict(test[0])))
    assert refusal(Loss, "rmse", clip=5) == "rmse_with_limits"
