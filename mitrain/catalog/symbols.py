"""What the symbols and terms of a report mean."""

from mitrain.catalog import ENTRIES, QUANTITIES, SECTIONS

# These mean the same in any sentence, table or chart of an audit.
TERMS = {
    **{quantity.symbol: f"information between {quantity.between}" for quantity in QUANTITIES.values()},
    "CMI": "conditional mutual information, between the model and all memberships of a supersample",
    "n": "the number of training examples",
    "nats": "units of information; a bit is 0.693 nats",
    "membership": "whether an example was trained on",
    "supersample": "n pairs of examples; a run trains on one of each pair and is tested on the other",
    "masks": "the random choices of one example from each pair",
    "resample": "each run draws a new training set, and is tested on the whole population",
    "leave-out": "each run holds out a random share of the table, and is tested on it",
    "gap": "test loss less training loss",
    "i.i.d.": "drawn independently from one distribution",
    "risk": "the mean loss on new data",
    "vacuous": "no lower than what the loss's range gives without any theorem",
    "W": "the trained model",
    "W'": "the trained model with noise added",
    "KL, uniform prior": "the KL divergence from the model to a prior that favours no output",
    "KL, given prior": "the KL divergence from the model to the prior that was passed",
    "KL": "Kullback–Leibler divergence",
    "kl": "the KL divergence between two coins with these chances",
    "δ": "the chance that a guarantee fails",
    "ε": "the privacy loss of differential privacy; smaller is more private",
    "ROC": "an attack's hits against its false alarms, as its threshold moves",
    "AUC": "the chance that an attack ranks a training example above a held-out one; guessing gives 0.5",
}
ERM_TERMS = TERMS | {
    "ERM": "empirical risk minimizer: it outputs a member of the class with the least training loss",
    "cap": "the most CMI that a consistent ERM on this class can have",
    "consistency": "whether the ERM keeps its output when examples that the output labels are added",
    "VC dimension": "the most points that the class can label in every way",
    "Bernstein": "constants (B, β) with E[X²] ≤ B E[X]^β, where X is a member's loss less the best member's",
    "d": "the VC dimension",
    "R̂": "Rademacher complexity: how well the class fits random signs",
    "P(W | Z)": "the law of the trained model W over the masks of a supersample Z",
    "PAC-Bayes": "a bound by the KL divergence from the model to a prior",
}

# A letter of a formula means different things in different families of theorems.
IN_ANY_FORMULA = {
    "L": "the model's risk",
    "Lh": "its mean loss on the sample",
    "n": "the size of the sample",
    **{name: TERMS[name] for name in ("δ", "KL", "kl")},
    "kl⁻¹": "the largest chance within a given KL divergence of the first",
    "b − a": "the width of the loss's range [a, b]",
    "mean_i": "the mean over examples i",
}
_OF_RUNS = {
    "train": "the expected training loss",
    "test": "the expected test loss",
    "σ": "the loss's sub-Gaussian constant, such as half its range",
    "ψ*⁻¹": "the inverse Legendre dual of ψ, which bounds the loss's log moment-generating function",
    "d": "the number of weights",
    "B": "the most that their norm can be",
    "s": "the standard deviation of the added noise",
    "N(0, s²I)": "Gaussian noise of standard deviation s on each weight",
    "λ_j": "the variance of the weights along their j-th principal direction",
    "l(W, z)": "the model's loss on z",
    "z": "an example",
    "Zi": "the i-th training example",
    "t": "a training step",
    "η_t": "the step size",
    "G": "the most that one example's gradient norm can be",
    "T_i": "the steps that use example i",
    "T_j": "the steps that use batch j, of size b",
    "β_t": "the inverse temperature",
    "Var_t": "the variance of the batch's gradient",
    "K_t": "a step's information",
    "z_t": "the step's noise, in units of the most that one example can move it",
    "δ_t": "the difference between the steps that a pair's two members would cause",
    "π_t": "the chance of the pair's bit u, given the path so far",
    "C1": "a tuned constant, as is C2",
    "I(loss; bit)": "information between one loss and its membership",
}
_OF_LEAVE_OUT = {"J": "information between one loss and its membership"} | {
    name: _OF_RUNS[name] for name in ("train", "test")
}
_OF_CLASSES = {
    "R": "the training loss less that of the best member of the class",
    "β": "the second Bernstein constant",
    "η": "a rate, which is tuned or set by the Bernstein constants",
    "ν": "a second tuned rate",
    "G": "the grid of rates that are tried",
    "K": "the KL divergence from the model to a prior that sees the supersample",
    "V": "the mean squared training loss, or its squared difference from a reference predictor's",
    "V′": "the mean squared loss of reference predictors, each fitted on half of the sample",
    "ϑ": "ϑ(u) = (−ln(1 − u) − u)/u²",
    "C(η)": "the constant of the main lemma of Grünwald, Steinke and Zakynthinou",
    "pow": "pow(x) = max(x, x^(1/(2 − β)))",
    "llog": "ln(⌈log₂ √n⌉ + 3)",
}
_FAMILIES = {entry.key: _OF_RUNS for entry in ENTRIES if entry.key}
_FAMILIES |= {entry.key: _OF_LEAVE_OUT for entry in SECTIONS["Leaving out a share"] if entry.key}
_FAMILIES |= {entry.key: _OF_CLASSES for entry in SECTIONS["VC classes and fast rates"] if entry.key}


def formula_symbols(key: str) -> dict[str, str]:
    """The letters that the formula of the catalog's theorem may use. A user's theorem has none."""
    return _FAMILIES.get(key, {})
