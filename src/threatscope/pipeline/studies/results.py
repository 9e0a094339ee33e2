"""A study's result: one table and one plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from threatscope.config.paths import ModelFolders
from threatscope.core.files import read_json, write_json

Row = dict[str, Any]


def summarise(name: str, seeds: list[ModelFolders]) -> Row:
    """Accuracies as mean, standard deviation and values over the seeds."""
    tests = [read_json(own.report / "metrics.json") for own in seeds]
    costs = [read_json(own.report / "cost.json") for own in seeds]
    accuracies = {"val_map50": [read_json(own.bundle / "validation.json")["val_map50"] for own in seeds]}
    accuracies |= {
        f"test_{key}": [test[key] for test in tests]
        for key in ("map50", "map50_95", "pd", "mask_map50")
        if key in tests[0]
    }
    for place, entry in enumerate(tests[0]["slices"]):
        if entry["name"].startswith("difficulty=") and entry["map50"] is not None:
            accuracies[f"test_map50_{entry['name'].partition('=')[2]}"] = [
                test["slices"][place]["map50"] for test in tests
            ]
    return {
        "name": name,
        "seeds": len(seeds),
        "steps": round(statistics.mean(read_json(own.run / "run.json")["results"]["steps"] for own in seeds)),
        "synthetic": tests[0]["synthetic"],
        "accuracy": {
            key: {
                "mean": statistics.mean(values),
                "sd": statistics.stdev(values) if len(values) > 1 else None,
                "values": values,
            }
            for key, values in accuracies.items()
        },
        "parameters": costs[0]["parameters"],
        "gflops": costs[0]["gflops"],
        "latency_ms": statistics.median(cost["latency_ms"] for cost in costs),
    }


def results_table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    def spread(figure: Row | None) -> str:
        return (
            "-"
            if figure is None
            else f"{figure['mean']:.3f}" + ("" if figure["sd"] is None else f" ± {figure['sd']:.3f}")
        )

    keys = list(dict.fromkeys(key for row in rows for key in row["accuracy"]))
    titles = [
        key.replace("map50_95", "mAP50-95").replace("map50", "mAP50").replace("_pd", "_Pd").replace("_", " ")
        for key in keys
    ]
    cells = [
        [
            row["name"],
            *(spread(row["accuracy"].get(key)) for key in keys),
            f"{row['parameters']:,}",
            f"{row['gflops']:.2f}",
            f"{row['latency_ms']:.1f}",
            f"{row['steps']:,}",
        ]
        for row in rows
    ]
    return ["", *titles, "Parameters", "GFLOPs", "ms", "Steps"], cells


def caption(rows: list[Row]) -> str:
    seeds = rows[0]["seeds"]
    spread = f"Mean ± standard deviation over {seeds} seeds." if seeds > 1 else "One seed, so the spread is unknown."
    return (
        f"{'The images are synthetic. ' * rows[0]['synthetic']}{spread} Choose by validation mAP50; "
        "test figures only report."
    )


def write_results(folder: Path, name: str, rows: list[Row]) -> list[Path]:
    paths = [folder / f"results.{kind}" for kind in ("json", "md", "png")]
    write_json(paths[0], rows)
    headings, cells = results_table(rows)
    lines = [
        "| " + " | ".join(cell.replace("|", "/").replace("<", "&lt;") for cell in row) + " |"
        for row in (headings, ["---"] * len(headings), *cells)
    ]
    paths[1].write_text("\n".join([f"# {name}", "", *lines, "", caption(rows), ""]), encoding="utf-8")
    _plot(name, rows).savefig(paths[2], dpi=120)
    return paths


def _plot(name: str, rows: list[Row]) -> Figure:
    figure = Figure((11, 1.6 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(name + " (synthetic images)" * rows[0]["synthetic"])
    accuracy, *costs = figure.subplots(1, 4, sharey=True, width_ratios=[3, 1, 1, 1])
    places = range(len(rows))
    for key, label, shift in (("val_map50", "validation", -0.12), ("test_map50", "test", 0.12)):
        figures = [row["accuracy"][key] for row in rows]
        means, spreads = [own["mean"] for own in figures], [own["sd"] or 0 for own in figures]
        accuracy.errorbar(means, [place + shift for place in places], xerr=spreads, fmt="o", capsize=3, label=label)
    accuracy.set_yticks(places, [row["name"] for row in rows], parse_math=False)
    accuracy.set_xlabel("mAP50, with its standard deviation over seeds")
    accuracy.invert_yaxis()
    accuracy.grid(axis="x", alpha=0.3)
    accuracy.legend()
    for axes, (key, label, unit) in zip(
        costs,
        (("parameters", "million parameters", 1e6), ("gflops", "GFLOPs", 1), ("latency_ms", "ms an image", 1)),
        strict=True,
    ):
        axes.barh(places, [row[key] / unit for row in rows], 0.5, color="#94a3b8")
        axes.set_xlabel(label)
    return figure
