"""H-SGD above FSDP2, tensor parallelism and DDP, and on groups that are not the world."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from hsgd import DivergenceTracker, Level, MismatchError
from tests.helpers import PAIRS, every_option, flat, outcome, parameter, push, subgroup, wrap


def network():
    torch.manual_seed(0)
    # Over two ranks, 5 rows shard unevenly and 1 row leaves an empty shard.
    layers = nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)
    return nn.Sequential(*layers).double()


def loss_of(model, worker, step):
    inputs = torch.from_numpy(np.random.default_rng([worker, step]).normal(worker, size=(4, 3)))
    return model(inputs).square().mean()


def train(group, model, levels):
    optimizer = wrap(group, torch.optim.SGD(model.parameters(), 0.1, 0.5), levels, model=model)
    for step in range(9):
        optimizer.zero_grad()
        loss_of(model, group.rank(), step).backward()
        optimizer.step()
    tracker = DivergenceTracker(optimizer)
    figures = [*tracker.measure().levels, *tracker.measure_weights().levels]
    with torch.no_grad():
        figures.append(loss_of(model, 0, 0).item())
        with optimizer.averaged():
            figures.append(loss_of(model, 0, 0).item())
        figures.append(loss_of(model, 0, 0).item())
    optimizer.step()
    return [*figures, *flat(model.parameters()).tolist()]


def unsharded(group, levels):
    return train(group, network(), levels)


def sharded(_, kind, levels):
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("replica", "shard"))
    model = network()
    if kind == "fsdp":
        fully_shard(model, mesh=mesh["shard"])
    else:
        parallelize_module(model, mesh["shard"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(mesh.get_group("replica"), model, levels), outcome(
        lambda: wrap(None, model.parameters())
    )


# bf16 is the codec whose values do not depend on where a shard cuts the blocks.
@pytest.mark.parametrize("levels", [PAIRS, every_option("bf16")], ids=["plain", "options"])
@pytest.mark.parametrize("kind", ["fsdp", "tensor parallel"])
@pytest.mark.sampled(3)
def test_sharded_models_match_whole_ones(ranks, kind, levels):
    expected = ranks(4, unsharded, levels)
    for rank, (result, error_over_the_world) in enumerate(ranks(8, sharded, kind, levels)):
        np.testing.assert_allclose(result, expected[rank // 2], atol=1e-12)
        assert isinstance(error_over_the_world, MismatchError)
        assert "replica dimension" in str(error_over_the_world)


def overlapping_groups(_):
    groups, values = [subgroup(1, 3, 6), subgroup(3, 4)], []
    for group in (group for group in groups if isinstance(group, dist.ProcessGroup)):
        x = parameter(0.0)
        push(wrap(group, [x], [Level(1)]), x, 3 * dist.get_rank())
        values.append(x.item())
    return values


def test_construction_involves_only_the_groups_members(ranks):
    assert ranks(8, overlapping_groups) == [[], [10], [], [10, 10.5], [10.5], [], [10], []]


def ddp_inside_groups(_, use_ddp):
    pairs = [subgroup(start, start + 1) for start in range(0, 8, 2)]
    model, rank = network(), dist.get_rank()
    if use_ddp:
        model = DistributedDataParallel(model, process_group=pairs[rank // 2])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        levels = [Level(3 if use_ddp else 1, group_size=2), Level(3)]
        optimizer = wrap(None, model.parameters(), levels, lr=0.1, model=model)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    return flat(model.parameters())


def test_ddp_inside_groups_is_an_inner_period_of_one(ranks):
    torch.testing.assert_close(
        ranks(8, ddp_inside_groups, True), ranks(8, ddp_inside_groups, False)
    )


def ddp_over_everyone(group):
    model = DistributedDataParallel(network(), process_group=group)
    for given in (model, model.module, None):
        with pytest.warns(UserWarning, match="DistributedDataParallel") as caught:
            wrap(group, model.parameters(), PAIRS, model=given)
    return len(caught)


def test_ddp_over_all_workers_gets_a_warning(ranks):
    assert ranks(2, ddp_over_everyone) == [1, 1]
