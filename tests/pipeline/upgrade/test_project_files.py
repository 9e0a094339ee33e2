"""A released project's copied files, with the edits that users make, brought up to this version."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.upgrade.flow_faults import find_faults
from threatscope.pipeline.upgrade.project_files import needs_upgrade, upgrade_project_files

ROOT = Path(__file__).parents[3]
COPIED = ["dvc.yaml", "prefect.yaml", "flows/drift.py", "flows/pipeline.py", "flows/retrain.py", "flows/study.py"]


@pytest.fixture
def root(tmp_path):
    """The copied files as version 0.1.0 wrote them."""
    with tarfile.open(ROOT / "tests" / "stored" / "0.1.0-project-files.txz") as archive:
        archive.extractall(tmp_path, [archive.getmember(name) for name in COPIED], filter="data")
    return tmp_path


def upgrade(root):
    return {file.name: file for file in upgrade_project_files(ProjectPaths(root))}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def load(path):
    return YAML(typ="safe").load(path)


def test_unedited_files_become_the_template_and_a_second_upgrade_changes_nothing(root):
    assert list(upgrade(root)) == COPIED
    for name in COPIED:
        assert (root / name).read_bytes() == (ROOT / name).read_bytes()
    assert upgrade(root) == {}


def test_edits_to_a_flow_are_kept_with_its_line_ends_and_its_mode(root):
    flow = root / "flows" / "retrain.py"
    edit(flow, "23 * 3600", "2 * 3600")
    edit(flow, '"Nothing was trained."', '"Rien n\'a été entraîné."')
    flow.write_bytes(flow.read_bytes().replace(b"\n", b"\r\n"))
    flow.chmod(0o755)
    result = upgrade(root)["flows/retrain.py"]
    expected = (ROOT / "flows" / "retrain.py").read_text().replace("23 * 3600", "2 * 3600")
    expected = expected.replace('"Nothing was trained."', '"Rien n\'a été entraîné."')
    assert flow.read_bytes() == expected.replace("\n", "\r\n").encode()
    assert (result.kept_edits, result.problems, flow.stat().st_mode & 0o777) == (True, [], 0o755)
    assert upgrade(root) == {}


def test_an_edit_that_cannot_be_kept_is_shown_and_saved_and_the_others_are_kept(root):
    flow = root / "flows" / "retrain.py"
    edit(flow, "23 * 3600", "2 * 3600")
    edit(flow, "--reason=Scheduled retraining", "--reason=Nightly")
    # This one merges cleanly, but calls what is gone.
    edit(flow, "        if not any(stage", '        pipeline.json_of("status")\n        if not any(stage')
    users = flow.read_bytes()
    problems = "\n".join(upgrade(root)["flows/retrain.py"].problems)
    assert "--reason=Nightly" in problems
    assert "json_of" in problems
    assert "3600" not in problems
    assert flow.read_text() == (ROOT / "flows" / "retrain.py").read_text().replace("23 * 3600", "2 * 3600")
    assert (root / "flows" / "retrain.py.before-upgrade").read_bytes() == users


def test_a_function_that_was_added_to_a_flow_is_kept_with_its_imports(root):
    flow = root / "flows" / "pipeline.py"
    added = (
        '@flow\ndef mine() -> None:\n    from threatscope.team.events import announce\n\n    announce("a", "b")\n\n\n'
    )
    edit(flow, "if __name__", added + "if __name__")
    assert upgrade(root)["flows/pipeline.py"].problems == []
    assert added.replace("team.events", "flows") in flow.read_text()
    assert find_faults(flow.read_text()) == []


def test_a_flow_of_the_users_own_gets_the_public_imports_and_is_told_what_is_gone(root):
    flow = root / "flows" / "mine.py"
    flow.write_text(
        "from threatscope.errors import (\n    UsageError as Wrong,\n    listing,\n)  # Ours.\n"
        "from threatscope.team.working_copy import working_copy\n"
    )
    problems = upgrade(root)["flows/mine.py"].problems
    assert flow.read_text() == (
        "from threatscope import UsageError as Wrong\nfrom threatscope.errors import listing  # Ours.\n"
        "from threatscope.flows import working_copy\n"
    )
    assert len(problems) == 1
    assert "threatscope.errors.listing" in problems[0]


def test_a_dvc_yaml_that_dvc_has_rewritten_keeps_the_users_stages(root):
    yaml = YAML()  # It indents lists as `dvc stage add` does.
    document = yaml.load(root / "dvc.yaml")
    document["stages"]["mine"] = {"cmd": "echo mine", "deps": ["models"]}
    document["stages"]["register"]["meta"] = {"owner": "us"}
    document["stages"]["train"]["do"]["meta"]["pool"] = "big"
    yaml.dump(document, root / "dvc.yaml")
    assert upgrade(root)["dvc.yaml"].problems == []

    expected = load(ROOT / "dvc.yaml")
    expected["stages"]["mine"] = {"cmd": "echo mine", "deps": ["models"]}
    expected["stages"]["register"]["meta"]["owner"] = "us"
    expected["stages"]["train"]["do"]["meta"]["pool"] = "big"
    assert load(root / "dvc.yaml") == expected
    assert "# The ledger" in (root / "dvc.yaml").read_text()
    assert upgrade(root) == {}


def test_prefect_yaml_keeps_schedules_and_changes_only_the_lines_that_name_our_code(root):
    def customise(text):
        text = text.replace("0 2 * * *", "0 4 * * 1").replace("      name: gpu\n", "      name: a100\n")
        return text.replace("deployments:\n", "deployments:\n  - name: gpu\n    entrypoint: flows/mine.py:mine\n\n")

    path = root / "prefect.yaml"
    path.write_text(customise(path.read_text()))
    assert upgrade(root)["prefect.yaml"].problems == []
    assert path.read_text() == customise((ROOT / "prefect.yaml").read_text())


def test_a_copied_deployment_is_mended_too_and_a_name_that_is_gone_is_reported(root):
    with (root / "prefect.yaml").open("a") as file:
        file.write("  - entrypoint: threatscope.team.worker.run_stage\n  - entrypoint: threatscope.team.check.check\n")
    (problem,) = upgrade(root)["prefect.yaml"].problems
    assert "threatscope.team.check.check" in problem
    assert load(root / "prefect.yaml")["deployments"][-2]["entrypoint"] == "threatscope.flows.run_stage"


def test_a_value_that_both_set_stays_the_users_and_is_reported(root):
    edit(root / "dvc.yaml", "stage register\n", "stage register\n    meta: {publishes: false}\n")
    (problem,) = upgrade(root)["dvc.yaml"].problems
    assert "stages.register.meta.publishes" in problem
    assert load(root / "dvc.yaml")["stages"]["register"]["meta"] == {"publishes": False}


def test_a_dry_run_in_the_old_form_is_not_kept_as_a_promotion(root):
    flow = root / "flows" / "retrain.py"
    preview = '@flow\ndef preview(pipeline, model):\n    gate(pipeline, model, "--dry-run")\n\n\n'
    edit(flow, "@flow\n", preview + "@flow\n")
    assert "preview" in "".join(upgrade(root)["flows/retrain.py"].problems)
    assert flow.read_text() == (ROOT / "flows" / "retrain.py").read_text()


def test_imports_are_kept_by_name_wherever_they_stood(root):
    flow = root / "flows" / "pipeline.py"
    edit(flow, "import ThreatscopeError\n", "import ThreatscopeError\nfrom threatscope.team.events import announce\n")
    edit(flow, "import sys\n", "import os.path\nimport sys\n")
    edit(flow, "reproduce(stages or [])\n", 'reproduce(stages or [])\n    announce("Done", os.path.sep)\n')
    assert upgrade(root)["flows/pipeline.py"].problems == []
    for line in ("from threatscope.flows import announce\n", "import os.path\n", 'announce("Done", os.path.sep)\n'):
        assert line in flow.read_text()


def test_a_formatter_makes_no_edit(root):
    subprocess.run([sys.executable, "-m", "ruff", "format", "--isolated", "--no-cache", root / "flows"], check=True)
    edit(root / "flows" / "retrain.py", "23 * 3600", "2 * 3600")
    assert not any(file.problems for file in upgrade(root).values())
    assert "2 * 3600" in (root / "flows" / "retrain.py").read_text()


def test_edited_files_of_this_version_are_left_alone(root):
    upgrade(root)
    edit(root / "flows" / "pipeline.py", "import ThreatscopeError", "import Project, ThreatscopeError")
    edit(root / "flows" / "pipeline.py", "import working_copy", "import announce, working_copy")
    edit(root / "dvc.yaml", "publishes: true", "owner: us")
    assert upgrade(root) == {}
    assert not needs_upgrade(ProjectPaths(root))


def test_a_path_that_the_project_no_longer_offers_is_reported(root):
    (root / "flows" / "mine.py").write_text('def mine(pipeline):\n    return pipeline.project.raw("xray")\n')
    (problem,) = upgrade(root)["flows/mine.py"].problems
    assert "pipeline.project.raw" in problem


def test_a_deleted_file_stays_deleted_and_a_damaged_one_stays_as_it_is(root):
    (root / "flows" / "drift.py").unlink()
    damaged = (root / "dvc.yaml").read_text() + "  mine: [\n"
    (root / "dvc.yaml").write_text(damaged)
    edit(root / "flows" / "pipeline.py", "@flow", "@flow(")
    (root / "flows" / "study.py").write_bytes(b"# caf\xe9\n")
    files = upgrade(root)
    assert "cannot be parsed" in files["dvc.yaml"].problems[0]
    assert "cannot be parsed" in files["flows/pipeline.py"].problems[0]
    assert "not UTF-8" in files["flows/study.py"].problems[0]
    assert (root / "dvc.yaml").read_text() == damaged
    assert not (root / "flows" / "drift.py").exists()
