"""``hsgd.save``: every rank writes its file, and only then is the manifest written."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from hsgd.checkpoint import folder
from hsgd.checkpoint.state import LiveState
from hsgd.checkpoint.team import Team, team_of
from hsgd.checkpoint.tree import Packer
from hsgd.claims import Claimed, claim
from hsgd.comm.background import in_background
from hsgd.errors import CheckpointError, require_int
from hsgd.replica.several import kind_of

if TYPE_CHECKING:
    from hsgd.optimizer import HSGD

_log = logging.getLogger("hsgd")
_NON_FINITE = "non-finite weights must not replace a good checkpoint"


class Saving:
    """A checkpoint that is written, or being written."""

    def __init__(self, wait: Callable[[], Path]) -> None:
        self._wait = wait

    def wait(self) -> Path:
        """The checkpoint's own folder, once all ranks have written. Raises if one could not."""
        return self._wait()


def save(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: HSGD,
    extra: Any = None,
    *,
    keep: int | None = 2,
    background: bool = False,
    frozen_in: str | os.PathLike[str] | None = None,
) -> Saving:
    """Add a checkpoint of every worker's own state to ``directory``. Collective, at one step.

    It appears whole or not at all, and older ones are deleted only after that.

    Args:
        extra: this rank's tensors, arrays, numbers, strings and containers of them, such as a
            scheduler's ``state_dict()``. ``load`` returns it.
        keep: how many checkpoints stay; ``None`` for all.
        background: return once the state is copied to host memory. A failure is then a warning,
            and an error from ``wait()``.
        frozen_in: where frozen tensors are kept, once for all checkpoints. By default, that is
            ``frozen`` in ``directory``, from which unused files are deleted.

    >>> import tempfile, torch, hsgd
    >>> model = nn.Linear(4, 1)
    >>> optimizer = hsgd.HSGD(torch.optim.AdamW(model.parameters()), [hsgd.Level(5)], model=model)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(directory, model, optimizer, {"epoch": 3}).wait().name
    ...     hsgd.load(directory, model, optimizer)
    'checkpoint-000001'
    {'epoch': 3}
    """
    live = LiveState(model, optimizer)
    optimizer = live.optimizer
    writer = _Writer(Path(directory).expanduser(), live, team_of(optimizer), keep, frozen_in)
    writer.take_copy(extra)
    optimizer.run.note_mean()
    if not background:
        path = writer.write()
        return Saving(lambda: path)

    def write_or_warn() -> Path:
        try:
            return writer.write()
        except Exception as error:
            warnings.warn(f"a checkpoint was not saved: {error}", RuntimeWarning, stacklevel=1)
            raise

    writer.team.running = wait = in_background(write_or_warn, "hsgd save")
    return Saving(wait)


