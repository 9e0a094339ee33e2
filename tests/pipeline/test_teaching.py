"""A teacher and unlabelled images, from params.yaml to the gate."""

import io
import json
import shutil
import zipfile
from contextlib import chdir

import polars as pl
import pytest

from threatscope.config.networks import Network
from threatscope.config.params import load_params
from threatscope.config.paths import COMMIT_VARIABLE, ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.core.preprocessing import Preprocessing
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sample.folders import write_sample
from threatscope.datasets.splitting.seen_images import SEEN, read_seen
from threatscope.datasets.storage import Shards
from threatscope.orchestration import job_archive
from threatscope.orchestration.graph import stages_in_order
from threatscope.orchestration.job_archive import JobArchive
from threatscope.orchestration.lock_entries import read_lock_entry
from threatscope.pipeline.dvc import repository, stage_at, stale_stages
from threatscope.pipeline.project.restore import restore
from threatscope.pipeline.stages import register, train
from threatscope.pipeline.stages.dispatch import run_stage
from threatscope.release.gate.preconditions import check_no_leak
from threatscope.release.lineage.teachers import MODEL_LABELLED_TAG
from threatscope.release.registry import model_card
from threatscope.release.registry.names import Reference
from threatscope.release.registry.store import Store
from threatscope.runtime.bundle import Bundle

from builders import in_memory, write
from projects import command, editing, record_of, reproduce_in_process, run_stages, small_project


@pytest.fixture(scope="module")
def split_project(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("teaching") / "project", data="split")
    run_stages(project, "xray", "ingest", "validate", "split")
    return project


@pytest.fixture
def project(split_project, tmp_path):
    return ProjectPaths(shutil.copytree(split_project.root, tmp_path / "project", symlinks=True))


def dataset_of(project):
    return Dataset.load(project.derived("xray", "split"))


def set_train(project, model="gema", **changes):
    """Change a model's settings. A new model starts as a copy of the first."""
    with editing(project) as params:
        entry = params["models"].setdefault(model, json.loads(json.dumps(params["models"]["gema"])))
        entry["train"] |= changes


def bundle_in(project, folder, seen=None, weights=b"weights", window=None):
    """A bundle that is never run, with a list of the images that it has seen if `seen` is given."""
    fields = {"classes": dataset_of(project).info.classes, "context": [], "synthetic": False}
    preprocessing = Preprocessing(image_size=64, window=window)
    Bundle.create(project.root / folder, weights, network=Network(), preprocessing=preprocessing, **fields)
    if seen is not None:
        seen.write_parquet(project.root / folder / "seen.parquet")


def seen_in(project, *splits, used_as=None):
    images = dataset_of(project).images.filter(pl.col("split").is_in(splits))
    return images.select(*SEEN.names(), split=pl.lit(used_as) if used_as else "split")


def job_of(project, **changes):
    set_train(project, **changes)
    return train.job_for(Store(project, Tracking()), "gema", load_params(project.params).model("gema").train)


def leak_check(project, **changes):
    return check_no_leak("it", train._seen_images(project, job_of(project, **changes)), dataset_of(project))


def image_of(project, split):
    sha256 = dataset_of(project).in_split(split).images["sha256"][0]
    return Shards(project.derived("xray", "original")).read_bytes(sha256)


def test_a_teacher_with_another_window_is_refused(project):
    bundle_in(project, "big", window=[0.0, 4095.0])
    with pytest.raises(ThreatscopeError, match="the dataset's is none"):
        job_of(project, teacher="big")


@pytest.mark.parametrize("setting", ["teacher", "weights"])
def test_a_teacher_or_a_parent_may_be_tuned_on_validation_images_but_not_trained_on_them(project, setting):
    bundle_in(project, "tuned", seen_in(project, "train", "val"))
    assert leak_check(project, **{setting: "tuned"}).result == "pass"
    bundle_in(project, "earlier", seen_in(project, "train", "val").drop("split"))
    assert leak_check(project, **{setting: "earlier"}).result == "pass"
    for used_as in ("train", "unlabelled"):
        bundle_in(project, "spoilt", seen_in(project, "val", used_as=used_as))
        with pytest.raises(ThreatscopeError, match=r"has learnt from \d+ validation images"):
            job_of(project, **{setting: "spoilt"})


