"""Who founds a run, with which weights and quorum, and what a finished run allows."""

import logging
import shutil
from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import nn

import hsgd
from hsgd import Level, RunEnded, SharedBatches, SyncError
from hsgd.sites import joining
from hsgd.sites.state import SharedState
from tests.sites.bowls import Site
from tests.sites.site_jobs import at_once, join, network, train, values


def load(site, value):
    site.model.load_state_dict({"weight": torch.full_like(site.x, value)})


def test_a_requeued_job_gets_the_final_model_and_leaves_it_alone(tmp_path, caplog):
    a, b = (Site(tmp_path, name, quorum=2) for name in "ab")
    assert at_once(lambda: a.finish(7), lambda: b.finish(7)) == [7, 7]
    for site in a, b:
        site.optimizer.close()
    before = sorted(tmp_path.glob("rounds/*/*"))
    with caplog.at_level(logging.WARNING):
        again = Site(tmp_path, "a", quorum=2)
    assert "has ended after 7 steps" in caplog.text
    load(again, -3)
    assert list(SharedBatches(again.optimizer, range(50), 2)) == []
    with pytest.raises(RunEnded, match=r"reopen\(\)"):
        again.push(1)
    assert (again.finish(), again.steps) == (7, 7)
    assert sorted(tmp_path.glob("rounds/*/*")) == before


@pytest.mark.parametrize("other", [None, "0.weight", "6.bias", "1.running_mean"])
def test_a_site_fetches_the_first_model_only_if_its_own_differs(tmp_path, other):
    levels, first, second = [Level(2, outer_optimizer="flat")], network(), network()
    if other:
        second.state_dict()[other].view(-1)[-1] += 1e-12
    load = mock.patch.object(SharedState, "load", autospec=True, side_effect=SharedState.load)
    with closing(join(tmp_path, "a", levels, first)), load as loading:
        join(tmp_path, "b", levels, second).close()
    assert loading.call_count == bool(other) and torch.equal(values(second), values(first))


def test_a_site_with_the_first_model_still_follows_a_run_that_has_begun(tmp_path):
    levels, first, second = [Level(2, outer_optimizer="flat")], network(), network()
    with closing(join(tmp_path, "a", levels, first, quorum=1)) as optimizer:
        train(first, optimizer, 0, 2)
        join(tmp_path, "b", levels, second, quorum=1).close()
    assert torch.equal(values(second), values(first))
    assert not torch.equal(values(second), values(network()))


def test_live_sites_may_go_on_after_finish_and_new_ones_after_reopen(tmp_path):
    site = Site(tmp_path, "a")
    assert (site.finish(7), site.finish(6), site.steps) == (7, 13, 13)
    site.optimizer.close()
    hsgd.Run(tmp_path).reopen()
    site = Site(tmp_path, "a")
    assert (site.finish(2), site.steps) == (15, 15)
    with pytest.raises(RunEnded):
        Site(tmp_path, "b").push(1)


def test_a_site_of_an_emptied_store_cannot_spoil_the_next_run(tmp_path):
    old = Site(tmp_path, "a", 1)
    old.push(6, 100)
    shutil.rmtree(tmp_path, ignore_errors=True)
    new = Site(tmp_path, "b", 1, grace=0.3)
    new.push(2)
    with pytest.raises(SyncError, match="emptied or reused"):
        old.push(3, 100)
    assert new.finish(8) == 10 and hsgd.load_mean(tmp_path)["weight"].item() == 10


@pytest.mark.parametrize("how", ["load_state_dict", "init"])
@pytest.mark.parametrize("loader", [0, 1])
def test_weights_loaded_before_the_first_step_found_the_run(tmp_path, how, loader):
    sites = [Site(tmp_path, name, 1, quorum=2) for name in "ab"]
    for site in sites:
        load(site, 1) if how == "load_state_dict" else nn.init.ones_(site.x)
    order = sites[loader], sites[1 - loader]
    assert at_once(*(lambda site=site: site.push(1, 0) for site in order)) == [1, 1]
    assert Site(tmp_path, "late").value == 1


