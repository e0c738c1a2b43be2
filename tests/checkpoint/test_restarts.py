"""`hsgd train` and the documented pattern carry on after signals, deaths and changes of size."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch

import hsgd
from hsgd.cli.main import main
from hsgd.telemetry.log import read_log, surviving
from tests.commands import (
    HSGD,
    ON_LOOPBACK,
    ROOT,
    TORCHRUN,
    started,
    wait_until,
)
from tests.testbed import sites_or_skip

SMALL = "train", "--data=synthetic", "--task=mae", "--window=4", "--dim=8", "--batch-size=32"
OPTIONS = (
    *("-I2", "-G8", "--compress=int4", "--overlap-steps=3", "--fragments=2", "--correct-drift"),
    *("--outer-momentum=0.4", "--average-state-every=2", "--local-compress=bf16"),
)


def has_checkpoint(folder):
    return any(folder.glob("**/manifest.json"))


def events(folder, name):
    with contextlib.suppress(OSError, ValueError):
        return [each for each in read_log(folder / "log.jsonl") if each["event"] == name]
    return []


def children(pid):
    return [
        int(e) for f in Path(f"/proc/{pid}/task").glob("*/children") for e in f.read_text().split()
    ]


@pytest.mark.slow
def test_sigterm_saves_and_the_resumed_run_is_the_same_bit_for_bit(tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    flags = *SMALL, *OPTIONS, "--workers=2", "--steps=90", "--checkpoint-every=90"
    with started(*HSGD, *flags, "--out", cut) as process:
        wait_until(lambda: events(cut, "training"))
        process.terminate()
        assert "--resume" in process.communicate(timeout=60)[1] and process.returncode == 143
    assert main([*flags, f"--out={cut}", "--resume"]) == main([*flags, f"--out={whole}"]) == 0
    assert 0 < events(cut, "resume")[0]["step"] < 90
    torch.testing.assert_close(
        *(hsgd.load_mean(f / "checkpoints") for f in (cut, whole)), atol=0, rtol=0
    )
    losses = [[each["loss"] for each in events(f, "training")] for f in (cut, whole)]
    assert losses[0] == losses[1]


@pytest.mark.slow
def test_the_documented_pattern_survives_a_killed_worker(tmp_path):
    launch = *TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", "--max-restarts=1"
    with started(*launch, ROOT / "examples" / "resumable.py", tmp_path, 1000) as agent:
        wait_until(lambda: has_checkpoint(tmp_path))
        os.kill(children(agent.pid)[-1], signal.SIGKILL)
        output, errors = agent.communicate(timeout=120)
    assert agent.returncode == 0, errors
    assert "from step 0," not in output and "steps 1000, error 0.00" in output


@pytest.mark.slow
def test_a_site_joins_and_dies_and_the_run_carries_on(tmp_path):
    rendezvous = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3,is_host="
    flags = *SMALL, "-I2", "-G4", "--steps=99999", "--checkpoint-every=6", "--resume"
    environment = {"GLOO_SOCKET_IFNAME": "site", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def join(site):
        launch = (
            *TORCHRUN, "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d",
            "--rdzv-endpoint=192.0.2.1:29400", f"--rdzv-conf={rendezvous}{1 - site}",
            f"--local-addr=192.0.2.{site + 1}", "--redirects=3", f"--log-dir={tmp_path}/{site}",
        )  # fmt: skip
        with sites.inside(site):
            command = *launch, "-m", "hsgd", *flags, "--out", tmp_path
            agent = running.enter_context(started(*command, **environment))
        running.callback(kill, agent)
        return agent

    def kill(agent):
        for pid in [agent.pid, *children(agent.pid)]:  # torchrun's workers have their own sessions
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def trains_on(workers):
        starts = events(tmp_path, "run") + events(tmp_path, "resume")
        if not starts or starts[-1]["workers"] != workers:
            return False
        steps = [
            e["step"] for e in events(tmp_path, "step") if e["seconds"] > starts[-1]["seconds"]
        ]
        return len(steps) > 13  # two saves have begun, so one is done

    with sites_or_skip(2) as sites, contextlib.ExitStack() as running:
        join(0)
        wait_until(lambda: trains_on(1))
        second = join(1)
        wait_until(lambda: trains_on(2))
        kill(second)
        wait_until(lambda: trains_on(1))
    grown, *_, shrunk = events(tmp_path, "resume")
    assert grown["workers"] == 2 and 6 <= grown["step"] < shrunk["step"]
    kept = surviving(read_log(tmp_path / "log.jsonl"))
    steps = [each["step"] for each in kept if each["event"] == "step"]
    assert steps == list(range(1, len(steps) + 1))
