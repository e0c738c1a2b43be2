"""With the combiner, a part that is sent ahead is announced, so that its mean is drafted too."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hsgd
from tests.helpers import subgroup, wrap
from tests.sites.bowls import beside, records, until

SITES, STEPS = {"a": (0, 1), "b": (2,), "c": (3,)}, 24


@mock.patch("hsgd.sites.uplink.TOO_QUICK_TO_TIME", 0)
@mock.patch("hsgd.sites.uplink._ROUND_TRIPS_IN_A_FILE", 0)
@mock.patch("hsgd.sites.pacing._SECONDS_OF_WAITING", 600)
def counting(_, store):
    groups = {name: subgroup(*ranks) for name, ranks in SITES.items()}
    for name in (name for name, ranks in SITES.items() if dist.get_rank() in ranks):
        model = nn.ParameterList(torch.zeros(2**15, dtype=torch.float64) for _ in range(4))
        levels = [hsgd.Level(4, fragments=2, overlap_steps=3)]
        sites = hsgd.Sites(store, name, quorum=3, snapshot_after=100)
        optimizer = wrap(groups[name], model.parameters(), levels, model=model, sites=sites)
        until(lambda: list(store.glob("sites/hsgd-combiner*")))
        with contextlib.closing(optimizer):
            for _ in range(STEPS):
                for tensor in model:
                    tensor.grad = torch.full_like(tensor, -dist.get_rank())
                optimizer.step()
            optimizer.finish()
        return [bound.item() for tensor in model for bound in tensor.aminmax()]
    return None


def test_rounds_in_flight_together_are_drafted_and_exact(ranks, tmp_path, combining):
    beside(combining, tmp_path)
    for values in ranks(8, counting, tmp_path)[:4]:
        assert values == pytest.approx([1.5 * STEPS] * 8)
    late = [record for record in records(tmp_path) if record["kind"] == "change"][-3:]
    assert all(record["is_drafted"] for record in late)
    for name, ranks_of_site in SITES.items():
        path = tmp_path / f"data/{late[0]['round']:09d}/{name}.announced.json"
        announced = json.loads(path.read_text())
        # Lengths are measured only in the round's own turn.
        assert "lengths" not in announced and len(announced["streams"]) == len(ranks_of_site)
