"""Optimizers that hold the weights themselves, or whose steps pass by ``step()``."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

import hsgd
from hsgd import Level, Simulator
from tests.helpers import flat, nesterov, outcome, parameter, push, subgroup, warnings_said, wrap


class Mastered(optim.Optimizer):
    def __init__(self, params, lr=1.0, key="master", early=False):
        super().__init__(params, {"lr": lr})
        self.key = key
        for each in self.param_groups[0]["params"] if early else ():
            self.state[each][key] = each.detach().float().clone()

    @torch.no_grad()
    def step(self):
        for each in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            master = self.state[each].setdefault(self.key, each.detach().float().clone())
            each.copy_(master.sub_(each.grad.float(), alpha=self.param_groups[0]["lr"]))


def opposed(group, dtype, key):
    x = parameter(0.0, dtype=dtype)
    with warnings_said() as said:
        optimizer = wrap(group, Mastered([x], key=key), [Level(2)])
        for amount in [1 - 2 * group.rank()] * 10 + [0]:
            push(optimizer, x, amount)
    return x.item(), said


@pytest.mark.parametrize(("dtype", "key"), [(torch.bfloat16, "master"), (torch.float32, "copy")])
def test_rounds_are_not_undone_by_a_master_copy(ranks, dtype, key):
    assert ranks(2, opposed, dtype, key) == [(0, [])] * 2


def small_steps(group, level, mastered, directory):
    def build(start):
        model = nn.ParameterList(
            [parameter(start, dtype=torch.bfloat16 if mastered else torch.float32)]
        )
        inner = Mastered(model, 1e-4, early=True) if mastered else optim.SGD(model, 1e-4)
        return model, inner, wrap(group, inner, [level], model=model)

    (model, inner, optimizer), history = build(1.0 + group.rank()), []
    for step in range(11 - 3 * group.rank()):
        push(optimizer, model[0], 1 + 4 * group.rank())
        with optimizer.averaged() if step == 2 else torch.no_grad():
            history.append((inner.state[model[0]]["master"] if mastered else model[0]).item())
        if step == 4:
            hsgd.save(directory, model, optimizer)
            model, inner, optimizer = build(7.0)
            hsgd.load(directory, model, optimizer)
    optimizer.finish()
    final = inner.state[model[0]]["master"] if mastered else model[0]
    assert model[0] == final.to(model[0].dtype)
    return [*history, final.item()]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "level",
    [
        Level(2),
        Level(2, outer_optimizer=nesterov(), average_state_every=1),
        Level(4, compress="int8", overlap_steps=2),
    ],
    ids=["plain", "outer", "overlapped"],
)
def test_a_master_copy_follows_a_float32_run_through_every_move(ranks, level, tmp_path):
    mastered, plain = (ranks(2, small_steps, level, m, tmp_path / str(m)) for m in (True, False))
    for got, wanted in zip(mastered, plain, strict=True):
        assert got == pytest.approx(wanted, abs=3e-7)


def one_never_steps(group):
    x = parameter(0.0, dtype=torch.bfloat16)
    optimizer = wrap(group, Mastered([x]), [Level(2)])
    for _ in range(3 * group.rank()):
        push(optimizer, x, 1)
    optimizer.finish()
    return x.item()


def test_a_worker_with_no_master_copy_yet_takes_part(ranks):
    assert ranks(2, one_never_steps) == [1.5, 1.5]


def test_the_simulators_master_copies_follow():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    sim = Simulator(model, lambda out, _: out.sum(), Mastered, [Level(2)], 2)
    for slope in [1] * 10 + [0]:
        sim.step(torch.tensor([[[slope]], [[-slope]]], dtype=torch.bfloat16))
    assert sim.worker_model(0).weight.item() == 0


class Twinned(optim.Optimizer):
    """Its copy is in no state."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.own = flat(self.param_groups[0]["params"])

    def step(self):
        (each,) = self.param_groups[0]["params"]
        each.data.copy_(self.own.sub_(each.grad, alpha=self.defaults["lr"]))


class Ordinary(optim.SGD):
    def step(self):
        super().step()


class Lookahead(optim.SGD):
    """Its slow weights have a name that hsgd does not know."""

    @torch.no_grad()
    def step(self):
        (each,) = self.param_groups[0]["params"]
        state = self.state[each]
        behind = state.setdefault("behind", each.clone())
        super().step()
        state["count"] = state.get("count", 0) + 1
        if not state["count"] % 7:
            each.copy_(behind.lerp_(each, 0.5))


def towards(group, name, level, store=None, steps=300):
    """The mean of the losses is least at 6, and each worker's own optimum lies 1 or 3 away."""
    from madgrad import MADGRAD
    from schedulefree import AdamWScheduleFree

    kinds = {"madgrad": MADGRAD, "free": AdamWScheduleFree, "twinned": Twinned, "slow": Lookahead}
    x, rank = parameter(5.5), group.rank()
    own = [subgroup(0), subgroup(1)][rank] if store else group
    sites = store and hsgd.Sites(store, "ab"[rank], quorum=2)
    with warnings_said() as said:
        optimizer = wrap(own, kinds.get(name, Ordinary)([x], lr=0.02), [level], sites=sites)
        getattr(optimizer, "train", int)()
        for _ in range(steps):
            x.grad = (3, 1)[rank] * (x.detach() - (5, 9)[rank])
            optimizer.step()
        optimizer.finish()
        getattr(optimizer, "eval", int)()
        optimizer.close()
    return x.item(), said


