"""A site's first rank runs the store's protocol, and has all its ranks do the work on tensors."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import msgspec

from hsgd.comm.control_group import ControlGroup
from hsgd.comm.store.bucket import Damaged
from hsgd.errors import MismatchError, SyncError

T = TypeVar("T")


class _Call(msgspec.Struct, tag=True):
    """Run one of the shared functions. With none, it says only that the first rank is alive."""

    function: int | None = None
    arguments: list[Any] = []


class _Result(msgspec.Struct, tag=True):
    value: Any


class _Failure(msgspec.Struct, tag=True):
    kind: Literal["damaged", "mismatch", "error"]
    message: str


class LeaderDispatch:
    """Lets the first rank decide alone what all ranks do next.

    All ranks call ``run`` with the same ``shared`` functions. The first runs ``lead``, which may
    call ``on_all`` with any of them. The others run what they are told to, until ``lead`` returns.
    Arguments and results travel as JSON, and come back as the types that the functions declare.
    """

    def __init__(self, control: ControlGroup) -> None:
        self.control, self.leads = control, not any(control.place)
        self._step, self._shared = 0, list[Callable[..., Any]]()

    def gather(self, value: Any, step: int) -> list[Any]:
        """Return every rank's JSON value, the first rank's first. Collective."""
        return self.control.gather(msgspec.to_builtins(value), "a round across sites", step)

    def run(
        self,
        step: int,
        lead: Callable[[], T],
        result: Any,
        shared: Sequence[Callable[..., Any]] = (),
    ) -> T:
        """Return what ``lead`` does, which is of the type ``result``, on all ranks; or raise."""
        self._step, self._shared = step, list(shared)
        try:
            return self._lead(lead) if self.leads else self._follow(result)
        finally:
            self._shared = []  # They hold a round's tensors.

    def on_all(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Inside ``lead``: run a shared function on every rank, and return all their results."""
        self.gather(_Call(self._shared.index(function), list(arguments)), self._step)
        replies, own_error = self._reply(function, arguments)
        failures = [reply for reply in replies if isinstance(reply, _Failure)]
        for failure in (failure for failure in failures if failure.kind != "damaged"):
            raise own_error or SyncError(failure.message)
        for failure in failures:
            raise Damaged(failure.message)
        return [msgspec.convert(reply.value, _types(function)[-1]) for reply in replies]

    def keep_awake(self) -> None:
        """Inside ``lead``: tell the other ranks that a long wait is no fault."""
        self.gather(_Call(), self._step)

    def _lead(self, lead: Callable[[], T]) -> T:
        try:
            found = lead()
        except BaseException as error:
            failure = _Failure(
                "mismatch" if isinstance(error, MismatchError) else "error", str(error)
            )
            with contextlib.suppress(SyncError):
                self.gather(failure, self._step)
            raise
        self.gather(_Result(found), self._step)
        return found

    def _follow(self, result: Any) -> Any:
        own_error = None
        while True:
            order = msgspec.convert(self.gather(None, self._step)[0], _Call | _Result | _Failure)
            if isinstance(order, _Result):
                return msgspec.convert(order.value, result)
            if isinstance(order, _Failure):
                kind = MismatchError if order.kind == "mismatch" else SyncError
                raise own_error or kind(order.message, step=self._step)
            if order.function is not None:
                function = self._shared[order.function]
                arguments = map(msgspec.convert, order.arguments, _types(function))
                _, own_error = self._reply(function, [*arguments])

    def _reply(
        self, function: Callable[..., Any], arguments: Sequence[Any]
    ) -> tuple[list[Any], Exception | None]:
        """Run a function here. Return every rank's reply, and this rank's error if it had one."""
        reply: _Result | _Failure
        own_error = None
        try:
            reply = _Result(function(*arguments))
        except Damaged as error:
            reply = _Failure("damaged", str(error))
        except Exception as error:
            reply, own_error = _Failure("error", f"rank {self.control.place}: {error}"), error
        return msgspec.convert(self.gather(reply, self._step), list[_Result | _Failure]), own_error


def _types(function: Callable[..., Any]) -> tuple[Any, ...]:
    """List the types of a function's arguments, and then that of its result."""
    return tuple(typing.get_type_hints(function).values())
