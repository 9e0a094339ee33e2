"""Measures the default gate's error rates, on generated predictions whose true quality is known."""

import gc
from collections import Counter

import numpy as np
from scipy import optimize, stats

from benchmarks.simulated import SimulatedTestSet, clean_scores, threat_scores
from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.bounds import Rate, Ties
from threatscope.packaging.calibration import threshold_for_pfa
from threatscope.release.gate.gate import Champion, run_gate

SIZES = (20, 50, 100, 300, 1000)
CLASSES = ("gun", "knife", "scissors")
CRITERIA = Gate()
MARGIN = CRITERIA.margins.overall
FALL = 0.051  # How much worse a worse model is: just over the margin.
PD = 0.9  # The champion's true Pd.
CORRELATION = 0.7  # Between two models' scores on the same threats.
RESAMPLES = 200
MOST_FALSE_PASSES = 0.05  # Of worse models.
LEAST_PASSES = 0.8  # Of equal models, on 1,000 threats.


def run(trials=200):
    """Return how often equal and worse models pass the gate, and whether that meets the targets."""
    gc.set_threshold(100_000)  # As the command line does. Matching boxes makes many small objects.
    seeded = np.random.default_rng
    confusion = _confusion_that_costs(seeded(0), FALL)
    by_size = {size: _pass_rates(seeded(size), size, trials, confusion) for size in SIZES}
    worst = {
        f"groups of {tied}": {size: worst_false_pass_rate(size, tied) for size in SIZES if size // tied >= 20}
        for tied in (1, 5, 20)
    }
    result = {
        "passes": by_size,
        "worst_false_passes_of_the_pd_check": worst,
        "equal_passes_at_1000": _pass_rates_in_other_settings(seeded(1), trials // 2),
        "chains": _simulate_chains(seeded(2), trials // 10),
        "within_both_budgets": {level: _share_within_budgets(seeded(3), level) for level in (0.95, 0.99)},
    }
    false_passes = [rates[kind] for rates in by_size.values() for kind in ("worse Pd", "worse mAP50")]
    false_passes += worst["groups of 1"].values()
    met = max(false_passes) <= MOST_FALSE_PASSES and by_size[1000]["equal"] >= LEAST_PASSES
    return result | {"trials": trials, "met": met and result["chains"]["largest_true_loss"] <= MARGIN}


def worst_false_pass_rate(threats, tied=1):
    """Return the exact chance that the overall Pd check passes a model that is worse by just over the margin.

    Threats are lost or gained `tied` at a time. The answer is the highest over how often the two models disagree,
    and so over every true Pd and every correlation between them.
    """
    groups = threats // tied
    ties = Ties(np.arange(groups).repeat(tied), np.arange(groups * tied))

    def passes(lost, gained):
        changes = np.repeat([-1.0, 1.0, 0.0], [lost, gained, groups - lost - gained]).repeat(tied)
        return Rate(changes, ties, lowest=-1).lower(CRITERIA.confidence) >= -MARGIN

    most_lost = []  # For each number gained, the most that may be lost.
    lost = -1
    for gained in range(groups + 1):
        lost = min(lost, groups - gained)
        while lost + gained < groups and passes(lost + 1, gained):
            lost += 1
        most_lost.append(lost)

    gained = np.arange(groups + 1)
    gain = np.linspace(0, (1 - MARGIN) / 2, 400, endpoint=False)[:, None]
    chances = stats.binom.pmf(gained, groups, gain) * stats.binom.cdf(
        most_lost, groups - gained, (gain + MARGIN) / (1 - gain)
    )
    return round(float(chances.sum(1).max()), 4)


def _test_set(threats, classes=CLASSES, scanners=2, **ties):
    return SimulatedTestSet(np.resize(classes, threats), clean=max(threats // 2, 300), scanners=scanners, **ties)


def _simulate_model(rng, test_set, eases, pd=PD, correlation=CORRELATION, confusion=0.0):
    """Return a model's scores on threats, its scores on clean images, and the class that it gives each threat.

    `confusion` is the share of threats that get a wrong class, which costs mAP50 and no Pd.
    """
    named = np.where(rng.random(len(eases)) < confusion, np.roll(test_set.classes, 1), test_set.classes)
    return threat_scores(rng, eases, pd, correlation), clean_scores(rng, test_set.clean), named


def _run_gate(test_set, candidate, champions):
    *earlier, champion = (Champion(str(number), evaluation) for number, evaluation in enumerate(champions))
    return run_gate(candidate, test_set.points(), CRITERIA, champion=champion, earlier=earlier, resamples=RESAMPLES)


def _confusion_that_costs(rng, fall):
    """Return the share of wrong classes that lowers the true mAP50 by `fall`."""
    test_set = _test_set(15_000)
    eases = rng.normal(size=len(test_set.classes))

    def map50(confusion):
        model = _simulate_model(np.random.default_rng(1), test_set, eases, confusion=confusion)
        return match_coco(test_set.truth, test_set.predictions(*model)).mean_ap()[0]

    target = map50(0) - fall
    return optimize.brentq(lambda confusion: map50(confusion) - target, 0.01, 0.05, xtol=2e-4)


def _pass_rates(rng, threats, trials, confusion):
    """Return how often an equal model, one with a worse Pd and one with a worse mAP50 pass the whole gate."""
    test_set = _test_set(threats)
    passes = Counter()
    candidates = {"equal": {}, "worse Pd": {"pd": PD - FALL}, "worse mAP50": {"confusion": confusion}}
    for _ in range(trials):
        eases = rng.normal(size=threats)
        champion = test_set.evaluate(*_simulate_model(rng, test_set, eases))
        for kind, settings in candidates.items():
            result = _run_gate(
                test_set, test_set.evaluate(*_simulate_model(rng, test_set, eases, **settings)), [champion]
            )
            passes[kind] += result.verdict == "pass"
            if kind == "worse mAP50":
                results = {check.name: check.result for check in result.checks}
                passes["worse mAP50, by its check alone"] += results["mAP50 against the champion"] == "pass"
    return {kind: count / trials for kind, count in passes.items()}


def _pass_rates_in_other_settings(rng, trials):
    """Return how often an equal model passes on 1,000 threats, in settings that are harder than the default one."""
    rare = np.repeat(["gun", "knife", "scissors", "pliers", "wrench"], [40, 30, 17, 10, 3])
    settings = {
        "Pd 0.9, independent errors": (_test_set(1000), {"correlation": 0}, 1),
        "Pd 0.7": (_test_set(1000), {"pd": 0.7}, 1),
        "Pd 0.7, independent errors": (_test_set(1000), {"pd": 0.7, "correlation": 0}, 1),
        "5 classes down to 30 threats, 6 slices": (_test_set(1000, rare, scanners=6), {}, 1),
        "50 groups of 20 threats": (_test_set(1000, per_group=20), {}, 1),
        "3 earlier champions": (_test_set(1000), {}, 4),
    }
    rates = {}
    for name, (test_set, quality, champions) in settings.items():
        passes = 0
        for _ in range(trials):
            eases = rng.normal(size=1000)
            models = [
                test_set.evaluate(*_simulate_model(rng, test_set, eases, **quality)) for _ in range(champions + 1)
            ]
            passes += _run_gate(test_set, models[0], models[1:]).verdict == "pass"
        rates[name] = passes / trials
    return rates


def _simulate_chains(rng, chains):
    """Return how much true Pd is lost along chains of promotions.

    A chain has twelve similar models, each 2 points worse than the one before. Whichever passes becomes the champion.
    """
    test_set = _test_set(1000)
    losses = []
    for _ in range(chains):
        eases = rng.normal(size=1000)
        champions = [test_set.evaluate(*_simulate_model(rng, test_set, eases, 0.95, 0.98))]
        loss = 0.0
        for fall in 0.02 * np.arange(1, 13):
            candidate = test_set.evaluate(*_simulate_model(rng, test_set, eases, 0.95 - fall, 0.98))
            if _run_gate(test_set, candidate, champions).verdict == "pass":
                champions.append(candidate)
                loss = round(float(fall), 2)
        losses.append(loss)
    return {"chains": chains, "largest_true_loss": max(losses), "losses": dict(Counter(losses))}


def _share_within_budgets(rng, confidence, clean=500, trials=2000):
    """Return how often thresholds from `clean` validation images keep both budgets on as many test images."""
    budgets = (Package().alarm.pfa, Package().review.pfa)
    caught = np.linspace(0, 1, 10_000)
    kept = 0
    for _ in range(trials):
        validation, test = rng.random((2, clean))
        kept += all((test >= threshold_for_pfa(validation, caught, pfa, confidence)).mean() <= pfa for pfa in budgets)
    return kept / trials
