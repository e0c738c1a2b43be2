"""A run across sites, for its owner: watching, reading and steering it through the store."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hsgd.comm.store.key import Key
from hsgd.errors import NoCheckpoint, SyncError, brief, require_int
from hsgd.run.facts import PastOrder, Status
from hsgd.sites.settings import Address, Sites, require_extra

if TYPE_CHECKING:
    from hsgd.comm.store.documents import Record
    from hsgd.comm.store.history import History

#: A follower looks for a new round at least so often, and for live sites after so long a wait.
_LONGEST_POLL, _QUIET_SECONDS = 5.0, 2.0


class Run:
    """A run across sites, seen from outside. It needs no model, no process group and no name.

    Its rounds are numbered by how many lie behind them, so round 0 is the first model. An order,
    such as ``pause``, returns once it is in the store. It acts on all sites with the next round's
    record, or at once if no site is training, and it binds sites that start later.

    Args:
        store: the URL or folder that the sites were given, or their ``Sites``.
        store_options: as for ``Sites``, and ``key`` likewise.

    >>> import tempfile, torch, hsgd
    >>> model, store = torch.nn.Linear(4, 1), tempfile.mkdtemp()
    >>> inner, sites = torch.optim.SGD(model.parameters()), hsgd.Sites(store, "oslo", quorum=1)
    >>> optimizer = hsgd.HSGD(inner, [hsgd.Level(5)], model=model, sites=sites)
    >>> for _ in range(10):
    ...     optimizer.step()
    >>> optimizer.close()
    >>> run = Run(store)
    >>> run.status().steps, run.keep(), list(run.model())
    (10, 2, ['weight', 'bias'])
    """

    def __init__(
        self,
        store: Any,
        *,
        store_options: Mapping[str, Any] | None = None,
        key: str | Key | None = None,
    ) -> None:
        require_extra()
        from hsgd.comm.store.history import History
        from hsgd.run.watching import Watcher
        from hsgd.sites.reading import open_run

        given = store if isinstance(store, Sites) else Address(store, store_options or {}, key)
        self._history = History(*open_run(given))
        self._watcher = Watcher(self._history)

    def status(self, watch: timedelta | None = None) -> Status:
        """Say where the run stands, and which sites are alive.

        A site whose heartbeat looks old is watched for a few beats, since clocks may differ. With
        ``watch``, every site must be seen to beat within that time; with 0, none.
        """
        return self._watcher.status(None if watch is None else watch.total_seconds())

    def model(self, round: int | None = None) -> dict[str, Tensor]:
        """Fetch a plain state dict: the newest, or that of one of the ``kept`` rounds."""
        from hsgd.comm.store.keeping import has_whole_pin
        from hsgd.sites.reading import ModelReader, reading_the_model

        with reading_the_model():
            reader = ModelReader(history := self._current())
            if round is None:
                reader.catch_up()
            else:
                is_pinned = has_whole_pin(history, self._require_kept(round))
                reader.restore(history.pin(round) if is_pinned else history.snapshot(round))
            return reader.state_dict()

    def follow(
        self, timeout: timedelta = timedelta(hours=1)
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yield the newest round and its state dict, again and again, until the run has ended.

        It fetches only what is new, and skips the rounds that end while the caller is busy. No site
        waits for it. It raises ``SyncError`` once the run has been stalled for ``timeout``. Under a
        codec, aggregate or outer optimizer of your own, it yields only snapshots and the end.
        """
        from hsgd.sites.reading import ModelReader, reading_the_model

        reader, shown = ModelReader(self._current()), None
        while True:
            if reader.last is None:  # The first site to step may have loaded other weights.
                reader = ModelReader(self._current())
            with reading_the_model():
                reader.catch_up()
                weights = None if reader.round == shown else reader.state_dict(may_be_older=True)
            if weights is not None and (shown := reader.round) is not None:
                yield shown, weights
                del weights
            if not self._goes_on_after(reader.last, timeout.total_seconds()):
                return

    def metrics(self) -> list[dict[str, Any]]:
        """List what was logged, by round: each site's figures, and their "mean" by samples."""
        from hsgd.run import metrics

        return metrics.metrics(self._history.store, self._history.run)

    def latest_metrics(self) -> dict[str, float]:
        """Give the newest value of each name: the sites' mean, or what an evaluator has logged."""
        from hsgd.run import metrics

        found = metrics.latest(self._history.store, self._history.run).values()
        return {name: own["value"] for by_name in found for name, own in by_name.items()}

    def log(self, round: int, /, **values: float | Tensor) -> None:
        """Add figures of a round's model, such as a held-out loss, to the run's metrics."""
        from hsgd.run import metrics

        metrics.log(self._history.store, self._history.run, round, **values)

    def keep(self, round: int | None = None) -> int:
        """Pin the newest round, or another that the store still has, and return its number."""
        from hsgd.comm.store import keeping

        history, began = self._current(), time.monotonic()
        if round is not None:
            if not keeping.pin(history, require_int("round", round, 0)):
                raise self._not_kept(round)
            return round
        # A quick run may remove a round before it is pinned.
        while not keeping.pin(history, newest := self._watcher.newest_round()):
            if newest == self._watcher.newest_round() or time.monotonic() - began > 60:
                raise SyncError(f"round {newest} cannot be pinned: the store lacks its files")
        return newest

    def release(self, round: int) -> None:
        """Undo ``keep``. The sites remove the round's files with their next snapshots."""
        from hsgd.comm.store.naming import snapshot_key

        history = self._current()
        if round not in (index := history.snapshot_index()).pins:
            raise ValueError(f"round {round} is not pinned, but {brief(index.pins)} are")
        for order in self.history():
            is_recent = order.round is None or order.round > index.watermark
            if order.verb == "rewind" and order.to == round and is_recent:
                raise ValueError(
                    f"sites may still need round {round} to follow a rewind: try later"
                )
        history.store.delete([snapshot_key(round, "pin")])

    def kept(self) -> list[int]:
        """List the rounds that can be loaded, oldest first: the pinned ones, and the snapshots."""
        from hsgd.comm.store import keeping

        return keeping.kept(self._current())

    def history(self) -> list[PastOrder]:
        """List all orders, oldest first, with their times and the rounds at which they acted."""
        from hsgd.run.steering import past_orders

        return past_orders(self._history, self._watcher.newest())

    def rewind(self, round: int) -> None:
        """Go on from a kept round's model, outer state, steps and data, which this pins.

        It acts at once. Every site, live or not, drops its work and its inner optimizer's state.
        """
        self._order("rewind", to=self.keep(self._require_kept(round)))

    def pause(self) -> None:
        """Have all sites wait inside ``step()``, for as long as it takes, until ``resume``."""
        self._order("pause")

    def resume(self) -> None:
        """End a pause."""
        self._order("resume")

    def stop(self) -> None:
        """End the run. All sites take its model, and their next ``step()`` raises ``RunEnded``."""
        self._order("stop")

    def reopen(self) -> None:
        """Let sites train on with a run that is finished or stopped."""
        self._order("reopen")

    def evict(self, name: str) -> None:
        """Leave a site's parts out, and have it raise ``SyncError``, until it is admitted again."""
        self._order("evict", site=self._watcher.require_site(name))

    def admit(self, name: str) -> None:
        """Undo ``evict``."""
        self._order("admit", site=self._watcher.require_site(name))

    def trust(self, name: str) -> None:
        """Take a site's parts however far out of line they are. Only ``evict`` ends that."""
        self._order("trust", site=self._watcher.require_site(name))

    def set_quorum(self, quorum: int) -> None:
        """Replace the quorum of all sites, at once."""
        self._order("quorum", to=require_int("quorum", quorum, 1, 2**31))

    def _order(self, verb: Any, site: str | None = None, to: int | None = None) -> None:
        from hsgd.comm.store.documents import Order
        from hsgd.run.steering import give

        give(Order(verb, time.time(), site, to), self._current(), self._watcher)

    def _current(self) -> History:
        """Read the run's description again, since the first step may replace its first weights."""
        from hsgd.comm.store.history import read_run

        run = read_run(self._history.store)
        if run is None or run.id != self._history.run.id:
            raise SyncError("the store no longer holds this run")
        self._history.run = run
        return self._history

    def _goes_on_after(self, last: Record | None, timeout: float) -> bool:
        """Wait for the record after this one. False if the run ends without one."""
        from hsgd.comm.store.documents import control_after, next_round

        store, control = self._history.store, control_after(last)
        began = sound_at = time.monotonic()
        while not self._history.has_passed(last):
            waited = time.monotonic() - began
            if control.finished or control.stopped or waited > _QUIET_SECONDS:
                status = self.status()
                if status.state in ("finished", "stopped") and status.round == next_round(last):
                    return False
                sound_at = sound_at if status.stalled else time.monotonic()
                if time.monotonic() - sound_at > timeout:
                    raise SyncError(f"the run has been stalled for {timeout:g} s: {status.stalled}")
            store.pause(waited, _LONGEST_POLL)
        return True

    def _require_kept(self, round: int) -> int:
        if require_int("round", round, 0) not in self.kept():
            raise self._not_kept(round)
        return round

    def _not_kept(self, round: int) -> NoCheckpoint:
        kept = ", ".join(map(str, self.kept()[-40:]))
        return NoCheckpoint(f"round {round} is not kept. The store has rounds {kept}")
