"""A model that `hsgd train` has written, ready to use."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hsgd.data import cache, formats
from hsgd.data.cube import Cube
from hsgd.data.errors import DataError, library
from hsgd.data.joining import Field
from hsgd.data.request import Request
from hsgd.data.variable import Coordinates
from hsgd.prediction import geotiff, model_file, netcdf
from hsgd.prediction.moments import moments
from hsgd.prediction.plausibility import require_in_range
from hsgd.prediction.result import Prediction
from hsgd.prediction.tiles import Tiles, no_class
from hsgd.prediction.view import View

_File = str | os.PathLike[str]


class TrainedModel:
    """A network with all that it takes to use it on data in physical units.

    Attributes:
        task: ``"classify"``, ``"mae"`` or ``"forecast"``.
        network: the ``nn.Module``, which takes windows of normalised channels.
        channel_names: in the order that arrays must have, and results do.
        means, deviations: of each channel, which normalise it.
        classes: the labels' own values, in the order of the network's outputs.
        notes: what the last prediction took for what, in its files.
    """

    def __init__(
        self, source: Path | model_file.Contents, device: torch.device | str = "cpu"
    ) -> None:
        self._files = [source] if isinstance(source, Path) else []
        self._contents = model_file.read(source) if isinstance(source, Path) else source
        architecture, data = self._contents.architecture, self._contents.data
        self.task, self.channel_names, self.classes = architecture.task, data.names, data.classes
        self.means, self.deviations = data.means, data.deviations
        self.notes: list[str] = []
        try:
            with torch.random.fork_rng([]):
                self.network = architecture.build()
            self.network.load_state_dict(self._contents.weights)
        except (RuntimeError, ValueError, TypeError) as error:
            name = source if self._files else "the store's model"
            raise DataError(f"{name} is damaged ({error})") from error
        self.network.to(device).eval()

    def predict(
        self,
        data: _File | Sequence[_File] | NDArray[Any] | Cube,
        out: _File | None = None,
        *,
        frame: int | None = None,
        date: str | None = None,
        extrapolate: bool = False,
        cache_folder: _File | None = None,
        **flags: Any,
    ) -> NDArray[Any] | None:
        """Forecasts, classes or reconstructions, lying as the data does.

        Args:
            data: files; xarray's ``Dataset`` or ``DataArray``; or an array of (channels, height,
                width) or (channels, frames, height, width) in physical units, with NaN or a mask
                where missing.
            out: a NetCDF or GeoTIFF file to write, for data of any size. Without one, the result
                is returned: (channels, frames, height, width), where a forecast's frames are its
                leads; for classes, (frames, height, width). Data of one frame has no such axis.
            frame: to forecast from. By default the last.
            date: of that frame, as in ``"1993-01-16"``, where the data does not give it.
            extrapolate: take data far outside the training data's range, which is else refused.
            flags: for files, as on the command line: ``variables``, ``layout``, ``fill_value``,
                ``select`` and ``ignore_coordinates``.
        """
        if hasattr(data, "to_netcdf"):
            with tempfile.TemporaryDirectory() as name:
                data.to_netcdf(file := Path(name, "data.nc"))
                flags |= {"frame": frame, "date": date, "extrapolate": extrapolate}
                return self.predict(file, out, cache_folder=name, **flags)
        target = None if out is None else Path(out).expanduser()
        by_position = bool(flags.get("ignore_coordinates"))
        if isinstance(data, (np.ndarray, torch.Tensor, Cube)):
            cube = data if isinstance(data, Cube) else self._cube_of(np.ma.asarray(data))
            view = View(self._contents, cube, by_position)
        else:
            named = [data] if isinstance(data, (str, os.PathLike)) else data
            request = Request(tuple(Path(each).expanduser() for each in named), **flags)
            self._require_new(target, [f for e in request.paths for f in formats.files_of(e)])
            view = self._view_of(request, Path(cache_folder or cache.default_folder()).expanduser())
        self.notes = view.cube.notes + ["Matched pixels and levels by position alone"] * by_position
        frames = self._frames_read(view, frame)
        if not extrapolate:
            require_in_range(self._contents.data, view, frames)
        if target is None:
            values = self._run(view, frames[0], date, np.empty).values
            values = values[:, 0] if self.task != "forecast" and values.shape[1] == 1 else values
            return values[0] if self.task == "classify" else values
        write = _writer_for(target, view.cube.coordinates)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with (
                model_file.whole_or_not_at_all(target) as partial,
                tempfile.TemporaryFile(dir=target.parent) as scratch,
            ):
                on_disk = functools.partial(cache.on_disk, scratch)
                write(partial, self._run(view, frames[0], date, on_disk))
        except OSError as error:
            raise DataError(f"cannot write {target} ({error}): choose another --out") from error
        return None

    def _frames_read(self, view: View, frame: int | None) -> Sequence[int]:
        frames, is_forecast = range(view.cube.values.shape[1]), self.task == "forecast"
        if frame is not None and not (is_forecast and -len(frames) <= frame < len(frames)):
            raise DataError(f"--frame is for forecasts, and counts from 0 to {frames[-1]} here")
        return [frames[-1 if frame is None else frame]] if is_forecast else frames

    def _require_new(self, target: Path | None, inputs: list[Path]) -> None:
        if target is not None and target.resolve() in map(Path.resolve, inputs + self._files):
            raise DataError(f"--out {target} would replace an input: choose another")

    def _view_of(self, request: Request, folder: Path) -> View:
        """Files like the training data's are read as those were, where that works."""

        def view(request: Request) -> View:
            cube = cache.load_files(request, folder, labelled=False)
            return View(self._contents, cube, request.ignore_coordinates)

        usual = dict(self._contents.reading)
        if usual.pop("suffix", None) == request.paths[0].suffix.lower():
            usual["variables"] = tuple(usual["variables"])
            usual["select"] = tuple(map(tuple, usual["select"]))
            unsaid = {k: v for k, v in usual.items() if getattr(request, k) in (None, ())}
            with contextlib.suppress(DataError):
                return view(replace(request, **unsaid))
            request = replace(request, fill_value=unsaid.get("fill_value", request.fill_value))
        return view(request)

    def _cube_of(self, values: np.ma.MaskedArray[Any, Any]) -> Cube:
        if values.ndim not in (3, 4) or len(values) != len(self.channel_names) or not values.size:
            raise DataError(
                f"expected an array of ({len(self.channel_names)} channels, height, width), or "
                f"with frames after the channels; got {values.shape}"
            )
        known = np.ma.filled(values * 1.0, np.nan) if np.ma.is_masked(values) else values.data
        count, frames = len(values), known[:, None] if known.ndim == 3 else known
        means, deviations = np.zeros(count), np.ones(count)
        return Cube(self.channel_names, means, deviations, [Field("", count)], {}, [], frames)

    @torch.no_grad()
    def _run(
        self, view: View, start: int, date: str | None, allocate: Callable[..., NDArray[Any]]
    ) -> Prediction:
        model, found = self._contents, dict(view.cube.coordinates)
        tiles, (frames, *image) = Tiles(model, self.network, view), view.cube.values.shape[1:]
        if self.task == "classify":
            tiles.classify(values := allocate((1, frames, *image), np.int32))
            fields = [Field("class", 1, attributes={"long_name": "predicted class"})]
            return Prediction(values, fields, ["class"], found, no_class(self.classes))
        if (forecasts := model.forecasts) is None:
            tiles.reconstruct(values := allocate((len(self.means), frames, *image), np.float32))
        else:
            found["t"], phases = moments(model, forecasts, view, start, date)
            values = allocate((len(self.means), forecasts.lead, *image), np.float32)
            tiles.forecast(values, forecasts, start, phases)
        return Prediction(values, model.data.fields, self.channel_names, found, np.nan)


def _writer_for(path: Path, grid: Coordinates) -> Callable[[Path, Prediction], None]:
    """Refuses now what would fail after the work is done."""
    if path.suffix.lower() in (".nc", ".nc4", ".cdf"):
        library("netCDF4")
        library("cf_units")
        return netcdf.write
    if path.suffix.lower() in (".tif", ".tiff"):
        return functools.partial(geotiff.write, place=geotiff.georeferencing(grid))
    raise DataError(f"--out {path} must end in .nc, for NetCDF, or in .tif, for GeoTIFF")
