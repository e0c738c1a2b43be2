"""A process that is no site follows the model, and knows each model's round."""

from datetime import timedelta

import pytest
import torch
from torch import nn

import hsgd
from hsgd import Level, SyncError
from hsgd.comm.store.bucket import ObjectBucket
from tests.sites.bowls import Site, beside, until


def test_a_follower_sees_rounds_rewinds_and_the_end(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    following, seen = run.follow(), []
    for act in (
        None,
        lambda: a.push(5),
        lambda: a.push(15),
        lambda: run.rewind(0),
        lambda: a.finish(7),
    ):
        act and act()
        seen.append(next(following))
    assert [(at, e["weight"].item()) for at, e in seen] == [(0, 0), (1, 5), (4, 20), (5, 0), (6, 2)]
    assert list(following) == [] and [at for at, _ in run.follow()] == [6]


def test_it_fetches_only_what_is_new_and_writes_nothing(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1), nn.BatchNorm1d(1))
    sites = hsgd.Sites(tmp_path, "a", quorum=1, snapshot_after=99)
    inner = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    optimizer = hsgd.HSGD(inner, [Level(1)], model=model, sites=sites)
    following, fetched, get = hsgd.Run(tmp_path).follow(), [], ObjectBucket.get
    earlier = []
    for round_ in 1, 2, 3:
        model(torch.randn(4, 2))[0].backward()
        optimizer.step()
        with monkeypatch.context() as patch:
            patch.setattr(ObjectBucket, "get", lambda *e: fetched.append(e[1]) or get(*e))
            patch.setattr(ObjectBucket, "create", None)
            at, weights = next(following)
        earlier.append((weights, {name: e.clone() for name, e in model.state_dict().items()}))
        assert at == round_
    optimizer.close()
    for weights, expected in earlier:
        torch.testing.assert_close(weights, expected)
    tensors = [key for key in fetched if key.endswith("safetensors")]
    assert len(tensors) == len(set(tensors)) == 2 + 3


class Doubling(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 2.0)


def test_under_a_users_rule_it_gives_right_models_or_none(tmp_path):
    a, run = Site(tmp_path, "a", [Level(1, outer_optimizer=Doubling)]), hsgd.Run(tmp_path)
    seen = []
    following = beside(lambda: seen.extend((at, e["weight"].item()) for at, e in run.follow()))
    until(lambda: a.push(1, seconds=0.02) and len(seen) > 2)
    a.finish()
    following.result(60)
    assert all(value == 2 * at for at, value in seen[:-1]) and seen[-1][1] == a.value
    assert hsgd.load_mean(tmp_path)["weight"].item() == a.value


def test_it_gives_up_on_a_run_that_has_stalled(tmp_path):
    Site(tmp_path, "a").optimizer.close()
    with pytest.raises(SyncError, match=r"stalled for 0\.1 s: no site is alive"):
        list(hsgd.Run(tmp_path).follow(timedelta(seconds=0.1)))
