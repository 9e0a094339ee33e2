import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

from threatscope.core.errors import ImageError
from threatscope.serving.scanning.sources import list_items

from builders import encoded, picture, write
from projects import command

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        "


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr("threatscope.serving.scanning.sources.SETTLE_SECONDS", 0)


def kinds(*sources):
    return {item.name: "error" if item.problem else item.kind for item in list_items(list(map(str, sources)))}


def test_every_file_gets_a_line_or_a_count(scan, bags, tmp_path, monkeypatch):
    armed = Path(bags["alarm"][0].source).read_bytes()
    images = [".hidden/a.jpg", "._real.jpg", "__MACOSX/b.jpg", "c", "d.mpo", "e.dat", "~$f.jpg"]
    unreadable = {"empty.png": b"", "text.jpg": b"text", "scan.dcs": bytes(128) + b"DICM"}
    others = {
        "._a.jpg": APPLE_DOUBLE,
        "._v.mp4": APPLE_DOUBLE,
        ".DS_Store": b"x",
        "a.zip": b"PK\3\4",
        "a.pdf": b"%PDF-",
    }
    monkeypatch.chdir(write(tmp_path, dict.fromkeys(images, armed) | unreadable | others))
    links = {"dangling": "gone", "loop.jpg": "loop.jpg", "zero.jpg": "/dev/zero"}
    for name, target in (links | {".hidden/up": "..", "linked.jpg": "c"}).items():
        Path(name).symlink_to(target)
    for name in ("pipe", "pipe.jpg", "pipe.mp4"):
        os.mkfifo(name)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    done = scan(".")
    assert {result["source"].removeprefix("./"): result["decision"] for result in done.results} == dict.fromkeys(
        [*images, "linked.jpg"], "alarm"
    ) | dict.fromkeys([*unreadable, *links, "pipe.jpg", "pipe.mp4"], "error")
    assert done.status == 1
    assert f"no image or video ({len([*others, 'up', 'pipe', 'socket'])})" in done.err


def test_what_cannot_be_listed_or_opened_is_an_error_and_the_rest_goes_on(tmp_path):
    write(tmp_path, {"a.jpg": 0, "locked/b.jpg": 1, "secret": 2, "unsearchable/c.jpg": 3, "z.jpg": 4})
    for name, mode in (("locked", 0), ("secret", 0), ("unsearchable", 0o400)):
        (tmp_path / name).chmod(mode)
    program = (
        "import json; from threatscope.serving.scanning.sources import list_items;"
        "print(json.dumps({item.name: item.problem for item in list_items(['.'])}))"
    )
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    assert json.loads(command(tmp_path, *unprivileged, sys.executable, "-c", program).stdout) == {
        "a.jpg": None,
        "locked": "the folder cannot be listed (Permission denied)",
        "secret": "the file cannot be read (Permission denied)",
        "unsearchable/c.jpg": "the file cannot be read (Permission denied)",
        "z.jpg": None,
    }


def test_linked_folders_are_listed_once_and_by_their_own_name(tmp_path):
    write(tmp_path, {"in/z/a.jpg": 0, "outside/b.jpg": 1})
    for name, target in {"in/latest": "z", "in/out": "../outside", "outside/back": "../in"}.items():
        (tmp_path / name).symlink_to(target)
    assert kinds(tmp_path / "in") == {"out/b.jpg": "image", "z/a.jpg": "image"}


def test_a_named_pipe_is_read_but_never_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (item,) = list_items([str(pipe)])
    assert item.read() == b""
    reading, writing = os.pipe()
    os.write(writing, content := encoded(picture(0), "JPEG"))
    threading.Timer(0.05, os.close, [writing]).start()
    (item,) = list_items([f"/dev/fd/{reading}"])
    assert item.read() == content
    os.close(reading)
    assert kinds("/dev/zero") == {"zero": "error"}


def test_a_file_that_is_still_being_written_is_an_error(tmp_path):
    write(tmp_path, {"a.jpg": 0, "b.jpg": 1})
    before, during = list_items([str(tmp_path)])
    (tmp_path / "a.jpg").write_bytes(b"more")
    with pytest.raises(ImageError, match="changed"):
        before.read()
    with pytest.raises(ImageError, match="changed"), during.open():
        (tmp_path / "b.jpg").write_bytes(b"more")
