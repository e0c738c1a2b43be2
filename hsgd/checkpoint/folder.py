"""The files. A checkpoint is a numbered folder, and counts once it has its manifest."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hsgd.checkpoint.tree import unpack
from hsgd.errors import CheckpointError, NoCheckpoint

FORMAT, VERSION = "hsgd-checkpoint", 2
MANIFEST, FROZEN = "manifest.json", "frozen"
#: Where a trainer's checkpoint keeps every worker's own state.
WORKERS_FOLDER = "hsgd"
_CHECKPOINT = re.compile(r"checkpoint-(\d{6,})")
_RANK_FILE = re.compile(r"worker-\d+(-\d+)*\.safetensors")

_FROZEN_FILE = re.compile(r"[0-9a-f]{32}\.safetensors$|[0-9a-f]{16}\.draft")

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
    """The newest finished checkpoint in ``directory``, which may also be one itself.

    A job that was resumed from a checkpoint's own path may go on saving to it, and so inside it.
    """
    if found := finished(directory):
        return newest(path_of(directory, found[-1]))
    return directory if (directory / MANIFEST).exists() else None


def no_checkpoint(directory: Path) -> NoCheckpoint:
    return NoCheckpoint(f"{directory} holds no finished hsgd checkpoint")


def write_state(path: Path, tree: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the file's entry for the manifest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", FORMAT: json.dumps(tree)}
    _write_durably(path, lambda partial: save_file(tensors, partial, metadata))
    return {"bytes": path.stat().st_size, "sha256": _digest(path)}


def write_frozen(place: Path, tree: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The file is named by its checksum, so that no other can take its place."""
    place.mkdir(parents=True, exist_ok=True)
    # One entry: safetensors writes several in any order, and equal tensors should share a file.
    draft, metadata = place / f"{secrets.token_hex(8)}.draft", {FORMAT: json.dumps(tree)}
    _write_durably(draft, lambda partial: save_file(tensors, partial, metadata))
    entry = {"bytes": draft.stat().st_size, "sha256": _digest(draft)}
    draft.replace(frozen_path(place, entry))
    _flush(place)
    return entry


def frozen_path(place: Path, entry: Mapping[str, Any]) -> Path:
    return place / f"{entry['sha256'][:32]}.safetensors"


def read_state(
    folder: Path, name: str, manifest: Manifest, *parts: str, mapped: bool = False
) -> dict[str, Any]:
    """Frozen tensors that lie in a file of their own are ``None`` here."""
    return _read(folder / name, manifest["files"][name], parts, mapped)


def read_frozen(
    folder: Path, name: str, manifest: Manifest, mapped: bool = False
) -> dict[str, Any]:
    if (entry := manifest["files"][name].get("frozen")) is None:
        return {}
    path = frozen_path((folder / entry["folder"]).resolve(), entry)
    return _read(path, entry, (), mapped)["model"]


def verify(path: Path, entry: Mapping[str, Any]) -> None:
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. Without a shared file system, copy the hosts' folders together"
        )
    if (size := path.stat().st_size) != entry["bytes"]:
        raise _damaged(path, f"it has {size:,} bytes, where {entry['bytes']:,} were written")
    if _digest(path) != entry["sha256"]:
        raise _damaged(path, "its checksum differs from the manifest's")


def _read(
    path: Path, entry: Mapping[str, Any], parts: Collection[str], mapped: bool
) -> dict[str, Any]:
    verify(path, entry)
    try:
        with safe_open(path, "pt") as file:
            tree = json.loads(file.metadata()[FORMAT])

            def read(key: str) -> Tensor:
                # What lasts is copied, since a mapped file could be changed under a run.
                return file.get_tensor(key) if mapped else file.get_tensor(key).clone()

            wanted = {part: node for part, node in tree.items() if part in parts or not parts}
            return {part: unpack(node, read) for part, node in wanted.items()}
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"it cannot be read: {error!r}") from error


def write_manifest(folder: Path, contents: Mapping[str, Any]) -> None:
    plain = not any("frozen" in each for each in contents["files"].values())
    text = _sealed({"format": FORMAT, "version": 1 if plain else VERSION, **contents})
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


def remove_unused_frozen(directory: Path) -> None:
    manifests = (read_manifest(path_of(directory, number)) for number in finished(directory))
    entries = (entry.get("frozen") for each in manifests for entry in each["files"].values())
    if (place := directory / FROZEN).is_dir():
        used = {frozen_path(place, each) for each in entries if each}
        for path in set(place.iterdir()) - used:
            if _FROZEN_FILE.match(path.name):
                path.unlink(missing_ok=True)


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
        partial.touch()
        by_umask = partial.stat().st_mode  # safetensors would leave it to its owner alone
        write(partial)
        partial.chmod(by_umask)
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
        except OSError as error:  # some file systems cannot do that for a directory
            if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
                raise
        finally:
            os.close(descriptor)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
