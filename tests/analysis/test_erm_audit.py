import itertools
import json
import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, entropy
from sklearn.metrics import mutual_info_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import mitrain
from mitrain import InputError, RunError, Trained, audit_erm
from mitrain.bounds import bernstein_expected
from mitrain.learners.vc import FiniteClass, Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from mitrain.learners.vc.hypothesis_class import ERM
from mitrain.render.audit_charts import BOUNDS

LN2 = math.log(2)


def best_threshold(sample, rng):
    """The largest minimizer, by trying every candidate."""
    x, y = np.ravel(sample[0]), sample[1]
    return min([math.inf, *sorted(x, reverse=True)], key=lambda t: ((x >= t) != y).sum())


def fixed(x, y):
    """A sampling function whose supersample is the given (n, 2) arrays."""

    def draw(size, rng):
        return (x.ravel(), y.ravel()) if size == x.size else Thresholds().synthetic(noise=0.2)(size, rng)

    return draw


def supersample(n, seed):
    x, y = Thresholds().synthetic(noise=0.2)(2 * n, np.random.default_rng(seed))
    return x.reshape(n, 2), y.reshape(n, 2)


def noiseless_gap(n):
    """The expected distance from ½ to the leftmost positive point, or to 1 if there is none."""
    return (1 - 0.5 ** (n + 1)) / (n + 1)


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize("erm", [None, best_threshold], ids=["ours", "a function"])
def test_an_enumeration_equals_a_loop_over_masks(erm):
    n, (x, y) = 7, supersample(7, seed=1)
    masks, pairs = np.array(list(itertools.product((0, 1), repeat=n))), np.arange(n)
    outputs = [best_threshold((x[pairs, mask], y[pairs, mask]), None) for mask in masks]
    losses = np.array([(x >= t) != y for t in outputs], dtype=int)
    train, test = (np.take_along_axis(losses, bits[..., None], axis=2).mean() for bits in (masks, 1 - masks))
    e_cmi = np.mean([mutual_info_score(masks[:, i], losses[:, i] @ [1, 2]) for i in pairs])

    report = audit_erm("thresholds", fixed(x, y), erm=erm, n=n, n_masks="all", n_supersamples=1)
    found, risks = report.information, report.designs["supersample"]
    assert {found[name].kind for name in ("cmi", "e_cmi", "uniform_prior_kl")} == {"exact"}
    assert found["cmi"].value == pytest.approx(entropy(list(Counter(outputs).values())))
    assert found["e_cmi"].value == pytest.approx(e_cmi)
    assert found["uniform_prior_kl"].value == pytest.approx(math.log(len(set(outputs))))
    assert (risks.train.value, risks.test.value, risks.gap.value) == pytest.approx((train, test, test - train))
    assert report.minimality.is_erm
    assert report.consistency.counterexample is None


@pytest.mark.parametrize(("n", "truth", "count"), [(8, 1.228, 400), (1000, 2 * LN2, 10)])
def test_leftmost_positive_thresholds_have_their_known_cmi(n, truth, count):
    report = audit_erm("thresholds", erm="leftmost", n=n, n_supersamples=count)
    cmi = report.information["cmi"]
    assert covers(cmi, truth)
    assert cmi.high - cmi.low < 0.15
    assert (report.verdict, report.information["global"].kind) == ("within", "infinite")
    assert report.bounds["xu_raginsky"].status == "unavailable"
    assert report.bounds["cmi_interpolating"].value == pytest.approx(cmi.value / (n * LN2))


@pytest.mark.parametrize("kind", [Thresholds(), Intervals(), Stumps(1), Rectangles(1), Halfspaces(1)], ids=repr)
def test_the_leaky_erm_has_exactly_n_ln_2_and_is_flagged(kind):
    report = audit_erm(kind, erm="leaky", n=8, n_masks="all", n_supersamples=2)
    assert report.information["cmi"].value == pytest.approx(8 * LN2, abs=1e-12)
    assert report.verdict == "above"
    assert report.minimality.is_erm
    assert report.consistency.counterexample is not None


