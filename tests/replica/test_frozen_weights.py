"""Frozen weights do not travel, move or get saved again and again."""

import shutil

import pytest
import torch
from torch import nn, optim

import hsgd
from hsgd import CheckpointError, Level, Simulator, TransportOptions
from tests.helpers import flat, nesterov, outcome, parameter, push, warnings_said, wrap

OUTER = {"outer_optimizer": nesterov(0.5, 0.5)}
LEVELS = {
    "plain": [Level(2)],
    "outer": [Level(2, **OUTER)],
    "coupled": [Level(2, outer_optimizer=optim.Adafactor)],
    "coded": [Level(2, compress="int4", correct_drift=True, **OUTER)],
    "overlapped": [Level(2, compress="int8", overlap_steps=1, **OUTER)],
}


class Adapted(nn.Module):
    def __init__(self, seed=0, kind=None):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 2, bias=False), nn.Linear(2, 512, bias=False)
        weight = self.base.weight.data
        if kind == "int8":
            from torchao.quantization import Int8WeightOnlyConfig, quantize_

            quantize_(self.base, Int8WeightOnlyConfig())
        elif kind == "nf4":
            from torchao.quantization import to_nf4

            self.base.weight = nn.Parameter(to_nf4(weight), requires_grad=False)
        elif kind == "float8":
            self.base.weight = nn.Parameter(weight.to(torch.float8_e4m3fn), requires_grad=False)
            self.register_buffer("table", weight[:300].to(torch.float8_e5m2))
        self.kind = kind

    def forward(self, x):
        if self.kind == "nf4":
            frozen = x @ self.base.weight.get_original_weight().T
        elif self.kind == "float8":
            frozen = x @ self.base.weight.float().T + self.table[0].float()
        else:
            frozen = self.base(x)
        return (frozen + self.up(self.down(x))).square().mean()


def start(group, name, seed=0, kind=None):
    model = Adapted(seed, kind)
    return model, wrap(group, optim.AdamW(model.parameters()), LEVELS[name], model=model)


def train(model, optimizer, until):
    for step in range(optimizer.steps, until):
        optimizer.zero_grad()
        model(torch.full((1, 512), 1.0 + step + optimizer.worker)).backward()
        optimizer.step()
    return model(torch.ones(1, 512)).item()


def bytes_in(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


def adapter_run(group, name, directory):
    model, optimizer = start(group, name)
    at_construction = sum(optimizer._ranks._bytes_sent.values())
    sizes = []
    for until in (3, 5, 7):
        train(model, optimizer, until)
        hsgd.save(directory, model, optimizer, keep=None, background=until == 5).wait()
        sizes.append(bytes_in(directory))
        torch.distributed.barrier(group)
    unbroken = train(model, optimizer, 10)
    resumed = start(group, name, seed=1)
    hsgd.load(directory, *resumed)
    assert train(*resumed, 10) == unbroken
    optimizer.finish()
    return at_construction, optimizer.traffic()[0].bytes_sent, sizes


@pytest.mark.parametrize("name", ["plain", "overlapped"])
def test_a_base_is_neither_sent_nor_saved_twice(ranks, name, tmp_path):
    adapter, base = 4 * 2048, 4 * 512 * 513
    for at_construction, sent, sizes in ranks(2, adapter_run, name, tmp_path):
        assert at_construction < adapter and sent < 7 * adapter
        assert base < sizes[0] < 1.2 * base and sizes[2] - sizes[1] < 2 * 10 * adapter
    assert torch.equal(hsgd.load_mean(tmp_path)["base.weight"], Adapted().base.weight)


def quantised_run(group, kind, directory):
    model, optimizer = start(group, "outer", group.rank(), kind)
    assert model(torch.ones(1, 512)) == Adapted(0, kind)(torch.ones(1, 512))
    train(model, optimizer, 3)
    hsgd.save(directory, model, optimizer)
    resumed = start(group, "outer", 5, kind)
    hsgd.load(directory, *resumed)
    assert train(*resumed, 6) == train(model, optimizer, 6)
    with warnings_said() as said:
        optimizer.finish()
    return optimizer.traffic()[0].bytes_sent, said


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["int8", "nf4", "float8"])
def test_a_quantised_base_is_copied_once_and_resumes(ranks, kind, tmp_path):
    assert all(sent < 50_000 and not said for sent, said in ranks(2, quantised_run, kind, tmp_path))
    with warnings_said() as said:
        assert "up.weight" in hsgd.load_mean(tmp_path)
    assert len(said) == (kind != "float8")