@pytest.mark.parametrize("setting", ["teacher", "weights"])
def test_the_gate_counts_what_a_teacher_or_a_parent_saw_and_doubts_what_is_not_known(project, setting):
    bundle_in(project, "leaky", seen_in(project, "test", used_as="train").head(1))
    assert leak_check(project, **{setting: "leaky"}).result == "fail"

    # A run of the same name, but of other weights, does not vouch for it.
    bundle_in(project, "runs/big", seen_in(project, "train"), weights=b"other weights")
    bundle_in(project, "elsewhere/big")
    check = leak_check(project, **{setting: "elsewhere/big"})
    assert (check.result, "elsewhere/big" in check.reason, "in common" in check.reason) == ("inconclusive", True, False)

    seen = train._seen_images(project, job_of(project))
    assert check_no_leak("it", seen, dataset_of(project), is_candidate=False).result == "unjudged"
    bundle_in(project, "student", seen, weights=b"a student's")
    assert leak_check(project, **{setting: "student"}).result == "inconclusive"

    bundle_in(project, "runs/any-name", seen_in(project, "train"))
    assert leak_check(project, **{setting: "elsewhere/big"}).result == "pass"


def test_the_job_holds_no_test_image_and_a_later_copy_of_an_unlabelled_one_fails_the_gate(project):
    write(project.root / "pile", {"new.png": 1, "test.jpg": image_of(project, "test")})
    job = job_of(project, unlabelled="pile")
    assert (job.unlabelled.images["name"].to_list(), set(job.dataset.images["split"])) == (
        ["new.png"],
        {"train", "val"},
    )
    seen = train._seen_images(project, job)
    assert check_no_leak("it", seen, dataset_of(project)).result == "pass"

    write(project.raw("xray"), {"test/images/later.jpg": 1, "test/labels/later.txt": "0 0.5 0.5 0.2 0.2"})
    run_stages(project, "xray", "ingest", "validate", "split")
    check = check_no_leak("it", seen, dataset_of(project))
    assert (check.result, "later.jpg" in check.reason) == ("fail", True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": "nowhere"}, "holds no bundle"),
        ({"teacher": "models/gema"}, "gema teach gema"),
        ({"unlabelled": "nowhere"}, "is no folder"),
        ({"unlabelled": "data"}, "holds the pipeline's own outputs"),
    ],
)
def test_prepare_refuses_a_wrong_setting(project, changes, message):
    set_train(project, **changes)
    with pytest.raises(ThreatscopeError, match=message):
        run_stage(project, "prepare")


def test_the_gate_says_whose_groups_it_could_not_compare():
    dataset = in_memory([{"name": "1", "group": "ann"}, {"name": "2", "group": "bob", "split": "test", "uses": 1}])
    seen = pl.DataFrame({"sha256": [dataset.images["sha256"][0], "another dataset's"]})
    assert check_no_leak("it", seen.head(1), dataset).reason == "no image, copy or group in common"
    assert "the groups of 1 images that it has seen are not known" in check_no_leak("it", seen, dataset).reason


@pytest.mark.parametrize(
    ("count", "said"), [("0", "from none of"), ("1200", "1,200 model-labelled images, out of 2,000")]
)
def test_the_card_counts_the_images_that_were_learnt_from(count, said):
    tags = {"unlabelled": "pile", "unlabelled_images": "2000", "unlabelled_sha256": "0" * 64, MODEL_LABELLED_TAG: count}
    assert said in "".join(model_card._teaching(tags))


def test_git_takes_no_unlabelled_image(project):
    write(project.root / "data" / "unlabelled", {"secret.png": 1})
    set_train(project, unlabelled="data/unlabelled")
    run_stage(project, "prepare")
    added = command(project.root, "git", "add", "--all", "--dry-run").said
    assert ("params.yaml" in added, "secret.png" in added) == (True, False)


