"""On a slow link, "auto" keeps what a script has put into its model on purpose."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hsgd
from hsgd import Auto, Level, Network
from hsgd.replica.matrices import hidden_matrices
from tests.helpers import flat, nesterov, outcome, subgroup, wrap
from tests.sites.site_jobs import at_once

STEPS, EDITED_AT = 100, 47


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.scale = nn.Embedding(12, 8, padding_idx=0), nn.Parameter(torch.ones(8) / 9)
        self.layers = nn.Sequential(*(nn.Linear(*sizes) for sizes in ((8, 32), (32, 32), (32, 8))))
        self.out = nn.Linear(8, 2)

    def forward(self, words):
        hidden = self.words(words)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.out(hidden).square().mean() + self.out(hidden).mean() + self.scale.sum()


class Clamped(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].clamp_(min=self.least)


@functools.cache
def first_weights():
    torch.manual_seed(0)
    return Tagger().state_dict()


def slow_link(workers):
    return Auto(network=Network.regular([workers], [2e5]), step_seconds=1e-4, longest=24)


def train(join, worker, habit):
    """Return the model, and what was seen after each step."""
    model, seen, random = Tagger(), [], torch.Generator().manual_seed(worker)
    model.load_state_dict(first_weights())
    matrix, bias, mask = model.layers[1].weight, model.layers[1].bias, torch.ones(32, 32)
    kind = Clamped if isinstance(habit, float) else torch.optim.AdamW
    inner = kind(model.parameters(), 0.01, weight_decay=0)
    inner.least, optimizer = habit, join(inner, model)
    for step in range(STEPS + 1):
        if (habit, step) in (("pruned", 0), ("pruned later", EDITED_AT), ("pruned last", STEPS)):
            mask = (first_weights()["layers.1.weight"].abs() > 0.09).float()
            matrix.data.mul_(mask)
            inner.state[matrix].get("exp_avg", mask.clone()).mul_(mask)
        if (habit, step) == ("edited", EDITED_AT):
            nn.init.constant_(bias, 5.0)
        if step == STEPS:
            break
        optimizer.zero_grad()
        model(torch.randint(8, (4,), generator=random)).backward()
        matrix.grad *= mask
        bias.grad *= habit != "edited" or step < 5
        optimizer.step()
        lost = int((matrix[mask == 0] != 0).sum())
        seen.append((lost, model.scale.min().item(), (bias - 5).abs().max().item()))
    optimizer.finish()
    last = optimizer.hierarchy.levels[-1]
    optimizer.close()
    seen.append((int((matrix[mask == 0] != 0).sum()), model.scale.min().item(), 0))
    return model.state_dict(), seen, last


def in_one_job(group, levels, habit):
    return train(lambda inner, model: wrap(group, inner, levels, model=model), group.rank(), habit)


def across_sites(store, count, levels, habit):
    def join(name, inner, model):
        return hsgd.HSGD(inner, levels, model=model, sites=hsgd.Sites(store, name, quorum=count))

    first_weights()
    jobs = (functools.partial(join, name) for name in "abc"[:count])
    return at_once(*(functools.partial(train, e, at, habit) for at, e in enumerate(jobs)))


@pytest.fixture(params=["2 ranks", "3 ranks", "2 sites", "3 sites"])
def automatic(request, ranks, tmp_path, monkeypatch):
    count, kind = request.param.split()

    def run(habit):
        if kind == "ranks":
            found = ranks(int(count), in_one_job, slow_link(int(count)), habit)
        else:
            monkeypatch.setattr(
                "hsgd.sites.joining.survey", lambda _: (int(count), 1e5, 1e-5, None)
            )
            found = across_sites(tmp_path, int(count), Auto(step_seconds=1e-3, longest=24), habit)
            stored = hsgd.Run(tmp_path).model()
            assert all(torch.equal(stored[name], own) for name, own in found[0][0].items())
        for weights, _, last in found:
            assert last.compress == "int2" and last.outer_optimizer and last.overlap_steps
            assert torch.equal(flat(weights.values()), flat(found[0][0].values()))
        return found

    return run


def assert_unused_rows_are_still(weights):
    rows, first = [0, 8, 9, 10, 11], first_weights()["words.weight"]
    assert torch.equal(weights["words.weight"][rows], first[rows])
    assert (weights["words.weight"][1:8] != first[1:8]).all()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("habit", ["pruned", "pruned later", "pruned last"])
def test_pruned_weights_and_unused_rows_stay_as_they_are(automatic, habit):
    for weights, seen, _ in automatic(habit):
        assert not any(lost for lost, *_ in seen)
        assert_unused_rows_are_still(weights)


@pytest.mark.sampled(3)
def test_an_edit_is_neither_doubled_nor_blurred(automatic):
    for weights, seen, _ in automatic("edited"):
        # Adam's momentum still moves the bias a little.
        assert max(apart for *_, apart in seen[EDITED_AT:]) < 0.01
        assert (weights["layers.1.bias"] - 5).abs().max() < 0.01


@pytest.mark.sampled(6)
@pytest.mark.parametrize("least", [0.0, 0.1])
def test_no_round_breaks_the_inner_optimizers_bound(automatic, least):
    for _, seen, _ in automatic(least):
        assert min(lowest for _, lowest, _ in seen) == pytest.approx(least, abs=1e-8)


@pytest.mark.sampled(16)
@pytest.mark.parametrize("codec", [None, "bf16", "int8", "int4", "int2", hsgd.TopK(0.5), "sign"])
@pytest.mark.parametrize(
    "outer", [None, nesterov(0.7, 0.5), "flat"], ids=["mean", "Nesterov", "flat"]
)
def test_what_nobody_changes_stays_under_every_rule(ranks, codec, outer, tmp_path):
    level = Level(10, compress=codec, outer_optimizer=outer, overlap_steps=2, eager=bool(outer))
    found = [ranks(count, in_one_job, [level], "pruned") for count in (2, 4)]
    for weights, seen, _ in *found[0], *found[1], *across_sites(tmp_path, 3, [level], "pruned"):
        assert not any(lost for lost, *_ in seen)
        assert_unused_rows_are_still(weights)


def sharded_and_replicated(_, store):
    """One site shards its model over two ranks, and the other has two workers."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    pairs, alone = [subgroup(0, 1), subgroup(2, 3)], [subgroup(0), subgroup(1)]
    if (rank := dist.get_rank()) >= 4:
        return None
    (model := Tagger()).load_state_dict(first_weights())
    if rank < 2:
        fully_shard(model, mesh=DeviceMesh.from_group(pairs[0], "cpu"))
    group, sites = [*alone, *pairs[1:] * 2][rank], hsgd.Sites(store, "ab"[rank // 2], quorum=2)
    inner = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    with mock.patch("hsgd.sites.joining.survey", lambda _: (2, 1e5, 1e-5, None)):
        optimizer = wrap(
            group, inner, Auto(step_seconds=1e-3, longest=24), model=model, sites=sites
        )
    for step in range(60):
        if step == 30 and rank:  # Only the second shard has the last row.
            getattr(model.words.weight, "to_local", model.words.weight.detach)().data[-1] = 3.0
        optimizer.zero_grad()
        model(torch.tensor([1, 2, 7 - rank])).backward()
        optimizer.step()
    optimizer.finish()
    optimizer.close()
    return optimizer.hierarchy.levels[-1].compress, flat([model.words.weight])[-8:].tolist()


def test_an_edit_in_one_shard_reaches_sites_that_shard_otherwise(ranks, tmp_path):
    assert ranks(8, sharded_and_replicated, tmp_path)[:4] == [("int2", [3.0] * 8)] * 4


def layers(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


@pytest.mark.parametrize(
    ("parts", "hidden"),
    [
        ({"body": (4, 16, 16), "policy": (16, 3), "value": (16, 1)}, ["body.1"]),
        ({"body": (4, 16, 16), "policy_head": (16, 16), "value": (16, 1)}, ["body.1"]),
        ({"body": (4, 16), "policy": (16, 8, 3), "value": (16, 8, 1)}, ["policy.0", "value.0"]),
        ({"actor": (4, 16, 16, 3), "critic": (4, 16, 16, 1)}, ["actor.1", "critic.1"]),
        ({"first": (4, 16), "second": (16, 16), "last": (16, 1)}, ["second.0"]),
    ],
)
def test_no_head_is_taken_for_a_hidden_matrix(parts, hidden):
    model = nn.ModuleDict({name: layers(*widths) for name, widths in parts.items()})
    names = {id(each): name.removesuffix(".weight") for name, each in model.named_parameters()}
    assert [names[id(each)] for each in hidden_matrices(model, [])] == hidden


def test_a_layers_further_matrices_do_not_make_blocks_into_heads():
    blocks = nn.Sequential(layers(16, 32, 16), layers(16, 32, 16))
    for block in blocks:
        block[1].weight_factor = nn.Parameter(torch.ones(5, 2))
    model = nn.Sequential(layers(4, 16), blocks, layers(16, 3))
    assert [*map(id, hidden_matrices(model, []))] == [
        id(each) for each in blocks.parameters() if each.dim() == 2
    ]


def test_heads_are_found_by_their_shapes_without_a_model():
    weights = [torch.ones(shape) for shape in ((16, 4), (16, 16), (3, 16), (1, 16))]
    assert [each.shape for each in hidden_matrices(None, weights)] == [(16, 16)]


def in_columns(_, ddp_first):
    pairs = [subgroup(at, at + 1) for at in (0, 2)]
    columns = [subgroup(at, at + 2) for at in (0, 1)]
    if (rank := dist.get_rank()) >= 4:
        return None
    torch.manual_seed(0)
    model, random = Tagger(), torch.Generator().manual_seed(rank)
    ddp = functools.partial(
        nn.parallel.DistributedDataParallel, model, process_group=pairs[rank // 2]
    )
    wrapped = ddp() if ddp_first else None
    auto = Auto(network=Network.regular([2], [1e6]))
    optimizer = wrap(columns[rank % 2], torch.optim.AdamW(model.parameters()), auto, model=model)
    # The columns time their steps very differently.
    optimizer.autopilot._pace.seconds = lambda: (1e-4, 1.0)[rank % 2]
    wrapped = wrapped or ddp()

    def steps():
        for _ in range(150):
            optimizer.zero_grad()
            wrapped(torch.randint(8, (4,), generator=random)).backward()
            optimizer.step()
        optimizer.finish()

    with contextlib.closing(optimizer):
        return outcome(steps), flat(model.parameters())


def test_the_columns_of_ddp_pairs_choose_alike(ranks):
    found = ranks(8, in_columns, True)[:4]
    assert all(error is None and torch.equal(own, found[0][1]) for error, own in found)


def test_columns_whose_ddp_comes_too_late_are_refused(ranks):
    assert all("before you construct" in str(e) for e, _ in ranks(8, in_columns, False)[:4])
