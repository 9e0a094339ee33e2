"""Compiled shapes are kept between runs, and never change a result."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from threatscope.config.networks import Network
from threatscope.models.build import build_model
from threatscope.runtime.backends import compiled_graphs, openvino_runner
from threatscope.runtime.backends.compiled_graphs import keep_compiled, read_compiled
from threatscope.runtime.backends.openvino import OpenVinoBackend
from threatscope.runtime.backends.openvino_runner import OpenVinoRunner

INPUTS = [np.random.default_rng(0).integers(0, 256, (64, width, 3), np.uint8) for width in (64, 96)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "threatscope" / "compiled"


@pytest.fixture(scope="module")
def graphs():
    """Two networks in INT8 that differ only in their weights."""
    built = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = build_model(Network(base="swift"), 2).eval()
        model.fuse_for_inference()
        built.append(
            OpenVinoBackend().build(SimpleNamespace(exported=model.export(96), calibration_inputs=INPUTS), "int8")
        )
    return built


def outputs(files, keep_shapes=True):
    return [field.tolist() for found in OpenVinoRunner(files, keep_shapes)(INPUTS) for field in found[:3]]


def test_a_later_run_compiles_nothing_and_gives_the_same_bits(graphs, folder, monkeypatch):
    wanted = [outputs(files, keep_shapes=False) for files in graphs]
    assert wanted[0] != wanted[1]
    assert not folder.exists()
    assert [outputs(files) for files in graphs] == wanted
    monkeypatch.setattr(openvino_runner._InferRequests, "_compile", lambda *_: pytest.fail("It compiled again."))
    assert [outputs(files) for files in graphs] == wanted


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "swapped"])
def test_a_damaged_file_is_compiled_again(graphs, folder, damage):
    wanted = outputs(graphs[0])
    first, second = sorted(folder.iterdir())
    content = bytearray(first.read_bytes())
    content[len(content) // 2] ^= 64
    damaged = {"a flipped bit": content, "cut short": content[:1000], "swapped": second.read_bytes()}[damage]
    first.write_bytes(damaged)
    assert read_compiled(first.name) is None
    assert outputs(graphs[0]) == wanted
    assert read_compiled(first.name)


def test_a_whole_file_that_openvino_refuses_is_compiled_again(graphs, folder):
    wanted = outputs(graphs[0])
    for path in list(folder.iterdir()):
        keep_compiled(path.name, bytes(1000))
    assert outputs(graphs[0]) == wanted


@pytest.mark.parametrize("mode", [0o777, 0o750, 0])
def test_a_folder_that_is_not_private_is_left_alone(folder, mode):
    keep_compiled("a", b"graph")
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(mode)
    keep_compiled("b", b"graph")
    assert read_compiled("a") is None
    folder.chmod(0o700)
    assert [path.name for path in folder.iterdir()] == ["a"]


def test_a_cache_that_cannot_be_written_stops_no_scan(graphs, folder):
    folder.parent.write_text("A file stands where the folder should be.")
    assert outputs(graphs[0]) == outputs(graphs[0], keep_shapes=False)


def test_the_files_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(compiled_graphs, "MAX_CACHE_BYTES", 2500)
    for seconds, key in enumerate("ab"):
        keep_compiled(key, bytes(1000))
        os.utime(folder / key, (seconds, seconds))
    assert read_compiled("a") == bytes(1000)
    keep_compiled("c", bytes(1000))
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c"]
