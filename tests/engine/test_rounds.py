"""What a round does to which tensors, and the calls around it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hsgd import Level, TransportOptions
from hsgd.comm.pacing import Pacing
from tests import reference
from tests.helpers import PAIRS, communication, flat, outcome, parameter, push, wrap
from tests.strategies import examples, levels_of, weighted_trees


def different_gradients_present(group):
    a, b = parameter(1.0), parameter(100.0)
    optimizer = wrap(group, [a, b], [Level(1)])
    push(optimizer, b if group.rank() else a, 2.0)
    return a.item(), b.item()


def test_each_tensor_is_averaged_with_itself_whatever_has_a_gradient(ranks):
    assert ranks(2, different_gradients_present) == [(2.0, 101.0)] * 2


def with_buffers(group):
    rank, model = group.rank(), nn.BatchNorm1d(1)
    model.frozen = nn.Parameter(torch.tensor(5.0 + rank), requires_grad=False)
    model.phase = nn.Parameter(torch.tensor(0j))
    model.register_buffer("flag", torch.tensor(False))
    model.register_buffer("cache", torch.tensor(0.0), persistent=False)
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.finfo().min, 0.0]))
    optimizer = wrap(
        group, [model.weight, model.phase], [Level(1)], model=model, weight=1 + 2 * rank
    )
    copied = model.frozen.item()
    for tensor in (model.frozen.data, model.cache, model.running_mean, model.mask[2]):
        tensor.fill_(4 * rank)
    model.phase.data.fill_(4j * rank)
    model.running_var = torch.tensor([1.0 + 4 * rank])  # rebound, not written in place
    model.num_batches_tracked.fill_(7 + rank)
    model.flag.fill_(rank == 0)
    optimizer.step()
    state = model.state_dict() | {"cache": model.cache}
    return copied, {name: tensor.tolist() for name, tensor in state.items()}


def test_buffers_follow_their_rules(ranks):
    for rank, (copied, state) in enumerate(ranks(2, with_buffers)):
        assert copied == 5.0
        assert (state["running_mean"], state["running_var"], state["phase"]) == ([3.0], [7.0], 3j)
        assert (state["num_batches_tracked"], state["flag"]) == (7, True)
        assert state["mask"] == [-torch.inf, torch.finfo().min, 3.0]
        assert state["frozen"] == state["cache"] == 4 * rank


def fused_adam(group, memory_format):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3).to(memory_format=memory_format)
    before = model.weight.data_ptr(), model.weight.stride()
    optimizer = wrap(group, torch.optim.Adam(model.parameters(), 0.1, fused=True), [Level(2)])
    torch.manual_seed(group.rank())
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 5, 5)).square().mean().backward()
        optimizer.step()
    assert (model.weight.data_ptr(), model.weight.stride()) == before
    return flat(model.parameters())


def test_channels_last_weights_keep_storage_and_strides(ranks):
    expected = ranks(2, fused_adam, torch.contiguous_format)
    torch.testing.assert_close(ranks(2, fused_adam, torch.channels_last), expected)


def identical_replicas(group, dtype):
    torch.manual_seed(0)
    x = nn.Parameter(torch.randn(5000).to(dtype))
    x.data[:2] = torch.finfo(dtype).max
    before = x.detach().clone()
    wrap(group, [x], [Level(1)], weight=0.1 + group.rank()).step()
    return torch.equal(x, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_identical_replicas_are_unchanged(ranks, dtype):
    assert all(ranks(3, identical_replicas, dtype))


def half_precision(group, algorithm):
    x = nn.Parameter(torch.zeros(999, dtype=torch.bfloat16))
    optimizer = wrap(
        group,
        [x],
        [Level(1, group_size=2), Level(1)],
        transport=TransportOptions(algorithm=algorithm),
    )
    x.data.copy_(torch.randn(999, generator=torch.Generator().manual_seed(group.rank())))
    before = x.detach().clone()
    optimizer.step()
    return before, x.detach()


@pytest.mark.parametrize("algorithm", ["tiered", "flat"])
def test_half_precision_is_rounded_once(ranks, algorithm):
    before, after = zip(*ranks(4, half_precision, algorithm), strict=True)
    assert all(torch.equal(x, torch.stack(before).double().mean(0).bfloat16()) for x in after)


def seeded_by_rank(group):
    torch.manual_seed(group.rank())
    model = nn.Linear(3, 3)
    before = flat(model.parameters())
    wrap(group, model.parameters())
    return before, flat(model.parameters())


def test_all_start_from_worker_zeros_weights(ranks):
    results = ranks(3, seeded_by_rank)
    assert all(torch.equal(after, results[0][0]) for _, after in results)


def rank_as_value(group, levels, weights, hosts):
    x, rank = parameter(0.0), group.rank()
    transport = TransportOptions(host=hosts[rank])
    optimizer = wrap(group, [x], levels, weight=weights[rank], transport=transport)
    push(optimizer, x, rank)
    first = x.item()
    push(optimizer, x, 0)
    return first, x.item()


def test_five_workers_as_three_and_two_take_the_weighted_mean(ranks):
    got = ranks(5, rank_as_value, [Level(1, group_size=3), Level(2)], [1, 1, 2, 1, 3], "aaaaa")
    np.testing.assert_allclose(got, [(1.25, 2.5)] * 3 + [(3.75, 2.5)] * 2)


def test_groups_by_host(ranks):
    got = ranks(4, rank_as_value, [Level(1, groups="host"), Level(2)], [1] * 4, "abab")
    assert got == [(1.0, 1.5), (2.0, 1.5)] * 2


def calls_by_step(group, count):
    visible = TransportOptions(shared_memory=False)  # the profiler sees only gloo
    optimizer = wrap(group, [parameter(0.0, 1.0) for _ in range(count)], transport=visible)
    return [len(communication(optimizer.step)) for _ in range(4)]


@pytest.mark.slow
def test_only_rounds_communicate_and_tiny_tensors_share_messages(ranks):
    for calls in ranks(4, calls_by_step, 1000):
        assert calls[0] == calls[2] == 0
        assert 0 < calls[1] <= 20
        assert 0 < calls[3] <= 20


def evaluating_and_synchronizing(group):
    x, seen = parameter(0.0), []
    optimizer = wrap(group, [x])
    push(optimizer, x, group.rank() / 3)
    with pytest.raises(KeyError), torch.inference_mode(), optimizer.averaged():
        seen.append(x.item())
        assert "inside averaged()" in str(outcome(optimizer.step))
        raise KeyError
    assert x.item() == group.rank() / 3
    optimizer.synchronize()
    seen.append(x.item())
    push(optimizer, x, group.rank())  # step 2: still a group round
    return *seen, x.item()


def test_averaged_restores_and_synchronize_keeps_the_schedule(ranks):
    expected = [(0.5, 0.5, 1.0)] * 2 + [(0.5, 0.5, 3.0)] * 2
    np.testing.assert_allclose(ranks(4, evaluating_and_synchronizing), expected)


def uneven_epochs(group, levels, weights, counts, warmup):
    x, rank = parameter(0.0), group.rank()
    optimizer = wrap(group, [x], levels, 0.5, weight=weights[rank], warmup_steps=warmup)
    results = []
    for _ in range(2):
        for _ in range(counts[rank]):
            x.grad = (1 + rank / 4) * (x.detach() - rank)
            optimizer.step()
        optimizer.finish()
        results.append((optimizer.steps, x.item()))
    return results


@examples(25)
@given(weighted_trees(), st.lists(st.integers(0, 10), min_size=6, max_size=6), st.integers(0, 3))
def test_finish_matches_empty_steps_in_numpy(ranks, case, counts, warmup):
    tree, weights = case
    counts = counts[: len(weights)]
    results = ranks(len(weights), uneven_epochs, levels_of(tree), weights, counts, warmup)
    history = reference.trajectory(
        np.zeros(1), lambda j, _, x: (1 + j / 4) * (x - j), 0.5, tree, weights, 12, warmup, counts
    )
    assert all(result == results[0] for result in results)
    assert results[0][0] == (max(counts), pytest.approx(history[-1, 0, 0]))
    assert results[0][1][0] == 2 * max(counts)


def test_finish_does_not_walk_through_a_huge_period(ranks):
    levels = [Level(1, group_size=2), Level(10**12)]
    assert ranks(4, uneven_epochs, levels, [1] * 4, [7, 10, 7, 7], 0)[0][0][0] == 10


def algorithms_and_traffic(group, algorithm):
    torch.manual_seed(group.rank())
    x = nn.Parameter(torch.zeros(300_001))
    optimizer = wrap(group, [x], PAIRS, transport=TransportOptions(algorithm=algorithm))
    for _ in range(16):
        x.grad = torch.randn_like(x)
        optimizer.step()
    return x.detach(), optimizer.traffic(), optimizer.state_dict()["param_groups"][0]["hsgd"]


def test_workers_settle_on_one_algorithm_and_tiers_send_one_model_each_way(ranks):
    results = {name: ranks(4, algorithms_and_traffic, name) for name in ("auto", "tiered", "flat")}
    (stored,) = {schedule for _, _, schedule in results["auto"]}
    assert f'"1": "{results["auto"][0][1][1].algorithm}"' in stored
    for name, models in (("tiered", 1), ("flat", 2)):
        torch.testing.assert_close(results[name][0][0], results["auto"][0][0])
        far = [traffic[1] for _, traffic, _ in results[name]]
        assert {(each.rounds, each.algorithm) for each in far} == {(4, name)}
        sent_by_first_site = (far[0].bytes_sent + far[1].bytes_sent) / (4 * 4 * 300_001)
        assert sent_by_first_site == pytest.approx(models, rel=0.01)


@pytest.mark.parametrize(
    ("speeds", "used"),
    [
        ([2e7, 2e7, 2e7, 2e7], "tttt"),
        ([1e8, 4e8, 5e8, 1e7], "ttff"),
        ([1e8, 4e8, 3e8, 9e9], "ttft"),
    ],
)
def test_the_algorithm_follows_measured_speed(speeds, used):
    choice, names = Pacing(), ""
    for speed in speeds:
        names += choice.name[0]
        choice.compare(speed)
    assert (names, choice.name[0], choice.settled) == (used, used[-1], True)


def on_one_storage(group, level):
    memory = torch.zeros(6, dtype=torch.float64)
    tensors = [torch.nn.Parameter(part) for part in (memory[:4], memory[2:])]
    optimizer = wrap(group, tensors, [level])
    optimizer.step()
    memory += 2 * group.rank()
    for _ in range(2):
        optimizer.step()
    return memory.tolist()


@pytest.mark.parametrize("level", [Level(2), Level(2, overlap_steps=1), Level(2, compress="bf16")])
def test_memory_that_two_parameters_share_moves_once(ranks, level):
    assert ranks(2, on_one_storage, level) == [[1.0] * 6] * 2
