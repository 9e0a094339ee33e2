import io
import sys

from threatscope.core.logs import logging_to_stderr
from threatscope.core.progress import with_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_appears_only_when_the_program_has_asked_for_the_log(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    assert list(with_progress(range(3), "Counting", 3)) == [0, 1, 2]
    assert terminal.getvalue() == ""
    with logging_to_stderr():
        assert list(with_progress(range(3), "Counting", 3)) == [0, 1, 2]
    assert "Counting" in terminal.getvalue()
