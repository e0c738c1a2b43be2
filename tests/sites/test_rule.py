"""A round across sites computes what the level says, as a round in one job does."""

import functools
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hsgd
from hsgd import Level, MismatchError
from tests.helpers import nesterov, parameter, push, wrap
from tests.sites.site_jobs import Job, all_train, close, jobs, one_job, values


def clamped(changes, shares):
    return (changes * shares.unsqueeze(1)).sum(0).clamp(-0.01, 0.01)


def test_an_aggregate_holds_when_one_site_contributes(tmp_path):
    x, levels = parameter(0.0), [Level(1, aggregate=clamped)]
    optimizer = wrap(
        None, [x], levels, sites=hsgd.Sites(tmp_path, "a", quorum=1, snapshot_after=99)
    )
    push(optimizer, x, 1.0)
    assert x.item() == 0.01
    late = parameter(5.0)  # It replays that round.
    wrap(None, [late], levels, sites=hsgd.Sites(tmp_path, "b", quorum=1)).close()
    assert late.item() == 0.01
    optimizer.close()


SETTINGS = {
    "tensor": lambda rate: functools.partial(torch.optim.SGD, lr=torch.tensor(rate)),
    "NumPy": lambda rate: functools.partial(torch.optim.SGD, lr=np.float32(rate)),
    "tensors in a tuple": lambda rate: functools.partial(
        torch.optim.Adam, betas=(torch.tensor(rate), torch.tensor(0.75))
    ),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_an_outer_setting_is_part_of_the_rule_whatever_its_type(tmp_path, kind):
    levels = [Level(1, outer_optimizer=SETTINGS[kind](0.5))]
    with jobs(tmp_path, 1, levels, sites={"snapshot_after": 99}) as (job,):
        job.train(3)
        assert_close(hsgd.load_mean(tmp_path), dict(job.model.state_dict()))
        with pytest.raises(MismatchError, match="outer_settings"):
            Job(tmp_path, "b", [Level(1, outer_optimizer=SETTINGS[kind](0.25))])


def test_a_tensor_rate_that_changes_in_place_is_refused(tmp_path):
    rate = torch.tensor(0.5)
    outer = functools.partial(torch.optim.SGD, lr=rate)
    with jobs(tmp_path, 1, [Level(1, outer_optimizer=outer)]) as (job,):
        job.train(1)
        rate.fill_(0.1)
        with pytest.raises(ValueError, match="may not change"):
            job.train(1)


def test_a_stored_rule_that_lacks_the_rate_is_joined_but_not_replayed_with_a_guess(tmp_path):
    levels = [Level(1, outer_optimizer=SETTINGS["tensor"](0.5))]
    with jobs(tmp_path, 1, levels, sites={"snapshot_after": 99}) as (job,):
        trained = job.train(2)
    run = json.loads((tmp_path / "run.json").read_text())
    del run["rule"]["outer_settings"][0][0]["lr"]
    (tmp_path / "run.json").write_text(json.dumps(run))
    with jobs(tmp_path, 1, levels) as (job,):
        close(values(job.model), trained)
    with pytest.raises(hsgd.CheckpointError, match=r"model\(0\)"):
        hsgd.load_mean(tmp_path)


def workers_with_other_rates(group):
    outer = SETTINGS["tensor"](0.5 + group.rank())
    with pytest.raises(MismatchError, match="outer_optimizer"):
        wrap(group, [parameter(0.0)], [Level(1, outer_optimizer=outer)])
    return True


def test_the_workers_of_one_job_compare_tensor_rates_too(ranks):
    assert all(ranks(2, workers_with_other_rates))


@pytest.mark.slow
def test_three_compressed_sites_resume_exactly(tmp_path):
    store, levels = tmp_path / "store", [Level(2, compress="int4", outer_optimizer=nesterov())]
    with jobs(store, 3, levels) as running:
        all_train(running, 5)
        for at, job in enumerate(running):
            hsgd.save(tmp_path / str(at), job.model, job.optimizer)
    with jobs(store, 3, levels) as running:
        for at, job in enumerate(running):
            hsgd.load(tmp_path / str(at), job.model, job.optimizer)
        close(all_train(running, 6)[2], values(one_job(levels, [1, 2, 3], 11).worker_model(2)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "outer",
    [nesterov, lambda rate=0.7: lambda p: torch.optim.SGD(p, rate, 0.9, nesterov=True)],
    ids=["partial", "lambda"],
)
def test_a_new_period_is_taken_with_an_outer_optimizer_that_is_equal_but_new(tmp_path, outer):
    ends = []
    for name, again in (("new", outer), ("same", functools.cache(outer))):
        with jobs(tmp_path / name, 1, [Level(2, outer_optimizer=again())]) as (job,):
            job.train(4)
            job.optimizer.set_levels([Level(3, outer_optimizer=again())])
            ends.append(job.train(6))
            with pytest.raises(ValueError, match="only periods"):
                job.optimizer.set_levels([Level(3, outer_optimizer=outer(0.1))])
    assert torch.equal(*ends)


def test_a_users_outer_optimizer_is_never_built_from_the_store(tmp_path):
    class SGD(torch.optim.SGD):
        def step(self):
            pass

    model = nn.Linear(1, 1)
    sites = hsgd.Sites(tmp_path, "a", quorum=1, snapshot_after=99)
    optimizer = wrap(
        None, [*model.parameters()], [Level(1, outer_optimizer=SGD)], model=model, sites=sites
    )
    push(optimizer, model.bias, 1.0)
    optimizer.close()
    with pytest.raises(hsgd.CheckpointError, match="holds no code"):
        hsgd.load_mean(tmp_path)


def test_an_option_of_a_later_release_is_not_ignored(tmp_path):
    with jobs(tmp_path, 1, [Level(1)], sites={"snapshot_after": 99}) as (job,):
        job.train(1)
    run = json.loads((tmp_path / "run.json").read_text())
    for value in (None, 0.0):
        run["rule"]["smoothing"] = value
        (tmp_path / "run.json").write_text(json.dumps(run))
        if value is None:
            Job(tmp_path, "b", [Level(1)]).optimizer.close()
    with pytest.raises(MismatchError, match=r"smoothing=0\.0.*upgrade hsgd"):
        Job(tmp_path, "b", [Level(1)])
    with pytest.raises(hsgd.CheckpointError, match=r"model\(0\)"):
        hsgd.load_mean(tmp_path)
