"""In one job, no way of making the workers equal lets a bad child past a level's aggregate."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import hsgd
from hsgd import Level, Simulator, TransportOptions
from tests.bad_child import BAD, ENDS, Dial, reading, turn_to, within_one
from tests.helpers import nesterov, subgroup, warnings_said, wrap

SOUND = 33, 33, 33, False
MEDIAN = [Level(4, aggregate="median")]
BUSY = {"compress": "sign", "outer_optimizer": nesterov(), "adaptive_rate": True}
#: For six workers, of which the first alone is bad, or the first two.
TREES = {
    "inner": [Level(2, group_size=3, aggregate="median"), Level(4)],
    "last": [Level(2, group_size=2), Level(4, aggregate="median", overlap_steps=1, **BUSY)],
    "inner, under options": [Level(2, group_size=3, aggregate="median"), Level(4, **BUSY)],
}


def dial(group, levels, size=3, **options):
    model = Dial(size)
    return model, wrap(group, [model.weight], levels, model=model, **options)


def simulated(levels, values, **options):
    inner = functools.partial(torch.optim.SGD, lr=1.0)
    sim = Simulator(Dial(), lambda loss, _: loss, inner, levels, len(values), **options)
    sim.step(torch.tensor(values, dtype=torch.float64))
    return sim


def in_every_way(group, levels, values, transport=None, size=3):
    """Take one step to ``values``, and then make the workers equal, in each way afresh."""
    model, optimizer = dial(group, levels, size, transport=transport)
    start = copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    def averaged():
        own = reading(model)
        with optimizer.averaged():
            shown = reading(model)
        assert reading(model) == own
        return shown

    def of_a_copy():
        optimizer.average(other := copy.deepcopy(model))
        return reading(other)

    def set_levels():
        optimizer.set_levels([Level(3)])

    found = {}
    for way in averaged, of_a_copy, optimizer.synchronize, optimizer.finish, set_levels:
        model.load_state_dict(start[0])
        optimizer.load_state_dict(copy.deepcopy(start[1]))
        turn_to(model, optimizer, values[group.rank()])
        found[way.__name__] = way() or reading(model)
    optimizer.close()
    return found


def test_the_median_holds_to_the_end(ranks):
    for found in ranks(3, in_every_way, MEDIAN, ENDS):
        assert set(found.values()) == {SOUND}, found


@pytest.mark.slow
@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(
    "transport",
    [TransportOptions(bucket_bytes=4096), TransportOptions(collectives=True)],
    ids=["messages", "collectives"],
)
def test_it_holds_on_any_level_and_transport(ranks, tree, transport):
    values = [BAD] + [33.0] * 5
    for found in ranks(6, in_every_way, TREES[tree], values, transport, 140_000):
        assert set(found.values()) == {SOUND}, found


def test_a_users_function_gets_the_exact_changes_from_the_anchor(ranks):
    """So it protects one of two children too, except where there is no anchor."""
    levels = [Level(4, aggregate=within_one, **BUSY)]
    for found in ranks(2, in_every_way, levels, [BAD, 0.25]):
        assert found.pop("of_a_copy")[0] == (BAD + 0.25) / 2
        assert {weight for weight, *_ in found.values()} == {0.625}, found


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("warmup_steps", [0, 1])
def test_the_simulators_mean_model_and_warm_up(tree, warmup_steps):
    sim = simulated(TREES[tree], [BAD] + [33] * 5, warmup_steps=warmup_steps)
    assert reading(sim.mean_model()) == SOUND
    assert reading(sim.worker_model(0))[0] == (33 if warmup_steps else BAD)


def test_a_simulated_site_that_is_away_has_no_vote():
    sim = simulated(MEDIAN, [BAD, BAD, BAD, 32, 33])
    sim.drop(0)
    sim.drop(1)
    assert reading(sim.mean_model()) == (33, 33, 32, False)


def test_buffers_take_the_aggregate_in_every_round():
    sim = simulated([Level(1, aggregate="median")], ENDS, weights=[100, 1, 1])
    assert reading(sim.worker_model(0)) == SOUND
    sim = simulated([Level(1, aggregate=within_one)], [BAD, 32, 33], weights=[2, 1, 1])
    assert reading(sim.worker_model(0)) == (1, 33.25, 32, False)


def test_a_bad_child_does_not_raise_the_adaptive_rate():
    sim = simulated([Level(1, aggregate="median", adaptive_rate=True)], ENDS)
    assert reading(sim.worker_model(0)) == SOUND


def test_drift_correction_is_refused_where_it_would_take_a_bad_childs_gradient():
    pairs = functools.partial(Level, 1, group_size=2)
    for levels in (
        [Level(2, aggregate="median", correct_drift=True)],
        [pairs(aggregate="median"), Level(2, correct_drift=True)],
    ):
        with pytest.raises(ValueError, match="only on levels further in"):
            simulated(levels, [1] * 6)
    levels = [pairs(correct_drift=True), Level(1, aggregate="median")]
    assert reading(simulated(levels, [BAD] + [33] * 5).worker_model(0)) == SOUND


def test_weights_that_are_loaded_or_at_rest_are_not_taken_for_changes():
    model = torch.nn.Linear(1, 1)
    levels = [Level(1, aggregate=lambda changes, shares: shares @ changes * 0 + 1)]
    optimizer = wrap(None, [*model.parameters()], levels, model=model)

    def shown():
        with optimizer.averaged():
            return model.weight.item(), model.bias.item()

    loaded = {"weight": torch.tensor([[5.0]]), "bias": torch.tensor([7.0])}
    for _ in range(2):  # The first time, there is no anchor yet.
        model.load_state_dict(loaded)
        assert shown() == (5, 7)
        optimizer.step()
    model.bias.requires_grad_(False)
    optimizer.step()
    weight, bias = model.weight.item(), model.bias.item()
    assert shown() == (weight + 1, bias)


def from_other_weights(group, level):
    model, optimizer = dial(group, [level])
    model.weight.data.fill_(ENDS[group.rank()])
    for _ in range(1 + level.overlap_steps * 2):
        optimizer.step()
    return reading(model)[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("level", "wanted"),
    [
        (Level(2, aggregate="median", overlap_steps=1, **BUSY), 33),
        (Level(1, aggregate="median"), 33),
        (Level(1, aggregate=within_one), 33 + 1 / 3),
    ],
)
def test_members_with_different_anchors_restart_from_the_aggregate(ranks, level, wanted):
    assert ranks(3, from_other_weights, level) == [wanted] * 3


def healed(group):
    levels = [Level(2, aggregate="median", overlap_steps=1)]
    model, optimizer = dial(group, levels, on_nonfinite="heal")
    with warnings_said():
        for step in range(3):
            turn_to(model, optimizer, [BAD, 32.0, 33.0, 0.0][group.rank()] * (step == 2))
            if (group.rank(), step) == (3, 0):
                model.weight.data.fill_(torch.nan)
    return reading(model)


def test_a_worker_heals_from_the_aggregate_and_the_others_keep_their_models(ranks):
    wanted = [(value, value, value, value == BAD) for value in (BAD, 32, 33)]
    assert ranks(4, healed) == [*wanted, (33, 33, 32, False)]


def with_a_broken_group(group, levels):
    model, optimizer = dial(group, levels, on_nonfinite="heal")
    turn_to(model, optimizer, BAD if group.rank() == 3 else 33.0)
    if group.rank() < 3:
        model.weight.data.fill_(torch.nan)
    with warnings_said():
        optimizer.synchronize()
    return reading(model)


@pytest.mark.slow
def test_a_group_with_no_finite_member_takes_the_others_aggregate(ranks):
    assert ranks(6, with_a_broken_group, TREES["inner"]) == [SOUND] * 6


def sharded(_, aggregate):
    replicas = [subgroup(0, 2, 4), subgroup(1, 3, 5)]
    shards = [subgroup(first, first + 1) for first in (0, 2, 4)]
    if (rank := torch.distributed.get_rank()) >= 6:
        return None
    model, mesh = Dial(), DeviceMesh.from_group(shards[rank // 2], "cpu")
    model.weight = torch.nn.Parameter(distribute_tensor(model.weight.data, mesh, [Shard(0)]))
    levels = [Level(4, aggregate=aggregate)]
    optimizer = wrap(replicas[rank % 2], [model.weight], levels, model=model)
    model.weight.grad = torch.full_like(model.weight, -ENDS[rank // 2])
    optimizer.step()
    optimizer.finish()
    return reading(model)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("aggregate", "wanted"), [("median", 33), (within_one, 1)])
def test_shards_take_the_aggregate(ranks, aggregate, wanted):
    assert ranks(ranks.size, sharded, aggregate)[:6] == [wanted] * 6


def saved(group, folder, levels, values, at_common_point=False):
    model = Dial()
    inner = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    optimizer = wrap(group, inner, levels, model=model, weight=1 + group.rank() // 3 * 2)
    turn_to(model, optimizer, values[group.rank()])
    if at_common_point:
        optimizer.synchronize()
    hsgd.save(folder, model, optimizer, extra={"own": torch.tensor(values[group.rank()])})
    with optimizer.averaged():
        return reading(model)


def test_a_checkpoint_gives_the_median_to_a_reader_and_to_other_workers(ranks, tmp_path):
    ranks(3, saved, tmp_path, MEDIAN, ENDS)
    assert reading(hsgd.load_mean(tmp_path)) == SOUND
    model = Dial()
    inner = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    with pytest.warns(UserWarning, match="children's median"):
        extra = hsgd.load(tmp_path, model, wrap(None, inner, MEDIAN, model=model))
    assert reading(model) == SOUND and extra["own"] == ENDS[0]
    assert inner.state[model.weight]["momentum_buffer"].tolist() == [-33] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("tree", "wanted"), [("inner", 32), ("last", 34)])
def test_a_checkpoints_mean_follows_its_levels(ranks, tmp_path, tree, wanted):
    shown = ranks(6, saved, tmp_path, TREES[tree], [BAD, 20.0, 16.0, 40.0, 36.0, 30.0])[0]
    assert reading(hsgd.load_mean(tmp_path)) == shown
    assert shown[:2] == (wanted, wanted)


@pytest.mark.slow
def test_a_checkpoint_says_when_the_median_stands_in_for_a_users_function(ranks, tmp_path):
    levels = [Level(4, aggregate=within_one)]
    ranks(3, saved, tmp_path / "apart", levels, ENDS)
    with pytest.warns(UserWarning, match=r"median stands in.*after synchronize\(\)"):
        assert reading(hsgd.load_mean(tmp_path / "apart")) == SOUND
    ranks(3, saved, tmp_path / "together", levels, ENDS, True)
    with warnings_said() as said:
        assert reading(hsgd.load_mean(tmp_path / "together"))[0] == 1
    assert said == []