def own_disks(group, directory):
    own, (model, optimizer) = directory / str(group.rank()), start(group, "plain")
    for _ in range(3):
        model.base.bias.data += 1  # as an EMA copy would
        hsgd.save(own, model, optimizer, keep=1)
    files = list((own / "frozen").iterdir())
    shutil.rmtree(own / "frozen")
    hsgd.load(own, *(same_base := start(group, "plain")))
    assert torch.equal(same_base[0].base.bias, model.base.bias)
    return len(files), outcome(lambda: hsgd.load(own, *start(group, "plain", seed=1)))


def test_each_disk_keeps_one_base_which_a_model_that_has_it_does_not_need(ranks, tmp_path):
    for files, error in ranks(2, own_disks, tmp_path):
        assert files == 1 and isinstance(error, CheckpointError) and "missing" in str(error)


def freeze_and_thaw(group, name, frozen_from, size):
    x, y, history = parameter(*[0.0] * size), parameter(0.0), []
    optimizer = wrap(group, [x, y], LEVELS[name], transport=TransportOptions(bucket_bytes=2**14))
    for step in range(1, 23):
        x.requires_grad_(not frozen_from <= step <= 20).grad = None
        if x.requires_grad:
            x.grad = torch.full_like(x, 1.0 + group.rank())
        push(optimizer, y, group.rank())
        history.append((x[-1].item(), y.item(), optimizer.traffic()[0].bytes_sent))
    return history


@pytest.mark.parametrize("frozen_from", [5, 6], ids=["at a round", "in mid-period"])
@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.sampled(8)
def test_a_weight_frozen_in_mid_run_stays_stops_travelling_and_thaws(ranks, name, frozen_from):
    first, second, third = ranks(3, freeze_and_thaw, name, frozen_from, 50_000)
    still = [each[0] for history in (first, second, third) for each in history[7:20]]
    assert still == pytest.approx([still[0]] * len(still), abs=1e-12)
    if name != "overlapped":
        mean = sum(each[frozen_from - 2][0] for each in (first, second, third)) / 3
        assert still[0] == pytest.approx(mean, abs=0.02 * (name == "coded") + 1e-12)
        assert first[-1][0] == second[-1][0] < still[0]
    if name != "coupled":
        assert first[19][2] - first[11][2] < 0.3 * first[4][2]
        never_frozen = ranks(3, freeze_and_thaw, name, 99, 50_000)[0]
        assert [each[1] for each in first] == pytest.approx([each[1] for each in never_frozen])


def thawing(group, levels, thaws_at, batches):
    tensors = [parameter(0.0), *(parameter(0.0).requires_grad_(False) for _ in range(2))]
    optimizer = wrap(group, tensors, levels)
    for step in range(1, batches[group.rank()] + 1):
        for tensor, at in zip(tensors, (0, *thaws_at[group.rank()]), strict=True):
            tensor.grad = -torch.ones_like(tensor.requires_grad_()) if step >= at else None
        optimizer.step()
    with warnings_said() as said:
        optimizer.finish()
    return flat(tensors).tolist(), said


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("thaws_at", "batches"),
    [
        ([(3, 5)] * 4, [8] * 4),
        ([(3, 5)] * 4, [1, 8, 4, 8]),
        ([(3, 99), (4, 99), (6, 99), (99, 99)], [8] * 4),
        ([(3, 99), (99, 3), (5, 2), (99, 99)], [8] * 4),
    ],
    ids=["together", "some out of data", "at different steps", "different ones"],
)
@pytest.mark.parametrize("options", [{}, {"compress": "bf16"}, {"overlap_steps": 1}])
def test_thawing_loses_no_step(ranks, options, thaws_at, batches):
    levels = [Level(2, group_size=2, **options), Level(4, **options)]
    pairs = list(zip(thaws_at, batches, strict=True))
    means = [sum(max(n + 1 - (1, *at)[k], 0) for at, n in pairs) / 4 for k in range(3)]
    for values, said in ranks(4, thawing, levels, thaws_at, batches):
        assert values == pytest.approx(means) and not said


def test_a_thawed_weight_takes_its_first_outer_step(ranks):
    (values, _), _ = ranks(2, thawing, LEVELS["outer"], [(3, 99)] * 2, [4, 4])
    assert values == [3.25, 1.5, 0]


def test_an_outer_weight_decay_leaves_the_simulators_frozen_weights_alone():
    level = Level(1, outer_optimizer=lambda p: optim.SGD(p, 1.0, weight_decay=0.5))
    sim = Simulator(Adapted(), lambda loss, _: loss, optim.SGD, [level], 2)
    sim.step(torch.ones(2, 1, 512))
    assert torch.equal(sim.mean_model().base.weight, Adapted().base.weight)
