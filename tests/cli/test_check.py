"""`hsgd check` passes on a sound cluster, and fails on one that computes wrongly."""

import contextlib
import io
import re
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hsgd import Network
from hsgd.cli import check, devices, ranks
from hsgd.cli.main import main
from hsgd.comm.link import Link
from hsgd.launch import LocalWorkers
from tests.commands import TORCHRUN, started
from tests.testbed import sites_or_skip


@pytest.mark.slow
def test_it_passes_under_torchrun_across_a_slow_link_and_names_its_speed(tmp_path):
    launch = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", "--master-addr=192.0.2.1"]
    with sites_or_skip(2, 50) as sites, contextlib.ExitStack() as running:
        agents = []
        for site in range(2):
            command = *launch, f"--node-rank={site}", "-m", "hsgd", "check", f"--out={tmp_path}"
            with sites.inside(site):
                agents.append(running.enter_context(started(*command, GLOO_SOCKET_IFNAME="site")))
        (output, errors), _ = (agent.communicate(timeout=200) for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], errors
    assert 25 < int(re.search(r"link 1: (\d+) Mbit/s", output)[1]) < 60
    assert output.count(": ok") == 4 and "shared memory and TCP" in output
    assert not list(tmp_path.iterdir())


def checked(spoil):
    wait = Link.wait

    def spoiling(link, *args, **kwargs):
        messages = wait(link, *args, **kwargs)
        return [each + 0.01 if each.is_floating_point() else each for each in messages]

    flags, network = Namespace(device="cpu", timeout=60, out=None), Network.regular([3], [1e6])
    with (
        mock.patch.object(Link, "wait", spoiling if spoil and dist.get_rank() == 2 else wait),
        mock.patch("hsgd.probe_network", lambda **_: network),
        contextlib.redirect_stdout(output := io.StringIO()),
    ):
        return check.check(flags), output.getvalue()


@pytest.mark.slow
def test_it_tells_right_from_slightly_wrong():
    with LocalWorkers(3, import_once=True) as pool:
        (passed, said), (wrong, complaint) = (pool.run(checked, s, timeout=120)[0] for s in (0, 1))
    assert passed and said.count(": ok") == 4 and "level 1: int4 messages" in said
    assert not wrong and re.search(r"exact rounds: FAILED: worker \d is off", complaint)


def test_a_missing_accelerator_gets_one_line(capsys):
    assert main(["check", "--device=xpu", "--workers=999"]) == 2
    assert "needs 999 GPUs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "torchrun", "expected"),
    [
        (1, None, (2, "gloo", [0, 0])),
        (3, None, (3, "cpu:gloo,cuda:nccl", [0, 1, 2])),
        (2, (4, 4), (4, "gloo", [0, 1, 0, 1])),
        (1, (2, 1), (2, "cpu:gloo,cuda:nccl", [0])),
        (1, (4, 2), None),
    ],
)
def test_workers_share_gpus_only_on_a_lone_machine_with_too_few(
    gpus, torchrun, expected, monkeypatch
):
    """``torchrun`` has the number of ranks in all, and on this machine."""
    chosen = []

    def run(job, flags, workers):
        here, indices = ranks.on_this_machine(workers), []
        monkeypatch.setattr(torch.accelerator, "set_device_index", indices.append)
        for rank in range(here):
            monkeypatch.setenv("LOCAL_RANK", str(rank))
            devices.take(flags.device)
        chosen.append((workers, devices.backend_for(flags.device, here), indices))
        return True

    monkeypatch.setattr(ranks, "run", run)
    monkeypatch.setattr(devices, "best_kind", lambda: "cuda")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    if torchrun:
        for name, value in zip(
            ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), (0, *torchrun), strict=True
        ):
            monkeypatch.setenv(name, str(value))
    assert (main(["check"]), chosen) == ((0, [expected]) if expected else (2, []))
