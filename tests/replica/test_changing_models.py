"""Models that change after wrapping, with options on."""

import functools
import warnings

import pytest
import torch
from torch import nn, optim

import hsgd
from hsgd import Level
from tests.helpers import flat, nesterov, parameter, push, wrap

MEAN = functools.partial(optim.SGD, lr=1.0)
#: None of them changes the mean.
LEVELS = [
    Level(2, outer_optimizer=MEAN, correct_drift=True),
    Level(2, compress="bf16", overlap_steps=1),
]


def resized(group, level, before, directory):
    x, y = parameter(0.0), parameter(0.0)
    model = nn.ParameterList([x, y])
    optimizer = wrap(group, model, [level], model=model)
    for step in range(8):
        if step == before:  # as resize_token_embeddings does, with rows that differ by worker
            x.data = torch.cat([x.data, torch.full((99,), 4.0 * group.rank())])
            hsgd.save(directory, model, optimizer)
            hsgd.load(directory, model, optimizer)
        y.grad = -torch.ones_like(y)
        push(optimizer, x, 2 * group.rank())
    optimizer.finish()
    return x[0].item(), x[-1].item(), y.item()


@pytest.mark.parametrize("before", [0, 2, 3])
@pytest.mark.parametrize("level", LEVELS)
def test_a_resized_parameter_loses_no_step(ranks, level, before, tmp_path):
    expected = pytest.approx((8, 2 + 8 - before, 8))
    assert ranks(2, resized, level, before, tmp_path) == [expected] * 2


def widened(group, level, dtype, before):
    model = nn.ParameterList([parameter(1.0, dtype=torch.bfloat16)])
    optimizer = wrap(group, model, [level], model=model)
    for _ in range(before):
        optimizer.step()
    model.to(dtype)
    for _ in range(10):
        push(optimizer, model[0], -0.001)
    optimizer.finish()
    return model[0].item()


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("before", [0, 3])
def test_a_wider_dtype_keeps_its_small_steps(ranks, dtype, error, before):
    assert ranks(2, widened, LEVELS[0], dtype, before) == [pytest.approx(0.99, abs=error)] * 2


def appended(group, level, directory):
    def build(first):
        tensors = [parameter(0.0), *first, parameter(10.0)]
        return tensors, wrap(group, [{"params": tensors[:-1]}, {"params": tensors[-1:]}], [level])

    tensors, optimizer = build([])
    for step in range(9):
        if step == 2:
            tensors.insert(1, parameter(20.0))
            optimizer.param_groups[0]["params"].append(tensors[1])
        if step == 4:
            hsgd.save(directory, nn.Module(), optimizer)
            tensors, optimizer = build([parameter(-1.0)])
            hsgd.load(directory, nn.Module(), optimizer)
        push(optimizer, tensors[0], 2 * group.rank() * (step < 2))
    return flat(tensors).tolist()


@pytest.mark.parametrize("options", [{}, {"compress": "bf16", "overlap_steps": 1}])
def test_a_parameter_put_into_an_earlier_group_has_its_own_anchor(ranks, options, tmp_path):
    level = Level(2, outer_optimizer=nesterov(0.5, 0.5), **options)
    assert ranks(2, appended, level, tmp_path) == [[1.5 + 0.25 + 0.125 + 0.0625, 20, 10]] * 2


def quantisation_aware(group, directory):
    from torch.ao import quantization

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        return model, wrap(
            group, model.parameters(), [Level(2, compress="int8")], 0.01, model=model
        )

    def train(model, optimizer, until):
        for step in range(optimizer.steps, until):
            optimizer.zero_grad()
            model(torch.full((2, 3), 1.0 + step + group.rank())).square().sum().backward()
            optimizer.step()
        return flat(model.state_dict().values())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first, second = build(), build()
    train(*first, 3)
    hsgd.save(directory, *first)
    hsgd.load(directory, *second)
    return train(*first, 6), train(*second, 6)


def test_a_quantisation_aware_model_resumes(ranks, tmp_path):
    (first, resumed), (second, _) = ranks(2, quantisation_aware, tmp_path)
    assert torch.equal(first, resumed) and torch.equal(first, second)
