"""Sums up a study's runs as a table, in JSON and in Markdown, and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure, SubFigure

from threatscope.config.paths import ModelFolders
from threatscope.core.files import read_json, write_json
from threatscope.evaluation.throughput_plot import plot_accuracy_against_throughput
from threatscope.pipeline.studies.speeds import (
    points_by_setup,
    summarise_throughput,
    throughput_cells,
    throughput_notes,
)

Row = dict[str, Any]  # One row of a study's results, as results.json holds it.

_TEST_FIGURES = ("map50", "map50_95", "pd", "mask_map50")
# The key of each cost in a row, its axis label, and the unit that its value is divided by.
_COST_PLOTS = (("parameters", "million parameters", 1e6), ("gflops", "GFLOPs", 1), ("latency_ms", "ms per image", 1))


def summarise(name: str, seeds: list[ModelFolders]) -> Row:
    """Return one row's results from its runs: each accuracy's mean, standard deviation and values, and its costs."""
    metrics = [read_json(run.report / "metrics.json") for run in seeds]
    costs = [read_json(run.report / "cost.json") for run in seeds]
    steps = [read_json(run.run / "run.json")["results"]["steps"] for run in seeds]
    accuracies = {"val_map50": [read_json(run.bundle / "validation.json")["val_map50"] for run in seeds]}
    accuracies |= _test_accuracies(metrics)
    return {
        "name": name,
        "seeds": len(seeds),
        "steps": round(statistics.mean(steps)),
        "synthetic": metrics[0]["synthetic"],
        "accuracy": {key: _mean_and_spread(values) for key, values in accuracies.items()},
        "parameters": costs[0]["parameters"],
        "gflops": costs[0]["gflops"],
        "latency_ms": statistics.median(cost["latency_ms"] for cost in costs),
        "throughput": summarise_throughput(costs),
    }


def results_table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the headings of the results' table, and the text of each row's cells."""
    keys = list(dict.fromkeys(key for row in rows for key in row["accuracy"]))
    cells = [
        [
            row["name"],
            *(_format_accuracy(row["accuracy"].get(key)) for key in keys),
            f"{row['parameters']:,}",
            f"{row['gflops']:.2f}",
            f"{row['latency_ms']:.1f}",
            throughput,
            f"{row['steps']:,}",
        ]
        for row, throughput in zip(rows, throughput_cells(rows), strict=True)
    ]
    return ["", *map(_heading, keys), "Parameters", "GFLOPs", "ms", "Images a second", "Steps"], cells


def caption(rows: list[Row]) -> str:
    """Return the sentences that go under the table, which say how to read it."""
    sentences = []
    if rows[0]["synthetic"]:
        sentences.append("The images are synthetic.")
    if rows[0]["seeds"] > 1:
        sentences.append(f"Mean ± standard deviation over {rows[0]['seeds']} seeds.")
    else:
        sentences.append("One seed, so the spread is unknown.")
    sentences.append("Choose by validation mAP50; test figures only report.")
    return " ".join(sentences + throughput_notes(rows))


def write_results(folder: Path, name: str, rows: list[Row]) -> list[Path]:
    """Write results.json, results.md and results.png into `folder`, and return their paths."""
    json_file, markdown_file, plot_file = (folder / f"results.{suffix}" for suffix in ("json", "md", "png"))
    write_json(json_file, rows)
    headings, cells = results_table(rows)
    lines = [_markdown_row(row) for row in (headings, ["---"] * len(headings), *cells)]
    markdown = "\n".join([f"# {name}", "", *lines, "", _without_tags(caption(rows)), ""])
    markdown_file.write_text(markdown, encoding="utf-8")
    plot_results(name, rows).savefig(plot_file, dpi=120)
    return [json_file, markdown_file, plot_file]


def plot_results(name: str, rows: list[Row]) -> Figure:
    """Draw each row's accuracy and costs, and under those, accuracy against throughput for each setup."""
    setups = points_by_setup(rows)
    heights = [1.6 + 0.4 * len(rows)]  # In inches.
    heights += [max(3.5, 1 + 0.25 * len(points)) for points in setups.values()]  # The legend has a line for each point.
    figure = Figure((11, sum(heights)), layout="constrained")
    figure.suptitle(f"{name} (synthetic images)" if rows[0]["synthetic"] else name)
    top, *below = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    _plot_accuracy_and_costs(top, rows)
    for subfigure, (setup, points) in zip(below, setups.items(), strict=True):
        plot_accuracy_against_throughput(subfigure, str(setup), points)
    return figure


def _test_accuracies(metrics: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Return each test figure's value in each run, with the mAP50 at each difficulty if the dataset has that slice."""
    accuracies = {f"test_{key}": [run[key] for run in metrics] for key in _TEST_FIGURES if key in metrics[0]}
    for position, slice_figures in enumerate(metrics[0]["slices"]):
        attribute, _, value = slice_figures["name"].partition("=")
        if attribute == "difficulty" and slice_figures["map50"] is not None:
            accuracies[f"test_map50_{value}"] = [run["slices"][position]["map50"] for run in metrics]
    return accuracies


def _mean_and_spread(values: list[float]) -> dict[str, Any]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.mean(values), "sd": deviation, "values": values}


def _format_accuracy(accuracy: dict[str, Any] | None) -> str:
    if accuracy is None:
        return "-"
    if accuracy["sd"] is None:
        return f"{accuracy['mean']:.3f}"
    return f"{accuracy['mean']:.3f} ± {accuracy['sd']:.3f}"


def _heading(key: str) -> str:
    return key.replace("map50_95", "mAP50-95").replace("map50", "mAP50").replace("_pd", "_Pd").replace("_", " ")


def _markdown_row(cells: list[str]) -> str:
    """Join cells into a row of a Markdown table. A user's text can neither end a cell nor open a tag."""
    return "| " + " | ".join(_without_tags(cell.replace("|", "/")) for cell in cells) + " |"


def _without_tags(text: str) -> str:
    return text.replace("<", "&lt;")


def _plot_accuracy_and_costs(figure: SubFigure, rows: list[Row]) -> None:
    """Draw each row's validation and test mAP50, and beside those a bar for each of its costs."""
    accuracy_axes, *cost_axes = figure.subplots(1, 4, sharey=True, width_ratios=[3, 1, 1, 1])
    positions = range(len(rows))
    for key, label, offset in (("val_map50", "validation", -0.12), ("test_map50", "test", 0.12)):
        means = [row["accuracy"][key]["mean"] for row in rows]
        deviations = [row["accuracy"][key]["sd"] or 0 for row in rows]
        heights = [position + offset for position in positions]
        accuracy_axes.errorbar(means, heights, xerr=deviations, fmt="o", capsize=3, label=label)
    accuracy_axes.set_yticks(positions, [row["name"] for row in rows], parse_math=False)
    accuracy_axes.set_xlabel("mAP50, with its standard deviation over seeds")
    accuracy_axes.invert_yaxis()
    accuracy_axes.grid(axis="x", alpha=0.3)
    accuracy_axes.legend()
    for axes, (key, label, unit) in zip(cost_axes, _COST_PLOTS, strict=True):
        axes.barh(positions, [row[key] / unit for row in rows], 0.5, color="#94a3b8")
        axes.set_xlabel(label)
