"""Workers at separate sites, in network namespaces."""

import contextlib
import json

import pytest

from experiments.benchmarks.autotune import benchmark as autotune
from experiments.benchmarks.option_speed import benchmark as option_speed
from experiments.benchmarks.round_speed import benchmark as round_speed
from experiments.benchmarks.time_to_accuracy import benchmark as time_to_accuracy
from experiments.common import rounds
from hsgd import Level
from hsgd.telemetry.log import read_log
from tests.commands import TORCHRUN, started
from tests.helpers import rows_of
from tests.testbed import sites_or_skip


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("site_of_rank", "models"), [([0, 1, 0, 0, 1], 1.0), ([0, 0, 1, 1, 2, 2], 4 / 3)]
)
def test_a_global_round_sends_the_least_by_the_interfaces_counters(site_of_rank, models):
    count = max(site_of_rank) + 1
    groups = [[r for r, at in enumerate(site_of_rank) if at == site] for site in range(count)]
    with sites_or_skip(count) as sites, sites.workers(site_of_rank) as pool:
        levels = [Level(1, groups=groups), Level(1)]
        pool.run(rounds.enter_hsgd, "hsgd", (6, 2**18), levels, timeout=60)
        before = sites.bytes_sent()
        pool.run(rounds.timed_round, "hsgd", timeout=60)
        sent = [b - a for a, b in zip(before, sites.bytes_sent(), strict=True)]
    assert all(models <= each / (6 * 2**20) <= 1.02 * models for each in sent)


@pytest.mark.slow
def test_two_torchrun_agents_train_together(tmp_path):
    launch = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--master-addr=192.0.2.1"]
    flags = ["--data=synthetic", "--steps=4", "-I2", "-G4", f"--out={tmp_path}"]
    with sites_or_skip(2) as sites, contextlib.ExitStack() as running:
        agents = []
        for site in range(2):
            command = *launch, f"--node-rank={site}", "-m", "hsgd", "train", *flags
            with sites.inside(site):
                agents.append(running.enter_context(started(*command, GLOO_SOCKET_IFNAME="site")))
        for agent in agents:
            errors = agent.communicate(timeout=150)[1]
            assert agent.returncode == 0, errors
    assert read_log(tmp_path / "log.jsonl")[-1]["levels"][1]["bytes"] > 0


@pytest.mark.slow
def test_the_round_benchmark_counts_bytes_and_feels_the_link(tmp_path):
    with sites_or_skip(2):
        round_speed.main(["--quick", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "round_speed.json").read_text())
    near, far = (each for name, each in results.items() if "Mbit/s" in name)
    assert near["models"]["hsgd"] == pytest.approx(1, abs=0.05)
    assert near["models"]["pytorch"] == pytest.approx(1.5, abs=0.08)
    assert min(far["ms"].values()) > 1e3 * round_speed.ROUND_TRIP / 2 and len(results) == 6


@pytest.mark.slow
def test_compression_saves_what_it_should_by_the_interfaces_counters():
    with sites_or_skip(2):
        _, targets = option_speed.compression(quick=True)
    assert [each.measured >= each.at_least for each in targets] == [True, True]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_race_runs_and_carries_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(time_to_accuracy.report, "_CHECKED_TIME", 100)
    monkeypatch.setattr(time_to_accuracy.report, "LAYOUTS", {time_to_accuracy.report.TWO: 0.5})
    monkeypatch.setattr("experiments.common.long_tasks._TESTED", 64)
    parts = "--parts", "losses", "real", "peers", "checks"
    arguments = ["--quick", *parts, "--tasks", "language model", f"--out={tmp_path}"]
    with sites_or_skip(2):
        time_to_accuracy.main(arguments)
    rows = rows_of(report := capsys.readouterr().out)
    real, simulated = map(float, rows["language model, 2 sites"][-2:])
    assert real == pytest.approx(simulated, rel=0.1)
    for peer in "DDP", "PyTorch's averager", "torchft's DiLoCo", "Streaming DiLoCo":
        computed, real = map(float, rows[peer][-2:])
        assert real == pytest.approx(computed, rel=0.05)
    assert (tmp_path / "figures" / "time_to_accuracy.png").exists()
    monkeypatch.delattr("experiments.common.testbed.Sites._connect")
    time_to_accuracy.main(arguments)
    assert capsys.readouterr().out == report


@pytest.mark.slow
def test_the_autotune_experiment_runs_and_carries_on(tmp_path, capsys, monkeypatch):
    with sites_or_skip(2):
        autotune.main(["--quick", f"--out={tmp_path}"])
    report = capsys.readouterr().out
    assert "the grid's best" in report and "inf" not in report
    monkeypatch.delattr(autotune.real, "measure_costs")
    autotune.main(["--quick", f"--out={tmp_path}"])
    assert capsys.readouterr().out == report
