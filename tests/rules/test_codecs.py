"""The codecs' compiled kernels, their plain fallback, and the narrow residual."""

from unittest import mock

import numpy as np
import pytest
import torch

from hsgd.rules import kernels
from hsgd.rules.codecs import CODECS, Integers
from hsgd.rules.residual import Residual
from hsgd.rules.storage import Storage
from tests.reference_options import quantise

SIZE = 64 * 200


def spread_out(seed):
    """Blocks of every magnitude, some of them zero or subnormal."""
    random = torch.Generator().manual_seed(seed)
    scales = torch.logspace(-44, 37, SIZE // 64).repeat_interleave(64)
    return (torch.randn(SIZE, generator=random) * scales * (torch.arange(SIZE) >= 64)).unsqueeze(0)


def round_trip(codec):
    residual, wires = spread_out(0), torch.empty(3, 1, codec.bytes_for(SIZE), dtype=torch.uint8)
    for wire, operands in zip(wires, ([1, 2], [3], []), strict=True):
        codec.encode(residual, wire, *map(spread_out, operands))
    two = codec.total(list(wires[:2]), [0.3, 0.7], spread_out(4), onto=True)
    return residual, wires, two, codec.total([wires[2]], [-1.0], spread_out(5))


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_kernels_give_the_bits_of_torchs_operators(bits):
    assert kernels.build()
    with mock.patch.object(Integers, "encode_blocks"), mock.patch.object(Integers, "decode_blocks"):
        compiled = round_trip(Integers(bits))
    with mock.patch.object(kernels, "_library", None):
        torch.testing.assert_close(compiled, round_trip(Integers(bits)), atol=0, rtol=0)


@pytest.mark.parametrize("name", CODECS)
def test_float32_is_coded_as_numpy_does(name):
    kernels.build()
    codec, values = CODECS[name], torch.randn(1, SIZE, generator=torch.Generator().manual_seed(0))
    residual = values.clone()
    wire = codec.encode(residual, torch.empty(1, codec.bytes_for(SIZE), dtype=torch.uint8))
    decoded = codec.decode(wire, torch.float32)
    np.testing.assert_allclose(decoded[0], quantise(values[0].double().numpy(), name), atol=1e-6)
    torch.testing.assert_close(decoded + residual, values)


def test_with_no_compiler_the_fallback_is_used_and_logged(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with caplog.at_level("INFO", "hsgd"):
        assert not kernels.build.__wrapped__()
    assert "torch's operators" in caplog.text


def test_a_narrow_residual_is_close_and_converts_both_ways():
    storage, whole = Storage("host", torch.device("cpu")), slice(0, SIZE)
    narrow, wide, again = (Residual(1, SIZE, torch.float32, storage, n) for n in (1, 0, 1))
    values = torch.randn(1, SIZE, generator=torch.Generator().manual_seed(0))
    narrow.write(whole, values.clone())
    wide.load(narrow.stored)
    again.load(wide.stored)
    assert narrow.stored.nbytes < 0.52 * wide.stored.nbytes
    for each in (narrow, wide, again):
        torch.testing.assert_close(each.read(whole), values, atol=5 * 2**-15, rtol=0)
