import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from hsgd import DivergenceTracker, Level, Simulator, SyncError
from tests.helpers import PAIRS, flat, wrap
from tests.strategies import examples, levels_of, weighted_trees


class Clipped(optim.SGD):
    """Looks element-wise by its base class, but is not."""

    def step(self):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 0.1)
        super().step()


def by_shape(params):
    groups = [{"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0}]
    return optim.AdamW(
        [*groups, {"params": [p for p in params if p.dim() > 1]}], 0.05, weight_decay=1
    )


def hooked(params):
    optimizer = optim.SGD(params, 0.1)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(params, 0.1) and None)
    return optimizer


OPTIMIZERS = {
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "by shape": by_shape,
    "hooked": hooked,
    "subclass": lambda p: Clipped(p, 0.1),
    "Muon": lambda p: optim.Muon([each for each in p if each.dim() == 2], 0.02),
    "LBFGS": lambda p: optim.LBFGS(p, 0.1, max_iter=2),
} | {
    name: lambda p, name=name: getattr(optim, name)(p, lr=0.02)
    for name in [
        "ASGD",
        "Rprop",
        "RMSprop",
        "Adadelta",
        "Adagrad",
        "Adam",
        "Adamax",
        "NAdam",
        "RAdam",
        "Adafactor",
    ]
}


class Odd(nn.Module):
    """Models that vmap would refuse, or would silently get wrong."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.last = kind, 0, torch.zeros(2)
        self.left, self.right = nn.Linear(3, 2), nn.Linear(3, 2)
        self.register_buffer("average", torch.zeros(2))

    def forward(self, x):
        if self.kind == "branching" or (self.kind == "branching later" and len(x) < 6):
            return self.left(x) if x.sum() > 0 else self.right(x)
        if self.kind == "padding":
            return nn.functional.embedding((x[:, 0] > 0).long(), self.left.weight.T, padding_idx=0)
        if self.kind == "checkpointing":
            return checkpoint(self.left, x, use_reentrant=False).tanh()
        if self.kind == "differentiating":
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.left(x).sin().sum(), x, create_graph=True)[0][:, :2]
        y = self.left(x)
        if self.kind == "rebinding":
            self.average = 0.9 * self.average + 0.1 * y.detach().mean(0)
        if self.kind == "remembering":
            y = y + self.last
            self.last = y.detach().mean(0)
        return y + self.average


def with_batch_norm(momentum=0.1):
    layers = [
        nn.Linear(3, 4, bias=False),
        nn.BatchNorm1d(4, momentum=momentum),
        nn.Tanh(),
        nn.Linear(4, 2),
    ]
    layers[-1].bias.requires_grad_(False)
    return nn.Sequential(*layers)


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 2))
    model[2].weight = model[0].weight
    return model


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 2, 3), nn.Flatten())


MODELS = {
    "batch norm": with_batch_norm,
    "cumulative batch norm": lambda: with_batch_norm(None),
    "convolution": convolutional,
    "tied": tied,
} | {
    kind: lambda kind=kind: Odd(kind)
    for kind in (
        "branching",
        "branching later",
        "rebinding",
        "remembering",
        "padding",
        "checkpointing",
        "differentiating",
    )
}
STEPS = 5


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().double()


def batch(step, workers):
    values = torch.from_numpy(
        np.random.default_rng(step).normal(size=(workers, 6 if step < 2 else 5, 5))
    )
    return values[..., :3], values[..., 3:]


def state_of(model):
    return flat(tensor.double() for tensor in model.state_dict().values())


def on_ranks(group, model_name, optimizer_name, levels, weights, warmup):
    model, rank, losses = build(model_name), group.rank(), []
    inner = OPTIMIZERS[optimizer_name](list(model.parameters()))
    optimizer = wrap(group, inner, levels, model=model, weight=weights[rank], warmup_steps=warmup)
    scheduler, tracker = optim.lr_scheduler.StepLR(optimizer, 2, 0.5), DivergenceTracker(optimizer)

    def closure():
        model.zero_grad()
        inputs, targets = batch(optimizer.steps, group.size())
        loss = mse_loss(model(inputs[rank]), targets[rank])
        loss.backward()
        return loss

    for _ in range(STEPS):
        if optimizer_name == "LBFGS":
            losses.append(optimizer.step(closure).item())
        else:
            losses.append(closure().item())
            optimizer.step()
        scheduler.step()
    own, divergence = state_of(model), tracker.measure().levels + tracker.measure_weights().levels
    optimizer.synchronize()
    return losses, own, state_of(model), divergence


def check_against_ranks(ranks, model_name, optimizer_name, levels, weights, warmup=0):
    workers, model = len(weights), build(model_name)
    before = state_of(model)
    make = OPTIMIZERS[optimizer_name]
    sim = Simulator(model, mse_loss, make, levels, workers, weights=weights, warmup_steps=warmup)
    sim.attach_scheduler(lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 2, 0.5))
    losses = torch.stack([sim.step(*batch(step, workers)) for step in range(STEPS)])
    tracker = DivergenceTracker(sim)
    real = ranks(workers, on_ranks, model_name, optimizer_name, levels, weights, warmup)
    close = {"atol": 1e-8, "rtol": 1e-6}
    for worker, (real_losses, own, mean, _) in enumerate(real):
        np.testing.assert_allclose(losses[:, worker], real_losses, **close)
        torch.testing.assert_close(state_of(sim.worker_model(worker)), own, **close)
        torch.testing.assert_close(state_of(sim.mean_model()), mean, **close)
    if optimizer_name not in ("hooked", "subclass"):  # these overwrite the gradients on real ranks
        divergence = tracker.measure().levels + tracker.measure_weights().levels
        np.testing.assert_allclose(divergence, real[0][3], **close)
    assert torch.equal(state_of(model), before) and sim.steps == STEPS
    return sim


@examples(30)
@given(
    weighted_trees(),
    st.sampled_from(list(MODELS)),
    st.sampled_from(["momentum", "Adam", "Adafactor"]),
    st.integers(0, 2),
)
def test_it_matches_real_ranks_on_random_trees(ranks, case, model_name, optimizer_name, warmup):
    check_against_ranks(ranks, model_name, optimizer_name, levels_of(case[0]), case[1], warmup)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_matches_real_ranks(ranks, name):
    check_against_ranks(ranks, "batch norm", name, PAIRS, [1, 2, 3])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_matches_real_ranks_and_is_vectorised_if_it_can_be(ranks, name):
    sim = check_against_ranks(ranks, name, "by shape", PAIRS, [1, 2, 3])
    assert (sim.loop_reason is None) == (name in ("batch norm", "convolution", "tied", "rebinding"))


def sgd(params):
    return optim.SGD(params, 0.1)


class PythonNoise(nn.Module):
    def forward(self, x):
        return x * random.random()


@pytest.mark.parametrize("noise", [nn.Dropout(), PythonNoise()])
def test_randomness_is_independent_between_workers(noise):
    sim = Simulator(nn.Sequential(noise, nn.Linear(50, 1)), mse_loss, sgd, [Level(9)], workers=6)
    assert len(sim.step(torch.ones(6, 4, 50), torch.zeros(6, 4, 1)).unique()) == 6


def test_results_follow_the_seed_and_measuring_changes_nothing():
    model = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)
    ).double()

    def run(seed, measure):
        sim = Simulator(model, mse_loss, sgd, PAIRS, workers=4, seed=seed)
        tracker = DivergenceTracker(sim, automatic=measure)
        for step in range(5):
            sim.step(*batch(step, 4))
            if measure:
                sim.backward(*batch(9, 4))
                sim.mean_model().zero_grad()
        assert len(tracker.history) == 2 * measure
        return state_of(sim.worker_model(3)).tolist()

    state = torch.get_rng_state()
    assert run(1, False) == run(1, True) != run(2, False)
    assert torch.equal(state, torch.get_rng_state())


def test_ten_thousand_workers_with_period_one_are_large_batch_sgd():
    model = nn.Linear(3, 2).double()
    sim = Simulator(model, mse_loss, sgd, [Level(1, group_size=100), Level(1)], workers=10_000)
    inputs, targets = batch(0, 10_000)
    sim.step(inputs, targets)
    mse_loss(model(inputs), targets).backward()
    sgd(model.parameters()).step()
    torch.testing.assert_close(state_of(sim.worker_model(9_999)), state_of(model))
    assert sim.mean_model().weight.untyped_storage().nbytes() == model.weight.nbytes


def test_chunks_of_workers_give_the_same_result(monkeypatch):
    def run():
        sim = Simulator(build("batch norm"), mse_loss, sgd, PAIRS, workers=5)
        return sim.step(*batch(0, 5)), state_of(sim.worker_model(4))

    whole = run()
    monkeypatch.setattr("hsgd.simulator.gradients._CHUNK_ELEMENTS", 1)
    torch.testing.assert_close(run(), whole)


class FlattensByView(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize("flatten", [nn.Flatten(), FlattensByView()])
def test_large_convolutions_run_in_a_loop_with_the_same_result(flatten):
    model = nn.Sequential(nn.Conv2d(16, 16, 5), nn.MaxPool2d(6), flatten, nn.Linear(64, 1)).double()
    sim = Simulator(model, mse_loss, sgd, [Level(1)], workers=2)
    inputs, targets = torch.randn(2, 8, 16, 16, 16).double(), torch.randn(2, 8, 1).double()
    sim.step(inputs, targets)
    mse_loss(model(inputs.flatten(0, 1)), targets.flatten(0, 1)).backward()
    sgd(model.parameters()).step()
    assert "convolutions" in sim.loop_reason
    torch.testing.assert_close(state_of(sim.mean_model()), state_of(model))


def test_bad_batches_are_explained_and_lose_nothing():
    sim = Simulator(build("batch norm"), mse_loss, sgd, PAIRS, workers=4)
    inputs, targets = batch(0, 4)
    sim.step(inputs, targets)
    before = copy.deepcopy(state_of(sim.worker_model(0)))
    with pytest.raises(ValueError, match=r"workers, 4, .*\(3, 6, 3\).*\(4, 6, 2\)"):
        sim.step(inputs[:3], targets)
    with pytest.raises(RuntimeError, match="size"), pytest.warns(UserWarning):
        sim.step(inputs, targets[:, :5])
    assert torch.equal(state_of(sim.worker_model(0)), before)
    assert (sim.steps, sim.loop_reason) == (1, None)
    inputs[2] = torch.nan
    with pytest.raises(SyncError, match="worker 2"):
        sim.step(inputs, targets)
    assert state_of(sim.worker_model(3)).isfinite().all()
