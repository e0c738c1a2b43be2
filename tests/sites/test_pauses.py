"""Jobs and sites that pause for longer than their timeout."""

import os
import signal
import threading
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import hsgd
from hsgd import Level
from hsgd.cli.main import main
from hsgd.launch import LocalWorkers
from hsgd.telemetry.findings import pauses, totals_of
from hsgd.telemetry.run import read_run
from tests.commands import wait_until
from tests.sites import site_jobs
from tests.sites.site_jobs import Job, at_once, jobs, values

TIMEOUT = 2.0
OVERLAPPED = [Level(1, group_size=1), Level(4, compress="int8", overlap_steps=2)]


def for_a_while(optimizer, step):
    began = []

    def asked():
        if optimizer.steps >= step and not began:
            began.append(time.monotonic())
        return bool(began) and time.monotonic() - began[0] < 1.5 * TIMEOUT

    return asked


def one_job(group, folder):
    model, worker = site_jobs.network(), group.rank()
    options = {"model": model, "process_group": group, "timeout": timedelta(seconds=TIMEOUT)}
    optimizer = hsgd.HSGD(site_jobs.inner(model.parameters()), OVERLAPPED, **options)
    if folder is not None:
        hsgd.Monitor(optimizer, folder, flops=False, watts=1)
        hsgd.Pauses(optimizer, signal=for_a_while(optimizer, 5) if worker else lambda: False)
    site_jobs.train(model, optimizer, worker, 13 if worker else 6)
    optimizer.finish()
    optimizer.close()
    return values(model)


def test_one_workers_signal_pauses_all_and_changes_nothing(ranks, tmp_path):
    unbroken, paused = (ranks(2, one_job, each) for each in (None, tmp_path))
    assert torch.equal(paused[0], unbroken[0]) and torch.equal(*paused)
    (pause,) = pauses(run := read_run(tmp_path))
    assert pause[:2] == (8, "demand response") and pause.seconds > TIMEOUT
    assert sum(totals_of(run).phases) / 2 < totals_of(run).seconds - TIMEOUT
    assert main(["report", str(tmp_path)]) == 0
    assert "demand response" in (tmp_path / "report.html").read_text()


def test_a_job_follows_its_hours_and_a_stop_ends_a_pause(tmp_path, caplog):
    def at(seconds):
        return datetime.fromtimestamp(seconds, timezone.utc)

    hsgd.Timetable({"a": [(at(1), at(4)), (at(6), at(8))]}).save(path := tmp_path / "h.json")
    model, looks = site_jobs.network(), []
    optimizer = hsgd.HSGD(site_jobs.inner(model.parameters()), [Level(2)], model=model)
    with pytest.raises(ValueError, match="none for 'b'"):
        hsgd.Pauses(optimizer, path, site="b")
    hours = hsgd.Pauses(
        optimizer, path, clock=lambda: looks.append(optimizer.steps) or len(looks) - 1
    )
    site_jobs.train(model, optimizer, 0, 12)
    assert looks == [0, 0, 2, 4, 6, 6, 6, 8, 10, 12]
    assert [each for each in caplog.messages if "run out" in each] == [
        "the timetable has run out at step 10: training on"
    ]
    hours.close()
    hsgd.Pauses(optimizer, signal=tmp_path / "pause")
    (tmp_path / "pause").touch()
    with hsgd.StopSignal(optimizer) as stop:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        site_jobs.train(model, optimizer, 0, 2)
        assert stop.agreed()


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.sampled(2)
def test_a_paused_site_holds_nobody_up_and_catches_up(tmp_path, overlap):
    levels, flag = [Level(2, overlap_steps=overlap)], tmp_path / "pause"
    with jobs(tmp_path / "store", 2, levels, quorum=1, grace=1000) as (a, b):
        monitor = hsgd.Monitor(a.optimizer, tmp_path / "log", flops=False)
        hsgd.Pauses(b.optimizer, signal=flag)
        flag.touch()

        def first():
            a.train(24)  # which a grace would stop
            flag.unlink()
            wait_until(lambda: b.optimizer.steps >= 22)
            return a.finish(30 - a.optimizer.steps)

        def second():
            b.train(2)
            return b.finish(30 - b.optimizer.steps)

        assert torch.equal(*at_once(first, second)) and b.optimizer.steps == 30
        monitor.close()
    assert main(["report", str(tmp_path / "log")]) == 0
    assert "left in round 2; joined in round 1" in (tmp_path / "log" / "report.html").read_text()


def a_site_of_two(store):
    """Its quorum needs a third rank's site, which pauses for longer than any rank would wait."""
    group = torch.distributed.group.WORLD
    own = [torch.distributed.new_group(each) for each in ([0, 1], [2])][group.rank() == 2]
    options = {"process_group": own, "timeout": TIMEOUT, "grace": 1}
    job = Job(store, "aab"[group.rank()], [Level(2)], group.rank(), **options)
    began = time.monotonic()
    if group.rank() == 2:
        hsgd.Pauses(
            job.optimizer,
            signal=lambda: job.optimizer.steps > 0 and time.monotonic() - began < 3.5 * TIMEOUT,
        )
    result = job.finish(6)
    job.optimizer.close()
    return result


@pytest.mark.slow
def test_a_site_waits_past_its_timeout_for_a_quorum_that_is_only_paused():
    # The store is in memory, since a busy disk can hold a write for longer than this timeout.
    with TemporaryDirectory(dir="/dev/shm") as store, LocalWorkers(3, import_once=True) as pool:
        first, second, third = pool.run(a_site_of_two, Path(store), timeout=100)
    assert torch.equal(first, second) and torch.equal(first, third)
