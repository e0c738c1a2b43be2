"""Buffers that have no mean, and the rules that users choose."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import hsgd
from hsgd import HSGD, Level, Simulator
from tests.helpers import flat, nesterov, warnings_said, wrap

NORMS = {"parametrization": parametrizations.spectral_norm, "hook": nn.utils.spectral_norm}


def normed(kind):
    torch.manual_seed(0)
    return NORMS[kind](nn.Linear(6, 4, bias=False))


def largest_gain(model):
    return torch.linalg.matrix_norm(model.eval()(torch.eye(6)).detach(), 2).item()


def unlike_spectra(group, kind, level, directory):
    model = normed(kind)
    optimizer = wrap(group, model.parameters(), [level], model=model)
    (weight,), gains = model.parameters(), []
    optimizer.step()
    weight.data.copy_(torch.randn(4, 6, generator=torch.Generator().manual_seed(group.rank())))
    for _ in range(30):
        model(torch.ones(6))
    own = flat(model.buffers())
    hsgd.save(directory, model, optimizer)
    with optimizer.averaged():
        gains.append(largest_gain(model))
    assert torch.equal(flat(model.buffers()), own)
    for _ in range(2):
        optimizer.step()
    return [*gains, largest_gain(model)]


@pytest.mark.parametrize("level", [Level(2), Level(2, overlap_steps=1)])
@pytest.mark.parametrize("kind", NORMS)
def test_a_spectral_norm_stays_one_wherever_the_mean_is_taken(ranks, kind, level, tmp_path):
    gains = ranks(3, unlike_spectra, kind, level, tmp_path)
    (exported := normed(kind)).load_state_dict(hsgd.load_mean(tmp_path))
    assert [*gains[0], *gains[2], largest_gain(exported)] == pytest.approx([1] * 5, abs=0.03)


def test_the_simulators_spectral_norm_stays_one():
    sim = Simulator(
        normed("parametrization"), nn.MSELoss(), lambda p: optim.SGD(p, 1), [Level(99)], 3
    )
    batch = torch.randn(3, 8, 6), torch.randn(3, 8, 4)
    for _ in range(30):
        sim.step(*batch)
    assert largest_gain(sim.mean_model()) == pytest.approx(1, abs=0.03)


def with_rules(group, level, buffers, broken):
    model, rank = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)), group.rank()
    model.register_buffer("queue", torch.tensor([float(rank)]))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    optimizer = wrap(
        group, model.parameters(), [level], model=model, buffers=buffers, on_nonfinite="heal"
    )
    prune.custom_from_mask(model[0], "weight", torch.tensor([[1 - rank, rank]]))
    for each in (model.queue, model.cache, model[1].running_mean):
        each += 2 * rank
    model[0].bias.data.fill_(torch.nan if rank == broken else 0)
    with warnings_said() as said:
        for _ in range(3):
            optimizer.step()
        optimizer.finish()
    tensors = model[0].weight_mask, model.queue, model.cache, model[1].running_mean
    return flat(tensors).tolist(), len(said)


@pytest.mark.parametrize("level", [Level(2), Level(2, outer_optimizer=nesterov(), overlap_steps=1)])
def test_masks_are_one_workers_and_users_choose_the_rest(ranks, level):
    assert ranks(2, with_rules, level, None, None) == [([1, 0, 1, c, 1], 0) for c in (0, 2)]
    chosen = {"queue": "local", "running_*": "first", "cache": "mean"}
    assert ranks(2, with_rules, level, chosen, None) == [([1, 0, q, 1, 0], 0) for q in (0, 3)]


def test_the_one_worker_is_a_healthy_one(ranks):
    assert ranks(2, with_rules, Level(2), None, 0)[0][0][:2] == [0, 1]


@pytest.mark.parametrize(
    ("buffers", "reason"),
    [
        ({"runing_mean": "local"}, "matches none"),
        ({"running_mean": "max"}, "one of"),
        ({"*": "mean"}, "num_batches_tracked .* has no mean"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(buffers, reason):
    model = nn.BatchNorm1d(1)
    with pytest.raises(ValueError, match=reason):
        HSGD(optim.SGD(model.parameters()), [Level(1)], model=model, buffers=buffers)


def adversaries(group):
    torch.manual_seed(group.rank())
    both = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    maker, critic = (wrap(group, each.parameters(), [Level(1)], 0.01, model=both) for each in both)
    with warnings_said() as said:
        for _ in range(5):
            fake = both[0](torch.randn(4, 2))
            both[1](fake.detach()).sin().sum().backward()
            critic.step()
            both[1](fake).cos().sum().backward()
            maker.step()
    return flat(both.state_dict().values()).tolist(), said


def test_a_gan_whose_model_holds_both_nets(ranks):
    first, second = ranks(2, adversaries)
    assert first == second and not first[1]


def remade_in_inference_mode(group, level):
    model = nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(1))
    optimizer = wrap(group, model.parameters(), [level], model=model)
    with torch.inference_mode():
        with optimizer.averaged():
            model.seen = model.seen + 100
        model.seen = model.seen + 2 * group.rank()
    for _ in range(3):
        optimizer.step()
    return model.seen.item()


@pytest.mark.parametrize("level", [Level(2), Level(2, overlap_steps=1)])
def test_a_buffer_made_in_inference_mode_is_averaged(ranks, level):
    assert ranks(2, remade_in_inference_mode, level) == [1, 1]
