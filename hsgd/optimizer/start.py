"""Which weights a site starts from: the run's, or its own if it is the first to train."""

from __future__ import annotations

import logging
import weakref

import torch

from hsgd._torch import writes_to
from hsgd.engine import membership, run_anchor
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.engine.state import RuleState
from hsgd.replica.rank import RankReplica
from hsgd.sites import joining
from hsgd.sites.exchange import StoreExchange
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import on_cpu

_log = logging.getLogger("hsgd")


class Start(Observer):
    """Joins the run as it is constructed, and looks again at the first step. Both are collective.

    A script may load weights in between. If no site has stepped yet, they become the run's first
    model. Otherwise the script has been restarted, and the run's model takes their place.
    """

    def __init__(self, engine: Engine, exchange: StoreExchange, replica: RankReplica) -> None:
        self._engine, self._exchange, self._replica = weakref.proxy(engine), exchange, replica
        self._has_resumed, self._is_stepping, state = False, False, self._state
        with engine.precisely():
            engine.context.refresh()
            buffers = engine.context.payload.buffers
            state.last.buffers = {key: on_cpu(rows[0]) for key, rows in buffers.items()}
            index = TensorIndex(replica)
            named = {index.buffer_named(key): each for key, each in state.last.buffers.items()}
            has_base, chains = engine.local_workers[0] == 0, [e.chain for e in state.last.fragments]
            shared = joining.shared_state(index, chains, named, is_first=has_base)
            self._arrival = joining.Arrival(exchange.site, index, shared, has_base)
            has_founded = self._arrival.join(
                sum(engine.weights),
                engine.hierarchy.workers,
                is_auto=engine.given_hierarchy is None,
                draw_key=(engine.seed, state.last.group.level, state.last.group.interval),
            )
            exchange.attach(shared, index, buffers, has_founded or self._arrival.has_first_state())
            self._fetch_base()
        membership.catch_up(engine, keep_learning=False)
        if engine.has_ended:
            self._warn(
                f"the run in the store has ended after {engine.steps} steps, so this job "
                "has its final model, and will take no step. Give a new run a place of its own, or "
                "go on with this one after hsgd.Run(store).reopen()"
            )
        self._versions, self._checksum = self._parameter_versions(), state.checksum()

    def on_load(self, steps: int) -> None:
        self._has_resumed = True

    def before_update(self) -> None:
        self._is_stepping = True

    def on_begin(self) -> None:
        engine, exchange, state = self._engine, self._exchange, self._state
        # A resumed job's weights differ from the anchor by its training, which it must keep.
        expected = state.expected if self._has_resumed else self._checksum
        is_written = state.expected is not None or self._versions != self._parameter_versions()
        # torch does not count writes through `.data`. With no gradients, they are the step itself.
        has_gradients = any(each.grad is not None for each in self._replica.listed())
        steps_by_hand = self._is_stepping and not (is_written or has_gradients)
        has_loaded = not steps_by_hand and expected not in (None, state.checksum())
        engine.context.refresh()  # Non-finite weights are left for the first round to report.
        has_loaded = has_loaded and not engine.context.payload.nonfinite_rows()
        heard = exchange.site.dispatch.gather([is_written or has_loaded, has_loaded], 0)
        is_written, has_loaded = map(any, zip(*heard, strict=True))
        with engine.precisely(), torch.no_grad():
            has_other_base = is_written and self._arrival.look_again()
            last = exchange.last  # The owner may have given orders before the first round.
            is_new = last is None or (last.kind == "control" and not last.turns)
            offers = is_new and (has_loaded or has_other_base)
            if offers:
                self._take_model_as_anchor()
            exchange.follower.has_state = self._arrival.begin(offers)
            self._fetch_base()
        if has_loaded or offers or not exchange.follower.has_state:
            is_taken = offers and exchange.follower.has_state
            if has_loaded and not is_taken and not self._has_resumed:
                self._warn("the run has begun, so its model replaces the weights that were loaded")
            state.expected, state.restored = None, False
            membership.catch_up(engine, keep_learning=False)
        if exchange.shorten_first_turn():
            membership.plan_turn(engine)

    @property
    def _state(self) -> RuleState:
        state: RuleState = self._engine.state
        return state

    def _parameter_versions(self) -> list[int]:
        """torch counts the writes to each tensor, so an untouched frozen base is not read."""
        tensors = self._replica.everything(passing=False).values()
        return [writes_to(each) for each in tensors if isinstance(each, torch.nn.Parameter)]

    def _take_model_as_anchor(self) -> None:
        state, context = self._state, self._engine.context
        context.refresh()
        run_anchor.copy_from_first_worker(
            state, [*context.parameters, *context.payload.buffers.values()]
        )
        state.last.take_model_as_anchor()
        for key, values in state.last.buffers.items():
            values.copy_(context.payload.buffers[key][0])

    def _fetch_base(self) -> None:
        overwritten, parts = self._arrival.fetch_base()
        if parts:
            run_anchor.copy_from_first_worker(self._state, [part.unsqueeze(0) for part in parts])
        if overwritten:
            self._warn(
                f"{len(overwritten)} frozen tensors, such as {overwritten[0]}, differ from the "
                "run's, and are overwritten by those. If this is another base model, give it a run "
                "of its own"
            )

    def _warn(self, message: str) -> None:
        if self._exchange.site.member is not None:
            _log.warning("site %s: %s", self._exchange.name, message)
