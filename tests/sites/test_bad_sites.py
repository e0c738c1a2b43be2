"""A site that is far out of line does not spoil the model, and a sound one passes."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import hsgd
from hsgd import Level, MismatchError, SyncError
from hsgd.comm.store.documents import Contribution, Record, SiteTotals, Totals
from hsgd.comm.store.soundness import judge
from hsgd.sites.tensor_io import is_finite
from tests.helpers import nesterov, subgroup
from tests.sites.bowls import Site, beside, in_step, records
from tests.sites.site_jobs import (
    all_finish,
    all_train,
    at_once,
    close,
    jobs,
    join,
    network,
    train,
    values,
)

STREAMING = Level(
    4, compress="int8", outer_optimizer=nesterov(0.7, 0.5), fragments=2, overlap_steps=1
)


def bowls(store, count, **options):
    return [Site(store, name, quorum=count, **options) for name in "abcd"[:count]]


@pytest.mark.parametrize(("count", "sick", "sound_rounds"), [(2, 0, 3), (2, 1, 0), (3, 0, 0)])
@pytest.mark.sampled(3)
def test_a_site_whose_rate_is_100_times_too_high_is_left_out_for_as_long_as_that_lasts(
    tmp_path, caplog, count, sick, sound_rounds
):
    sites = bowls(tmp_path, count)
    in_step(sites, 5 * sound_rounds)
    sites[sick].inner.param_groups[0]["lr"] = 100
    # That is longer than the run remembers, so the sick parts would have become its history.
    assert in_step(sites, 60) == [5 * sound_rounds + 60] * count
    assert f"left out site {'abc'[sick]}: it is far out of line" in caplog.text
    assert "moved 100 times" in hsgd.Run(tmp_path).status().sites["abc"[sick]].fault
    sites[sick].inner.param_groups[0]["lr"] = 1 + count
    assert in_step(sites, 5) == [5 * sound_rounds + 70] * count
    assert records(tmp_path)[-1]["suspects"] == {}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("where", ["0.weight", "1.running_var"])
@pytest.mark.parametrize("level", [Level(4), pytest.param(STREAMING, marks=pytest.mark.slow)])
def test_values_of_1e6_stay_out_of_rounds_and_of_the_end(tmp_path, level, where):
    with jobs(tmp_path, 3, [level]) as running:
        all_train(running, 12)
        running[0].model.state_dict()[where].fill_(1e6)
        assert max(each.abs().max() for each in all_train(running, 9)) < 30
        assert any("far out of line" in e["refused"].get("a", "") for e in records(tmp_path))
        running[2].model.state_dict()[where].fill_(1e6)
        first, *others = all_finish(running)
    assert first.abs().max() < 30 and all(torch.equal(first, each) for each in others)


def test_a_sick_site_takes_the_anchor_and_drops_its_momentum(tmp_path):
    sites = bowls(tmp_path, 2, momentum=0.5)
    in_step(sites, 10)
    a, b = in_step(sites, 5, 1, 1e6)
    assert a == b < 30 and sites[0].inner.state and not sites[1].inner.state


def test_a_sick_site_that_is_left_alone_fails_and_the_owner_may_trust_it(tmp_path):
    a, b = Site(tmp_path, "a"), Site(tmp_path, "b")
    in_step([a, b], 10)
    assert in_step([a, b], 5, 1, 100) == [15, 15]
    a.optimizer.close()
    with pytest.raises(SyncError, match=r"no sound part; b was left out.*trust"):
        b.push(5, 100)
    hsgd.Run(tmp_path).trust("b")
    assert Site(tmp_path, "b").push(5, 100) == 515


def test_the_others_train_on_a_sick_sites_samples(tmp_path):
    sites = bowls(tmp_path, 2, size=120, level=2, grace=2)
    sites[1].inner.param_groups[0]["lr"] = 100
    batches = [hsgd.SharedBatches(each.optimizer, range(120), 3) for each in sites]
    a, b = at_once(lambda: sites[0].mark(batches[0]), lambda: sites[1].mark(batches[1]))
    assert a.tolist() == b.tolist() == [1] * 120


def one_sick_shard(group, store):
    site, shard = divmod(dist.get_rank(), 2)
    alone, pairs = [subgroup(at) for at in range(4)], [subgroup(0, 1), subgroup(2, 3)]
    if site > 1:
        return None
    fully_shard(model := network(), mesh=DeviceMesh.from_group(pairs[site], "cpu"))
    optimizer = join(store, "ab"[site], [Level(3)], model, process_group=alone[dist.get_rank()])
    train(model, optimizer, site, 7)
    if (site, shard) == (0, 1):
        model[0].weight.data.to_local().mul_(1e4)
    train(model, optimizer, site, 2)
    optimizer.close()
    return values(model)


def test_one_sick_rank_of_a_sharded_site_is_enough(ranks, tmp_path):
    first, *others = ranks(8, one_sick_shard, tmp_path)[:4]
    assert first.abs().max() < 20 and list(records(tmp_path)[-1]["refused"]) == ["a"]
    for each in others:
        close(each, first)


def alarms(rounds, rate=lambda site, length: 1.0):
    """Judge rounds of {site: length or (length, steps)}, and list whom each leaves out."""
    last, found, known = None, [], {}
    for number, lengths in enumerate(rounds):
        parts = []
        for site, own in lengths.items():
            length, steps = own if isinstance(own, tuple) else (own, 20)
            fields = {"lengths": {"0": length}, "steps": steps, "anchor_length": 1000.0}
            fields["rates"] = (rate(site, length),) * 3
            parts.append(Contribution(site=site, token=site, kind="change", weight=1.0, **fields))
        faults, sound, suspects = judge(last, parts, [], has_company=True)
        known = known | {site: SiteTotals(1) for site in lengths if site not in faults}
        fields = {"totals": Totals(sites=known), "sound": sound, "suspects": suspects}
        last = Record(round=number, turns=number, kind="change", leader="a", parts=parts, **fields)
        found.append("".join(faults))
    return found


SOUND = {
    "a steep warm-up": [dict.fromkeys("ab", 10.0**power) for power in range(-6, 3)],
    "one site always pulls harder": [{"a": 1, "b": 200}] * 20,
    "that site is away for long": [{"a": 1, "b": 200}] * 3 + [{"a": 1}] * 30 + [{"a": 1, "b": 200}],
    "a site with new data joins late": [{"a": 0.7**n} for n in range(30)] + [{"a": 1e-4, "b": 0.2}],
    "a site's data changes": [dict.fromkeys("ab", 0.7**n) for n in range(30)]
    + [{"a": 1e-4, "b": 1}],
    "a site is 100 times as fast": [{"a": (1, 1), "b": (1, 1)}] * 9
    + [{"a": (1, 1), "b": (100, 100)}],
    "a site is 100 times as slow": [{"a": (1, 100), "b": (1, 100)}] * 9
    + [{"a": (1, 100), "b": (1, 1)}],
    "a site is at its optimum": [{"a": 0, "b": 1}] * 3,
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_runs_raise_no_alarm(case):
    assert not any(alarms(SOUND[case]))


def test_a_site_that_diverges_gradually_cannot_drag_the_history_along():
    found = alarms([{"a": 1, "b": 1}] * 9 + [{"a": 1, "b": 2.0**n} for n in range(1, 20)])
    assert found[9:] == [""] * 3 + ["b"] * 16


def test_sick_sites_do_not_vouch_for_each_other():
    sound, one, two = dict.fromkeys("abc", 1), {"a": 1, "b": 1, "c": 50}, {"a": 1, "b": 50, "c": 50}
    assert alarms([sound, sound, one, two, two]) == ["", "", "c", "bc", "bc"]


def test_a_high_rate_is_caught_late_in_a_schedule_though_the_run_has_moved_as_far_before():
    rounds = [dict.fromkeys("ab", 0.8**n) for n in range(30)] + [{"a": 0.001, "b": 0.1}]
    assert alarms(rounds)[-1] == "" and alarms(rounds, rate=lambda _, length: length)[-1] == "b"


def test_a_high_rate_stays_out_to_the_very_end_of_a_cosine(tmp_path):
    def train(site, factor):
        while site.steps < 40:
            site.inner.param_groups[0]["lr"] = factor * cosine[site.steps]
            site.push(1)
        return site.finish()

    cosine = [(1 + math.cos(math.pi * step / 40)) / 2 for step in range(40)]
    a, b = bowls(tmp_path, 2)
    assert at_once(lambda: train(a, 1), lambda: train(b, 100)) == pytest.approx([sum(cosine)] * 2)


def test_a_suspect_whose_rate_is_still_high_must_not_move_further_than_the_others():
    rounds = [{"a": 1, "b": length} for length in (1, 100, 2, 0.9, 2)]
    assert alarms(rounds, rate=lambda site, _: 100 if site == "b" else 1) == ["", "b", "b", "", ""]


def test_a_new_site_that_would_wipe_the_model_out_is_caught():
    assert alarms([{"a": 10, "b": 2000}]) == ["b"] and alarms([{"a": 10, "b": 900}]) == [""]


def test_a_weight_that_drowns_the_default_is_refused_whichever_site_comes_first(tmp_path):
    a = Site(tmp_path / "1", "a")
    with pytest.raises(MismatchError, match=r"weight of 1e\+09 and site a of 1.*weight="):
        Site(tmp_path / "1", "b", weight=1e9)
    assert a.push(5) == 5
    heavy, light = Site(tmp_path / "2", "a", weight=1e9), Site(tmp_path / "2", "b")
    refused = beside(heavy.push, 5, 2)
    assert light.push(5) == 5 and isinstance(refused.exception(60), MismatchError)
    heavy = Site(tmp_path / "3", "a", weight=1e9)
    heavy.push(5)
    with pytest.raises(MismatchError, match="weight="):
        Site(tmp_path / "3", "b")
    assert in_step([heavy, Site(tmp_path / "3", "b", weight=3e9)], 5, 1, 5) == [25, 25]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_values_whose_sum_overflows_are_finite_and_one_bad_value_is_not(dtype):
    assert is_finite(torch.empty(0, dtype=dtype))
    for usual in (1.0, torch.finfo(dtype).max):
        values = torch.full((1000,), usual, dtype=dtype)
        assert is_finite(values)
        for bad in (math.nan, math.inf, -math.inf):
            values[617] = bad
            assert not is_finite(values)
