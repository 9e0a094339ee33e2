"""Sums up the throughput of a study's runs, and keeps apart the runs whose figures do not compare.

Runs are cached, and a team's run on any worker, so one study may have been timed on several kinds of machine. Its rows
may also differ in their dataset, and packaging may accept a variant for one seed and refuse it for the next.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from threatscope.evaluation.throughput import format_rate
from threatscope.evaluation.throughput_plot import Accuracy, ModelPoint

Rows = Sequence[Mapping[str, Any]]  # As results.json holds them.

_PLOTTED_ACCURACIES = {"val_map50": "Validation mAP50", "test_map50": "Test mAP50"}


class Setup(NamedTuple):
    """What two runs must share for their throughputs to compare."""

    dataset: str
    hardware: str

    def __str__(self) -> str:
        return f"{self.dataset}, on {self.hardware}"


def summarise_throughput(costs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a row's median throughput for each setup and variant, from the cost.json of each of its runs.

    An entry's `runs` are the positions of its runs in `costs`. A run that was stored without a throughput is in none.
    """
    runs_by_kind = defaultdict(list)
    for position, cost in enumerate(costs):
        if timing := cost.get("throughput"):
            runs_by_kind[timing["dataset"], timing["hardware"], timing["variant"]].append(position)
    entries = []
    for runs in runs_by_kind.values():
        timings = [costs[position]["throughput"] for position in runs]
        median = statistics.median(timing["images_per_second"] for timing in timings)
        entries.append(timings[0] | {"images_per_second": median, "runs": runs})
    return entries


def throughput_cells(rows: Rows) -> list[str]:
    """Return each row's cell in the table, such as `329 (int8)`. If there are several setups, it names its own."""
    setups = _setups(rows)

    def describe(entry: Mapping[str, Any]) -> str:
        setup = f", setup {setups.index(_setup_of(entry)) + 1}" if len(setups) > 1 else ""
        return f"{format_rate(entry['images_per_second'])} ({entry['variant']}{setup})"

    return ["; ".join(map(describe, _entries(row))) or "-" for row in rows]


def throughput_notes(rows: Rows) -> list[str]:
    """Return the sentences that say what the throughputs hold for."""
    setups = _setups(rows)
    notes = []
    if len(setups) == 1:
        notes.append(f"Images a second are for the variant in brackets, on {setups[0].hardware}.")
    elif setups:
        notes.append("Images a second are for the variant in brackets, and compare only within one setup.")
        notes += [f"Setup {number} is {setup}." for number, setup in enumerate(setups, start=1)]
    if any(entry["variant"] == "torch" for row in rows for entry in _entries(row)):
        notes.append(
            "PyTorch (torch) ranks networks differently from INT8. "
            "For the speeds that a CPU would serve, set the model's package.runtime to int8."
        )
    if untimed := [row["name"] for row in rows if not _entries(row)]:
        notes.append(f"These rows were stored without their images a second: {', '.join(untimed)}.")
    return notes


def points_by_setup(rows: Rows) -> dict[Setup, list[ModelPoint]]:
    """Return the points to plot. A point's accuracy is that of the same runs as its throughput."""
    points = defaultdict(list)
    for row in rows:
        for entry in _entries(row):
            accuracies = {
                label: _accuracy_of_runs(row["accuracy"][key]["values"], entry["runs"])
                for key, label in _PLOTTED_ACCURACIES.items()
            }
            point = ModelPoint(f"{row['name']} ({entry['variant']})", entry["images_per_second"], accuracies)
            points[_setup_of(entry)].append(point)
    return dict(points)


def _accuracy_of_runs(values: Sequence[float], runs: Sequence[int]) -> Accuracy:
    chosen = [values[position] for position in runs]
    deviation = statistics.stdev(chosen) if len(chosen) > 1 else None
    return Accuracy(statistics.mean(chosen), deviation)


def _entries(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    return row.get("throughput", [])


def _setup_of(entry: Mapping[str, Any]) -> Setup:
    return Setup(entry["dataset"], entry["hardware"])


def _setups(rows: Rows) -> list[Setup]:
    """Return the study's setups, in the order of their first rows."""
    return list(dict.fromkeys(_setup_of(entry) for row in rows for entry in _entries(row)))
