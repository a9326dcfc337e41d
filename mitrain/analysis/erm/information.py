"""Combines the tallies of an ERM audit into CMI, e-CMI, I(W;S) and the KL to each prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaincinv

from mitrain.analysis.erm.tallying import SEED_BITS, stream
from mitrain.bounds.cmi import compression_cmi
from mitrain.bounds.vc import ANY_BOUNDED_LOSS, vc_cmi
from mitrain.designs.tallied import TalliedRuns, Tallies
from mitrain.estimate import Estimate, Kind
from mitrain.estimators.intervals import averaged
from mitrain.estimators.supersample.cmi import evaluated_cmi, sampled_cmi
from mitrain.findings import Findings
from mitrain.notices import Notice

LN2 = math.log(2)
CONSISTENT_RULES = ("consistent", "leftmost")


@dataclass(frozen=True, kw_only=True)
class ERMFacts:
    """What the analysis knows of the class and the learner. A store keeps it. The defaults assume the least.

    Attributes:
        dimension, dimension_derived: The VC dimension, and whether mitrain derived it or a user stated it.
        compression: The size of the compression scheme that the user declares the learner to be.
        random_labels: Whether random labels were fitted.
        members: The size of a finite class.
        own_class, own_reference: Whether a user's fit defines the class, and whether that fit is the learner itself.
        solvable, heuristic: Whether the class's ERM can handle any labels at this n, and whether it may miss the best.
        tie_break: The rule of one of mitrain's exact ERMs.
        log_outputs: The logarithm of the most outputs that one supersample can reach.
        output_bits: The length of a code for the output, or 0 if none is known.
        refuted: Whether the search found a violation of global consistency. Rounding can break a rule with a proof.
    """

    n: int
    seed: int
    binary: bool
    refuted: bool
    name: str = "not recorded"
    dimension: int | None = None
    dimension_derived: bool = False
    compression: int | None = None
    random_labels: bool = True
    members: int | None = None
    own_class: bool = True
    own_reference: bool = True
    solvable: bool = False
    heuristic: bool = True
    tie_break: str | None = None
    log_outputs: float | None = None
    output_bits: int = 0
    infinite_information: bool = False
    bernstein: Sequence[float] = ANY_BOUNDED_LOSS
    bernstein_origin: str = "which always holds"
    bernstein_beyond_class: bool = True
    delta: float = 0.05

    @property
    def cap(self) -> float | None:
        """The cap that the verdict speaks of: that of a declared compression scheme, or else the class's."""
        return compression_cmi(size=self.compression, n=self.n) if self.compression else self.class_cap

    @property
    def class_cap(self) -> float | None:
        """The most CMI that a globally consistent ERM can have."""
        if self.dimension is None:
            return math.log(self.members) if self.members else None
        return vc_cmi(dimension=self.dimension, n=self.n)

    @property
    def proven_consistent(self) -> bool:
        return self.tie_break in CONSISTENT_RULES and not self.refuted

    @property
    def proven_cap(self) -> float:
        return self.class_cap if self.proven_consistent and self.class_cap is not None else math.inf

    @property
    def most_log_outputs(self) -> float:
        trusted = not (self.refuted and self.tie_break in CONSISTENT_RULES)
        return self.log_outputs if trusted and self.log_outputs is not None else math.inf

    def is_deterministic(self, tallies: Tallies) -> bool:
        return self.tie_break != "random" and not any(tally.seed_entropy for tally in tallies)


def measure_information(facts: ERMFacts, record: TalliedRuns, findings: Findings) -> None:
    n, tallies, confidence = facts.n, record.tallies, findings.confidence
    if record.exact:
        entropies, terms = [tally.entropy for tally in tallies], [tally.e_cmi or 0.0 for tally in tallies]
        most = min(n * LN2, max(facts.most_log_outputs, *entropies))
        cmi = averaged(entropies, confidence, most=most, kind="exact", method="all masks")
        e_cmi = averaged(terms, confidence, most=LN2, kind="exact", method="all masks")
    else:
        e_cmi = _sampled_e_cmi(facts, record, confidence)
        cmi = _sampled_cmi(facts, record, e_cmi, confidence)
        e_cmi = e_cmi.at_most(cmi.high / n)
    findings.record("global", *_global(facts, cmi))
    findings.record("cmi", cmi, "outputs")
    findings.record("e_cmi", e_cmi, "counts")
    findings.record("uniform_prior_kl", _uniform_prior_kl(facts, record, cmi, confidence), "prior")
    if all(tally.prior_kl is not None for tally in tallies):
        findings.record("prior_kl", _prior_kl(record, confidence), "prior")
    for name in ("cmi", "uniform_prior_kl") if any(tally.by_predictions for tally in tallies) else ():
        # The output may hold more than it predicts, but the bounds need only the information in its predictions.
        if (seen := findings.information[name]).feeds_bounds:
            value, method = seen.low if seen.kind == "upper" else seen.value, f"predictions alone, {seen.method}"
            findings.information[name] = Estimate(value, seen.low, n * LN2, "lower", method=method)
            findings.provide(name, seen, "the output is taken to be its predictions")


