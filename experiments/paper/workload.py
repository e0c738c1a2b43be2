"""One training run of the reproduced experiments: its description, data, model and measurements."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from experiments.common.images import load, perceptron
from hsgd import DivergenceTracker, Level, Simulator
from hsgd.data import splits

Curves = dict[str, list[float]]


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Setting:
    #: A folder, or "digits".
    data: str
    workers: int
    #: (period, number of groups) for each level, innermost first.
    schedule: tuple[tuple[int, int], ...]
    #: With one class a worker: "group-iid", "group-non-iid" or "random" groups. Or "iid" workers.
    grouping: str
    steps: int
    evaluate_every: int
    lr: float = 0.02
    batch: int = 20
    seed: int = 0
    #: Also measure gradient divergence and weight drift.
    diagnose: bool = False
    device: str = "cpu"
    #: For each level, (name, value) pairs of ``Level``'s options.
    options: tuple[tuple[tuple[str, Any], ...], ...] = field(default=(), repr=False)

    @property
    def key(self) -> object:
        """What names its results on disk."""
        # Kept results are filed under the class's first name, and should still be found.
        name = _Verbatim("Run" + repr(self).removeprefix(type(self).__name__))
        return (name, self.options) if self.options else name

    def levels(self) -> list[Level]:
        pairs = zip(self.schedule, self.options or [()] * len(self.schedule), strict=True)
        return [Level(period, groups=self.groups(count), **dict(o)) for (period, count), o in pairs]

    def groups(self, count: int) -> list[list[int]]:
        owner = np.arange(self.workers) * count // self.workers
        return [np.flatnonzero(owner == group).tolist() for group in range(count)]


class Workload:
    def __init__(self, run: Setting, dtype: torch.dtype = torch.float32) -> None:
        self.run, self.dtype, self.data = run, dtype, load(run.data)
        sample = self.data.train_images[:2000].astype(np.float32)
        self._mean, self._deviation = float(sample.mean()), float(sample.std())
        torch.manual_seed(run.seed)
        shape = self.data.train_images.shape[1:]
        model = vgg11() if self.data.name == "CIFAR-10" else perceptron(int(np.prod(shape)))
        self.model = model.to(run.device, dtype)
        self.shares = _deal(run, self.data.train_labels)

    def simulator(self) -> Simulator:
        run, loss = self.run, nn.functional.cross_entropy
        optimizer = functools.partial(torch.optim.SGD, lr=run.lr)
        return Simulator(self.model, loss, optimizer, run.levels(), run.workers, seed=run.seed)

    def batches(
        self, size: int, stream: int = 0, worker: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches for all workers, or the very same ones of one worker."""
        random = np.random.default_rng([self.run.seed, stream])
        sizes = np.array([len(share) for share in self.shares])[:, None]
        everything, starts = np.concatenate(self.shares), np.cumsum(sizes)[:, None] - sizes
        while True:
            chosen = everything[starts + random.integers(sizes, size=(len(sizes), size))]
            chosen = chosen if worker is None else chosen[worker]
            yield self._on_device(self.data.train_images[chosen], self.data.train_labels[chosen])

    def evaluate(self, model: nn.Module) -> tuple[float, float]:
        """Test accuracy in percent, and test loss."""
        images, labels = self._test_set
        with torch.no_grad():
            logits = torch.cat([model.eval()(part) for part in images.split(1000)])
        accuracy = 100 * float((logits.argmax(1) == labels).double().mean())
        return accuracy, float(nn.functional.cross_entropy(logits, labels))

    @functools.cached_property
    def _test_set(self) -> tuple[Tensor, Tensor]:
        return self._on_device(self.data.test_images, self.data.test_labels)

    def _on_device(self, images: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = torch.from_numpy(images).to(self.run.device, self.dtype)
        return inputs.sub_(self._mean).div_(self._deviation), torch.from_numpy(labels).to(
            inputs.device
        )


def simulate(run: Setting) -> Curves:
    workload = Workload(run)
    sim, curves = workload.simulator(), defaultdict(list)
    tracker, probes = DivergenceTracker(sim), workload.batches(4 * run.batch, stream=1)
    for step, batch in zip(range(1, run.steps + 1), workload.batches(run.batch), strict=False):
        if run.diagnose and step % run.evaluate_every == 0:
            curves["upward drift"].append(tracker.measure_weights().upward)
        sim.step(*batch)
        if step % run.evaluate_every:
            continue
        accuracy, loss = workload.evaluate(sim.mean_model())
        measured = {"step": step, "accuracy": accuracy, "loss": loss}
        if run.diagnose:
            with sim.averaged():
                sim.backward(*next(probes))
                first = tracker.snapshot()
                sim.backward(*next(probes))
                divergence = tracker.measure(paired_with=first)
            measured |= {"upward": divergence.upward, "downward": divergence.downward}
        for name, value in measured.items():
            curves[name].append(value)
    return dict(curves)


def vgg11() -> nn.Module:
    """Simonyan and Zisserman's configuration A, with one linear layer on top for 32 x 32 images."""
    layers: list[nn.Module] = []
    width = 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for following in stage:
            convolution = nn.Conv2d(width, following, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out")  # the default fades out
            layers += [convolution, nn.ReLU()]
            width = following
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 10))


def _deal(run: Setting, labels: np.ndarray) -> list[splits.Indices]:
    random = np.random.default_rng([run.seed, 2])
    if run.grouping == "iid":
        return np.array_split(random.permutation(len(labels)), run.workers)
    if run.grouping == "random":
        shares = splits.by_label(labels, run.workers, seed=run.seed)
        return [shares[worker] for worker in random.permutation(run.workers)]
    split = {"group-iid": splits.group_iid, "group-non-iid": splits.group_non_iid}[run.grouping]
    return split(labels, run.groups(run.schedule[0][1]), seed=run.seed)
