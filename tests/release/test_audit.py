"""An audit's folder: what it says, and that nothing in it can be altered unnoticed."""

import hashlib
import json
import re
import shutil
import socket
import subprocess

import pytest
from bs4 import BeautifulSoup

from threatscope.release.audit import verify_audit
from threatscope.release.audit_page import audit_page
from threatscope.release.version_files import file_hashes
from threatscope.runtime.record.entries import Entry

from projects import put_in_service
from registries import GOOD, NO_FLOORS, ODD, SCISSORS_ONLY, STRICT, audit_words, promote, set_gate

REASON = "<script>alert(1)</script> The lane's scanner changed"


def read_page(folder):
    page = BeautifulSoup((folder / "index.html").read_text(), "html.parser")
    assert not page.select("script, a[href], img, link")
    return page.select_one(".verdict")["class"][1], " ".join(page.get_text().split())


def list_again(folder):
    """What a forger would do after an edit."""
    (folder / "SHA256SUMS").unlink()
    (folder / "SHA256SUMS").write_text("".join(f"{digest}  {name}\n" for name, digest in file_hashes(folder).items()))


def test_an_audit_tells_a_release_and_shows_any_alteration_offline(project, cli, tmp_path, monkeypatch):
    assert promote(cli, GOOD, "--reason", "The first")[0] == "pass"
    assert cli("audit", "gema", tmp_path / "first").status == 0
    colour, text = read_page(tmp_path / "first")
    likely, proven = re.search(r"likely ([\d.]+)%", text), re.search(r"floor on Pd\d.*?at least ([\d.]+)%", text)
    assert (colour, float(likely[1]) < float(proven[1])) == ("pass", True)
    assert re.search(r"seen \d+ images\. The fingerprint of its training data is \w{64}.* xray, of [\d,]+ files", text)
    set_gate(project, floors=NO_FLOORS | {"map50": 0.0123})
    promote(cli, SCISSORS_ONLY, "--override", "--reason", REASON)
    written = json.loads(cli("audit", f"gema/{SCISSORS_ONLY}", folder := tmp_path / "audit", "--json").out)
    colour, text = read_page(folder)
    wanted = [
        "In service, by override",
        REASON,
        f"gun, {ODD}, scissors",
        "the training split of xray",
        "Research only",
        "0.0123",
        "mAP50 against the champion",
        "not committed: params.yaml",
        "Its images are synthetic",
        "Version 1: Passed, and put into service",
    ]
    assert (colour, [words for words in wanted if words not in text]) == ("inconclusive", [])
    assert cli("audit", "gema", folder).status == 2, "it is not empty"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it must work offline"))
    (folder / ".DS_Store").write_bytes(b"from a file browser")
    assert json.loads(cli("audit", "--verify", folder, "--json").out) == written
    (folder / ".DS_Store").unlink()
    assert written["digest"] == hashlib.sha256((folder / "SHA256SUMS").read_bytes()).hexdigest()
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)

    for name in file_hashes(folder):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content + b"x")
        assert verify_audit(folder).problems, name
        (folder / name).unlink()
        assert verify_audit(folder).problems == [f"{name} is missing."]
        (folder / name).write_bytes(content)
    (folder / "more.txt").write_text("")
    done = cli("audit", "--verify", folder)
    assert (done.status, "more.txt has been added" in done.out) == (1, True)
    (folder / "more.txt").unlink()

    for name, old, new, words in (
        ("index.html", b"by override", b"", "does not say what the other files say"),
        ("record/000002.json", b'"override"', b'"promote"', "has been edited"),
        ("record/000002.json", None, None, "does not end with"),
        ("provenance/params.yaml", b"Research only", b"Any use", "not the file that entry 2 names"),
        ("bundle/bundle.json", b"0.3", b"0.1", "not the bundle"),
    ):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content.replace(old, new)) if old else (folder / name).unlink()
        list_again(folder)
        assert words in verify_audit(folder).problems[0]
        (folder / name).write_bytes(content)

    # Naming another maker spoils no sound audit, and excuses no altered page.
    about = json.loads((folder / "audit.json").read_text())
    (folder / "audit.json").write_text(json.dumps(about | {"renderer": "threatscope 0.0.1"}))
    list_again(folder)
    assert cli("audit", "--verify", folder).status == 0
    (folder / "index.html").write_text((folder / "index.html").read_text().replace("by override", ""))
    list_again(folder)
    done = cli("audit", "--verify", folder, "--json")
    assert (done.status, json.loads(done.out)["verified"], "index.html is not" in done.out) == (1, False, True)


def test_a_page_does_not_give_the_promoters_reason_as_the_gates_nor_guess_at_unknown_settings(project, cli, tmp_path):
    promote(cli, SCISSORS_ONLY, "--reason", "second")
    text = audit_words(cli, SCISSORS_ONLY, tmp_path / "audit")
    assert re.search(r"The gate's first objection: floor on .* put it forward with the reason: “second”", text)
    copied = audit_page("another/1", tmp_path / "audit", [], "today")
    assert ("from scratch" in text, "from scratch" in copied, "likely" in copied) == (True, False, False)
    entry = Entry.decode((tmp_path / "audit" / "record" / "000001.json").read_bytes(), "it")
    from_another = entry.model_copy(update={"tags": entry.tags | {"registered_as": "another"}})
    assert "from scratch" not in audit_page("gema/4", tmp_path / "audit", [from_another], "today")


def test_a_version_that_is_not_in_service_is_never_green(project, cli, tmp_path):
    put_in_service(project, GOOD)
    put_in_service(project, STRICT)
    cli("rollback", "gema")
    for version, words in ((STRICT, "Withdrawn from service"), (SCISSORS_ONLY, "has never judged it")):
        assert cli("audit", f"gema/{version}", tmp_path / str(version)).status == 0
        colour, text = read_page(tmp_path / str(version))
        assert (colour, words in text) == ("inconclusive", True)
    assert [cli("audit", *arguments).status for arguments in ([], ["gema"], ["--verify", tmp_path])] == [2, 2, 2]