def _global(facts: ERMFacts, cmi: Estimate) -> tuple[Estimate, str]:
    """Return I(W;S), which is at least the CMI, and the key of its method."""
    if facts.tie_break and facts.members:
        size = math.log(facts.members)
        return Estimate(size, min(cmi.low, size), size, "upper", method="log of the class's size"), "class_size"
    if facts.infinite_information:
        return Estimate(math.inf, math.inf, math.inf, "infinite", method="deterministic and continuous"), "infinite"
    value = cmi.value if cmi.kind == "exact" else cmi.low
    return Estimate(value, cmi.low, math.inf, "lower", method="at least the CMI"), "floor"


def _sampled_cmi(facts: ERMFacts, record: TalliedRuns, e_cmi: Estimate, confidence: float) -> Estimate:
    keys, deterministic = np.array([tally.keys for tally in record.tallies]), facts.is_deterministic(record.tallies)
    # The seed's entropy is subtracted below, so the code must have room for it on top of the mask's n bits.
    bits = facts.n if deterministic else facts.n + SEED_BITS
    most = facts.most_log_outputs
    cmi = sampled_cmi(keys, n=bits, deterministic=deterministic, confidence=confidence, log_outputs=most)
    # The mask's bits are independent, so what the losses tell of each one adds up to at most the CMI.
    floor = min(facts.n * e_cmi.low, cmi.value if cmi.feeds_bounds else cmi.high)
    if deterministic:
        if cmi.feeds_bounds:
            return cmi
        floors = {cmi.method: cmi.low, "n × e-CMI": floor}
        if all(tally.outputs == record.n_masks for tally in record.tallies):
            floors["no output repeated"] = min(_entropy_without_repeats(record.n_masks, confidence), cmi.high)
        method = max(floors, key=floors.__getitem__)
        return replace(cmi, value=max(cmi.value, floors[method]), low=floors[method], method=method)
    if not cmi.feeds_bounds:
        return replace(cmi, value=floor, low=floor, method="n × e-CMI").at_most(facts.n * LN2)
    seeds = averaged([tally.seed_entropy for tally in record.tallies], confidence)
    value = max(cmi.value - seeds.value, floor)
    method = f"{cmi.method}, less the seed's entropy"
    net = replace(cmi, value=value, low=floor, high=max(cmi.high - seeds.low, value), method=method)
    return net.at_most(facts.n * LN2)


def _entropy_without_repeats(draws: int, confidence: float) -> float:
    """A lower confidence limit for an entropy, once `draws` draws have all differed.

    The entropy is at least −2 ln r, where r² is the chance that two draws agree. Given r, all draws differ most often
    when one value has probability r and the rest is dust: with probability at most (1 + x)e^(−x), x = (draws − 1)r.
    """
    return 2 * math.log(max((draws - 1) / gammaincinv(2, (1 + confidence) / 2), 1))


def _sampled_e_cmi(facts: ERMFacts, record: TalliedRuns, confidence: float) -> Estimate:
    """Estimate e-CMI per example from the pairs whose losses vary, padding all tallies to the same width."""
    n, kept = facts.n, min(len(tally.masks) for tally in record.tallies)
    width = max(1, *(tally.masks.shape[1] for tally in record.tallies))
    masks = stream(facts.seed, 1).integers(2, size=(len(record.tallies), kept, width), dtype=np.uint8)
    losses = np.zeros((*masks.shape, 2), dtype=record.tallies[0].losses.dtype)
    for index, tally in enumerate(record.tallies):
        masks[index, :, : tally.masks.shape[1]] = tally.masks[:kept]
        losses[index, :, : tally.masks.shape[1]] = tally.losses[:kept]
    found, share = evaluated_cmi(masks, losses, confidence=confidence), width / n
    # An output that no mask showed may change the other pairs too.
    missed = (1 - share) * LN2 * -math.log((1 - confidence) / 2) / (len(record.tallies) * record.n_masks)
    high = min(found.high * share + missed, LN2)
    return replace(found, value=found.value * share, low=found.low * share, high=high, per_example=None)


def _uniform_prior_kl(facts: ERMFacts, record: TalliedRuns, cmi: Estimate, confidence: float) -> Estimate:
    """The KL to the prior that is uniform on the outputs that a supersample can reach: the log of their number."""
    most = min(facts.n * LN2, facts.most_log_outputs, facts.proven_cap)
    logs = [math.log(tally.outputs) for tally in record.tallies]
    if not facts.is_deterministic(record.tallies):
        return Estimate(cmi.low, cmi.low, math.inf, "lower", method="at least the CMI")
    if record.exact:
        return averaged(logs, confidence, most=most, kind="exact", method="outputs over all masks")
    seen = averaged(logs, confidence, most=most)
    if facts.proven_consistent or facts.most_log_outputs < math.inf:
        return Estimate(most, seen.low, most, "upper", method="most outputs of this rule")
    return Estimate(seen.value, seen.low, most, "lower", method="outputs seen")


def _prior_kl(record: TalliedRuns, confidence: float) -> Estimate:
    values, method = [tally.prior_kl or 0.0 for tally in record.tallies], "mean of −ln prior"
    if math.inf in values:
        return Estimate(math.inf, math.inf, math.inf, "infinite", (Notice("outside_prior"),), method=method)
    sampled: Kind = "upper" if any(tally.seed_entropy for tally in record.tallies) else "estimate"
    return averaged(values, confidence, kind="exact" if record.exact else sampled, method=method)