def with_all_ranks(group, *args):
    """All of the pool's ranks must make the groups."""
    subgroup(0), subgroup(1)
    return towards(subgroup(0, 1), *args) if subgroup(0, 1) and group.rank() < 2 else None


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "level", "across"),
    [
        ("madgrad", Level(5), False),
        ("madgrad", Level(5), True),
        ("madgrad", Level(5, average_state_every=1), False),
        ("madgrad", Level(5, average_state_every=3), False),
        ("madgrad", Level(5, outer_optimizer=nesterov(0.7, 0.5), overlap_steps=2), False),
        ("slow", Level(5), False),
    ],
)
def test_weights_in_an_optimizers_state_follow_the_rounds(ranks, name, level, across, tmp_path):
    first, second = ranks(8, with_all_ranks, name, level, tmp_path if across else None)[:2]
    assert first == second == (pytest.approx(6, abs=0.15), [])


def evaluated(group):
    from schedulefree import SGDScheduleFree

    def run(wrapped):
        x, seen = parameter(0.0), []
        optimizer = SGDScheduleFree([x], lr=0.1)
        optimizer = wrap(group, optimizer, [Level(3)]) if wrapped else optimizer
        optimizer.train()
        for step in range(11):
            x.grad = x.detach() - (2 * group.rank() if wrapped else 1)
            optimizer.step()
            if step == 6:
                with optimizer.averaged() if wrapped else torch.no_grad():
                    optimizer.eval()
                    seen.append(x.item())
                    optimizer.train()
        getattr(optimizer, "finish", int)()
        optimizer.eval()
        return [*seen, x.item()]

    return run(True), run(False)


def test_a_schedule_free_optimizer_evaluates_as_on_the_mean_gradient(ranks):
    for got, wanted in ranks(2, evaluated):
        assert got == pytest.approx(wanted, abs=1e-12)


@pytest.mark.parametrize("name", ["twinned", "ordinary"])
def test_rounds_that_weights_outside_the_state_undo_are_noticed_once(ranks, name):
    for _, said in ranks(2, towards, name, Level(5), None, 40):
        assert ["being undone" in each for each in said] == [True] * (name == "twinned")


class Sharp(optim.Optimizer):
    """Sharpness-aware minimisation, with the interface that its users know."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})
        self.base_optimizer = optim.SGD(self.param_groups, 1.0)

    def first_step(self, zero_grad=False):
        for each in self.param_groups[0]["params"]:
            self.state[each]["old_p"] = each.detach().clone()
            each.data += 100

    def second_step(self, zero_grad=False):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["old_p"]
        self.base_optimizer.step()


def sharp_steps(group, directly):
    inner = Sharp([x := parameter(0.0)])
    optimizer = wrap(group, inner, [Level(5, outer_optimizer=nesterov(0.5, 0.5))])
    with warnings_said() as said:
        for _ in range(10):
            x.grad = torch.full_like(x, -2.0 * group.rank())
            (inner if directly else optimizer).first_step(zero_grad=True)
            (inner if directly else optimizer).second_step()
    return optimizer.steps, x.item(), ["stepped directly" in each for each in said]


def test_sams_halves_count_as_a_step_and_passing_by_the_wrapper_warns(ranks):
    assert ranks(2, sharp_steps, False) == [(10, 3.75 + 4.375, [])] * 2
    assert [(steps, said) for steps, _, said in ranks(2, sharp_steps, True)] == [(0, [True])] * 2


def zero_over_all(group):
    tensors = [parameter(0.0), parameter(0.0)]
    return outcome(lambda: wrap(group, ZeroRedundancyOptimizer(tensors, optim.SGD, group, lr=1)))


def test_zero_over_all_workers_is_refused(ranks):
    assert all("one group" in str(error) for error in ranks(2, zero_over_all))


def zero_inside_sites(_, directory):
    site = [subgroup(at, at + 1) for at in range(0, 8, 2)][dist.get_rank() // 2]

    def run(sharded, restart):
        def build():
            torch.manual_seed(0)
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), process_group=site)
            inner = optim.Adam(model.parameters(), 0.1)
            if sharded:
                inner = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, site, lr=0.1)
            return model, wrap(None, inner, [Level(3)], model=model)

        model, optimizer = build()
        for step in range(7):
            optimizer.zero_grad()
            model(torch.full((2,), 1.0 + dist.get_rank())).square().sum().backward()
            optimizer.step()
            if restart and step == 1:
                optimizer.consolidate_state_dict()
            if restart and step == 3:
                hsgd.save(directory, model, optimizer)
                hsgd.load(directory, *(fresh := build()))
                model, optimizer = fresh
        return flat(model.parameters())

    with warnings_said() as said:
        return run(True, True), run(False, False), said


def test_zero_inside_ddp_groups_trains_and_resumes(ranks, tmp_path):
    for resumed, plain, said in ranks(8, zero_inside_sites, tmp_path):
        assert torch.equal(resumed, plain) and not [e for e in said if "hsgd" in e or "Zero" in e]