def test_a_site_that_has_joined_early_takes_the_weights_that_another_has_loaded(tmp_path):
    waiting, loading = (Site(tmp_path, name, 2, quorum=2) for name in "ab")
    load(loading, 5)
    loading.push(1)
    assert at_once(lambda: waiting.push(2), lambda: loading.push(1)) == [7, 7]


@pytest.mark.parametrize("how", [load, lambda site, value: site.x.data.fill_(value)])
def test_a_restarted_script_that_loads_its_first_weights_does_not_wipe_the_run(tmp_path, how):
    for wanted in -10, -20:
        site = Site(tmp_path, "a")
        how(site, 0)
        assert site.push(10, -1) == wanted
        site.optimizer.close()


def with_base(store, name, value, loads_after=False):
    model = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1))
    nn.init.constant_(model[0].weight, 0 if loads_after else value)
    inner, sites = torch.optim.SGD(model[1].parameters()), hsgd.Sites(store, name, quorum=1)
    optimizer = hsgd.HSGD(inner, [Level(1)], model=model, sites=sites)
    nn.init.constant_(model[0].weight, value) if loads_after else None
    optimizer.step()
    optimizer.close()
    return model[0].weight.item()


@pytest.mark.parametrize("loads_after", [False, True])
def test_another_base_is_overwritten_with_a_word(tmp_path, caplog, loads_after):
    with caplog.at_level(logging.WARNING):
        assert with_base(tmp_path, "a", 3, loads_after) == 3 and not caplog.text
        assert with_base(tmp_path, "b", 4, loads_after) == 3
    assert "differ from the run's, and are overwritten" in caplog.text


def loads_on_ranks(group, store, level):
    model, wanted = network(), network(5)
    optimizer = join(store, "a", [Level(1, group_size=2), level], model, 1, process_group=group)
    model.load_state_dict(network(5 + group.rank()).state_dict())
    optimizer.finish()
    optimizer.close()
    return torch.allclose(values(model), values(wanted))


@pytest.mark.parametrize("level", [Level(2), Level(4, fragments=2, compress="int8")])
def test_the_first_workers_loaded_weights_found_the_run(ranks, tmp_path, level):
    assert all(ranks(4, loads_on_ranks, tmp_path, level))


def test_the_founders_quorum_binds(tmp_path):
    a, b = (Site(tmp_path, name, 1, quorum=2) for name in "ab")
    at_once(lambda: a.push(1), lambda: b.push(1))
    for site in a, b:
        site.optimizer.close()
    with pytest.raises(SyncError, match="of 2 needed, c came"):
        Site(tmp_path, "c", 1, timeout=timedelta(seconds=1)).push(1)
    hsgd.Run(tmp_path).set_quorum(1)
    assert Site(tmp_path, "d", 1).push(1) == 2


def test_automatic_sites_that_start_together_plan_one_rule_for_all_of_them(tmp_path, monkeypatch):
    survey, links, counted = joining.survey, {"a": 300.0, "b": 1e9, "c": 1e6}, []

    def on_unlike_links(site):
        counted.append(sites := survey(site)[0])
        return sites, links[site.settings.name], 0.01, None

    def run(name):
        model = network()
        optimizer = hsgd.HSGD(
            torch.optim.AdamW(model.parameters(), 0.01),
            hsgd.Auto(longest=8),
            model=model,
            sites=hsgd.Sites(tmp_path, name, quorum=1),
        )
        train(model, optimizer, 0, 2)
        return optimizer

    monkeypatch.setattr(joining, "survey", on_unlike_links)
    optimizers = at_once(*(lambda name=name: run(name) for name in links))
    rules = {
        (e.hierarchy.levels[-1].compress, e.hierarchy.levels[-1].fragments) for e in optimizers
    }
    assert len(rules) == 1 and counted == [3] * 3
    for each in optimizers:
        each.close()
