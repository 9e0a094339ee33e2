"""The try-it page in headless Chromium, at the width of a phone. It is driven over the DevTools protocol."""

import json
import os
import shutil
from itertools import count

import httpx
import pytest
from websockets.sync.client import connect

from threatscope.core.decision import REASONS

from builders import encoded, picture
from projects import started, wait_for

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

TOKEN = "a token of some length"
PHONE = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": False}
OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


class Page:
    def __init__(self, connection):
        self.connection = connection
        self.numbers = count()

    def call(self, method, **parameters):
        number = next(self.numbers)
        self.connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        return next(said for said in map(json.loads, self.connection) if said.get("id") == number)["result"]

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def open(self, url):
        self.call("Emulation.setDeviceMetricsOverride", **PHONE)
        self.call("Page.navigate", url=str(url))
        wait_for(lambda: self.value("document.readyState === 'complete' && location.href") == str(url))

    def drop(self, *paths, token=TOKEN):
        """What the page then says."""
        self.value(f"byId('token').value = {json.dumps(token)}; byId('decision').textContent = 'scanning'")
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.call("Input.dispatchDragEvent", type=kind, x=100, y=30, data=data)
        wait_for(lambda: self.value("byId('decision').textContent") != "scanning")
        return self.value("document.body.innerText")


@pytest.fixture
def page(tmp_path):
    options = ["--headless", "--disable-gpu", "--remote-debugging-port=0", f"--user-data-dir={tmp_path}/profile"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *OFFLINE.split()]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    port_file = tmp_path / "profile" / "DevToolsActivePort"
    with started(tmp_path, "chromium", *options, "about:blank"):
        wait_for(lambda: port_file.exists() and port_file.read_text())
        tab = httpx.put(f"http://127.0.0.1:{port_file.read_text().split()[0]}/json/new").json()
        with connect(tab["webSocketDebuggerUrl"], max_size=None) as connection:
            yield Page(connection)


def test_the_page_gives_reasons_fits_a_phone_and_names_what_is_at_fault(serve, referring, page, tmp_path):
    _, client = serve(token=TOKEN)
    image = tmp_path / f"<b>{'a_long_name' * 12}.png"
    image.write_bytes(encoded(picture(0)))
    (tmp_path / "empty.png").touch()
    (tmp_path / "large.png").write_bytes(bytes(9 << 20))
    page.open(client.base_url.join("/"))

    said = page.drop(image)
    for expected in ("REVIEW", image.name, REASONS["opaque"], REASONS["unfamiliar"], "opaque region", "10, 20, 60, 70"):
        assert expected in said
    wait_for(lambda: page.value("byId('picture').naturalWidth"))
    assert page.value("document.documentElement.scrollWidth") <= PHONE["width"]

    assert "invisible character" in page.drop(image, token=f"\N{ZERO WIDTH SPACE}{TOKEN}")
    assert "token is missing or wrong" in page.drop(image, token="another")
    assert "Enter the token" in page.drop(image, token="")
    assert "That is a folder" in page.drop(tmp_path / "profile")
    assert "one image at a time" in page.drop(image, image)
    assert "The file is empty" in page.drop(tmp_path / "empty.png")
    assert "limit of 8 MiB" in page.drop(tmp_path / "large.png")
    page.value("window.fetch = async () => new Response('<h1>Bad Gateway</h1>', { status: 502 })")
    assert "(status 502) is not a decision" in page.drop(image)
    page.value("window.fetch = async () => { throw new TypeError('Failed to fetch') }")
    said = page.drop(image)
    assert "The server does not answer" in said
    assert REASONS["opaque"] not in said
