import re

import pytest

from threatscope.datasets.sample.folders import write_sample

pytestmark = [pytest.mark.team, pytest.mark.long]


def test_a_study_runs_on_the_pool(team, branch):
    run = branch.submit("study", name="rates", model="gema", vary={"lr": [0.001, 0.002]}, seeds=1)
    team.prefect.finish(run)
    assert len(branch.runs("stage")) == 2
    assert "Study rates" in {artifact["description"] for artifact in team.prefect.artifacts(run)}


def test_drift_is_reported_for_the_source_that_has_drifted(team, branch_with_champion, delivery, tmp_path):
    write_sample("photos", tmp_path / "photos", 60)
    sources = [str(tmp_path / "photos" / "images"), str(delivery / "images")]
    team.prefect.finish(branch_with_champion.submit("drift", model="gema", sources=sources))
    assert re.search("photos/images: .*brightness", team.wait_for_notice("Drift at gema"))
    assert not [notice for notice in team.notices if "delivery" in notice["body"]]
