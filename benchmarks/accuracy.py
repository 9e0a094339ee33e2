"""Trains the default for each kind of image with a budget of minutes, and holds its test score to a target."""

import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.contest import SETS, Contest
from threatscope.core.environment import cores


class Target(NamedTuple):
    metric: str
    least: float
    minutes: float


TARGETS = {
    "xray": Target("map50", 0.89, 90),
    "body": Target("pd_at_pfa", 0.75, 45),
    "photos": Target("map50", 0.60, 20),
}
# Each choice is the people to test on, and the one to validate on. The first is the pipeline's own split.
PEOPLE = [(["f1", "m3"], ["m4"]), (["f3", "m1"], ["m4"]), (["m2", "m5"], ["m4"])]


def run(sets=SETS, minutes=None):
    """Return each set's runs and their mean score. `minutes` replaces the targets' own budgets."""
    rows = {name: measure(name, minutes or TARGETS[name].minutes) for name in sets}
    return {"met": all(row["met"] for row in rows.values()), "cores": cores(), "sets": rows}


def measure(name, minutes):
    """Train on a set, which for body scans is done once for each choice of people."""
    runs = []
    for people in PEOPLE if name == "body" else [None]:
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest(name, 0, Path(scratch))
            if people:
                contest.hold_out(*people)
            runs.append(contest.train_ours(minutes))
    target = TARGETS[name]
    score = round(statistics.mean(scores[target.metric] for scores in runs), 3)
    met = score >= target.least and minutes <= target.minutes
    return {target.metric: score, "target": target.least, "met": met, "minutes": minutes, "runs": runs}
