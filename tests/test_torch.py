"""Each private name of torch's that hsgd leans on still does what it is used for."""

import contextlib
import importlib.util
import re
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from hsgd import _torch
from tests.commands import ROOT


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"\btorch(\.[a-z]\w*)*\._[a-zA-Z]")
    sources = (each for each in (ROOT / "hsgd").rglob("*.py") if each.name != "_torch.py")
    assert [each.name for each in sources if private.search(each.read_text())] == []


def test_an_initial_step_keeps_the_rate():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1.0), 0.5)
    scheduler.last_epoch = -1
    _torch.take_initial_step(scheduler)
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (0, [1.0])


def test_trees():
    leaves, shape = _torch.tree_flatten(tree := {"a": (1, [2.0])})
    assert leaves == _torch.tree_leaves(tree) == [1, 2]
    assert _torch.tree_unflatten(leaves, shape) == tree
    assert _torch.tree_map(str, tree) == {"a": ("1", ["2.0"])}
    assert _torch.tree_map_only(int, str, tree) == {"a": ("1", [2.0])}


def test_dispatch_modes_see_operators():
    seen = []

    class Watching(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(_torch.packet_of(func))
            return func(*args, **kwargs or {})

    query = torch.ones(1, 1, 2, 8, requires_grad=True)
    with Watching() as mode:
        assert _torch.current_dispatch_mode() is mode
        nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    assert _torch.current_dispatch_mode() is None and _torch.packet_of(len) is None
    assert set(_torch.cpu_attention_twins()) <= set(seen)


def test_the_backward_pass_is_noticed():
    seen, value = [_torch.in_backward()], torch.ones((), requires_grad=True)
    value.register_hook(lambda _: seen.append(_torch.in_backward()))
    value.sin().backward()
    assert seen == [False, True]


def test_profiling_is_noticed_and_can_be_suspended():
    with torch.autograd.profiler.profile() as profile:
        assert _torch.is_profiling()
        with _torch.unprofiled():
            torch.ones(1).sin()
        torch.ones(1).cos()
    names = {each.name for each in profile.function_events}
    assert not _torch.is_profiling() and names & {"aten::sin", "aten::cos"} == {"aten::cos"}


def test_writes_copy_and_count():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.bfloat16)]
    before = _torch.version_of(targets[0])
    _torch.copy_each(targets, [torch.ones(2), torch.full((1,), 2.0)])
    assert torch.cat(targets).tolist() == [1, 1, 2]
    targets[0].add_(1)
    assert _torch.version_of(targets[0]) > before


def test_modules():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.ConvTranspose2d(1, 1, 1, bias=False))
    model.register_buffer("passing", torch.ones(1), persistent=False)
    kept = model.state_dict().keys() - dict(model.named_parameters())
    assert {name for name, *_, saved in _torch.buffers_of(model) if saved} == kept
    assert [isinstance(each, _torch.Convolution) for each in model] == [False, True]
    assert _torch.is_compiled_wrapper(torch.compile(model, backend="eager"))
    assert not _torch.is_compiled_wrapper(model)
    assert importlib.util.find_spec(_torch.SLOW_IMPORT)


def test_spectral_norms_of_both_kinds_are_found():
    kinds = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    model = nn.Sequential(*(kind(nn.Linear(3, 2)) for kind in kinds))
    found = _torch.spectral_norms(model)
    assert [[tuple(t.shape) for t in each[:3]] for each in found.values()] == [
        [(2, 3), (2,), (3,)]
    ] * 2
    assert {name for names in found for name in names} <= model.state_dict().keys()


def test_optimizers():
    optimizer = torch.optim.SGD([x := nn.Parameter(torch.ones(1))])
    optimizer.register_state_dict_post_hook(print)
    assert list(_torch.hooks_of(optimizer, "state_dict", "post").values()) == [print]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    _torch.note_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    scaler, found = torch.GradScaler("cpu"), []
    setattr(optimizer, _torch.UNSCALES_ITSELF, True)
    optimizer.step = lambda: found.append(bool(optimizer.found_inf))
    scaler.scale(x * torch.inf).backward()
    scaler.step(optimizer)
    assert found == [True]


def on_two_ranks(group):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    store = dist.PrefixStore("private names", group.get_group_store())
    backend = _torch.new_backend("gloo", store, group.rank(), 2, timedelta(seconds=60))
    backend.allreduce([own := torch.ones(1)]).wait()
    spread = DTensor.from_local(own, DeviceMesh.from_group(group, "cpu"), [Shard(0)])
    shared = _torch.local_tensor(spread).data_ptr() == own.data_ptr()
    return own.item(), shared, _torch.backends_of(group)["cpu"]


def test_back_ends_and_shards(ranks):
    assert ranks(2, on_two_ranks) == [(2, True, "gloo")] * 2


def test_writes_to_a_tensor_are_counted():
    before = _torch.writes_to(x := torch.zeros(1))
    assert _torch.writes_to(x) == before < _torch.writes_to(x.add_(1))


def test_a_loader_starts_its_workers_inside_a_context(monkeypatch):
    kind, seen = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, []
    monkeypatch.setattr(kind, "__init__", lambda iterator, loader: seen.append("started"))
    monkeypatch.delattr(kind, "__del__")
    _torch.around_starting_workers(lambda loader: contextlib.nullcontext(seen.append(loader)))
    iter(loader := torch.utils.data.DataLoader([1], num_workers=1))
    assert seen == [loader, "started"]


def test_one_norms_are_taken_wide():
    narrow = torch.full((4097,), -1.0, dtype=torch.bfloat16)
    assert [each.item() for each in _torch.one_norms([narrow, torch.ones(0)])] == [4097, 0]
