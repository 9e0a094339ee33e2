import pytest

from threatscope.orchestration.graph import stages_in_order

from projects import small_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("graph") / "project")


def test_each_stage_follows_those_that_it_reads_and_dvc_yaml_says_how_to_run_it(project):
    stages = stages_in_order(project)
    addresses = [stage.address for stage in stages]
    for position, stage in enumerate(stages):
        assert set(stage.upstream) <= set(addresses[:position])
    assert {stage.address: stage.pool for stage in stages if stage.pool} == {"train@gema": "gpu"}
    assert [stage.address for stage in stages if stage.always] == ["prepare"]
    assert [stage.address for stage in stages if stage.publishes] == ["register"]
    assert [stage.address for stage in stages if not stage.has_cached_outputs] == ["prepare", "register"]
    assert [stage.address for stage in stages if not stage.has_command] == ["data/raw/xray.dvc"]


def test_a_target_brings_only_what_it_needs(project):
    addresses = {stage.address for stage in stages_in_order(project, ["validate@xray"])}
    assert addresses == {"prepare", "data/raw/xray.dvc", "ingest@xray", "validate@xray"}
