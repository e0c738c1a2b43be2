"""The flat spectrum keeps its precision whatever torch's settings, and outlives a failed solver."""

import math

import pytest
import torch

from hsgd.rules.spectrum import FLOOR, flatten_


def matrix():
    return torch.randn(12, 40, generator=torch.Generator().manual_seed(0))


def flattened(values):
    flatten_(values)
    return values


@pytest.fixture
def solved_in(monkeypatch):
    """The dtypes in which ``eigh`` is called."""
    eigh, dtypes = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: dtypes.append(gram.dtype) or eigh(gram))
    return dtypes


def test_by_default_it_is_plain_float32_to_the_bit():
    """Stored runs go on bit for bit only while this holds."""
    scale = matrix().abs().amax()
    unit = matrix() / scale
    squares, vectors = torch.linalg.eigh(unit @ unit.T)
    flat = (vectors * (squares + FLOOR**2 * squares[-1]).rsqrt()) @ vectors.T @ unit
    flat *= scale * ((flat * unit).sum() / flat.square().sum())
    assert torch.equal(flattened(matrix()), flat)


@pytest.mark.parametrize(
    ("backend", "precision", "dtype"),
    [
        ("mkldnn", "bf16", torch.float64),
        ("mkldnn", "tf32", torch.float64),
        ("mkldnn", "ieee", torch.float32),
        ("cuda", "tf32", torch.float32),
    ],
)
def test_a_cpu_that_may_round_products_works_in_float64(backend, precision, dtype, solved_in):
    settings = getattr(torch.backends, backend).matmul
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        flatten_(matrix())
        assert solved_in == [dtype] and settings.fp32_precision == precision
    finally:
        settings.fp32_precision = before


def no_convergence(squares, vectors):
    raise torch.linalg.LinAlgError("the algorithm failed to converge")


@pytest.mark.parametrize(
    "failure",
    [
        no_convergence,
        lambda squares, vectors: (squares, vectors * math.nan),
        lambda squares, vectors: (squares + math.inf, vectors),
    ],
    ids=["an error", "NaN in the vectors", "infinite values"],
)
def test_a_solver_that_fails_is_tried_again_in_float64(failure, monkeypatch):
    expected, eigh, failing = flattened(matrix()), torch.linalg.eigh, {torch.float32}

    def fragile(gram):
        return failure(*eigh(gram)) if gram.dtype in failing else eigh(gram)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    torch.testing.assert_close(flattened(matrix()), expected)

    failing.add(torch.float64)
    values = matrix()
    with pytest.raises(RuntimeError, match=r"converge|not finite"):
        flatten_(values)
    assert torch.equal(values, matrix())


def test_a_change_of_low_rank_can_keep_its_norm():
    u, _, v = torch.linalg.svd(matrix().double(), full_matrices=False)
    values = torch.tensor([9.0, *[1.0] * 11], dtype=torch.float64)
    flatten_(flat := u * values @ v, keep_norm=True)
    assert flat.norm() == pytest.approx(values.norm())
    torch.testing.assert_close(flat, values.square().mean().sqrt() * u @ v, rtol=0, atol=1e-3)
