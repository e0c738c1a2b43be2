"""The monitor of a site whose count other sites move on."""

import pytest

import hsgd
from hsgd.cli.main import main
from hsgd.telemetry.findings import totals_of
from hsgd.telemetry.run import read_run
from tests.sites import site_jobs


def short_turns(group, folder):
    """Each of its turns of 5 steps counts for the other site's 20."""
    model, worker = site_jobs.network(), group.rank()
    optimizer = site_jobs.join(folder / "store", "a", [hsgd.Level(5)], model, process_group=group)
    hsgd.Monitor(optimizer, folder / "log", divergence_every=80, flops=False, watts=1)
    site_jobs.train(model, optimizer, worker, 50)
    optimizer.finish()
    optimizer.close()


@pytest.mark.slow
def test_a_site_with_short_turns_logs_its_steps_and_measures_divergence(
    ranks, tmp_path, monkeypatch
):
    monkeypatch.setattr("hsgd.sites.pacing._SECONDS_OF_WAITING", 600)  # Turns keep their length.

    def long_turns():
        other = site_jobs.Job(tmp_path / "store", "b", [hsgd.Level(20)], worker=2)
        hsgd.Monitor(other.optimizer, divergence_every=80, flops=False)
        other.finish(200)
        other.optimizer.close()

    site_jobs.at_once(long_turns, lambda: ranks(2, short_turns, tmp_path))
    run = read_run(tmp_path / "log")
    assert run.ranks[0].steps[:10, 0].tolist() == [1, 2, 3, 4, 20, 21, 22, 23, 24, 40]
    assert (len(run.ranks[0].steps), totals_of(run).steps) == (50, 200)
    assert [each["step"] for each in run.events("divergence")] == [0, 20, 40, 80, 160]
    assert all(each["upward"] > 0 for each in run.events("divergence"))
    assert main(["report", str(tmp_path / "log")]) == 0
