"""All the ranks that share a checkpoint: every worker, and every shard of each."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hsgd.checkpoint.frozen import FrozenStore
from hsgd.checkpoint.tree import Packer, unpack
from hsgd.claims import Claim
from hsgd.comm.control_group import ControlGroup
from hsgd.comm.handshake import on_all
from hsgd.engine.observers import CheckpointedRun
from hsgd.errors import CheckpointError

T = TypeVar("T")

_teams: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


def team_of(optimizer: Any) -> Team:
    """Collective the first time. Waits for a save that is still running."""
    if optimizer not in _teams:
        _teams[optimizer] = Team(optimizer.run)
        optimizer.on_close(_teams[optimizer].close)
    _teams[optimizer].rest()
    return _teams[optimizer]


class Team:
    """It has connections of its own, so that a save can run in the background.

    Attributes:
        run_id: what marks this run's checkpoints. It is drawn at the first save, or taken from a
            checkpoint that is loaded.
        claim: this is held on the folder that it last saved to.
        running: a function that waits for the last save.
    """

    def __init__(self, run: CheckpointedRun) -> None:
        groups = run.replicas.shard_groups()
        self.worker, self.shard = run.local_workers[0], [group.rank() for group in groups]
        self.name = f"worker {self.worker}" + (f", shard {self.shard}" if groups else "")
        self._workers = run.hierarchy.workers
        self.frozen = FrozenStore()
        self.run_id: str | None = None
        self.claim: Claim | None = None
        self.has_warned = False
        self.running: Callable[[], object] | None = None
        connections = run.connect(f"the first save or load, at step {run.steps},")
        self._control = ControlGroup(connections, [self.worker, *self.shard])
        self.gather = self._control.gather

    def together(self, job: Callable[[], T], what: str, step: int) -> list[T]:
        """Every rank's result of ``job``. If it fails on one, it fails on all."""

        def gather(report: dict[str, Any]) -> list[Any]:
            named = {"error": f"{self.name}: {report['error']}"} if "error" in report else report
            return self.gather(named, what, step)

        def failure(_: int, reason: str) -> CheckpointError:
            return CheckpointError(f"{what} at step {step} failed on {reason}")

        return on_all(job, gather, failure)[1]

    def from_first_worker(self, make: Callable[[], Any], what: str, step: int) -> Any:
        """What ``make`` returns there, which may be any state that a checkpoint can hold."""
        packer, made = Packer(copies=False), []

        def described() -> Any:
            if self.worker == 0:
                made.append(make())
                tree = packer.pack(made[0], "")
                forms = {k: [str(v.dtype), v.shape] for k, v in packer.tensors.items()}
                return None if any(self.shard) else [tree, forms]
            return None

        tree, forms = self.together(described, what, step)[0]
        tensors = packer.tensors
        if not made:
            for name, (dtype_name, shape) in forms.items():
                dtype = getattr(torch, dtype_name.removeprefix("torch."))
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if self._workers > 1:
            self._control.pass_down(tensors.values(), what, step)
        return made[0] if made else unpack(tree, tensors.__getitem__)

    def rest(self) -> None:
        running, self.running = self.running, None
        if running is not None:
            with contextlib.suppress(Exception):  # it has warned
                running()

    def close(self) -> None:
        self.rest()
        self.claim = None
        self._control.close()