def test_the_leaky_erms_keys_agree_with_its_exact_rationals_when_pairs_repeat():
    x, y = supersample(5, seed=2)
    x[0, 1], y[0, 1] = x[0, 0], y[0, 0]

    def rational(sample, rng):
        return Thresholds().erm("leaky")(sample, rng).hypothesis.exact_parameters

    for erm in ("leaky", rational):
        report = audit_erm("thresholds", fixed(x, y), erm=erm, n=5, n_supersamples=1)
        assert report.information["cmi"].value == pytest.approx(4 * LN2)
        assert report.minimality.is_erm


def test_a_rational_just_past_a_point_is_not_rounded_onto_it():
    def past_the_last_negative(sample, rng):
        x, y = sample
        return Fraction(x[y == 0].max(initial=0)) + Fraction(1, 2**2000)

    report = audit_erm("thresholds", erm=past_the_last_negative, n=4, n_supersamples=3)
    assert report.designs["supersample"].train.value == 0


def test_at_large_n_the_leaky_cmi_is_lower_but_its_e_cmi_is_the_honest_one():
    leaky, honest = (audit_erm("thresholds", erm=rule, n=2000, n_supersamples=4) for rule in ("leaky", "consistent"))
    assert (leaky.information["cmi"].kind, leaky.verdict) == ("lower", "above")
    assert leaky.information["e_cmi"].value == honest.information["e_cmi"].value < 1e-3
    on_cmi = ("cmi_root", "cmi_linear", "cmi_interpolating", "bernstein_expected", "bernstein_probable", "pac_bayes_kl")
    assert {leaky.bounds[name].status for name in (*on_cmi, "conditional_pac_bayes")} == {"unavailable"}
    assert leaky.bounds["e_cmi_root"].status == "ok"


def test_too_few_masks_leave_the_verdict_undecided():
    assert audit_erm("thresholds", erm="leaky", n=200, n_masks=20, n_supersamples=2).verdict == "undecided"


@pytest.mark.slow
def test_intervals_from_sampled_masks_cover_the_known_values():
    reports = [audit_erm("thresholds", n=8, n_masks=100, n_supersamples=10, seed=seed) for seed in range(40)]
    e_cmi = audit_erm("thresholds", n=8, seed=40).information["e_cmi"].value
    for estimates, truth in [
        ([report.information["cmi"] for report in reports], 1.228),
        ([report.information["e_cmi"] for report in reports], e_cmi),
        ([report.designs["supersample"].gap for report in reports], noiseless_gap(8)),
    ]:
        covered = sum(covers(estimate, truth) for estimate in estimates)
        assert binomtest(covered, 40, 0.95, alternative="less").pvalue > 0.01
        assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth, rel=0.05)


def test_the_random_rule_is_not_charged_for_its_seed():
    """Between 0.1 and 0.9 every mask has a gap, in which the threshold is uniform: its CMI is an integral."""
    x = np.array([[0.1, 0.3], [0.2, 0.4], [0.6, 0.8], [0.7, 0.9], [0.05, 0.45]])
    edges = np.sort(x.ravel())
    laws = []
    for mask in itertools.product((0, 1), repeat=5):
        points = x[np.arange(5), mask]
        low, high = points[points < 0.5].max(), points[points > 0.5].min()
        laws.append(np.diff(edges.clip(low, high)) / (high - low))
    truth = entropy(np.mean(laws, axis=0)) - np.mean([entropy(law) for law in laws])

    cmi = audit_erm("thresholds", fixed(x, x > 0.5), erm="random", n=5, n_supersamples=10).information["cmi"]
    assert cmi.kind == "upper"
    assert truth <= cmi.value <= truth + 0.1
    assert covers(cmi, truth)


def test_a_seed_cannot_disguise_a_leak():
    def leaks_and_rolls_a_die(sample, rng):
        return Trained(0.5, key=(*sample[0].ravel(), rng.integers(6)))

    cmi = audit_erm("thresholds", erm=leaks_and_rolls_a_die, n=2, n_supersamples=2).information["cmi"]
    assert (cmi.value, cmi.kind) == (pytest.approx(2 * LN2), "upper")


