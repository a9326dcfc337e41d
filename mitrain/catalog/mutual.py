"""I(W;S) and I(W;Zi), what noisy training reveals, and the theorems on these."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mitrain import bounds
from mitrain.catalog.theorem import EXPECTED_GAP, Entry, Method, QuantityEntry, Subject, value_of

_RARE = ("no kind of output that was too rare to be drawn holds far more than the others",)
METHODS = {
    "known_law": Method("from the law of W given its sample, which a Gibbs sampler states"),
    "channel": Method("from the Gaussian noise on the output, or on each step", _RARE),
    "statistic": Method("nearest neighbours on a statistic", ("W depends on S only through the stated statistic",)),
    "entropy": Method("the entropy of outputs that repeat", _RARE),
    "neighbours": Method("nearest neighbours between W and one example"),
    "infinite": Method("a proof that it is infinite"),
    "share": Method("I(W;S)/n, which is at least I(W;Zi)"),
    "floor": Method("a lower limit from a smaller quantity"),
    "class_size": Method("the logarithm of the number of possible outputs"),
    "gaussian_form": Method("the closed form for a Gaussian W"),
    "losses": Method("the laws of the losses on trained and on other examples"),
    "pooled_losses": Method("a lower limit from the losses of all examples together"),
    "critic": Method("a lower limit from a function of W that was fitted on other runs"),
    "path": Method("the likelihood of a noisy training path under each member of a pair"),
}
_of_w = partial(QuantityEntry, design="resample")
_whole = partial(_of_w, total=True)
_gaussian_form = partial(_of_w, methods=("gaussian_form", "share"), modelled=True)
_ONE = "model and one example"
_OF_SAMPLE = ("known_law", "channel", "statistic", "entropy", "infinite", "floor", "class_size")
_OF_EXAMPLE = ("known_law", "neighbours", "infinite", "share")
_OF_LOSSES = ("losses", "pooled_losses")
_PATH = "training path and one membership, given the others"
QUANTITIES = {
    "global": _whole("I(W;S)", "model and training set", methods=_OF_SAMPLE, remedy="add_noise"),
    "lautum": _whole("Lautum", "model and training set, reversed", methods=("known_law",), rung=False),
    "individual": _of_w("I(W;Zi)", _ONE, methods=_OF_EXAMPLE, remedy="add_noise"),
    "individual_gaussian": _gaussian_form("I(W;Zi), Gaussian form", f"{_ONE}, assuming Gaussian weights"),
    "individual_evaluated": _of_w("I(W;Zi), evaluated", "one example and its loss", methods=_OF_LOSSES),
    "individual_by_row": _of_w("I(W;Zi), by row", "model and one row of the table", methods=("critic",), rung=False),
    "individual_pooled": _of_w(
        "I(W;Zi), pooled", "training and test losses", methods=("losses",), rung=False, pooled=True
    ),
    "global_smoothed": _whole("I(W';S)", "smoothed model and training set", methods=("channel",), rung=False),
    "individual_smoothed": _gaussian_form("I(W';Zi)", f"smoothed {_ONE}, assuming Gaussian weights", rung=False),
    "trajectory_cmi": QuantityEntry("Path CMI", _PATH, "supersample", ("path",)),
}
INPUTS = {
    "train": "the expected training loss, in the bound's design",
    "n": "the size of a training set, in the bound's design",
    "sigma": "the loss's sub-Gaussian constant",
    "psi": "pairs (λ, ψ(λ)) of a stated bound on the log-MGF of −loss",
    "individual_roots": "the square of mean_i √I(W;Zi), which is at most the mean of I(W;Zi)",
    "smoothing_remainder": "gap(W) − gap(W'), for the smoothed weights W'",
    "output_noise_cap": "the most I(W;S) that an enforced norm and the output noise allow",
    "noisy_steps_cap": "the most I(W;S) that clipped, noisy steps allow",
    "steps_by_example": "the bound of Bu et al. on noisy steps, at σ = 1",
    "steps_by_variance": "the bound of Wang et al. on noisy steps, at σ = 1",
    "clipped_steps_cap": "the most that a path of clipped steps reveals of one example",
    "clipped_steps_sigma": "σ for that cap, allowing for rows that are drawn without replacement",
    "incoherence": "the sum over steps of the gradient's squared incoherence, in units of the noise",
    "incoherence_sigma": "σ for the incoherence, allowing for rows that are drawn without replacement",
    "hypothesis_test": "the sum over steps of what each tells an observer who tests a pair's bit",
}

_WHOLE = "I(W;S) of the whole sample"
_INFORMATION = Subject("I(W;S)", unit="nats", solvable=False)
# A list of steps is tied to the n that it was run at.
_SCHEDULED_GAP = Subject("expected gap", EXPECTED_GAP.trivial, solvable=False)
_ON_W = ("i.i.d. examples", "W holds all that prediction uses")
_NOISY = "steps see the data only through gradients with Gaussian noise"
_STEPS = ("i.i.d. examples", _NOISY, "start and batches ignore the data")
_SEPARATE_STEPS = (*_STEPS, "each example's gradient ignores the rest of its batch")
_GAUSSIAN = "W is Gaussian, alone and given one example, and ignores the order of the examples"
_REMAINDER = " + the measured gap(W) − gap(W'), for W' = W + N(0, s²I)"
_CLIPPED = "gradients of norm at most G"
_STEP_USES = ("step sizes", "step noise")
_SIGMA = {"sigma": "sigma"}
_SMOOTHED = {"remainder": "smoothing_remainder"} | _SIGMA

_on_w = partial(Entry, assumes=_ON_W)
_global = partial(_on_w, title="Global (Xu–Raginsky)")
_individual = partial(_on_w, title="Individual-sample", sources=("bu2020",), floor="value")
_derived = partial(Entry, sources=("bu2020",), derived=True)
_on_losses = partial(_derived, assumes=("i.i.d. examples", "a bounded loss"), unit_loss=True)
_gaussian = partial(_derived, title="Individual-sample, Gaussian form", assumes=(*_ON_W, _GAUSSIAN))
_on_steps = partial(Entry, design="resample", uses=("clip", *_STEP_USES))


def output_noise(*, dimension: int, norm: float, noise_std: float, n: int, sigma: float = 0.5) -> float:
    """|gen| ≤ √(2σ²I/n) with I = (d/2) ln(1 + B²/(d s²)), for W = f(S) + N(0, s²I) (after Xu and Raginsky 2017).

    Projection or clipping must enforce ‖f‖ ≤ B. σ is half the loss's range.
    """
    information = bounds.output_noise_information(dimension=dimension, norm=norm, noise_std=noise_std)
    return bounds.xu_raginsky(information, n=n, sigma=sigma)


def _tabulated_dual(information: float, psi: Sequence[tuple[float, float]]) -> float:
    rates, values = np.array(psi).T
    return float(np.min((information + values) / rates))


def _smoothed(information: float, remainder: float, sigma: float) -> float:
    return bounds.individual_sample(information, sigma=sigma) + remainder


def _scaled(per_sigma: float, sigma: float) -> float:
    return sigma * per_sigma


_ON_INFORMATION = (
    _global(_tabulated_dual, sources=("xu2017", "bu2020")).in_reports(
        "xu_raginsky", "gap ≤ ψ*⁻¹(I(W;S) / n)", {"information": "global/n", "psi": "psi"}
    ),
    _global(bounds.xu_raginsky, sources=("xu2017",), subject=EXPECTED_GAP, information=_WHOLE).in_reports(
        "xu_raginsky", "|gap| ≤ √(2σ² I(W;S) / n)", {"information": "global", "n": "n"} | _SIGMA
    ),
    _on_losses(bounds.individual_sample, "Individual-sample, from losses", floor="value").in_reports(
        "individual_sample_evaluated",
        "|gap| ≤ (b − a) √(J/2), J = E_z KL(law of l(W, z) given Zi = z ‖ law of l(W, z))",
        {"information": "individual_evaluated"},
    ),
    _on_losses(bounds.individual_sample, "Individual-sample, pooled").in_reports(
        "individual_sample_pooled",
        "|gap| ≤ (b − a) √(kl(training risk ‖ risk)/2)",
        {"information": "individual_pooled"},
    ),
    _individual(bounds.inverse_dual, subject=Subject("expected gap"), information="I(W;Zi), or I(W;S)/n").in_reports(
        "individual_sample",
        "gap ≤ ψ*⁻¹(mean_i I(W;Zi))",
        {"information": "individual", "psi": "psi"},
        applied=_tabulated_dual,
    ),
    _individual(bounds.individual_sample, subject=EXPECTED_GAP).in_reports(
        "individual_sample",
        "|gap| ≤ mean_i √(2σ² I(W;Zi))",
        {"information": "individual_roots"} | _SIGMA,
        information="I(W;Zi): their mean, or one for each example",
        requires=("individual",),
    ),
    _gaussian(_tabulated_dual).in_reports(
        "individual_sample_gaussian", "gap ≤ ψ*⁻¹(I(W;Zi))", {"information": "individual_gaussian", "psi": "psi"}
    ),
    _gaussian(bounds.individual_sample).in_reports(
        "individual_sample_gaussian",
        "|gap| ≤ √(2σ² I(W;Zi)), with I(W;Zi) ≈ −½ Σ_j ln(1 − λ_j/(n(λ_j + s²)))",
        {"information": "individual_gaussian"} | _SIGMA,
    ),
    _on_w(_smoothed, "Global, smoothed", ("xu2017", "neu2021"), derived=True).in_reports(
        "xu_raginsky_smoothed",
        "gap ≤ √(2σ² I(W';S) / n)" + _REMAINDER,
        {"information": "global_smoothed/n"} | _SMOOTHED,
    ),
    Entry(_smoothed, "Individual-sample, smoothed", ("bu2020", "neu2021"), derived=True).in_reports(
        "individual_sample_smoothed",
        "gap ≤ √(2σ² I(W';Zi))" + _REMAINDER,
        {"information": "individual_smoothed"} | _SMOOTHED,
        assumes=(*_ON_W, _GAUSSIAN.replace("W", "W'")),
    ),
    Entry(bounds.gaussian_mean_bound, "Mean of Gaussians", ("bu2020",), Subject("expected gap")),
    Entry(bounds.output_noise_information, "Information under output noise", ("xu2017",), _INFORMATION, derived=True),
    Entry(output_noise, "Output noise, by norm", ("xu2017",), EXPECTED_GAP, derived=True).in_reports(
        "output_noise_norm",
        "|gap| ≤ √(σ² d ln(1 + B²/(d s²))/n)",
        {"information": "output_noise_cap", "n": "n"} | _SIGMA,
        assumes=("i.i.d. examples", "W is a vector of norm at most B plus N(0, s²I)"),
        design="resample",
        uses=("radius", "output noise"),
        applied=bounds.xu_raginsky,
    ),
    _on_steps(bounds.noisy_steps_information, "Noisy steps", ("pensia2018",), _INFORMATION).in_reports(
        "pensia",
        "|gap| ≤ √(σ² Σ_t d ln(1 + η_t²G²/(d s_t²))/n)",
        {"information": "noisy_steps_cap", "n": "n"} | _SIGMA,
        assumes=(*_STEPS, _CLIPPED),
        applied=bounds.xu_raginsky,
    ),
    _on_steps(bounds.sgld_by_example, "Noisy steps, by example", ("bu2020",), _SCHEDULED_GAP).in_reports(
        "sgld_by_example",
        "|gap| ≤ E (σ/n) Σ_i √(Σ_{t in T_i} η_t²G²/s_t²)",
        {"per_sigma": "steps_by_example"} | _SIGMA,
        assumes=(*_STEPS, _CLIPPED, "one example a step"),
        applied=_scaled,
    ),
    _on_steps(bounds.gradient_variance, "Gradient variance", ("wang2021",), _SCHEDULED_GAP).in_reports(
        "gradient_variance",
        "|gap| ≤ (σ√(2b)/(2n)) Σ_j √(Σ_{t in T_j} β_t η_t Var_t), with s_t² = 2η_t/β_t",
        {"per_sigma": "steps_by_variance"} | _SIGMA,
        assumes=(*_STEPS, "fixed, disjoint batches"),
        uses=("gradient variance", *_STEP_USES),
        applied=_scaled,
    ),
    Entry(bounds.gibbs_gap, "Gibbs posterior", ("aminian2021",), value_of("expected gap"), information=_WHOLE),
)

# Each holds in every design. The analysis says which design its input was measured in.
_on_pairs = partial(Entry, assumes=(*_SEPARATE_STEPS, "the loss lies in [a, b]"), unit_loss=True)
_ON_PATHS = (
    Entry(bounds.clipped_steps, "Clipped steps", ("negrea2019",), _SCHEDULED_GAP, derived=True).in_reports(
        "clipped_steps",
        "|gap| ≤ √(2σ² Σ_t K_t), K_t being what a gradient of norm G reveals in step t: 1/(2z_t²) for full batches, "
        "with noise of z_t G on their sum",
        {"information": "clipped_steps_cap", "sigma": "clipped_steps_sigma"},
        assumes=(*_SEPARATE_STEPS, _CLIPPED),
        uses=("clip", *_STEP_USES),
        applied=bounds.individual_sample,
    ),
    Entry(bounds.individual_sample, "Incoherence", ("negrea2019",), assumes=_SEPARATE_STEPS).in_reports(
        "negrea",
        "|gap| ≤ √(2σ² Σ_t η_t² E‖ξ_t‖²/(2s_t²)), ξ_t being the batch's gradient less its prediction without one "
        "example; for Poisson batches each term is the divergence of a mixture",
        {"information": "incoherence", "sigma": "incoherence_sigma"},
        uses=("gradient incoherence", *_STEP_USES),
    ),
    _on_pairs(bounds.cmi_root, "Hypothesis test", ("haghifam2020",)).in_reports(
        "haghifam",
        "|gap| ≤ (b − a) √(2 Σ_t E ‖δ_t‖²(u − π_t)²/(2s_t²)), δ_t being what a pair's bit u changes in step t and π_t "
        "its posterior; for Poisson batches the sum is the path CMI itself",
        {"information": "hypothesis_test"},
        uses=("gradients of pairs", *_STEP_USES),
    ),
    _on_pairs(bounds.cmi_root, "Path CMI", ("haghifam2020",)).in_reports(
        "trajectory_cmi_root", "|gap| ≤ (b − a) √(2 path CMI)", {"information": "trajectory_cmi"}
    ),
    _on_pairs(bounds.cmi_kl, "Path CMI, binary kl", ("hellstrom2022",), derived=True, on="expected_risk").in_reports(
        "trajectory_cmi_kl",
        "kl(train ‖ (train + test)/2) ≤ path CMI, with the loss rescaled to [0, 1]",
        {"information": "trajectory_cmi", "train_risk": "train"},
    ),
)
SECTIONS = {"Mutual information": _ON_INFORMATION, "Paths of noisy steps": _ON_PATHS}
