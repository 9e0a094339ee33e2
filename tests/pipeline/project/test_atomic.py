"""`add` and `restore` happen wholly or not at all, whenever they are killed and whatever runs beside them."""

import shutil
import signal
from itertools import count
from pathlib import Path

import pytest

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.draft_folder import move_into_place, scratch_beside
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.pipeline.dvc import locked_repository
from threatscope.pipeline.project.create import create
from threatscope.pipeline.project.transaction import stage_running, undo_interrupted_add

import killing
from builders import write
from projects import run_stages

HEADER = "filename,class,xmin,ymin,xmax,ymax,who\n"


def scans(folder, people, threat="gun"):
    """The first two people always have guns, so an inbox that has grown loses no label and replaces its delivery."""
    rows = "".join(f"{person}.jpg,{'gun' if person <= 2 else threat},9,9,30,30,{person}\n" for person in people)
    return write(folder, {f"{person}.jpg": person for person in people} | {"boxes.csv": HEADER + rows})


def contents(project):
    """All that git or DVC would record. A line in data/raw/.gitignore records nothing."""
    files = [*project.root.glob("*.*"), *project.root.glob("data/**/*")]
    skipped = project.raw(".gitignore")
    return {project.relative(path): path.read_bytes() for path in files if path.is_file() and path != skipped}


def copy_of(project, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return ProjectPaths(shutil.copytree(project.root, folder, symlinks=True))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    project = create(tmp_path_factory.mktemp("atomic") / "sample", 50, ["body"])
    project.ledger("body").write_text("name,hash,group,unit,split\nscan.jpg,0123456789abcdef,,,test\n")
    return project


@pytest.fixture
def project(sample, tmp_path, monkeypatch, cli):
    """With a first delivery of real data."""
    project = copy_of(sample, tmp_path / "project")
    monkeypatch.chdir(project.root)
    assert cli("add", "body", scans(tmp_path / "inbox", [1, 2]), "--group", "who").status == 0
    return project


def killed_at_each_step(project, folder, arguments, every_change=False):
    for step in count():
        killed = copy_of(project, folder)
        if (status := killing.run(killed.root, arguments, step, every_change)) == 0:
            return
        assert status == -signal.SIGKILL
        yield killed


@pytest.mark.parametrize(
    ("case", "every_change"),
    [
        ("on the sample", False),
        pytest.param("a second delivery", False, marks=pytest.mark.long),
        pytest.param("a new dataset", False, marks=pytest.mark.long),
        pytest.param("a grown inbox", True, marks=pytest.mark.long),
    ],
)
def test_add_killed_at_each_step_and_run_again_equals_an_undisturbed_one(sample, project, tmp_path, case, every_change):
    start = sample if case == "on the sample" else project
    source = scans(tmp_path / "new", [1, 2, 3] if case == "a grown inbox" else [3, 4], "knife")
    arguments = ["add", "bags" if case == "a new dataset" else "body", source, "--group", "who"]
    undisturbed = copy_of(start, tmp_path / "undisturbed")
    assert killing.run(undisturbed.root, arguments) == 0
    before, after = contents(start), contents(undisturbed)

    half_added = 0
    for killed in killed_at_each_step(start, tmp_path / "killed", arguments, every_change):
        if contents(killed) not in (before, after):
            half_added += 1
            opened = copy_of(killed, tmp_path / "opened")
            undo_interrupted_add(opened)
            assert contents(opened) == before
        assert killing.run(killed.root, arguments) == 0
        assert contents(killed) == after
        assert not (killed.local / "adding").exists()
    assert half_added >= 3


@pytest.fixture
def half_added(project, tmp_path, cli, monkeypatch):
    """An `add` of a grown inbox that has done all but write params.yaml, and has not cleaned up."""

    def stop(path, target):
        if target == project.params:
            raise KeyboardInterrupt
        return replace(path, target)

    before, replace = contents(project), Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop)
        patch.setattr("threatscope.pipeline.project.transaction.Transaction.close", lambda _: None)
        assert cli("add", "body", scans(tmp_path / "inbox", [1, 2, 3], "knife")).status == 130
    assert (project.raw("body") / "3.jpg").exists()
    return before


