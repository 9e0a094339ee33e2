"""Which of a version's outputs `restore` can do without."""

import shutil

import pytest
from dvc.repo import Repo

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.project.restore import _fetch_outputs
from threatscope.release.registry.names import Version

from builders import write

OUTPUTS = {"reports/gema/metrics.json": "{}", "reports/gema/report.html": "329 images a second"}


@pytest.fixture
def fetch_without(tmp_path):
    """Fetches the outputs into a draft, from a cache that has lost those named. Returns the files that arrive."""
    source, draft = ProjectPaths(tmp_path / "source"), ProjectPaths(tmp_path / "draft")
    write(source.root, OUTPUTS | {"dvc.yaml": f"stages:\n  evaluate:\n    cmd: 'true'\n    outs: {list(OUTPUTS)}\n"})
    draft.root.mkdir()
    draft.git("init")
    Repo.init(str(draft.root)).close()
    with Repo.init(str(source.root), no_scm=True) as repo:
        repo.commit(force=True)
    for name in ("dvc.yaml", "dvc.lock"):
        shutil.copy(source.root / name, draft.root)

    def fetch(*lost):
        for path in filter(lambda path: path.is_file(), (source.root / ".dvc/cache/files").rglob("*")):
            if path.read_text() in [OUTPUTS[name] for name in lost]:
                path.unlink()
        _fetch_outputs(source, draft, Version("gema", 1, {}))
        return [name for name in OUTPUTS if (draft.root / name).exists()]

    return fetch


def test_a_report_that_is_in_the_cache_is_restored(fetch_without, caplog):
    assert fetch_without() == list(OUTPUTS)
    assert "HTML report" not in caplog.text


def test_a_lost_report_is_named_and_the_rest_is_restored(fetch_without, caplog):
    assert fetch_without("reports/gema/report.html") == ["reports/gema/metrics.json"]
    assert "The HTML report of gema/1 is not in" in caplog.text


def test_any_other_lost_output_is_refused(fetch_without):
    with pytest.raises(ThreatscopeError, match="The data of gema/1 is not all in"):
        fetch_without("reports/gema/metrics.json")
