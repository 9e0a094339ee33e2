import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.orchestration import summary

OUTPUT = {"path": "out", "nfiles": 2, "size": 10}
ROW = {"output": "out", "files": 2, "bytes": 10}


@pytest.mark.parametrize(
    ("lock_entry", "rows"),
    [
        ({"cmd": "python mine.py train gema", "outs": [OUTPUT]}, [ROW]),
        ({"cmd": ["make", "make check"], "outs": [OUTPUT]}, [ROW]),
        ({"cmd": "python notify.py"}, []),
    ],
    ids=["words like ours", "several commands", "no outputs"],
)
def test_a_users_own_stage_is_summarised_by_its_files(lock_entry, rows, tmp_path, monkeypatch):
    tables = {}
    monkeypatch.setattr(summary, "show_table", tables.__setitem__)
    summary.show_stage_summary(ProjectPaths(tmp_path), "mine", lock_entry)
    assert tables == {"mine": rows}
