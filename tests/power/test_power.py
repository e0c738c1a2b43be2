"""The solver against trying everything, the command, and timetables."""

import itertools
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import hsgd
from hsgd.cli.main import main
from tests.sites.site_jobs import Job

HOUR = timedelta(hours=1)
TIMES = pd.date_range("2020-10-24", periods=60, freq="h", tz="UTC")
VALUES = np.random.default_rng(0).uniform(20, 1500, 60).round(1)
CLEAN = pd.Series(VALUES, TIMES)


def cheapest_of_all(costs, speeds, work, quorum, shortest):
    needed = int(np.ceil(work / sum(speeds)))
    rows = [
        row
        for row in itertools.product((0, 1), repeat=costs.shape[1])
        if all(len(list(e)) >= min(shortest, needed) for on, e in itertools.groupby(row) if on)
    ]
    runs = np.array(list(itertools.product(rows, repeat=len(costs))))
    done, present = runs.sum(2) @ speeds, runs.sum(1)
    valid = (work <= done) & ((present == 0) | (present >= quorum)).all(1)
    valid &= (done <= needed * sum(speeds)) | (costs >= 0).all()
    return runs[valid], (runs[valid] * costs).sum((1, 2)).min()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(24))
def test_the_solver_matches_brute_force(seed):
    random = np.random.default_rng(seed)
    count = 1 + seed % 3
    slots = 12 // count + (count == 3)
    rates = random.uniform(-30 if seed % 4 == 0 else 0, 100, (count, slots))
    speeds, power = random.integers(1, 5, (2, count))
    work = random.integers(1, speeds.sum() * slots + 1)
    quorum, shortest = int(random.integers(1, count + 1)), int(random.integers(1, 4))
    sites = {
        str(at): hsgd.SiteForecast(
            pd.Series(row, TIMES[:slots], name="EUR/kWh"), speed=int(v), kilowatts=int(p)
        )
        for at, (row, v, p) in enumerate(zip(rates, speeds, power, strict=True))
    }
    found = hsgd.plan_hours(
        sites, 3600 * int(work), slots * HOUR, quorum=quorum, shortest=shortest * HOUR
    )
    valid, least = cheapest_of_all(rates * power[:, None], speeds, work, quorum, shortest)
    assert found.cost == pytest.approx(least) and found.cost <= found.cost_at_once + 1e-9
    runs = [
        [any(a <= t < b for a, b in own) for t in TIMES[:slots]] for own in found.hours.values()
    ]
    assert (valid == runs).all((1, 2)).any() and not found.gap


def test_the_command(tmp_path, capsys):
    CLEAN.tz_convert("Asia/Tokyo").tz_localize(None).to_csv(fine := tmp_path / "fine.csv")
    CLEAN.resample("15min").ffill().drop(TIMES[3]).add(5).div(1e3).to_csv(
        other := tmp_path / "b.csv"
    )
    job = f"schedule --site a {fine} 1k 500W zone=Asia/Tokyo --site b {other} 1k 0.5 unit=kg/kWh"
    job += " --unit g/kWh --work 7.2M --fill-gaps 15min"
    assert main([*job.split(), "--deadline=2d", f"--out={tmp_path}/h.json"]) == 0
    best = TIMES[VALUES[:48].argmin()]
    assert hsgd.Timetable.load(tmp_path / "h.json").hours["a"] == [(best, best + HOUR)]
    saving = 1 - (2 * VALUES[:48].min() + 5) / (2 * VALUES[0] + 5)
    printed = capsys.readouterr().out
    assert f"{saving:.1%} less" in printed and (tmp_path / "h.png").exists()
    assert "times from '1', in Asia/Tokyo" in printed and "These hours are past" in printed
    for flags, shown in {
        "--deadline=9d": "must cover the 216 hours",
        "--deadline=2h --work=1B": "need 138.9 hours",
        "--deadline=2d --quorum=3": "quorum of 3",
        "--deadline=2d --slot=1s": "limit",
        "--deadline=2019-01-01T00:00Z": "no whole slot",
        "--deadline=2020-10-25T18:00": "needs its time zone",
        "--deadline=2d --start=2020-10-24": "needs its time zone",
        "--deadline=2d --unit=EUR/MWh": "cannot be compared",
        f"--deadline=2d --site c {fine} 1 1": "zone=",
        f"--deadline=2d --site c {fine} 1 1 zone": "any of zone=, unit=",
        f"--deadline=2d --site c {fine} 1 1 stamps=middle": "start or end",
        "--deadline=02/06/2020": "expected a time, as in",
        "--deadline=soon": "as in 90min",
    }.items():
        assert main([*job.split(), *flags.split()]) == 2
        assert shown in capsys.readouterr().err


def test_hours_are_half_open_and_end_with_the_timetable():
    def at(seconds):
        return datetime.fromtimestamp(seconds, timezone.utc)

    hours = hsgd.Timetable({"a": [(at(1), at(3))], "b": [(at(4), at(6))]})
    assert [t for t in range(8) if hours.allows("a", t)] == [1, 2, 6, 7]


def test_a_job_on_a_finished_run_does_not_wait_for_its_hours(tmp_path):
    first = Job(tmp_path, "a", [hsgd.Level(2)], quorum=1)
    final = first.finish(4)
    first.optimizer.close()
    requeued, answers = Job(tmp_path, "a", [hsgd.Level(2)], quorum=1), [False, True, True]
    hsgd.Pauses(requeued.optimizer, signal=answers.pop)
    assert answers == [False, True] and requeued.finish().equal(final)
    requeued.optimizer.close()
