"""The benchmark of one run across sites, its audit, and the demo that shares them."""

import re

import numpy as np
import pytest

from experiments.benchmarks.one_run import benchmark
from experiments.common.audit import audit
from experiments.common.pretraining import Run, rate_at
from experiments.demos import sites as demo
from hsgd.sampling.order import samples_at
from tests.helpers import rows_of

RUN = Run(samples=400, period=2)


def sound_run():
    """Sites a and b take turns at steps of 2 samples, so that a round has 8."""
    updates, records = [], []
    for first in range(0, RUN.samples, 8):
        spans = {"a": [], "b": []}
        for site, at in zip("abab", range(first, first + 8, 2), strict=True):
            samples = samples_at(np.arange(at, at + 2), RUN.samples, RUN.seed)
            rate = rate_at(at / RUN.samples)
            updates.append({"site": site, "time": at, "samples": samples, "rate": rate})
            spans[site].append((at, at + 2))
        parts = [{"site": s, "new_steps": 2, "trained": {"": own}} for s, own in spans.items()]
        records.append({"parts": parts, "totals": {"steps": first // 4 + 2}})
    return updates, records


def test_the_audit_passes_a_sound_run():
    found = audit(*sound_run(), RUN)
    assert (found.missing, found.repeated, found.redone, found.unfounded) == (0, 0, 0, 0)
    assert found.rate_gap < 0.3 and found.rate_error == 0


def test_the_audit_finds_a_part_that_is_lost_and_one_that_counts_twice():
    updates, records = sound_run()
    records[3]["parts"].pop()
    records[9]["parts"] += records[8]["parts"]
    found = audit(updates, records, RUN)
    assert (found.missing, found.repeated, found.redone) == (4, 8, 4)


def test_the_audit_believes_the_updates_and_not_the_records():
    updates, records = sound_run()
    updates[10]["samples"] = updates[0]["samples"]
    found = audit(updates, records, RUN)
    assert (found.unfounded, found.missing) == (1, 4)


@pytest.mark.parametrize("lagging", ["b", "ab"])
def test_the_audit_measures_a_schedule_that_lags_by_three_periods(lagging):
    updates, records = sound_run()
    for update in updates[100:160]:
        if update["site"] in lagging:
            update["rate"] = rate_at((update["time"] - 24) / RUN.samples)
    found = audit(updates, records, RUN)
    assert found.rate_error == pytest.approx(3, abs=0.3) and found.rate_gap > 2


@pytest.mark.slow
def test_the_benchmark_finds_every_sample_and_step_and_carries_on(tmp_path, capsys, monkeypatch):
    benchmark.main(["--quick", f"--out={tmp_path}"])
    rows = rows_of(report := capsys.readouterr().out)
    for run in ("undisturbed, seed 0", "disturbed, seed 0"):
        _, loss, missing, repeated, *_ = rows[run]
        assert float(loss) < 3 and (missing, repeated) == ("0", "0")
    assert rows["final losses and counts in one run"][0] == "1"
    for slowness in (2, 20):
        taken, in_the_model, *_ = rows[f"{slowness} times slower"]
        assert int(in_the_model) == int(taken) > 0

    monkeypatch.setattr(benchmark, "trained", lambda *_: pytest.fail("it has trained again"))
    benchmark.main(["--quick", f"--out={tmp_path}"])
    assert capsys.readouterr().out == report


@pytest.mark.slow
def test_the_demo_ends_with_one_model_and_each_sample_once(tmp_path, capfd):
    demo.main(["--quick", f"--out={tmp_path}"])
    output = capfd.readouterr().out
    assert ", 0 are missing and 0 are repeated" in output
    first, second = re.findall(r"ends at (.*)", output)
    assert first == second and (tmp_path / "figures" / "sites.png").exists()
