"""What each level option promises, on small cases whose answers are known."""

import functools

import numpy as np
import pytest
import torch
from torch import nn, optim

from hsgd import HSGD, Hierarchy, Level, MismatchError, Simulator
from hsgd.replica.chunks import cut_evenly
from tests.helpers import (
    PAIRS,
    alone,
    communication,
    moves,
    nesterov,
    outcome,
    parameter,
    push,
    wrap,
)

CODECS = ["bf16", "int8", "int4"]


def pushed(group, levels, amounts, size=1):
    x, history = parameter(*[0.0] * size), []
    optimizer = wrap(group, [x], levels)
    for each in amounts:
        push(optimizer, x, each[group.rank()])
        history.append(x[0].item())
    return history


def test_outer_sgd_at_rate_one_is_plain_averaging(ranks):
    outer, amounts = (
        functools.partial(optim.SGD, lr=1),
        np.random.default_rng(0).normal(size=(9, 4)),
    )
    levels = [Level(2, group_size=2, outer_optimizer=outer), Level(4, outer_optimizer=outer)]
    stepped, plain = (ranks(4, pushed, each, amounts) for each in (levels, PAIRS))
    np.testing.assert_allclose(stepped, plain, atol=1e-14)


def test_nesterov_rounds_match_those_worked_out_on_paper(ranks):
    # The mean moves by 2, 4 and 0. The buffer is -2, -5 and -2.5; the step is g + buffer / 2.
    levels = [Level(1, outer_optimizer=nesterov(0.5, 0.5))]
    assert ranks(2, pushed, levels, [(1, 3), (8, 0), (1, -1)]) == [[1.5, 4.75, 5.375]] * 2


def test_an_overlapped_round_lands_on_top_of_the_steps_taken_meanwhile(ranks):
    amounts = [(0, 0), (0, 0), (2, 6), (10, 20), (100, 100)]
    first, second = ranks(2, pushed, [Level(3, overlap_steps=2)], amounts)
    assert (first[2:], second[2:]) == ([2, 12, 114], [6, 26, 124])


def finished_on_a_round(group, level):
    x = parameter(0.0)
    optimizer = wrap(group, [x], [level])
    for _ in range(2):
        push(optimizer, x, group.rank())
    optimizer.finish()
    return x.item(), optimizer.steps


@pytest.mark.parametrize(("overlap", "mean"), [(0, 0.75), (1, 1.0)])
def test_finish_takes_no_outer_step_and_lands_none(ranks, overlap, mean):
    level = Level(2, outer_optimizer=nesterov(0.5, 0.5), overlap_steps=overlap)
    assert ranks(2, finished_on_a_round, level) == [(mean, 2)] * 2


def walk_then_rest(group, codec):
    x = nn.Parameter(torch.zeros(200, dtype=torch.float64))
    optimizer = wrap(group, [x], [Level(1, compress=codec)])
    for step in range(35):
        x.grad = -moves(group.rank(), step) * (step < 20)
        optimizer.step()
    return x.detach()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("workers", [2, 5])
@pytest.mark.parametrize("codec", CODECS)
def test_error_feedback_loses_nothing(ranks, codec, workers):
    exact = sum(moves(j, step) for j in range(workers) for step in range(20)) / workers
    torch.testing.assert_close(ranks(workers, walk_then_rest, codec)[0], exact, atol=1e-11, rtol=0)


def extremes(group, codec):
    values = [0.0, 3e38, -1e-42, 1.0]
    tensors = [nn.Parameter(torch.zeros(size)) for size in (70, 70, 70, 1_300_000, 0)]
    tensors.append(nn.Parameter(torch.zeros((), dtype=torch.bfloat16)))
    optimizer = wrap(group, tensors, [Level(1, compress=codec)])
    for tensor, value in zip(tensors, values, strict=False):
        tensor.grad = torch.full_like(tensor, -value)
    optimizer.step()
    return [tensor.detach().unique().tolist() for tensor in tensors]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("codec", CODECS)
