"""One site's script: a small language model, a cosine schedule and one pass over a data set."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset

import hsgd
from experiments.common.models import CONTEXT, SYMBOLS, CharacterModel

_PEAK_RATE, _WARM_UP = 0.01, 0.05
_PAGE, _PAGES_TO_ONE_HELD_OUT = 2048, 16


@dataclass(frozen=True)
class Run:
    """What all sites have in common. The seed fixes the first weights and the data's order.

    A step takes at least ``step_seconds``, so that this machine's cores do not set a site's speed.
    """

    samples: int
    period: int = 20
    step_seconds: float = 0.045
    seed: int = 0


@dataclass(frozen=True)
class Site:
    """One site's size and speed, and the progress at which it leaves."""

    batch_size: int
    slowness: float = 1.0
    leaves_at: float = math.inf


class Windows(Dataset[tuple[int, Tensor]]):
    """Evenly spaced windows of Python's help texts, each with its index."""

    def __init__(self, count: int, held_out: bool = False) -> None:
        text = bytearray("".join(topics.values()).encode())
        codes = torch.frombuffer(text, dtype=torch.uint8).clamp(max=SYMBOLS - 1)
        pages = codes[: len(codes) // _PAGE * _PAGE].view(-1, _PAGE)
        is_held_out = torch.arange(len(pages)) % _PAGES_TO_ONE_HELD_OUT == 0
        self._codes, self._count = pages[is_held_out == held_out].flatten().long(), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[int, Tensor]:
        start = index * (len(self._codes) - CONTEXT - 1) // self._count
        return index, self._codes[start : start + CONTEXT + 1]


def rate_at(progress: float) -> float:
    """A linear warm-up, and then a cosine to zero."""
    warm_up = 0.02 + progress / _WARM_UP
    return _PEAK_RATE * min(warm_up, (1 + math.cos(math.pi * progress)) / 2)


def train(
    store: str, quorum: int, run: Run, site: Site, name: str, log: Callable[..., None]
) -> None:
    """A job for a ``Fleet``. It saves nothing, so a restarted one has only the store."""
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    model, data = CharacterModel(dim=48), Windows(run.samples)
    inner = torch.optim.AdamW(model.parameters(), lr=1.0, betas=(0.9, 0.98), fused=True)
    level = hsgd.Level(
        run.period, compress="int4", outer_optimizer="flat", overlap_steps=run.period // 4
    )
    sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=2))
    optimizer = hsgd.HSGD(inner, [level], model=model, sites=sites)
    batches = hsgd.SharedBatches(optimizer, data, site.batch_size, seed=run.seed)
    scheduler = LambdaLR(optimizer, lambda _: rate_at(batches.progress))

    def note_update(*_: object) -> None:
        rate = inner.param_groups[0]["lr"]
        log("update", samples=indices.tolist(), rate=rate, loss=loss.item())

    # The hook sees only real updates, and runs before a round can commit one.
    inner.register_step_post_hook(note_update)
    for indices, text in DataLoader(data, batch_sampler=batches):  # noqa: B007
        due = time.monotonic() + site.slowness * run.step_seconds
        optimizer.zero_grad()
        (loss := model((text,))).backward()
        time.sleep(max(due - time.monotonic(), 0))
        optimizer.step()
        scheduler.step()
        if batches.progress >= site.leaves_at:
            log("left")
            optimizer.close()
            return
    optimizer.finish()
    optimizer.close()
    log("finished", loss=_validation_loss(model), steps=optimizer.steps)


@torch.no_grad()
def _validation_loss(model: CharacterModel) -> float:
    losses = [model((text,)) for _, text in DataLoader(Windows(448, held_out=True), 64)]
    return float(torch.stack(losses).mean())