def test_outputs_that_differ_only_by_their_seed_are_no_evidence_of_a_leak():
    def ignores_its_data(sample, rng):
        return rng.random()

    report = audit_erm("thresholds", erm=ignores_its_data, n=30, n_masks=200, n_supersamples=2)
    assert (report.information["cmi"].low, report.verdict) == (0, "undecided")
    assert report.setup["deterministic"] is False


def test_the_midpoint_rule_is_within_the_cap_with_a_counterexample_that_holds():
    report = audit_erm("thresholds", erm="midpoint", n=100, n_supersamples=3)
    found = report.consistency.counterexample
    assert report.verdict == "within"
    assert len(found.longer) <= 3
    first, second = (
        Thresholds().erm("midpoint")(tuple(zip(*examples, strict=True)), None).hypothesis
        for examples in (found.sample, found.longer)
    )
    points, labels = zip(*found.longer, strict=True)
    assert {x for x, _ in found.sample} <= set(points)
    assert tuple(first.predict(points)) == labels
    assert first != second
    assert str(second) in str(found)


def test_a_learner_that_does_not_minimize_is_caught_and_pays_for_it_in_the_fast_rate():
    def leftmost_positive(sample, rng):
        x, y = sample
        return x[y == 1].min(initial=np.inf)

    report = audit_erm("thresholds", erm=leftmost_positive, n=200, noise=0.2, n_masks=200, n_supersamples=3)
    assert report.minimality.worse == report.minimality.checked == 600
    assert "erm_not_minimal" in [part.code for part in report.conclusion.fields["text"]]
    as_if_erm = bernstein_expected(report.information["cmi"].value, n=200, bernstein=(1 / 0.6, 1))
    assert report.bounds["bernstein_expected"].value - as_if_erm == pytest.approx(0.3, abs=0.05)


def test_a_gini_stump_is_no_erm_and_a_nearest_neighbour_is_outside_the_class():
    options = {"n": 60, "noise": 0.3, "n_masks": 30, "n_supersamples": 2}
    gini = audit_erm("stumps", erm=DecisionTreeClassifier(max_depth=1), **options)
    assert gini.minimality.worse > 0
    assert gini.verdict == "undecided"
    neighbour = audit_erm("stumps", erm=KNeighborsClassifier(1), bernstein=(3, 1), **options)
    assert neighbour.minimality.better == 60
    assert {neighbour.bounds[name].status for name in ("vc", "rademacher", "bernstein_expected")} == {"unavailable"}


def memorize(sample, rng):
    positives = sample[0][sample[1] == 1, 0]
    return lambda x: np.isin(x[:, 0], positives)


def threshold_predictor(sample, rng):
    return Thresholds().erm()(sample, rng).hypothesis.predict


FEW = {"n_masks": 30, "n_supersamples": 2}


@pytest.mark.parametrize(
    "kind", [Thresholds(), Intervals(2), Stumps(1), Rectangles(1), Halfspaces(1), FiniteClass(np.tri(500))], ids=repr
)
def test_on_clean_labels_a_memorizer_ties_with_the_solver_but_is_outside_the_class(kind):
    report = audit_erm(kind, erm=memorize, n=60, **FEW)
    assert (report.minimality.worse, report.minimality.better, report.minimality.outside) == (0, 0, 2)
    assert not report.minimality.is_erm
    assert {report.bounds[name].status for name in ("vc", "rademacher", "pac_bayes_kl")} == {"unavailable"}

    member = audit_erm(kind, erm=lambda sample, rng: kind.erm()(sample, rng).hypothesis.predict, n=60, **FEW)
    assert member.minimality.is_erm


@pytest.mark.parametrize(("erm", "outside"), [(memorize, 2), (Thresholds().erm("midpoint"), 0)])
def test_outputs_are_looked_for_in_a_users_own_class_too(erm, outside):
    report = audit_erm(threshold_predictor, Thresholds().synthetic(), dimension=1, erm=erm, n=40, **FEW)
    assert report.minimality.outside == outside