def test_zero_huge_and_tiny_tensors_survive(ranks, codec):
    for zero, huge, tiny, long, empty, scalar in ranks(3, extremes, codec):
        assert (zero, empty, scalar) == ([0], [], [0]) and abs(tiny[0]) < 1e-40
        assert huge + long == pytest.approx([3e38, 1], rel=0.01)


class Bowl(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(5, dtype=torch.float64))

    def forward(self, bowl):
        return (bowl[0] * (self.x - bowl[1]).square()).sum() / 2


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (functools.partial(optim.SGD, lr=0.1), {}),
        (functools.partial(optim.SGD, lr=0.03, momentum=0.8), {}),
        (functools.partial(optim.Adam, lr=0.05), {}),
        (functools.partial(optim.SGD, lr=0.1), {"compress": "int4", "participation": 0.6}),
        (functools.partial(optim.SGD, lr=0.1), {"overlap_steps": 2}),
    ],
)
@pytest.mark.sampled(3)
def test_drift_correction_reaches_the_exact_optimum(make, options):
    random = np.random.default_rng(0)
    curvature, centre = random.uniform(0.3, 2, (6, 5)), random.normal(size=(6, 5))
    bowls, weights = torch.from_numpy(np.stack([curvature, centre], 1)), np.arange(1.0, 7)
    optimum = weights @ (curvature * centre) / (weights @ curvature)

    def distance(correct):
        levels = [
            Level(3, group_size=2, correct_drift=correct),
            Level(6, correct_drift=correct, **options),
        ]
        sim = Simulator(Bowl(), lambda loss, _: loss, make, levels, 6, weights)
        for _ in range(420 if correct else 120):
            sim.step(bowls)
        return np.abs(sim.mean_model().x.detach().numpy() - optimum).max()

    assert distance(True) < 1e-6 and distance(False) > 1e-2


def only_one_has_a_gradient(group):
    x, unused = parameter(0.0), parameter(1.0)
    inner = optim.SGD([{"params": [x]}, {"params": [unused], "weight_decay": 0.1}], lr=0.3)
    optimizer = wrap(group, inner, [Level(2, correct_drift=True)])
    for _ in range(120):
        x.grad = own = None if group.rank() else x.detach() - 5
        optimizer.step()
        assert x.grad is own
    return x.item(), unused.item()


