"""Several fragments in flight: one goes up while another comes down, and no work is lost."""

import functools
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import hsgd
from hsgd import Level
from hsgd.comm.store.bucket import ObjectBucket
from tests.engine.option_runs import through_a_file
from tests.helpers import nesterov, subgroup
from tests.sites.bowls import Site, beside, in_step, records, until
from tests.sites.site_jobs import at_once, close, join, network, one_job, train, values
from tests.telemetry.logging_sites import entries

RULES = {
    "plain": Level(8, fragments=4, overlap_steps=7),
    "int4": Level(8, fragments=4, overlap_steps=4, compress="int4", outer_optimizer=nesterov()),
    "eager": Level(4, fragments=2, overlap_steps=3, outer_optimizer="flat", eager=True),
}
WEIGHTS = [1, 2.31, 3.77, 1.3]


class Counting:
    """A site with four tensors, each of which a step raises by an amount."""

    def __init__(self, store, name, quorum=1, grace=30, size=1, **options):
        self.model = nn.ParameterList(torch.zeros(size, dtype=torch.float64) for _ in range(4))
        sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=grace))
        given = {"model": self.model, "sites": sites, "timeout": timedelta(seconds=60)} | options
        inner = torch.optim.SGD(self.model.parameters(), 1.0)
        self.optimizer = hsgd.HSGD(inner, [Level(8, fragments=4, overlap_steps=5)], **given)

    def push(self, steps, amount=1.0):
        for _ in range(steps):
            for tensor in self.model:
                tensor.grad = torch.full_like(tensor, -amount)
            self.optimizer.step()

    def finish(self, steps=0):
        self.push(steps)
        self.optimizer.finish()
        self.optimizer.close()
        return [tensor.mean().item() for tensor in self.model]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("rule", RULES)
def test_sites_equal_one_job_through_a_restart(tmp_path, monkeypatch, rule, count):
    monkeypatch.setattr("hsgd.sites.pacing._SECONDS_OF_WAITING", 600)
    levels = [RULES[rule]]

    def run(at):
        joined = functools.partial(
            join, tmp_path, f"s{at}", levels, quorum=count, weight=WEIGHTS[at]
        )
        train(model := network(0), optimizer := joined(model), at, 11)
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        assert len(optimizer.run.state.in_flight[optimizer.hierarchy.everyone]) > (rule != "eager")
        optimizer.close()
        optimizer = joined(model := network(0))
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer, at, 12)
        optimizer.finish()
        optimizer.close()
        return optimizer.steps, values(model)

    for steps, model in at_once(*(functools.partial(run, at) for at in range(count))):
        assert steps == 23
        close(model, values(one_job(levels, WEIGHTS[:count], 23).mean_model()))