def test_losses_that_reveal_half_the_mask_put_the_cmi_above_the_cap():
    """A pair with a positive point shows its bit, so n × e-CMI is ¾ n ln 2."""
    report = audit_erm("thresholds", erm=memorize, n=400, **FEW)
    assert (report.verdict, report.information["cmi"].kind) == ("above", "lower")
    assert report.information["cmi"].value == pytest.approx(0.75 * 400 * LN2, rel=0.1)


@pytest.mark.parametrize(("function", "status"), [(memorize, "unavailable"), (threshold_predictor, "ok")])
def test_random_labels_refute_a_dimension_that_is_too_small(function, status):
    bound = audit_erm(function, Thresholds().synthetic(), dimension=1, n=60, **FEW).bounds["vc"]
    assert bound.status == status
    assert status == "ok" or "random labels" in bound.reason


def test_a_bound_below_the_measured_risk_is_withdrawn():
    def on_clean_labels(sample, rng):
        if ((sample[0][:, 0] >= 0.5) != sample[1]).any():
            raise ValueError("not realizable")
        return memorize(sample, rng)

    report = audit_erm(on_clean_labels, Thresholds().synthetic(), dimension=1, n=1000, n_masks=30, n_supersamples=3)
    assert report.bounds["vc"].status == "unavailable"
    assert "below the measured risk" in report.bounds["vc"].reason


def test_parameters_that_leave_out_part_of_the_predictor_are_refused():
    with pytest.raises(InputError, match="predict differently"):
        audit_erm("thresholds", erm=lambda sample, rng: Trained(3, predict=memorize(sample, rng)), n=20, **FEW)


def test_a_counterexample_withdraws_the_cap_from_a_rule_that_is_meant_to_be_consistent(monkeypatch):
    options = {"n": 200, "n_masks": 5, "n_supersamples": 2}
    assert audit_erm("intervals", **options).information["uniform_prior_kl"].kind == "upper"
    monkeypatch.setattr(ERM, "visible_rule", "midpoint")
    report = audit_erm("intervals", **options)
    assert (report.consistency.proven, report.information["uniform_prior_kl"].kind) == (False, "lower")
    assert (report.verdict, report.bounds["cmi_root"].status) == ("undecided", "unavailable")


@pytest.mark.parametrize(
    ("options", "verdict", "code"),
    [
        ({"n": 8, "n_supersamples": 20}, "within", "erm_within"),
        ({"n": 8, "n_supersamples": 1, "erm": best_threshold}, "within", "erm_within_drawn"),
        ({"n": 8, "n_supersamples": 1}, "within", "erm_within_by_theorem"),
        ({"n": 2, "n_supersamples": 2}, "within", "erm_within_trivially"),
        ({"n": 8, "n_supersamples": 1, "erm": "leaky"}, "above", "erm_above"),
        ({"n": 200, "n_masks": 20, "n_supersamples": 2, "erm": "leaky"}, "undecided", "erm_few_masks"),
    ],
)
def test_the_conclusion_says_what_the_verdict_rests_on(options, verdict, code):
    report = audit_erm("thresholds", **options)
    assert (report.verdict, report.conclusion.code) == (verdict, code)


@pytest.mark.parametrize(
    "options",
    [
        {"erm": "midpoint", "n": 30},
        {"erm": "leaky", "n": 8, "compression": 1},
        {"erm": lambda sample, rng: sample[0].mean(), "n": 8},
        {"erm": DecisionTreeClassifier(max_depth=2, min_samples_leaf=2, ccp_alpha=0.01), "compression": 2, "n": 40},
    ],
)
def test_the_printed_report_is_short_and_the_details_hold_every_bound(options):
    sizes = {"n_masks": 40} if options["n"] > 8 else {}
    report = audit_erm("thresholds", noise=0.1, n_supersamples=3, n_jobs=1, **sizes, **options)
    text, details = str(replace(report, warnings=())), " ".join(report.details().split())
    assert len(text.splitlines()) <= 25 and len(text.split()) <= 120
    (table,) = (table for table in report._document().tables if table.topic == BOUNDS)
    shown = " ".join([*(row[1] for row in table.rows), *table.notes])
    assert all(bound.title in shown for bound in report.bounds.values())
    assert all(note in details for note in report.notes)