def test_drift_correction_with_missing_gradients(ranks):
    np.testing.assert_allclose(ranks(2, only_one_has_a_gradient), [(5, 1)] * 2, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_drift_correction_sees_unscaled_gradients(ranks, fused):
    scaled, plain = (ranks(2, with_scaler, scale, fused) for scale in (1024.0, None))
    torch.testing.assert_close(scaled, plain)


def with_scaler(group, scale, fused):
    x, scaler = (
        parameter(1.0, dtype=torch.float32),
        torch.GradScaler("cpu", scale or 1, enabled=bool(scale)),
    )
    optimizer = wrap(group, optim.Adam([x], 0.1, fused=fused), [Level(2, correct_drift=True)])
    for _ in range(7):
        optimizer.zero_grad()
        scaler.scale((x - 3 * group.rank()).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return x.detach()


@pytest.mark.parametrize("overlap", [0, 3])
def test_variances_stay_positive(overlap):
    level = Level(
        4,
        outer_optimizer=nesterov(2),
        compress="int4",
        overlap_steps=overlap,
        average_state_every=1,
    )
    make = functools.partial(optim.Adam, betas=(0.5, 0.1))
    sim = Simulator(nn.BatchNorm1d(3, momentum=0.9), nn.MSELoss(), make, [level], workers=2)
    for step in range(1, 17):
        # One worker's variance is large as the round begins, and small when it lands.
        sizes = torch.tensor([100.0 if step % 4 == 0 else 0.01, 0.01]).view(2, 1, 1)
        sim.step(sizes * torch.randn(2, 8, 3), sizes * torch.randn(2, 8, 3))
        assert all((sim.worker_model(j).running_var > 0).all() for j in range(2))
        assert all((each["exp_avg_sq"] >= 0).all() for each in sim.optimizer.state.values())


def bytes_by_step(group, level):
    tensors = [nn.Parameter(torch.zeros(64_000)) for _ in range(4)]
    optimizer, totals = wrap(group, tensors, [level]), [0]
    for _ in range(4):
        optimizer.step()
        totals.append(optimizer.traffic()[0].bytes_sent / (4 * 256_000))
    return np.diff(totals)


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_compressed_traffic_does_not_grow_with_the_children(ranks, workers):
    sent = np.sum(ranks(workers, bytes_by_step, Level(4, compress="int4")), axis=1)
    np.testing.assert_allclose(sent, 2 * (workers - 1) / workers * 34 / 256, rtol=0.01)


def test_fragments_flatten_the_peak(ranks):
    whole, streamed = (ranks(2, bytes_by_step, Level(4, fragments=n))[0] for n in (1, 4))
    np.testing.assert_allclose([whole, streamed], [[0, 0, 0, 1], [0.25] * 4], atol=0.001)


def test_fragments_are_even_and_never_empty():
    assert cut_evenly([100, 1, 1, 1], 3) == [range(1), range(1, 2), range(2, 4)]
    assert cut_evenly([1, 1, 1, 100], 3)[-1] == range(3, 4)
    assert [len(run) for run in cut_evenly([5] * 12, 4)] == [3] * 4


def quiet_steps(group):
    tensors = [parameter(1.0), parameter(2.0)]
    levels = [
        Level(4, group_size=2, correct_drift=True),
        Level(8, compress="int8", overlap_steps=2),
    ]
    optimizer = wrap(group, tensors, levels)
    return [step for step in range(1, 13) if communication(optimizer.step)]


def test_only_rounds_communicate(ranks):
    assert all({4, 8, 12} <= set(steps) <= {4, 8, 10, 12} for steps in ranks(4, quiet_steps))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Level(4, overlap_steps=4), "less than the period 4"),
        (lambda: Level([8, 2], group_size=2, overlap_steps=3), "less than the period 2"),
        (
            lambda: Hierarchy([Level(8, fragments=4, overlap_steps=2), Level(8)], 2),
            "4 fragments",
        ),
        (lambda: Level(8, fragments=3), "must divide the period"),
        (lambda: Level(4, participation=0), "participation"),
        (lambda: Level(4, participation=1.5), "participation"),
        (lambda: Level(4, compress="fp8"), "'fp8'"),
        (lambda: Level(4, average_state_every=0), "average_state_every"),
        (lambda: Level(4, outer_optimizer=optim.SGD([parameter(0.0)])), "a function"),
        (lambda: Hierarchy([Level(4, group_size=2), Level(8, fragments=4)], 4), "inner period 4"),
        (lambda: alone(optim.SGD, fragments=2), "as many tensors"),
        (lambda: alone(optim.LBFGS, correct_drift=True), "evaluates the loss"),
        (lambda: alone(optim.SparseAdam, correct_drift=True), "dense"),
        (lambda: alone(optim.SGD, outer_optimizer=optim.LBFGS), "no loss"),
        (lambda: alone(optim.SGD, outer_optimizer=list), "must return"),
        (lambda: alone(optim.SGD, outer_optimizer=lambda _: optim.SGD([parameter(0.0)])), "given"),
        (lambda: HSGD(optim.SGD([parameter(0.0)]), [Level(1)], outer_storage="nowhere"), "folder"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        build()


def unlike(group, outer):
    level = Level(2, outer_optimizer=outer if group.rank() else lambda p: optim.SGD(p, lr=0.7))
    return outcome(lambda: wrap(group, [parameter(0.0)], [level]))


@pytest.mark.parametrize(("outer", "shown"), [(nesterov(0.2), "0.2"), (list, "must return")])
def test_workers_must_agree_on_the_outer_optimizer(ranks, outer, shown):
    errors = ranks(2, unlike, outer)
    assert isinstance(errors[0], MismatchError) and all(shown in str(each) for each in errors)
