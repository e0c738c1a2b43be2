"""Small labelled image sets, read from files that the user already has."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import DataError

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_CIFAR_RECORD = 1 + 3 * 32 * 32


@dataclass(frozen=True)
class LabelledImages:
    """Images are (samples, channels, height, width)."""

    name: str
    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]


def from_folder(folder: Path) -> LabelledImages:
    """Fashion-MNIST's IDX files, gzipped or not, or CIFAR-10's binary files."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    if batches := sorted(folder.glob("data_batch_*.bin")):
        return LabelledImages("CIFAR-10", *_cifar(batches), *_cifar([folder / "test_batch.bin"]))
    if any(folder.glob("train-images*")):
        training, test = _idx_pair(folder, "train"), _idx_pair(folder, "t10k")
        return LabelledImages("Fashion-MNIST", *training, *test)
    raise DataError(
        f"{folder} holds neither train-images-idx3-ubyte (Fashion-MNIST) nor data_batch_1.bin "
        "(CIFAR-10's binary version; its Python version is a pickle, which we do not open)"
    )


def digits() -> LabelledImages:
    """scikit-learn's 8 x 8 handwritten digits (UCI), with every fifth held out."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = np.round(data.images[:, None] * 255 / 16).astype(np.uint8)
    labels, test = data.target.astype(np.int64), np.arange(len(images)) % 5 == 0
    return LabelledImages("digits", images[~test], labels[~test], images[test], labels[test])


def _idx_pair(folder: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    images = _idx(folder / f"{part}-images-idx3-ubyte", 3)
    labels = _idx(folder / f"{part}-labels-idx1-ubyte", 1)
    if len(images) != len(labels):
        raise DataError(f"{folder} has {len(images)} {part} images but {len(labels)} labels")
    return images[:, None], labels.astype(np.int64)


def _idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    path = path if path.exists() else path.with_name(path.name + ".gz")
    content, start = _read(path), 4 + 4 * dimensions
    if len(content) < start or content[:4] != bytes([0, 0, 8, dimensions]):
        raise DataError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = struct.unpack(f">{dimensions}I", content[4:start])
    if (size := len(content) - start) != math.prod(shape):
        raise DataError(f"{path} is truncated: it has {size} bytes for shape {shape}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()


def _cifar(paths: list[Path]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    parts = [np.frombuffer(_read(path), np.uint8) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if not len(part) or len(part) % _CIFAR_RECORD or part[::_CIFAR_RECORD].max() > 9:
            raise DataError(f"{path} is truncated, or not CIFAR-10's {_CIFAR_RECORD}-byte records")
    records = np.concatenate(parts).reshape(-1, _CIFAR_RECORD)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64)


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from None
