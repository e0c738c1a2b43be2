"""A site's first rank runs the protocol, and has all its ranks do the work on tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from hsgd.comm.control_group import ControlGroup
from hsgd.comm.store.bucket import Damaged
from hsgd.errors import MismatchError, SyncError

T = TypeVar("T")
#: A function, and the type of its one argument.
Job = tuple[Callable[[Any], Any], Any]
#: From a job's name and argument, every rank's result, as plain values.
Call = Callable[[str, Any], list[Any]]


class LeaderDispatch:
    def __init__(self, control: ControlGroup) -> None:
        self.control, self.leads = control, not any(control.place)

    def gather(self, value: Any, step: int) -> list[Any]:
        return self.control.gather(value, "a round across sites", step)

    def run(self, step: int, plan: Callable[[Call], T], result: Any, **jobs: Job) -> T:
        """``plan``'s result, which is of the type ``result``, on all ranks. Or its error."""
        if not self.leads:
            return self._follow(step, result, jobs)

        def call(name: str, argument: Any) -> list[Any]:
            self.gather([name, msgspec.to_builtins(argument)], step)
            reports, error = self._do(step, jobs[name][0], argument)
            for kind, raised in (("error", SyncError), ("damaged", Damaged)):
                for message in (each for said, each in reports if said == kind):
                    raise error if error and kind == "error" else raised(message)
            return [each for _, each in reports]

        try:
            found = plan(call)
        except BaseException as error:
            with contextlib.suppress(SyncError):
                kind = "mismatch" if isinstance(error, MismatchError) else "error"
                self.gather([kind, str(error)], step)
            raise
        self.gather(["result", msgspec.to_builtins(found)], step)
        return found

    def _follow(self, step: int, result: Any, jobs: dict[str, Job]) -> Any:
        own = None
        while True:
            order, value = self.gather(None, step)[0]
            if order == "result":
                return msgspec.convert(value, result)
            if order not in jobs:
                raise own or (MismatchError if order == "mismatch" else SyncError)(value, step=step)
            own = self._do(step, jobs[order][0], msgspec.convert(value, jobs[order][1]))[1]

    def _do(
        self, step: int, job: Callable[[Any], Any], argument: Any
    ) -> tuple[list[Any], Exception | None]:
        try:
            report, own = ["ok", msgspec.to_builtins(job(argument))], None
        except Damaged as error:
            report, own = ["damaged", str(error)], None
        except Exception as error:
            report, own = ["error", f"rank {self.control.place}: {error}"], error
        return self.gather(report, step), own
