"""On the stand-in, hsgd gives the CPU's results. tests/test_cuda.py has the same cases for GPUs."""

import contextlib
import io
import sys
from argparse import Namespace
from unittest import mock

import pytest
import torch

from hsgd.cli.check import check
from tests.accelerator import cases, runtime
from tests.accelerator.runtime import KIND
from tests.commands import output_of


def quick_only(names, *quick):
    """All ``names`` as parameters, of which the others are slow."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "name",
    quick_only(
        cases.ONE_JOB,
        "exact, by messages",
        "exact, by collectives",
        "sign",
        "top k",
        "eager",
        "median",
        "state on the host",
        "the default device",
    ),
)
def test_rounds_options_and_checkpoints(on_stand_in, name, tmp_path):
    cases.assert_follows_the_cpu(on_stand_in, cases.ONE_JOB[name], KIND, tmp_path)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    quick_only(
        cases.ACROSS_SITES, "two sites, the default device", "four sites, the default device"
    ),
)
def test_sites(on_stand_in, name, tmp_path):
    cases.assert_follows_the_cpu(on_stand_in, cases.ACROSS_SITES[name], KIND, tmp_path)


def without_float64(function, *args):
    runtime.state.has_float64 = False
    return function(*args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", quick_only(["a checkpoint in mid-round", "eager", "two sites, flat"], "two sites, flat")
)
def test_rounds_need_no_float64(on_stand_in, name, tmp_path):
    case = (cases.ONE_JOB | cases.ACROSS_SITES)[name]
    cases.assert_follows_the_cpu(lambda *a: on_stand_in(without_float64, *a), case, KIND, tmp_path)


@pytest.mark.slow
def test_the_monitor_and_the_tracker_which_need_no_float64(on_stand_in, tmp_path):
    cases.assert_is_monitored_as_the_cpu(
        lambda *args: on_stand_in(without_float64, *args), KIND, tmp_path
    )


def simulated(device):
    generator = torch.Generator  # The stand-in draws from the CPU's.
    with mock.patch("torch.Generator", lambda device="cpu": generator("cpu")):
        return cases.simulated(device)


def test_the_simulator(on_stand_in):
    got, expected = (on_stand_in(simulated, each)[0] for each in (KIND, "cpu"))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("has_float64", [True, False])
def test_the_flat_step_keeps_its_precision_under_tf32(on_stand_in, has_float64):
    call = () if has_float64 else (without_float64,)
    error, still_tf32 = on_stand_in(*call, cases.flat_step_under_tf32, KIND)[0]
    assert error < 1e-4 and still_tf32


def checked():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return check(Namespace(device=KIND, timeout=60, out=None)), output.getvalue()


@pytest.mark.slow
def test_check_passes_over_nccl(on_stand_in):
    passed, said = on_stand_in(checked)[0]
    assert passed and said.count(": ok") == 4 and "nccl collectives" in said


@pytest.mark.slow
def test_check_passes_on_a_machine_with_one_device():
    said = output_of(sys.executable, "-m", "tests.accelerator.stand_in", "hsgd", "check")
    assert f"2 workers on {KIND}" in said and "share" in said
    assert said.count(": ok") == 4 and f"through host memory from {KIND}" in said
