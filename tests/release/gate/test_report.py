"""The report answers "may this go into service?", and hides no miss."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

from benchmarks.simulated import SimulatedTestSet
from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.evaluation.metrics import compute_metrics, rate_with_interval
from threatscope.evaluation.mistakes import find_mistakes, missed_threats
from threatscope.evaluation.model_report import model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.release.gate.gate import Champion, run_gate
from threatscope.release.gate.report import verdict_sections
from threatscope.release.gate.report_intervals import with_gate_bounds
from threatscope.release.gate.result import GateResult

ODD = "<b>knife_with_a_very_long_name</b>"
TEST = SimulatedTestSet(np.resize(["gun", ODD], 120), scanners=2)


def model(missed=0, **more):
    return TEST.evaluate(np.where(np.arange(120) < missed, 0.0, 0.9), **more)


def judgement_of(evaluation):
    return run_gate(
        evaluation, TEST.points(), Gate(), champion=Champion("gema/2", model()), test_set_uses=4, resamples=200
    )


def page_of(evaluation, judgement=None, **more_figures):
    figures = compute_metrics(evaluation, TEST.points(), Evaluate(resamples=200)) | more_figures
    facts = {"Bundle": "0123456789abcdef" * 4}
    return model_report("gema/3", evaluation, figures, facts, None, verdict=judgement and verdict_sections(judgement))


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.partition("<body>")[2] or page)).split())


def test_it_states_a_throughput_with_its_variant_and_hardware_only_if_it_has_one():
    throughput = {"images_per_second": 1234.4, "variant": "int8", "hardware": "8 cores of <b>Xeon"}
    words = words_of(page_of(model(), throughput=throughput))
    assert "It scans 1,234 images a second, from file bytes to decisions, as int8 on 8 cores of <b>Xeon." in words
    assert "images a second" not in words_of(page_of(model()))


@pytest.mark.parametrize(
    ("missed", "verdict", "answer"),
    [(0, "pass", "Yes: it passed"), (3, "inconclusive", "Not on this evidence"), (30, "fail", "No: it failed")],
)
def test_it_opens_with_the_version_and_the_verdict_and_only_a_pass_is_green(missed, verdict, answer):
    judgement = judgement_of(evaluation := model(missed))
    page = page_of(evaluation, judgement)
    words = words_of(page)
    assert words.startswith(f"Model gema/3 May this model go into service? {answer}")
    assert re.findall(r'class="verdict (\w+)"', page) == [verdict]
    assert ('class="pass"' in page) == (verdict == "pass")
    assert "Against the champion, gema/2 gema/2 This model Change" in words
    assert f"Pd 100.0% {1 - missed / 120:.1%} " in words
    assert all(f"{check.result} {check.name} {check.reason}" in words for check in judgement.checks)
    assert "judgement number 5 on this test set" in words
    assert ("more test threats" in words) == (verdict == "inconclusive")
    assert ODD not in page


def test_before_the_gate_it_has_no_verdict_and_nothing_green():
    page = page_of(model())
    assert "Not judged yet" in page
    assert not re.search(r'class="[^"]*pass', page)


def test_a_stored_judgement_is_enough_for_its_part_of_a_page():
    stored = judgement_of(model(30)).model_dump(mode="json")
    words = words_of("".join(verdict_sections(GateResult.model_validate(stored))))
    assert "No: it failed the gate" in words
    assert "gate.margins.overall 0.05" in words


@pytest.mark.parametrize("per_image", [1, 2])
def test_the_ranges_beside_a_verdict_allow_for_threats_that_share_an_image(per_image):
    test = SimulatedTestSet(np.repeat("gun", 120), per_image=per_image, scanners=2)
    evaluation = test.evaluate(np.full(120, 0.9))
    figures = with_gate_bounds(compute_metrics(evaluation, test.points(), Evaluate(resamples=200)), evaluation, 200)
    lowest = 0.025 ** (per_image / 120)  # Clopper and Pearson's, for that many images without a miss.
    for row in (*figures["decisions"], *figures["classes"]):
        assert row["pd"]["interval"] == pytest.approx([lowest, 1], abs=1e-4)
    assert figures["intervals"]["map50"][0] < 0.98
    assert f"catches 100.0% of threats ({lowest:.1%} to 100.0%)" in words_of(page_of(evaluation, **figures))


def test_every_miss_is_named():
    misses = words_of(page_of(model(30))).partition("Misses")[2]
    assert re.findall(r"(\d+)\.png \S+ 0\.000 never no clear", misses) == [str(row) for row in range(30)]
    assert "Not caught by the alarm: 30." in misses


def test_the_two_ways_of_counting_by_hand():
    test = SimulatedTestSet(np.repeat("gun", 6), per_unit=2)
    boxes = test.predictions(np.array([0.9, 0.0, 0.4, 0.0, 0.1, 0.0]))
    loose = boxes.with_columns(x2=pl.when(image="0.png").then(200).otherwise("x2"))  # An IoU of 0.4.
    evaluation = EvaluationResult(test.truth, loose, test.evaluate(np.zeros(6)).rule)
    rows = missed_threats(evaluation, find_mistakes(evaluation))
    assert [(row.image, row.caught_at, row.is_matched, row.decision) for row in rows] == [
        ("5.png", "clear", False, "clear"),
        ("4.png", "clear", False, "clear"),
        ("3.png", "clear", False, "review"),
        ("2.png", "review", False, "review"),
        ("1.png", "clear", False, "alarm"),
        ("0.png", "alarm", False, "alarm"),
    ]


def test_referrals_are_counted_and_named():
    evaluation = model(referrals={"7.png": ["opaque"], "130.png": ["opaque"]})
    referred, clean = evaluation.matches.referred, evaluation.matches.clean
    table = [
        {"reason": name, "images": rate_with_interval(referred), "clean": rate_with_interval(referred[clean])}
        for name in ("opaque", "any")
    ]
    words = words_of(page_of(evaluation, referrals=table))
    assert re.search(r"any 0\.9% \([^)]*\) 2 of 220 1\.0% \([^)]*\) 1 of 100 130\.png: opaque 7\.png: opaque", words)
    assert "Referrals" not in page_of(model(), referrals=[])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_it_fits_a_screen_of_390_pixels(tmp_path):
    page = page_of(evaluation := model(30), judgement_of(evaluation)).replace("<details>", "<details open>")
    # A window cannot be that narrow, and the page allows no script, so another page frames and measures it.
    (tmp_path / "frame.html").write_text(
        '<iframe width="390" onload="document.title = this.contentDocument.documentElement.scrollWidth" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )
    switches = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--hide-scrollbars"]
    switches += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if os.geteuid() == 0:
        switches.append("--no-sandbox")
    command = ["chromium", *switches, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "frame.html"]
    assert "<title>390</title>" in subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
