"""One round's way through the store: this site's part goes up, and the result comes down."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.documents import Contribution, File, Record, next_round
from hsgd.rules.feedback import ErrorFeedback
from hsgd.sites.payload import RankPayload, mean_of
from hsgd.sites.site import Site, all_files
from hsgd.sites.tensor_io import Item


class Transfer:
    """The protocol's ``RoundPayload``. Each call on the first rank has all ranks do their part.

    Args:
        site: this one.
        last: the record of the round before.
        payload: this rank's, which is given the part and the sample to hold.
        part: this rank's share of the site's changes or model, and of its buffers.
        sample: a stretch of this rank's shared state, which goes along with whatever it uploads.
        by_pieces: whether the level's rules go by pieces of tensors.

    Attributes:
        mean_feedback: once this site has published a mean, that mean's new error feedback.
    """

    def __init__(
        self,
        site: Site,
        last: Record | None,
        payload: RankPayload,
        part: list[Item],
        sample: Sequence[Item] = (),
        by_pieces: bool = False,
    ) -> None:
        self._site, self._last, self._payload, self._by_pieces = site, last, payload, by_pieces
        self._part, self._sample = part, sample
        self._has_aggregate = payload.aggregate is not None
        self._folder = documents.folder("data", next_round(last))
        self.mean_feedback: ErrorFeedback | None = None
        payload.hold(site.token, [*part, *sample])

    def run(self, step: int, contribution: Contribution) -> Record | None:
        """Take part in the round, as ``Member.exchange`` does. Collective."""
        contribution = msgspec.structs.replace(contribution, aggregates=self._has_aggregate)
        return self._site.run(
            step,
            lambda member: member.exchange(self._last, contribution, self),
            Record | None,
            shared=[self._upload_here, self._check_here, self._combine_here, self._payload.fetch],
        )

    def upload(self) -> list[File]:
        return all_files(self._site.dispatch.on_all(self._upload_here))

    def check(self, contributions: Sequence[Contribution]) -> list[str | None]:
        by_rank = self._site.dispatch.on_all(self._check_here, contributions)
        return [next(filter(None, faults), None) for faults in zip(*by_rank, strict=True)]

    def combine(self, parts: Sequence[Contribution]) -> list[File] | None:
        # Two sites swap their parts, unless a rule would see other pieces on each.
        pieces_differ = self._by_pieces and len({part.layout for part in parts}) > 1
        # A reader of the finished run has no user's code, and so cannot follow its anchor either.
        is_final_aggregate = self._has_aggregate and self._payload.kind == "model"
        if len(parts) <= 2 and not (pieces_differ or is_final_aggregate):
            return None
        return all_files(self._site.dispatch.on_all(self._combine_here, parts))

    def fetch(self, record: Record) -> None:
        self._site.dispatch.on_all(self._payload.fetch, record)

    def _upload_here(self) -> list[File]:
        return self._site.upload(self._folder, self._payload.kind, [*self._part, *self._sample])

    def _check_here(self, parts: list[Contribution]) -> list[str | None]:
        return self._payload.check(parts, self._site.token)

    def _combine_here(self, parts: list[Contribution]) -> list[File]:
        mean, self.mean_feedback = self._payload.combined(parts)
        mean += self._sample
        self._payload.hold(mean_of(self._site.settings.name), mean)
        return self._site.upload(self._folder, f"{self._payload.kind}-mean", mean)
