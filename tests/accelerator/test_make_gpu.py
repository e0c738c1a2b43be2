"""What ``make gpu`` runs works as far as can be seen without a GPU."""

import json
import subprocess
import sys

import pytest
import torch

from experiments.benchmarks.gpu import benchmark, timing
from experiments.benchmarks.gpu.model import SIZES
from tests.accelerator import requirements
from tests.accelerator.runtime import KIND
from tests.commands import ROOT, output_of
from tests.helpers import rows_of

without_a_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")


def assert_reports_everything(output, folder, device):
    results, rows = json.loads((folder / "gpu.json").read_text()), rows_of(output)
    figures = results["one worker"] | results["two workers"]
    assert results["device"] == device
    assert {"sign: encode", "outer step: flat spectrum", "PyTorch's averager"} <= figures.keys()
    for name, each in figures.items():
        assert rows[name][0] == f"{each['ms']:.1f}"


@pytest.mark.slow
def test_the_benchmark_runs_on_the_cpu(tmp_path, capsys):
    benchmark.main(["--quick", "--device=cpu", f"--out={tmp_path}"])
    assert_reports_everything(capsys.readouterr().out, tmp_path, "cpu")


@pytest.mark.slow
def test_the_benchmark_runs_on_one_stand_in_device(tmp_path):
    command = "-m", "tests.accelerator.stand_in", "experiments.benchmarks.gpu", "--quick"
    output = output_of(sys.executable, *command, f"--out={tmp_path}")
    assert_reports_everything(output, tmp_path, KIND)
    assert "gloo on one device" in output


def test_the_benchmark_takes_a_billion_parameters_on_80_gb_and_fewer_on_smaller_cards():
    chosen = [benchmark.largest_size(free) for free in (79, 41, 23, 7, None)]
    assert chosen == ["1b", "400m", "150m", "40m", "40m"]
    assert 1e9 < timing.count_parameters(SIZES["1b"]) < 1.1e9


def test_the_outer_steps_that_are_timed_have_a_change_to_work_on(monkeypatch):
    eigh, traces = torch.linalg.eigh, []
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda gram: traces.append(gram.trace()) or eigh(gram)
    )
    monkeypatch.setattr(timing, "from_all", lambda own: [own])
    setting = timing.Setting("cpu", SIZES["tiny"], repeats=1, period=4)
    timing.time_outer_step(setting, torch.device("cpu"), "flat")
    assert len(traces) >= 8 and all(traces[-8:])  # Two rounds flatten a block's four matrices.


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(requirements, "NEEDED", ["numpy", "no_such_package"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    lacks, no_gpu = requirements.faults()
    assert lacks == "it lacks no_such_package" and "sees no GPU" in no_gpu


@pytest.mark.slow
@without_a_gpu
def test_without_a_gpu_it_stops_at_once_and_says_so():
    command = ["make", "gpu", f"PYTHON={sys.executable}"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode and "sees no GPU" in ended.stderr and "pytest" not in ended.stdout


@pytest.mark.slow
@without_a_gpu
def test_the_cuda_tests_load_without_the_development_packages():
    script = (
        "import sys, pytest;"
        "sys.modules.update(dict.fromkeys(['hypothesis', 'obstore', 'msgspec', 'scipy']));"
        "import hsgd.cli.main, experiments.benchmarks.gpu.benchmark;"
        "sys.exit(pytest.main(['--noconftest', 'tests/test_cuda.py']))"
    )
    assert "skipped" in output_of(sys.executable, "-c", script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