def first_point_leaks(sample, rng):
    """A function of one example, whose key is the whole of that example."""
    return Trained(sample[0][0, 0], key=(sample[0][0, 0], sample[1][0]))


def test_a_declared_compression_scheme_gets_its_cap():
    report = audit_erm("thresholds", erm=first_point_leaks, compression=1, n=8, n_supersamples=3)
    assert (report.cap, report.verdict, report.warnings) == (pytest.approx(math.log(16)), "within", ())
    assert report.bounds["cmi_root"].value == pytest.approx(math.sqrt(2 * LN2 / 8))


def test_the_declared_cap_bounds_a_cmi_that_the_masks_cannot_measure():
    def midpoint(sample, rng):
        return Thresholds().erm("midpoint")(sample, rng).hypothesis.parameters

    options = {"erm": midpoint, "n": 400, "n_masks": 4, "n_supersamples": 2}
    plain, declared = (audit_erm("thresholds", compression=size, **options) for size in (None, 2))
    assert plain.bounds["cmi_root"].status != "ok"
    assert declared.bounds["cmi_root"].high == pytest.approx(math.sqrt(2 * 2 * math.log(800) / 400))
    assert declared.information == plain.information and declared.verdict == "undecided"


def rarely_leaks(sample, rng):
    """On the supersample below, 32 of the 256 masks each have an output of their own."""
    x = np.ravel(sample[0])
    return Trained(0.5, key=tuple(x) if (x[:3] < 0.5).all() else 0)


@pytest.mark.parametrize(("erm", "verdict"), [("leaky", "above"), (rarely_leaks, "within")])
def test_runs_refute_a_false_compression_by_their_entropy_or_their_count_of_outputs(erm, verdict):
    x = np.linspace(0.1, 0.9, 16).reshape(2, 8).T
    options = {"erm": erm, "n": 8, "n_supersamples": 1}
    plain, declared = (audit_erm("thresholds", fixed(x, x > 0.5), compression=k, **options) for k in (None, 1))
    assert (declared.verdict, declared.warnings[0].code) == (verdict, "compression_refuted")
    assert declared.bounds == plain.bounds


def own_threshold(sample, rng):
    t = best_threshold((sample[0]["dose"].to_numpy(), sample[1]), rng)
    return Trained(t, predict=lambda frame: frame["dose"] >= t)


def test_a_users_own_class_on_a_table_matches_the_built_in_one():
    x, y = Thresholds().synthetic(noise=0.2)(40, np.random.default_rng(4))
    frame, options = pd.DataFrame({"dose": x[:, 0]}), {"n": 4, "n_supersamples": 3}
    own, ours = audit_erm(own_threshold, (frame, y), dimension=1, **options), audit_erm("thresholds", (x, y), **options)
    for name in ("cmi", "e_cmi"):
        assert own.information[name].value == pytest.approx(ours.information[name].value)
    assert own.bounds["vc"].value == pytest.approx(ours.bounds["vc"].value)
    assert own.setup["bernstein"] == [4, 0]
    np.testing.assert_array_equal(frame, x)
    assert audit_erm(own_threshold, (frame, y), **options).verdict == "undecided"


def test_a_class_defined_by_a_poor_minimizer_gets_no_rademacher_bound():
    def first_point(sample, rng):
        t = sample[0][0, 0]
        return Trained(t, predict=lambda x: x[:, 0] >= t)

    report = audit_erm(first_point, Thresholds().synthetic(), dimension=1, n=6, n_supersamples=4)
    assert (report.minimality.against, report.minimality.is_erm) == ("outputs", False)
    assert report.bounds["rademacher"].status == "unavailable"


def test_a_class_defined_by_an_erm_for_clean_labels_gets_no_rademacher_bound():
    def leftmost_positive(sample, rng):
        t = sample[0][sample[1] == 1].min(initial=np.inf)
        return Trained(t, predict=lambda x: x[:, 0] >= t)

    report = audit_erm(leftmost_positive, Thresholds().synthetic(), dimension=1, n=30, n_masks=20, n_supersamples=2)
    assert report.minimality.is_erm
    assert (report.bounds["rademacher"].status, report.bounds["vc"].status) == ("unavailable", "ok")
    assert report.rademacher.kind == "lower"