def test_undoing_may_be_killed_too(project, half_added, tmp_path):
    kills = 0
    for killed in killed_at_each_step(project, tmp_path / "killed", ["sample"]):
        kills += 1
        undo_interrupted_add(killed)
        assert contents(killed) == half_added
    assert kills >= 4


def test_a_stage_never_reads_a_half_added_dataset(project, half_added, caplog):
    run_stages(project, "body", "ingest")
    assert "has been undone" in caplog.text
    assert Dataset.load(project.derived("body", "ingest")).boxes["class"].to_list() == ["gun", "gun"]


def test_undoing_keeps_what_was_edited_after_the_kill(project, half_added, cli):
    project.params.write_text(project.params.read_text() + "# My note\n")
    write(project.raw("body"), {"mine.jpg": 9})
    assert "data/raw/body/mine.jpg has changed since" in cli("sample").err
    (project.raw("body") / "mine.jpg").rename(project.root.parent / "mine.jpg")
    assert cli("sample").status == 0
    assert contents(project) == half_added | {"params.yaml": half_added["params.yaml"] + b"# My note\n"}


def test_adds_at_once_keep_every_delivery_and_class(project, tmp_path):
    threats = ["knife", "axe", "saw"]
    sources = [scans(tmp_path / threat, [10 + number], threat) for number, threat in enumerate(threats)]
    processes = [killing.start(project.root, ["add", "body", source]) for source in sources]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert sorted(load_params(project.params).datasets["body"].ingest.classes) == ["axe", "gun", "knife", "saw"]
    assert "nfiles: 9" in project.raw("body.dvc").read_text()


def test_add_changes_nothing_while_a_stage_or_dvc_runs(project, tmp_path, cli, monkeypatch):
    before, source = contents(project), scans(tmp_path / "new", [3])
    with stage_running(project):
        assert "A stage of the pipeline is running" in cli("add", "body", source).err
    monkeypatch.setattr("dvc.lock.DEFAULT_TIMEOUT", 0)
    with locked_repository(project):
        assert "Unable to acquire lock" in cli("add", "body", source).err
    assert contents(project) == before


def test_an_add_that_fails_inside_dvc_changes_nothing(project, tmp_path, cli):
    before = contents(project)
    shutil.rmtree(project.root / ".dvc" / "cache")
    (project.root / ".dvc" / "cache").write_text("A file in the way of the cache.")
    assert cli("add", "body", scans(tmp_path / "new", [3], "knife")).status == 1
    assert contents(project) == before


def test_data_without_an_entry_gets_one_when_it_is_added_again(project, tmp_path, cli):
    source = scans(tmp_path / "stranded", [5, 6])
    shutil.copytree(source, project.raw("bags"))
    assert "has no entry" in cli("add", "bags", scans(tmp_path / "other", [7])).err
    assert cli("add", "bags", source, "--group", "who").status == 0
    assert load_params(project.params).datasets["bags"].ingest.group == "who"


def test_a_restored_folder_appears_whole_and_has_one_writer(tmp_path):
    folder = tmp_path / "restored"
    folder.mkdir(mode=0o700)
    write(tmp_path / ".restored.draft" / "work", {"project/left-by-a-kill": ""})
    with scratch_beside(folder) as scratch:
        draft = write(scratch / "project", {"params.yaml": "", "data/scan.jpg": 1})
        with pytest.raises(ThreatscopeError, match="Another process is writing"), scratch_beside(folder):
            pass
        assert list(folder.iterdir()) == []
        move_into_place(draft, folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "params.yaml", "restored", "scan.jpg"]
    assert folder.stat().st_mode & 0o777 == 0o700
