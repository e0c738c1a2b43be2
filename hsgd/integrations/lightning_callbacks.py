"""The strategy's callback. A strategy's own hooks come after the callbacks', which is too late."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

import hsgd
from hsgd.integrations.lightning_sites import FollowingTheRun


def averages_of(trainer: Any) -> list[nn.Module]:
    """The models in which ``WeightAveraging`` and SWA keep each worker's own average."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)
    return [each for each in found if isinstance(each, nn.Module)]


class AheadOfOtherCallbacks(Callback):
    """They should see the mean. And they should hear of a signal at one step on all workers."""

    def __init__(self) -> None:
        self._listening = contextlib.ExitStack()
        self._stop: hsgd.StopSignal | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._listen(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        trainer.strategy.hold_the_mean()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        for swa in (e for e in trainer.callbacks if isinstance(e, StochasticWeightAveraging)):
            if swa._max_epochs != -1 and trainer.current_epoch == swa.swa_end + 1:
                # It is about to load its average, and to renew BatchNorm's statistics for that.
                trainer.strategy.hsgd.average(swa._average_model)
                swa.transfer_weights(swa._average_model, module)
                trainer.strategy.hsgd.broadcast()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._stop is not None and self._stop.agreed():
            self._pass_on(trainer, self._stop)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        trainer.strategy.hsgd.finish()
        while self._stop is not None and self._stop.cut_short:  # the others have data left
            self._pass_on(trainer, self._stop)
            trainer.strategy.hsgd.finish()
        self._stop_listening()
        for following in (each for each in trainer.callbacks if isinstance(each, FollowingTheRun)):
            following.end()
        trainer.strategy.average_callbacks()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        saves = any(getattr(each, "save_on_exception", False) for each in trainer.callbacks)
        trainer.strategy.on_validation_end()
        try:
            if saves and self._stop is not None and not isinstance(exception, hsgd.SyncError):
                self._stop.halt()
        finally:
            self._stop_listening()
        # One that has just saved would not save again, and the others would wait for it.
        for each in (e for e in trainer.callbacks if getattr(e, "save_on_exception", False)):
            each._last_global_step_saved = -1

    def _listen(self, trainer: Any) -> None:
        numbers: list[int] = []
        if threading.current_thread() is threading.main_thread():
            environment = trainer.strategy.cluster_environment
            requeues = getattr(environment, "auto_requeue", False)
            numbers = [signal.SIGTERM, *([environment.requeue_signal] if requeues else [])]
        stop = hsgd.StopSignal(trainer.strategy.hsgd, signals=numbers)
        self._stop = self._listening.enter_context(stop)

    def _stop_listening(self) -> None:
        self._listening.close()
        self._stop = None

    def _pass_on(self, trainer: Any, stop: hsgd.StopSignal) -> None:
        """To Lightning, now that all workers are at one step."""
        self._stop_listening()
        if stop.signal not in (0, signal.SIGTERM):
            requeue = signal.getsignal(stop.signal)
            self._listen(trainer)  # training goes on until Slurm ends it
            if callable(requeue):
                requeue(stop.signal, None)
            return
        if not stop.signal:
            raise RuntimeError("another worker has raised an exception")
        connector = trainer._signal_connector
        connector.received_sigterm = True
        if callable(users := connector._original_handlers.get(signal.SIGTERM)):
            users(stop.signal, None)
        if stop.cut_short:  # otherwise Lightning raises it, once the batch is over
            raise SIGTERMException
