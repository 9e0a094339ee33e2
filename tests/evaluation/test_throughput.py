"""Throughput, on detectors whose scans advance a simulated clock."""

import os
from types import SimpleNamespace

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.evaluation import hardware, throughput
from threatscope.evaluation.throughput import format_rate, measure_throughput
from threatscope.runtime.variant import NAMED_TARGETS, Variant

from builders import in_memory

DATASET = in_memory([{"name": str(number)} for number in range(20)])
SHARDS = SimpleNamespace(read_bytes=str.encode)


def variant_named(name):
    return Variant(**NAMED_TARGETS[name]._asdict())


class Simulation:
    """A clock, and a log of the scans that advance it."""

    def __init__(self):
        self.seconds = 0.0
        self.scans = []

    def detector(self, images_per_second, variant="int8", stalls=None, threads=2):
        """`stalls` gives extra seconds for some of this detector's scans, by their number."""

        def scan(files):
            number = len(self.files_of(images_per_second))
            self.seconds += len(files) / images_per_second + (stalls or {}).get(number, 0)
            self.scans.append((images_per_second, files))

        manifest = SimpleNamespace(variant=variant_named(variant))
        return SimpleNamespace(scan=scan, manifest=manifest, runner=SimpleNamespace(worker_threads=threads))

    def files_of(self, images_per_second):
        return [files for rate, files in self.scans if rate == images_per_second]


@pytest.fixture
def simulation(monkeypatch):
    simulation = Simulation()
    monkeypatch.setattr(throughput, "perf_counter", lambda: simulation.seconds)
    return simulation


def test_each_detector_gets_its_own_rate_and_they_take_turns(simulation):
    detectors = [simulation.detector(30, "openvino"), simulation.detector(900)]
    slow, fast = measure_throughput(detectors, DATASET, SHARDS)
    assert (slow["images_per_second"], slow["variant"]) == (pytest.approx(30), "openvino")
    assert (fast["images_per_second"], fast["variant"]) == (pytest.approx(900), "int8")
    assert [rate for rate, _ in simulation.scans[-6:]] == [30, 900] * 3


def test_a_fast_detector_repeats_the_images_in_the_order_of_their_hashes(simulation):
    measure_throughput([simulation.detector(300)], DATASET, SHARDS)
    files = sorted(sha256.encode() for sha256 in DATASET.images["sha256"])
    assert simulation.files_of(300)[-1] == (files * 4)[:64]


def test_neither_a_cold_start_nor_one_stall_changes_the_figure(simulation):
    (result,) = measure_throughput([simulation.detector(100, stalls={0: 5, 6: 5})], DATASET, SHARDS)
    assert [len(files) for files in simulation.files_of(100)] == [8, 8, 16, 32, 32, 32, 32, 32]
    assert result["images_per_second"] == pytest.approx(100)


@pytest.mark.parametrize("rate", [21, 41, 330, 5000])
def test_the_passes_add_up_to_a_second_or_two(simulation, rate):
    measure_throughput([simulation.detector(rate)], DATASET, SHARDS)
    assert 1 <= simulation.seconds <= 2.4


@pytest.mark.parametrize(("threads", "scans"), [(2, 40), (16, 160)])
def test_a_slow_detector_scans_only_enough_to_keep_its_threads_busy(simulation, threads, scans):
    measure_throughput([simulation.detector(0.5, threads=threads)], DATASET, SHARDS)
    assert sum(map(len, simulation.files_of(0.5))) == scans


def test_a_dataset_without_images_is_refused(simulation):
    with pytest.raises(ThreatscopeError, match="no image to time"):
        measure_throughput([simulation.detector(30)], in_memory([]), SHARDS)


@pytest.mark.parametrize(
    ("rate", "text"), [(1234.4, "1,234"), (10.4, "10"), (9.97, "10"), (2.34, "2.3"), (0.04, "0.04")]
)
def test_a_rate_is_rounded_for_reading(rate, text):
    assert format_rate(rate) == text


def test_the_hardware_names_a_gpu_only_for_a_variant_that_runs_on_one(tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("model\t\t: 85\nmodel name\t: Xeon  Gold\n")
    monkeypatch.setattr(hardware, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    monkeypatch.setattr(hardware, "is_available", lambda _: True)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert hardware.describe_hardware(variant_named("int8")) == "8 cores of Xeon Gold"
    assert hardware.describe_hardware(variant_named("torch")) == "8 cores of Xeon Gold, with a GPU"

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert hardware.describe_hardware(variant_named("cuda")) == "8 cores of Xeon Gold, with NVIDIA L4"

    monkeypatch.setattr(hardware, "is_available", lambda _: False)
    assert hardware.describe_hardware(variant_named("cuda")) == "8 cores of Xeon Gold"
