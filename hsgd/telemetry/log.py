"""The run log: one JSON object a line, the first of which names the format and its version."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hsgd.claims import claim

FORMAT, VERSION = "hsgd-run", 1
_CHUNK_BYTES = 2**18

Record = dict[str, Any]


def log_name(rank: int) -> str:
    return f"log-{rank}.jsonl" if rank else "log.jsonl"


class RunLog:
    """Writes at once, so that a killed run keeps all but perhaps its last line.

    Attributes:
        started: the ``time.perf_counter()`` at which ``seconds`` is 0.
    """

    def __init__(self, path: Path, *, resume_at: int | None = None, **run: Any) -> None:
        """With ``resume_at``, a step, an existing log is carried on. At 0 a new run follows."""
        self.started = time.perf_counter()
        whole_lines = 0
        if resume_at is not None and path.exists():
            self.check(path)
            self._claim = claim(path)
            text = path.read_bytes()
            if whole_lines := text.rfind(b"\n") + 1:
                last = text[text.rfind(b"\n", 0, whole_lines - 1) + 1 : whole_lines]
                earlier = _parse(path, [last], text.count(b"\n") - 1)[0].get("seconds", 0)
                self.started -= earlier if resume_at else 0
            os.truncate(path, whole_lines)
        self._file = path.open("x" if resume_at is None else "a", encoding="utf-8")
        self._claim = claim(path)
        if whole_lines:
            self.write("resume", step=resume_at, **run)
        else:
            self.write("run", format=FORMAT, version=VERSION, **run)

    @staticmethod
    def check(path: Path) -> None:
        """Refuses a file that is not ours to carry on."""
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            first, ours = file.readline(), b'{"event": "run"'
            if first.endswith(b"\n") or not (first.startswith(ours) or ours.startswith(first)):
                _check_format(path, _parse(path, [first], 0))

    def write(self, event: str, **fields: Any) -> None:
        record = {"event": event, "seconds": round(time.perf_counter() - self.started, 3), **fields}
        self.write_lines([json.dumps(_strict(record)) + "\n"])

    def write_lines(self, lines: Iterable[str]) -> None:
        self._file.write("".join(lines))
        self._file.flush()

    def close(self) -> None:
        vars(self).pop("_claim", None)
        with contextlib.suppress(OSError):  # a write has failed, and has said so
            self._file.close()


def read_log(path: Path) -> list[Record]:
    """The records of a finished, live or killed run."""
    return [record for chunk in read_chunks(path) for record in chunk]


def read_chunks(path: Path) -> Iterator[list[Record]]:
    """The same, a few thousand at a time."""
    count = 0
    with Path(path).open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            unfinished = not lines[-1].endswith(b"\n")
            records = _parse(path, lines[: len(lines) - unfinished], count)
            if not count:
                _check_format(path, records)
            count += len(lines)
            yield records
            if unfinished:  # a live run may complete that line while we read
                return
    if not count:
        _check_format(path, [])


def surviving(records: list[Record]) -> list[Record]:
    """Without the records of steps that were lost, and taken again after a resume."""
    kept, limit = [], math.inf
    for record in reversed(records):
        # Divergence is measured during the step that follows its own.
        if record.get("step", 0) + (record["event"] == "divergence") <= limit:
            kept.append(record)
        if record["event"] == "resume":
            limit = min(limit, record["step"])
    return kept[::-1]


def _parse(path: Path, lines: list[bytes], lines_before: int) -> list[Record]:
    with contextlib.suppress(ValueError, RecursionError):  # all at once is three times as fast
        records = json.loads(b"[" + b",".join(lines) + b"]")
        if len(records) == len(lines) and all(type(each) is dict for each in records):
            return records
    records = []
    for number, line in enumerate(lines, lines_before + 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}, is not JSON: {error}") from None
        if records and not isinstance(records[-1], dict):
            raise ValueError(f"{path} is not an hsgd run log: line {number} is no JSON object")
    return records


def _check_format(path: Path, records: list[Record]) -> None:
    if not records or records[0].get("format") != FORMAT:
        raise ValueError(f"{path} is not an hsgd run log")
    if records[0].get("version") != VERSION:
        raise ValueError(
            f"{path} has version {records[0].get('version')!r}, but this hsgd reads version "
            f"{VERSION}: upgrade hsgd"
        )


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
