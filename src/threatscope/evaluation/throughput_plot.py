"""Plots accuracy against throughput, for models that were scored on one test set and timed on one kind of machine."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from matplotlib.figure import Figure, SubFigure

MARKERS = "osD^vPX"  # Seven markers and Matplotlib's ten colours tell 70 models apart.
RIGHT_MARGIN = 1.1  # The axis of throughput ends at this multiple of the fastest model's.


class Accuracy(NamedTuple):
    """A model's value of one metric."""

    value: float
    deviation: float | None = None  # Drawn as an error bar.


class ModelPoint(NamedTuple):
    """One model on the plot."""

    label: str
    images_per_second: float
    accuracies: Mapping[str, Accuracy]  # By the label of the axis. Every point has the same keys.


def plot_accuracy_against_throughput(figure: Figure | SubFigure, title: str, points: Sequence[ModelPoint]) -> None:
    """Draw a panel for each accuracy into `figure`, which needs a constrained layout, and a legend beside them."""
    metrics = list(points[0].accuracies)
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    fastest = max(point.images_per_second for point in points)
    for axes, metric in zip(panels, metrics, strict=True):
        for point, marker in zip(points, cycle(MARKERS)):
            accuracy = point.accuracies[metric]
            axes.errorbar(point.images_per_second, accuracy.value, yerr=accuracy.deviation, fmt=marker, capsize=3)
        # The axis starts at 0, so that twice as far is twice as fast.
        axes.set(xlabel="Images a second", ylabel=metric, xlim=(0, RIGHT_MARGIN * fastest))
        axes.grid(alpha=0.3)

    labels = [point.label for point in points]
    legend = panels[-1].legend(panels[-1].containers, labels, loc="upper left", bbox_to_anchor=(1.02, 1))
    # Matplotlib would read a user's name with dollar signs as a formula.
    for text in [figure.suptitle(title, fontsize="medium"), *legend.get_texts()]:
        text.set_parse_math(False)