def test_a_model_waits_for_its_parent_and_is_not_registered_once_that_has_other_weights(project, monkeypatch):
    set_train(project, "small", weights="models/gema")
    params = load_params(project.params)
    run_stage(project, "prepare")  # The parent is not made yet.
    with monkeypatch.context() as under_dvc:
        under_dvc.setenv("DVC_STAGE", "train@small")
        with pytest.raises(ThreatscopeError, match="its parent model, gema, is not up to date"):
            run_stage(project, "train", "small")

    bundle_in(project, "models/gema", seen_in(project, "train"))
    assert "models/gema/model.safetensors" in JobArchive.for_stage(project, "train@small").files
    job = train.job_for(Store(project, Tracking()), "small", params.model("small").train)
    record = train._new_run_record(project, job, {})
    assert record.tags["donor"] == "models/gema"
    write_json(project.model("small").run / "run.json", record.model_dump())
    bundle_in(project, "models/gema", window=[0.0, 255.0])  # Another bundle of the same weights.
    register._refuse_former_sources(project, params, "small")
    bundle_in(project, "models/gema", weights=b"better weights")
    with pytest.raises(ThreatscopeError, match="its parent model, gema, has changed"):
        register._refuse_former_sources(project, params, "small")


@pytest.mark.parametrize(
    "changes", [{"teacher": "./models/gema/"}, {"teacher": "runs/gema"}, {"weights": "models/gema/model.safetensors"}]
)
def test_a_flow_packages_a_teacher_or_a_parent_before_it_trains_from_it(project, changes):
    set_train(project, "small", **changes)
    stages = {stage.address: stage for stage in stages_in_order(project, ["train@small"])}
    assert "package@gema" in stages["train@small"].upstream
    assert "train@gema" in stages


def test_a_job_changes_with_its_inputs_and_takes_a_large_folder_through_dvc(project, monkeypatch):
    def archive():
        return JobArchive.for_stage(project, "train@gema")

    write(project.root / "pile", {"a/b.png": 1})
    bundle_in(project, "big")
    bundle_in(project, "runs/big", seen_in(project, "train"))
    set_train(project, teacher="big", unlabelled="pile")
    run_stage(project, "prepare")
    first = archive()
    wanted = {"pile/a/b.png", "big/model.safetensors", "runs/big/seen.parquet", "data/raw/xray.splits.csv"}
    assert wanted <= set(first.files)
    (project.root / "pile/a/b.png").touch()
    assert archive().job_id == first.job_id
    write(project.root / "pile", {"a/c.png": 2})
    second = archive()
    bundle_in(project, "big", weights=b"better weights")
    assert len({first.job_id, second.job_id, archive().job_id}) == 3

    monkeypatch.setattr(job_archive, "MOST_FOLDER_BYTES", 100)
    with pytest.raises(ThreatscopeError, match=r"too much to send.*`dvc add pile`"):
        archive()
    with chdir(project.root), repository(project) as repo:
        repo.add("pile")
    tracked = archive()
    assert ("pile" in tracked.data, "pile.dvc" in tracked.files, "pile/a/b.png" in tracked.files) == (True, True, False)
    write(project.root / "pile", {"d.png": 3})
    with pytest.raises(ThreatscopeError, match="pile has changed"):
        archive()