def test_the_rademacher_complexity_is_that_of_the_loss_class():
    signs = np.array(list(itertools.product((-1, 1), repeat=9)))
    truth = np.maximum(signs.cumsum(axis=1).max(axis=1), 0).mean() / 9
    found = audit_erm("thresholds", n=9, noise=0.2, n_supersamples=100).rademacher
    assert covers(found, truth)
    assert found.high - found.low < 0.03


def uniform_on_points(sample, ghost):
    return dict.fromkeys([math.inf, *sample[0].ravel(), *ghost[0].ravel()], 1)


@pytest.mark.parametrize("erm", [None, best_threshold], ids=["ours", "a function"])
def test_an_exchangeable_prior_is_normalized_and_used(erm):
    report = audit_erm("thresholds", erm=erm, prior=uniform_on_points, n=5, n_supersamples=2)
    assert report.information["prior_kl"].value == pytest.approx(math.log(11))
    assert "prior_kl" in report.bounds["conditional_pac_bayes"].uses


def test_a_prior_that_misses_an_output_gives_no_bound():
    report = audit_erm("thresholds", erm="midpoint", prior=uniform_on_points, n=5, n_supersamples=2)
    assert report.information["prior_kl"].kind == "infinite"
    assert report.bounds["bernstein_probable"].status == "unavailable"


def test_a_prior_that_knows_the_training_set_is_refused():
    def favours_the_sample(sample, ghost):
        return uniform_on_points(sample, ghost) | {sample[0][3, 0]: 2}

    with pytest.raises(InputError, match="pair 3 were swapped"):
        audit_erm("thresholds", prior=favours_the_sample, n=5)


def test_bernstein_constants_are_computed_where_they_can_be():
    options = {"n": 4, "n_supersamples": 2}
    assert audit_erm("intervals", noise=0.1, **options).setup["bernstein"] == pytest.approx([1.25, 1])
    assert audit_erm("intervals", bernstein=(3, 0.5), **options).setup["bernstein"] == [3, 0.5]
    # For a constant f and y ~ Bernoulli(p) with f* = p, the ratio is E(f + p − 2y)² = (f − p)² + 4p(1 − p).
    constants = FiniteClass(np.linspace(0, 1, 5)[:, None])
    assert audit_erm(constants, **options).setup["bernstein"] == pytest.approx([1.25, 1])

    def mean(sample, rng):
        return Trained(sample[1].mean(), predict=lambda x: np.full(len(x), sample[1].mean()))

    convex = audit_erm(mean, lambda size, rng: (rng.random(size), rng.random(size)), bernstein="convex", **options)
    assert (convex.setup["bernstein"], convex.setup["loss"]["name"]) == ([4, 1], "squared")
    assert convex.minimality.is_erm


@pytest.mark.parametrize(
    "kind",
    [
        Intervals(2),
        Stumps(3),
        Rectangles(),
        Halfspaces(1),
        FiniteClass(np.random.default_rng(5).integers(2, size=(30, 40))),
    ],
    ids=repr,
)
def test_every_bound_stands_above_what_it_bounds_and_the_json_is_strict(kind):
    report = audit_erm(kind, n=30, noise=0.1, n_masks=60, n_supersamples=3)
    risks = report.designs["supersample"]
    for name, bound in report.bounds.items():
        assert bound.value >= (risks.gap if bound.on == "expected_gap" else risks.test).value, name
    assert sum(bound.status == "unavailable" for bound in report.bounds.values()) <= 2
    assert report.consistency.counterexample is None
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


def test_a_report_saves_in_every_format(tmp_path):
    report = audit_erm("thresholds", erm="midpoint", n=20, noise=0.1, n_masks=50, n_supersamples=3)
    for suffix in ("html", "md", "tex", "csv"):
        assert "Conditional PAC-Bayes" in report.save(tmp_path / f"erm.{suffix}").read_text()
    assert json.loads(report.save(tmp_path / "erm.json").read_text()) == report.to_dict()


