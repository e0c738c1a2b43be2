"""The workloads of the headline benchmark, which are small enough for thousands of steps."""

from __future__ import annotations

import functools
import math
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from experiments.common import models, tasks
from experiments.common.images import load
from experiments.common.tasks import DCHAG, FINE_TUNING, IMAGES, LANGUAGE, Batch, Task, Workload
from hsgd.cli.train import warm_up_then_cosine
from hsgd.data.labelled import DEBIAN_FASHION_MNIST

DENOISING, INPAINTING, NARROW = "denoising", "inpainting", "narrow language model"
STEPS = 5040
#: The language model's sequences in a step, unless a benchmark fixes each site's.
BATCH = 16
_CONTEXT, _TESTED = 32, 1024
CACHE = Path.home() / ".cache" / "hsgd"


def language(seed: int, batch: int = BATCH, width: int = 48) -> Workload:
    torch.manual_seed(seed)
    model = models.CharacterModel(width, context=_CONTEXT)
    return tasks.on_text(model, tasks.read_text(), seed, batch, _TESTED)


def fine_tuning(seed: int) -> Workload:
    """LoRA takes the language model from Python's documentation to its library's source."""
    stored, model = _pretrained(), language(seed).model
    assert isinstance(model, models.CharacterModel)
    model.requires_grad_(False).load_state_dict(stored["model"])
    torch.manual_seed(seed)
    for name, layer in list(model.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            model.blocks.set_submodule(name, models.Adapted(weight, layer.bias, rank=8))
    return tasks.on_text(model, stored["source"].numpy(), seed, BATCH, _TESTED)


@functools.cache
def _pretrained(steps: int = 2000) -> dict:
    """The source is kept beside the weights, since it differs between versions of Python."""
    if not (path := CACHE / f"character-model-{steps}.pt").exists():
        work = language(seed=100)
        optimizer = torch.optim.AdamW(work.model.parameters(), betas=(0.9, 0.98))
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.01 * warm_up_then_cosine(step, steps)
            optimizer.zero_grad()
            work.model(next(work.batches)).backward()
            optimizer.step()
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = bytearray(b"".join(file.read_bytes() for file in files))
        source = torch.frombuffer(text, dtype=torch.uint8).clamp(max=models.SYMBOLS - 1)
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save({"model": work.model.state_dict(), "source": source}, path)
    return torch.load(path)


def denoising(seed: int) -> Workload:
    """A diffusion model's loss on Fashion-MNIST or, where that is not installed, on digits."""
    data = load(str(DEBIAN_FASHION_MNIST) if DEBIAN_FASHION_MNIST.is_dir() else "digits")
    brightest = float(data.train_images[:1000].max())

    def noised(pixels: np.ndarray, random: torch.Generator) -> Batch:
        images = 2 * torch.from_numpy(pixels.astype(np.float32)) / brightest - 1
        patches = _in_patches(images.view(-1, *images.shape[-2:]))
        angles = math.pi / 2 * torch.rand(len(patches), 1, 1, generator=random)
        return patches, torch.randn(patches.shape, generator=random), angles

    def batches() -> Iterator[Batch]:
        random = torch.Generator().manual_seed(seed)
        while True:
            chosen = torch.randint(len(data.train_images), (32,), generator=random)
            yield noised(data.train_images[chosen.numpy()], random)

    validation = noised(data.test_images[:2048], torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    return Workload(models.Denoiser(validation[0].shape[-1]), batches(), [validation])


def inpainting(seed: int) -> Workload:
    """Tell the lower half of such an image, at half its size, from the upper half."""
    data = load(str(DEBIAN_FASHION_MNIST) if DEBIAN_FASHION_MNIST.is_dir() else "digits")
    brightest = float(data.train_images[:1000].max())

    def halves(pixels: np.ndarray) -> Batch:
        images = torch.from_numpy(pixels.astype(np.float32)).view(-1, *pixels.shape[-2:])
        return nn.functional.avg_pool2d(2 * images / brightest - 1, 2).flatten(1).chunk(2, 1)

    random = np.random.default_rng(seed)
    chosen = (random.integers(len(data.train_images), size=64) for _ in iter(int, 1))
    validation = halves(data.test_images)
    torch.manual_seed(seed)
    model = models.GatedRegressor(validation[0].shape[-1])
    return Workload(model, (halves(data.train_images[each]) for each in chosen), [validation])


def _in_patches(images: Tensor) -> Tensor:
    return (
        images.unflatten(2, (4, -1)).unflatten(1, (4, -1)).transpose(2, 3).flatten(3).flatten(1, 2)
    )


#: Inpainting is kept out of all tuning of hsgd's rules and planner.
LONG_TASKS = {
    LANGUAGE: Task(language, STEPS, 8e-3),
    DCHAG: Task(functools.partial(tasks.hyperspectral, dim=32, depth=1), STEPS, 2e-3),
    IMAGES: Task(functools.partial(tasks.images, shrink=2, tested=10_000), STEPS, 4e-3),
    FINE_TUNING: Task(fine_tuning, STEPS, 8e-3),
    DENOISING: Task(denoising, STEPS, 8e-3),
    INPAINTING: Task(inpainting, STEPS, 4e-3),
    NARROW: Task(functools.partial(language, width=32), STEPS, 16e-3),
}


def workload(task: str, seed: int, batch: int | None = None) -> Workload:
    """Only the language models take another ``batch``."""
    build: Callable[..., Workload] = LONG_TASKS[task].build
    return build(seed) if batch is None else build(seed, batch)
