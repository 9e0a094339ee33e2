"""A study's table and plot of throughput, from runs that are written by hand."""

import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import write_json
from threatscope.pipeline.studies.results import caption, plot_results, results_table, summarise, write_results


def timing(images_per_second, variant="int8", hardware="2 cores of Xeon", dataset="xray"):
    return {"images_per_second": images_per_second, "variant": variant, "hardware": hardware, "dataset": dataset}


@pytest.fixture
def row_of(tmp_path):
    """Returns a row from its runs, each a validation mAP50 and a timing or None. Test mAP50 is 0.1 lower."""

    def summarise_runs(name, *runs):
        seeds = [ProjectPaths(tmp_path).trial(f"study/seed{seed}") for seed in range(len(runs))]
        for folders, (map50, throughput) in zip(seeds, runs, strict=True):
            cost = {"parameters": 3_000_000, "gflops": 8.1, "latency_ms": 20.0}
            if throughput:
                cost["throughput"] = throughput
            write_json(folders.report / "cost.json", cost)
            write_json(folders.report / "metrics.json", {"map50": map50 - 0.1, "synthetic": False, "slices": []})
            write_json(folders.run / "run.json", {"results": {"steps": 100}})
            write_json(folders.bundle / "validation.json", {"val_map50": map50})
        return summarise(name, seeds)

    return summarise_runs


def speed_column(rows):
    headings, cells = results_table(rows)
    return [row[headings.index("Images a second")] for row in cells]


def plotted(rows):
    """Return the points of each panel of throughput, as (images a second, mAP50)."""
    panels = [axes for axes in plot_results("study", rows).axes if axes.get_xlabel() == "Images a second"]
    return [[tuple(bars.lines[0].get_xydata()[0].round(6)) for bars in axes.containers] for axes in panels]


def test_a_row_has_its_median_throughput_and_its_mean_accuracy(row_of):
    rows = [
        row_of("gema", (0.7, timing(40)), (0.8, timing(44)), (0.9, timing(9))),
        row_of("swift", (0.6, timing(1200)), (0.6, timing(1100)), (0.9, timing(1300))),
    ]
    assert speed_column(rows) == ["40 (int8)", "1,200 (int8)"]
    assert plotted(rows) == [[(40, 0.8), (1200, 0.7)], [(40, 0.7), (1200, 0.6)]]
    assert caption(rows).endswith("Images a second are for the variant in brackets, on 2 cores of Xeon.")


def test_speeds_in_pytorch_come_with_the_way_to_served_ones(row_of):
    assert "package.runtime to int8" in caption([row_of("gema", (0.7, timing(12, "torch")))])


def test_seeds_of_different_variants_are_not_averaged(row_of):
    rows = [row_of("gema", (0.7, timing(100)), (0.9, timing(40, "openvino")), (0.5, timing(110)))]
    assert speed_column(rows) == ["105 (int8); 40 (openvino)"]
    assert plotted(rows)[0] == [(105, 0.6), (40, 0.9)]


@pytest.mark.parametrize(
    ("difference", "setup"),
    [
        ({"hardware": "16 cores of EPYC"}, "xray, on 16 cores of EPYC"),
        ({"dataset": "body"}, "body, on 2 cores of Xeon"),
    ],
)
def test_other_hardware_or_another_dataset_gets_a_plot_of_its_own(row_of, difference, setup):
    rows = [row_of("gema", (0.8, timing(40))), row_of("swift", (0.7, timing(900, **difference)))]
    assert speed_column(rows) == ["40 (int8, setup 1)", "900 (int8, setup 2)"]
    assert plotted(rows) == [[(40, 0.8)], [(40, 0.7)], [(900, 0.7)], [(900, 0.6)]]
    assert f"Setup 2 is {setup}." in caption(rows)


def test_runs_and_rows_that_were_stored_without_a_throughput_still_open(row_of, tmp_path):
    old_run = row_of("old run", (0.8, None))
    old_row = row_of("old row", (0.8, None))
    del old_row["throughput"]
    rows = [old_run, old_row, row_of("mixed", (0.5, None), (0.7, timing(40)))]
    assert speed_column(rows) == ["-", "-", "40 (int8)"]
    assert plotted(rows)[0] == [(40, 0.7)]
    assert "stored without their images a second: old run, old row." in caption(rows)
    *_, plot = write_results(tmp_path, "study", [old_run, old_row])
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_users_names_stay_text(row_of, tmp_path):
    rows = [row_of(r"<b>$\odd$", (0.8, timing(40, dataset=r"$\odd$"))), row_of("<i>", (0.8, None))]
    _, markdown, _ = write_results(tmp_path, "study", rows)
    assert "<" not in markdown.read_text()
