"""Generated test sets and detectors whose true Pd is known, for the gate's simulation and its tests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy import special

from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import BOXES, CORNERS, IMAGES, SLICE, Dataset, DatasetInfo, findings_table
from threatscope.evaluation.predictions import PREDICTIONS
from threatscope.evaluation.result import EvaluationResult

# The simulated detectors' thresholds.
ALARM = 0.5
REVIEW = 0.3
# Their true rates of false alarm, which are half of each default budget.
PFA = 0.025
REVIEW_PFA = 0.1


@dataclass(frozen=True)
class SimulatedTestSet:
    """A test set. Its first images hold the threats, side by side, and the last `clean` hold none."""

    classes: np.ndarray  # (threats,): each threat's class.
    clean: int = 100
    per_image: int = 1  # Threats in an image.
    per_group: int = 0  # Images in a group, or 0 for no groups.
    per_unit: int = 0
    scanners: int = 0  # Images take turns among the slices scanner=s0, scanner=s1 and so on.

    @cached_property
    def rows(self):
        """Each threat's image."""
        return np.arange(len(self.classes)) // self.per_image

    @cached_property
    def clean_rows(self):
        return np.arange(self.clean) + self.rows[-1] + 1

    @cached_property
    def names(self):
        return list(dict.fromkeys(self.classes.tolist()))

    @cached_property
    def truth(self):
        """The test set as a dataset."""
        row = pl.int_range(self.rows[-1] + 1 + self.clean)
        columns = {"name": pl.format("{}.png", row), "width": 2000, "height": 2000}
        for column, size in (("group", self.per_group), ("unit", self.per_unit)):
            if size:
                columns[column] = (row // size).cast(pl.String)
        images = _table(pl.select(**columns), IMAGES)
        if self.scanners:
            images = images.with_columns(pl.format("s{}", row % self.scanners).alias(SLICE + "scanner"))
        boxes = _table(self._boxes(self.rows, self.classes).with_columns(crowd=False), BOXES)
        return Dataset(DatasetInfo(classes=self.names, shown_as="generated"), images, boxes, findings_table([]))

    def predictions(self, scores, clean_scores=(), named=None):
        """Return a table with a box on each threat and on the first clean images, except where the score is 0.

        `named` gives the class of each threat's box, which is by default the true one.
        """
        on_threats = self._boxes(self.rows, self.classes if named is None else named).with_columns(score=scores)
        rows = self.clean_rows[: len(clean_scores)]
        false = self._boxes(rows, np.resize(self.names, len(rows))).with_columns(score=np.array(clean_scores, float))
        return _table(pl.concat([on_threats, false], how="vertical_relaxed").filter(pl.col("score") > 0), PREDICTIONS)

    def evaluate(self, scores, clean_scores=(), named=None, referrals=None):
        """Return the evaluation of a model with these (threats,) scores, at ALARM and REVIEW."""
        rule = DecisionRule.shared(self.names, ALARM, REVIEW)
        return EvaluationResult(self.truth, self.predictions(scores, clean_scores, named), rule, referrals)

    def points(self, basis="pfa", budgets=(0.05, 0.2)):
        """Return the operating points of `alarm` and `review`, with these two budgets."""
        return {
            decision: OperatingPoint(thresholds=dict.fromkeys(self.names, threshold), basis=basis, budget=budget)
            for decision, threshold, budget in zip(("alarm", "review"), (ALARM, REVIEW), budgets, strict=True)
        }

    def _boxes(self, rows, classes):
        left = 100.0 * (np.arange(len(rows)) % self.per_image)
        corners = dict(zip(CORNERS, (left, left * 0, left + 80, left * 0 + 80), strict=True))
        table = pl.DataFrame({"image": rows, "class": classes, **corners})
        return table.with_columns(image=pl.format("{}.png", "image"))


def _table(columns, schema):
    return columns.select(
        (pl.col(name) if name in columns else pl.lit(None)).cast(kind).alias(name) for name, kind in schema.items()
    )


def threat_scores(rng, eases, pd, correlation):
    """Return one model's (threats,) scores, of which a share `pd` reach ALARM.

    `eases` are standard normal, and say how easy each threat is. All models share them, which correlates their scores.
    """
    margins = np.sqrt(correlation) * eases + np.sqrt(1 - correlation) * rng.normal(size=len(eases))
    return special.ndtr(margins + special.ndtri(pd))


def clean_scores(rng, count):
    """Return the best score on each of `count` clean images. Their true rates of alarm are PFA and REVIEW_PFA."""
    return np.interp(rng.random(count), [0, 1 - REVIEW_PFA, 1 - PFA, 1], [0.01, REVIEW, ALARM, 0.7])
