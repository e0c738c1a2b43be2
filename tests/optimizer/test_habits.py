"""What a script written for DDP does as a matter of course."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hsgd
from hsgd import Level
from tests.helpers import parameter, push, subgroup, warnings_said, wrap

LAYOUTS = {
    "one job": [(0, 1, 2, 3)],
    "two sites": [(0, 1, 2), (3,)],
    "three sites": [(0,), (1, 2), (3,)],
}


def laid_out(_, function, layout, store, *args):
    """Run ``function(join, rank, *args)`` on four workers."""
    groups = {ranks: subgroup(*ranks) for ranks in LAYOUTS[layout]}
    for at, (ranks, group) in enumerate(groups.items()):
        if dist.get_rank() in ranks:
            sites = hsgd.Sites(store, "abc"[at], quorum=len(groups)) if len(groups) > 1 else None

            def join(*given, group=group, sites=sites, **options):
                return contextlib.closing(wrap(group, *given, sites=sites, **options))

            with warnings_said() as said:
                result = function(join, dist.get_rank(), *args)
            return result, said
    return None


@pytest.fixture(params=LAYOUTS)
def four_workers(request, ranks, tmp_path):
    return lambda function, *args: ranks(8, laid_out, function, request.param, tmp_path, *args)[:4]


def moving_averages(join, rank):
    model = nn.ParameterList([parameter(0.0)])
    means = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(e)) for e in (0.9, 0.5)]
    with join(model.parameters(), [Level(5)], model=model) as optimizer:
        for _ in range(13):
            push(optimizer, model[0], 1 + (3, 1, -1, -3)[rank])
            for mean in means:
                mean.update_parameters(model)
        teacher = nn.ParameterList([parameter(float(rank))])
        optimizer.average(teacher)
        optimizer.finish()
    return [each.module[0].item() for each in means], teacher[0].item()


def test_moving_averages_end_as_those_of_the_mean_model(four_workers):
    def of_the_mean(decay):
        return decay**12 + sum((1 - decay) * decay ** (13 - n) * n for n in range(2, 14))

    for (means, teacher), said in four_workers(moving_averages):
        assert means == pytest.approx([of_the_mean(0.9), of_the_mean(0.5)], abs=1e-9)
        assert teacher == pytest.approx(1.5) and not said


def lone_average(group):
    model = nn.Linear(1, 1)
    optimizer, mean = (
        wrap(group, model.parameters(), [Level(2)]),
        group.rank() or AveragedModel(model),
    )
    with warnings_said() as said:
        optimizer.finish()
    return bool(mean) and said


def test_an_average_that_only_one_worker_keeps_is_reported(ranks):
    assert all("on every worker" in said for (said,) in ranks(2, lone_average))


def samples_of(rank):
    return np.random.default_rng(rank).normal(5 + rank, 1 + rank, (4000, 3))


def normalised(join, rank, level, is_given, folder):
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=1.0), nn.Linear(3, 1)).double()
    with join(model.parameters(), [level], model=model if is_given else None) as optimizer:
        for _ in range(5):
            model(torch.from_numpy(samples_of(rank)))
            optimizer.step()
        if folder:
            hsgd.save(folder, model, optimizer)
        optimizer.finish()
    return model[0].running_mean.numpy(), model[0].running_var.numpy()


def assert_of_all_samples(mean, variance):
    pooled = np.concatenate([*map(samples_of, range(4))])
    np.testing.assert_allclose(mean, pooled.mean(0), rtol=1e-9)
    np.testing.assert_allclose(variance, pooled.var(0), rtol=3e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("level", "is_given"),
    [(Level(2), False), (Level(5, compress="int8"), True), (Level(4, overlap_steps=1), True)],
)
def test_batch_norm_ends_with_the_statistics_of_all_data(four_workers, level, is_given):
    for statistics, said in four_workers(normalised, level, is_given, None):
        assert_of_all_samples(*statistics)
        assert not said


def test_a_checkpoints_mean_has_them_too(ranks, tmp_path):
    ranks(8, laid_out, normalised, "one job", None, Level(3), True, tmp_path)
    mean = hsgd.load_mean(tmp_path)
    assert_of_all_samples(mean["0.running_mean"], mean["0.running_var"])


def with_private_norm(group):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    optimizer = wrap(group, model[0].parameters(), [Level(1)])
    model[1].running_mean.fill_(group.rank())
    optimizer.step()
    return model[1].running_mean.item()


def test_a_layer_that_another_optimizer_trains_keeps_its_statistics(ranks):
    assert ranks(2, with_private_norm) == [0, 1]


def closed_after(group, ending, folder):
    model = nn.ParameterList([parameter(0.0)])
    optimizer = wrap(group, model.parameters(), [Level(2)], model=model)
    with warnings_said() as said, contextlib.suppress(KeyError), contextlib.closing(optimizer):
        for _ in range(4 if ending == "a round" else 3):
            push(optimizer, model[0], group.rank())
        getattr(optimizer, ending, int)()
        if ending == "a checkpoint":
            hsgd.save(folder, model, optimizer)
        if ending == "an error":
            raise KeyError
    return ["finish() was not called" in each for each in said]


@pytest.mark.parametrize(
    "ending", ["a step", "a round", "finish", "synchronize", "a checkpoint", "an error"]
)
def test_close_says_if_the_model_is_one_workers(ranks, ending, tmp_path):
    assert ranks(2, closed_after, ending, tmp_path) == [[True] * (ending == "a step")] * 2


@pytest.mark.slow
def test_so_does_the_exit_of_a_script_that_has_dropped_its_optimizer(tmp_path):
    script = """if True:
        import sys, torch, hsgd
        inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        hsgd.HSGD(inner, [hsgd.Level(5)], sites=hsgd.Sites(sys.argv[1], "a", quorum=1)).step()
    """
    command = [sys.executable, "-c", script, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert done.stderr.count("finish() was not called") == 1


class Noise(hsgd.Codec):
    error_feedback = False

    def encode(self, values):
        return [values + torch.randn_like(values)]

    def decode(self, parts, size):
        return parts[0]


@pytest.mark.parametrize(("feedback", "deviation"), [(False, 10), (True, 1)])
def test_a_codec_may_keep_its_noise(feedback, deviation):
    torch.manual_seed(0)
    x, codec = nn.Parameter(torch.zeros(4000)), Noise()
    codec.error_feedback = feedback
    optimizer = hsgd.HSGD(torch.optim.SGD([x]), [Level(1, compress=codec)])
    for _ in range(100):
        optimizer.step()
    assert x.std().item() == pytest.approx(deviation, rel=0.05)


def private(group):
    from opacus import PrivacyEngine

    torch.manual_seed(group.rank())
    model, engine = nn.Linear(2000, 1, bias=False), PrivacyEngine(accountant="rdp")
    nn.init.zeros_(model.weight)
    loader = torch.utils.data.DataLoader(torch.zeros(25, 2000))
    module, inner, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
    )
    optimizer = wrap(group, inner, [Level(5, compress="int8")], model=module)
    for inputs in loader:
        optimizer.zero_grad()
        module(inputs).mean().backward()
        optimizer.step()
    optimizer.finish()
    return model.weight.std().item(), engine.accountant.history[0][2]


def test_the_noise_of_opacus_stays_and_its_steps_are_counted(ranks):
    assert ranks(2, private) == [(pytest.approx((25 / 2) ** 0.5, rel=0.05), 25)] * 2
