"""The real wheel of threatscope-runtime in a new environment, against the full install that runs these tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import httpx
import pytest

from benchmarks.runtime_install import MOST_MB, ROOT, build_wheel, create_environment, installed_mb, pip
from threatscope.cli.commands import COMMANDS
from threatscope.io.images import decode
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import Variant

from dicos_files import SYNTAXES, by_toolkit
from image_files import ENCODINGS, deep, grey, scene, tiff
from projects import command, free_port, started, wait_for

pytestmark = pytest.mark.runtime

IMAGES = "data/raw/xray/images"
# What the manylinux standard lets a wheel expect of any Linux, and so of the slimmest image.
BASE_LIBRARIES = r"linux-vdso|ld-linux|lib(c|m|dl|rt|z|util|pthread|gcc_s|stdc\+\+)\.so"
EXTRA_BY_ENCODING = {
    "jpeg-cmyk": "video",
    **dict.fromkeys(["avif-12", "avif-8-in-12", "webp", "webp-lossless", "webp-unused-alpha", "tiff-zstd"], "codecs"),
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel("runtime", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    folder = create_environment(tmp_path_factory.mktemp("runtime") / "venv", wheel)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A released project, with its champion copied to `bundle`. That is a trained YOLOv8 in OpenVINO."""
    folder = tmp_path_factory.mktemp("project")
    with tarfile.open(ROOT / "tests" / "stored" / "0.2.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    shutil.copytree(min(folder.glob("releases/gema/versions/*/bundle")), folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def lane(environment, project):
    """Runs one of the environment's programs in the project. It shares no compiled graph with the full install."""

    def run(program, *arguments):
        variables = {"PYTHONPATH": "", "XDG_CACHE_HOME": str(project / "cache")}
        done = command(project, environment / "bin" / program, *arguments, check=False, **variables)
        assert "Traceback" not in done.said, done.said
        return done

    return run


def in_full_install(project, *arguments):
    return command(project, sys.executable, "-m", "threatscope", *arguments, check=False)


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def expected(project):
    results = json_lines(in_full_install(project, "scan", "./bundle", IMAGES, "--json"))
    assert {"alarm", "clear"} <= {result["decision"] for result in results}
    return results


def write_settled(path, content):
    """A scan waits for a file that was written a moment ago."""
    path.write_bytes(content)
    os.utime(path, (1e9, 1e9))


def test_it_is_small_and_has_no_heavy_library_and_no_telemetry(environment):
    assert installed_mb(environment) <= MOST_MB
    unwanted = {"torch", "ultralytics", "dvc", "mlflow", "prefect", "polars", "openvino_telemetry", "ovc"}
    packages = {path.parent.name for path in environment.rglob("__init__.py")}
    assert "openvino" in packages
    assert not packages & unwanted


def test_it_needs_no_system_library(environment):
    binaries = [path for path in (environment / "lib").rglob("*.so*") if re.search(r"\.so[.\d]*$", path.name)]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    # A library that is looked at alone may not find its neighbours, which the module that loads it does find.
    needed = {line.split()[0] for line in listing.splitlines() if line.startswith("\t") and "=>" in line}
    outside = needed - {path.name for path in binaries}
    assert "libc.so.6" in outside
    assert [name for name in outside if not re.search(BASE_LIBRARIES, name)] == []


def test_every_module_in_it_can_be_imported_unless_it_is_for_video_or_packaging(lane):
    script = """
import importlib, pkgutil, threatscope
for module in pkgutil.walk_packages(threatscope.__path__, "threatscope."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ImportError as error:
        print(error.name)
"""
    assert set(lane("python", "-c", script).stdout.split()) == {"av", "nncf"}


def test_scan_and_drift_give_what_the_full_install_gives(lane, project, expected):
    assert json_lines(lane("threatscope", "scan", "./bundle", IMAGES, "--json")) == expected
    drift = ["drift", "./bundle", IMAGES, "--json"]
    (report,) = json_lines(lane("threatscope", *drift))
    assert [report] == json_lines(in_full_install(project, *drift))


def test_a_shipped_champion_is_served_and_logged_as_the_full_install_scans_it(lane, environment, project, expected):
    shipped = in_full_install(project, "ship", "gema", "gema.zip")
    assert shipped.returncode == 0, shipped.said
    assert lane("threatscope", "lane", "install", "gema.zip", "lane").returncode == 0
    in_service = json_lines(in_full_install(project, "scan", "./lane", IMAGES, "--json"))[:20]
    port = free_port()
    serve = [environment / "bin" / "threatscope", "serve", "./lane", "--port", port, "--log", "decisions"]
    with started(project, *serve, PYTHONPATH=""), httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        wait_for(lambda: re.search("Serving|Traceback", (project / "process.log").read_text()), 60)
        for result in in_service:
            answer = client.post("/scan", content=(project / result["source"]).read_bytes(), timeout=60).json()
            keys = ("decision", "score", "reasons", "detections")
            assert [answer[key] for key in keys] == [result[key] for key in keys]
        assert [client.get(page).status_code for page in ("/", "/docs", "/metrics")] == [200] * 3
        logged = json_lines(lane("threatscope", "log", "--log", "decisions", "--json"))
        assert [entry["decision"] for entry in logged] == [result["decision"] for result in in_service]

        alarm = next(result for result in expected if result["decision"] == "alarm")
        explained = client.post("/explain", content=(project / alarm["source"]).read_bytes(), timeout=60)
        assert "Install the full threatscope package" in explained.text
    assert "Traceback" not in (project / "process.log").read_text()


def test_each_encoding_gives_the_same_pixels_or_names_its_extra(lane, tmp_path):
    rgb = scene(0)
    files = {name: encoding.save(rgb) for name, encoding in ENCODINGS.items()}
    files["tiff-zstd"] = tiff(rgb, compression="zstd")
    files |= {f"dicos-{syntax}": by_toolkit(deep(grey(rgb)), syntax) for syntax in SYNTAXES}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    script = """
import pathlib, sys
from threatscope import ImageError
from threatscope.io.images import decode
for path in list(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        path.write_bytes(decode(path.read_bytes()).tobytes())
    except ImageError as error:
        path.write_text(str(error))
"""
    lane("python", "-c", script, tmp_path)
    outputs = {name: (tmp_path / name).read_bytes() for name in files}
    refused = {name: output for name, output in outputs.items() if output != decode(files[name]).tobytes()}
    assert refused.keys() == EXTRA_BY_ENCODING.keys()
    for name, extra in EXTRA_BY_ENCODING.items():
        assert f"threatscope-runtime[{extra}]".encode() in refused[name]


def test_a_dicos_image_is_decided_and_gets_its_report(lane, project):
    write_settled(project / "bag.dcs", by_toolkit(grey(decode((project / IMAGES / "bag_0001.jpg").read_bytes()))))
    scan = ["scan", "./bundle", "bag.dcs", "--views", "1", "--json", "--tdr"]
    (unit,) = json_lines(lane("threatscope", *scan, "reports"))
    assert unit["decision"] != "error"
    assert [unit] == json_lines(in_full_install(project, *scan, "reports-of-full"))
    assert len(list((project / "reports").glob("*.dcs"))) == 1


def test_a_video_is_an_error_that_names_its_extra_and_the_scan_goes_on(lane, project, expected):
    write_settled(project / "belt.mp4", b"\0\0\0\x18ftypmp42" + bytes(100))
    done = lane("threatscope", "scan", "./bundle", "belt.mp4", expected[0]["source"], "--json")
    video, image = json_lines(done)
    assert (done.returncode, video["decision"], image) == (1, "error", expected[0])
    assert "threatscope-runtime[video]" in video["error"]


def test_s3_names_its_extra(lane, s3_server):
    done = lane("threatscope", "scan", "./bundle", "s3://bucket/scans")
    assert done.returncode == 1
    assert "threatscope-runtime[s3]" in done.said


def test_what_needs_the_full_package_says_so_in_one_line(lane, project):
    Bundle.load(project / "bundle").with_changes({}, variant=Variant()).save(project / "in-pytorch")
    calls = [
        ["promote", "gema"],
        ["ship", "--help"],
        ["scan", "gema", IMAGES],
        ["scan", "./in-pytorch", IMAGES],
        ["scan", "./bundle", IMAGES, "--explain", "heat-maps"],
    ]
    for arguments in calls:
        done = lane("threatscope", *arguments)
        assert (done.returncode, done.stdout) == (1, ""), arguments
        (line,) = [line for line in done.stderr.splitlines() if "synthetic" not in line]
        assert line.endswith("needs more than threatscope-runtime has. Install the full threatscope package.")


def test_the_help_lists_its_commands_and_a_wrong_call_is_explained(lane):
    listed = re.findall(r"^  (\w+) ", lane("threatscope", "--help").stdout.partition("Commands:")[2], re.MULTILINE)
    own_commands = [name for commands in COMMANDS if commands.in_runtime for name in commands.names]
    assert set(own_commands) <= set(listed)
    assert "promote" not in listed
    for name in own_commands:
        assert "Usage" in lane("threatscope", name, "--help").stdout
    assert lane("threatscope", "scan").returncode == 2


def test_python_has_the_detector_and_says_what_it_lacks(lane, expected):
    script = """
import json, sys, threatscope
from threatscope import *
assert all(hasattr(threatscope, name) for name in dir(threatscope))
assert "UnitResult" in dir(threatscope) and not hasattr(threatscope, "Project")
print(json.dumps(Detector.load("./bundle").scan(sys.argv[1])[0].as_json()))
for statement in ("threatscope.Project", "from threatscope import evaluate"):
    try:
        exec(statement)
    except (AttributeError, ImportError) as error:
        print(json.dumps(str(error)))
"""
    result, *errors = json_lines(lane("python", "-c", script, expected[0]["source"]))
    assert result == expected[0]
    assert [error.partition(" needs more than")[0] for error in errors] == [
        "threatscope.Project",
        "threatscope.evaluate",
    ]


def test_the_full_package_wins_and_either_can_be_removed(wheel, tmp_path):
    full_wheel = build_wheel(".", tmp_path)
    with zipfile.ZipFile(wheel) as runtime_files, zipfile.ZipFile(full_wheel) as full_files:
        assert not set(runtime_files.namelist()) & set(full_files.namelist())  # So their order does not matter.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = Path(tmp_path, "venv", "bin", "python")

    def has_project():
        script = "import threatscope; print('Project' in dir(threatscope))"
        return command(tmp_path, python, "-c", script, PYTHONPATH="").stdout == "True\n"

    pip(python, "install", "--no-deps", "--no-compile", full_wheel, wheel)
    assert has_project()
    pip(python, "uninstall", "--yes", "threatscope")
    assert not has_project()
    pip(python, "install", "--no-deps", "--no-compile", full_wheel)
    pip(python, "uninstall", "--yes", "threatscope-runtime")
    assert has_project()
