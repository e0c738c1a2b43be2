"""Finding what a script has not handed over: its model, and its moving averages of that.

Nothing leads from a parameter to its module, so we look among the live objects.
"""

from __future__ import annotations

import gc
import inspect
import re
from collections.abc import Callable, Mapping

from torch import nn
from torch.optim import Optimizer

from hsgd._torch import buffers_of
from hsgd.optimizer.live import instances_of
from hsgd.replica.buffers import BufferRule
from hsgd.replica.several import parameters_of

#: The classes of torch, timm and ema-pytorch. Any other copy may be a worker's own on purpose.
_AVERAGE = re.compile(r"AveragedModel|ModelEmaV\d|EMA")


def owner_of_buffers(
    optimizer: Optimizer, chosen: Mapping[str, BufferRule] | None
) -> tuple[nn.Module | None, Mapping[str, BufferRule] | None]:
    """Find the optimizer's model, if that has saved buffers, and complete the ``chosen`` rules.

    A layer that another optimizer trains keeps its buffers to itself, as FedBN's do.
    """
    places = {id(parameter): at for at, parameter in enumerate(parameters_of(optimizer))}
    owners = _holders(_live_modules(), places)
    children = {id(child) for module in owners for child in module.children()}
    roots = {id(root): root for root in (_unwrapped(e) for e in owners if id(e) not in children)}
    inside = {id(part) for root in roots.values() for part in root.modules() if part is not root}
    ordered = sorted(
        (root for root in roots.values() if id(root) not in inside),
        key=lambda root: min(places.get(id(each), len(places)) for each in root.parameters()),
    )
    model = ordered[0] if len(ordered) == 1 else nn.ModuleList(ordered)

    def is_shared(module: nn.Module) -> bool:
        return all(id(e) in places or not e.requires_grad for e in module.parameters(recurse=False))

    shared = {name: is_saved and is_shared(own) for name, own, _, is_saved in buffers_of(model)}
    if not any(shared.values()) or not isinstance(chosen, Mapping | None):
        return None, chosen
    local: dict[str, BufferRule] = {name: "local" for name, own in shared.items() if not own}
    return model, local | dict(chosen or {})


def moving_averages(optimizer: Optimizer) -> list[nn.Module]:
    """Find the live moving averages of the model that the optimizer trains, or of a part of it."""
    trained = {tuple(each.shape) for each in parameters_of(optimizer)}

    def is_average(kind: type) -> bool:
        return any(_AVERAGE.fullmatch(each.__name__) for each in kind.__mro__)

    def fits(module: nn.Module) -> bool:
        shapes = {tuple(each.shape) for each in module.parameters()}
        return bool(shapes) and (trained <= shapes or shapes <= trained)

    if not any(map(fits, _live_modules(is_average))):
        return []
    gc.collect()  # One from an earlier run may be waiting for that.
    return [*filter(fits, _live_modules(is_average))]


def description_of(average: nn.Module) -> str:
    """Tell one moving average from another by its kind and its decay, alike on all workers."""
    settings = [value for name, value in vars(average).items() if name in ("decay", "beta")]
    for function in filter(inspect.isfunction, vars(average).values()):
        # torch wraps the function that holds the decay.
        held = inspect.getclosurevars(inspect.unwrap(function)).nonlocals.values()
        settings += [function.__name__, *(each for each in held if isinstance(each, float))]
    return f"{type(average).__name__}{settings}{[(*p.shape,) for p in average.parameters()]}"


def _live_modules(is_wanted: Callable[[type], bool] = bool) -> list[nn.Module]:
    return [each for each in instances_of(nn.Module, is_wanted) if "_modules" in vars(each)]


def _holders(modules: list[nn.Module], places: Mapping[int, int]) -> list[nn.Module]:
    return [own for own in modules if any(id(each) in places for each in nn.Module.parameters(own))]


def _unwrapped(module: nn.Module) -> nn.Module:
    """Go inside wrappers such as DDP's, which not every worker need have."""
    while len(children := [*module.children()]) == 1 and not (
        [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    ):
        module = children[0]
    return module