def of_two_workers(folder, counts):
    rank = dist.get_rank()
    group, model = [subgroup(0, 1), subgroup(2, 3)][rank // 2], network(0)
    given = {"process_group": group, "weight": WEIGHTS[rank]}
    optimizer = join(folder, "ab"[rank // 2], [Level(2), RULES["int4"]], model, **given)
    train(model, optimizer, rank, counts[rank])
    optimizer.finish()
    optimizer.close()
    return optimizer.steps, values(model)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("counts", [[21, 12, 7, 16], [21] * 4])
def test_sites_of_two_workers_end_equal(four, tmp_path, counts):
    (steps, first), *others = four(of_two_workers, tmp_path, counts)
    assert all(own == steps == 21 and torch.equal(first, model) for own, model in others)
    if len(set(counts)) == 1:
        close(
            first,
            values(one_job([Level(2, group_size=2), RULES["int4"]], WEIGHTS, 21).mean_model()),
        )


def test_one_fragment_goes_up_while_another_comes_down(tmp_path, monkeypatch):
    """The first round's part cannot be fetched until the next two rounds' parts are up."""
    get = ObjectBucket.get

    def held_back(self, key, most):
        if key.startswith("data/000000000/"):
            until(lambda: len([*tmp_path.glob("data/00000000[12]/*.change.*")]) == 4)
        return get(self, key, most)

    monkeypatch.setattr(ObjectBucket, "get", held_back)
    sites = [Counting(tmp_path, name, quorum=2) for name in "ab"]
    assert at_once(*(functools.partial(site.finish, 12) for site in sites)) == [[12] * 4] * 2


def test_the_count_of_steps_never_jumps_and_each_round_has_its_own_loss(tmp_path):
    site = Counting(tmp_path, "a")
    monitor = hsgd.Monitor(site.optimizer, divergence_every=None, flops=False)
    for step in range(1, 17):
        site.push(1)
        monitor.log(loss=step)
        assert site.optimizer.steps == step
    site.finish()
    assert [entry["mean"]["loss"] for entry in entries(tmp_path)[:8]] == [
        1.5 + 2 * n for n in range(8)
    ]


def test_a_site_that_misses_rounds_keeps_the_work_of_all_that_were_in_flight(tmp_path, monkeypatch):
    put, keys = ObjectBucket.put, []
    monkeypatch.setattr(ObjectBucket, "put", lambda *given: (keys.append(given[1]), put(*given)))
    quick, late = (Counting(tmp_path, name, grace=0.3) for name in "ab")
    quick.push(2, amount=0.0)
    until(lambda: records(tmp_path))
    quick.optimizer.close()
    assert late.finish(13) == [13] * 4
    assert hsgd.Run(tmp_path).status().sites["b"].steps == 13
    # Others fetch parts ahead of the record, so no part may take the key of one that was given up.
    parts = [key for key in keys if key.startswith("data/") and ".change" in key]
    assert len(set(parts)) == len(parts)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("order", ["pause", "set_quorum", "rewind", "stop"])
def test_it_obeys_orders(tmp_path, order):
    site, run = Counting(tmp_path, "a"), hsgd.Run(tmp_path)
    site.push(7)
    until(lambda: len(records(tmp_path)) == 3)
    getattr(run, order)(*{"set_quorum": [1], "rewind": [0]}.get(order, ()))
    if order == "stop":
        with pytest.raises(hsgd.RunEnded):
            site.push(20)
        assert site.finish() == [each.item() for each in run.model().values()]
        return
    resumed = threading.Event()
    if order == "pause":
        beside(lambda: (until(lambda: run.status().state == "paused"), resumed.set(), run.resume()))
    site.push(8)
    assert resumed.is_set() == (order == "pause")
    site.push(24 - site.optimizer.steps)
    assert site.finish() == [24] * 4 and run.status().steps == 24


def test_each_sample_is_trained_on_once(tmp_path):
    def run(site):
        batches = hsgd.SharedBatches(site.optimizer, range(90), batch_size=1)
        for batch in DataLoader(range(90), batch_sampler=batches):
            site.optimizer.zero_grad()
            sum(-tensor[batch].sum() for tensor in site.model).backward()
            site.optimizer.step()
        site.finish()
        return torch.stack([*site.model]).detach()

    sites = [Counting(tmp_path, name, quorum=2, size=90) for name in "ab"]
    first, second = at_once(*(functools.partial(run, site) for site in sites))
    assert torch.equal(first, second) and hsgd.Run(tmp_path).status().samples == 90
    # Each sample has about half of a round's weight, by the sites' shares.
    assert 0.2 < first.min() <= first.max() <= 1


def test_a_site_heals_with_rounds_in_flight(tmp_path):
    sound, sick = (Counting(tmp_path, name, quorum=2, on_nonfinite="heal") for name in "ab")

    def with_a_fault():
        sick.push(5)
        sick.push(1, float("nan"))
        return sick.finish(24)

    with pytest.warns(RuntimeWarning, match="non-finite"):
        first, second = at_once(functools.partial(sound.finish, 30), with_a_fault)
    assert first == second and all(20 < value <= 32 for value in first)


def test_a_site_that_joins_ends_its_first_turn_with_the_others(tmp_path):
    levels = [Level(20, overlap_steps=2)]
    first = Site(tmp_path, "a", levels)
    first.push(28)
    presence = first.optimizer.run.context.elastic.site.member.presence
    first.optimizer.run.context.elastic.standing.step_seconds = 0
    first.optimizer.run.context.elastic.standing.show_progress()
    presence.announce()
    late = Site(tmp_path, "b", levels)
    assert in_step([first, late], 14) == [20 + (20 + 12) / 2 + 2] * 2 and late.steps == 42
    assert [part["turn_steps"] for part in records(tmp_path)[1]["parts"]] == [20, 12]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("new", "landings"),
    [
        (Level(8, fragments=4, overlap_steps=4), [7, 9, 11]),
        (Level(8, fragments=4, overlap_steps=2), [7, 9, 10]),
        (Level(4, fragments=4, overlap_steps=3), [7, 9, 10]),
        (Level(8, fragments=4, overlap_steps=1), [7, 8, 8]),
    ],
)
def test_new_timing_lands_rounds_in_flight_no_sooner_than_it_must(
    tmp_path, monkeypatch, new, landings
):
    monkeypatch.setattr("hsgd.sites.pacing._SECONDS_OF_WAITING", 600)

    def run(site):
        site.push(6)
        site.optimizer.set_levels([new])
        (flights,) = site.optimizer.run.state.in_flight.values()
        return [flight.lands_after for flight in flights], site.finish(18)

    sites = [Counting(tmp_path, name, quorum=2) for name in "ab"]
    assert at_once(*(functools.partial(run, site) for site in sites)) == [(landings, [24] * 4)] * 2