def test_the_seed_fixes_the_report_whatever_the_workers():
    options = {"erm": "random", "n": 20, "noise": 0.1, "n_masks": 50, "n_supersamples": 3}
    with joblib.parallel_config(backend="threading"):
        parallel = audit_erm("thresholds", n_jobs=2, **options).to_dict()
    assert (
        parallel == audit_erm("thresholds", **options).to_dict() != audit_erm("thresholds", seed=1, **options).to_dict()
    )


@pytest.mark.parametrize(("rule", "cmi"), [("leaky", 5 * LN2), ("consistent", None)])
def test_the_erms_are_learners_of_the_general_audit(rule, cmi):
    x, y = supersample(5, seed=6)
    options = {"n": 5, "n_masks": "all", "n_supersamples": 1}
    general = mitrain.audit(Thresholds().erm(rule), fixed(x, y), n_resamples=0, **options).information
    special = audit_erm(Thresholds().erm(rule), fixed(x, y), **options).information
    assert general["cmi"].value == pytest.approx(cmi or special["cmi"].value)
    assert general["e_cmi"].value == pytest.approx(special["e_cmi"].value)


def test_an_erm_that_raises_stops_the_audit():
    with pytest.raises(RunError, match=r"raised ValueError.*default_rng"):
        audit_erm("thresholds", erm=lambda sample, rng: sample[0][sample[1] == 1].min(), n=3)


TABLE = (np.arange(10.0), np.arange(10) > 4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["thresholds"], {"n": 23, "n_masks": "all"}, "n_masks=1000"),
        (["thresholds"], {"n": 10**9, "n_masks": "all"}, "n_masks=1000"),
        (["thresholds"], {"n": 20, "n_masks": "all", "n_supersamples": 100}, "n_masks=1000"),
        (["thresholds"], {"n": 21, "n_masks": "all", "erm": best_threshold}, "n_masks=1000"),
        (["thresholds"], {"n": 5, "n_masks": "all", "erm": "random"}, "different outputs"),
        (["thresholds"], {"n": 5, "n_masks": "all", "erm": lambda sample, rng: rng.random()}, "different outputs"),
        (["thresholds"], {"n": 10**9}, "limit of 2"),
        (["thresholds"], {"n_masks": 1}, "n_masks is 1"),
        (["thresholds"], {"n": 0}, "n is 0"),
        (["thresholds"], {"compression": 0}, "compression is 0"),
        (["thresholds"], {"random_labels": "no"}, "random_labels is"),
        (["thresholds"], {"delta": 1}, "delta is 1"),
        (["thresholds"], {"dimension": 2}, "knows its own"),
        (["thresholds"], {"bernstein": "convex"}, "every average"),
        (["thresholds"], {"bernstein": (0.5, 1)}, "at least 1"),
        (["thresholds"], {"erm": lambda sample, rng: (1, 2)}, "names no member"),
        (["thresholds"], {"erm": lambda sample, rng: math.nan}, "names no member"),
        (["thresholds"], {"erm": lambda sample, rng: None}, "returned None"),
        (["thresholds"], {"erm": lambda sample, rng: lambda x: x[:, 0]}, "predicts 0 or 1"),
        (["thresholds"], {"prior": lambda sample, ghost: {0.5: -1}}, "at least 0"),
        (["stumps"], {"erm": lambda sample, rng: (5, 1, 0.5)}, "names no stump"),
        (["halfspaces"], {"n": 600, "noise": 0.1}, "limited to 582"),
        ([Thresholds], {}, "Pass an instance"),
        (["circles"], {}, "no class called"),
        ([best_threshold], {}, "no synthetic data"),
        ([best_threshold, TABLE], {}, "cannot predict"),
        (["thresholds", TABLE], {"noise": 0.1}, "only synthetic"),
        (["thresholds", TABLE], {"n": 6}, "12 distinct rows"),
        (["thresholds", (TABLE[0], np.arange(10))], {}, "A label is 2"),
        (["thresholds", TABLE[0]], {}, "tuple"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        audit_erm(*arguments, **options)
