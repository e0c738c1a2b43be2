"""Keeping torch's learning-rate schedulers at the run's step, when other sites move that on."""

from __future__ import annotations

import copy
import statistics
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from hsgd._torch import take_initial_step
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.optimizer.live import instances_of
from hsgd.replica.several import members_of

#: These compute the rate from their count alone, and so can be set to any step at once.
_CLOSED_FORMS = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)

#: Gives a scheduler's right count, from its steps for each update, once those are known.
Position = Callable[[int | None], int]


class _Followed:
    """One scheduler, and how often the script steps it.

    Attributes:
        calls: for the latest updates, how often it was stepped after each.
        seen: its count at the last update, plus what hsgd has added since.
        guessed: the steps that it was moved by before any of its ``calls`` was known.
        saved: its state when it was found, from which it can be replayed to an earlier step.
        position: if it is pinned, what says where it must stand.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, self.calls = weakref.ref(scheduler), deque[int](maxlen=5)
        self.seen: int | None = None
        self.position: Position | None = None
        self.guessed, self.saved = 0, copy.deepcopy(_counts(scheduler))

    @property
    def cadence(self) -> int:
        """Its steps for each update: 0 if it goes by epochs, and more than 1 under accelerate."""
        return statistics.median_high(self.calls or [1])


class Schedulers(Observer):
    """Finds the schedulers of a site's optimizers, and moves them whenever ``steps`` jumps.

    An optimizer does not know its schedulers, so they are looked for among Python's objects.
    """

    def __init__(self, engine: Engine) -> None:
        self._run, self._followed = weakref.proxy(engine), list[_Followed]()
        self._rates: list[Any] = []
        # The count that the schedulers stand at, or None until they have been put to the run's.
        self._steps: int | None = None
        self._loaded_steps = self._vain_searches = 0
        self._is_fresh = False

    def pin(self, scheduler: LRScheduler, position: Position) -> None:
        """Put a scheduler to ``position`` before each update, for a trainer that knows better."""
        self._followed = [each for each, found in self._live() if found is not scheduler]
        self._followed.append(pinned := _Followed(scheduler))
        pinned.position = position
        self._remember()

    def on_load(self, steps: int) -> None:
        self._steps, self._loaded_steps = None, steps
        self._followed, self._vain_searches = [each for each in self._followed if each.position], 0

    def on_zero_grad(self) -> None:
        if self._steps is None and self._has_a_stranger():
            self._put_to_run()

    def before_update(self) -> None:
        if self._steps is None:
            self._put_to_run()
        moves = {}
        for each, scheduler in self._live():
            if self._is_fresh and each.seen is not None:
                each.calls.append(max(_count(scheduler) - each.seen, 0))
                moves[each], each.guessed = (each.cadence - 1) * each.guessed, 0
            if each.position is not None:
                wanted = each.position(each.cadence if each.calls else None)
                moves[each] = wanted - _count(scheduler)
        self._move(moves)
        self.on_jump()  # The script has stepped its schedulers after a void update too.
        for each, scheduler in self._live():
            each.seen = _count(scheduler)
        self._is_fresh = False

    def on_update(self) -> None:
        self._is_fresh = True
        if self._steps is not None:
            self._steps += 1

    def on_void_update(self) -> None:
        self.on_update()

    def on_jump(self) -> None:
        if self._steps is not None and (jump := self._run.steps - self._steps):
            self._steps += jump
            if self._has_a_stranger():
                self._search()
            for each, _ in self._live():
                each.guessed += 0 if each.calls else jump
            self._move({each: each.cadence * jump for each, _ in self._live() if not each.position})

    def _put_to_run(self) -> None:
        """A scheduler may be new, or loaded with the optimizer, or moved on by the script."""
        self._steps = steps = self._run.steps
        if self._has_a_stranger():
            self._search()
        for each, scheduler in self._live():
            was_loaded = self._loaded_steps and _count(scheduler) not in (0, steps)
            each.guessed = (
                steps - self._loaded_steps if was_loaded else max(steps - _count(scheduler), 0)
            )
        self._move({each: each.guessed for each, _ in self._live() if not each.position})

    def _live(self) -> list[tuple[_Followed, Any]]:
        return [(each, found) for each in self._followed if (found := each.scheduler()) is not None]

    def _has_a_stranger(self) -> bool:
        """Whether a rate has been set by a scheduler that is not followed yet."""
        known = {float(rate) for _, each in self._live() for rate in each.get_last_lr()}
        groups = self._run.inner.param_groups
        return any("initial_lr" in group and float(group["lr"]) not in known for group in groups)

    def _search(self) -> None:
        """A search takes a tenth of a second, so those that find nothing new get ever rarer."""
        self._vain_searches += 1
        if self._vain_searches & (self._vain_searches - 1):
            return
        ours = {id(group) for each in members_of(self._run.inner) for group in each.param_groups}
        found = [
            each
            for each in instances_of(LRScheduler)
            if not isinstance(each, lr_scheduler.ReduceLROnPlateau)
            and isinstance(optimizer := getattr(each, "optimizer", None), Optimizer)
            and any(id(group) in ours for group in optimizer.param_groups)
        ]
        taken = {id(e) for each in found for e in _children(each)} | {
            id(e) for _, e in self._live()
        }
        if new := [each for each in found if id(each) not in taken]:
            self._followed += map(_Followed, new)
            self._remember()
            self._vain_searches = 0

    def _remember(self) -> None:
        for each, scheduler in self._live():
            each.saved = copy.deepcopy(_counts(scheduler))
        self._rates = [float(group["lr"]) for group in self._run.inner.param_groups]

    def _move(self, moves: dict[_Followed, int]) -> None:
        targets = {each: max(_count(e) + moves.get(each, 0), 0) for each, e in self._live()}
        for each, scheduler in self._live():
            if isinstance(scheduler, lr_scheduler.OneCycleLR):  # It raises beyond its end.
                targets[each] = min(targets[each], scheduler.total_steps - 1)
            if each.seen is not None:
                each.seen += targets[each] - _count(scheduler)
        if all(targets[each] == _count(scheduler) for each, scheduler in self._live()):
            return
        replayed = [(each, e) for each, e in self._live() if not isinstance(e, _CLOSED_FORMS)]
        if any(targets[each] < _count(scheduler) for each, scheduler in replayed):
            self._rewind()
        if any(targets[each] < _count(scheduler) for each, scheduler in replayed):
            self._start_over()  # They were loaded from a checkpoint, and the run was rewound.
        with warnings.catch_warnings():  # torch warns of a scheduler that steps before an update.
            warnings.simplefilter("ignore", UserWarning)
            for each, scheduler in self._live():
                if isinstance(scheduler, _CLOSED_FORMS) and targets[each] != _count(scheduler):
                    scheduler.last_epoch = targets[each] - 1
                    scheduler.step()
            # They step in turn, as in the script, since each goes on from the other's rate.
            for _ in range(max((targets[each] - _count(e) for each, e in replayed), default=0)):
                for each, scheduler in replayed:
                    if _count(scheduler) < targets[each]:
                        scheduler.step()

    def _rewind(self) -> None:
        for each, scheduler in self._live():
            for part, counts in zip([scheduler, *_children(scheduler)], each.saved, strict=True):
                vars(part).update(copy.deepcopy(counts))
        for group, rate in zip(self._run.inner.param_groups, self._rates, strict=False):
            _set_rate(group, rate)

    def _start_over(self) -> None:
        for group in self._run.inner.param_groups:
            _set_rate(group, float(group.get("initial_lr", group["lr"])))
        for _, scheduler in self._live():
            for part in (scheduler, *_children(scheduler)):
                if hasattr(part, "last_epoch"):
                    part.last_epoch = -1
                if isinstance(part, lr_scheduler.CosineAnnealingWarmRestarts):
                    part.T_cur, part.T_i = -1, part.T_0
            _take_first_step(scheduler)
        self._remember()


def _take_first_step(scheduler: Any) -> None:
    """Do what constructing it has done. In a sequence, only the first scheduler begins."""
    if not (children := getattr(scheduler, "_schedulers", ())):
        take_initial_step(scheduler)
    elif isinstance(scheduler, lr_scheduler.SequentialLR):
        scheduler.last_epoch = 0
        _take_first_step(children[0])
    else:
        for child in children:
            _take_first_step(child)


def _set_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _children(scheduler: LRScheduler) -> list[LRScheduler]:
    """List the schedulers inside a sequential or chained one, at any depth."""
    return [e for each in getattr(scheduler, "_schedulers", ()) for e in (each, *_children(each))]


def _count(scheduler: LRScheduler) -> int:
    """A chained scheduler has no count of its own."""
    return next(
        e.last_epoch for e in (scheduler, *_children(scheduler)) if hasattr(e, "last_epoch")
    )


def _counts(scheduler: LRScheduler) -> list[dict[str, Any]]:
    """Pick what stepping changes in a scheduler and its children: numbers, and the last rates."""
    return [
        {k: v for k, v in vars(each).items() if isinstance(v, int | float) or k == "_last_lr"}
        for each in (scheduler, *_children(scheduler))
    ]
