import logging
import sys

import psutil
import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.processes import CommandRunner

from projects import started, wait_for


def test_children_end_when_their_parent_is_killed(tmp_path):
    script = (
        "from pathlib import Path; from threatscope.orchestration.processes import CommandRunner\n"
        "stubborn = 'trap \"\" INT; sleep 600 & echo $! > pid.new; mv pid.new pid; wait'\n"
        "CommandRunner(Path()).run('it', ['sh', '-c', stubborn])"
    )
    with started(tmp_path, sys.executable, "-c", script) as parent:
        wait_for((tmp_path / "pid").exists)
        grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
        parent.kill()
    wait_for(lambda: not grandchild.is_running() or grandchild.status() == "zombie", 30)


def test_all_output_is_logged_and_a_failure_shows_its_last_lines(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "threatscope"), pytest.raises(ThreatscopeError) as failure:
        CommandRunner(tmp_path).run("counting", ["sh", "-c", "seq 20; echo; echo 100% wrong >&2; exit 3"])
    lines = [*map(str, range(1, 21)), "100% wrong"]
    assert caplog.messages == lines
    assert str(failure.value).splitlines() == ["counting failed:", *lines[-12:]]
