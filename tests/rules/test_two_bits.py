"""The codec of two bits: its bytes, its lack of bias and of state, and its kernels."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from hsgd import Level
from hsgd.rules import kernels
from hsgd.rules.two_bits import TwoBits
from tests.helpers import moves, push, wrap
from tests.reference_options import to_two_bits

PIECE = 2**16
RANDOM = np.random.default_rng(0)
BLOCKS = {
    "Gaussian": RANDOM.normal(size=128),
    "constant": np.ones(128),
    "peaked": np.array([1, *[0.01] * 127]),
    "two of many": np.array([2.0, 1, *[0] * 126]),
    "half pruned": RANDOM.normal(size=128) * (np.arange(128) % 2),
    "short": np.array([2.0, 1]),
    "tiny": 1e-30 * RANDOM.normal(size=128),
    "huge": 1e30 * RANDOM.normal(size=128),
}


@pytest.fixture(params=["kernels", "torch"])
def either_way(request):
    assert kernels.build()
    library = kernels._library if request.param == "kernels" else None
    with mock.patch.object(kernels, "_library", library):
        yield


def coded(values, messages=1):
    """The coder, and the bytes of so many messages that all hold these values."""
    rows, size = torch.tensor(values, dtype=torch.float32).expand(messages, -1), len(values)
    pieces = [slice(at, min(at + PIECE, size)) for at in range(0, size, PIECE)]
    coder = TwoBits(pieces, size, [(message,) for message in range(messages)])
    wire = torch.empty(messages, coder.bytes_for(size), dtype=torch.uint8)
    coder.encode_change(rows, None, wire)
    return coder, wire


def decoded(values, messages=1):
    coder, wire = coded(values, messages)
    return coder.decode(wire, torch.float32).double().numpy()


def test_float32_is_coded_as_numpy_does(either_way):
    values = np.random.default_rng(1).normal(size=2 * PIECE + 200).astype(np.float32).astype(float)
    values[300:1000:3] = values[2000:2400] = 0
    errors = abs(decoded(values)[0] - to_two_bits(values, (0,)))
    # In float32, a value at a threshold may be rounded the other way, which moves its block.
    assert (errors > 1e-5).mean() < 0.003


@pytest.mark.parametrize("name", BLOCKS)
def test_the_error_is_small_and_averages_out_and_spares_zeros(name):
    kernels.build()
    values, messages = BLOCKS[name], 400
    errors = (decoded(values, messages) - values) / np.linalg.norm(values)
    variance = np.square(errors).sum(1).mean()
    assert variance < (0.14 if values.all() else 0.3)
    assert np.square(errors.mean(0)).sum() < 4 * variance / messages
    assert not errors[:, values == 0].any()


def test_all_machines_decode_the_same_bits():
    coder, wire = coded(np.concatenate([BLOCKS["half pruned"], RANDOM.normal(size=5000)]))
    assert kernels.build()
    with mock.patch("hsgd.rules.two_bits._decode"):
        compiled = coder.decode(wire, torch.float32)
    with mock.patch.object(kernels, "_library", None), torch.autocast("cpu"):
        assert torch.equal(coder.decode(wire, torch.float32), compiled)


def pushed_alike(group, rounds):
    x = nn.Parameter(torch.zeros(3 * PIECE))
    optimizer, change = wrap(group, [x], [Level(1, compress="int2")]), moves(0, 0, len(x)).float()
    for _ in range(rounds):
        x.grad = -change
        optimizer.step()
    state = optimizer.state_dict()
    stored = sum(t.numel() for t in torch.utils._pytree.tree_leaves(state) if torch.is_tensor(t))
    variance = (x / rounds - change).square().sum() / change.square().sum()
    return variance.item(), 8 * optimizer.traffic()[0].bytes_sent / rounds / len(x), stored / len(x)


@pytest.mark.parametrize(("workers", "codings"), [(2, 1 / 2), (3, 1 / 3 + 1)])
def test_each_round_and_worker_draws_afresh_and_only_the_anchor_is_kept(ranks, workers, codings):
    for variance, bits, models in ranks(workers, pushed_alike, 8):
        assert variance == pytest.approx(0.13 * codings / 8, rel=0.1)
        assert bits == pytest.approx(2.127 * 2 * (1 - 1 / workers), rel=0.01)
        assert models == pytest.approx(1, abs=0.01)


def from_int4_and_back(group):
    x = nn.Parameter(torch.zeros(300))
    optimizer = wrap(group, [x], [Level(1, compress="int4")])
    for codec in "int2", "int4":
        push(optimizer, x, 1 + group.rank())
        optimizer.set_levels([Level(1, compress=codec)])
    push(optimizer, x, 1 + group.rank())
    return x.detach()


def test_a_run_may_change_between_codecs_with_and_without_a_residual(ranks):
    first, *others = ranks(3, from_int4_and_back)
    assert all(torch.equal(first, other) for other in others)
    assert first.mean() == pytest.approx(6, abs=0.1)


def test_there_is_no_residual_to_leave_in_the_model():
    with pytest.raises(ValueError, match='unlike "int2"'):
        Level(1, compress="int2", residual_in_model=True)
