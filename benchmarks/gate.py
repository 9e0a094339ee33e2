"""The default gate's error rates, on generated predictions whose true quality is known."""

import gc
from collections import Counter

import numpy as np
from scipy import optimize, stats

from benchmarks.simulated import World, clean_scores, threat_scores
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
FALL = 0.051
PD, CORRELATION = 0.9, 0.7
RESAMPLES = 200
MOST_FALSE_PASSES, LEAST_PASSES = 0.05, 0.8


def run(trials=200):
    gc.set_threshold(100_000)  # As the command line does. Matching boxes makes many small objects.
    seeded = np.random.default_rng
    confusion = _confusion_that_costs(seeded(0), FALL)
    by_size = {size: _whole_gate(seeded(size), size, trials, confusion) for size in SIZES}
    worst = {
        f"groups of {tied}": {size: worst_false_pass_rate(size, tied) for size in SIZES if size // tied >= 20}
        for tied in (1, 5, 20)
    }
    result = {
        "passes": by_size,
        "worst_false_passes_of_the_pd_check": worst,
        "equal_passes_at_1000": _other_settings(seeded(1), trials // 2),
        "chains": _chains(seeded(2), trials // 10),
        "within_both_budgets": {level: _within_budgets(seeded(3), level) for level in (0.95, 0.99)},
    }
    false_passes = [rates[kind] for rates in by_size.values() for kind in ("worse Pd", "worse mAP50")]
    false_passes += worst["groups of 1"].values()
    met = max(false_passes) <= MOST_FALSE_PASSES and by_size[1000]["equal"] >= LEAST_PASSES
    return result | {"trials": trials, "met": met and result["chains"]["largest_true_loss"] <= MARGIN}


def worst_false_pass_rate(threats, tied=1):
    """The exact chance that the overall Pd check passes a model that is worse by just over the margin.

    Threats are lost or gained `tied` at a time. The answer is the highest over how often the two models disagree,
    and so over every true Pd and every correlation between them.
    """
    groups = threats // tied
    ties = Ties(np.arange(groups).repeat(tied), np.arange(groups * tied))

    def passes(lost, gained):
        outcomes = np.repeat([-1.0, 1.0, 0.0], [lost, gained, groups - lost - gained]).repeat(tied)
        return Rate(outcomes, ties, lowest=-1).lower(CRITERIA.confidence) >= -MARGIN

    most_lost, lost = [], -1  # For each number gained, the most that may be lost.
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


def _world(threats, classes=CLASSES, scanners=2, **ties):
    return World(np.resize(classes, threats), clean=max(threats // 2, 300), scanners=scanners, **ties)


def _model(rng, world, eases, pd=PD, correlation=CORRELATION, confusion=0.0):
    """`confusion` is the share of threats that it gives a wrong class, which costs mAP50 and no Pd."""
    named = np.where(rng.random(len(eases)) < confusion, np.roll(world.classes, 1), world.classes)
    return threat_scores(rng, eases, pd, correlation), clean_scores(rng, world.clean), named


def _judged(world, candidate, champions):
    *earlier, champion = (Champion(str(number), evaluation) for number, evaluation in enumerate(champions))
    return run_gate(candidate, world.points(), CRITERIA, champion=champion, earlier=earlier, resamples=RESAMPLES)


def _confusion_that_costs(rng, fall):
    world = _world(15_000)
    eases = rng.normal(size=len(world.classes))

    def map50(confusion):
        model = _model(np.random.default_rng(1), world, eases, confusion=confusion)
        return match_coco(world.truth, world.predictions(*model)).mean_ap()[0]

    target = map50(0) - fall
    return optimize.brentq(lambda confusion: map50(confusion) - target, 0.01, 0.05, xtol=2e-4)


def _whole_gate(rng, threats, trials, confusion):
    world, passes = _world(threats), Counter()
    candidates = {"equal": {}, "worse Pd": {"pd": PD - FALL}, "worse mAP50": {"confusion": confusion}}
    for _ in range(trials):
        eases = rng.normal(size=threats)
        champion = world.evaluate(*_model(rng, world, eases))
        for kind, settings in candidates.items():
            judgement = _judged(world, world.evaluate(*_model(rng, world, eases, **settings)), [champion])
            passes[kind] += judgement.verdict == "pass"
            if kind == "worse mAP50":
                results = {check.name: check.result for check in judgement.checks}
                passes["worse mAP50, by its check alone"] += results["mAP50 against the champion"] == "pass"
    return {kind: count / trials for kind, count in passes.items()}


def _other_settings(rng, trials):
    rare = np.repeat(["gun", "knife", "scissors", "pliers", "wrench"], [40, 30, 17, 10, 3])
    settings = {
        "Pd 0.9, independent errors": (_world(1000), {"correlation": 0}, 1),
        "Pd 0.7": (_world(1000), {"pd": 0.7}, 1),
        "Pd 0.7, independent errors": (_world(1000), {"pd": 0.7, "correlation": 0}, 1),
        "5 classes down to 30 threats, 6 slices": (_world(1000, rare, scanners=6), {}, 1),
        "50 groups of 20 threats": (_world(1000, per_group=20), {}, 1),
        "3 earlier champions": (_world(1000), {}, 4),
    }
    rates = {}
    for name, (world, quality, champions) in settings.items():
        passes = 0
        for _ in range(trials):
            eases = rng.normal(size=1000)
            models = [world.evaluate(*_model(rng, world, eases, **quality)) for _ in range(champions + 1)]
            passes += _judged(world, models[0], models[1:]).verdict == "pass"
        rates[name] = passes / trials
    return rates


def _chains(rng, chains):
    """Twelve near copies in a row, each 2 points worse than the one before. Whatever passes is the champion."""
    world, losses = _world(1000), []
    for _ in range(chains):
        eases = rng.normal(size=1000)
        champions, loss = [world.evaluate(*_model(rng, world, eases, 0.95, 0.98))], 0.0
        for fall in 0.02 * np.arange(1, 13):
            candidate = world.evaluate(*_model(rng, world, eases, 0.95 - fall, 0.98))
            if _judged(world, candidate, champions).verdict == "pass":
                champions.append(candidate)
                loss = round(float(fall), 2)
        losses.append(loss)
    return {"chains": chains, "largest_true_loss": max(losses), "losses": dict(Counter(losses))}


def _within_budgets(rng, confidence, clean=500, trials=2000):
    """How often thresholds chosen on `clean` validation images keep both budgets on as many test images."""
    budgets, caught, kept = (Package().alarm.pfa, Package().review.pfa), np.linspace(0, 1, 10_000), 0
    for _ in range(trials):
        validation, test = rng.random((2, clean))
        kept += all((test >= threshold_for_pfa(validation, caught, pfa, confidence)).mean() <= pfa for pfa in budgets)
    return kept / trials
