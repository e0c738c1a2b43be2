"""Sizes at which a round changes its ways, and the memory that it takes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from experiments.benchmarks.round_cost import benchmark as round_cost
from hsgd import Level, TransportOptions
from hsgd.engine.fragment import NARROW_RESIDUAL_FROM
from hsgd.replica.chunks import WHOLE_WRITE_BYTES
from tests import reference_options
from tests.helpers import nesterov, wrap

#: A prime number of blocks, repeated.
TILE = 67 * 64


def slope(worker, step):
    return np.random.default_rng([worker, step]).normal(size=TILE).astype(np.float32)


def tiled_run(group, level, size, transport, steps, restart_at=None):
    def build():
        x = nn.Parameter(torch.zeros(size // TILE + 1, TILE))
        return x, wrap(group, [x], [level], weight=1 + 2 * group.rank(), transport=transport)

    x, optimizer = build()
    for step in range(1, steps + 1):
        x.grad = torch.from_numpy(slope(group.rank(), step)).expand_as(x)
        optimizer.step()
        if step == restart_at:
            saved, before = copy.deepcopy(optimizer.state_dict()), x.detach()
            x, optimizer = build()
            x.data.copy_(before)
            optimizer.load_state_dict(saved)
    optimizer.close()
    return torch.stack([x.detach().amin(0), x.detach().amax(0)]).numpy()


def by_numpy(options, period, steps):
    run = reference_options.Run(np.zeros(TILE), [[([0, 1], period)]], [options], [1, 3], [0])
    for step in range(1, steps + 1):
        run.step(step, lambda worker, at, _: slope(worker, at).astype(float), 1.0, 0.0)
    return run.x


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("size", "transport"),
    [
        (5 * 2**20, TransportOptions(bucket_bytes=2**24)),
        (5 * 2**20, TransportOptions(bucket_bytes=2**24, collectives=True)),
        (WHOLE_WRITE_BYTES // 4 + 2**20, None),
    ],
    ids=["messages of 10 MB", "collectives of 10 MB", "a tensor of 71 MB"],
)
@pytest.mark.parametrize("outer", [None, (0.7, 0.9)])
def test_large_messages_and_tensors_arrive_whole(ranks, size, transport, outer):
    level = Level(1, outer_optimizer=outer and nesterov(*outer))
    expected = by_numpy({"outer": outer}, 1, 2)[0]
    for extremes in ranks(2, tiled_run, level, size, transport, 2):
        np.testing.assert_allclose(extremes, [expected] * 2, atol=1e-5)


@pytest.mark.slow
def test_kernels_and_the_narrow_residual_follow_numpy_and_resume_exactly(ranks):
    options = {"compress": "int4", "overlap_steps": 1}
    setting = Level(2, outer_optimizer=nesterov(), **options), NARROW_RESIDUAL_FROM, None, 7
    unbroken, resumed = (ranks(2, tiled_run, *setting, at) for at in (None, 4))
    np.testing.assert_equal(resumed, unbroken)
    for got, expected in zip(
        unbroken, by_numpy(options | {"outer": (0.7, 0.9)}, 2, 7), strict=True
    ):
        assert (got[0] == got[1]).all()
        assert (abs(got[0] - expected) < 1e-4).mean() > 0.98  # rounding flips a few digits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "state"),
    [("plain", 0), ("int4", 2), ("outer Nesterov", 1), ("int4, outer Nesterov and overlap", 3.52)],
)
def test_a_round_takes_its_rules_state_and_a_fixed_working_space(name, state):
    megabytes = 64 * 4e-6 * 2**19
    extra = round_cost.extra_models((64, 2**19), round_cost.CASES[name][0])
    assert -10 < (extra - state) * megabytes < 55
