"""`hsgd export`."""

from __future__ import annotations

import re
from argparse import Namespace
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hsgd.cli.store_access import address_from, run_from
from hsgd.errors import CheckpointError
from hsgd.prediction import model_file
from hsgd.run.run import Run
from hsgd.run.trained import described_model


def export_model(flags: Namespace) -> None:
    """Write a run's state dict or, for a run of `hsgd train`, its model file."""
    run = run_from(flags, flags.store)
    contents = described_model(address_from(flags, flags.store))
    round, weights = _newest(run) if flags.round is None else (flags.round, run.model(flags.round))
    path = flags.out or Path()
    if path.is_dir():
        path /= _default_name(flags.store, round)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            _write_state_dict(path, weights, round)
        else:
            model_file.write(path, replace(contents, weights=weights))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} was not written ({error}): choose another --out") from None
    print(f"Wrote round {round} to {path}")
    if contents is not None:
        print(f"To use the model: hsgd predict {path} DATA --out FILE.nc")


def _newest(run: Run) -> tuple[int, dict[str, Tensor]]:
    """Fetch the newest model with its round, which ``Run.model`` does not tell."""
    reached = run.status(watch=timedelta(0)).round
    round, weights = next(run.follow())
    if round < reached:
        raise CheckpointError(
            f"the model of round {reached} takes the run's own codec, aggregate or outer optimizer "
            f"to work out, and a store holds no code. Give --round {round} for the last snapshot, "
            "or export once the run has finished"
        )
    return round, weights


def _default_name(store: str, round: int) -> str:
    place = store if "://" in store else str(Path(store).expanduser().resolve())
    name = re.sub(r"[^\w.-]", "-", place.rstrip("/").rpartition("/")[2]).lstrip(".-")
    return f"{name or 'run'}-round-{round}.safetensors"


def _write_state_dict(path: Path, weights: dict[str, Tensor], round: int) -> None:
    """safetensors refuses tensors that share memory, so each name of a tied weight gets a copy."""
    tensors, seen = dict[str, Tensor](), set[int]()
    for name, tensor in weights.items():
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
    if wide := [name for name, tensor in tensors.items() if tensor.element_size() > 8]:
        raise CheckpointError(
            f"safetensors cannot hold {wide[0]}, which is {tensors[wide[0]].dtype}: "
            "use hsgd.Run(store).model()"
        )
    with model_file.whole_or_not_at_all(path) as partial:
        # Hugging Face's loaders look for the format.
        save_file(tensors, partial, {"format": "pt", "hsgd_round": str(round)})
