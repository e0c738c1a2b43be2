"""This rank's share of its site's part, which is written a stretch at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.comm.store import frames
from hsgd.comm.store.documents import Entry, Stream
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.tables import Tables
from hsgd.sites.format import RoundFormat, bytes_of
from hsgd.sites.source import Layout, Source, local_stream
from hsgd.sites.tensor_io import Item, ShardBox, name_of


class OwnPart:
    """Lays out the boxes that this rank sends, then its sample, and then those that it only holds.

    Args:
        key: that of its stream.
        boxes: all that this rank holds of the round's tensors.
        sample: a stretch of this rank's shared state.

    Attributes:
        source: reads what has been written.
    """

    def __init__(
        self,
        form: RoundFormat,
        fetcher: Fetcher,
        key: str,
        boxes: Sequence[ShardBox],
        sample: Sequence[Item],
    ) -> None:
        self._form, self._fetcher, self.key = form, fetcher, key
        self._end, self._next = 0, dict[str, int]()
        self._sent = [self._add(box) for box in boxes if box.sends and box.size]
        self._frame = frames.frame_for(self._end)
        # Whole frames come before the sample, so that others can fetch them without knowing it.
        self._size = self._end = frames.rounded_up(self._end, self._frame)
        self._sample = []
        for item in (item for item in sample if item.box.sends):
            fetcher.hold(key, self._end, data := bytes_of(item.values))
            self._sample.append(item.entry(self._end, self._end + len(data)))
            self._end += len(data)
        held = [self._add(box) for box in boxes if box.size and not box.sends]
        everything = local_stream(key, self._end, [])
        self.source = Source(form, fetcher, [everything], Layout(form, [*self._sent, *held]))

    def write(self, box: ShardBox, values: Tensor) -> None:
        """Add a box's next values, or their coded bytes."""
        self._fetcher.hold(self.key, self._next[box.name], data := bytes_of(values))
        self._next[box.name] += len(data)

    @property
    def size(self) -> int:
        """The bytes that it sends, without the sample."""
        return self._size

    def stream(self, tables: Tables, files: int) -> Stream | None:
        """Describe what is to be uploaded, if anything is, in at least so many ``files``."""
        if not self._sent:
            return None
        # The files must not depend on the sample, which differs from round to round.
        wanted = frames.MOST_FILE_BYTES if files == 1 else -(-self._size // files)
        file_bytes = frames.rounded_up(min(wanted, frames.MOST_FILE_BYTES), self._frame)
        name = tables.name(self._sent)
        return Stream(self.key, self._size, self._frame, file_bytes, name, self._sample)

    def _add(self, box: ShardBox) -> Entry:
        role, start = self._form.role(box), self._end
        self._next[box.name], self._end = start, start + self._form.bytes_before(box, box.size)
        dtype = name_of(torch.uint8 if role == "change" else box.dtype)
        return Entry(role, box.name, box.corner, box.shape, dtype, start, self._end, 0)