@pytest.mark.long
def test_a_student_goes_through_dvc_a_worker_the_gate_and_an_audit(tmp_path, cli, monkeypatch):
    project = small_project(tmp_path / "project", epochs=None, steps=2, batch=4)
    monkeypatch.chdir(project.root)
    write_sample("xray", tmp_path / "more", 20, 7)
    pile = shutil.copytree(tmp_path / "more", project.root / "scans" / "unlabelled")
    with editing(project) as params:
        params["models"]["gema"]["package"] = {"runtime": "torch"}
    set_train(project, "small", seed=5, teacher="models/gema", unlabelled="scans/unlabelled")

    def stale():
        return {stage for stage in stale_stages(project) if stage.endswith(("@gema", "@small"))}

    def tags_of_run():
        return read_json(project.model("small").run / "run.json")["tags"]

    reproduce_in_process(project, "bootstrap@xray")
    write(pile, {"held-out.jpg": image_of(project, "val")})
    refused = command(project.root, "dvc", "repro", "train@small", check=False)
    assert "Run `dvc repro package@gema` first" in refused.said
    reproduce_in_process(project, "package@gema")
    assert (
        "20 unlabelled images of scans/unlabelled are used" in command(project.root, "dvc", "repro", "train@small").said
    )
    reproduce_in_process(project, "register")
    assert stale() == set()

    teacher = Bundle.load(project.model("gema").bundle)
    left_out = pl.read_csv(project.model("small").run / "unlabelled-left-out.csv")
    assert left_out.filter(rule="leak")["name"].to_list() == ["scans/unlabelled/held-out.jpg"]
    assert len(read_seen(project.model("small").run / "seen.parquet").filter(split="unlabelled")) == 20
    record = record_of(project, "small")
    version = record.resolve(Reference("small", number=1))
    client = record.versions.store.client
    assert (
        version.tags["teacher_sha256"] == client.get_run(version.run_id).data.params["teacher_sha256"] == teacher.sha256
    )
    card = client.get_model_version("small", "1").description
    assert f"Its teacher was models/gema, bundle `{teacher.sha256[:12]}`. That teacher was trained on **synth" in card
    assert "It learnt from none of the unlabelled images in scans/unlabelled." in card  # Two steps make no teacher.

    assert cli("audit", "small/1", tmp_path / "audit").status == 0
    assert teacher.sha256 in (tmp_path / "audit" / "index.html").read_text()
    assert "no image, copy or group in common" in cli("promote", "small", "--dry-run", "--json").out
    restored = restore(record, version, tmp_path / "restored")
    assert (
        Bundle.load(restored.root / load_params(restored.params).model("small").train.teacher).sha256 == teacher.sha256
    )

    # A worker records the same inputs as this machine has.
    write(pile, {"one-more.png": 1})
    assert stale() == {"train@small"}
    archive = JobArchive.for_stage(project, "train@small")
    worker = ProjectPaths(tmp_path / "worker")
    zipfile.ZipFile(io.BytesIO(archive.to_zip())).extractall(worker.root)
    for output in archive.data:  # In place of `dvc pull`.
        shutil.copytree(project.root / output, worker.root / output)
    command(worker.root, "dvc", "config", "core.no_scm", "true")
    options = ["--single-item", "--force", "--no-run-cache"]
    command(worker.root, "dvc", "repro", *options, "train@small", **{COMMIT_VARIABLE: ""})
    tags = read_json(worker.model("small").run / "run.json")["tags"]
    assert (tags["unlabelled_images"], "unlisted_models" in tags) == ("21", False)
    with repository(project) as repo:
        hashes = {dep.def_path: dep.get_hash().value for dep in stage_at(repo, project, "train@small").deps}
    del hashes["params.yaml"]
    assert {dep["path"]: dep["md5"] for dep in read_lock_entry(worker, "train@small")["deps"]} == hashes
    (pile / "one-more.png").unlink()

    # A teacher that is packaged after its student was found up to date does not slip through.
    set_train(project, seed=1)
    reproduce_in_process(project, "evaluate@gema")
    assert stale() == {"train@small"}
    with pytest.raises(ThreatscopeError, match="has changed since it was trained"):
        run_stage(project, "register")

    # The first teacher's run is gone now. Its version knows what it saw, and its bare bundle does not.
    set_train(project, "small", teacher="gema/1", unlabelled=None)
    run_stage(project, "train", "small")
    assert (tags_of_run()["teacher"], tags_of_run()["teacher_sha256"]) == ("gema/1", teacher.sha256)
    assert "unlisted_models" not in tags_of_run()
    teacher.save(project.root / "bare")
    set_train(project, "small", teacher="bare", seed=6)  # Two steps alone would give the same bundle again.
    reproduce_in_process(project, "register")
    judged = cli("promote", "small/2", "--dry-run", "--json").out
    assert ("the teacher bare, which came without a list" in judged, "in common" in judged) == (True, False)

    # A parent in the project is watched as a teacher is, and named on the card.
    set_train(project, "small", teacher=None, weights="models/gema")
    reproduce_in_process(project, "register")
    assert "It started from models/gema" in client.get_model_version("small", "3").description
    set_train(project, seed=2)
    reproduce_in_process(project, "evaluate@gema")
    assert stale() == {"train@small"}
    with pytest.raises(ThreatscopeError, match="its parent model, gema, has changed"):
        run_stage(project, "register")