class _Writer:
    def __init__(
        self,
        directory: Path,
        live: LiveState,
        team: Team,
        keep: int | None,
        frozen_in: str | os.PathLike[str] | None,
    ) -> None:
        self._place = Path(frozen_in or directory / folder.FROZEN).expanduser()
        self.team, self._directory, self._live, self._keep = team, directory, live, keep
        self._step, self._levels = live.optimizer.steps, live.levels()
        self._packer, self._name = Packer(), folder.file_name(team.worker, team.shard)
        self._failure: Exception | None = None

    def take_copy(self, extra: Any) -> None:
        """A mistake is raised by ``write``, where the other ranks hear of it."""
        optimizer = self._live.optimizer
        try:
            with optimizer.run.own_weights():
                self._frozen, self._key = self.team.frozen.choose(self._live.frozen())
                contents = self._live.contents() | {"extra": extra}
                contents["model"].update(dict.fromkeys(self._frozen))
                contents["optimizer"]["kind"] = kind_of(optimizer.optimizer)
                self._tree = {key: self._packer.pack(each, key) for key, each in contents.items()}
                finite = not optimizer.replica.payload().nonfinite_rows()
            self._entry = {
                "worker": self.team.worker,
                "finite": finite,
                "layout": self._live.layout("given_levels" in self._levels),
            }
            if not finite and not optimizer.run.heals:
                raise CheckpointError(_NON_FINITE)
            if self._keep is not None:
                require_int("keep", self._keep, 1)
        except (TypeError, ValueError, CheckpointError) as error:
            self._failure = error

    def write(self) -> Path:
        number, lacking = self._begin()
        path = folder.path_of(self._directory, number)
        try:
            if lacking:
                setting = self._place, self._frozen, self._key, self._name, self._together
                self.team.frozen.provide(*setting)
            files = dict(self._together(lambda: self._write_own(path)))
            workers = {entry["worker"] for entry in files.values()}
            if workers == {entry["worker"] for entry in files.values() if not entry["finite"]}:
                raise CheckpointError(f"no worker is left to heal the others: {_NON_FINITE}")
        except (CheckpointError, OSError):  # all ranks have heard, so none will write a manifest
            folder.remove(self._directory, number)
            raise
        finally:
            self._packer = Packer()
        # One rank looks after each file system: that of the first file that it holds.
        in_charge = self._name == next((name for name in files if (path / name).exists()), None)
        weights = [float(each) for each in self._live.run.weights]
        contents = {"steps": self._step, "weights": weights, **self._levels, "files": files}
        contents |= {"run": self.team.run_id}
        self._together(lambda: folder.write_manifest(path, contents) if in_charge else None)
        self._together(lambda: self._prune() if in_charge else None)
        return path

    def _begin(self) -> tuple[int, bool]:
        """Agree on the checkpoint's number, and on whether frozen tensors must be written."""

        def look() -> tuple[int, int, int, bool, str]:
            if self._failure is not None:
                raise self._failure
            self._directory.mkdir(parents=True, exist_ok=True)
            if not self.team.worker and not any(self.team.shard):
                self._claim()
            begun, done = folder.numbers(self._directory), folder.finished(self._directory)
            lacking = self.team.frozen.lacks(self._place, self._key)
            drawn = secrets.token_hex(8)
            return self._step, max(begun, default=0), max(done, default=0), lacking, drawn

        steps, begun, done, lacking, drawn = zip(*self._together(look), strict=True)
        self.team.run_id = drawn[0] if self.team.run_id is None else self.team.run_id
        if len(set(steps)) > 1:
            raise CheckpointError(f"all ranks must save at the same step, but are at {list(steps)}")
        for number in folder.numbers(self._directory):
            if max(done) < number <= max(begun):  # left by a crash, and perhaps filling the disk
                folder.remove(self._directory, number)
        return max(begun) + 1, any(lacking)

    def _claim(self) -> None:
        try:
            self.team.claim = claim(self._directory)
        except Claimed:
            raise CheckpointError(
                f"another job that is still running saves to {self._directory}: give each its own"
            ) from None

    def _write_own(self, path: Path) -> tuple[str, dict[str, Any]]:
        written = folder.write_state(path / self._name, self._tree, self._packer.tensors)
        if self._key is not None:
            written["frozen"] = self.team.frozen.entry(self._place, self._key, path)
        return self._name, self._entry | written

    def _prune(self) -> None:
        """Only this run's own checkpoints, and those that never were finished."""
        with contextlib.suppress(OSError, CheckpointError):
            done = folder.finished(self._directory)
            foreign = [each for each in done if self._is_foreign(each)]
            own = [number for number in done if number not in foreign]
            kept = own[-self._keep :] if self._keep else own
            for number in folder.numbers(self._directory):
                if number < kept[0] and number not in foreign:
                    folder.remove(self._directory, number)
            if foreign and len(kept) == 1 and not self.team.has_warned:
                self.team.has_warned = True
                _log.warning(
                    "%s holds checkpoints of a run that this one did not load. They stay, but "
                    "loading that folder now gives this run's",
                    self._directory,
                )
            folder.remove_unused_frozen(self._directory)

    def _is_foreign(self, number: int) -> bool:
        try:
            manifest = folder.read_manifest(folder.path_of(self._directory, number))
        except CheckpointError:  # damaged, or of a later release: that is for a person to look at
            return True
        return manifest.get("run", "") != self.team.run_id

    def _together(self, job: Callable[[], Any]) -> list[Any]:
        return self.team.together(job, "saving", self._step)
