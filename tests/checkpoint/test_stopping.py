"""A signal leads to a checkpoint, whichever of a job's processes it reaches."""

import time

import pytest

import hsgd
from hsgd import Level
from hsgd.engine.observers import Observer
from tests.checkpoint.processes import descendants, is_running, killing_descendants, signal_each
from tests.commands import HSGD, ON_LOOPBACK, TORCHRUN, started, wait_until
from tests.helpers import parameter, push, wrap


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "reaches"),
    [
        ("plain", "torchrun"),
        ("plain", "every process"),
        ("accelerate", "torchrun"),
        ("transformers", "every process"),
        ("lightning", "every process"),
    ],
)
def test_sigterm_under_torchrun_gives_a_checkpoint(tmp_path, trainer, reaches):
    launch = *TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", "--shutdown-timeout=120"
    job = "-m", "tests.checkpoint.signalled_jobs", tmp_path, trainer
    with started(*launch, *job) as agent, killing_descendants(agent):
        wait_until(lambda: len([*tmp_path.glob("training-*")]) == 2 or agent.poll(), 300)
        below = descendants(agent.pid)
        signal_each([*reversed(below), agent.pid] if reaches == "every process" else [agent.pid])
        errors = agent.communicate(timeout=150)[1]
    saved = [*tmp_path.glob("saved"), *tmp_path.glob("saved.ckpt"), *tmp_path.glob("checkpoint-*")]
    assert len(below) >= 4 and len(saved) == 1 and "DataLoader worker" not in errors, errors
    assert agent.returncode != 0  # A scheduler must not take the run for finished.
    assert all(weight > 0 for weight in hsgd.load_mean(saved[0]).values())
    wait_until(lambda: not any(map(is_running, below)))


@pytest.mark.slow
@pytest.mark.parametrize("under_torchrun", [False, True])
def test_hsgd_train_saves_when_every_process_gets_sigterm(tmp_path, under_torchrun):
    torchrun = *TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", "-m", "hsgd"
    flags = "train", "--data=synthetic", "--task=mae", "--window=4", "--dim=8", "--workers=2"
    flags += "-I2", "-G4", "--steps=99999", "--checkpoint-every=99999", f"--out={tmp_path}"
    log = tmp_path / "log.jsonl"
    with started(*(torchrun if under_torchrun else HSGD), *flags) as job, killing_descendants(job):
        wait_until(lambda: (log.exists() and '"training"' in log.read_text()) or job.poll())
        below = descendants(job.pid)
        signal_each([*below, job.pid])
        errors = job.communicate(timeout=100)[1]
    assert "Saved and stopped" in errors and hsgd.load_mean(tmp_path / "checkpoints")
    wait_until(lambda: not any(map(is_running, below)))


def until_stopped_while_the_count_jumps(group, jump):
    optimizer = wrap(group, [parameter(0.0)], [Level(1, group_size=1), Level(10**6)])
    optimizer.run.offset = 10**6
    with hsgd.StopSignal(optimizer, process_group=group) as stop:
        for taken in range(1, 3000):
            time.sleep(0.002 * (1 + 2 * group.rank()))  # The ranks drift apart.
            optimizer.step()
            optimizer.run.offset += jump  # A round across sites does this, on all ranks alike.
            if (group.rank(), taken) == (1, 10):
                stop.request()
            if stop.agreed():
                return taken, optimizer.steps
    return None


@pytest.mark.parametrize("jump", [7, -7])
@pytest.mark.sampled(2)
def test_ranks_stop_at_one_step_whichever_way_the_count_jumps(ranks, jump):
    first, second = ranks(2, until_stopped_while_the_count_jumps, jump)
    assert first is not None and first == second


def rewound_while_stopping(group, store):
    """Return the run's count after each step, up to the one at which this rank stops."""
    sites, counts = hsgd.Sites(store, "oslo", quorum=1), []
    optimizer = wrap(group, [weight := parameter(0.0)], [Level(2), Level(4)], sites=sites)
    with hsgd.StopSignal(optimizer, process_group=group) as stop:
        while len(counts) < 400 and not stop.agreed():
            push(optimizer, weight, 1.0)
            counts.append(optimizer.steps)
            if group.rank() == 0 and len(counts) == 4:
                kept = hsgd.Run(store).keep()
            if group.rank() == 0 and len(counts) == 41:
                hsgd.Run(store).rewind(kept)
            if len(counts) == 43:
                # The stop is then due at the very step whose round brings the rewind.
                assert not stop.agreed()
                optimizer.synchronize()
                stop.request()
                wait_until(lambda: stop._offer is not None)
                push(optimizer, weight, 1.0)
                counts.append(optimizer.steps)
    optimizer.close()
    return counts


def test_a_site_stops_at_once_though_a_rewind_takes_its_count_back(ranks, tmp_path):
    first, second = ranks(2, rewound_while_stopping, tmp_path)
    assert first == second and len(first) == 44 and first[-1] < 10 < 40 < max(first)


def asked_to_stop_in_a_pause(group, store):
    sites, taken = hsgd.Sites(store, "oslo", quorum=1), 0
    optimizer = wrap(group, [weight := parameter(0.0)], [Level(2), Level(4)], sites=sites)
    with hsgd.StopSignal(optimizer, process_group=group) as stop:

        class Requesting(Observer):
            def on_pause(self, reason):
                if reason and group.rank() == 1:
                    stop.request()

        optimizer.run.observers.append(Requesting())
        while taken < 400 and not stop.agreed():
            time.sleep(0.02)
            push(optimizer, weight, 1.0)
            taken += 1
            if (group.rank(), taken) == (0, 5):
                hsgd.Run(store).pause()
    optimizer.close()
    return taken


@pytest.mark.slow
def test_a_site_stops_while_its_run_is_paused(ranks, tmp_path):
    first, second = ranks(2, asked_to_stop_in_a_pause, tmp_path)
    assert 8 <= first == second < 400 and hsgd.Run(tmp_path).status().steps == 8
