"""What the tasks share: the backbone, and reading this rank's channels."""

from __future__ import annotations

import abc
import math
import zlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hsgd.data.cube import Cube
from hsgd.data.feeding import Batch, Pixels, WindowReader
from hsgd.prediction.architecture import Architecture
from hsgd.prediction.model_file import Contents
from hsgd.prediction.view import View
from hsgd.prediction.viewed_cube import viewed_cube

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

#: By name: a sum over samples, and what to divide it by. The first is the model's.
Scores = dict[str, tuple[float, float]]


class Task(abc.ABC):
    """One rank's model and data.

    Args:
        cube: this job's own data.
        mesh: the ranks that share this worker's channels.
        run: across sites, the run's description of the data, by which ``cube`` is then read.
    """

    metric: str
    defaults: ClassVar[dict[str, int]]
    #: This worker's weight.
    samples: int

    def __init__(
        self,
        cube: Cube,
        flags: Namespace,
        worker: int,
        mesh: DeviceMesh | None,
        run: Contents | None = None,
    ) -> None:
        self.own_cube, self.flags, self.worker, self.mesh, self.run = cube, flags, worker, mesh, run
        self.view, self.cube = None, cube
        self.architecture = self.architecture_for(cube.values.shape, len(cube.classes), flags)
        if run is not None:
            self.view = View(run, cube, flags.ignore_coordinates)
            self.cube, self.architecture = viewed_cube(run, self.view), run.architecture
        self.height, self.width = self.architecture.height, self.architecture.width
        self.grid = self.height // flags.patch, self.width // flags.patch
        self.model = self.architecture.build(mesh, flags.recompute)
        self.aggregator = self.model.aggregator
        channels = self.aggregator.local_channels
        self.reader = WindowReader(self.cube.values, channels, flags.ram * 2**20)
        #: Part of each seed, so that sites with the same data draw other batches.
        self.site = [zlib.crc32(flags.site.encode())] if flags.site else []
        self.random = np.random.default_rng([flags.seed, worker, *self.site])

    @staticmethod
    @abc.abstractmethod
    def check(cube: Cube, flags: Namespace) -> None:
        """Raise ``DataError`` if the task cannot run on this data."""

    @staticmethod
    def notes(cube: Cube, flags: Namespace) -> list[str]:
        """What the task makes of the data."""
        return []

    def use_season(self, frames: int | None) -> None:
        """For a task that has one."""
        return

    @abc.abstractmethod
    def training_batches(self) -> Iterator[Batch]:
        """Endless, and the same on all of a worker's ranks but for the channels."""

    @abc.abstractmethod
    def test_batches(self) -> Iterator[Batch]:
        """This worker's share of the held-out data."""

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abc.abstractmethod
    def scores(self, batch: Batch) -> Scores: ...

    def draw(self, batch: Batch, folder: Path | None) -> Path | None:
        """A picture of the results on a test batch. For all ranks of a worker; one has a folder."""
        return None

    @staticmethod
    def window_size(extent: int, flags: Namespace) -> int:
        """Whole patches. What then lies beyond the data counts as missing."""
        return flags.patch * math.ceil(min(flags.window, extent) / flags.patch)

    @classmethod
    def architecture_for(cls, shape: Sequence[int], classes: int, flags: Namespace) -> Architecture:
        """For a cube of this shape."""
        height, width = (cls.window_size(extent, flags) for extent in shape[2:])
        sizes = flags.patch, flags.dim, flags.heads, flags.depth, flags.partitions
        return Architecture(flags.task, shape[0], height, width, *sizes, flags.aggregation, classes)

    @classmethod
    def described(cls, cube: Cube, flags: Namespace, scratch: IO[bytes]) -> Contents:
        """What a model file holds about this data. Large arrays are kept in ``scratch``."""
        architecture = cls.architecture_for(cube.values.shape, len(cube.classes), flags)
        return Contents(architecture, {}, cube, cube.values.shape, {})

    def contents(self, scratch: IO[bytes]) -> Contents:
        """What the model file needs beside the weights."""
        return self.run or self.described(self.cube, self.flags, scratch)

    def window(self, frame: int, top: int, left: int, *, test: bool) -> Pixels:
        """Only pixels of the training part, or of the test part, so that the two share none."""
        place = frame, top, left, self.height, self.width
        pixels = self.reader.read(*place)
        if (foreign := self.cube.holdout.mask(*place) != test).any():
            pixels[:, foreign] = np.nan
        return pixels

    def all_channels(self, images: Tensor) -> Pixels:
        """(batch, channels, ...) from every rank's part."""
        parts = [images.float().cpu().numpy()] * (self.mesh.size() if self.mesh else 1)
        if self.mesh is not None:
            dist.all_gather_object(parts, parts[0], self.mesh.get_group())
        return np.concatenate(parts, axis=1)

    def shares_of_test(self, cases: Any) -> Iterator[Any]:
        own, size = cases[self.worker :: self.flags.workers], self.flags.batch_size
        return (own[start : start + size] for start in range(0, len(own), size))


def stacked(arrays: Any) -> Tensor:
    return torch.from_numpy(np.stack(list(arrays)))
