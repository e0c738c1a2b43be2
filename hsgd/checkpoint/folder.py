"""The files. A checkpoint is a numbered folder, and counts once it has its manifest."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hsgd.checkpoint.tree import unpack
from hsgd.errors import CheckpointError, NoCheckpoint

FORMAT, VERSION = "hsgd-checkpoint", 1
MANIFEST = "manifest.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d{6,})")
_RANK_FILE = re.compile(r"worker-\d+(-\d+)*\.safetensors")

Manifest = dict[str, Any]


def path_of(directory: Path, number: int) -> Path:
    return directory / f"checkpoint-{number:06}"


def file_name(worker: int, shard: list[int]) -> str:
    return "-".join(map(str, ["worker", worker, *shard])) + ".safetensors"


def numbers(directory: Path) -> list[int]:
    """Of the checkpoints here, finished or not, in rising order."""
    names = (each.name for each in directory.iterdir()) if directory.is_dir() else ()
    return sorted(int(found[1]) for name in names if (found := _CHECKPOINT.fullmatch(name)))


def finished(directory: Path) -> list[int]:
    return [n for n in numbers(directory) if (path_of(directory, n) / MANIFEST).exists()]


def newest(directory: Path) -> Path | None:
    """The newest finished checkpoint in ``directory``, which may also be one itself."""
    if (directory / MANIFEST).exists():
        return directory
    return path_of(directory, found[-1]) if (found := finished(directory)) else None


def no_checkpoint(directory: Path) -> NoCheckpoint:
    return NoCheckpoint(f"{directory} holds no finished hsgd checkpoint")


def write_state(path: Path, tree: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the file's entry for the manifest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", FORMAT: json.dumps(tree)}
    _write_durably(path, lambda partial: save_file(tensors, partial, metadata))
    return {"bytes": path.stat().st_size, "sha256": _digest(path)}


def read_state(folder: Path, name: str, manifest: Manifest, *parts: str) -> dict[str, Any]:
    path, entry = folder / name, manifest["files"][name]
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. Without a shared file system, copy the hosts' folders together"
        )
    if (size := path.stat().st_size) != entry["bytes"]:
        raise _damaged(path, f"it has {size:,} bytes, where {entry['bytes']:,} were written")
    if _digest(path) != entry["sha256"]:
        raise _damaged(path, "its checksum differs from the manifest's")
    try:
        with safe_open(path, "pt") as file:
            tree = json.loads(file.metadata()[FORMAT])
            # Copies, since a mapped file could be deleted or changed under a run.
            return {
                p: unpack(tree[p], lambda key: file.get_tensor(key).clone()) for p in parts or tree
            }
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"it cannot be read: {error!r}") from error


def write_manifest(folder: Path, contents: Mapping[str, Any]) -> None:
    text = _sealed({"format": FORMAT, "version": VERSION, **contents})
    _write_durably(folder / MANIFEST, lambda partial: partial.write_bytes(text))
    _flush(folder.parent)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    text = path.read_bytes()
    try:
        manifest = json.loads(text)
        if manifest["format"] == FORMAT and manifest["version"] > VERSION:
            raise CheckpointError(
                f"{path} has version {manifest['version']}, but this hsgd reads up to version "
                f"{VERSION}: upgrade hsgd"
            )
        del manifest["sha256"]
        intact = _sealed(manifest) == text and all(map(_RANK_FILE.fullmatch, manifest["files"]))
    except (KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise _damaged(path, "it is cut short or was changed")
    return manifest


def remove(directory: Path, number: int) -> None:
    """Several ranks may do this at once."""
    with contextlib.suppress(OSError):
        (path_of(directory, number) / MANIFEST).unlink(missing_ok=True)  # first: it stops counting
        shutil.rmtree(path_of(directory, number), ignore_errors=True)


def _sealed(manifest: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    return json.dumps({**manifest, "sha256": digest}, indent=1).encode()


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {how}. Nothing was loaded. To go back, give an older "
        "checkpoint-NNNNNN folder, or delete this one"
    )


def _write_durably(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        write(partial)
        _flush(partial)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise CheckpointError(f"could not write {path}: {error}") from error
    _flush(path.parent)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
